"""The charts and tables of a comparison."""

from typing import Any

import altair as alt
import polars as pl

from anvil.engine.text import format_count
from anvil.evaluation.comparison import COST_DESCRIPTIONS, SINGLE_ATTRIBUTION_NOTE, Comparison
from anvil.evaluation.disagreements import TIERS
from anvil.evaluation.statistics import (
    METRIC_NAMES,
    METRICS,
    MIN_RELIABLE_GROUP_COUNT,
    format_p_value,
    round_to_two_figures,
)
from anvil.lab.charts.theme import BLUE, GREY, ORANGE
from anvil.reporting.html import Format, View, note, render_collapsed, render_definition_list, stack, table

__all__ = [
    "plot_agreement",
    "plot_differences",
    "plot_frontier",
    "plot_rates",
    "render_differences_table",
    "render_disagreements_table",
    "render_judges_table",
    "render_leaderboard_table",
    "render_overview",
    "render_panel_table",
    "render_tiers_table",
]

PERCENT_AXIS = alt.Axis(format=".0%", tickCount=5, labelFlush=False)

_NAMES_AXIS = alt.Axis(ticks=False, domain=False, labelPadding=8, labelLimit=420)
_SLANTED_AXIS = alt.Axis(ticks=False, domain=False, labelAngle=-35, labelLimit=160)
_QUESTIONS = ("Does the defect exist?", "Is it kept?", "How severe is it?", "Where is it?")
_AGREEMENT_SUBTITLE = [
    "Above: the share of known defects that both find or both miss.",
    "Below, and the colour: Cohen's kappa, where 1 is the same defects and 0 is chance.",
    "Kappa says little of a reviewer that finds nearly all defects, or nearly none.",
]
_RUN_COLUMNS_NOTE = (
    "A failed review misses all its defects. A veto is a finding on a protected subject, such as security, "
    "which is kept whatever its verdict. Costs are for one review."
)
_MAX_PAIRS = 15
_FEW_GROUPS_NOTE = (
    f"With fewer than {MIN_RELIABLE_GROUP_COUNT} groups, intervals and counts of more cases are "
    "rough. The tests hold."
)
_MAX_MESSAGE_LENGTH = 240
_WIDTH, _HEIGHT = 620, 340


def render_overview(comparison: Comparison) -> View:
    """Render the data set's size, the reviewers' descriptions and the caveats."""
    results, data = comparison.results, comparison.results.dataset
    defects = [len(case.defects) for case in results.cases.values()]
    definitions = {
        "Data": data.name,
        "Cases": f"{len(data):,} ({defects.count(0):,} clean)",
        "Groups": f"{len(data.groups):,}",
        "Domains": f"{len(data.domains):,}",
        "Known defects": f"{sum(defects):,}",
    }
    described = [
        {"reviewer": name, "what_it_is": variant.description}
        for name, variant in data.variants.items()
        if name in results.reviewers and variant.description
    ]
    few_groups_warning = (
        note(_FEW_GROUPS_NOTE, "warning") if len(data.groups) < MIN_RELIABLE_GROUP_COUNT else None
    )
    return stack(
        render_definition_list(definitions),
        table(described) if described else None,
        *map(note, results.notes),
        few_groups_warning,
    )


def plot_rates(comparison: Comparison) -> Any:
    """Plot each reviewer's precision, recall and F1, with confidence intervals."""
    leaderboard = comparison.leaderboard
    order = leaderboard["reviewer"].to_list()

    def plot_metric(metric: str) -> Any:
        rows = leaderboard.select("reviewer", value=metric, low=f"{metric}_low", high=f"{metric}_high")
        axis = alt.Axis(ticks=False, domain=False, labels=metric == METRICS[0], labelPadding=8, grid=True)
        base = alt.Chart({"values": rows.to_dicts()}).encode(
            y=alt.Y("reviewer:N", scale=alt.Scale(domain=order), title=None, axis=axis),
            tooltip=["reviewer:N", *(alt.Tooltip(f"{n}:Q", format=".1%") for n in ("value", "low", "high"))],
        )
        x = alt.X("low:Q", title=METRIC_NAMES[metric], scale=alt.Scale(domain=[0, 1]), axis=PERCENT_AXIS)
        colour = BLUE if metric == comparison.metric else GREY
        bars = base.mark_rule(strokeWidth=2, color=colour).encode(x=x, x2="high:Q")
        dots = base.mark_circle(size=80, opacity=1, color=colour).encode(x="value:Q")
        return (bars + dots).properties(width=220, height=alt.Step(26))

    best = leaderboard.filter(pl.col(comparison.metric) == pl.max(comparison.metric))["reviewer"]
    title = (
        f"The best {METRIC_NAMES[comparison.metric]}: {_format_reviewer_names(best)}"
        if len(best)
        else "Nothing to rank"
    )
    subtitle = "Bars are 95% intervals, from resampling whole groups."
    return alt.hconcat(*map(plot_metric, METRICS), title=alt.Title(title, subtitle=subtitle), spacing=24)


