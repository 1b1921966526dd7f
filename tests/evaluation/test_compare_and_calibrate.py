from pathlib import Path

import polars as pl
import pytest

import anvil
from anvil.evaluation.calibration import calibrate_sample
from anvil.evaluation.fitting import Goal
from anvil.lab.charts import calibration as calibration_charts
from anvil.lab.charts import comparison as comparison_charts
from anvil.lab.widgets.threshold import ThresholdWidget
from anvil.store.labels import Label
from tests.support import simulations
from tests.support.benchmarks import (
    make_case,
    make_diff,
    make_false_positive,
    make_true_positive,
    write_cases,
)
from tests.support.model_server import build_verdicts, make_reviewer_script

A, B = "openai-chat:a", "openai-chat:b"


def dispatch_by_model(**scripts):
    return lambda request: scripts[request.model](request)


def test_disagreements_are_tiered_and_sorted_by_uncertainty(server):
    wide = {"path": "m3.py", "start": 1, "end": 9, "description": "An empty list divides by zero."}
    data = anvil.Dataset(
        [make_case(0), make_case(1), make_case(2), make_case(3, defects=[wide]), make_case(4), make_case(5)]
    )
    reworded = make_true_positive(5, message="Nothing guards against no items.")
    moved = make_true_positive(3, quote="def mean(values):")
    server.script = dispatch_by_model(
        a=make_reviewer_script(
            make_true_positive(0),
            make_true_positive(1),
            make_true_positive(2),
            make_true_positive(3),
            make_true_positive(4),
            reworded,
        ),
        b=make_reviewer_script(
            make_true_positive(1, severity="nit"),
            make_true_positive(2, severity="low"),
            moved,
            make_true_positive(4),
        ),
    )
    results = anvil.experiment(data, {"a": A, "b": B}, min_severity="low")
    comparison = anvil.compare(results)
    tiers = dict(comparison.disagreements.select("case", "tier").rows())
    assert tiers == {
        "case-0": "exists",
        "case-1": "kept",
        "case-2": "severity",
        "case-3": "place",
        "case-5": "exists",
    }
    assert comparison.tiers == {"exists": 2, "kept": 1, "severity": 2, "place": 1}
    assert "Kept by a. Not raised by b." in comparison_charts.render_disagreements_table(comparison).text
    first, _, finding = comparison.get_items_to_label()[0]
    assert first == "case-5"
    labelled = data.with_labels([Label.from_finding(finding, first, "right")])
    relabelled = anvil.compare(anvil.experiment(labelled, {"a": A, "b": B}, min_severity="low"))
    assert relabelled.get_items_to_label()[-1][0] == "case-5" and relabelled.leaderboard["recall"][0] == 1
    assert "not enough data" in comparison.sentence and comparison.panel is None


def test_comparison_uses_only_cases_finished_by_both_reviewers(server):
    server.script = make_reviewer_script(*map(make_true_positive, range(6)))
    results = anvil.experiment(
        anvil.Dataset(list(map(make_case, range(6)))), [A, B], budget={"requests": 13}, concurrency=1
    )
    comparison = anvil.compare(results)
    assert (
        comparison.leaderboard["recall"].to_list() == [1, 1] and comparison.differences["difference"][0] == 0
    )
    assert comparison.summary["status"] == "partial" and "did not finish" in comparison.sentence


def test_all_views_render_one_clean_case_without_findings():
    results = anvil.experiment(anvil.Dataset([make_case(0, defects=[])]), {"a": "checks", "b": "checks"})
    comparison, fitted = anvil.compare(results), anvil.calibrate(results)
    assert comparison.sentence.startswith("Not enough data") and comparison.summary["panel"] is None
    assert "label at least 10 more" in fitted.sentence and fitted.summary["held_out"]["precision"] is None
    for module, subject in ((comparison_charts, comparison), (calibration_charts, fitted)):
        for name, view in vars(module).items():
            if name.startswith("plot_") or name.endswith("_table"):
                displayed = view(subject)
                assert displayed.to_dict() if hasattr(displayed, "to_dict") else displayed.html
    with pytest.raises(anvil.InputError, match="Not enough data"):
        fitted.save("calibration.json")


