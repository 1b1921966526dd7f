"""Answering tool calls in an export directory, with the tool loop that a model behind an API gets."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from anvil.engine.errors import InputError
from anvil.engine.replies import MalformedReplyError
from anvil.engine.settings import Settings
from anvil.models.exchange.directory import (
    NO_MORE_TOOL_CALLS,
    ExchangeDirectory,
    ToolTurn,
    build_reply,
    format_history,
    format_limits,
    format_responses,
    get_request_key,
    parse_tool_calls,
)
from anvil.models.exchange.state import PendingRequest, open_pending_request
from anvil.models.messages import Backend, ModelFailure, Reply, Request
from anvil.models.session import ModelSession
from anvil.packs.context import Workspace
from anvil.store.store import Store


class FixedBackendSession(ModelSession):
    """A session in which `backend` answers for every model spec."""

    def __init__(self, settings: Settings, store: Store, backend: Backend) -> None:
        super().__init__(settings, store)
        self._fixed_backend = backend

    def get_backend(self, spec: str, settings: Settings | None = None) -> Backend:
        return self._fixed_backend


class _ScriptedBackend(Backend):
    """Replies with the history of `request` and then with `texts`. It keeps the last request it received."""

    is_paid = False

    def __init__(self, request: Request, texts: Sequence[str]) -> None:
        self._replies, self._texts = [turn.reply for turn in request.history], list(texts)
        self.last_request = request

    def get_cache_identity(self, workspace: Workspace | None) -> None:
        return None

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        self.last_request = request
        if self._replies:
            return self._replies.pop(0)
        if self._texts:
            return build_reply(self._texts.pop(0), request)
        raise ModelFailure("it is not answered yet")


def _run_tool_loop(pending: PendingRequest, texts: Sequence[str]) -> PendingRequest:
    """Return the request that follows `pending` when the model replies with the tool calls in `texts`."""
    request, backend = pending.request, _ScriptedBackend(pending.request, texts)

    async def call_model() -> None:
        with Store(None) as store:
            session = FixedBackendSession(Settings(max_tool_calls=pending.max_tool_calls), store, backend)
            with suppress(ModelFailure):
                await session.call_model(
                    "replay:exchange", request.prompt, str, sample=request.sample, subject=pending.subject
                )

    if texts:
        asyncio.run(call_model())
    return replace(pending, request=backend.last_request)


def format_tool_turns(directory: ExchangeDirectory, request_id: str) -> str:
    """Format the turns that `run_tool_turn` recorded for a request, and the remaining limits."""
    with open_pending_request(directory.path, request_id) as pending:
        current = _run_tool_loop(pending, [turn.text for turn in directory.read_tool_turns(request_id)])
    sections = format_history(current.request.history[len(pending.request.history) :])
    return "\n\n".join([*sections, format_limits(current)])


def run_tool_turn(directory: ExchangeDirectory, request_id: str, text: str) -> str:
    """Run and record the `tool_calls` object `text`. Return the results and the remaining limits.

    Raises:
        InputError: `text` is invalid, or the request allows no more tool calls. Nothing is recorded.
    """
    with open_pending_request(directory.path, request_id) as pending:
        try:
            parse_tool_calls(text, pending.request)
        except MalformedReplyError as error:
            expected = '{"tool_calls": [{"name": ..., "arguments": {...}}]}'
            raise InputError(f"Expected {expected} on standard input: {error}.") from None
        if directory.get_reply_path(request_id).exists():
            raise InputError(f"replies/{request_id}.txt exists, so the request is already answered.")
        texts = [turn.text for turn in directory.read_tool_turns(request_id)]
        if not _run_tool_loop(pending, texts).can_call_tools:
            raise InputError(NO_MORE_TOOL_CALLS)
        following = _run_tool_loop(pending, [*texts, text])
    turn = ToolTurn(text=text, next_request_key=get_request_key(following.request))
    directory.append_tool_turn(request_id, turn, len(texts))
    return f"{format_responses(following.request.history[-1])}\n\n{format_limits(following)}"
