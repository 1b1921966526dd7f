import json
from pathlib import Path

import pytest

import anvil
from anvil.evaluation.experiments import preview
from anvil.store.labels import Label, LabelStore, get_case_id
from anvil.store.store import Store
from tests.support.benchmarks import (
    FALSE_POSITIVE_MESSAGE,
    make_case,
    make_diff,
    make_false_positive,
    make_true_positive,
    write_cases,
)
from tests.support.model_server import ErrorReply, make_reviewer_script

MODEL = "openai-chat:m"


@pytest.fixture
def data():
    return anvil.Dataset([make_case(0), make_case(1), make_case(2, defects=[])])


def get_confusion_counts(results):
    return {row[0]: row[1:] for row in results.totals().select("reviewer", "tp", "fp", "fn").rows()}


def store_labels(*labels):
    with Store(Path(".anvil")) as store:
        for one in labels:
            LabelStore(store).add_label(one)


def test_variants_are_scored_and_policy_variant_sends_no_requests(server, data):
    server.script = make_reviewer_script(make_true_positive(0), make_false_positive(1), make_true_positive(2))
    variants = {"all": MODEL, "grave": {"model": MODEL, "min_severity": "high"}}
    results = anvil.experiment(data, variants, repeats=2)
    assert get_confusion_counts(results) == {"all": (2, 4, 2), "grave": (2, 2, 2)}
    assert len(server.requests) == results.usage.requests == 3 * 2 * 2
    again = anvil.experiment(data, variants, repeats=2)
    assert again.usage.requests == 0 and again.reviews.equals(results.reviews)


def test_preview_sends_no_requests(server, data):
    cost = preview(data, {"a": MODEL}, 2, prices={MODEL: {"input": 1, "output": 1}})
    assert cost["requests"].to_list() == [12] and cost["usd"][0] > 0 and not server.requests


def test_budget_is_enforced_and_repeated_call_resumes(server, data):
    server.script = make_reviewer_script(make_true_positive(0), make_true_positive(1), make_true_positive(2))
    truncated = anvil.experiment(data, MODEL, budget={"requests": 4})
    assert len(server.requests) == 4 and "The budget ended" in truncated.notes[0]
    assert get_confusion_counts(anvil.experiment(data, MODEL, budget={"requests": 4})) == {MODEL: (2, 1, 0)}
    assert len(server.requests) == 6


def test_provider_budget_error_counts_as_failed_review(server, data):
    server.script = lambda request: ErrorReply(400, message="You have exceeded the budget of this key.")
    assert set(anvil.experiment(data, MODEL).reviews["status"]) == {"failed"}


def test_failed_review_misses_defects_and_reports_reason(server, data):
    server.script = lambda request: ErrorReply(400)
    results = anvil.experiment(data, MODEL)
    assert get_confusion_counts(results) == {MODEL: (0, 0, 2)}
    assert "3 failed reviews" in results.notes[0] and "HTTP 400" in results.notes[0]


def test_defect_path_missing_from_input_is_reported():
    misplaced_case = make_case(
        0, defects=[{"path": "b/m0.py", "description": "An empty list divides by zero."}]
    )
    assert (
        "b/m0.py in case-0"
        in anvil.experiment(anvil.Dataset([misplaced_case, make_case(1)]), "checks").notes[0]
    )


@pytest.mark.parametrize(
    ("variants", "expected_message"),
    [
        ({"a": MODEL, "b": "nonsense"}, "is not a model"),
        ({"a": {"model": MODEL, "without_rules": ["nope"]}}, "no rule 'nope'"),
        ({"a": {"model": MODEL, "budget": {"usd": 1}}}, "whole experiment"),
        ("check", "Did you mean 'checks'"),
        ([{"model": MODEL}], "give each a name"),
        ({"a": {"modle": MODEL}}, "unknown key"),
        ([MODEL, MODEL], "two reviewers"),
        (None, "no recorded reviewers"),
    ],
)
def test_invalid_variant_is_rejected_before_any_request(server, data, variants, expected_message):
    with pytest.raises(anvil.InputError, match=expected_message):
        anvil.experiment(data, variants)
    assert not server.requests


def test_duplicate_is_false_positive_unless_first_is_dropped(server, data):
    server.script = make_reviewer_script(
        make_true_positive(0, severity="low"),
        make_true_positive(0, message="Zero is the divisor for empty values."),
    )
    results = anvil.experiment(data, MODEL)
    assert get_confusion_counts(results) == {MODEL: (1, 1, 1)}
    assert get_confusion_counts(results.decide(anvil.Policy(min_severity="high"))) == {MODEL: (1, 0, 1)}


