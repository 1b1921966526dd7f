import json

import pytest

import anvil
from anvil.filesystem import get_bundled_directory
from tests.support.github_server import BODY_LIMIT, assert_matches_github_schema
from tests.support.model_server import ErrorReply, make_reviewer_script
from tests.support.publishing import (
    CHARGE,
    DELETED,
    NAMING,
    UNANCHORED,
    create_feature_branch,
    find_section,
    get_table_cells,
    render_markdown,
    validate_sarif_run,
)
from tests.support.repos import build_new_files_diff

MODEL = "openai-chat:m"


@pytest.fixture
def submit_command(cli, repo, tmp_path):
    create_feature_branch(repo)

    def run_submit(format, *findings, orientation="recall-first"):
        (file := tmp_path / "findings.json").write_text(json.dumps({"findings": findings}))
        return cli(
            "submit", "--repo", repo, "--findings", file, "--format", format, "--orientation", orientation
        )

    return run_submit


def get_summary_text(markdown):
    """Return the text before the first collapsed section."""
    return render_markdown(markdown.partition("<details>")[0]).get_text()


def test_the_report_has_a_summary_collapsed_tables_and_a_footer(cli, repo, server):
    server.script = make_reviewer_script(CHARGE, DELETED, NAMING)
    result = cli("review", "--repo", create_feature_branch(repo), "--model", MODEL, "--format", "markdown")
    assert result.status == 0
    assert (
        get_summary_text(result.out).strip()
        == "2 issues showed up in pay.py. 1 optional suggestion is listed."
    )
    assert get_table_cells(result.out) == [
        ["High", "pay.py:5-6", CHARGE["message"], CHARGE["fix"].replace("\n", "")],
        ["Medium", "pay.py:30 (old)", DELETED["message"], "-"],
    ]
    assert get_table_cells(result.out, "Optional suggestions") == [
        ["Low", "cart.py:1", NAMING["message"], "-"]
    ]
    assert not render_markdown(result.out).select("h1, h2, h3")
    rows = [line for line in result.out.split("\n") if line.startswith(("| High", "| Medium", "| Low"))]
    assert all(row.endswith(" --> |") and "review-anvil-report" in row for row in rows)
    assert result.out.endswith("\n\n_Reviewed with anvil._\n")


def test_summary_states_no_material_issues_when_there_are_only_suggestions(submit_command):
    assert get_summary_text(submit_command("markdown", NAMING).out).startswith(
        "No material issues were found"
    )
    assert get_summary_text(submit_command("markdown").out).startswith("No issues were found")


def test_the_payload_has_material_findings_inline_and_never_approves(submit_command, repo):
    payload = submit_command("github", CHARGE, DELETED, NAMING, UNANCHORED).json
    assert_matches_github_schema(payload)
    assert (payload["event"], payload["commit_id"]) == ("COMMENT", repo.git("rev-parse", "HEAD").strip())
    bodies = [comment.pop("body") for comment in payload["comments"]]
    assert payload["comments"] == [
        {"path": "pay.py", "start_line": 5, "start_side": "RIGHT", "line": 6, "side": "RIGHT"},
        {"path": "pay.py", "line": 30, "side": "LEFT"},
    ]
    assert [item.text for item in render_markdown(bodies[0]).find_all("li")] == CHARGE["fix"].split("\n")
    assert "Not verified" in bodies[0] and bodies[0].endswith("-->")
    assert submit_command("github").json["event"] == "COMMENT"


def test_sarif_has_regions_only_for_existing_lines(submit_command):
    run = validate_sarif_run(submit_command("sarif", CHARGE, DELETED, NAMING).json)
    actual = [(r["level"], r["locations"][0]["physicalLocation"].get("region")) for r in run["results"]]
    assert actual == [
        ("error", {"startLine": 5, "endLine": 6}),
        ("warning", None),
        ("note", {"startLine": 1, "endLine": 1}),
    ]
    assert "pay.py:30 (old)" in run["results"][1]["message"]["text"]
    assert run["invocations"][0]["executionSuccessful"]


def test_sarif_fingerprints_survive_rewording_and_moved_lines_and_differ_between_copies():
    def get_line_hashes(prefix, message):
        findings = [
            {
                "path": "a.py",
                "quote": "x / y",
                "line": prefix.count("\n") + n,
                "severity": "high",
                "message": message,
            }
            for n in (1, 30)
        ]
        diff = build_new_files_diff({"a.py": prefix + "x / y\n" + "pass\n" * 28 + "x / y\n"})
        log = validate_sarif_run(anvil.to_sarif(anvil.submit(input=diff, findings=findings)))
        [rule] = log["tool"]["driver"]["rules"]
        assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
        return [result["partialFingerprints"]["primaryLocationLineHash"] for result in log["results"]]

    hashes = get_line_hashes("", "y may be zero.")
    assert len(set(hashes)) == 2 and hashes == get_line_hashes("import os\n\n", "It divides by zero.")


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESULTS", 12), ("MAX_GZIP_BYTES", 2_000)])
def test_sarif_over_a_github_limit_keeps_the_most_severe_results(monkeypatch, limit, value):
    monkeypatch.setattr(f"anvil.reporting.sarif.{limit}", value)
    code = [f"call_{n}()" for n in range(80)]
    findings = [{"path": "a.py", "quote": line, "severity": "low", "message": "It fails."} for line in code]
    findings[-1]["severity"] = "critical"
    run = anvil.submit(
        input=build_new_files_diff({"a.py": "\n".join(code)}), findings=findings, orientation="recall-first"
    )
    log = validate_sarif_run(anvil.to_sarif(run))
    assert log["results"][0]["level"] == "error" and len(log["results"]) <= min(value, 79)
    assert f"no room for {80 - len(log['results'])} results" in json.dumps(log["invocations"])


