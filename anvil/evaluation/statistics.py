"""Confidence intervals and paired tests. The unit is the group, because its findings are correlated.

The input is a frame of reviews with `reviewer`, `case`, `group`, `tp`, `fp` and `fn`. Results are seeded. A
case's repeats are averaged, because they are not independent samples.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import ceil, sqrt
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
lazy from scipy.special import ndtr, ndtri, stdtrit

from anvil.engine.errors import InputError, suggest_name
from anvil.evaluation.confusion_counts import COUNT_COLUMNS
from anvil.evaluation.scoring import IS_FINISHED

FloatArray = NDArray[np.float64]

METRIC_NAMES = {"precision": "precision", "recall": "recall", "f1": "F1"}
METRICS = tuple(METRIC_NAMES)
CONFIDENCE_LEVEL = 0.95
POWER = 0.8
RESAMPLE_COUNT = 10_000
MIN_RELIABLE_GROUP_COUNT = 10
"""The minimum group count at which the intervals have about their nominal coverage."""

_WEIGHTS = {"precision": (1, 0), "recall": (0, 1), "f1": (0.5, 0.5)}
"""Each metric is tp / (tp + a fp + b fn)."""
_MAX_BATCH_CELLS = 1 << 21


def compute_metric(counts: FloatArray, metric: str) -> FloatArray:
    """Compute a metric from counts whose last axis is tp, fp and fn. 0/0 is NaN."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(counts[..., 0] / (counts @ np.array([1, *_WEIGHTS[metric]], float)))


def compute_intervals(reviews: Any, *, resamples: int = RESAMPLE_COUNT, seed: int = 0) -> pl.DataFrame:
    """Compute each reviewer's precision, recall and F1, with 95% intervals from a bootstrap over groups."""
    rows = []
    for reviewer, cases in _average_repeats_by_reviewer(reviews).items():
        counts = _sum_counts_by_group(cases)
        total, resampled = counts.sum(axis=0), _bootstrap_totals(counts, resamples, seed)
        row: dict[str, Any] = {"reviewer": reviewer}
        for metric in METRICS:
            low, high = _compute_percentile_interval(compute_metric(resampled, metric), len(counts), 0.0)
            # The bootstrap interval collapses if every group is perfect, so widen it to Wilson's.
            wilson_low, wilson_high = _compute_wilson_interval(total, metric)
            row[metric] = float(compute_metric(total, metric))
            row |= {f"{metric}_low": min(low, wilson_low), f"{metric}_high": max(high, wilson_high)}
        rows.append(row)
    names = [f"{metric}{end}" for metric in METRICS for end in ("", "_low", "_high")]
    return pl.DataFrame(rows, {"reviewer": pl.String, **dict.fromkeys(names, pl.Float64)}).fill_nan(None)