def test_match_requires_both_location_and_text(server, data):
    server.script = make_reviewer_script(
        make_true_positive(0, message=FALSE_POSITIVE_MESSAGE),
        make_false_positive(1, message="An empty list divides by zero."),
    )
    assert get_confusion_counts(anvil.experiment(data, MODEL)) == {MODEL: (0, 2, 2)}


def test_judge_model_decides_matches(server, data):
    review = make_reviewer_script(
        make_true_positive(0, message="Nothing guards against no items."), make_true_positive(1)
    )
    server.script = lambda a: {"same": "guards" in a.user} if a.model == "judge" else review(a)
    results = anvil.experiment(data, MODEL, judge="openai-chat:judge")
    assert results.findings.filter("right")["case"].to_list() == ["case-0"]


def test_labels_add_to_the_ground_truth(server, data):
    server.script = make_reviewer_script(
        make_true_positive(0),
        make_false_positive(0),
        make_true_positive(1, message="Nothing guards against no items."),
    )
    runs = anvil.experiment(data, MODEL).runs
    (findings, other), (reworded,) = (runs[MODEL, f"case-{n}", 0].findings for n in (0, 1))
    store_labels(
        Label.from_finding(findings, "case-0", "wrong"),
        Label.from_finding(other, "case-0", "right"),
        Label.from_finding(reworded, "case-1", "right"),
        Label(case="case-2", label="missed", path="m2.py", description="No docstring."),
    )
    results = anvil.experiment(data, MODEL)
    assert [len(one.defects) for one in results.cases.values()] == [2, 1, 1]
    assert get_confusion_counts(results) == {MODEL: (2, 1, 2)}


def test_undo_restores_previous_label_without_deleting_rows():
    first, second = (Label(case="c", finding="f", label=word) for word in ("right", "wrong"))
    with Store(Path("store")) as store:
        labels = LabelStore(store)
        labels.add_label(first), labels.add_label(second)
        assert (
            labels.list_labels() == [second]
            and labels.undo_label() == second
            and labels.list_labels() == [first]
        )
        assert labels.undo_label() == first and labels.undo_label() is None
        assert store.execute("SELECT count(*) FROM labels") == [(4,)]


def test_labels_dataset_ignores_unlabelled_findings(server):
    server.script = make_reviewer_script(make_true_positive(0), make_false_positive(0), make_true_positive(1))
    run = anvil.review(input=make_diff("m0.py"), model=MODEL)
    anvil.review(input=make_diff("m1.py"), model=MODEL)
    store_labels(Label.from_finding(run.findings[0], get_case_id(run), "right"))
    assert get_confusion_counts(anvil.experiment("labels")) == {MODEL: (1, 0, 0)}


def test_recording_replays_without_a_model(server, cli):
    server.script = make_reviewer_script(make_true_positive(0), make_false_positive(1))
    directory = write_cases(Path("set"), [make_case(0), make_case(1)])
    (directory / "variants.toml").write_text('[plain]\n[bare]\nwithout_rules = ["conflict-markers"]\n')
    assert cli("record", directory, "--model", MODEL, "--max-requests", 1).status == 3
    assert not (directory / "recordings").exists()
    assert cli("record", directory, "--model", MODEL).status == 0
    sent = len(server.requests)
    assert get_confusion_counts(anvil.experiment(directory)) == {"plain": (1, 1, 1), "bare": (1, 1, 1)}
    assert len(server.requests) == sent
    lines = (directory / "recordings/plain.jsonl").read_text().splitlines()
    assert {json.loads(line)["producer"] for line in lines} == {MODEL}


def test_record_through_files(cli):
    directory, export_directory = write_cases(Path("set"), [make_case(0)]), Path("exchange")

    def answer_request(reply):
        (request,) = (export_directory / "requests").iterdir()
        text = request.read_text()
        (export_directory / "replies" / request.name).write_text(reply)
        assert (
            cli(
                "record",
                directory,
                "--import",
                export_directory,
                "--producer",
                "a model",
                "--export",
                export_directory,
            ).status
            == 0
        )
        return text

    assert "1 unanswered" in cli("record", directory, "--export", export_directory).out
    exported = "".join(f"{file}{file.read_text()}" for file in export_directory.rglob("*.txt"))
    assert "case-0" not in exported and "divides by zero" not in exported
    assert "total / len(values)" in answer_request("Looks fine.")
    assert "That cannot be used" in answer_request(json.dumps({"findings": [make_true_positive(0)]}))
    assert "role: verify" in answer_request('{"verdicts": [{"finding": 1, "verdict": "confirmed"}]}')
    assert not list((export_directory / "requests").iterdir())
    assert "Looks fine." in (directory / "recordings/default.jsonl").read_text()
    assert get_confusion_counts(anvil.experiment(directory)) == {"default": (1, 0, 0)}