def _format_reviewer_names(reviewers: pl.Series) -> str:
    return ", ".join(reviewers) if len(reviewers) <= 6 else format_count(len(reviewers), "reviewer")


def render_leaderboard_table(comparison: Comparison) -> View:
    """Render the leaderboard, omitting the columns that have no data."""
    leaderboard = comparison.leaderboard.select(
        *("reviewer", "precision", "recall", pl.col("f1").alias("F1")),
        *(pl.col("tp").alias("found"), pl.col("fp").alias("false_alarms"), pl.col("fn").alias("missed")),
        *("anchor_rate", "failures", "vetoes", "wrong_vetoes", "tokens", "usd", "seconds"),
    )
    # Imported tools have no run data.
    if not comparison.results.runs:
        leaderboard = leaderboard.drop("failures", "vetoes", "wrong_vetoes")
    leaderboard = leaderboard.drop(
        name for name in ("tokens", "usd", "seconds") if not leaderboard[name].sum()
    )
    leaderboard = leaderboard.drop(["anchor_rate"] * leaderboard["anchor_rate"].is_null().all())
    formats = dict.fromkeys(("precision", "recall", "F1", "anchor_rate"), "{:.1%}")
    rendered = table(
        leaderboard, formats=formats | {"tokens": "{:,.0f}", "usd": "${:.4f}", "seconds": "{:.1f}"}
    )
    return stack(rendered, note(_RUN_COLUMNS_NOTE) if comparison.results.runs else None)


def plot_differences(comparison: Comparison) -> Any:
    """Plot the differences between the best reviewers, with confidence intervals."""
    all_pairs = comparison.differences.drop_nulls("difference")
    if all_pairs.is_empty():
        return note("There is no pair of reviewers to compare.")
    verdicts = ["differs, after Holm's correction", "not enough data to tell"]
    rows = all_pairs.head(_MAX_PAIRS).with_columns(
        pl.col("difference", "low", "high") * 100,
        pair=pl.format("{} − {}", "a", "b"),
        verdict=pl.when("differs").then(pl.lit(verdicts[0])).otherwise(pl.lit(verdicts[1])),
    )
    base = alt.Chart({"values": rows.to_dicts()}).encode(
        y=alt.Y("pair:N", sort=rows["pair"].to_list(), title=None, axis=_NAMES_AXIS),
        color=alt.Color(
            "verdict:N",
            scale=alt.Scale(domain=verdicts, range=[BLUE, GREY]),
            legend=alt.Legend(orient="bottom", title=None),
        ),
        tooltip=["pair:N", alt.Tooltip("difference:Q", format=".1f"), alt.Tooltip("p_holm:Q", format=".3f")],
    )
    x = alt.X(
        "low:Q",
        title=f"difference in {METRIC_NAMES[comparison.metric]}, in points",
        axis=alt.Axis(tickCount=8),
    )
    zero = alt.Chart({"values": [{"x": 0}]}).mark_rule(color="#222").encode(x="x:Q")
    dots = base.mark_circle(size=80, opacity=1).encode(x="difference:Q")
    truncation_text = f" The first {_MAX_PAIRS} are drawn." if len(all_pairs) > _MAX_PAIRS else ""
    title = alt.Title(
        f"More than chance separates {all_pairs['differs'].sum()} of {format_count(len(all_pairs), 'pair')}",
        subtitle=[
            f"Bars are 95% intervals for one pair alone.{truncation_text}",
            "The colour allows for testing every pair, so a grey bar may still miss zero.",
        ],
    )
    bars = base.mark_rule(strokeWidth=2).encode(x=x, x2="high:Q")
    return alt.layer(bars, dots, zero).properties(title=title, height=alt.Step(24))


