"""The run or loop that the current task's model calls belong to."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class CallScope:
    """What the calls of one run or loop step have in common, and what they report back to it."""

    run_id: str | None = None
    loop_id: str | None = None
    round: int | None = None
    finding_keys: tuple[str, ...] = ()
    """The keys of a call that gives none."""
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    """The values that were masked in the input. They are masked in every transcript too."""
    reviewed_paths: Container[str] = field(default=(), repr=False)
    """A reply's string that equals one of these is not masked."""
    call_count: int = 0
    """The number of calls that were made, whether or not the store could save them."""
    notes: set[str] = field(default_factory=set)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the scope of the current task, and of the tasks that it creates."""
        token = _active_scope.set(self)
        try:
            yield
        finally:
            _active_scope.reset(token)


_active_scope: ContextVar[CallScope | None] = ContextVar("call_scope", default=None)

recorded_slot: ContextVar[int | None] = ContextVar("recorded_slot", default=None)
"""The index of the current task's reviewer among all models, which is its slot when they are all replayed."""


def get_call_scope() -> CallScope:
    """Return the active scope. Outside a run or loop, as for a judge, return an empty one."""
    return _active_scope.get() or CallScope()
