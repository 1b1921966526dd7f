import shutil
from pathlib import Path

import polars as pl
import pytest

import anvil
from anvil.engine.calibration import Calibration, Provenance
from anvil.filesystem import get_bundled_directory
from anvil.reporting.summary import compute_funnel
from tests.support.repos import build_new_files_diff
from tests.support.reviews import DIFF, MODEL, run_scripted_review

FRAMES = ("findings", "raised", "candidates", "problems")


@pytest.fixture
def run(server):
    return run_scripted_review(server)


def test_the_funnel_accounts_for_everything(run):
    assert [(stage.name, stage.left, stage.lost) for stage in compute_funnel(run)] == [
        ("listed", 2, {}),
        ("admitted", 1, {"default-path": 1}),
        ("reviewed", 1, {}),
        ("raised", 6, {}),
        ("distinct", 5, {"merged into another": 1}),
        ("anchored", 4, {"deferred: no-match": 1}),
        ("kept", 2, {"deferred: unclear, and precision-first": 1, "dropped: refuted": 1}),
    ]


def test_html_escapes_model_and_input_text(run):
    for html in (run._repr_html_(), anvil.plan(input=DIFF)._repr_html_()):
        assert "&lt;img" in html
        assert "<img" not in html and "</script" not in html and "\x1b" not in html
    assert len(repr(run)) < 200 and "2 findings kept" in repr(run)


def test_frame_schemas_do_not_depend_on_data(run):
    empty = anvil.review(input="")
    for name in FRAMES:
        assert run.frame(name).schema == empty.frame(name).schema
    assert [len(run.frame(name)) for name in FRAMES] == [5, 6, 2, 0]
    first = run.frame("raised").row(0, named=True)
    assert (first["line"], first["start"], first["drift"]) == (40, 2, 38)
    with pytest.raises(anvil.InputError, match="Did you mean 'findings'"):
        run.frame("finding")


def test_a_policy_over_a_frame_agrees_with_the_review(run):
    for name in ("findings", "raised"):
        kept = run.frame(name).filter(run.policy.build_kept_expression())
        assert set(kept["message"]) == {finding.message for finding in run.kept}


def test_parquet_of_several_runs_reads_as_one_table(run):
    for result in (run, anvil.review(input=""), run):
        result.to_parquet("out")
    assert pl.read_parquet("out/findings").equals(run.frame())


def test_decide_sends_no_request_and_matches_a_new_review(run, server):
    request_count = len(server.requests)
    decided = anvil.load_run(run.id).decide(orientation="recall-first", min_severity="low")
    assert [finding.severity for finding in decided.kept] == ["high", "medium"]
    assert (
        decided.findings
        == run_scripted_review(server, orientation="recall-first", min_severity="low").findings
    )
    assert len(server.requests) == request_count and decided.usage.requests == 0
    assert anvil.load_run(run.id).findings == run.findings
    with pytest.raises(anvil.InputError, match="Did you mean 'orientation'"):
        run.decide(orientaton="recall-first")


def test_decide_checks_calibration_provenance(run):
    fitted = Calibration(intercept=0, weights={"refuted": 9}, threshold=0.9, fitted_to=run.provenance)
    Path("fit.json").write_text(fitted.model_dump_json())
    assert [finding.verdict for finding in run.decide(calibration="fit.json").kept] == ["refuted"]
    with pytest.raises(anvil.InputError, match="fitted to"):
        run.decide(calibration=fitted.model_copy(update={"fitted_to": Provenance(models=("other",))}))


def test_reanchor_keeps_verdicts_only_for_unchanged_anchors(run, server):
    assert anvil.reanchor(anvil.load_run()).findings == run.findings
    shutil.copytree(get_bundled_directory("domains") / "code-review", "packs/code-review")
    with Path("packs/code-review/code_review.py").open("a") as module:
        module.write(
            "\nimport dataclasses\nstrict = pack.anchorer\n"
            "def lax(claim, subject):\n"
            "    return strict(claim.model_copy(update={'quote': claim.quote.replace('//', '/')}), subject)\n"
            "pack = dataclasses.replace(pack, anchorer=lax)\n"
        )
    again = anvil.reanchor(run, packs="packs")
    moved = next(finding for finding in again.findings if finding.message == "Rounds down.")
    assert (moved.anchor.start, moved.verdict, again.status) == (2, "not-verified", "partial")
    assert again.kept == run.kept
    assert len(server.requests) == 2


def test_reanchor_keeps_a_finding_outside_the_stored_hunks(repo):
    lines = [f"value_{number} = compute({number})\n" for number in range(1, 40)]
    repo.commit({"a.py": "".join(lines)})
    repo.commit({"a.py": "".join(lines) + "added = 1\n"})
    finding = {"path": "a.py", "quote": lines[1], "line": 2, "severity": "low", "message": "Stale."}
    run = anvil.submit("HEAD", repo=repo, findings=[finding])
    assert run.findings[0].anchor.start == 2
    assert anvil.reanchor(run).findings == run.findings


def test_runs_are_listed_newest_first(run):
    later = anvil.review(input=build_new_files_diff({"a.py": "x = 1\n"}))
    assert anvil.runs().frame()["id"].to_list() == [later.id, run.id]
    assert anvil.load_run(anvil.runs()[1]["id"]).reviewers == (MODEL,)
