"""The paired result of an edit, and the impact of each rule."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

import polars as pl

from anvil.engine.merging import anchors_overlap
from anvil.engine.records import Finding
from anvil.engine.text import format_count
from anvil.evaluation.confusion_counts import add_confusion_counts, build_is_duplicate_expression, pool_counts
from anvil.evaluation.results import Results
from anvil.evaluation.scoring import REVIEW_KEY
from anvil.evaluation.statistics import (
    METRIC_NAMES,
    METRICS,
    MIN_RELIABLE_GROUP_COUNT,
    compute_differences,
    format_p_value,
    round_to_two_figures,
)
from anvil.models.prices import BYTES_PER_TOKEN
from anvil.models.replay import describe_recording_sources
from anvil.pipeline.planning import Plan
from anvil.reporting.cards import render_finding_card
from anvil.reporting.html import Format, View, note, render_collapsed, stack, table

_CHANGE_TITLES = {
    ("gained", True): "Defects gained",
    ("lost", True): "Defects lost",
    ("gained", False): "New false alarms",
    ("lost", False): "False alarms removed",
    ("gained", None): "New findings that nobody has judged",
    ("lost", None): "Findings removed that nobody had judged",
}


def format_percentage_points(fraction: float) -> str:
    return f"{fraction * 100:+.1f}".replace("-", "−").replace("−0.0", "+0.0")


def format_interval(row: Mapping[str, Any]) -> str | None:
    """Format a row's confidence interval in percentage points."""
    return (
        None
        if row["low"] is None
        else f"{format_percentage_points(row['low'])} to {format_percentage_points(row['high'])}"
    )


@dataclass(frozen=True)
class FindingChange:
    """A finding that only one of the two variants kept."""

    direction: str
    is_correct: bool | None
    case: str
    finding: Finding


