"""The files of an export directory: requests, turns of tool calls and replies."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from pydantic import Field

from anvil.engine.errors import InputError
from anvil.engine.records import Record, hash_json
from anvil.engine.replies import MalformedReplyError, parse_reply_as
from anvil.filesystem import read_text, translate_file_errors, write_atomic
from anvil.models.exchange.state import PendingRequest, read_variant_hash, write_state
from anvil.models.messages import ConversationTurn, Reply, Request, ToolCall
from anvil.models.prices import BYTES_PER_TOKEN
from anvil.models.session import MAX_TOOL_TURNS
from anvil.packs.evidence import MAX_CALLS
from anvil.sources.files import read_record

NO_MORE_TOOL_CALLS = "No more tool calls are allowed. Give the final reply."
_ID_GLOB = "[0-9a-f]" * 12


class _RequestedCall(Record):
    name: str
    arguments: dict[str, Any] = {}


class _ToolCallsReply(Record):
    tool_calls: tuple[_RequestedCall, ...] = Field(min_length=1)


class ToolTurn(Record):
    """One use of `anvil call-tools`: the file calls/ID/INDEX.json."""

    text: str
    """The model's `tool_calls` object."""
    next_request_key: str
    """The key of the request that has the results which the model was shown."""


def get_request_key(request: Request) -> str:
    return hash_json(request.part_hashes)


def parse_tool_calls(text: str, request: Request) -> tuple[ToolCall, ...]:
    """Parse `text` as a `tool_calls` object that answers `request`, or raise `MalformedReplyError`."""
    return tuple(
        ToolCall(
            id=f"call_{len(request.history) + 1}_{number}",
            name=call.name,
            arguments=json.dumps(call.arguments, ensure_ascii=False),
        )
        for number, call in enumerate(parse_reply_as(_ToolCallsReply, text).tool_calls, 1)
    )


def _is_tool_calls(text: str) -> bool:
    try:
        parse_reply_as(_ToolCallsReply, text)
    except MalformedReplyError:
        return False
    return True


def build_reply(text: str, request: Request) -> Reply:
    """Convert the text that a model wrote for `request` to a reply, with estimated token counts."""
    calls = parse_tool_calls(text, request) if request.tools and _is_tool_calls(text) else ()
    return Reply(
        text="" if calls else text,
        calls=calls,
        input_tokens=ceil(request.byte_count / BYTES_PER_TOKEN),
        output_tokens=ceil(len(text.encode()) / BYTES_PER_TOKEN),
    )


def format_responses(turn: ConversationTurn) -> str:
    """Format the tool results or the correction of `turn`."""
    if turn.kind == "correction":
        return "=== user ===\n" + "\n".join(turn.responses)
    return "\n\n".join(
        f"=== result of {call.name} {call.arguments} ===\n{result}"
        for call, result in zip(turn.reply.calls, turn.responses, strict=True)
    )


def format_history(turns: Iterable[ConversationTurn]) -> list[str]:
    sections = []
    for turn in turns:
        calls = "\n".join(f"{call.name} {call.arguments}" for call in turn.reply.calls)
        reply = f"=== your tool calls ===\n{calls}" if calls else f"=== your reply ===\n{turn.reply.text}"
        sections += [reply, format_responses(turn)]
    return sections


def format_limits(pending: PendingRequest) -> str:
    """State how many tool calls and turns the model has left."""
    if not pending.can_call_tools or pending.subject is None:
        return NO_MORE_TOOL_CALLS
    history = pending.request.history
    per_tool = ", ".join(f"{tool.name} {tool.max_calls}" for tool in pending.subject.pack.tools)
    return (
        f"Used: {len(history)} of {MAX_TOOL_TURNS} tool turns, "
        f"{sum(len(turn.reply.calls) for turn in history)} of {min(pending.max_tool_calls, MAX_CALLS)} "
        f"tool calls. Maximum calls per tool: {per_tool}."
    )


