"""Selecting and weighting a panel (an ensemble) of reviewers by cross-validation."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import polars as pl

from anvil.engine.calibration import Provenance
from anvil.engine.policy import Policy
from anvil.evaluation.clustering import pool_panel_findings
from anvil.evaluation.confusion_counts import add_confusion_counts, pool_counts
from anvil.evaluation.fitting import Fold, Goal, Sample, iter_held_out_groups
from anvil.evaluation.results import Results
from anvil.evaluation.scoring import IS_FINISHED

FOLD_COUNT = 10
_MIN_F1_GAIN = 0.005
"""The minimum F1 gain that justifies a larger panel."""


@dataclass(frozen=True)
class Panel:
    """Held-out results of a panel: each group is decided by a panel that was selected without it."""

    reviews: pl.DataFrame
    findings: pl.DataFrame
    members: tuple[str, ...]
    """The reviewers that most folds chose."""
    folds: tuple[tuple[str, ...], ...]
    """The held-out groups of each fold."""


def select_best_panel(results: Results, seed: int = 0) -> Panel | None:
    """Cross-validate the selection of members (the best one, two, three or all), weights and threshold."""
    shared = results.reviews.filter(IS_FINISHED)
    shared = shared.filter(pl.len().over("case", "repeat") == len(results.reviewers))
    groups = set(shared["group"])
    if len(results.reviewers) < 2 or len(groups) < FOLD_COUNT:
        return None

    @cache
    def build_panel_sample(members: tuple[str, ...]) -> Sample:
        reviews, findings = pool_panel_findings(results, list(members))
        return Sample(*(f.join(shared, on=["case", "repeat"], how="semi") for f in (reviews, findings)))

    reviews, findings, selection_counts = [], [], Counter[tuple[str, ...]]()
    folds = tuple(map(tuple, iter_held_out_groups(groups, FOLD_COUNT, 1, seed)))
    for held_out in folds:
        training_totals = pool_counts(shared.filter(~pl.col("group").is_in(held_out)), "reviewer")
        ranked = training_totals.sort("f1", "reviewer", descending=[True, False], nulls_last=True)["reviewer"]
        member_sets = dict.fromkeys(tuple(sorted(ranked[:size])) for size in (1, 2, 3, len(ranked)))
        fitted = {
            member_set: Fold.fit_to_training_groups(
                build_panel_sample(member_set), held_out, Policy(), Provenance()
            )
            for member_set in member_sets
        }
        training_f1 = {member_set: fold.training_index.best_f1 for member_set, fold in fitted.items()}
        member_set = next(
            member_set
            for member_set in member_sets
            if training_f1[member_set] >= max(training_f1.values()) - _MIN_F1_GAIN
        )
        selection_counts[member_set] += 1
        policy, held_out_sample = fitted[member_set].get_policy_for_goal(Goal()), fitted[member_set].held_out
        findings.append(
            held_out_sample.findings.with_columns(
                *policy.build_decision_columns(), policy.build_kept_expression()
            )
        )
        reviews.append(add_confusion_counts(held_out_sample.reviews, findings[-1]))
    return Panel(pl.concat(reviews), pl.concat(findings), selection_counts.most_common(1)[0][0], folds)