def test_review_with_saved_calibration_reproduces_dispositions(server, cli):
    numbers = range(12)

    def make_script(findings):
        review = make_reviewer_script(*findings)
        return lambda request: build_verdicts(request, "unclear") if request.is_verifier else review(request)

    server.script = dispatch_by_model(
        a=make_script(
            [
                *(make_true_positive(n, confidence=0.9) for n in numbers if n % 4),
                *(make_false_positive(n) for n in numbers if n % 2),
            ]
        ),
        b=make_script(
            [
                *(make_true_positive(n, confidence=0.6) for n in numbers if n % 3),
                make_false_positive(1, subject="security"),
            ]
        ),
    )
    fitted = anvil.calibrate(anvil.Dataset(list(map(make_case, numbers))), model=[A, B], cost_ratio=2)
    file = fitted.save()
    assert set(fitted.findings["disposition"]) == {"kept", "dropped"} and fitted.calibration.reviewers
    for number in numbers:
        Path("in.diff").write_text(make_diff(f"m{number}.py"))
        run = cli(
            "review",
            "--input",
            "in.diff",
            "--model",
            A,
            "--model",
            B,
            "--calibration",
            file,
            "--format",
            "json",
        ).json
        displayed = fitted.findings.filter(case=f"case-{number}").select("id", "score", "disposition").rows()
        assert [(f["id"], pytest.approx(f["score"]), f["disposition"]) for f in run["findings"]] == displayed
    refused = cli("review", "--input", "in.diff", "--model", A, "--calibration", file)
    assert refused.status == 2 and "fitted to the reviewers" in refused.err


def test_each_goal_is_met_on_held_out_groups():
    fitted = calibrate_sample(simulations.simulate_sample(800, seed=0), Goal(cost_ratio=1))
    assert fitted.with_goal(target_precision=0.75).held_out["precision"] == pytest.approx(0.75, abs=0.02)
    assert fitted.with_goal(target_recall=0.15).held_out["recall"] == pytest.approx(0.15, abs=0.01)
    assert "falls short" in fitted.with_goal(target_recall=0.9).sentence
    held_out = fitted.with_goal(cost_ratio=4).held_out
    least = fitted.precision_recall_curve.select(4 * pl.col("fn") + pl.col("fp")).min().item()
    assert 4 * held_out["fn"] + held_out["fp"] <= 1.005 * least
    assert (fitted.reliability["score"] - fitted.reliability["right"]).abs().mean() < 0.1


def test_orientation_costs_are_equal_at_flip_ratio():
    fitted = calibrate_sample(simulations.simulate_sample(100, seed=1), Goal())
    ratio = fitted.flips["flips_at"][0]
    losses = (ratio * fitted.orientations["fn"] + fitted.orientations["fp"]).to_list()
    assert ratio > 0 and losses[0] == pytest.approx(losses[1])


def test_labels_needed_estimate_narrows_the_bound():
    few = calibrate_sample(simulations.simulate_sample(100, seed=2), Goal(target_precision=0.7))
    more = calibrate_sample(simulations.simulate_sample(100 + few.labels_needed // 5, seed=3), few.goal)
    assert few.held_out["precision"] - few.bound["precision"] > 0.1
    assert more.held_out["precision"] - more.bound["precision"] < 0.08


@pytest.mark.parametrize(
    "goal", [{"target_precision": 70}, {"cost_ratio": 0}, {"cost_ratio": 1, "target_recall": 0.5}]
)
def test_invalid_goal_is_rejected(goal):
    with pytest.raises(anvil.InputError, match=next(iter(goal))):
        anvil.calibrate(**goal)


def test_save_overwrites_only_calibration_files():
    fitted = calibrate_sample(simulations.simulate_sample(60, seed=0), Goal())
    assert fitted.save("mine.json") == fitted.save("mine.json")
    Path("mine.json").write_text("[]")
    with pytest.raises(anvil.InputError, match="is not a calibration"):
        fitted.save("mine.json")
    assert Path("mine.json").read_text() == "[]"


def test_threshold_widget_saves_displayed_calibration():
    widget = ThresholdWidget(
        calibrate_sample(simulations.simulate_sample(60, seed=0), Goal(cost_ratio=1)), "chosen.json"
    )
    widget.goal.value = "target_precision"
    widget.sliders["target_precision"].value = 0.66
    widget.save_button.click()
    assert "Aiming at 66% precision" in widget.page.value
    assert (
        widget.fitted.calibration.model_validate_json(Path("chosen.json").read_text())
        == widget.fitted.calibration
    )


@pytest.mark.parametrize("goal", [{"cost_ratio": 1}, {"target_precision": 0.9}])
def test_summary_reports_equally_good_orientation(server, goal):
    data = anvil.Dataset(list(map(make_case, range(12))))
    server.script = dispatch_by_model(
        a=make_reviewer_script(*map(make_true_positive, range(12))),
        b=make_reviewer_script(
            *(
                f
                for n in range(12)
                for f in (make_true_positive(n, confidence=0.9), make_false_positive(n, confidence=0.1))
            )
        ),
    )
    assert "precision-first does as well" in anvil.calibrate(data, model=A, **goal).sentence
    assert "does as well" not in anvil.calibrate(data, model=B, **goal).sentence


def test_dataset_path_is_resolved_against_data_dir():
    Path("2026").mkdir()
    write_cases(Path("2026/7"), [make_case(0)])
    assert anvil.compare("7", data_dir="2026", model="checks").leaderboard["fn"][0] == 1
    with pytest.raises(anvil.InputError, match="404"):
        anvil.compare("2026/7", domain="404")