@dataclass(frozen=True)
class ExchangeDirectory:
    """The directory that `--export` writes and `--import` reads."""

    path: Path

    def get_reply_path(self, request_id: str) -> Path:
        return self.path / "replies" / f"{request_id}.txt"

    def _list_turn_files(self, request_id: str) -> list[Path]:
        return sorted((self.path / "calls" / request_id).glob("[0-9][0-9].json"))

    def read_tool_turns(self, request_id: str) -> list[ToolTurn]:
        return [read_record(ToolTurn, file) for file in self._list_turn_files(request_id)]

    def append_tool_turn(self, request_id: str, turn: ToolTurn, index: int) -> None:
        """Save `turn` as the request's turn `index`, unless a concurrent command has saved that one."""
        file = self.path / "calls" / request_id / f"{index:02}.json"
        with translate_file_errors(file, "Run one command at a time for each request."):
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("x", encoding="utf-8") as stream:
                stream.write(turn.model_dump_json())

    def read_answers(self, request_id: str, request_key: str) -> dict[str, str]:
        """Return the text of each turn and of the reply by request key, or nothing until there is a reply."""
        if not (file := self.get_reply_path(request_id)).is_file():
            return {}
        turns = self.read_tool_turns(request_id)
        keys = [request_key, *(turn.next_request_key for turn in turns)]
        return dict(zip(keys, [*(turn.text for turn in turns), read_text(file)], strict=True))

    def _delete_recorded_answers(self, recorded: Mapping[str, str]) -> None:
        recorded_texts = set(recorded.values())
        for file in self.path.glob(f"replies/{_ID_GLOB}.txt"):
            if file.stem in recorded and (
                (text := read_text(file)) in recorded_texts or _is_tool_calls(text)
            ):
                file.unlink()
                shutil.rmtree(self.path / "calls" / file.stem, ignore_errors=True)

    def export_requests(
        self, variant: str, requests: Mapping[str, PendingRequest], recorded: Mapping[str, str]
    ) -> None:
        """Replace the directory's requests with those of `variant`, and delete the recorded answers.

        `recorded` has the text of each recorded reply by request id.

        Raises:
            InputError: The directory has answers for another variant that are not recorded.
        """
        with translate_file_errors(self.path, "Choose another directory."):
            for name in ("requests", "systems", "schemas", "replies"):
                (self.path / name).mkdir(parents=True, exist_ok=True)
            self._delete_recorded_answers(recorded)
            if requests and read_variant_hash(self.path) not in (None, hash_json(variant)):
                for file in (*self.path.glob(f"replies/{_ID_GLOB}.txt"), *self.path.glob("calls/*")):
                    raise InputError(
                        f"{file} answers another variant than {variant!r}, and is not recorded. Import it "
                        "with --import, delete it, or export to another directory."
                    )
            texts = {"README.txt": read_text(Path(__file__).with_name("README.txt")).rstrip()}
            for request_id, pending in requests.items():
                texts |= _format_request_files(request_id, pending)
            if requests:
                write_state(self.path, hash_json(variant), requests)
            for name, text in texts.items():
                write_atomic(self.path / name, f"{text}\n".encode())
            for file in (self.path / "requests").glob(f"{_ID_GLOB}.txt"):
                if file.stem not in requests:
                    file.unlink()


def _format_request_files(request_id: str, pending: PendingRequest) -> dict[str, str]:
    """Return the text of a request's file and of the files that it names, by relative path."""
    request, prompt = pending.request, pending.request.prompt
    system = f"systems/{hash_json(prompt.system, length=8)}.txt"
    schema = f"schemas/{hash_json(prompt.reply_schema, length=8)}.json"
    texts = {system: prompt.system, schema: json.dumps(prompt.reply_schema)}
    header = [f"role: {prompt.role}", f"system: {system}", f"schema: {schema}"]
    if pending.can_call_tools:
        definitions = json.dumps([tool.model_dump() for tool in request.tools])
        texts[tools := f"tools/{hash_json(definitions, length=8)}.json"] = definitions
        header.append(f"tools: {tools}")
    if request.tools:
        header.append(f"limits: {format_limits(pending)}")
    sections = ["\n".join(header), f"=== user ===\n{prompt.user}", *format_history(request.history)]
    return texts | {f"requests/{request_id}.txt": "\n\n".join(sections)}
