"""Charts of a loop: findings by round, each reviewer's contribution, and detections against cost."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl

from anvil.engine.text import format_count
from anvil.fix_loop.records import Loop
from anvil.lab.charts.theme import BLUE, GREEN, GREY, ORANGE, RED, SKY
from anvil.reporting import loop_frames as frames
from anvil.reporting import loop_metrics as metrics

_TRANSITION_COLOURS = {
    "opened": BLUE,
    "reopened": RED,
    "fixed": GREEN,
    "set aside": ORANGE,
    "ruled out": GREY,
}
_CONTRIBUTION_COLOURS = {"caught alone": BLUE, "caught with others": SKY, "slight, or did not hold": GREY}


def _encode_colour(field: str, colours: dict[str, str]) -> Any:
    return alt.Color(
        f"{field}:N", title=None, scale=alt.Scale(domain=list(colours), range=list(colours.values()))
    )


def _build_count_axis(maximum: int) -> Any:
    return alt.Axis(format="d", tickCount=max(min(maximum, 8), 1))


def plot_findings_by_round(loop: Loop) -> Any:
    """Plot how many findings each round opened, reopened, fixed, set aside and ruled out."""
    table = frames.build_rounds_frame(loop).rename(lambda name: name.replace("_", " "))
    transitions = {
        m: c
        for m, c in _TRANSITION_COLOURS.items()
        if loop.parameters.applies_fixes or m not in ("fixed", "reopened")
    }
    rows = table.unpivot(list(transitions), index="round")
    opened, open_count = table["opened"], table["standing"][-1]
    title = (
        f"Round 1 opened {opened[0]:,} of {format_count(int(opened.sum()), 'finding')}"
        if opened.sum()
        else "No finding was opened"
    )
    base = alt.Chart(rows).encode(
        x=alt.X("round:O", axis=alt.Axis(labelAngle=0)),
        xOffset=alt.XOffset("variable:N", sort=list(transitions)),
        y=alt.Y("value:Q", title="findings", axis=_build_count_axis(max(rows["value"]))),
    )
    bars = base.mark_bar().encode(color=_encode_colour("variable", transitions))
    numbers = base.mark_text(dy=-7).encode(text="value:Q").transform_filter("datum.value > 0")
    return (bars + numbers).properties(
        title=f"{title}; {open_count or 'none'} stood at the end", width=max(420, 90 * len(table)), height=200
    )


def plot_contributions(loop: Loop, by: str = "reviewer") -> Any:
    """Plot the unique, shared and rejected findings of each `reviewer`, `lens` or `model`."""
    contributions = metrics.compute_contributions(loop, by)
    parts = (pl.col("alone"), pl.col("catches") - pl.col("alone"), pl.col("not_held"))
    rows = (
        contributions.select(by, **dict(zip(_CONTRIBUTION_COLOURS, parts, strict=True)))
        .unpivot(index=by)
        .with_row_index("order")
    )
    total = format_count(len(metrics.find_detections(loop)), "catch", "catches")
    maximum = max(contributions["catches"] + contributions["not_held"])
    return (
        alt.Chart(rows, title=f"{contributions['alone'].sum():,} of {total} came from one {by} alone")
        .mark_bar()
        .encode(
            x=alt.X("value:Q", title="findings raised", axis=_build_count_axis(maximum)),
            y=alt.Y(f"{by}:N", sort=contributions[by].to_list(), title=None),
            color=_encode_colour("variable", _CONTRIBUTION_COLOURS),
            order="order:Q",
        )
        .properties(width=420, height=alt.Step(26))
    )


def plot_cost_curves(loop: Loop) -> Any:
    """Plot detections against cost as rounds are added, and as reviewers are added."""
    unit = "usd" if loop.worth.usd else "tokens"
    curves = (
        _plot_cost_curve(metrics.compute_round_curve(loop), "round", unit, "Totals after each round"),
        _plot_cost_curve(
            metrics.compute_ensemble_curve(loop),
            "reviewer",
            unit,
            "Means over every panel of that size; bars from worst to best",
        ),
    )
    total_label = format_count(len(metrics.find_detections(loop)), "catch", "catches")
    title = f"{total_label} for {loop.worth.tokens:,} tokens"
    return alt.hconcat(*curves, title=title).resolve_scale(y="shared")


def _plot_cost_curve(rows: Sequence[dict[str, Any]], dimension: str, unit: str, subtitle: str) -> Any:
    first, total = rows[0]["catches"], rows[-1]["catches"]
    first_label = "The first round" if dimension == "round" else f"The average {dimension}"
    title = f"{first_label} gave {first / total:.0%} of them" if total else f"No {dimension} caught anything"
    base = alt.Chart({"values": rows}).encode(
        x=alt.X(
            f"{unit}:Q",
            title="US dollars" if unit == "usd" else unit,
            scale=alt.Scale(zero=True),
            axis=alt.Axis(tickCount=5),
        ),
        y=alt.Y("catches:Q", title="catches", axis=_build_count_axis(rows[-1]["best"])),
    )
    range_bars = base.mark_rule(color=SKY, strokeWidth=3).encode(y="worst:Q", y2="best:Q")
    markers = base.mark_circle(size=300, opacity=1)
    numbers = base.mark_text(color="white", fontWeight="bold").encode(text="count:Q")
    return (range_bars + base.mark_line() + markers + numbers).properties(
        title=alt.Title(title, subtitle=subtitle, fontSize=13, offset=18), width=320, height=220
    )
