"""The yield and the cost of a loop's rounds, reviewers and lenses.

The unit is a detection, shown as a "catch" in reports: a finding that was upheld, or its recurrence after a
fix. The loop itself decides what is upheld, with no labels, so these figures measure yield and not recall.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import polars as pl
from scipy import stats

from anvil.engine.run import Usage
from anvil.engine.text import format_count
from anvil.fix_loop.records import Loop, ReviewerSlot, TrackedFinding
from anvil.reporting import loop_frames as frames
from anvil.reporting.html import View, stack
from anvil.reporting.loop_pages import render_metrics_table
from anvil.reporting.summary import format_model_names

MIN_LOOPS_FOR_INTERVAL = 5
"""With fewer loops than this, a mean gets no interval."""


class Detection(NamedTuple):
    """An upheld finding, or its recurrence after a fix."""

    item: TrackedFinding
    reports: frozenset[tuple[int, str]]
    """Each round and reviewer that reported the finding without having been shown it."""

    @property
    def first_round(self) -> int:
        return min(number for number, _ in self.reports)

    @property
    def reviewer_names(self) -> set[str]:
        return {name for _, name in self.reports}


def find_detections(loop: Loop) -> list[Detection]:
    """Return the detections. A fixing loop shows reviewers the open findings, so repeats do not count."""
    detections = []
    for item in (item for item in loop.items if item.is_real_defect):
        reports = [(event.round, name) for event in item.events for name in event.reviewers]
        if loop.parameters.applies_fixes:
            opening_rounds = [
                item.first_round,
                *(event.round for event in item.events if event.kind == "reopened"),
            ]
            detections += [
                Detection(item, frozenset(s for s in reports if s[0] == number)) for number in opening_rounds
            ]
        else:
            detections.append(Detection(item, frozenset(reports)))
    return [detection for detection in detections if detection.reports]


def format_lenses(reviewer: ReviewerSlot) -> str:
    return " + ".join(reviewer.lenses) or reviewer.model


def format_reviewer_label(loop: Loop, reviewer: ReviewerSlot) -> str:
    """Return a label such as `2 blast radius`, followed by the model if the loop uses several."""
    has_several_models = reviewer.lenses and len({other.model for other in loop.seats}) > 1
    number = [other.name for other in loop.seats].index(reviewer.name) + 1
    return f"{number} {format_lenses(reviewer)}" + (
        f" ({format_model_names(reviewer.model)})" if has_several_models else ""
    )


def sum_reviewer_usage(loop: Loop, names: Collection[str], round_count: int | None = None) -> Usage:
    """Sum the usage of these reviewers and of their verification, excluding reproduction and fixes."""
    reviewers = (
        reviewer for round in loop.rounds[:round_count] for reviewer in round.seats if reviewer.name in names
    )
    return sum((reviewer.worth for reviewer in reviewers), Usage())


def compute_contributions(loop: Loop, by: str = "reviewer") -> pl.DataFrame:
    """Count the detections, unique detections and cost of each `reviewer`, `lens` or `model`."""
    keys: dict[str, Callable[[ReviewerSlot], str]] = {
        "reviewer": lambda reviewer: format_reviewer_label(loop, reviewer),
        "lens": format_lenses,
        "model": lambda reviewer: format_model_names(reviewer.model),
    }
    groups: dict[str, set[str]] = {}
    for reviewer in loop.seats:
        groups.setdefault(keys[by](reviewer), set()).add(reviewer.name)
    reporter_sets = [detection.reviewer_names for detection in find_detections(loop)]
    reporters_by_item = [
        (item, {name for event in item.events for name in event.reviewers}) for item in loop.items
    ]
    rows = [
        {
            by: name,
            "catches": sum(bool(reporters & group) for reporters in reporter_sets),
            "alone": sum(reporters <= group for reporters in reporter_sets),
            "not_held": sum(
                bool(names & group) and not item.is_real_defect for item, names in reporters_by_item
            ),
            "failed_rounds": sum(
                any(reviewer.name in group and reviewer.outcome != "reviewed" for reviewer in round.seats)
                for round in loop.rounds
            ),
            **frames.get_cost_values(sum_reviewer_usage(loop, group)),
        }
        for name, group in groups.items()
    ]
    return pl.DataFrame(rows, schema_overrides={"usd": pl.Float64})


def compute_round_curve(loop: Loop) -> list[dict[str, Any]]:
    """Return the cumulative detections and total cost after each round."""
    first_rounds, total, rows = [detection.first_round for detection in find_detections(loop)], Usage(), []
    for round in loop.rounds:
        total, count = total + round.worth, sum(number <= round.number for number in first_rounds)
        rows.append(
            {
                "count": round.number,
                "catches": count,
                "worst": count,
                "best": count,
                **frames.get_cost_values(total),
            }
        )
    return rows


def compute_ensemble_curve(loop: Loop) -> list[dict[str, Any]]:
    """Return, for each ensemble size, the detections over all subsets of reviewers and the mean cost."""
    names, reporter_sets = (
        [reviewer.name for reviewer in loop.seats],
        [detection.reviewer_names for detection in find_detections(loop)],
    )
    total_cost, rows = frames.get_cost_values(sum_reviewer_usage(loop, names)), []
    for size in range(1, len(names) + 1):
        counts = [
            sum(not reporters.isdisjoint(ensemble) for reporters in reporter_sets)
            for ensemble in combinations(names, size)
        ]
        share = {unit: value and value * size / len(names) for unit, value in total_cost.items()}
        rows.append(
            {"count": size, "catches": fmean(counts), "worst": min(counts), "best": max(counts), **share}
        )
    return rows


def compute_marginal_gains(loops: Sequence[Loop]) -> pl.DataFrame:
    """Return what each additional round and reviewer added, averaged over the loops that had one.

    `low` and `high` are a 95% t interval that treats the loops as independent. Only loops that have not
    converged reach a late round, so its figure does not apply to every loop.
    """
    steps: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for dimension, compute_curve in (("round", compute_round_curve), ("reviewer", compute_ensemble_curve)):
        for rows in map(compute_curve, loops):
            for before, row in zip([dict.fromkeys(rows[0], 0), *rows], rows, strict=False):
                added = {
                    k: None if row[k] is None else row[k] - before[k] for k in ("catches", "tokens", "usd")
                }
                steps.setdefault((dimension, row["count"]), []).append(added)
    table = []
    for (dimension, count), increments in steps.items():
        gains, prices = [step["catches"] for step in increments], [step["usd"] for step in increments]
        gain, tokens = fmean(gains), fmean(step["tokens"] for step in increments)
        low = high = None
        if len(gains) >= MIN_LOOPS_FOR_INTERVAL and len(set(gains)) > 1:
            low, high = stats.t.interval(0.95, len(gains) - 1, gain, stats.sem(gains))
        table.append(
            {
                "step": _format_step_label(dimension, count),
                "loops": len(increments),
                "catches": gain,
                "low": None if low is None else max(low, 0.0),
                "high": high,
                "tokens": round(tokens),
                "usd": None if None in prices else fmean(prices),
                "tokens_a_catch": round(tokens / gain) if gain else None,
            }
        )
    return pl.DataFrame(
        table,
        schema_overrides={**dict.fromkeys(("low", "high", "usd"), pl.Float64), "tokens_a_catch": pl.Int64},
    )


def _format_step_label(dimension: str, count: int) -> str:
    return f"{count - 1} to {format_count(count, dimension)}"


def render_contribution_tables(loop: Loop) -> View:
    """Tabulate contributions by reviewer, and by lens and model where those groupings differ."""
    tables = {by: compute_contributions(loop, by) for by in ("reviewer", "lens", "model")}
    displayed = {
        by: rows for by, rows in tables.items() if by == "reviewer" or 1 < len(rows) < len(loop.seats)
    }
    return stack(*(render_metrics_table(rows) for rows in displayed.values()))


def render_marginal_gains(loops: Sequence[Loop]) -> View:
    """Tabulate the detections and the cost that each additional round and reviewer added."""
    return render_metrics_table(
        compute_marginal_gains(loops), dict.fromkeys(("catches", "low", "high"), "{:+.2f}")
    )


def format_conclusion(loops: Sequence[Loop]) -> str:
    """Summarise the upheld findings, and the gain from a second round and from the last reviewer."""
    detections = [detection for loop in loops for detection in find_detections(loop)]
    items = [item for loop in loops for item in loop.items if item.is_real_defect]
    summary = f"In {format_count(sum(len(loop.rounds) for loop in loops), 'round')}"
    summary += (
        f" of {len(loops):,} loops" * (len(loops) > 1) + f", {format_count(len(items), 'finding')} held"
    )
    if any(loop.parameters.applies_fixes for loop in loops):
        fixed, reopened = sum(item.state == "fixed" for item in items), len(detections) - len(items)
        summary += f": {fixed:,} ended fixed, and {format_count(reopened, 'fix', 'fixes')} had to be reopened"
    sentences = [f"{summary}."]
    steps = {row["step"]: row for row in compute_marginal_gains(loops).to_dicts()}
    last = _format_step_label("reviewer", max(2, *(len(loop.seats) for loop in loops)))
    for step in (step for step in (_format_step_label("round", 2), last) if step in steps):
        row = steps[step]
        interval = "" if row["low"] is None else f" (95% interval {row['low']:.2g} to {row['high']:.2g})"
        price = f"${row['usd']:,.3f}" if row["usd"] else f"{row['tokens']:,} tokens"
        mean = " on average" * (len(loops) > 1 or step == last)
        gain = f"{round(row['catches'], 2):g} catch{'es' * (row['catches'] != 1)}"
        sentences.append(f"Going from {step} added {gain}{mean}{interval}, for {price}.")
    if incomplete_count := sum(loop.status != "complete" for loop in loops):
        sentences.append(
            f"{format_count(incomplete_count, 'loop')} did not complete, which may hide catches."
        )
    if len(loops) < MIN_LOOPS_FOR_INTERVAL:
        sentences.append(
            f"That is not enough data to choose settings by: pool {MIN_LOOPS_FOR_INTERVAL} loops or more."
        )
    return " ".join(sentences)


def build_report_data(loops: Sequence[Loop]) -> dict[str, Any]:
    """Return the content of loop.json: the pooled marginal gains and the tables of the latest loop."""
    latest = loops[-1]
    return {
        "status": next((loop.status for loop in loops if loop.status != "complete"), "complete"),
        "loops": [loop.id for loop in loops],
        "margins": compute_marginal_gains(loops),
        "rounds": frames.build_rounds_frame(latest),
        "reviewers": compute_contributions(latest),
        "lenses": compute_contributions(latest, "lens"),
    }
