"""Replaying the bundled benchmark."""

import json
import shlex
from pathlib import Path

import polars as pl
import pytest

import anvil
from anvil.lab.charts.calibration import render_usage_instructions

pytestmark = pytest.mark.xdist_group("bundled")


@pytest.fixture(scope="module")
def results_cache():
    return {}


@pytest.fixture
def results(results_cache):
    """Replay the benchmark once per module, inside the first test's isolated directory and settings."""
    return results_cache.get("results") or results_cache.setdefault("results", anvil.experiment("bundled"))


def test_every_variant_replays_completely(results):
    assert set(results.reviewers) == set(results.dataset.variants) >= {"default", "bare", "exhaustive"}
    assert len(results.reviews) == len(results.reviewers) * len(results.dataset)
    assert [
        reason
        for review in results.case_results
        for reason in review.failure_reasons
        if "has no reply" in reason
    ] == []
    strong = results.select(["default", "bare", "exhaustive", "checks"])
    assert strong.status == "complete" and strong.findings.filter(verdict="not-verified").is_empty()
    assert not [note for note in results.notes if "not in the input" in note]


def test_each_recorded_reply_is_used_and_names_its_producer(results):
    for file in (results.dataset.directory / "recordings").iterdir():
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        assert all(line["producer"] for line in lines)
        assert len(lines) == results.reviews.filter(reviewer=file.stem)["requests"].sum()


def test_unrelated_findings_at_a_defect_rarely_match_and_add_no_true_positive(results):
    """`exhaustive` often reports two findings on a defect's lines, of which only one is the defect."""
    at_defects = results.findings.filter(pl.col("fit").is_not_null(), reviewer="exhaustive")
    correct, defect_count = (
        at_defects.filter("right"),
        sum(len(case.defects) for case in results.cases.values()),
    )
    assert len(at_defects) - len(correct) >= 20
    assert len(correct.unique(["case", "defects"])) == defect_count
    # The first case has a true duplicate. In the second, word overlap gives a false match.
    twice = correct.filter(pl.struct("case", "defects").is_duplicated())
    assert set(twice["case"]) == {"py-digest-profiles", "ts-resumable-upload"}
    assert (
        results.select("exhaustive").sweep([anvil.Policy(orientation="recall-first")])["tp"][0]
        == defect_count
    )


def test_printed_review_command_reproduces_calibrated_dispositions(results, cli):
    fitted = anvil.calibrate(results)
    _, command, _, settings, _ = render_usage_instructions(fitted, fitted.save())
    Path("anvil.toml").write_text(settings.text)
    assert {"kept", "dropped"} <= set(fitted.findings["disposition"])
    for case in results.dataset.cases:
        Path("input.json").write_text(json.dumps(case.input))
        arguments = [*shlex.split(command.text)[1:], "--domain", case.domain, "--input", "input.json"]
        run = cli(*arguments, "--format", "json").json
        displayed = fitted.findings.filter(case=case.id).select("id", "score", "disposition").rows()
        assert [(f["id"], pytest.approx(f["score"]), f["disposition"]) for f in run["findings"]] == displayed
