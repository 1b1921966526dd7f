"""Every kind of file that release 0.1.0 wrote opens with the values that the release read from it."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import anvil
from anvil.store.database import FORMAT_VERSION
from anvil.store.labels import LabelStore
from anvil.store.store import Store
from anvil.store.transcripts import load_run_calls
from tests.support.loops import CALC_SOURCE, MODEL, ScriptedModel, get_role, make_sum_bug
from tests.support.model_server import make_reviewer_script

FIXTURES = Path(__file__).parent / "format-1"
DIFF = (FIXTURES / "change.diff").read_text()


def read_expected(name):
    return json.loads((FIXTURES / name).read_text())


def select_expected_keys(actual, expected):
    """`actual` without the keys that later releases added, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_expected_keys, actual, expected, strict=True))
    return actual


@pytest.fixture
def released_repo(repo):
    """The release's repository, with a copy of its store."""
    repo.git(
        "fetch", "-q", "--update-head-ok", str(FIXTURES / "repository.bundle"), "refs/heads/*:refs/heads/*"
    )
    repo.git("checkout", "-q", "-f", "feature")
    repo.write({".anvil/.gitignore": "*\n", ".anvil/store.sqlite": (FIXTURES / "store.sqlite").read_bytes()})
    return repo


def test_runs_have_their_stored_values(released_repo):
    expected = read_expected("runs.json")
    actual = [anvil.load_run(run["id"], repo=released_repo).model_dump(mode="json") for run in expected]
    assert select_expected_keys(actual, expected) == expected
    assert len(anvil.runs(repo=released_repo)) == len(expected) >= 4


@pytest.mark.parametrize("expected", read_expected("runs.json"), ids=lambda run: run["id"])
def test_a_run_renders_and_is_anchored_again_at_the_same_locations(released_repo, expected):
    run = anvil.load_run(expected["id"], repo=released_repo)
    assert len(anvil.to_sarif(run)["runs"]) == 1
    assert run.frame("findings")["message"].to_list() == [f["message"] for f in expected["findings"]]
    anchors = [finding.anchor for finding in anvil.reanchor(run).findings]
    assert {(a.path, a.start) for a in anchors} == {(f.anchor.path, f.anchor.start) for f in run.findings}


def test_cached_replies_are_kept(released_repo):
    def read_replies(path):
        with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as connection:
            return dict(connection.execute("SELECT key, body FROM replies"))

    expected = read_replies(FIXTURES / "store.sqlite")
    with Store(released_repo.root / ".anvil") as store:
        assert {key: store.get_reply(key) for key in expected} == expected
    assert len(expected) >= 4


def test_labels_have_their_stored_values(released_repo):
    expected = read_expected("labels.json")
    with Store(released_repo.root / ".anvil") as store:
        actual = [label.model_dump(mode="json") for label in LabelStore(store).list_labels()]
    assert select_expected_keys(actual, expected) == expected
    assert [label["label"] for label in actual] == ["right", "unsure", "wrong", "missed"]


def test_loops_have_their_stored_values(released_repo):
    expected = read_expected("loops.json")
    actual = [json.loads(anvil.load_loop(loop["id"], repo=released_repo).to_json()) for loop in expected]
    assert select_expected_keys(actual, expected) == expected
    assert actual[1]["loop"]["ending"] == "interrupted"


def test_the_interrupted_loop_resumes_at_its_fix(released_repo, server):
    server.script = ScriptedModel(make_sum_bug())
    result = anvil.loop(repo=released_repo, model=MODEL, agents=1, preset="engine", verify_cmd="true")
    assert (result.id, result.status) == (read_expected("loops.json")[1]["id"], "complete")
    assert get_role(server.requests[0]) == "fix"
    assert (released_repo.root / "calc.py").read_text() == CALC_SOURCE.replace("[1:]", "")
    assert load_run_calls(result)[0].role == "fix"


def test_a_released_run_has_no_transcript_and_a_new_run_has_one(released_repo, server):
    with pytest.raises(anvil.InputError, match=r"has no transcript: anvil 0\.1\.0 stored it"):
        load_run_calls(anvil.load_run(repo=released_repo))
    run = anvil.review(repo=released_repo, model="openai-chat:another")
    assert [call.role for call in load_run_calls(run)] == ["review"]
    with Store(released_repo.root / ".anvil") as store:
        assert store.execute("PRAGMA user_version") == [(FORMAT_VERSION,)]


@pytest.mark.parametrize("pragma", ["max_page_count = 1", "query_only = ON"])
def test_a_store_that_cannot_be_migrated_is_still_readable(released_repo, monkeypatch, pragma):
    connect = sqlite3.connect

    def connect_with_pragma(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute(f"PRAGMA {pragma}").fetchall()
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_pragma)
    assert len(anvil.runs(repo=released_repo)) == len(read_expected("runs.json"))
    with pytest.raises(anvil.InputError, match="has no transcript"):
        load_run_calls(anvil.load_run(repo=released_repo))
    with Store(released_repo.root / ".anvil") as store:
        assert store.format_version == 1


def test_the_recording_replays():
    def summarize(findings):
        return [
            (f["id"], f["message"], f["verdict"], f["disposition"], f["anchor"]["start"]) for f in findings
        ]

    [expected] = [
        run
        for run in read_expected("runs.json")
        if run["target"] == "input" and run["usage"]["cached"] + run["usage"]["requests"]
    ]
    run = anvil.review(input=DIFF, model=f"replay:{FIXTURES / 'recording.jsonl'}")
    assert run.status == "complete"
    assert summarize(run.model_dump(mode="json")["findings"]) == summarize(expected["findings"])


def test_the_calibration_gives_the_same_score(server):
    server.script = make_reviewer_script(make_sum_bug(extra={"confidence": 0.9}).finding)
    run = anvil.review(input=DIFF, model=MODEL, calibration=FIXTURES / "calibration.json")
    assert [finding.score for finding in run.kept] == [pytest.approx(0.9267316694881776)]
    expected = read_expected("calibration.json")
    assert select_expected_keys(run.policy.calibration.model_dump(mode="json"), expected) == expected


def test_the_label_sheet_gives_the_same_counts(tmp_path):
    dataset = anvil.load_dataset(shutil.copytree(FIXTURES / "dataset", tmp_path / "dataset"))
    assert sorted((label.label, label.description) for label in dataset.labels) == [
        ("missed", "A string is repeated, not doubled."),
        ("right", "The sum skips its first value."),
        ("wrong", "=1+1 is how a spreadsheet formula starts, café"),
    ]
    assert anvil.experiment(dataset).totals().select("tp", "fp", "fn").rows() == [(1, 1, 1)]


def test_the_probe_baseline_shows_no_regression(cli):
    domains = ("--domain", "architecture", "--domain", "code-review")
    result = cli("probe", *domains, "--baseline", FIXTURES / "probe-baseline.json", "--format", "json")
    assert result.status == 0
    expected = read_expected("probe-baseline.json")
    for key in ("domain", "mode", "positives", "anchored", "negatives", "false_anchors"):
        assert [row[key] for row in result.json] == [row[key] for row in expected]