@dataclass(frozen=True, eq=False, repr=False)
class Trial:
    """The results of a candidate and its baseline on the same cases."""

    results: Results
    baseline: str
    candidate: str
    previous_evaluation_count: int = 0
    """The number of other candidates that were previously evaluated on these held-out cases."""

    @cached_property
    def paired_differences(self) -> pl.DataFrame:
        """For each metric, both values and their difference, with its interval and p-value."""
        reviews = self.results.reviews
        unfinished = reviews.filter(status="unfinished")["case"]
        totals = pool_counts(reviews.filter(~pl.col("case").is_in(unfinished.to_list())), "reviewer")
        value = {row["reviewer"]: row for row in totals.to_dicts()}
        return pl.concat(
            compute_differences(reviews, metric, [(self.candidate, self.baseline)]).select(
                pl.lit(METRIC_NAMES[metric]).alias("metric"),
                pl.lit(value.get(self.baseline, {}).get(metric), pl.Float64).alias("baseline"),
                pl.lit(value.get(self.candidate, {}).get(metric), pl.Float64).alias("candidate"),
                *("difference", "low", "high", "p", "differs", "groups", "more_cases"),
            )
            for metric in METRICS
        )

    @cached_property
    def changes(self) -> list[FindingChange]:
        """The unpaired findings. Correct findings pair by their matched defect, and others by location."""
        findings = self.results.findings.filter("kept").sort("fit", descending=True, maintain_order=True)
        kept: dict[tuple[str, str, int], list[tuple[dict[str, Any], Finding]]] = {}
        rows = findings.with_columns(right=pl.col("right") & ~build_is_duplicate_expression()).sort(
            REVIEW_KEY, maintain_order=True
        )
        for key, review_rows in rows.partition_by(REVIEW_KEY, as_dict=True).items():
            by_id = {finding.id: finding for finding in self.results.runs[key].findings}
            kept[key] = [(row, by_id[row["id"]]) for row in review_rows.to_dicts()]
        unfinished = set(self.results.reviews.filter(status="unfinished")["case"])
        changes = []
        for (reviewer, case, repeat), review_findings in kept.items():
            gained = reviewer == self.candidate
            others = kept.get((self.baseline if gained else self.candidate, case, repeat), [])
            matched_defects = {defect for row, _ in others for defect in row["defects"]}
            unpaired = [finding for row, finding in others if not row["right"]]
            for row, finding in review_findings if case not in unfinished else ():
                if row["right"] and matched_defects.issuperset(row["defects"]):
                    continue
                counterpart = next(
                    (other for other in unpaired if anchors_overlap(other.anchor, finding.anchor)), None
                )
                if counterpart and not row["right"]:
                    unpaired.remove(counterpart)
                else:
                    changes.append(FindingChange("gained" if gained else "lost", row["right"], case, finding))
        return changes

    @property
    def verdict(self) -> str:
        """The conclusion. Only F1 is tested, to avoid multiple comparisons."""
        f1 = self.paired_differences.row(-1, named=True)
        if f1["difference"] is None:
            return "nothing can be compared yet"
        if self.has_missing_replies:
            return "some reviews failed or were not verified, so the two cannot be told apart"
        if not f1["differs"]:
            return f"“{self.candidate}” is not shown to differ from “{self.baseline}” in F1"
        return f"“{self.candidate}” is {'better' if f1['difference'] > 0 else 'worse'} than “{self.baseline}”"

    @property
    def has_missing_replies(self) -> bool:
        """Whether a reply or verdict is missing, which may be an outage. Malformed findings do not count."""
        reviews = self.results.reviews.filter(pl.col("status").is_in(["failed", "partial"]))
        runs = (self.results.runs[key] for key in reviews.select(REVIEW_KEY).rows())
        return any(run.status == "failed" or any(p.stage != "finding" for p in run.problems) for run in runs)

    @property
    def f1_summary(self) -> str:
        f1 = self.paired_differences.row(-1, named=True)
        if f1["difference"] is None:
            return "no case that both finished has a defect or a kept finding"
        reuse_warning = (
            f", after {format_count(self.previous_evaluation_count, 'earlier look')} at them"
            if self.previous_evaluation_count
            else ""
        )
        interval_text = f"95% interval {format_interval(f1)}, {format_count(f1['groups'], 'group')}"
        return (
            f"F1 goes from {f1['baseline']:.1%} to {f1['candidate']:.1%} "
            f"({format_percentage_points(f1['difference'])} points; {interval_text}){reuse_warning}"
        )

    @property
    def sentence(self) -> str:
        f1 = self.paired_differences.row(-1, named=True)
        counts = Counter((change.direction, change.is_correct) for change in self.changes)
        sample_size_text = (
            f" About {round_to_two_figures(f1['more_cases'] or 0):,} more cases would settle a gap of "
            "that size."
        )
        return (
            f"{self.verdict}: {self.f1_summary}. "
            f"Defects: {counts['gained', True]:,} gained, {counts['lost', True]:,} lost. "
            f"False alarms: {counts['gained', False]:,} new, {counts['lost', False]:,} removed."
        ) + (sample_size_text if f1["more_cases"] and not (f1["differs"] or self.has_missing_replies) else "")

    def render_metrics_table(self) -> View:
        rows = [
            {name: row[name] for name in ("metric", "baseline", "candidate", "difference")}
            | {"95% interval": format_interval(row), "p": row["p"]}
            for row in self.paired_differences.drop_nulls("difference").to_dicts()
        ]
        formats: dict[str, Format] = {
            "baseline": "{:.1%}",
            "candidate": "{:.1%}",
            "difference": format_percentage_points,
        }
        rendered = table(rows, formats=formats | {"p": format_p_value})
        reuse_warning = [
            "These cases have judged another candidate before, so this result may flatter this one."
        ]
        models = {model for run in self.results.runs.values() for model in run.provenance.models}
        # The overview already displays these notes.
        overview_notes = [*self.results.dataset.notes, *describe_recording_sources(models)]
        notes = [text for text in self.results.notes if text not in overview_notes]
        notes += reuse_warning * bool(self.previous_evaluation_count)
        has_few_groups = len(self.results.dataset.groups) < MIN_RELIABLE_GROUP_COUNT
        few_groups_note = note(
            f"With fewer than {MIN_RELIABLE_GROUP_COUNT} groups the intervals are rough, but p holds."
        )
        return stack(
            *(note(text, "warning") for text in notes), rendered, few_groups_note if has_few_groups else None
        )

    def render_finding_changes(self, limit: int = 30) -> View:
        sections = []
        for kind, title in _CHANGE_TITLES.items():
            if matching := [
                change for change in self.changes if (change.direction, change.is_correct) == kind
            ]:
                rendered = stack(
                    *(render_finding_card(change.finding, change.case) for change in matching[:limit])
                )
                truncation_text = f", of which {limit} are shown" if len(matching) > limit else ""
                sections.append(render_collapsed(f"{title}: {len(matching):,}{truncation_text}", rendered))
        return stack(*sections) if sections else note("Both keep the same findings.")

    def to_dict(self) -> dict[str, Any]:
        changes = [
            {
                "direction": c.direction,
                "right": c.is_correct,
                "case": c.case,
                "place": c.finding.anchor.location,
            }
            | {"message": c.finding.message}
            for c in self.changes
        ]
        return {"paired": self.paired_differences, "changes": changes, "notes": self.results.notes}

    def __repr__(self) -> str:
        return self.sentence

    def _repr_html_(self) -> str:
        return stack(
            note(self.sentence, "heading"), self.render_metrics_table(), self.render_finding_changes()
        ).html


