"""Policy sweeps, paired resamples, an experiment's throughput, the calibration's sliders and the reports."""

import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from itertools import cycle, product
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl

import anvil
from anvil.engine.records import SEVERITIES
from anvil.evaluation.calibration import calibrate_sample
from anvil.evaluation.confusion_counts import sweep_policies
from anvil.evaluation.fitting import Goal, replace_threshold
from anvil.evaluation.statistics import compute_differences
from anvil.lab.widgets.threshold import ThresholdWidget
from benchmarks.harness import ANVIL, Measurement, measure_command_seconds, measure_scaling, measure_seconds
from tests.support import simulations
from tests.support.benchmarks import make_case, make_false_positive, make_true_positive, write_cases
from tests.support.model_server import ModelServer, build_verdicts

_REQUESTS, _CONCURRENCY, _LATENCY = 2000, 64, 1.0


def measure() -> Iterator[Measurement]:
    yield from _measure_policy_sweep()
    yield from _measure_resampling()
    yield from _measure_slider()
    yield from _measure_scaling()
    yield from _measure_commands()
    yield _measure_throughput()


def _sweep_with_pandas(frame: pd.DataFrame, policies: list[Any]) -> list[tuple[int, int]]:
    """The baseline: a pandas loop over policies, which computes the score only once."""
    calibration = policies[0].calibration
    sign = frame.verdict.map({"confirmed": 1, "refuted": -1}).fillna(0)
    columns = {"confirmed": sign > 0, "refuted": sign < 0, "agreement": frame.agreement}
    columns |= {
        "confidence": frame.confidence - 0.5,
        "verdict_confidence": (frame.verdict_confidence - 0.5) * sign,
    }
    score = 1 / (
        1
        + np.exp(-calibration.intercept - sum(calibration.weights[name] * columns[name] for name in columns))
    )
    counts = []
    for policy in policies:
        is_severe = frame.severity.isin(SEVERITIES[: SEVERITIES.index(policy.min_severity) + 1])
        kept = frame[
            frame.anchored & (frame.protected.notna() | (is_severe & (score >= policy.calibration.threshold)))
        ]
        tp = len(kept.dropna(subset="defect").drop_duplicates(["case", "defect"]))
        counts.append((tp, len(kept) - tp))
    return counts


def _measure_policy_sweep() -> Iterator[Measurement]:
    sample = simulations.simulate_sample(200_000, seed=0)
    fitted = calibrate_sample(simulations.simulate_sample(200, seed=1), Goal()).policy
    policies = [
        replace_threshold(fitted, threshold).model_copy(update={"min_severity": severity})
        for severity, threshold in product(SEVERITIES, np.linspace(0.05, 0.95, 20).tolist())
    ]
    unread = ("defects", "reviewers", "reviewer", "repeat", "group", "domain")
    frame = sample.findings.with_columns(defect=pl.col("defects").list.first()).drop(unread).to_pandas()
    started = time.perf_counter()
    expected = _sweep_with_pandas(frame, policies)
    pandas_seconds = time.perf_counter() - started
    assert sweep_policies(sample.reviews, sample.findings, policies).select("tp", "fp").rows() == expected
    anvil_seconds = measure_seconds(lambda: sweep_policies(sample.reviews, sample.findings, policies))
    description = "100 policies over 1,000,000 findings: speedup over a pandas loop"
    yield Measurement(
        description,
        pandas_seconds / anvil_seconds,
        "x",
        at_least=10,
        detail=f"{anvil_seconds:.2f} s, {pandas_seconds:.1f} s",
    )


def _measure_resampling() -> Iterator[Measurement]:
    reviews = simulations.simulate_review_counts(np.random.default_rng(0), 200, {"a": 0.3, "b": 0.0})
    wide = reviews.to_pandas().pivot(index="group", columns="reviewer", values=["tp", "fp", "fn"])

    def bootstrap_with_pandas() -> Any:
        gaps = []
        for seed in range(10_000):
            total = wide.sample(frac=1, replace=True, random_state=seed).sum()
            f1 = 2 * total["tp"] / (2 * total["tp"] + total["fp"] + total["fn"])
            gaps.append(f1["a"] - f1["b"])
        return np.quantile(gaps, [0.025, 0.975])

    anvil_seconds, pandas_seconds = (
        measure_seconds(lambda: compute_differences(reviews)),
        measure_seconds(bootstrap_with_pandas, repeats=1),
    )
    description = "10,000 paired resamples of 200 groups: speedup over a pandas loop"
    yield Measurement(
        description,
        pandas_seconds / anvil_seconds,
        "x",
        at_least=10,
        detail=f"{anvil_seconds:.3f} s with the permutation test, {pandas_seconds:.1f} s",
    )


