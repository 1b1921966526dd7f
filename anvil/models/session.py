"""Model calls, with caching, a budget, a concurrency limit, retries, a tool loop and transcripts."""

import asyncio
import json
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from anvil.engine.masking import MASK, mask_secrets
from anvil.engine.records import hash_json
from anvil.engine.replies import MalformedReplyError
from anvil.engine.run import Usage
from anvil.engine.settings import Settings
from anvil.models.backends import open_backend
from anvil.models.budget import UsageTracker
from anvil.models.call_scope import get_call_scope, recorded_slot
from anvil.models.messages import (
    Backend,
    ConversationTurn,
    ModelFailure,
    Prompt,
    Reply,
    Request,
    ToolCall,
    ToolSpec,
)
from anvil.models.replay import Recording
from anvil.models.reply_masking import TextMasker
from anvil.models.sender import RequestSender, get_reply_usage
from anvil.models.transcript import TranscriptBuilder
from anvil.packs.context import Subject, Workspace
from anvil.packs.evidence import EvidenceError, Toolbox
from anvil.store.database import StoreError
from anvil.store.store import Store

MAX_TOOL_TURNS = 4
_MIN_API_KEY_LENGTH = 16
"""A shorter key is a placeholder for a local server, such as `ollama`, which a finding may contain."""


def get_tool_specs(subject: Subject | None, settings: Settings) -> tuple[ToolSpec, ...]:
    """Return the specifications of the evidence tools that a reviewer can call."""
    tools = subject.pack.tools if subject and settings.max_tool_calls else ()
    return tuple(ToolSpec(name=t.name, description=t.description, parameters=t.schema) for t in tools)


@dataclass(frozen=True)
class _Call[T]:
    """The arguments of one `call_model`, with its transcript and usage so far."""

    spec: str
    backend: Backend
    settings: Settings
    prompt: Prompt
    parse_reply: Callable[[str], T]
    sample: str
    subject: Subject | None
    tools: tuple[ToolSpec, ...]
    transcript: TranscriptBuilder
    usage_tracker: UsageTracker = field(default_factory=UsageTracker)

    @property
    def workspace(self) -> Workspace | None:
        return self.subject.workspace if self.subject else None


