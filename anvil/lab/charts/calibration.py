"""The charts and tables of a calibration."""

import shlex
from pathlib import Path
from typing import Any

import altair as alt
import polars as pl
import tomli_w

from anvil.engine.specs import CHECKS, REPLAY
from anvil.engine.text import format_count
from anvil.evaluation.calibration import CalibrationResult
from anvil.evaluation.confusion_counts import build_is_duplicate_expression
from anvil.lab.charts.comparison import PERCENT_AXIS
from anvil.lab.charts.theme import BLUE, GREY, ORANGE
from anvil.reporting.html import (
    View,
    note,
    render_collapsed,
    render_definition_list,
    render_preformatted,
    stack,
    table,
)

__all__ = [
    "plot_orientations",
    "plot_precision_recall",
    "plot_reliability",
    "render_flips_table",
    "render_outcome_table",
    "render_overview",
    "render_saved_calibration",
]

_UNIT_SCALE = alt.Scale(domain=[0, 1])
_PERCENT_FORMATS = dict.fromkeys(("precision", "recall", "score"), "{:.1%}")


def render_overview(fitted: CalibrationResult) -> View:
    """Render the reviewer, the amount of data and the caveats."""
    judged = fitted.sample.judged_findings
    correct_count, duplicate_count = judged["right"].sum(), judged["repeats"].sum()
    definitions = {
        "Reviewer": fitted.reviewer,
        "Data": fitted.name,
        "Groups": f"{fitted.sample.reviews['group'].n_unique():,}",
        "Judged findings": f"{len(judged):,}, of which {correct_count:,} are right"
        + f" and {duplicate_count:,} only repeat one of those" * (duplicate_count > 0),
    }
    return stack(render_definition_list(definitions), *map(note, fitted.notes))


def plot_orientations(fitted: CalibrationResult) -> Any:
    """Plot each domain's precision and recall under the two orientations."""
    data = {"values": fitted.orientations.to_dicts()}
    orientations = ["precision-first", "recall-first"]

    def plot_metric(metric: str) -> Any:
        axis = alt.Axis(ticks=False, domain=False, labels=metric == "precision", labelPadding=8)
        base = alt.Chart(data).encode(
            x=alt.X(f"{metric}:Q", scale=_UNIT_SCALE, axis=PERCENT_AXIS),
            y=alt.Y(
                "domain:N", title=None, axis=axis, scale=alt.Scale(domain=fitted.flips["domain"].to_list())
            ),
            yOffset=alt.YOffset("orientation:N", scale=alt.Scale(domain=orientations)),
            color=alt.Color(
                "orientation:N",
                scale=alt.Scale(domain=orientations, range=[BLUE, ORANGE]),
                legend=alt.Legend(orient="bottom", title=None),
            ),
            tooltip=["domain:N", "orientation:N", "tp:Q", "fp:Q", "fn:Q"],
        )
        value_labels = base.mark_text(align="left", dx=4, fontSize=11).encode(
            text=alt.Text(f"{metric}:Q", format=".0%"), color=alt.value("#222")
        )
        return (base.mark_bar() + value_labels).properties(width=280, height=36 * len(fitted.flips))

    true_positives, false_positives = fitted.flips.select(pl.sum("more_found", "more_alarms")).row(0)
    title = (
        f"Recall-first finds {format_count(true_positives, 'more defect')}, for "
        f"{format_count(false_positives, 'more false alarm')}"
    )
    return alt.hconcat(plot_metric("precision"), plot_metric("recall"), title=title, spacing=28)


def render_flips_table(fitted: CalibrationResult) -> View:
    """Render what recall-first adds to precision-first in each domain."""
    rows = fitted.flips.select(
        "domain",
        known_defects="known",
        more_found="more_found",
        more_false_alarms="more_alarms",
        the_better="better",
    )
    return table(
        rows, "What recall-first adds to precision-first on these cases. A few defects prove little."
    )


def plot_reliability(fitted: CalibrationResult) -> Any:
    """Plot the fraction of correct findings against the held-out score."""
    if not fitted.folds:
        return note("There are too few labels to fit a score.")
    bins = fitted.reliability
    absolute_error = (pl.col("score") - pl.col("right")).abs()
    error = bins.select(absolute_error.dot("findings") / pl.sum("findings")).item()
    base = alt.Chart({"values": bins.to_dicts()}).encode(
        x=alt.X(
            "score:Q",
            title="score: the chance of being right, as fitted",
            scale=_UNIT_SCALE,
            axis=PERCENT_AXIS,
        ),
        y=alt.Y("right:Q", title="share that was right", scale=_UNIT_SCALE, axis=PERCENT_AXIS),
    )
    diagonal = alt.Chart({"values": [{"score": 0}, {"score": 1}]}).mark_line(color=GREY, strokeDash=[4, 4])
    layers = (
        base.mark_circle(size=90, opacity=1),
        base.mark_rule(color=BLUE).encode(y="low:Q", y2="high:Q"),
        base.mark_text(align="left", dx=9, dy=7).encode(text=alt.Text("findings:Q", format=",.0f")),
        diagonal.encode(x="score:Q", y="score:Q"),
    )
    title = alt.Title(
        f"On held-out groups the score is off by {format_count(round(100 * error), 'point')} on average",
        subtitle="Each dot is a band of scores, with its number of findings and a 95% interval.",
    )
    return alt.layer(*layers).properties(title=title, width=400, height=320)