def compute_differences(
    reviews: Any,
    metric: str = "f1",
    pairs: Sequence[tuple[str, str]] | None = None,
    *,
    gap: float | None = None,
    resamples: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> pl.DataFrame:
    """Compute `a` minus `b` for each pair, on the cases that both finished, and test its significance.

    `p` is from a permutation test that swaps the two within groups, which is valid for any group count.
    `differs` applies Holm's correction over all pairs; the interval is uncorrected. `groups_needed` gives 80%
    power to detect `gap` (by default the observed difference), and `more_cases` is the shortfall. Pairs that
    were selected after seeing the results need the correction over all pairs.
    """
    validate_comparison_options(metric, gap, seed)
    cases_by_reviewer = _average_repeats_by_reviewer(reviews)
    pairs = list(combinations(cases_by_reviewer, 2) if pairs is None else pairs)
    cases = {name: frozenset(frame["case"]) for name, frame in cases_by_reviewer.items()}
    batches: dict[frozenset[str], list[tuple[str, str]]] = {}
    for a, b in pairs:
        batches.setdefault(cases.get(a, frozenset()) & cases.get(b, frozenset()), []).append((a, b))
    z_sum = ndtri(1 - (1 - CONFIDENCE_LEVEL) / 2 / max(len(pairs), 1)) + ndtri(POWER)
    rows = {(a, b): {"a": a, "b": b, "p": 1.0, "groups": 0} for a, b in pairs}
    for shared, batch in batches.items():
        if not shared:
            continue
        names = list(dict.fromkeys(name for pair in batch for name in pair))
        counts = np.stack(
            [
                _sum_counts_by_group(cases_by_reviewer[n].filter(pl.col("case").is_in(list(shared))))
                for n in names
            ],
            axis=1,
        )
        group_count, total = len(counts), counts.sum(axis=0)
        resampled, swapped = (
            compute_metric(_bootstrap_totals(counts, resamples, seed), metric),
            _sample_permutation_totals(counts, resamples, seed),
        )
        for pair in batch:
            i, j = map(names.index, pair)
            difference, gaps = (
                float(compute_metric(total[i], metric) - compute_metric(total[j], metric)),
                resampled[:, i] - resampled[:, j],
            )
            swapped_counts = swapped[:, j] - swapped[:, i]
            null_differences = np.nan_to_num(
                compute_metric(total[i] + swapped_counts, metric)
                - compute_metric(total[j] - swapped_counts, metric),
                nan=1,
            )
            low, high = _compute_percentile_interval(gaps, group_count, -1.0)
            rows[pair] |= {"difference": difference, "low": low, "high": high, "groups": group_count}
            if np.isnan(difference):
                continue
            # The bootstrap interval collapses if all groups have the same difference, so enforce a minimum
            # width.
            unobserved_fraction = _bound_unobserved_fraction(total[[i, j]].mean(axis=0), metric)
            rows[pair]["low"] = min(low, difference - unobserved_fraction * (1 + difference))
            rows[pair]["high"] = max(high, difference + unobserved_fraction * (1 - difference))
            rows[pair]["p"] = (1 + np.sum(np.abs(null_differences) >= abs(difference) - 1e-12)) / (
                1 + resamples
            )
            if (effect_size := gap or abs(difference)) > 1e-9 and (
                standard_error := float(np.nanstd(gaps))
            ) > 1e-9:
                needed = ceil(group_count * (z_sum * standard_error / effect_size) ** 2)
                more_cases = ceil(max(needed - group_count, 0) * len(shared) / group_count)
                rows[pair] |= {"groups_needed": needed, "more_cases": more_cases}
    schema: dict[str, Any] = {"a": str, "b": str, **dict.fromkeys(("difference", "low", "high", "p"), float)}
    frame = pl.DataFrame(
        list(rows.values()), schema | dict.fromkeys(("groups", "groups_needed", "more_cases"), int)
    )
    adjusted = pl.Series(adjust_p_values_holm(frame["p"].to_numpy()))
    return frame.fill_nan(None).with_columns(p_holm=adjusted, differs=adjusted <= 1 - CONFIDENCE_LEVEL)


def validate_comparison_options(metric: str | None = None, gap: float | None = None, seed: int = 0) -> None:
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"seed: expected an integer of 0 or more, got {seed!r}.")
    if metric is not None and metric not in METRICS:
        raise InputError(f"metric: there is no {metric!r}. {suggest_name(metric, METRICS)}")
    if gap is not None and not (isinstance(gap, float) and 0 < gap < 1):
        raise InputError(f"gap: expected a fraction between 0 and 1, such as 0.05, got {gap!r}.")


def round_to_two_figures(estimate: int) -> int:
    """Round a sample size estimate to two significant figures."""
    return int(float(f"{estimate:.2g}"))


def format_p_value(p: float) -> str:
    return f"{p:.3f}" if p >= 0.001 else "< 0.001"


def adjust_p_values_holm(p: FloatArray) -> FloatArray:
    """Adjust p-values by Holm's method, which controls the family-wise error rate."""
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)), 1)
    return adjusted