class ModelSession:
    """The budget, concurrency limit, reply cache and backends that a set of model calls share."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.sender = RequestSender(settings)
        self.recordings: list[Recording] | None = None
        """Set this to a list to collect every reply, cached ones too."""
        self._backends: dict[tuple[object, ...], Backend] = {}
        self._request_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._api_keys = frozenset(
            value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN", "_SECRET"))
        )
        self._provider_keys = {value for name, value in os.environ.items() if name.endswith("_API_KEY")}
        """The subset of `_api_keys` that is masked in parsed replies too."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        async with AsyncExitStack() as stack:  # Closes every backend even if one of them raises.
            for backend in self._backends.values():
                stack.push_async_callback(backend.close)

    def get_backend(self, spec: str, settings: Settings | None = None) -> Backend:
        """Return the backend for `spec`. Raise `InputError` if it is invalid or lacks a required price."""
        call_settings = settings or self.settings
        key = (spec, call_settings.resolve_model(spec).model_dump_json(), call_settings.timeout)
        if key not in self._backends:
            backend = open_backend(spec, call_settings)
            self.sender.check_budget_support(spec, backend, call_settings)
            self._backends[key] = backend
            if key_variable := call_settings.resolve_model(spec).api_key_env:
                self._provider_keys.add(os.environ.get(key_variable, "").strip())
                self._api_keys |= self._provider_keys
        return self._backends[key]

    async def call_model[T](
        self,
        spec: str,
        prompt: Prompt,
        parse_reply: Callable[[str], T],
        *,
        sample: str = "0",
        subject: Subject | None = None,
        usage_tracker: UsageTracker | None = None,
        settings: Settings | None = None,
        reviewer: str | None = None,
        bundle: str | None = None,
        finding_keys: Iterable[str] = (),
    ) -> T:
        """Send `prompt` to the model `spec`, save the transcript, and return `parse_reply` of the reply text.

        With a `subject`, the model can call the pack's evidence tools. `parse_reply` must be pure. If it
        raises `MalformedReplyError`, the model gets one correction, and a second invalid reply raises
        `ModelFailure`. A request that could exceed the budget raises `BudgetExhausted`. `settings` overrides
        the session's settings for this call, except for the budget. `reviewer`, `bundle` and `finding_keys`
        are the fields of `ModelCall` by which a finding's calls are selected.
        """
        settings, scope = settings or self.settings, get_call_scope()
        backend, config = self.get_backend(spec, settings), settings.resolve_model(spec)
        tools = get_tool_specs(subject, settings) if backend.uses_tools else ()
        masker = TextMasker(scope.secrets | self._api_keys, scope.reviewed_paths)
        call = _Call(
            spec, backend, settings, prompt, parse_reply, sample, subject, tools, TranscriptBuilder(masker)
        )
        try:
            return await self._run_tool_loop(call)
        except BaseException as error:
            call.transcript.set_error(error)
            raise
        finally:
            if usage_tracker:
                usage_tracker.usage += call.usage_tracker.usage
                usage_tracker.original_usage += call.usage_tracker.original_usage
            scope.call_count += 1
            transcript = call.transcript.build_call(
                config,
                prompt,
                tools,
                call.usage_tracker.usage,
                reviewer=reviewer,
                bundle=None if bundle == prompt.label else bundle,
                finding_keys=tuple(finding_keys) or scope.finding_keys,
                sample=sample,
                run_id=scope.run_id,
                loop_id=scope.loop_id,
                round=scope.round,
            )
            try:
                self.store.transcripts.save_call(transcript)
            except StoreError as error:
                scope.notes.add(f"{error} Some model calls are missing from the transcript.")

    async def _run_tool_loop[T](self, call: _Call[T]) -> T:
        toolbox = Toolbox(call.subject, call.settings.max_tool_calls) if call.subject and call.tools else None
        identity = call.backend.get_cache_identity(call.workspace)
        history: list[ConversationTurn] = []
        invalid_reply_keys: list[str] = []
        while True:
            is_tool_limit_reached = toolbox is not None and toolbox.calls.total() >= toolbox.max_calls
            is_final_turn = (
                bool(invalid_reply_keys) or is_tool_limit_reached or len(history) >= MAX_TOOL_TURNS
            )
            request = Request(
                prompt=call.prompt,
                tools=call.tools,
                history=tuple(history),
                is_final_turn=is_final_turn,
                sample=call.sample,
            )
            key = hash_json(identity, request.part_hashes, length=32)
            try:
                async with self._request_locks[key]:  # Concurrent identical requests are sent only once.
                    text, reply = await self._get_cached_or_new_reply(call, request, key)
            except ModelFailure as failure:
                call.transcript.add_failed_request(failure)
                failure.raw = call.transcript.masker.mask_output(failure.raw)
                self._evict_replies(invalid_reply_keys)
                raise
            get_call_scope().notes.update(reply.notes or ())
            self.record_reply(call.spec, request, reply)
            try:
                if reply.cut_off:
                    raise MalformedReplyError("the reply was cut off")
                if not reply.calls:
                    return call.parse_reply(text)
                if (
                    is_final_turn
                    or toolbox is None
                    or not any(_is_valid_tool_call(tool_call, toolbox) for tool_call in reply.calls)
                ):
                    raise MalformedReplyError("the reply is a tool call that cannot be made")
                tool_results = await asyncio.to_thread(_call_tools, toolbox, reply.calls)
                call.transcript.add_tool_results(tool_results)
                history.append(ConversationTurn(reply=reply, kind="tools", responses=tool_results))
            except MalformedReplyError as error:
                invalid_reply_keys.append(key)
                reason = call.transcript.masker.mask_output(str(error))
                if len(invalid_reply_keys) > 1:
                    self._evict_replies(invalid_reply_keys)
                    raw = reply.text or " ".join(f"{c.name}({c.arguments})" for c in reply.calls)
                    raise ModelFailure(f"no valid reply after a correction: {reason}", raw) from None
                correction = (
                    f"That cannot be used: {reason}. Give the whole answer again, in the required form."
                )
                call.transcript.add_correction(correction)
                history.append(ConversationTurn(reply=reply, kind="correction", responses=(correction,)))

    def record_reply(self, spec: str, request: Request, reply: Reply) -> None:
        """Add `reply` to `recordings`, if they are collected."""
        if self.recordings is None:
            return
        recording = Recording.from_reply(spec, request, reply)
        if (slot := recorded_slot.get()) is not None:
            _, separator, suffix = request.sample.partition("/")
            parts = recording.request | {"sample": f"{slot}{separator}{suffix}"}
            recording = recording.model_copy(update={"request": parts})
        self.recordings.append(recording)

    def _evict_replies(self, keys: list[str]) -> None:
        """Delete invalid replies from the cache, so that the next run sends their requests again."""
        for key in keys:
            self.store.delete_reply(key)

    async def _get_cached_or_new_reply(
        self, call: _Call[Any], request: Request, key: str
    ) -> tuple[str, Reply]:
        """Return the reply's text, with only API keys masked, and the masked reply. Cache a new reply."""
        is_cached = True
        if not call.backend.is_paid:
            reply = await call.backend.generate_reply(request, call.workspace)
        elif cached_reply := self.store.get_reply(key):
            reply = Reply.model_validate_json(cached_reply)
        else:
            is_cached = False
            reply = await self.sender.send_with_retries(
                call.spec, call.backend, request, call.workspace, call.usage_tracker, call.settings
            )
        masked_reply = call.transcript.masker.mask_reply(reply)
        if is_cached:
            call.usage_tracker.usage += Usage(cached=1)
        elif cache_entry := _build_cache_entry(reply, masked_reply, call.parse_reply):
            self.store.save_reply(key, cache_entry.model_dump_json())
        call.usage_tracker.original_usage += get_reply_usage(reply)
        call.transcript.add_reply(masked_reply, is_cached=is_cached)
        text = reply.text
        for api_key in self._provider_keys:
            if len(api_key) >= _MIN_API_KEY_LENGTH:
                text = text.replace(api_key, MASK)
        return text, masked_reply


