"""Converting a loop to polars frames, whose columns are the same for every loop."""

from collections import Counter
from typing import Any

lazy import polars as pl

from anvil.engine.run import Usage
from anvil.fix_loop.records import Loop, Round
from anvil.reporting.frames import build_frame

_COST_COLUMNS = {"requests": int, "tokens": int, "usd": float}
_TRANSITIONS = ("opened", "reopened", "fixed", "set_aside", "ruled_out")


def get_cost_values(usage: Usage) -> dict[str, Any]:
    return {"requests": usage.requests, "tokens": usage.tokens, "usd": usage.usd}


def build_rounds_frame(loop: Loop) -> pl.DataFrame:
    """Return a row for each round: its state transitions, the findings unresolved after it, and its cost."""
    rows = (
        {
            "round": round.number,
            "flag": round.flag,
            "vote": round.verdict,
            **_count_transitions(loop, round),
            "verification": round.verification,
            "advisor": round.ruling and round.ruling.decision,
            **get_cost_values(round.worth),
        }
        for round in loop.rounds
    )
    counts = dict.fromkeys(("raised", *_TRANSITIONS, "standing"), int)
    text_columns = {"verification": str, "advisor": str}
    return build_frame(
        rows, {"round": int, "flag": str, "vote": str, **counts, **text_columns, **_COST_COLUMNS}
    )


def _count_transitions(loop: Loop, round: Round) -> dict[str, int]:
    """Count the state transitions in `round`. A repeated finding whose state is unchanged has none."""
    counts, number = Counter[str](), round.number
    for item in loop.items:
        before, after = item.get_state_after(number - 1), item.get_state_after(number)
        reopened = any(e.kind == "reopened" and e.round == number for e in item.events)
        counts["opened"] += next((e.round for e in item.events if e.kind == "open"), None) == number
        counts["reopened"] += reopened
        counts["fixed"] += after == "fixed" and (before != after or reopened)
        counts["set_aside"] += after == "deferred" != before
        counts["ruled_out"] += after in ("refuted", "overruled", "dropped") and before != after
        counts["standing"] += after in ("open", "deferred")
    return {"raised": len(round.raised), **{name: counts[name] for name in (*_TRANSITIONS, "standing")}}


def build_reviewers_frame(loop: Loop) -> pl.DataFrame:
    """Return a row for each reviewer in each round. Its cost covers its review and the verification."""
    finding_counts = Counter(
        (event.round, name) for item in loop.items for event in item.events for name in event.reviewers
    )
    rows = (
        {
            **vars(reviewer),
            "round": round.number,
            "reviewer": reviewer.name,
            "raised": finding_counts[round.number, reviewer.name],
            **get_cost_values(reviewer.worth),
        }
        for round in loop.rounds
        for reviewer in round.seats
    )
    reviewer_columns = {"round": int, "reviewer": str, "model": str, "lenses": list[str]}
    return build_frame(
        rows, {**reviewer_columns, "outcome": str, "reason": str, "vote": str, "raised": int, **_COST_COLUMNS}
    )


def build_events_frame(loop: Loop) -> pl.DataFrame:
    """Return a row for each time that a finding was reported or changed state."""
    rows = ({"id": item.id, **vars(event)} for item in loop.items for event in item.events)
    return build_frame(rows, {"id": str, "round": int, "kind": str, "reviewers": list[str]})


LOOP_FRAME_BUILDERS = frozendict(
    rounds=build_rounds_frame, seats=build_reviewers_frame, events=build_events_frame
)