def build_precision_recall_line(fitted: CalibrationResult, width: int = 520, height: int = 300) -> Any:
    """Build the line of held-out precision against recall over all thresholds."""
    rows = fitted.precision_recall_curve.drop_nulls("precision").with_columns(pl.col("threshold").round(2))
    return (
        alt.Chart({"values": rows.to_dicts()}, width=width, height=height)
        .mark_line(point=alt.OverlayMarkDef(size=14))
        .encode(
            x=alt.X("recall:Q", scale=_UNIT_SCALE, axis=PERCENT_AXIS),
            y=alt.Y("precision:Q", scale=_UNIT_SCALE, axis=PERCENT_AXIS),
            order="threshold:Q",
        )
    )


def plot_precision_recall(fitted: CalibrationResult) -> Any:
    """Plot the precision-recall curve, with a threshold slider that works without a kernel."""
    if not (fitted.folds and fitted.policy.calibration):
        return note("There are too few labels for a curve.")
    slider = alt.binding_range(min=0, max=1, step=0.01, name="Threshold ")
    threshold_parameter = alt.param(
        "selected", value=round(fitted.policy.calibration.threshold, 2), bind=slider
    )
    line = build_precision_recall_line(fitted)
    selected_point = line.transform_filter("abs(datum.threshold - selected) < 0.005").transform_calculate(
        caption="'At ' + format(datum.threshold, '.2f') + ': ' + format(datum.precision, '.0%')"
        " + ' precision, ' + format(datum.recall, '.0%') + ' recall'"
    )
    dot = selected_point.mark_circle(size=200, color=ORANGE, opacity=1)
    caption = selected_point.mark_text(align="left", fontSize=13).encode(
        x=alt.value(12), y=alt.value(285), text="caption:N"
    )
    best = fitted.precision_recall_curve["f1"].fill_null(0).to_numpy().max()
    title = alt.Title(f"The best threshold gives an F1 of {best:.0%}", subtitle="On held-out groups.")
    return alt.layer(line, dot, caption).add_params(threshold_parameter).properties(title=title)


def render_outcome_table(fitted: CalibrationResult) -> View:
    """Render the held-out estimate, both orientations, and the saved calibration's rates and bounds."""
    if not fitted.folds:
        return note(fitted.sentence, "warning")
    held_out, bound = fitted.held_out, fitted.bound
    measures = {
        **{f"{row['orientation']}, with no calibration": row for row in fitted.baselines.to_dicts()},
        f"calibrated: each of the {held_out['groups']:,} groups, by fits that never saw it": held_out,
        f"the saved fit, on the {bound['groups']:,} groups that it never saw": fitted.saved_fit_rates,
        "the saved fit is at least, with 95% confidence": bound,
    }
    ratio = fitted.goal.cost_ratio
    rows = [
        {"policy": name, **{metric: values[metric] for metric in ("precision", "recall")}}
        | ({"cost, in false alarms": values["fp"] + ratio * values["fn"]} if ratio and "fp" in values else {})
        for name, values in measures.items()
    ]
    return table(rows, formats=_PERCENT_FORMATS | {"cost, in false alarms": "{:,.1f}"})


def render_saved_calibration(fitted: CalibrationResult, file: Path | None) -> View:
    """Render the command that uses a saved calibration, its weights, and each finding's disposition."""
    if file is None:
        return note("Nothing was saved.")
    calibration = fitted.calibration
    weights: dict[str, float] = {
        "intercept": calibration.intercept,
        **{str(name): weight for name, weight in calibration.weights.items()},
        **{f"raised by {n}": w for n, w in calibration.reviewers.items()},
    }
    decided = fitted.findings.sort("kept", "score", "id", descending=True, nulls_last=True)
    counts = (
        decided.with_columns(repeats=build_is_duplicate_expression())
        .group_by("disposition", "reason")
        .agg(findings=pl.len(), right=(pl.col("right") & ~pl.col("repeats")).sum(), repeats=pl.sum("repeats"))
    )
    finding_rows = decided.select("case", "message", "verdict", "score", "disposition", "right")
    return stack(
        *render_usage_instructions(fitted, file),
        table(
            counts.sort("disposition", "reason"),
            f"With its threshold of {calibration.threshold:.3f}, on all groups.",
        ),
        render_collapsed(
            "Its weights", table([{"feature": name, "weight": weight} for name, weight in weights.items()])
        ),
        render_collapsed(
            "Each finding's disposition", table(finding_rows, formats=_PERCENT_FORMATS, limit=300)
        ),
    )


def render_usage_instructions(fitted: CalibrationResult, file: Path) -> list[View]:
    provenance = fitted.calibration.fitted_to
    if not provenance.prompts:
        return [note(f"Saved as {file}. It was fitted to other tools, so a review by anvil will refuse it.")]
    arguments = [
        "anvil",
        "review",
        *(argument for model in provenance.models for argument in ("--model", model)),
    ]
    if provenance.verifier != next((model for model in provenance.models if model != CHECKS), None):
        arguments += ["--verifier", provenance.verifier or "none"]
    if fitted.base_policy.min_severity != "nit":
        arguments += ["--min-severity", fitted.base_policy.min_severity]
    views = [
        note("Saved. Use it like this:"),
        render_preformatted(shlex.join([*arguments, "--calibration", str(file.resolve())])),
    ]
    if fitted.prompt_settings:
        settings = tomli_w.dumps(_drop_none_values(dict(fitted.prompt_settings))).rstrip()
        views += [
            note("It is valid only for the prompts that it was fitted to. Add this to anvil.toml:"),
            render_preformatted(settings),
        ]
    if any(model.startswith(REPLAY) for model in provenance.models):
        views.append(
            note("A recording answers only for its own cases. For your code, calibrate a live model.")
        )
    return views


def _drop_none_values(value: Any) -> Any:
    """Remove None from nested dictionaries, because TOML has no null."""
    if isinstance(value, dict):
        return {key: _drop_none_values(item) for key, item in value.items() if item is not None}
    return [_drop_none_values(item) for item in value] if isinstance(value, list) else value
