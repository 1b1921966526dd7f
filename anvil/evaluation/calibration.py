"""Fitting a review policy to labels, and estimating its performance on held-out groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, Unpack, get_args

import numpy as np
import polars as pl

from anvil.datasets.cases import Variant
from anvil.datasets.dataset import DatasetSource
from anvil.engine.calibration import Calibration, Provenance
from anvil.engine.errors import InputError, validate_input
from anvil.engine.policy import Policy
from anvil.engine.records import Orientation, hash_json
from anvil.engine.text import format_count
from anvil.evaluation.bounds import compute_lower_bound, estimate_groups_for_bound
from anvil.evaluation.clustering import PANEL_NAME, pool_panel_findings
from anvil.evaluation.confusion_counts import COUNT_COLUMNS, build_rate_expressions, pool_counts
from anvil.evaluation.experiments import ResultsOptions, get_or_run_results
from anvil.evaluation.fitting import Fold, Goal, Sample, iter_held_out_groups
from anvil.evaluation.results import Results
from anvil.evaluation.scoring import IS_FINISHED
from anvil.evaluation.statistics import (
    FloatArray,
    compute_intervals,
    round_to_two_figures,
    validate_comparison_options,
)
from anvil.filesystem import PathLike, translate_file_errors
from anvil.pipeline.setup import open_settings, open_store

PART_COUNT, HELD_OUT_PART_COUNT = 5, 2
"""Groups are split into five parts. Each fold is fitted to three and holds out two."""
MARGIN = 0.05
"""The maximum distance between a useful bound and the measured rate."""
MIN_GROUP_COUNT, MIN_LABEL_COUNT = 5, 10

_NO_VERDICTS_NOTE = (
    "Nothing verified these findings, so precision-first keeps none and recall-first keeps all."
)
_PROMPT_SETTINGS = ("review_prompt", "verify_prompt", "prompts", "rules", "without_rules")
_BIN_COUNT = 5
_THRESHOLDS = np.linspace(0, 1, 101)


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationResult:
    """A fitted calibration and its held-out evaluation. With too few labels, `folds` is empty.

    Trying several goals and keeping the one with the best bound invalidates that bound.
    """

    sample: Sample
    base_policy: Policy
    goal: Goal
    folds: Sequence[Fold]
    name: str = "the sample"
    reviewer: str = "the reviewer"
    notes: Sequence[str] = ()
    status: str = "complete"
    prompt_settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings that overrode the packs' prompts or rules for this reviewer."""

    def with_goal(
        self,
        *,
        cost_ratio: float | None = None,
        target_precision: float | None = None,
        target_recall: float | None = None,
    ) -> CalibrationResult:
        """Return a copy with the threshold for another goal, without refitting the scores."""
        goal = {
            "cost_ratio": cost_ratio,
            "target_precision": target_precision,
            "target_recall": target_recall,
        }
        updated = replace(self, goal=validate_input(Goal, goal, "goal"))
        # The baselines do not depend on the goal, so reuse the cached frame.
        vars(updated)["baselines"] = self.baselines
        return updated

    @cached_property
    def policy(self) -> Policy:
        """The first fold's policy, so that its held-out groups give a valid bound."""
        if not self.folds:
            raise InputError(self.sentence)
        return self.folds[0].get_policy_for_goal(self.goal)

    @property
    def calibration(self) -> Calibration:
        assert self.policy.calibration
        report = {"dataset": self.name, "goal": self.goal.model_dump(exclude_none=True)}
        report |= {"held_out": self.held_out, "bound": self.bound}
        return self.policy.calibration.model_copy(update={"report": report})

    def save(self, path: PathLike | None = None) -> Path:
        """Write the calibration file for `anvil review --calibration`.

        Args:
            path: The output file. The default is a new file in the store directory.

        Returns:
            The path of the file.

        Raises:
            InputError: There are too few labels, or `path` is an existing file that is not a calibration.

        Example:
            >>> import anvil
            >>> anvil.calibrate("bundled", "exhaustive").save("calibration.json").name
            'calibration.json'
        """
        text = self.calibration.model_dump_json(indent=2) + "\n"
        if path is None:
            with open_store(None, open_settings()) as store:
                path = Path(store.directory or "") / f"calibration-{hash_json(text, length=8)}.json"
        file = Path(path).expanduser()
        with translate_file_errors(path):
            if file.is_file() and b'"fitted_to"' not in file.read_bytes():
                raise InputError(f"{path} exists and is not a calibration. Choose another path.")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        return file

    @cached_property
    def findings(self) -> pl.DataFrame:
        """Every finding as the saved calibration decides it. `held_out` marks those not used for fitting."""
        is_held_out = pl.col("group").is_in(
            self.folds[0].held_out.reviews["group"].to_list() if self.folds else []
        )
        return self.sample.findings.with_columns(
            *self.policy.build_decision_columns(), self.policy.build_kept_expression(), held_out=is_held_out
        )

    @cached_property
    def held_out(self) -> dict[str, Any]:
        """Cross-validated counts and rates: each group is decided by the folds that held it out."""
        if not self.folds:
            return dict.fromkeys(("precision", "recall", "f1"))
        total = sum(
            fold.held_out_index.count_at_thresholds(
                np.array([self.goal.select_threshold(fold.training_index)])
            )
            for fold in self.folds
        )
        return _totals_to_rate_frame(np.asarray(total)).row(0, named=True) | {
            "groups": self.sample.reviews["group"].n_unique()
        }

    @cached_property
    def _held_out_trials(self) -> dict[str, tuple[FloatArray, FloatArray]]:
        """For each rate, the hits and trials of each group that the saved calibration held out."""
        tp, fp, fn = (
            self.folds[0]
            .held_out_index.count_by_group(self.goal.select_threshold(self.folds[0].training_index))
            .T
        )
        return {"precision": (tp, tp + fp), "recall": (tp, tp + fn)}

    @cached_property
    def bound(self) -> dict[str, float]:
        """95% lower confidence bounds on the saved calibration's precision and recall."""
        if not self.folds:
            return {}
        bounds = {metric: compute_lower_bound(*counts) for metric, counts in self._held_out_trials.items()}
        return {**bounds, "confidence": 0.95, "groups": len(self._held_out_trials["recall"][0])}

    @cached_property
    def saved_fit_rates(self) -> dict[str, float | None]:
        """The saved calibration's rates on its held-out groups, from which `bound` is computed."""
        return {
            metric: float(hits.sum() / trials.sum()) if trials.any() else None
            for metric, (hits, trials) in self._held_out_trials.items()
        }

    @cached_property
    def baselines(self) -> pl.DataFrame:
        """The counts and rates of each orientation on the same findings, without a calibration."""
        return pool_counts(self.orientations, "orientation")

    @cached_property
    def _provable_target(self) -> float:
        """The target, capped at `MARGIN` below the measured rate so that a bound can reach it."""
        return min(self.goal.target or 1.0, (self.saved_fit_rates[self.goal.metric] or 0) - MARGIN)

    @cached_property
    def labels_needed(self) -> int | None:
        """The estimated number of additional labels for a useful bound, or None if it is unreachable."""
        judged = self.sample.judged_findings
        if not self.folds:
            return max(MIN_LABEL_COUNT - len(judged), MIN_GROUP_COUNT - judged["group"].n_unique(), 1)
        if self.bound[self.goal.metric] >= self._provable_target > 0:
            return 0
        groups = estimate_groups_for_bound(*self._held_out_trials[self.goal.metric], self._provable_target)
        return groups and max(ceil(len(judged) * (groups / self.bound["groups"] - 1)), 1)

    @cached_property
    def precision_recall_curve(self) -> pl.DataFrame:
        """Held-out counts and rates at each threshold."""
        total = sum(
            (fold.held_out_index.count_at_thresholds(_THRESHOLDS) for fold in self.folds),
            np.zeros((len(_THRESHOLDS), 3)),
        )
        return _totals_to_rate_frame(total).with_columns(threshold=_THRESHOLDS)

    @cached_property
    def reliability(self) -> pl.DataFrame:
        """For each bin of held-out scores: the mean score, and the fraction correct with its interval."""
        scored = [
            fold.held_out.judged_findings.with_columns(fold.policy.build_decision_columns())
            for fold in self.folds
        ]
        rows = pl.concat(scored or [self.sample.findings.clear().with_columns(score=0.0)])
        rows = rows.with_columns(
            reviewer=(pl.col("score") * _BIN_COUNT).floor().clip(0, _BIN_COUNT - 1).cast(pl.String)
        )
        counts = rows.group_by("reviewer", "group", "case").agg(
            tp=pl.col("right").sum() / HELD_OUT_PART_COUNT,
            fp=(~pl.col("right")).sum() / HELD_OUT_PART_COUNT,
            fn=pl.lit(0),
        )
        fractions = compute_intervals(counts, resamples=2000).select(
            "reviewer", right="precision", low="precision_low", high="precision_high"
        )
        bins = rows.group_by("reviewer").agg(pl.mean("score"), findings=pl.len() / HELD_OUT_PART_COUNT)
        return bins.join(fractions, on="reviewer").drop("reviewer").sort("score")

    @cached_property
    def orientations(self) -> pl.DataFrame:
        """Each domain under both orientations, with no calibration."""
        frames = (
            pool_counts(
                self.sample.count_under_policy(
                    self.base_policy.model_copy(update={"orientation": orientation})
                ),
                "domain",
            ).select("domain", pl.lit(orientation).alias("orientation"), pl.exclude("domain"))
            for orientation in get_args(Orientation)
        )
        return pl.concat(frames).sort("domain", "orientation")

    @cached_property
    def flips(self) -> pl.DataFrame:
        """What recall-first adds per domain. It is better when the cost ratio exceeds `flips_at`."""
        gained = (pl.col(name).last() - pl.col(name).first() for name in ("tp", "fp"))
        added = self.orientations.group_by("domain", maintain_order=True).agg(
            *gained, known=(pl.col("tp") + pl.col("fn")).first()
        )
        true_positives, false_positives = pl.col("tp"), pl.col("fp")
        better = (
            pl.when((true_positives > 0) & (false_positives > 0))
            .then(
                pl.format(
                    "recall-first, once a miss costs over {} false alarms",
                    (false_positives / true_positives).round(1),
                )
            )
            .when(true_positives > 0)
            .then(pl.lit("recall-first, at any cost ratio"))
            .when(false_positives > 0)
            .then(pl.lit("precision-first, at any cost ratio"))
            .otherwise(pl.lit("neither: they keep the same"))
        )
        return added.select(
            "domain",
            "known",
            more_found=true_positives,
            more_alarms=false_positives,
            flips_at=pl.when(true_positives > 0).then(false_positives / true_positives),
            better=better,
        )

    @property
    def sentence(self) -> str:
        if not self.folds:
            judged = self.sample.judged_findings
            return (
                f"Not enough data to calibrate {self.reviewer}: it takes {MIN_LABEL_COUNT} judged "
                "findings in "
                f"{MIN_GROUP_COUNT} groups. It has {len(judged)} in {judged['group'].n_unique()}, "
                f"so label at least {self.labels_needed} more."
            )
        metric, target, held_out = self.goal.metric, self.goal.target, self.held_out
        if held_out["precision"] is None:
            return f"Aiming at {self.goal}, {self.reviewer} keeps nothing on held-out groups."
        text = (
            f"Aiming at {self.goal}, {self.reviewer} gives {held_out['precision']:.0%} precision at "
            f"{held_out['recall'] or 0:.0%} recall on held-out groups of {self.name}. With 95% confidence "
            f"the saved calibration's {metric} is at least {np.floor(self.bound[metric] * 100):.0f}%"
        )
        if target and self.bound[metric] >= target:
            text += ", which proves the target"
        elif self.labels_needed:
            objective = (
                "proving the target"
                if self._provable_target == target
                else f"raising that to {self._provable_target:.0%}"
            )
            text += (
                f"; {objective} would take about "
                f"{format_count(round_to_two_figures(self.labels_needed), 'more label')}"
            )
        if target and (held_out[metric] or 0) < target - MARGIN:
            text += ". It falls short of the target"
        return f"{text}." + (
            f" Plain {self._equally_good_orientation} does as well, with no calibration."
            if self._equally_good_orientation
            else ""
        )

    @property
    def _equally_good_orientation(self) -> str | None:
        """An orientation that costs no more or, for a target, is at least as good on both rates."""
        held_out, ratio = self.held_out, self.goal.cost_ratio
        false_positives, false_negatives = pl.col("fp") - held_out["fp"], pl.col("fn") - held_out["fn"]
        if ratio:
            as_good = false_positives + ratio * false_negatives <= 0
        else:
            as_good = (false_negatives <= 0) & (pl.col("precision") >= held_out["precision"])
        return next(iter(self.baselines.filter(as_good)["orientation"]), None)

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of calibrate.json."""
        return {
            "status": self.status,
            "dataset": self.name,
            "reviewer": self.reviewer,
            "goal": self.goal.model_dump(exclude_none=True),
            **{name: getattr(self, name) for name in ("held_out", "bound", "labels_needed", "notes")},
            **{
                name: getattr(self, name).to_dicts()
                for name in ("orientations", "baselines", "flips", "reliability")
            },
            "calibration": self.calibration.model_dump(mode="json") if self.folds else None,
        }

    def __repr__(self) -> str:
        return self.sentence


def _totals_to_rate_frame(totals: FloatArray) -> pl.DataFrame:
    return pl.DataFrame(totals / HELD_OUT_PART_COUNT, COUNT_COLUMNS, orient="row").with_columns(
        build_rate_expressions()
    )


def calibrate(
    dataset: Results | DatasetSource = "bundled",
    reviewer: str | None = None,
    *,
    cost_ratio: float | None = None,
    target_precision: float | None = None,
    target_recall: float | None = None,
    seed: int = 0,
    **options: Unpack[ResultsOptions],
) -> CalibrationResult:
    """Fit a score and a threshold to one reviewer's findings.

    Set at most one of `cost_ratio`, `target_precision` and `target_recall`. The default is `cost_ratio=1`.

    Args:
        dataset: The results of an experiment, or anything that `load_dataset` accepts.
        reviewer: The reviewer to calibrate. The default is the one with the most findings or, if all are
            imported tools, a panel of them.
        cost_ratio: The cost of a missed defect, relative to a false positive.
        target_precision: Keep as many findings as possible at this precision.
        target_recall: Keep as few findings as possible at this recall.
        seed: Selects the folds.
        **options: For a data set, the options of `compare`. Several models in `model` form one reviewer,
            as in `anvil review --model A --model B`.

    Returns:
        The calibration, with its held-out rates and confidence bounds.

    Raises:
        InputError: The goal or an option is invalid, or both `reviewer` and `model` are set.

    Example:
        >>> import anvil
        >>> result = anvil.calibrate("bundled", "exhaustive", target_precision=0.9)
        >>> 0 < result.bound["precision"] < 1
        True
    """
    goal_fields = {
        "cost_ratio": cost_ratio,
        "target_precision": target_precision,
        "target_recall": target_recall,
    }
    goal = validate_input(
        Goal, goal_fields if any(v is not None for v in goal_fields.values()) else {"cost_ratio": 1}, "goal"
    )
    validate_comparison_options(seed=seed)
    if isinstance(models := options.get("model"), list | tuple) and models:
        specs = [str(model) for model in models]
        options["model"] = Variant(" + ".join(specs), model=specs)
    if reviewer and (options.get("model") or not isinstance(reviewer, str)):
        raise InputError(f"reviewer: expected one name, and no `model` with it, got {reviewer!r}.")
    results = get_or_run_results(dataset, reviewer, **options)
    if len(results.reviewers) > 1 and not results.runs:
        name, sample = PANEL_NAME, Sample(*pool_panel_findings(results, results.reviewers))
    else:
        reviewer_names = dict.fromkeys(key[0] for key in results.runs) or results.reviewers
        name = max(reviewer_names, key=lambda name: len(results.findings.filter("anchored", reviewer=name)))
        results = results.select(name)
        reviews = results.reviews.filter(IS_FINISHED).drop(COUNT_COLUMNS)
        sample = Sample(reviews, results.findings.join(reviews, on=["case", "repeat"], how="semi"))
    notes = results.notes if results.runs else [*results.notes, _NO_VERDICTS_NOTE]
    if name == PANEL_NAME:
        merged = "" if results.dataset.has_single_attribution else ", with one finding for each topic"
        notes.append(f"The panel pools {', '.join(results.reviewers)}{merged}.")
    fitted = calibrate_sample(sample, goal, *_get_policy_and_provenance(results), seed)
    settings = next((run.settings for run in results.runs.values()), {})
    prompt_settings = {key: settings[key] for key in _PROMPT_SETTINGS if key in settings}
    return replace(
        fitted,
        name=results.dataset.name,
        reviewer=name,
        notes=notes,
        status=results.status,
        prompt_settings=prompt_settings,
    )


def calibrate_sample(
    sample: Sample,
    goal: Goal,
    base_policy: Policy | None = None,
    provenance: Provenance | None = None,
    seed: int = 0,
) -> CalibrationResult:
    """Calibrate directly on frames of reviews and findings."""
    base_policy, judged = base_policy or Policy(), sample.judged_findings
    has_enough_labels = len(judged) >= MIN_LABEL_COUNT and judged["group"].n_unique() >= MIN_GROUP_COUNT
    splits = (
        iter_held_out_groups(set(sample.reviews["group"]), PART_COUNT, HELD_OUT_PART_COUNT, seed)
        if has_enough_labels
        else ()
    )
    folds = [
        Fold.fit_to_training_groups(sample, held_out, base_policy, provenance or Provenance())
        for held_out in splits
    ]
    return CalibrationResult(sample, base_policy, goal, folds)


def _get_policy_and_provenance(results: Results) -> tuple[Policy, Provenance]:
    """Return the base policy and the provenance that a review must match to use this calibration."""
    runs = list(results.runs.values())
    if not runs:
        return Policy(), Provenance(models=tuple(results.reviewers))
    prompts = {domain: prompt_hash for run in runs for domain, prompt_hash in run.provenance.prompts.items()}
    provenance = runs[0].provenance.model_copy(update={"prompts": prompts, "rules": {}})
    return Policy(min_severity=(results.policy or runs[0].policy).min_severity), provenance
