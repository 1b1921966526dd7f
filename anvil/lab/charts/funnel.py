"""The funnel of a run, with the reason for each loss beside its bar."""

from textwrap import shorten
from typing import Any

import altair as alt

from anvil.engine.run import Run
from anvil.engine.text import escape_control_characters, format_count
from anvil.lab.charts.theme import BLUE, ORANGE
from anvil.reporting.summary import FunnelStage, compute_funnel

_REMAINING, _REMOVED = "still in", "lost at this step"
_MAX_REASONS = 3


def plot_funnel(run: Run) -> Any:
    """Plot how many candidates and findings remain after each stage, and why the others were removed."""
    stages = compute_funnel(run)
    units = dict.fromkeys(stage.unit for stage in stages)
    lines = max(len(_build_stage_row(stage)["reasons"]) for stage in stages)
    subplots = [
        _plot_stage_bars([s for s in stages if s.unit == unit], max(120, 52 * lines)) for unit in units
    ]
    return alt.hconcat(*subplots, spacing=36).configure_legend(orient="bottom", title=None)


def _plot_stage_bars(stages: list[FunnelStage], height: int) -> Any:
    first, last = stages[0], stages[-1]
    rows = [_build_stage_row(stage) for stage in stages]
    axis = alt.Axis(ticks=False, domain=False, labelPadding=8, minExtent=70)
    base = alt.Chart({"values": rows}).encode(
        y=alt.Y("step:N", sort=[r["step"] for r in rows], title=None, axis=axis)
    )
    axis_maximum = max(first.left, 1)
    bars = (
        base.transform_fold([_REMAINING, _REMOVED])
        .mark_bar(size=20)
        .encode(
            x=alt.X(
                "value:Q",
                title=first.unit,
                scale=alt.Scale(domain=[0, axis_maximum], nice=False),
                axis=alt.Axis(tickCount=min(axis_maximum, 4), format=",d", grid=False),
            ),
            color=alt.Color("key:N", scale=alt.Scale(domain=[_REMAINING, _REMOVED], range=[BLUE, ORANGE])),
            order=alt.Order("key:N", sort="descending"),
        )
    )
    reasons = base.mark_text(align="left", dx=8, dy=alt.expr("datum.y_offset"), lineHeight=14).encode(
        x="end:Q", text="reasons:N"
    )
    return (bars + reasons).properties(
        title=f"{last.left:,} of {format_count(first.left, first.unit[:-1])} {last.name}",
        width=250,
        height=height,
    )


def _build_stage_row(stage: FunnelStage) -> dict[str, Any]:
    removed_count = sum(stage.lost.values())
    reasons = [
        f"−{count:,} {shorten(escape_control_characters(text), 48, placeholder='…')}"
        for text, count in stage.lost.items()
    ]
    reasons[_MAX_REASONS:] = ["and other reasons"] * (len(reasons) > _MAX_REASONS)
    return {
        "step": f"{stage.left:,} {stage.name}",
        _REMAINING: stage.left,
        _REMOVED: removed_count,
        "end": stage.left + removed_count,
        "reasons": reasons,
        "y_offset": -7 * (len(reasons) - 1),
    }