def _measure_slider() -> Iterator[Measurement]:
    sample, values = simulations.simulate_sample(2000, seed=0), cycle([0.5, 2.0, 4.0])
    widget = ThresholdWidget(calibrate_sample(sample, Goal(cost_ratio=1)))
    moved = measure_seconds(lambda: setattr(widget.sliders["cost_ratio"], "value", next(values)), repeats=6)
    redone = measure_seconds(lambda: ThresholdWidget(calibrate_sample(sample, Goal(cost_ratio=2))))
    description = "A calibration's slider at 10,000 findings: share of fitting and drawing again"
    yield Measurement(
        description, moved / redone, "x", at_most=0.1, detail=f"{moved * 1000:.0f} ms, {redone * 1000:.0f} ms"
    )


def _measure_scaling() -> Iterator[Measurement]:
    def prepare_compare(cases: int) -> Any:
        data = anvil.Dataset([{"id": n, "defects": make_case(n)["defects"]} for n in range(cases)])
        for period in (2, 3, 5):
            data = data.with_findings(
                f"tool-{period}", [make_true_positive(n, case=n) for n in range(cases) if n % period]
            )
        return lambda: anvil.compare(data).summary

    def prepare_calibrate(groups: int) -> Any:
        sample = simulations.simulate_sample(groups, seed=0)
        return lambda: calibrate_sample(sample, Goal(target_precision=0.7)).summary

    def prepare_experiment(cases: int) -> Any:
        data = anvil.Dataset([make_case(n) for n in range(cases)])
        return lambda: anvil.experiment(data, "checks", progress=False).totals()

    yield from measure_scaling("experiment", prepare_experiment(100), prepare_experiment(1000))
    yield from measure_scaling("compare", prepare_compare(200), prepare_compare(2000))
    yield from measure_scaling("calibrate", prepare_calibrate(1000), prepare_calibrate(10_000))


def _measure_commands() -> Iterator[Measurement]:
    with TemporaryDirectory() as temp_directory:
        large = write_cases(Path(temp_directory, "large"), [make_case(n) for n in range(2000)])
        (large / "findings").mkdir()
        for period in (2, 3, 5):
            findings = [
                make_true_positive(n, confidence=n % 7 / 7) if n % period else make_false_positive(n)
                for n in range(2000)
            ]
            (large / f"findings/tool-{period}.json").write_text(json.dumps(findings))
        saved = ("-p", "save_to", Path(temp_directory, "calibration.json"))
        for size, data in {
            "the bundled benchmark": "bundled",
            "2,000 cases and 6,000 findings": large,
        }.items():
            for name, extra_arguments in {"compare": (), "calibrate": saved}.items():
                elapsed = measure_command_seconds(
                    ANVIL,
                    "report",
                    name,
                    "-p",
                    "dataset",
                    data,
                    *extra_arguments,
                    "--out",
                    temp_directory,
                    repeats=1,
                )
                yield Measurement(f"anvil report {name}, on {size}", elapsed, "s")
        elapsed = measure_command_seconds(
            ANVIL, "record", "bundled", "--export", Path(temp_directory, "exchange"), repeats=1
        )
        yield Measurement("anvil record --export, on the bundled benchmark", elapsed, "s")


def _run_model_server(pipe: Connection) -> None:
    def respond_to_request(request: Any) -> Any:
        path = request.user.partition("## ")[2].partition("\n")[0]
        return (
            build_verdicts(request)
            if request.is_verifier
            else {"findings": [make_true_positive(0, path=path)]}
        )

    with ModelServer(respond_to_request, _LATENCY) as server:
        pipe.send(server.environment)
        pipe.recv()


def _measure_throughput() -> Measurement:
    """Time an experiment end to end, including planning, importing the client, storing and scoring."""
    parent_pipe, child_pipe = multiprocessing.Pipe()
    model = multiprocessing.get_context("spawn").Process(
        target=_run_model_server, args=(child_pipe,), daemon=True
    )
    model.start()
    data = anvil.Dataset([make_case(number) for number in range(_REQUESTS // 2)])
    with patch.dict(os.environ, parent_pipe.recv()):
        started = time.perf_counter()
        results = anvil.experiment(data, "openai-chat:scripted", concurrency=_CONCURRENCY, progress=False)
        true_positives, elapsed = results.totals()["tp"][0], time.perf_counter() - started
    parent_pipe.send("stop")
    model.join()
    assert (results.usage.requests, true_positives) == (_REQUESTS, len(data))
    ideal = _REQUESTS * _LATENCY / _CONCURRENCY
    description = "An experiment of 2,000 requests to a 1 s model, 64 at once: share of the ideal throughput"
    return Measurement(
        description, 100 * ideal / elapsed, "%", at_least=85, detail=f"{elapsed:.1f} s, {ideal:.1f} s"
    )
