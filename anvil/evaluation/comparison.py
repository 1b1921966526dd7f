"""Comparing reviewers, with confidence intervals and paired tests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, Literal, Unpack

import polars as pl

from anvil.datasets.dataset import DatasetSource
from anvil.engine.records import Finding
from anvil.engine.run import Run
from anvil.engine.text import format_count
from anvil.evaluation import statistics
from anvil.evaluation.clustering import PANEL_NAME
from anvil.evaluation.confusion_counts import COUNT_COLUMNS
from anvil.evaluation.disagreements import TIERS, find_disagreements
from anvil.evaluation.ensemble import Panel, select_best_panel
from anvil.evaluation.experiments import ResultsOptions, get_or_run_results
from anvil.evaluation.results import WORD_OVERLAP_JUDGE, Results
from anvil.evaluation.scoring import IS_FINISHED, REVIEW_KEY

COST_DESCRIPTIONS = {
    "usd": "US dollars for one review",
    "tokens": "tokens for one review",
    "comments": "findings to read in one review, as no other cost is known",
}
"""The cost measures of the frontier. It uses the first that is available for all reviewers."""
SINGLE_ATTRIBUTION_NOTE = (
    "This data set credits each defect to just one reviewer. So no two seem to agree, and any panel of them "
    "would seem to win: neither is measured."
)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The comparison of several reviewers. Each attribute is computed on first access."""

    results: Results
    metric: str = "f1"
    gap: float | None = None
    seed: int = 0

    @cached_property
    def leaderboard(self) -> pl.DataFrame:
        """One row per reviewer, best first. Costs are means per review, and `seconds` is the median."""
        reviews = self.results.reviews.filter(IS_FINISHED)
        findings = self.results.findings.join(reviews, on=REVIEW_KEY, how="semi")
        mean_costs = (pl.when(~pl.col(name).has_nulls()).then(pl.mean(name)) for name in ("usd", "tokens"))
        review_totals = reviews.group_by("reviewer").agg(
            pl.col(*COUNT_COLUMNS).sum(),
            *mean_costs,
            pl.median("seconds"),
            reviews=pl.len(),
            failures=(pl.col("status") != "complete").sum(),
        )
        finding_totals = findings.group_by("reviewer").agg(
            anchor_rate=pl.col("anchored").filter(pl.col("tier").is_not_null()).mean(),
            comments=pl.sum("kept"),
            vetoes=pl.sum("veto"),
            wrong_vetoes=(pl.col("veto") & ~pl.col("right")).sum(),
        )
        leaderboard = statistics.compute_intervals(reviews, seed=self.seed).join(review_totals, on="reviewer")
        leaderboard = leaderboard.join(finding_totals, on="reviewer", how="left")
        leaderboard = leaderboard.with_columns(pl.col("comments", "vetoes", "wrong_vetoes").fill_null(0))
        leaderboard = leaderboard.with_columns(pl.col("comments") / pl.col("reviews"))
        return leaderboard.sort(self.metric, "reviewer", descending=[True, False], nulls_last=True)

    @cached_property
    def differences(self) -> pl.DataFrame:
        """One row per pair, with the better reviewer as `a`. See `statistics.compute_differences`."""
        pairs = list(combinations(self.leaderboard["reviewer"], 2))
        return statistics.compute_differences(
            self.results.reviews, self.metric, pairs, gap=self.gap, seed=self.seed
        )

    @cached_property
    def agreement(self) -> pl.DataFrame:
        """For each pair, Cohen's kappa on which defects they find, and the fraction that is the `same`."""
        detections, data = _build_detection_frame(self.results), self.results.dataset
        if data.has_single_attribution:
            detections = detections.filter(
                ~pl.col("reviewer").is_in([review.reviewer for review in data.external_results])
            )
        return _compute_pairwise_kappas(detections, "reviewer", ["case", "repeat", "defect"])

    @cached_property
    def judge_agreement(self) -> pl.DataFrame:
        """For each pair of judges, kappa on whether each reviewer found each defect."""
        results, decisions = self.results, self.results.dataset.judge_decisions
        if decisions is None:
            decisions = _build_detection_frame(replace(results, judge=None) if results.judge else results)
            decisions = decisions.with_columns(judge=pl.lit(WORD_OVERLAP_JUDGE))
            if results.judge:
                decisions = decisions.vstack(
                    _build_detection_frame(results).with_columns(judge=pl.lit(results.judge.spec))
                )
        return _compute_pairwise_kappas(
            decisions.join(results.reviews, on=REVIEW_KEY, how="semi", maintain_order="left"),
            "judge",
            [*REVIEW_KEY, "defect"],
        )

    @cached_property
    def cost_column(self) -> str:
        """The leaderboard's column that the frontier uses."""
        leaderboard = self.leaderboard
        return next(
            (c for c in COST_DESCRIPTIONS if not leaderboard[c].has_nulls() and leaderboard[c].sum() > 0),
            "comments",
        )

    @cached_property
    def frontier(self) -> pl.DataFrame:
        """Each reviewer's cost and quality. It is `on_frontier` if no other is both cheaper and as good."""
        leaderboard = self.leaderboard.select(
            "reviewer",
            cost=self.cost_column,
            quality=self.metric,
            low=f"{self.metric}_low",
            high=f"{self.metric}_high",
        ).sort("cost", "quality", descending=[False, True], nulls_last=True, maintain_order=True)
        quality = pl.col("quality").fill_null(0)
        improves_quality = quality > quality.cum_max().shift(fill_value=-1)
        return leaderboard.with_columns(on_frontier=improves_quality).with_columns(
            pl.first("on_frontier").over("cost", "quality")
        )

    @cached_property
    def panel(self) -> Panel | None:
        """The best panel, evaluated on held-out groups. If it is None, `panel_sentence` gives the reason."""
        return (
            None
            if self.results.dataset.has_single_attribution
            else select_best_panel(self.results, self.seed)
        )

    @cached_property
    def panel_summary(self) -> dict[str, Any] | None:
        """The panel's rates and intervals, and its paired F1 difference from the best single reviewer."""
        if self.panel is None:
            return None
        ranked = self.leaderboard.sort("f1", descending=True, nulls_last=True, maintain_order=True)
        best = ranked["reviewer"][0]
        columns = ["reviewer", "case", "group", *COUNT_COLUMNS]
        combined = pl.concat([frame.select(columns) for frame in (self.panel.reviews, self.results.reviews)])
        paired = statistics.compute_differences(combined, "f1", [(PANEL_NAME, best)], seed=self.seed)
        rates = statistics.compute_intervals(self.panel.reviews, seed=self.seed).row(0, named=True)
        difference = paired.select("difference", "low", "high", "p", "differs").row(0, named=True)
        return {**rates, "members": list(self.panel.members), "best_single": best, **difference}

    @cached_property
    def disagreements(self) -> pl.DataFrame:
        """Each topic on which the reviewers differ, with its tier, in descending labelling priority."""
        return find_disagreements(self.results, self.differences)

    @property
    def tiers(self) -> dict[str, int]:
        """The number of disagreements in each tier. A disagreement may be in several."""
        return {tier: int(self.disagreements["tiers"].list.contains(tier).sum()) for tier in TIERS}

    def get_items_to_label(self) -> list[tuple[str, Run, Finding]]:
        """Return the case, run and finding of each disagreement that has a run, in priority order."""
        rows = self.disagreements.select(*REVIEW_KEY, "id").rows()
        runs = [(row, self.results.runs[row[:3]]) for row in rows if row[:3] in self.results.runs]
        return [(row[1], run, next(f for f in run.findings if f.id == row[3])) for row, run in runs]

    @property
    def sentence(self) -> str:
        incomplete_count = int((self.results.reviews["status"] != "complete").sum())
        return self._ranking_summary + (
            f" {format_count(incomplete_count, 'review')} failed or did not finish."
            if incomplete_count
            else ""
        )

    @property
    def _ranking_summary(self) -> str:
        name, metric = self.results.dataset.name, statistics.METRIC_NAMES[self.metric]
        if self.leaderboard.is_empty() or self.leaderboard[self.metric][0] is None:
            return f"Not enough data: no reviewer has a {metric} on {name}."
        best = self.leaderboard.row(0, named=True)
        value, low, high = (best[f"{self.metric}{end}"] for end in ("", "_low", "_high"))
        pairs_with_best = self.differences.filter(pl.col("a") == best["reviewer"])
        tied = (self.leaderboard[self.metric] == value).sum() > 1
        predicate = (
            f"{'shares' if tied else 'has'} the best {metric}," if len(pairs_with_best) else f"has {metric}"
        )
        text = (
            f"On {name}, {best['reviewer']} {predicate} {value:.1%} (95% interval {low:.1%} to {high:.1%})."
        )
        insignificant_pairs = pairs_with_best.filter(~pl.col("differs"))
        if len(pairs_with_best) and not len(insignificant_pairs):
            return f"{text} It is ahead of every other reviewer by more than chance."
        if len(insignificant_pairs):
            closest_pair = insignificant_pairs.row(0, named=True)
            others = (
                f" or {format_count(len(insignificant_pairs) - 1, 'other')}"
                if len(insignificant_pairs) > 1
                else ""
            )
            text += f" There is not enough data to tell it from {closest_pair['b']}{others}"
            if closest_pair["more_cases"]:
                points = 100 * (self.gap or abs(closest_pair["difference"]))
                more_cases = format_count(
                    statistics.round_to_two_figures(closest_pair["more_cases"]), "more case"
                )
                text += f": showing a gap of {points:.1f} points would take about {more_cases}"
            text += "."
        return text

    @property
    def panel_sentence(self) -> str:
        if self.results.dataset.has_single_attribution:
            return SINGLE_ATTRIBUTION_NOTE
        if not (panel := self.panel_summary) or panel["difference"] is None:
            return "Not enough data for a panel: it takes two reviewers and ten groups."
        members, points = panel["members"], 100 * panel["difference"]
        member_names = " + ".join(members) if len(members) <= 3 else f"all {len(members)} reviewers"
        opening = (
            f"The best panel ({member_names})"
            if len(members) > 1
            else f"No panel won: most folds chose {member_names} alone. What the folds chose"
        )
        gap = f"{abs(points):.1f} points {'above' if points > 0 else 'below'}" if points else "level with"
        return (
            f"{opening} reaches an F1 of {panel['f1']:.1%} on held-out groups, "
            f"{gap} {panel['best_single']}, "
            f"which is {'more than' if panel['differs'] else 'within'} chance (p = {panel['p']:.2g})."
        )

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of compare.json."""
        frames = ("leaderboard", "differences", "agreement", "judge_agreement", "frontier")
        return {
            "status": self.results.status,
            "dataset": self.results.dataset.name,
            "metric": self.metric,
            **{name: getattr(self, name).to_dicts() for name in frames},
            "panel": self.panel_summary,
            "tiers": self.tiers,
            "disagreements": self.disagreements.head(50).to_dicts(),
            "notes": self.results.notes,
        }

    def __repr__(self) -> str:
        return self.sentence


def _build_detection_frame(results: Results) -> pl.DataFrame:
    """Return, for each review and known defect, whether a kept finding matches it."""
    finished = results.reviews.filter(IS_FINISHED, pl.col("known") > 0)
    all_defects = finished.select(*REVIEW_KEY, defect=pl.int_ranges("known")).explode("defect")
    matched = results.findings.filter("kept").select(*REVIEW_KEY, defect="defects").explode("defect").unique()
    joined = all_defects.join(
        matched.with_columns(found=True), on=[*REVIEW_KEY, "defect"], how="left", maintain_order="left"
    )
    return joined.with_columns(pl.col("found").fill_null(False))


def _compute_pairwise_kappas(
    decisions: pl.DataFrame, rater_column: str, item_columns: list[str]
) -> pl.DataFrame:
    by_rater = {
        name: part.select(*item_columns, "found")
        for (name,), part in decisions.group_by(rater_column, maintain_order=True)
    }
    rows = []
    for a, b in combinations(by_rater, 2):
        first, second = (
            by_rater[a].join(by_rater[b], on=item_columns).select("found", "found_right").to_numpy().T
        )
        same = float((first == second).mean()) if len(first) else None
        rows.append((a, b, statistics.compute_cohens_kappa(first, second), same, len(first)))
    return pl.DataFrame(rows, {"a": str, "b": str, "kappa": float, "same": float, "items": int}, orient="row")


def compare(
    dataset: Results | DatasetSource = "bundled",
    reviewers: str | Sequence[str] | None = None,
    *,
    metric: Literal["precision", "recall", "f1"] | None = None,
    gap: float | None = None,
    seed: int = 0,
    **options: Unpack[ResultsOptions],
) -> Comparison:
    """Compare the reviewers of an experiment's results, or of a data set.

    Args:
        dataset: The results of an experiment, or anything that `load_dataset` accepts.
        reviewers: The names of the reviewers to compare. The default is all of them.
        metric: The ranking metric. The default is F1, or precision if the data set credits each defect to
            only one reviewer.
        gap: The difference for which to estimate the required cases. The default is the observed one.
        seed: Seeds the resampling and the folds.
        **options: `domain` and, for a data set, `data_dir`, `judge`, `model` (one or more to run),
            `findings` (other tools', by name), and the options of `experiment`.

    Returns:
        The leaderboard, the paired differences, and the other analyses.

    Raises:
        InputError: An option is invalid, a reviewer is unknown, or an experiment option is set for results
            that already exist.

    Example:
        >>> import anvil
        >>> len(anvil.compare("bundled", ["default", "exhaustive"]).differences)
        1
    """
    metric_name = metric and metric.lower()
    statistics.validate_comparison_options(metric_name, gap, seed)
    results = get_or_run_results(dataset, reviewers, **options)
    return Comparison(
        results, metric_name or ("precision" if results.dataset.has_single_attribution else "f1"), gap, seed
    )