def _build_cache_entry(
    reply: Reply, masked_reply: Reply, parse_reply: Callable[[str], object]
) -> Reply | None:
    """Return what to cache for `reply`, which never contains a secret.

    Return None if masking would change the result, as for a fix that adds a credential to a test, or for a
    tool call whose signed `native` message must be sent back unmodified.
    """
    if masked_reply is reply:
        return reply

    def parse_or_reject(text: str) -> object:
        try:
            return parse_reply(text)
        except MalformedReplyError:
            return MalformedReplyError

    if (reply.calls and reply.native) or parse_or_reject(masked_reply.text) != parse_or_reject(reply.text):
        return None
    return masked_reply.model_copy(update={"native": None})


def _parse_tool_arguments(call: ToolCall) -> dict[str, object] | None:
    try:
        arguments = json.loads(call.arguments or "{}")
    except json.JSONDecodeError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _is_valid_tool_call(call: ToolCall, toolbox: Toolbox) -> bool:
    """Whether `call` names a tool and has its required arguments."""
    tool, arguments = toolbox.tools.get(call.name), _parse_tool_arguments(call)
    return (
        tool is not None and arguments is not None and set(tool.schema.get("required", ())) <= set(arguments)
    )


def _call_tools(toolbox: Toolbox, calls: tuple[ToolCall, ...]) -> tuple[str, ...]:
    tool_results = []
    for call in calls:
        try:
            tool_results.append(toolbox.call_tool(call.name, _parse_tool_arguments(call) or {}).render())
        except EvidenceError as error:
            tool_results.append(f"Error: {error}")
    return tuple(mask_secrets(tool_results))


async def gather_all[T](awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `awaitables` concurrently, then raise the first exception, if any.

    A failure does not cancel the others, because their requests are already being billed.
    """
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]
