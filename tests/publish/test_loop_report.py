"""A loop's report and sidecar files, in each format and for each termination reason."""

from pathlib import Path

import pytest

import anvil
from tests.support.github_server import URL, assert_matches_github_schema
from tests.support.loops import ScriptedModel, create_project, make_sum_bug, read_all_files, run_fix_loop
from tests.support.model_server import ErrorReply
from tests.support.publishing import (
    CHARGE,
    NAMING,
    find_section,
    get_table_cells,
    render_markdown,
    validate_sarif_run,
)
from tests.support.pull_loops import MEDIUM, MODEL, REWRITTEN_MESSAGE, read_sidecar_file, run_pr_loop


def test_report_and_four_sidecar_files_are_written_without_posting(github_server, script):
    old = {"path": "pay.py", "quote": "step_4()", "severity": "high", "message": "Pre-existing: It can hang."}
    script.findings = [MEDIUM, NAMING, old]
    run = run_pr_loop()
    report = Path(".anvil/report.md").read_text()
    assert report == anvil.to_markdown(run) and github_server.posted == []
    assert [row[:2] for row in get_table_cells(report)] == [["Medium", "pay.py:5-6"]]
    assert (
        "id=RAV-RUN1-R1-F001" in report and "It can hang." in find_section(report, "Outside this change").text
    )
    assert read_sidecar_file("approval") == {
        "event": "APPROVE",
        "head_sha": github_server.head,
        "adversarial_mode": "targeted",
        "approval_allowed": True,
        "reason": "No critical or high finding stands; slighter ones are left to the author.",
    }
    [inline] = read_sidecar_file("inline")
    assert (inline["severity"], inline["start_line"], inline["line"]) == ("medium", 5, 6)
    assert read_sidecar_file("resolutions") == {"head_sha": github_server.head, "threads": []}
    [follow_up] = read_sidecar_file("followups")
    assert (follow_up["approval"], follow_up["title"]) == ("auto_approved", "It can hang.")
    assert_matches_github_schema(anvil.to_github(run))
    assert len(validate_sarif_run(anvil.to_sarif(run))["results"]) == 3
    assert github_server.title in script.inputs_by_role["review"][0]


def test_a_loop_whose_reviewers_all_fail_reports_the_round(github_server, server):
    server.script = lambda request: ErrorReply(400, message="</details> @p7")
    page = render_markdown(anvil.to_markdown(run_pr_loop()))
    assert [heading.text for heading in page.select("h2, h3")] == ["Failure", "Round 1 — not completed"]
    assert page.p.text.startswith("The review failed") and "@p7" not in page.text


def test_read_only_loop_executes_no_pull_request_code(github_server, repo, script, tmp_path):
    touch = f"touch {tmp_path}/ran"
    github_server.head = repo.commit({"Makefile": f"test:\n\t{touch}\n"})
    script.findings, before = [CHARGE], read_all_files(repo)
    assert run_pr_loop(f"verify_cmd: {touch}, fix high", repo=repo).status == "complete"
    assert not (tmp_path / "ran").exists() and read_all_files(repo) == before


def test_the_command_prints_each_format_and_posts_on_request(github_server, script, cli):
    script.findings = [MEDIUM]
    script.rewrite = lambda row: {**row, "issue": REWRITTEN_MESSAGE}
    command = ("loop", f"{URL}, 1 agent", "--preset", "pr", "--model", MODEL, "--format")
    assert get_table_cells(cli(*command, "markdown").out)[0][2] == REWRITTEN_MESSAGE
    assert validate_sarif_run(cli(*command, "sarif").json)["results"]
    assert cli(*command, "github").json["event"] == "APPROVE" and github_server.posted == []
    assert "Posted APPROVE" in cli(*command, "json", "--post").err and len(github_server.posted) == 1


@pytest.mark.parametrize(
    ("args", "options"),
    [("9 agents", {}), ("", {"push": True}), ("", {"preset": "improve-pr", "history": False})],
)
def test_invalid_arguments_write_a_failure_report_that_git_ignores(repo, args, options):
    with pytest.raises(anvil.InputError):
        anvil.loop(args, repo=create_project(repo), **{"preset": "pr"} | options)
    assert "## Failure" in (repo.root / ".anvil/report.md").read_text()
    assert not repo.git("status", "--porcelain")


@pytest.mark.parametrize(
    ("target", "replacement", "levels"),
    [
        ("branch", "for value in values:", []),
        ("branch", "for", ["error"]),
        ("staged", "for value in values:", ["error"]),
    ],
)
def test_sarif_lists_each_defect_that_the_files_still_have(repo, server, target, replacement, levels):
    create_project(repo)
    if target == "staged":
        repo.git("reset", "-q", "--soft", "main")
    server.script = ScriptedModel(make_sum_bug(replacement))
    log = anvil.to_sarif(run_fix_loop(repo, f"exactly 1 round, {target}"))
    assert [result["level"] for result in validate_sarif_run(log)["results"]] == levels
