"""Sending one request within the budget, the concurrency limit and its deadline, with retries."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from math import ceil

from anvil.engine.errors import InputError
from anvil.engine.run import Usage
from anvil.engine.settings import Settings
from anvil.engine.specs import AGENT_KINDS
from anvil.models.budget import BudgetTracker, SpendingLimitReached, UsageTracker
from anvil.models.context_window import (
    MINIMAL_PROBE,
    PROBE_PADDING_TOKENS,
    LowTokenCount,
    TokenCountAtLimit,
    build_padded_probe,
)
from anvil.models.messages import Backend, ModelFailure, Reply, Request, TransientFailure
from anvil.models.prices import BYTES_PER_TOKEN, compute_cost, compute_max_cost, get_price
from anvil.models.retries import RetryPolicy
from anvil.packs.context import Workspace

_AGENT_HEADROOM = 0.25
"""The minimum fraction of an agent's share that is kept for its last turn: it checks its limit afterwards."""
_TOKEN_FIELDS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@dataclass
class _ModelState:
    """What the requests to one model at one endpoint share."""

    semaphore: asyncio.Semaphore
    """Held during backoff too, so that the model's queued requests do not add to its overload."""
    retry_policy: RetryPolicy = field(default_factory=RetryPolicy)
    probe_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    minimal_probe_tokens: int | None = None
    """The input tokens that the server reported for `MINIMAL_PROBE`."""


