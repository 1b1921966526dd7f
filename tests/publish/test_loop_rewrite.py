"""The clarity pass: a model rewrites the report, and a validator and two auditors check it."""

import pytest

import anvil
from tests.support.publishing import NAMING, find_section, get_table_cells
from tests.support.pull_loops import MEDIUM, REWRITTEN_MESSAGE, read_sidecar_file, run_pr_loop


def test_rewrite_that_two_auditors_pass_is_used_in_report_and_inline_comments(github_server, script):
    script.findings = [MEDIUM]
    script.rewrite = lambda row: {**row, "issue": REWRITTEN_MESSAGE}
    run = run_pr_loop()
    assert get_table_cells(anvil.to_markdown(run))[0][2] == REWRITTEN_MESSAGE and read_sidecar_file("inline")[
        0
    ]["body"].startswith(REWRITTEN_MESSAGE)
    assert (len(script.inputs_by_role["audit"]), run.report.event) == (2, "APPROVE")
    assert script.inputs_by_role["rewrite"] == [
        [{"id": "RAV-RUN1-R1-F001", "issue": MEDIUM["message"], "fix": MEDIUM["fix"], "mode": "required"}]
    ]


def test_expanding_an_abbreviation_passes_validation(github_server, script):
    script.findings = [{**MEDIUM, "message": "It charges and then fails, e.g. on a full disk."}]
    script.rewrite = lambda row: {**row, "issue": row["issue"].replace("e.g.", "for example")}
    assert "for example" in get_table_cells(anvil.to_markdown(run_pr_loop()))[0][2]


def test_one_failed_audit_triggers_one_repair_of_that_row(github_server, script):
    script.findings = [MEDIUM, NAMING]
    script.rewrite = lambda row: (
        {**row, "issue": REWRITTEN_MESSAGE if "faults" in row else "Wrong."} if row["fix"] else row
    )
    first = iter(["fail"])
    script.audit = lambda row: next(first, "pass")
    run = run_pr_loop()
    assert [len(rows) for rows in script.inputs_by_role["rewrite"]] == [2, 1] and len(
        script.inputs_by_role["audit"]
    ) == 4
    assert (get_table_cells(anvil.to_markdown(run))[0][2], run.report.event) == (REWRITTEN_MESSAGE, "APPROVE")


@pytest.mark.parametrize(
    ("change", "audit", "expected_reason"),
    [
        ({"issue": REWRITTEN_MESSAGE}, "fail", "after one repair"),
        ({"issue": REWRITTEN_MESSAGE}, "perhaps", "no valid reply"),
        ({"fix": "Call it first."}, "pass", "lost 'save'"),
        ({"issue": f"{REWRITTEN_MESSAGE} See `retry`."}, "pass", "invented 'retry'"),
        ({"fix": ""}, "pass", "lost or gained a fix"),
        ({"id": "RAV-R9-F009"}, "pass", "one entry for each id"),
    ],
)
def test_invalid_rewrite_restores_the_original_text_and_withholds_approval(
    github_server, script, change, audit, expected_reason
):
    script.findings = [MEDIUM]
    script.rewrite, script.audit = lambda row: row | change, lambda row: audit
    report = anvil.to_markdown(run_pr_loop())
    assert get_table_cells(report)[0][2:] == [MEDIUM["message"], "Call save first."]
    assert (
        expected_reason in find_section(report, "Review context").text
        and len(script.inputs_by_role["rewrite"]) <= 2
    )
    assert (read_sidecar_file("approval")["event"], read_sidecar_file("approval")["approval_allowed"]) == (
        "COMMENT",
        False,
    )
