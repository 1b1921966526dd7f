"""Parsing model replies. A reply is accepted unchanged or rejected, and never repaired."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from anvil.engine.errors import AnvilError, format_validation_error
from anvil.engine.records import Record, Remark

_FENCE = re.compile(r"(?ms)^```(\w*)[ \t]*\r?\n(.*?)\n```[ \t\r]*$")
_THINK_TAG = re.compile(
    r"(?m)^[ \t]*(?:<(?:think|thinking|thought|seed:think)>|\[THINK\])"
    r"|(?<!`)(?:</(?:think|thinking|thought|seed:think)>|\[/THINK\])"
)
_OBJECT_START = re.compile(r'\{\s*"([^"\n]*)')
_DECODER = json.JSONDecoder(strict=False)


class MalformedReplyError(AnvilError):
    """A reply does not match the requested format. The message is sent to the model for one retry."""


class ReviewerReply(Record):
    findings: list[Remark]


class RejectedEntry(NamedTuple):
    """One malformed entry of a reply."""

    position: int
    reason: str
    raw: str


class _EmbeddedObject(NamedTuple):
    """A span of a reply that starts like a JSON object. `value` is None if it is not valid JSON."""

    start: int
    end: int
    first_key: str
    value: dict[str, Any] | None


def _find_embedded_objects(text: str) -> list[_EmbeddedObject]:
    objects, offset = [], 0
    while match := _OBJECT_START.search(text, offset):
        try:
            value, offset = _DECODER.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            value, offset = None, max(error.pos, match.end())
        except ValueError, RecursionError:
            value, offset = None, len(text)
        objects.append(_EmbeddedObject(match.start(), offset, match[1], value))
    return objects


def split_reasoning(text: str) -> tuple[str, str]:
    """Split `text` into its inline reasoning and its final answer, which follows the last closing think tag.

    The opening tag is optional, because some chat templates put it in the prompt. Text after an unclosed tag
    is reasoning. A tag inside a JSON object or after a backtick is quoted text.
    """
    if not (tags := list(_THINK_TAG.finditer(text))):
        return "", text
    objects = [entry for entry in _find_embedded_objects(text) if entry.value is not None]
    tags = [tag for tag in tags if not any(entry.start < tag.start() < entry.end for entry in objects)]
    if not tags:
        return "", text
    end = tags[-1].end() if "/" in tags[-1][0] else len(text)
    return _THINK_TAG.sub("", text[:end]).strip(), text[end:].strip()


def parse_json_reply(text: str) -> Any:
    """Parse the final answer in the reply `text`: all of it, or its one JSON value amid prose."""
    _, answer = split_reasoning(text)
    if not answer.strip():
        raise MalformedReplyError(
            "the reply has reasoning but no answer" if text.strip() else "the reply is empty"
        )
    try:
        return json.loads(answer, strict=False)
    except (ValueError, RecursionError) as error:
        reason = f"the reply is not JSON ({error})"
    objects = _find_embedded_objects(answer)
    blocks = [block for language, block in _FENCE.findall(answer) if language.lower() in ("", "json")]
    if len(blocks) == 1:
        with suppress(ValueError, RecursionError):
            value = json.loads(blocks[0], strict=False)
            # Prose may quote other JSON, but a second object with the answer's keys is ambiguous.
            if not isinstance(value, dict) or all(
                entry.value == value for entry in objects if entry.first_key in value
            ):
                return value
    if not objects or any(entry.value is None for entry in objects):
        raise MalformedReplyError(reason)
    if any(entry.value != objects[0].value for entry in objects):
        raise MalformedReplyError("the reply has more than one JSON object")
    if (
        not answer[: objects[-1].start].rstrip(" \t").endswith(("\n", ":", ".", "!", ">", "```", "```json"))
        and answer[: objects[0].start].strip()
    ):
        raise MalformedReplyError(reason)  # An object in the middle of a sentence is a quotation.
    return objects[0].value


def parse_reply_as[ModelT: BaseModel](model: type[ModelT], text: str) -> ModelT:
    """Parse the reply `text` as one instance of `model`."""
    try:
        return model.model_validate(parse_json_reply(text))
    except ValidationError as error:
        raise MalformedReplyError(format_validation_error(error)) from None


def parse_reply_entries[ModelT: BaseModel](
    model: type[ModelT], data: Any, key: str
) -> tuple[list[ModelT], list[RejectedEntry]]:
    """Validate each entry of `data[key]` separately. Return the valid and the rejected entries."""
    if not isinstance(data, dict) or not isinstance(data.get(key), list):
        raise MalformedReplyError(f'{key}: an object with a "{key}" list is required')
    valid, rejected = [], []
    for index, entry in enumerate(data[key]):
        try:
            valid.append(model.model_validate(entry))
        except ValidationError as error:
            reason = f"{key}[{index}]: {format_validation_error(error)}"
            rejected.append(RejectedEntry(index, reason, json.dumps(entry, ensure_ascii=False)))
    return valid, rejected


def parse_reviewer_findings(data: Any) -> tuple[list[Remark], list[RejectedEntry]]:
    """Return a reviewer's valid and rejected findings. Raise `MalformedReplyError` if all are rejected."""
    findings, rejected = parse_reply_entries(Remark, data, "findings")
    if rejected and not findings:
        raise MalformedReplyError(rejected[0].reason)
    return findings, rejected


def parse_numbered_verdicts[ModelT: BaseModel](
    model: type[ModelT], data: Any, finding_count: int
) -> dict[int, ModelT]:
    """Return the verdicts by finding number. A finding with none, or with conflicting ones, is omitted."""
    verdicts: list[Any]
    verdicts, rejected = parse_reply_entries(model, data, "verdicts")
    if any(not 1 <= verdict.finding <= finding_count for verdict in verdicts):
        # If the model numbered from 0, every verdict refers to the wrong finding.
        raise MalformedReplyError(f"verdicts: the findings are numbered from 1 to {finding_count}")
    distinct_verdict_counts = Counter(
        number for number, _ in {(entry.finding, entry.verdict) for entry in verdicts}
    )
    usable = {entry.finding: entry for entry in verdicts if distinct_verdict_counts[entry.finding] == 1}
    if not usable:
        raise MalformedReplyError(
            rejected[0].reason if rejected else f"verdicts: give one for each of 1 to {finding_count}"
        )
    return usable