def render_differences_table(comparison: Comparison) -> View:
    """Render each pair's difference, p-values and required number of additional cases."""
    rows = comparison.differences.select(
        better="a",
        worse="b",
        points=pl.col("difference") * 100,
        p="p",
        p_after_Holm="p_holm",
        differs="differs",
        more_cases=pl.when(pl.lit(comparison.gap is not None) | ~pl.col("differs")).then("more_cases"),
    )
    if rows.is_empty():
        return stack()
    gap = "the gap that was seen" if comparison.gap is None else f"a gap of {100 * comparison.gap:g} points"
    formats: dict[str, Format] = {
        "points": "{:+.1f}",
        "more_cases": lambda case_count: f"{round_to_two_figures(case_count):,}",
    }
    formats |= dict.fromkeys(("p", "p_after_Holm"), format_p_value)
    caption = note(f"With that many more cases, a test would show {gap} four times in five.")
    view = stack(table(rows, formats=formats, limit=300), caption)
    return render_collapsed(f"All {len(rows)} pairs", view) if len(rows) > _MAX_PAIRS else view


def plot_agreement(comparison: Comparison) -> Any:
    """Plot the agreement and Cohen's kappa of each pair of reviewers."""
    pairs, order = comparison.agreement.drop_nulls("same"), comparison.leaderboard["reviewer"].to_list()
    if pairs.is_empty():
        has_single_attribution = comparison.results.dataset.has_single_attribution
        return note(
            SINGLE_ATTRIBUTION_NOTE
            if has_single_attribution
            else "Agreement takes two reviewers and a known defect."
        )
    rows = pl.concat([pairs, pairs.with_columns(a="b", b="a")])
    base = alt.Chart({"values": rows.to_dicts()}).encode(
        x=alt.X("a:N", sort=order, title=None, axis=_SLANTED_AXIS),
        y=alt.Y("b:N", sort=order, title=None, axis=_NAMES_AXIS),
    )
    base = base.transform_calculate(
        shade="datum.kappa || 0",
        kappa_label="isValid(datum.kappa) ? 'κ ' + format(datum.kappa, '.2f') : 'no κ'",
    )
    cells = base.mark_rect(stroke="white").encode(
        color=alt.Color("shade:Q", scale=alt.Scale(domain=[0, 1], clamp=True), legend=None)
    )
    text_color = alt.condition("datum.shade > 0.55", alt.value("white"), alt.value("#222"))
    agreement_labels = base.mark_text(dy=-7).encode(text=alt.Text("same:Q", format=".0%"), color=text_color)
    kappas = base.mark_text(dy=8, fontSize=11).encode(text="kappa_label:N", color=text_color)
    top = pairs.sort("kappa", "same", descending=True, nulls_last=True, maintain_order=True).row(
        0, named=True
    )
    title = alt.Title(f"Most similar: {top['a']} and {top['b']}", subtitle=_AGREEMENT_SUBTITLE)
    return (cells + agreement_labels + kappas).properties(
        title=title, width=alt.Step(56), height=alt.Step(38)
    )


def render_judges_table(comparison: Comparison) -> View:
    """Render the agreement between each pair of judges."""
    if comparison.results.dataset.has_single_attribution and not comparison.results.runs:
        return note("People labelled each of these findings, so no judge took part.")
    if comparison.judge_agreement.is_empty():
        return note("Findings were matched by location and word overlap. Set a judge model to check.")
    rows = comparison.judge_agreement.rename({"a": "judge", "b": "other_judge", "items": "verdicts"})
    caption = note("How far judges agree on whether each reviewer found each defect:")
    return stack(caption, table(rows, formats={"kappa": "{:.2f}", "same": "{:.1%}"}))


