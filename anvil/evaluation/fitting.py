"""Fitting a calibration's score on training groups, and selecting its threshold."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from anvil.engine.calibration import (
    Calibration,
    Feature,
    Provenance,
    build_feature_expressions,
    build_reviewer_indicator,
)
from anvil.engine.policy import Policy
from anvil.engine.records import Record, hash_json
from anvil.engine.specs import normalize_spec
from anvil.evaluation.confusion_counts import add_confusion_counts, build_is_duplicate_expression
from anvil.evaluation.scoring import REVIEW_KEY
from anvil.evaluation.statistics import FloatArray, compute_metric

_PRIOR_WEIGHTS: dict[Feature, float] = {
    "confirmed": 1.0,
    "refuted": -1.0,
    "confidence": 2.0,
    "verdict_confidence": 1.0,
    "agreement": 2.0,
}
"""The prior means of the weights, so that a verdict absent from the training data still has an effect."""
_FEATURE_PENALTY, _REVIEWER_PENALTY, _INTERCEPT_PENALTY = 0.15, 2.0, 0.01
"""The ridge penalty of each kind of weight: the inverse of its prior variance."""
_VETO_SCORE = 2.0
"""The score assigned to vetoes. It exceeds every real score."""


class Goal(Record):
    """The objective of a threshold. With no field set, it is the best F1."""

    cost_ratio: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The cost of a missed defect, relative to a false positive."""
    target_precision: float | None = Field(default=None, gt=0, lt=1)
    target_recall: float | None = Field(default=None, gt=0, lt=1)

    @model_validator(mode="after")
    def _validate_single_goal(self) -> Self:
        if len(self.model_dump(exclude_none=True)) > 1:
            raise ValueError("set only one of cost_ratio, target_precision and target_recall")
        return self

    @property
    def metric(self) -> Literal["precision", "recall"]:
        """The rate whose bound matters most for this goal."""
        return "recall" if self.target_recall or (self.cost_ratio or 0) > 1 else "precision"

    @property
    def target(self) -> float | None:
        return self.target_precision or self.target_recall

    def __str__(self) -> str:
        if self.target:
            return f"{self.target * 100:g}% {self.metric}"
        if self.cost_ratio:
            cost_text = f"{self.cost_ratio:g} false alarm{'s' * (self.cost_ratio != 1)}"
            return f"the least cost when a miss is worth {cost_text}"
        return "the best F1"

    def select_threshold(self, training: ScoreIndex) -> float:
        """Select the threshold that meets the goal on the training groups, or else comes closest."""
        if self.cost_ratio:
            return 1 / (1 + self.cost_ratio)
        if self.target is None:  # For a calibrated score, the best threshold is half the best F1.
            return training.best_f1 / 2
        thresholds, (tp, fp, fn) = training.threshold_counts[0], training.threshold_counts[1].T
        # Subtract half a standard error to offset the bias of selecting the best point on the curve.
        trials = np.maximum(tp + (fp if self.target_precision else fn), 1)
        value = tp / trials - np.sqrt(self.target * (1 - self.target) / trials) / 2
        reached = np.flatnonzero(value >= min(self.target, value.max()))
        if self.target_precision:
            reached = reached[tp[reached] == tp[reached].max()]
        return float(thresholds[reached[0]])


@dataclass(frozen=True)
class Sample:
    """One reviewer's reviews and findings."""

    reviews: pl.DataFrame
    findings: pl.DataFrame

    def select_groups(self, groups: Collection[str]) -> Sample:
        is_selected = pl.col("group").is_in(list(groups))
        return Sample(self.reviews.filter(is_selected), self.findings.filter(is_selected))

    @cached_property
    def judged_findings(self) -> pl.DataFrame:
        """The findings that a score is fitted to. Among duplicates, only one is `right`."""
        likelihood = Calibration(
            intercept=0, weights=_PRIOR_WEIGHTS, threshold=0, fitted_to=Provenance()
        ).build_score_expression()
        rows = self.findings.filter("anchored", pl.col("right").is_not_null())
        rows = rows.sort(likelihood, descending=True, maintain_order=True).with_columns(
            repeats=build_is_duplicate_expression()
        )
        return rows.with_columns(pl.col("right") & ~pl.col("repeats"))

    def count_under_policy(self, policy: Policy) -> pl.DataFrame:
        return add_confusion_counts(self.reviews, self.findings.with_columns(policy.build_kept_expression()))

    def fit_policy(self, policy: Policy, provenance: Provenance) -> Policy:
        """Return `policy` with a score fitted to these findings."""
        rows = self.judged_findings
        names = sorted({normalize_spec(name) for name in rows["reviewers"].explode().drop_nulls().unique()})
        names = names if len(names) > 1 else []
        outcome = pl.col("right").cast(pl.Float64)
        columns = [
            *(build_feature_expressions()[name] for name in _PRIOR_WEIGHTS),
            *map(build_reviewer_indicator, names),
            outcome,
        ]
        table = rows.select(column.alias(str(n)) for n, column in enumerate(columns)).to_numpy()
        prior = np.array([0.0, *_PRIOR_WEIGHTS.values(), *[0.0] * len(names)])
        penalty = np.repeat(
            [_INTERCEPT_PENALTY, _FEATURE_PENALTY, _REVIEWER_PENALTY], [1, len(_PRIOR_WEIGHTS), len(names)]
        )
        design = np.column_stack([np.ones(len(table)), table[:, :-1]])
        intercept, *weights = _fit_ridge_logistic(design, table[:, -1], prior, penalty).round(6).tolist()
        calibration = Calibration(
            intercept=intercept,
            weights=dict(zip(_PRIOR_WEIGHTS, weights, strict=False)),
            reviewers=dict(zip(names, weights[len(_PRIOR_WEIGHTS) :], strict=True)),
            threshold=0.5,
            fitted_to=provenance,
        )
        return policy.model_copy(update={"calibration": calibration})


