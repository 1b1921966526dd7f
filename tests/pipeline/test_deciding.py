"""The verifier's independence, merging, the policy and calibrations."""

import json

import pytest

import anvil
from tests.support.model_server import ErrorReply, build_verdicts, make_reviewer_script
from tests.support.repos import build_new_files_diff
from tests.support.samples import DIFF, FINDING, MODEL

PROTECTED_RULE = anvil.Rule(
    name="guarded", match="*.py", text="RULE-CANARY: look for leaks.", subject="privacy"
)


def review_one_finding(server, finding=FINDING, verdict="confirmed", verdict_fields=None, **settings):
    server.script = make_reviewer_script(finding, verdict=verdict, **verdict_fields or {})
    [result] = anvil.review(input=DIFF, model=MODEL, rules=PROTECTED_RULE, **settings).findings
    return result


def test_verifier_prompt_has_only_the_claim_and_the_excerpt(server):
    extras = {"rule": "guarded", "fix": "FIX-CANARY", "reasoning": "REASON-CANARY", "verdict": "confirmed"}
    assert review_one_finding(server, FINDING | extras, "unclear").verdict == "unclear"
    review, verify = server.requests
    assert "RULE-CANARY" in review.system and review.tools == ["read", "search"]
    assert "CANARY" not in verify.text and verify.tools == []
    assert FINDING["message"] in verify.user and "1 +def mean(values):\n>2 +" in verify.user


@pytest.mark.parametrize(
    ("message", "expected_lines"),
    [
        ("wait_for takes milliseconds now.", ["def wait_for(millis)"]),
        ("So `pause` and Timer.tick run 1,000 times as often.", ["def pause", "def tick"]),
        ("The pause is too short.", []),
        ("far_away() and hidden_name() expect seconds.", ["def far_away"]),
    ],
)
def test_the_verifier_also_sees_the_admitted_lines_that_a_claim_names(server, message, expected_lines):
    padding = "x = 1\n" * 30
    parts = ["def wait_for(millis)", "def pause", "def tick", "def far_away", "def hidden_name"]
    files = {
        "app.py": f"wait_for(5)\n{padding}{parts[3]}: ...\n",
        "clock.py": "".join(f"{part}: ...\n{padding}" for part in parts[:3]),
        "private/notes.py": f"{parts[4]}: ...\n",
    }
    server.script = make_reviewer_script(FINDING | {"quote": "wait_for(5)", "message": message})
    anvil.review(input=build_new_files_diff(files), model=MODEL, exclude="private/")
    assert [part for part in parts if part in server.requests[1].user] == expected_lines


def test_a_claim_adds_at_most_three_referenced_locations(server):
    names = [f"step_{n}" for n in range(10)]
    files = {"app.py": "start_all()\n"} | {f"{name}.py": f"def {name}(): ...\n" for name in names}
    server.script = make_reviewer_script(FINDING | {"quote": "start_all()", "message": " ".join(names)})
    anvil.review(input=build_new_files_diff(files), model=MODEL)
    assert server.requests[1].user.count("def step_") == 3


@pytest.mark.parametrize(
    ("verdict", "precision", "recall"),
    [("confirmed", "kept", "kept"), ("refuted", "dropped", "dropped"), ("unclear", "deferred", "kept")],
)
def test_the_orientation_decides_only_doubtful_findings(server, verdict, precision, recall):
    assert review_one_finding(server, verdict=verdict).disposition == precision
    assert review_one_finding(server, verdict=verdict, orientation="recall-first").disposition == recall


def test_an_unanchored_finding_is_deferred_whatever_else_it_claims(server):
    finding = review_one_finding(
        server, FINDING | {"quote": "made up", "rule": "guarded"}, orientation="recall-first"
    )
    assert (finding.disposition, finding.reason, len(server.requests)) == (
        "deferred",
        "unanchored (no-match)",
        1,
    )


def test_finding_below_min_severity_is_dropped(server):
    assert review_one_finding(server, min_severity="critical").disposition == "dropped"


@pytest.mark.parametrize(
    ("finding_fields", "verdict_fields", "settings", "veto"),
    [
        ({"rule": "guarded"}, None, {"min_severity": "critical"}, True),
        ({}, {"subject": "Data loss"}, {}, True),
        ({"subject": "security"}, None, {}, False),
        ({"subject": "security"}, None, {"verifier": "none"}, True),
    ],
)
def test_protected_subject_comes_from_rule_verifier_or_unverified_reviewer(
    server, finding_fields, verdict_fields, settings, veto
):
    finding = review_one_finding(server, FINDING | finding_fields, "refuted", verdict_fields, **settings)
    assert (finding.veto, finding.disposition) == (veto, "kept" if veto else "dropped")