def compute_cohens_kappa(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> float | None:
    """Compute Cohen's kappa. Return None if either rater is constant, which would always give 0."""
    if len(set(first)) < 2 or len(set(second)) < 2:
        return None
    expected_agreement = float(first.mean() * second.mean() + (1 - first.mean()) * (1 - second.mean()))
    return (float((first == second).mean()) - expected_agreement) / (1 - expected_agreement)


def _average_repeats_by_reviewer(reviews: Any) -> dict[str, pl.DataFrame]:
    frame = reviews if isinstance(reviews, pl.DataFrame) else pl.from_pandas(reviews)
    for name in {"reviewer", "case", "group", *COUNT_COLUMNS} - set(frame.columns):
        raise InputError(f"reviews: there is no column {name}. Pass the `reviews` of an experiment.")
    if "status" in frame.columns:
        frame = frame.filter(IS_FINISHED)
    cases = frame.group_by("reviewer", "group", "case", maintain_order=True).agg(
        pl.col(*COUNT_COLUMNS).mean()
    )
    return {name: part for (name,), part in cases.partition_by("reviewer", as_dict=True).items()}


def _sum_counts_by_group(cases: pl.DataFrame) -> FloatArray:
    return (
        cases.group_by("group")
        .agg(pl.col(*COUNT_COLUMNS).sum())
        .sort("group")
        .select(COUNT_COLUMNS)
        .to_numpy()
    )


def _iter_batch_sizes(group_count: int, resamples: int) -> Iterator[int]:
    step = max(_MAX_BATCH_CELLS // group_count, 1)
    return (min(step, resamples - start) for start in range(0, resamples, step))


def _bootstrap_totals(counts: FloatArray, resamples: int, seed: int) -> FloatArray:
    """Return the totals of each bootstrap resample of the groups, which are the first axis."""
    rng, group_count, totals = np.random.default_rng(seed), len(counts), []
    for size in _iter_batch_sizes(group_count, resamples):
        indices = rng.integers(group_count, size=(size, group_count)) + group_count * np.arange(size)[:, None]
        frequencies = np.bincount(indices.ravel(), minlength=size * group_count).reshape(size, group_count)
        totals.append(np.tensordot(frequencies.astype(float), counts, axes=1))
    return np.concatenate(totals)


def _sample_permutation_totals(counts: FloatArray, resamples: int, seed: int) -> FloatArray:
    """Return the totals of random subsets that include each group with probability 1/2."""
    rng, group_count = np.random.default_rng([seed, 1]), len(counts)
    halves = (
        rng.integers(2, size=(size, group_count), dtype=bool)
        for size in _iter_batch_sizes(group_count, resamples)
    )
    return np.concatenate([np.tensordot(half.astype(float), counts, axes=1) for half in halves])


def _compute_percentile_interval(values: FloatArray, group_count: int, floor: float) -> tuple[float, float]:
    """Compute the expanded percentile interval, which corrects the undercoverage with few groups."""
    values = values[~np.isnan(values)]
    if group_count < 2 or not len(values):
        return floor, 1.0
    tail = ndtr(sqrt(group_count / (group_count - 1)) * stdtrit(group_count - 1, (1 - CONFIDENCE_LEVEL) / 2))
    low, high = np.quantile(values, [tail, 1 - tail])
    return float(low), float(high)


def _bound_unobserved_fraction(total: FloatArray, metric: str) -> float:
    """Return Wilson's upper bound on the fraction of findings that could differ when none was observed to."""
    weights, z = np.array([1, *_WEIGHTS[metric]]), ndtri((1 + CONFIDENCE_LEVEL) / 2)
    return float(z * z / (total @ weights / weights[weights > 0].min() + z * z))


def _compute_wilson_interval(total: FloatArray, metric: str) -> tuple[float, float]:
    """Compute Wilson's interval for independent findings. F1 is monotonic in tp / (tp + fp + fn)."""
    hits, trials = total[0], total @ np.ceil([1, *_WEIGHTS[metric]])
    if not trials:
        return 0.0, 1.0
    z = float(ndtri((1 + CONFIDENCE_LEVEL) / 2))
    half = z * sqrt(hits * (trials - hits) / trials + z * z / 4)
    low, high = (min(max((hits + z * z / 2 + side) / (trials + z * z), 0.0), 1.0) for side in (-half, half))
    return (2 * low / (1 + low), 2 * high / (1 + high)) if metric == "f1" else (low, high)