def plot_frontier(comparison: Comparison) -> Any:
    """Plot quality against cost, with the Pareto frontier."""
    rows = comparison.frontier.drop_nulls("quality")
    if rows.is_empty():
        return note("No reviewer has a score to weigh against its cost.")
    max_cost = 1.15 * max(rows["cost"]) or 1
    low, high = max(min(rows["low"]) - 0.03, 0), min(max(rows["high"]) + 0.03, 1)
    dots = [
        (name, _WIDTH * cost / max_cost, _HEIGHT * (high - quality) / (high - low))
        for name, cost, quality in rows.select("reviewer", "cost", "quality").rows()
    ]
    height = alt.Scale(domain=[low, high], nice=False, zero=False)
    base = alt.Chart({"values": rows.to_dicts()}).encode(
        x=alt.X(
            "cost:Q",
            title=COST_DESCRIPTIONS[comparison.cost_column],
            scale=alt.Scale(domain=[0, max_cost], nice=False),
            axis=alt.Axis(tickCount=6),
        ),
        y=alt.Y(
            "quality:Q",
            title=METRIC_NAMES[comparison.metric],
            axis=PERCENT_AXIS,
            scale=height,
        ),
    )
    colour = alt.condition("datum.on_frontier", alt.value(BLUE), alt.value(GREY))
    labels = alt.Chart({"values": _position_point_labels(dots)}).mark_text(align="left")
    layers = (
        base.mark_rule(opacity=0.35).encode(y=alt.Y("low:Q", scale=height), y2="high:Q", color=colour),
        base.transform_filter("datum.on_frontier").mark_line(color=ORANGE, interpolate="step-after"),
        base.mark_circle(size=90, opacity=1).encode(color=colour, tooltip=["reviewer:N", "cost:Q"]),
        labels.encode(
            x=alt.X("x:Q", scale=None, axis=None), y=alt.Y("y:Q", scale=None, axis=None), text="name:N"
        ),
    )
    title = alt.Title(
        f"On the frontier: {_format_reviewer_names(rows.filter('on_frontier')['reviewer'])}",
        subtitle="No other is both as good and cheaper. Bars are 95% intervals.",
    )
    return alt.layer(*layers).properties(title=title, width=_WIDTH, height=_HEIGHT)


def _position_point_labels(dots: list[tuple[str, float, float]]) -> list[dict[str, Any]]:
    """Position each label, in pixels, at the nearest offset from its point with the fewest overlaps."""
    occupied, labels = [(x - 5, x + 5, y) for _, x, y in dots], []
    for name, x, y in dots:
        width = 6.5 * len(name)
        lefts = [left for left in (x - 8 - width, x + 8) if left > 0]
        positions = [(left, y + offset) for offset in (-11, 11, -24, 24, -37, 37) for left in lefts]
        left, level = min(
            positions,
            key=lambda position: sum(
                a < position[0] + width and position[0] < b and abs(c - position[1]) < 11
                for a, b, c in occupied
            ),
        )
        occupied.append((left, left + width, level))
        labels.append({"name": name, "x": left, "y": level})
    return labels


def render_panel_table(comparison: Comparison) -> View:
    """Render the rates of the panel and of the best single reviewer."""
    if not (panel := comparison.panel_summary):
        return note(comparison.panel_sentence)
    single = comparison.leaderboard.row(by_predicate=pl.col("reviewer") == panel["best_single"], named=True)
    rows = [
        {
            "reviewer": row["reviewer"],
            **{METRIC_NAMES[metric]: format_metric_with_interval(row, metric) for metric in METRICS},
        }
        for row in (panel, single)
    ]
    return stack(note(comparison.panel_sentence, "heading"), table(rows))


def format_metric_with_interval(row: dict[str, Any], metric: str) -> str | None:
    value, low, high = (row[f"{metric}{end}"] for end in ("", "_low", "_high"))
    return None if value is None else f"{value:.1%} ({low:.0%} to {high:.0%})"


def render_tiers_table(comparison: Comparison) -> View:
    """Render the number of disagreements in each tier."""
    counts = comparison.tiers
    return table(
        [
            {"tier": tier, "they_differ_on": question, "disagreements": counts[tier]}
            for tier, question in zip(TIERS, _QUESTIONS, strict=True)
        ]
    )


def render_disagreements_table(comparison: Comparison, limit: int = 10) -> View:
    """Render the `limit` disagreements with the highest labelling priority."""

    def format_reviewer_list(column: str) -> pl.Expr:
        names = pl.col(column).list
        many = pl.when(names.len() > 3).then(pl.format("{} reviewers", names.len()))
        return many.otherwise(names.join(", ").replace("", "nobody"))

    silent = pl.when(pl.col("silent").list.len() > 0).then(
        pl.format("Not raised by {}.", format_reviewer_list("silent"))
    )
    location = pl.concat_str("path", "start", separator=":", ignore_nulls=True).replace("", None)
    message = pl.col("message").str.replace(f"(?s)^(.{{{_MAX_MESSAGE_LENGTH}}}).+", "$1…")
    rows = comparison.disagreements.select(
        finding=pl.concat_str("case", location, message, separator=" · ", ignore_nulls=True),
        differ_on="tiers",
        who=pl.concat_str(
            pl.format("Kept by {}.", format_reviewer_list("kept_by")),
            silent,
            separator=" ",
            ignore_nulls=True,
        ),
        counted_as=pl.format("{}: {}", "counted_as", "why"),
    )
    return table(rows, "Sorted by labelling priority.", limit=limit)