class ScoreIndex:
    """A sample's findings sorted by score, for counting at any threshold by binary search."""

    def __init__(self, sample: Sample, policy: Policy) -> None:
        assert policy.calibration
        # Compute which findings every threshold keeps (vetoes), and which any threshold can keep.
        is_always_kept, is_keepable = (
            replace_threshold(policy, threshold).build_kept_expression() for threshold in (_VETO_SCORE, 0.0)
        )
        score = (
            pl.when(is_always_kept).then(_VETO_SCORE).otherwise(policy.calibration.build_score_expression())
        )
        defect_counts = (
            sample.reviews.group_by("group").agg(pl.sum("known")).sort("group").with_row_index("at")
        )
        judged = sample.findings.lazy().filter(is_keepable, pl.col("right").is_not_null())
        rows = (
            judged.join(defect_counts.lazy(), on="group")
            .select(*REVIEW_KEY, "defects", "at", level=score)
            .collect()
        )
        correct = rows.filter(pl.col("defects").list.len() > 0)
        matches = (correct.explode("defects"), correct.with_columns(pl.col("defects").list.first()))
        best_matches = (
            frame.group_by(*REVIEW_KEY, "defects").agg(pl.max("level"), pl.first("at")) for frame in matches
        )
        ordered = [frame.sort("level") for frame in (rows, *best_matches)]
        self._defect_counts = defect_counts["known"].to_numpy()
        self._scores = [frame["level"].to_numpy() for frame in ordered]
        self._groups = [frame["at"].to_numpy() for frame in ordered]

    def count_at_thresholds(self, thresholds: FloatArray) -> FloatArray:
        """Return one row of tp, fp and fn per threshold."""
        kept, tp, non_duplicates = (
            len(scores) - np.searchsorted(scores, thresholds) for scores in self._scores
        )
        return np.column_stack([tp, kept - non_duplicates, self._defect_counts.sum() - tp]).astype(float)

    def count_by_group(self, threshold: float) -> FloatArray:
        """Return one row of tp, fp and fn per group."""
        kept, tp, non_duplicates = (
            np.bincount(groups[np.searchsorted(scores, threshold) :], minlength=len(self._defect_counts))
            for scores, groups in zip(self._scores, self._groups, strict=True)
        )
        return np.column_stack([tp, kept - non_duplicates, self._defect_counts - tp]).astype(float)

    @cached_property
    def threshold_counts(self) -> tuple[FloatArray, FloatArray]:
        """Each threshold that changes the counts, in descending order, and the counts at it."""
        scores = np.unique(self._scores[0][self._scores[0] < _VETO_SCORE].round(9))[::-1]
        # Use midpoints between scores, so that rounding cannot move a finding across a threshold.
        thresholds = (np.append(1.0, scores) + np.append(scores, 0.0)) / 2
        return thresholds, self.count_at_thresholds(thresholds)

    @cached_property
    def best_f1(self) -> float:
        return float(np.nan_to_num(compute_metric(self.threshold_counts[1], "f1")).max())


def replace_threshold(policy: Policy, threshold: float) -> Policy:
    assert policy.calibration
    return policy.model_copy(
        update={"calibration": policy.calibration.model_copy(update={"threshold": threshold})}
    )


def _fit_ridge_logistic(
    design: FloatArray, outcome: FloatArray, prior: FloatArray, penalty: FloatArray
) -> FloatArray:
    """Fit a ridge logistic regression by Newton's method with step halving."""

    def compute_penalized_loss(weights: FloatArray) -> float:
        logit = design @ weights
        return float((np.logaddexp(0, logit) - outcome * logit).sum() + penalty @ (weights - prior) ** 2 / 2)

    weights = np.zeros(len(prior))
    for _ in range(100):
        probability = (1 + np.tanh(design @ weights / 2)) / 2
        gradient = design.T @ (probability - outcome) + penalty * (weights - prior)
        step = np.linalg.solve(
            (design.T * probability * (1 - probability)) @ design + np.diag(penalty), gradient
        )
        if np.abs(step).max() < 1e-7:
            break
        current_loss = compute_penalized_loss(weights)
        while compute_penalized_loss(weights - step) > current_loss + 1e-9:
            step /= 2
        weights = weights - step
    return weights


@dataclass(frozen=True)
class Fold:
    """A policy fitted to the training groups, and the sample that was held out."""

    policy: Policy
    training_index: ScoreIndex
    held_out: Sample

    @classmethod
    def fit_to_training_groups(
        cls, sample: Sample, held_out: Collection[str], policy: Policy, provenance: Provenance
    ) -> Self:
        training = sample.select_groups(set(sample.reviews["group"]) - set(held_out))
        fitted = training.fit_policy(policy, provenance)
        return cls(fitted, ScoreIndex(training, fitted), sample.select_groups(held_out))

    def get_policy_for_goal(self, goal: Goal) -> Policy:
        return replace_threshold(self.policy, goal.select_threshold(self.training_index))

    @cached_property
    def held_out_index(self) -> ScoreIndex:
        return ScoreIndex(self.held_out, self.policy)


def iter_held_out_groups(
    groups: Collection[str], part_count: int, width: int, seed: int
) -> Iterator[Sequence[str]]:
    """Split the groups into `part_count` parts by hash, and yield each cyclic run of `width` parts."""
    shuffled = sorted(groups, key=lambda group: hash_json(seed, group))
    for first in range(part_count):
        yield [group for n, group in enumerate(shuffled) if (n - first) % part_count < width]
