"""Budget enforcement: each request reserves its maximum usage, and is then charged its actual usage."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from anvil.engine.errors import AnvilError
from anvil.engine.run import Usage
from anvil.engine.settings import Budget
from anvil.models.messages import ModelFailure

_INITIAL_AGENT_USD = 2.0
"""The preferred share of an agent call until the cost of one is known."""
_MIN_AGENT_USD = 0.01


class BudgetExhausted(AnvilError):
    """The next request could exceed the budget, so it was not sent."""


class SpendingLimitReached(ModelFailure):
    """An agent stopped at the request's `max_usd`."""

    share: float | None = None
    """The dollars that were reserved for the request."""


class UsageTracker:
    """The accumulated usage of one run or other unit of work."""

    def __init__(self) -> None:
        self.usage = Usage()
        """The usage that this work was billed for."""
        self.original_usage = Usage()
        """The usage of all its replies when they were first generated, including cached replies."""


class BudgetTracker:
    """The usage spent and reserved against one budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.spent = Usage()
        self._has_limits = budget != Budget()
        self._reservations: list[Usage] = []
        self._reservation_released = asyncio.Event()

    def _find_exceeded_limit(self, total: Usage) -> str | None:
        budget = self.budget
        if budget.requests is not None and total.requests > budget.requests:
            return f"{budget.requests:,} requests"
        if budget.tokens is not None and total.tokens > budget.tokens:
            return f"{budget.tokens:,} tokens"
        if budget.usd is not None and (total.usd or 0) > budget.usd:
            return f"${budget.usd:g}"
        return None

    def compute_agent_share(self, call_count: int, past_costs: list[float], min_usd: float) -> float:
        """Return the dollars to reserve for one of `call_count` concurrent agent calls.

        An agent that stops at its limit has paid for no answer. A small budget therefore goes to fewer calls
        at a time, and none starts with less than `min_usd` or the cheapest of `past_costs`.
        """
        assert self.budget.usd is not None
        remaining = self.budget.usd - (self.spent.usd or 0) - 1e-9  # Allows for rounding in the sum.
        preferred = max(remaining / call_count, 2 * max(past_costs) if past_costs else _INITIAL_AGENT_USD)
        return max(min(preferred, remaining), min(past_costs, default=0), min_usd, _MIN_AGENT_USD)

    @asynccontextmanager
    async def reserve_usage(self, get_max_usage: Callable[[], Usage]) -> AsyncIterator[Usage]:
        """Reserve and yield the result of `get_max_usage` for one request, or raise `BudgetExhausted`.

        If only the reservations of in-flight requests leave too little budget, wait for their release.
        """
        max_usage = get_max_usage()
        while self._has_limits and self._find_exceeded_limit(sum(self._reservations, self.spent + max_usage)):
            if limit := self._find_exceeded_limit(self.spent + max_usage):
                raise BudgetExhausted(f"the budget of {limit} does not cover another request")
            self._reservation_released.clear()
            await self._reservation_released.wait()
            max_usage = get_max_usage()
        self._reservations.append(max_usage)
        try:
            yield max_usage
        finally:
            self._reservations.remove(max_usage)
            self._reservation_released.set()
