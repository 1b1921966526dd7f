"""The charts and tables of a tuning session."""

from typing import Any

import altair as alt
import polars as pl

from anvil.engine.text import format_count
from anvil.lab.charts.theme import BLUE, GREY, ORANGE, SKY
from anvil.optimization.trials import Trial, format_interval, format_percentage_points
from anvil.reporting.html import Format, View, note, render_collapsed, stack, table

__all__ = ["plot_paired_differences", "plot_rule_outcomes", "render_rule_table"]

_OUTCOME_COLORS = {
    "kept and right": BLUE,
    "kept and wrong": ORANGE,
    "kept, not judged": SKY,
    "not kept": GREY,
}
_ESTIMATION_METHOD = (
    "taking away the findings that cite it. That overstates the loss where the model would find them anyway: "
    "to measure it, set the parameter ablate"
)


def plot_paired_differences(trial: Trial) -> Any:
    """Plot the candidate's difference from the baseline in each metric, with confidence intervals."""
    rows = trial.paired_differences.select("metric", pl.col("difference", "low", "high") * 100).drop_nulls()
    axis_limit = 1.05 * max([5.0, *rows["low"].abs(), *rows["high"].abs()])
    x = alt.X(
        "low:Q",
        title="candidate less baseline, in points",
        scale=alt.Scale(domain=[-axis_limit, axis_limit], nice=True),
        axis=alt.Axis(tickCount=8),
    )
    base = alt.Chart(rows).encode(
        y=alt.Y("metric:N", sort=None, title=None, axis=alt.Axis(ticks=False, domain=False, labelPadding=10))
    )
    zero = alt.Chart({"values": [{}]}).mark_rule(color=GREY, strokeDash=[4, 3]).encode(x=alt.datum(0))
    interval = base.mark_rule(strokeWidth=3, color=SKY).encode(x=x, x2="high:Q")
    point = base.mark_circle(size=110, opacity=1).encode(x="difference:Q")
    title = alt.Title(
        trial.verdict[0].upper() + trial.verdict[1:], subtitle="95% intervals, from resampling whole groups"
    )
    return (zero + interval + point).properties(title=title, height=100)


def plot_rule_outcomes(rule_impact: pl.DataFrame) -> Any:
    """Plot the outcomes of each rule's findings, from the frame of `Tuning.measure_rules`."""
    fired = rule_impact.filter(pl.col("raised") > 0)
    counts = (
        pl.col("right"),
        pl.col("wrong"),
        pl.col("kept") - pl.col("right") - pl.col("wrong"),
        pl.col("raised") - pl.col("kept"),
    )
    rows = fired.select("rule", **dict(zip(_OUTCOME_COLORS, counts, strict=True))).unpivot(index="rule")
    rows = rows.filter(pl.col("value") > 0).with_row_index("order")
    outcome_colors = {
        outcome: colour for outcome, colour in _OUTCOME_COLORS.items() if outcome in rows["variable"]
    }
    return (
        alt.Chart(
            rows,
            title=f"{len(fired):,} of {format_count(len(rule_impact), 'rule')} fired",
            height=alt.Step(20),
        )
        .mark_bar()
        .encode(
            x=alt.X("value:Q", title="findings that cite it", axis=alt.Axis(tickMinStep=1, format="d")),
            y=alt.Y("rule:N", sort=fired["rule"].to_list(), title=None),
            color=alt.Color(
                "variable:N",
                title=None,
                scale=alt.Scale(domain=list(outcome_colors), range=list(outcome_colors.values())),
            ),
            order="order:Q",
        )
    )


def render_rule_table(rule_impact: pl.DataFrame) -> View:
    """Render the rules that produced findings or were ablated, then those that only cost tokens."""
    active = (pl.col("raised") > 0) | pl.col("measured")
    active_rules = rule_impact.filter(active).rename({"f1_without": "F1_without"})
    fired = active_rules.drop("measured", "low", "high").with_columns(
        pl.Series("95% interval", [format_interval(row) for row in active_rules.to_dicts()], pl.String)
    )
    unused_rules = rule_impact.filter(~active).select("rule", "bundles", "tokens", "tokens_in_all")
    formats: dict[str, Format] = {"precision": "{:.0%}", "F1_without": format_percentage_points}
    method = "reviewing again without it" if rule_impact["measured"].any() else _ESTIMATION_METHOD
    heading = (
        f"{format_count(len(unused_rules), 'rule')} never fired, and took "
        f"{unused_rules['tokens_in_all'].sum():,} tokens"
    )
    return stack(
        table(fired, formats=formats, limit=len(fired)),
        note(f"F1 without a rule is the change in points from {method}."),
        render_collapsed(heading, table(unused_rules, limit=len(unused_rules)))
        if len(unused_rules)
        else None,
    )