class RequestSender:
    """The budget, concurrency limit and retry state of one session."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.budget_tracker = BudgetTracker(settings.budget)
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._model_states: defaultdict[tuple[str | None, ...], _ModelState] = defaultdict(
            lambda: _ModelState(asyncio.Semaphore(settings.concurrency))
        )
        self._agent_costs: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._active_count = 0

    def check_budget_support(self, spec: str, backend: Backend, settings: Settings) -> None:
        """Raise `InputError` if the budget cannot be enforced for `spec`."""
        budget, kind = self.settings.budget, _get_kind(spec, settings)
        if budget.tokens is not None and kind in AGENT_KINDS:
            alternatives = "budget.usd or budget.requests" if kind == "claude" else "budget.requests"
            raise InputError(
                f"budget.tokens: the agent {spec} has no token limit, so anvil cannot enforce "
                f"{budget.tokens:,} tokens. Use {alternatives}."
            )
        if budget.usd is None or kind == "claude":
            return
        price = get_price(spec, settings)
        if kind in AGENT_KINDS and (price is None or price.input or price.output):
            raise InputError(
                f"budget.usd: the agent {spec} has no spending limit, so anvil cannot enforce "
                f"${budget.usd:g}. Use budget.requests, or give it a price of 0 under [prices] if it is free."
            )
        if price is None:
            raise InputError(
                f"budget.usd: {spec} has no known price. Give one under [prices] in the settings."
            )

    async def send_with_retries(
        self,
        spec: str,
        backend: Backend,
        request: Request,
        workspace: Workspace | None,
        usage_tracker: UsageTracker,
        settings: Settings,
    ) -> Reply:
        """Return the reply with its usage and cost. Every attempt is charged to the budget."""
        config = settings.resolve_model(spec)
        state = self._model_states[spec, config.model, config.base_url, config.api_key_env]

        async def send_request(request: Request) -> Reply:
            policy = state.retry_policy
            retry_count, initial_success_count, min_share = 0, policy.success_count, 0.0
            while True:
                try:
                    async with self._acquire_slot():
                        policy.raise_final_error()
                        reply = await self._send_once(
                            spec, backend, request, workspace, usage_tracker, settings, min_share
                        )
                except ModelFailure as failure:
                    if isinstance(failure, SpendingLimitReached) and failure.share is not None:
                        min_share = 2 * failure.share
                        continue
                    delay = policy.get_retry_delay(failure, retry_count, initial_success_count, settings)
                else:
                    policy.record_success()
                    return reply
                await asyncio.sleep(delay)
                retry_count += 1

        async with state.semaphore:
            try:
                return await send_request(request)
            except (LowTokenCount, TokenCountAtLimit) as failure:
                return await _confirm_truncation(spec, request, failure, state, send_request)

    @asynccontextmanager
    async def _acquire_slot(self) -> AsyncIterator[None]:
        """Count one attempt against the concurrency limit that all models share."""
        async with self._semaphore:
            self._active_count += 1
            try:
                yield
            finally:
                self._active_count -= 1

    async def _send_once(
        self,
        spec: str,
        backend: Backend,
        request: Request,
        workspace: Workspace | None,
        usage_tracker: UsageTracker,
        settings: Settings,
        min_share: float,
    ) -> Reply:
        kind, has_usd_limit = _get_kind(spec, settings), self.settings.budget.usd is not None
        max_usage = _compute_max_usage(spec, request, settings)
        has_share, turn_usd = has_usd_limit and kind == "claude", max_usage.usd or 0
        past_costs = self._agent_costs[spec, request.prompt.role]

        def get_max_usage() -> Usage:
            if not has_share:
                return max_usage
            min_usd = max(min_share, 2 * turn_usd)
            share = self.budget_tracker.compute_agent_share(self._active_count, past_costs, min_usd)
            return max_usage.model_copy(update={"usd": share})

        if has_share:
            await asyncio.sleep(0)  # Lets the calls that start together be counted.
        async with self.budget_tracker.reserve_usage(get_max_usage) as reservation:
            share = reservation.usd if has_share else None
            if share is not None:
                max_usd = share - max(turn_usd, share * _AGENT_HEADROOM)
                request = request.model_copy(update={"max_usd": max_usd})
            started = time.monotonic()

            def charge_usage(reply: Reply | None, *, may_be_billed: bool = False) -> None:
                usage = Usage(requests=1) if reply is None else get_reply_usage(reply)
                update: dict[str, float | None] = {"seconds": time.monotonic() - started}
                if may_be_billed:
                    update["input_tokens"] = max(usage.input_tokens, reservation.input_tokens)
                    update["output_tokens"] = max(usage.output_tokens, reservation.output_tokens)
                    update["usd"] = reservation.usd and max(usage.usd or 0, reservation.usd)
                elif has_usd_limit and usage.usd is None:
                    update["usd"] = reservation.usd
                elif has_share and usage.usd:
                    past_costs.append(usage.usd)
                if reply is not None:
                    update["seconds"] = reply.seconds
                usage = usage.model_copy(update=update)
                usage_tracker.usage += usage
                self.budget_tracker.spent += usage

            try:
                if kind in AGENT_KINDS:  # The backend enforces the deadline, and keeps the partial usage.
                    reply = await backend.generate_reply(request, workspace)
                else:
                    reply = await _generate_before_deadline(
                        spec, backend, request, workspace, settings.timeout
                    )
            except ModelFailure as failure:
                if failure.reply is not None:
                    failure.reply = _add_usage_to_reply(spec, request, failure.reply, started, settings)
                charge_usage(failure.reply, may_be_billed=failure.may_be_billed)
                if isinstance(failure, SpendingLimitReached):
                    failure.share = share
                raise
            except asyncio.CancelledError:
                charge_usage(None, may_be_billed=True)
                raise
            reply = _add_usage_to_reply(spec, request, reply, started, settings)
            charge_usage(reply)
            return reply


async def _confirm_truncation(
    spec: str,
    request: Request,
    failure: ModelFailure,
    state: _ModelState,
    send_request: Callable[[Request], Awaitable[Reply]],
) -> Reply:
    """Raise `failure`, unless a probe shows that its token count is no evidence. Then return its reply."""
    reply = failure.reply
    assert reply is not None
    with suppress(ModelFailure):
        async with state.probe_lock:
            if state.minimal_probe_tokens is None:
                state.minimal_probe_tokens = (await send_request(MINIMAL_PROBE)).input_tokens
        if state.minimal_probe_tokens == reply.input_tokens:
            note = (
                f"{spec} reports {reply.input_tokens} input tokens for every prompt, "
                "so anvil cannot detect truncation. Set context_tokens in its config."
            )
            return reply.model_copy(update={"notes": (*(reply.notes or ()), note)})
        if isinstance(failure, TokenCountAtLimit):
            padded_reply = await send_request(build_padded_probe(request))
            if padded_reply.input_tokens - reply.input_tokens >= PROBE_PADDING_TOKENS / 2:
                return reply
    raise failure


def _get_kind(spec: str, settings: Settings) -> str:
    return settings.resolve_model(spec).model.partition(":")[0]


def get_output_limit(spec: str, settings: Settings) -> int:
    """Return the maximum number of output tokens of one request to `spec`, including reasoning."""
    config = settings.resolve_model(spec)
    return config.max_output_tokens or settings.max_output_tokens


def _compute_max_usage(spec: str, request: Request, settings: Settings) -> Usage:
    # A token has at least one byte. A tool loop also resends its earlier reasoning as input.
    input_tokens = request.byte_count + sum(t.reply.output_tokens for t in request.history if t.reply.native)
    output_tokens = get_output_limit(spec, settings)
    usd = compute_max_cost(get_price(spec, settings, input_tokens), input_tokens, output_tokens)
    return Usage(requests=1, input_tokens=input_tokens, output_tokens=output_tokens, usd=usd)


async def _generate_before_deadline(
    spec: str, backend: Backend, request: Request, workspace: Workspace | None, timeout: float
) -> Reply:
    """Limit the whole request to `timeout` seconds. An HTTP client's timeout only limits each read."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(None) as deadline:
            # Start at the first suspension, which excludes the import of the provider's SDK.
            start_handle = loop.call_soon(lambda: deadline.reschedule(loop.time() + timeout))
            try:
                return await backend.generate_reply(request, workspace)
            finally:
                start_handle.cancel()
    except TimeoutError:
        raise TransientFailure(
            f"timeout: {spec} did not reply within {timeout:g} s", may_be_billed=True
        ) from None


def _add_usage_to_reply(
    spec: str, request: Request, reply: Reply, started: float, settings: Settings
) -> Reply:
    """Return `reply` with its usage and cost. Unreported token counts are estimated from the text."""
    input_tokens, output_tokens, usd = reply.input_tokens, reply.output_tokens, reply.usd
    if usd != 0:
        input_tokens = input_tokens or ceil(request.byte_count / BYTES_PER_TOKEN)
        output_tokens = output_tokens or ceil(len(reply.text + (reply.reasoning or "")) / BYTES_PER_TOKEN)
    if usd is None:
        # An agent's count is the sum of many prompts, so it does not select a long-context rate.
        price = get_price(spec, settings, 0 if _get_kind(spec, settings) in AGENT_KINDS else input_tokens)
        usd = compute_cost(
            price, input_tokens, output_tokens, reply.cache_read_tokens, reply.cache_write_tokens
        )
    update = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "usd": usd,
        "seconds": round(time.monotonic() - started, 3),
    }
    return reply.model_copy(update={**update, "text": reply.text.encode(errors="replace").decode()})


def get_reply_usage(reply: Reply) -> Usage:
    return Usage(requests=1, **reply.model_dump(include={*_TOKEN_FIELDS, "usd", "seconds"}))
