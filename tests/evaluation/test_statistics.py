"""Coverage and error rates on simulated reviewers whose findings are correlated within groups."""

import numpy as np
import polars as pl
import pytest

import anvil
from anvil.evaluation.bounds import compute_lower_bound
from anvil.evaluation.calibration import calibrate_sample
from anvil.evaluation.confusion_counts import add_confusion_counts, pool_counts, sweep_policies
from anvil.evaluation.fitting import Goal, Sample, ScoreIndex, replace_threshold
from anvil.evaluation.statistics import (
    METRICS,
    adjust_p_values_holm,
    compute_cohens_kappa,
    compute_differences,
    compute_intervals,
)
from tests.support import simulations


def test_intervals_have_95_percent_coverage():
    rng, skills = np.random.default_rng(0), {"a": 0.4, "b": 0.0}
    truth = pool_counts(simulations.simulate_review_counts(rng, 300_000, skills), "reviewer")
    covered = []
    for seed in range(800):
        reviews = simulations.simulate_review_counts(rng, 50, skills)
        interval = compute_intervals(reviews.filter(reviewer="a"), resamples=1000, seed=seed).row(
            0, named=True
        )
        pair = compute_differences(reviews, resamples=1000, seed=seed).row(0, named=True)
        rates = [interval[f"{m}_low"] <= truth[m][0] <= interval[f"{m}_high"] for m in METRICS]
        covered.append([*rates, pair["low"] <= truth["f1"][0] - truth["f1"][1] <= pair["high"]])
    coverages = np.mean(covered, axis=0)
    print("coverage of precision, recall, F1 and a difference:", coverages)
    assert all(0.93 <= coverage <= 0.97 for coverage in coverages)


def test_paired_test_controls_error_rate_and_detects_difference():
    rng = np.random.default_rng(1)
    equal = (simulations.simulate_review_counts(rng, 30, dict.fromkeys("abcd", 0.0)) for _ in range(500))
    error_rate = np.mean([compute_differences(reviews, resamples=600)["differs"].any() for reviews in equal])
    print("equal reviewers called different:", error_rate)
    assert error_rate <= 0.05
    assert compute_differences(simulations.simulate_review_counts(rng, 60, {"a": 1.5, "b": -1}))[
        "differs"
    ].all()


def test_groups_needed_gives_about_80_percent_power():
    rng, skills = np.random.default_rng(2), {"a": 0.5, "b": 0.0}
    truth = pool_counts(simulations.simulate_review_counts(rng, 100_000, skills), "reviewer")["f1"]
    pilot = compute_differences(simulations.simulate_review_counts(rng, 400, skills), gap=truth[0] - truth[1])
    trials = (simulations.simulate_review_counts(rng, pilot["groups_needed"][0], skills) for _ in range(150))
    assert (
        0.68
        <= np.mean([compute_differences(reviews, resamples=400)["differs"][0] for reviews in trials])
        <= 0.92
    )


def test_repeats_and_same_group_cases_do_not_narrow_intervals():
    reviews = simulations.simulate_review_counts(np.random.default_rng(3), 40, {"a": 0.5, "b": 0.0})
    once = compute_differences(reviews).select("low", "high", "p").row(0)
    for more in (reviews, reviews.with_columns(pl.col("case") + "-twin")):
        assert compute_differences(pl.concat([reviews, more])).select("low", "high", "p").row(
            0
        ) == pytest.approx(once)
    assert compute_differences(reviews.to_pandas()).select("low", "high", "p").row(0) == once


def test_few_perfect_groups_give_wide_interval():
    reviews = pl.DataFrame(
        {"reviewer": "a", "case": list("xyz"), "group": list("xyz"), "tp": 1, "fp": 0, "fn": 0}
    )
    assert compute_intervals(reviews)["precision_low"][0] < 0.5


def test_identical_reviewers_have_nonzero_interval_width():
    twice = simulations.simulate_review_counts(np.random.default_rng(0), 9, {"a": 0.0})
    pair = compute_differences(pl.concat([twice, twice.with_columns(reviewer=pl.lit("b"))])).row(
        0, named=True
    )
    assert pair["low"] < -0.05 and pair["high"] > 0.05 and pair["p"] == 1


def test_holm_and_kappa_on_worked_examples():
    assert adjust_p_values_holm(np.array([0.04, 0.01, 0.03, 0.005])) == pytest.approx(
        [0.06, 0.03, 0.06, 0.02]
    )
    one, other = (
        np.repeat(np.array(ratings, bool), [20, 5, 10, 15]) for ratings in ([1, 1, 0, 0], [1, 0, 1, 0])
    )
    assert (
        compute_cohens_kappa(one, other) == pytest.approx(0.4)
        and compute_cohens_kappa(one, one | True) is None
    )


@pytest.mark.parametrize("groups", [5, 30, 200])
def test_lower_bound_holds_with_fully_correlated_groups(groups):
    rng = np.random.default_rng(groups)
    trials = rng.integers(1, 9, (500, groups)).astype(float)
    hits = trials * (rng.random(trials.shape) < 0.8)
    bounds = np.array([compute_lower_bound(*pair) for pair in zip(hits, trials, strict=True)])
    assert (bounds > 0.8).mean() <= 0.05
    assert bounds.mean() > 0.8 - 1.5 / groups**0.5


def test_calibration_bounds_fail_at_most_5_percent():
    population = simulations.simulate_sample(6000, seed=10**6)
    failed, slack = [], []
    for seed in range(100):
        fitted = calibrate_sample(
            simulations.simulate_sample(120, seed), Goal(target_precision=0.7), seed=seed
        )
        truth = pool_counts(population.count_under_policy(fitted.policy)).row(0, named=True)
        failed.append([fitted.bound[metric] > truth[metric] for metric in ("precision", "recall")])
        slack.append(truth["precision"] - fitted.bound["precision"])
    print("bounds failed:", np.mean(failed, axis=0), "mean slack:", np.mean(slack))
    assert np.mean(failed, axis=0).max() <= 0.05 and np.mean(slack) < 0.2


def test_sweep_and_score_index_equal_per_policy_counts():
    drawn = simulations.simulate_sample(150, seed=4)
    # Some findings name two defects, and some are not judged.
    row = pl.int_range(pl.len())
    findings = drawn.findings.with_columns(
        defects=pl.when("right", row % 7 == 0)
        .then(pl.col("defects").list.set_union([0]))
        .otherwise("defects"),
        right=pl.when(pl.col("right") | (row % 5 > 0)).then("right"),
    )
    sample = Sample(drawn.reviews, findings)
    fitted, thresholds = calibrate_sample(sample, Goal()).policy, np.linspace(0, 1, 70)
    policies = [replace_threshold(fitted, threshold) for threshold in thresholds]
    policies += [anvil.Policy(orientation="recall-first"), anvil.Policy(min_severity="high")]
    local = pl.concat(
        pool_counts(add_confusion_counts(drawn.reviews, findings.with_columns(p.build_kept_expression())))
        for p in policies
    )
    assert sweep_policies(drawn.reviews, findings, policies).equals(local)
    assert (
        ScoreIndex(sample, fitted).count_at_thresholds(thresholds)
        == local[:70].select("tp", "fp", "fn").to_numpy()
    ).all()
    assert sweep_policies(drawn.reviews, findings.clear(), policies)["tp"].sum() == 0