def compute_rule_impact(
    results: Results, reviewer: str, plans: Sequence[Plan], ablation_reviewers: Mapping[str, str]
) -> pl.DataFrame:
    """Compute each rule's finding counts, precision and tokens, and the change in F1 without it.

    `ablation_reviewers` maps a rule's name to the reviewer in `results` that ran without that rule. For
    other rules the change is estimated by removing the findings that cite the rule, which overstates the
    loss if the model would report them anyway.
    """
    reviewer_results = results.select(reviewer)
    bundle_counts = Counter(rule.name for plan in plans for bundle in plan.bundles for rule in bundle.rules)
    findings_by_rule = reviewer_results.findings.partition_by("rule", as_dict=True)
    estimated_reviewers = {
        name: f"{reviewer} without findings of {name}"
        for name in bundle_counts.keys() - ablation_reviewers.keys()
        if (name,) in findings_by_rule
    }
    uncounted_reviews = reviewer_results.reviews.drop("tp", "fp", "fn")
    removals = [
        add_confusion_counts(
            uncounted_reviews, reviewer_results.findings.filter(pl.col("rule").ne_missing(name))
        ).with_columns(reviewer=pl.lit(label))
        for name, label in estimated_reviewers.items()
    ]
    reviews = pl.concat([results.reviews, *removals], how="diagonal")
    reviewer_by_rule = dict(sorted({**ablation_reviewers, **estimated_reviewers}.items()))
    pairs = [(label, reviewer) for label in reviewer_by_rule.values()]
    difference_rows = compute_differences(reviews, "f1", pairs).to_dicts() if pairs else []
    effects = dict(zip(reviewer_by_rule, difference_rows, strict=True))
    prompts, rows = plans[0].prompts, []
    for rule in plans[0].rules:
        kept = (cited := findings_by_rule.get((rule.name,), reviewer_results.findings.clear())).filter("kept")
        size = len(prompts.render_reviewer_prompt([rule, rule]).encode()) - len(
            prompts.render_reviewer_prompt([rule]).encode()
        )
        tokens = ceil(size / BYTES_PER_TOKEN)
        effect = effects.get(rule.name, {})
        rows.append(
            (
                *(rule.name, bundle_counts[rule.name], len(cited), len(kept), kept["right"].sum()),
                (~kept["right"]).sum(),
                *(kept["right"].mean(), tokens, tokens * bundle_counts[rule.name]),
                *(
                    effect.get("difference"),
                    effect.get("low"),
                    effect.get("high"),
                    rule.name in ablation_reviewers,
                ),
            )
        )
    schema = {
        "rule": str,
        "bundles": int,
        "raised": int,
        "kept": int,
        "right": int,
        "wrong": int,
        "precision": float,
        "tokens": int,
        "tokens_in_all": int,
        "f1_without": float,
        "low": float,
        "high": float,
        "measured": bool,
    }
    frame = pl.DataFrame(rows, schema, orient="row")
    return frame.sort("raised", "tokens_in_all", descending=True, maintain_order=True)
