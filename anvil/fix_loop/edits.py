"""Applying a fixer's edits, which refer to masked text, to the original bytes of the files."""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from textwrap import indent
from typing import NamedTuple

from pydantic import ConfigDict

from anvil.engine.anchor_resolution import Corpus, anchor_quote
from anvil.engine.documents import Document
from anvil.engine.encoding import decode_text
from anvil.engine.masking import MASK, contains_mask
from anvil.engine.records import Claim, Record
from anvil.engine.replies import MalformedReplyError


class Edit(Record):
    model_config = ConfigDict(extra="ignore")

    path: str
    quote: str
    replacement: str
    line: int | None = None


class FixerReply(Record):
    model_config = ConfigDict(extra="ignore")

    subject: str
    edits: list[Edit]


class Fix(FixerReply):
    """A parsed fixer reply. An agent that edited its workspace copy reports complete `files`."""

    subject: str = ""
    files: dict[str, str | None] = {}


class EditableFile(NamedTuple):
    """An editable file. Both fields are None if it does not exist."""

    original_bytes: bytes | None
    masked_text: str | None
    """The text sent to the model: masked, without BOM or CRLF, and with the same line numbers."""


def apply_fix(fix: Fix, open_file: Callable[[str], EditableFile]) -> dict[str, bytes | None]:
    """Return each changed file's content (None if deleted). An invalid edit raises `MalformedReplyError`."""
    by_path: dict[str, list[Edit]] = {}
    for edit in fix.edits:
        by_path.setdefault(edit.path.removeprefix("./"), []).append(edit)
    changed = {}
    for path in dict.fromkeys([*fix.files, *by_path]):
        source = open_file(path)
        text = fix.files[path] if path in fix.files else _apply_edits(path, source.masked_text, by_path[path])
        if (content := _apply_to_original_bytes(path, source, text)) != source.original_bytes:
            changed[path] = content
    return changed


def _apply_edits(path: str, text: str | None, edits: Sequence[Edit]) -> str:
    if any(contains_mask(edit.quote) or contains_mask(edit.replacement) for edit in edits):
        raise MalformedReplyError(f"{path}: an edit touches or holds {MASK}, which stands for a secret")
    if text is None:
        if len(edits) > 1 or edits[0].quote.strip():
            raise MalformedReplyError(
                f"{path} does not exist. To create it, give one edit with an empty quote"
            )
        return edits[0].replacement
    corpus = Corpus([Document.of_text(path, text, numbered=True)])
    line_offsets = [0, *(match.end() for match in re.finditer("\n", text)), len(text) + 1]
    segments, offset = [], 0
    for start, end, replacement in sorted(
        {_locate_edit(path, text, line_offsets, corpus, edit) for edit in edits}
    ):
        if start < offset:
            raise MalformedReplyError(f"{path}: two edits overlap. Make them one")
        segments += [text[offset:start], replacement]
        offset = end
    return "".join([*segments, text[offset:]])


def _locate_edit(
    path: str, text: str, line_offsets: Sequence[int], corpus: Corpus, edit: Edit
) -> tuple[int, int, str]:
    """Return the start and end offsets that `edit` replaces in `text`, and the replacement."""
    quote, replacement = (part.replace("\r\n", "\n") for part in (edit.quote, edit.replacement))
    anchor = anchor_quote(Claim(path=path, quote=quote, line=edit.line), corpus)
    if anchor.start is None or anchor.end is None:
        raise MalformedReplyError(f"{path}: {anchor.detail}. Quote it exactly, and give `line` if it repeats")
    first, last = line_offsets[anchor.start - 1], line_offsets[anchor.end] - 1
    pattern = r"\s*\n\s*".join(re.escape(line.strip()) for line in quote.split("\n") if line.strip())
    matches = list(re.compile(pattern).finditer(text, first, last))
    if len(matches) != 1:
        raise MalformedReplyError(
            f"{path}: a quote skips text, carries line numbers or stands twice in its line"
        )
    start, end = matches[0].span()
    before, after = text[first:start], text[end:last]
    if not (before + after + replacement).strip():
        return first, min(last + 1, len(text)), ""
    literal_start = start - (len(quote) - len(quote.lstrip()))
    quote_indent = _get_indentation(quote)
    has_file_indent = not quote_indent and before.isspace() and replacement.startswith(before)
    if text.startswith(quote, literal_start) and not has_file_indent and quote_indent in ("", before):
        if quote.endswith("\n") and not replacement.endswith("\n"):
            replacement += "\n"
        return literal_start, literal_start + len(quote), replacement
    replacement = replacement.strip("\n")
    if before.strip():
        return start, end, replacement.strip()
    if not has_file_indent:  # The matcher ignores indentation, so reindent the replacement.
        replacement = indent(re.sub(rf"(?m)^{quote_indent}", "", replacement), before)
    return first, end, replacement


def _get_indentation(text: str) -> str:
    line = next(line for line in text.split("\n") if line.strip())
    return line[: len(line) - len(line.lstrip(" \t"))]


def _split_lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _apply_to_original_bytes(path: str, source: EditableFile, text: str | None) -> bytes | None:
    """Apply the difference between the masked text and `text` to the original bytes.

    Other lines keep their bytes.
    """
    decoded = decode_text(source.original_bytes or b"")
    if decoded is None or decoded.encode_text(decoded.text) != (source.original_bytes or b""):
        raise MalformedReplyError(
            f"{path} cannot be edited: decoding and encoding it would change its other bytes"
        )
    full_text = decoded.text
    original_lines, masked_lines = _split_lines(full_text), _split_lines(source.masked_text or "")
    new = _split_lines((text or "").replace("\r\n", "\n"))
    if len(original_lines) != len(masked_lines):
        raise MalformedReplyError(f"{path} holds a secret that spans lines, and cannot be edited")
    line_ending = "\r\n" if 2 * full_text.count("\r\n") > full_text.count("\n") else "\n"
    for start, end, lines in reversed(list(_iter_changed_ranges(masked_lines, new))):
        touches_secret = any(
            original.replace("\r\n", "\n") != masked
            for original, masked in zip(original_lines[start:end], masked_lines[start:end], strict=True)
        )
        if touches_secret or any(map(contains_mask, lines)):
            raise MalformedReplyError(f"{path}: an edit touches or holds {MASK}, which stands for a secret")
        original_lines[start:end] = [line.replace("\n", line_ending) for line in lines]
    if text is None:
        return None
    try:
        return decoded.encode_text("".join(original_lines))
    except UnicodeEncodeError as error:
        characters = error.object[error.start : error.end]
        raise MalformedReplyError(
            f"{path} is stored as {decoded.encoding}, which cannot hold {characters!r}"
        ) from None


def _count_common_prefix(old: list[str], new: list[str]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(old, new, strict=False)) if left != right)
    return next(mismatches, min(len(old), len(new)))


def _iter_changed_ranges(old: list[str], new: list[str]) -> Iterator[tuple[int, int, list[str]]]:
    # Removing the common prefix and suffix limits difflib to the edited range.
    prefix_length = _count_common_prefix(old, new)
    suffix_length = _count_common_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    old, new = old[prefix_length : len(old) - suffix_length], new[prefix_length : len(new) - suffix_length]
    for kind, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            yield prefix_length + start, prefix_length + end, new[new_start:new_end]