def test_similar_findings_merge_in_any_order(server):
    duplicate = FINDING | {
        "quote": "/ len(values)",
        "severity": "critical",
        "message": "Divides by zero on empty lists.",
    }
    other = FINDING | {"message": "Large floats lose precision when summed naively."}

    def build_reply(request):
        if request.is_verifier:
            return build_verdicts(request, "unclear" if "Large floats" in request.user else "confirmed")
        return {"findings": [FINDING] if request.model == "a" else [other, duplicate]}

    server.script = build_reply
    runs = [
        anvil.review(input=DIFF, model=[f"openai-chat:{m}" for m in order], verifier=MODEL)
        for order in ("ab", "ba")
    ]
    merged, unmerged = runs[0].findings
    assert (merged.severity, merged.verdict, merged.agreement) == ("critical", "confirmed", 1)
    assert (merged.reviewers, unmerged.reviewers) == (("openai-chat:a", "openai-chat:b"), ("openai-chat:b",))
    assert [f.id for f in runs[1].findings] == [merged.id, unmerged.id]


def test_a_fingerprint_survives_a_shifted_line():
    moved = build_new_files_diff(
        {"app.py": "import math\n\ndef mean(values):\n    return sum(values) / len(values)\n"}
    )
    before, after = (anvil.submit(input=diff, findings=[FINDING]).findings[0] for diff in (DIFF, moved))
    assert before.id == after.id and (before.anchor.start, after.anchor.start) == (2, 4)


def test_coverage_is_recorded_for_each_reviewer(server):
    server.script = lambda request: ErrorReply(400) if request.model == "down" else {"findings": []}
    run = anvil.review(input=DIFF, model=[MODEL, "openai-chat:down", "checks"])
    assert run.status == "partial"
    assert run.candidates[0].by_reviewer == {
        MODEL: "reviewed",
        "openai-chat:down": "failed",
        "checks": "reviewed",
    }


def test_submit_verifies_only_with_a_verifier_and_fail_on_counts_kept_findings(server, cli, tmp_path):
    (tmp_path / "a.diff").write_text(DIFF)
    (tmp_path / "f.json").write_text(json.dumps({"findings": [FINDING]}))
    command = (
        "submit",
        "--input",
        tmp_path / "a.diff",
        "--findings",
        tmp_path / "f.json",
        "--format",
        "json",
    )
    result = cli(*command, "--fail-on", "high")
    assert (result.status, result.json["status"], server.requests) == (0, "complete", [])
    assert "nothing was verified" in result.json["notes"][0]
    assert cli(*command, "--verifier", MODEL, "--fail-on", "high").status == 1
    assert cli(*command, "--verifier", MODEL, "--fail-on", "critical").status == 0


def test_a_calibration_replaces_the_verdict_and_refuses_other_models_or_prompts(server, tmp_path):
    server.script = make_reviewer_script(FINDING | {"confidence": 0.1})
    provenance = anvil.review(input=DIFF, model=MODEL).provenance.model_dump()
    fitted = {
        "intercept": 0,
        "weights": {"confirmed": 1, "confidence": 5},
        "threshold": 0.5,
        "fitted_to": provenance,
    }
    (path := tmp_path / "calibration.json").write_text(json.dumps(fitted))
    [finding] = anvil.review(input=DIFF, model=MODEL, calibration=path).findings
    assert (finding.verdict, finding.disposition, round(finding.score, 3)) == ("confirmed", "dropped", 0.269)
    for changed in ({"model": "openai-chat:other"}, {"model": MODEL, "review_prompt": "Be brief."}):
        with pytest.raises(anvil.InputError, match="was fitted to"):
            anvil.review(input=DIFF, calibration=path, **changed)
    assert len(server.requests) == 2


def test_quote_and_locator_findings_on_one_record_merge():
    feedback = {"feedback": [{"id": "FB-1", "verbatim": "The export freezes the page.", "status": "open"}]}
    [finding] = anvil.review(input=feedback, domain="user-feedback").findings
    finding_fields = {"path": finding.path, "severity": "high", "message": "Nobody has answered this."}
    findings = [
        finding_fields | {"locator": finding.anchor.locator},
        finding_fields | {"quote": "export freezes"},
    ]
    [merged] = anvil.submit(input=feedback, domain="user-feedback", findings=findings).findings
    assert len(merged.raised) == 2


@pytest.mark.parametrize(("prefix_chars", "suffix_chars"), [(0, 30_000), (15_000, 15_000), (30_000, 0)])
def test_verifier_excerpt_of_a_long_line_is_clipped_around_the_quote(server, prefix_chars, suffix_chars):
    quote = "total / count"
    line = "a " * (prefix_chars // 2) + quote + " b" * (suffix_chars // 2)
    anvil.submit(
        input=build_new_files_diff({"app.py": line + "\n"}),
        findings=[FINDING | {"quote": quote}],
        verifier=MODEL,
        bundle_chars=8000,
    )
    [request] = server.requests
    [excerpt] = [text.removeprefix(">1 +") for text in request.user.split("\n") if text.startswith(">1 +")]
    before, after = excerpt.split(quote)
    assert (before.startswith("…"), after.endswith("…")) == (prefix_chars > 0, suffix_chars > 0)
    assert len(before) >= min(prefix_chars, 1000) and len(after) >= min(suffix_chars, 1000)
    assert excerpt.strip("…") in line and len(request.user) < 2500