def test_schema_validators_reject_invalid_output(submit_command):
    log, payload = submit_command("sarif", CHARGE).json, submit_command("github", CHARGE).json
    log["runs"][0]["results"][0]["level"] = "grave"
    payload["comments"][0]["severity"] = "high"
    with pytest.raises(Exception, match="grave"):
        validate_sarif_run(log)
    with pytest.raises(AssertionError):
        assert_matches_github_schema(payload)


def test_a_path_is_a_uri_in_sarif():
    finding = {**NAMING, "path": "a b/é#1.py"}
    run = anvil.submit(input=build_new_files_diff({finding["path"]: "tot = 0"}), findings=[finding])
    [result] = validate_sarif_run(anvil.to_sarif(run))["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%20b/%C3%A9%231.py"


def test_unanchored_finding_is_listed_without_a_location(submit_command):
    report = submit_command("markdown", UNANCHORED).out
    assert get_summary_text(report).startswith("No issue was confirmed. 1 concern is set aside")
    assert "its location could not be found" in find_section(report, "Set aside").text
    assert "ghost.py:9" not in report and "path=- " in report
    [result] = validate_sarif_run(submit_command("sarif", UNANCHORED).json)["results"]
    assert result["kind"] == "review" and "ghost" not in json.dumps(result["locations"])
    assert submit_command("github", UNANCHORED).json["comments"] == []


def test_a_failed_run_is_not_clean_in_any_format(repo, server):
    server.script = lambda request: ErrorReply(400)
    run = anvil.review(repo=create_feature_branch(repo), model=MODEL)
    for report in (anvil.to_markdown(run), anvil.to_github(run)["body"]):
        assert get_summary_text(report).startswith("The review failed")
        assert "cart.py, pay.py" in get_summary_text(report) and "No issue" not in report
    log = validate_sarif_run(anvil.to_sarif(run))
    assert "results" not in log and not log["invocations"][0]["executionSuccessful"]


def test_partial_run_reports_what_is_missing(submit_command):
    result = submit_command("markdown", NAMING, {"path": "pay.py"})
    assert result.status == 3
    assert get_summary_text(result.out).startswith(
        "This review is incomplete."
    ) and "malformed" in get_summary_text(result.out)
    [invocation] = validate_sarif_run(submit_command("sarif", NAMING, {"path": "pay.py"}).json)["invocations"]
    assert not invocation["executionSuccessful"]
    assert invocation["toolExecutionNotifications"][0]["level"] == "error"


def test_empty_review_and_missing_model_are_reported():
    run = anvil.review(input=build_new_files_diff({".env": "A=1"}))
    assert "1 file was not read. Nothing was reviewed." in get_summary_text(anvil.to_markdown(run))
    assert "No model took part" in get_summary_text(anvil.to_markdown(run))
    assert "No model took part" in json.dumps(anvil.to_sarif(run))


def test_veto_displays_the_overridden_verdict(repo, server):
    server.script = make_reviewer_script(CHARGE, verdict="refuted", subject="security")
    [row] = get_table_cells(anvil.to_markdown(anvil.review(repo=create_feature_branch(repo), model=MODEL)))
    assert row[2].endswith("The verifier disagreed; shown because it concerns security.")


@pytest.mark.parametrize("domain", ["architecture", "project-management", "user-feedback"])
def test_structured_findings_have_logical_locations_without_line_numbers(domain):
    file = get_bundled_directory("fixtures") / domain / "happy-path.json"
    run = anvil.review(input=file, domain=domain)
    assert run.kept
    report, payload = anvil.to_markdown(run), anvil.to_github(run)
    locations = [row[1] for row in get_table_cells(report) + get_table_cells(report, "Optional suggestions")]
    assert locations == [finding.path for finding in run.kept]
    assert_matches_github_schema(payload)
    assert payload["comments"] == [] and "commit_id" not in payload
    for result, finding in zip(validate_sarif_run(anvil.to_sarif(run))["results"], run.kept, strict=True):
        [location] = result["locations"]
        assert location["physicalLocation"] == {"artifactLocation": {"uri": file.as_uri()}}
        assert location["logicalLocations"] == [{"fullyQualifiedName": finding.path}]


def test_a_structured_finding_in_a_real_file_has_its_lines():
    run = anvil.review(
        input=get_bundled_directory("fixtures") / "tech-test" / "happy-path.json", domain="tech-test"
    )
    anchor, [location] = (
        run.kept[0].anchor,
        validate_sarif_run(anvil.to_sarif(run))["results"][0]["locations"],
    )
    assert get_table_cells(anvil.to_markdown(run))[0][1] == anchor.location != anchor.path
    assert location["physicalLocation"]["region"] == {"startLine": anchor.start, "endLine": anchor.end}


def test_oversized_report_omits_inline_findings_and_reports_the_count():
    diff = build_new_files_diff({"big.py": "\n".join(f"call_{n}()" for n in range(300))})
    findings = [
        {
            "path": "big.py",
            "quote": f"call_{n}()",
            "severity": "low" if n < 40 else "high",
            "message": "<" * 90,
        }
        for n in range(300)
    ]
    findings[-1]["message"] = "@" * 70_000
    run = anvil.submit(input=diff, findings=findings, orientation="recall-first")
    payload = anvil.to_github(run)
    assert all(len(item["body"]) <= BODY_LIMIT for item in (payload, *payload["comments"]))
    row_count = len(get_table_cells(payload["body"]))
    assert len(payload["comments"]) == 50 and 0 < row_count < 210
    assert f"50 findings in inline comments alone; {250 - row_count} findings left out" in get_summary_text(
        payload["body"]
    )
    assert len(get_table_cells(anvil.to_markdown(run))) == 260
