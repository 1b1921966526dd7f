"""The checks of the packs that review statements, on generated inputs with injected defects."""

import json
import random
from pathlib import Path

import pytest

import anvil
from anvil.packs.evidence import EvidenceError, Toolbox
from tests.support.inputs import build_plan, get_rules_and_paths

WORDS = ["export", "счёт", "导入很慢", "naïve", "refund", "سريع", "login", "ledger", "queue", "🙂"]
SEEDS = pytest.mark.parametrize("seed", range(3))


def generate_sentence(rng):
    return " ".join([*rng.choices(WORDS, k=9), str(rng.random())])


def anchor_claims(domain, data, *claims, **options):
    findings = [{"severity": "low", "message": "m", **claim} for claim in claims]
    return list(anvil.anchor(domain=domain, input=data, findings={"findings": findings}, **options))


def build_compliance_payload(rng, size=12):
    return {
        "clauses": [{"id": "条款-1", "text": "Keep logs for 30 days.", "appliesTo": ["surface/поток-*"]}],
        "surface": [
            {"id": f"поток-{n}", "description": "A log", "evidence": generate_sentence(rng)}
            for n in range(size)
        ],
    }


def build_feedback_payload(rng, size=12):
    closed_statuses = ["Done", "RESOLVED", "closed", "Won't Fix", "已关闭"]
    items = [
        {"id": f"反馈-{n}", "verbatim": generate_sentence(rng), "status": rng.choice(closed_statuses)}
        for n in range(size)
    ]
    return {"feedback": [item | {"decision": {"reason": generate_sentence(rng)}} for item in items]}


def build_interview_payload(rng, size=12):
    utterances = [
        {"t": f"{n // 60}:{n % 60:02}:00", "speaker": "问答"[n % 2], "text": generate_sentence(rng)}
        for n in range(size)
    ]
    return {"sessions": [{"id": "vendor", "utterances": utterances}]}


def build_research_payload(rng, size=12):
    pages = [{"url": f"https://example.com/dist/报告{n}", "retrievedAt": "2026-09-01"} for n in range(size)]
    return {
        "question": "How large?",
        "seedSources": [page | {"snippet": generate_sentence(rng)} for page in pages],
    }


def build_observation_payload(rng, size=12):
    artifacts = [
        {"id": f"件{n}", "path": f"vendor/{n}.min.js", "sha256": "ab", "authorisation": "RE-1"}
        for n in (0, 1)
    ]
    observations = [
        {"id": f"ö{n}", "artifactId": f"件{n % 2}", "steps": ["Run it."], "verified": True}
        for n in range(size)
    ]
    return {
        "artifacts": artifacts,
        "observations": [observation | {"observed": generate_sentence(rng)} for observation in observations],
    }


PAYLOAD_BUILDERS = {
    "risk-compliance": build_compliance_payload,
    "user-feedback": build_feedback_payload,
    "requirement-research": build_interview_payload,
    "market-research": build_research_payload,
    "reverse-engineering": build_observation_payload,
}
RECORDS = {
    "risk-compliance": (lambda data: data["surface"], "surface/поток-{n}"),
    "user-feedback": (lambda data: data["feedback"], "feedback/反馈-{n}"),
    "requirement-research": (lambda data: data["sessions"][0]["utterances"], "interview/vendor/{n}"),
    "market-research": (lambda data: data["seedSources"], "https://example.com/dist/报告{n}"),
    "reverse-engineering": (lambda data: data["observations"], "vendor/{odd}.min.js/ö{n}"),
}


@SEEDS
@pytest.mark.parametrize("domain", PAYLOAD_BUILDERS)
def test_clean_input_has_no_findings(domain, seed):
    assert get_rules_and_paths(domain, PAYLOAD_BUILDERS[domain](random.Random(seed))) == []


@pytest.mark.parametrize(
    ("domain", "defect", "rule"),
    [
        ("risk-compliance", {"evidence": " "}, "no-evidence"),
        ("user-feedback", {"status": "Open"}, "unclosed"),
        ("user-feedback", {"status": "waiting for legal"}, "unclosed"),
        ("user-feedback", {"status": "", "decision": None}, "unclosed"),
        ("user-feedback", {"status": "closed", "decision": None}, "closed-without-reason"),
        ("requirement-research", {"speaker": ""}, "unattributed"),
        ("requirement-research", {"t": "00:00:05"}, "out-of-order"),
        ("market-research", {"retrievedAt": ""}, "undated-source"),
        ("market-research", {"snippet": ""}, "no-snippet"),
        ("reverse-engineering", {"verified": False}, "conjecture"),
        ("reverse-engineering", {"steps": []}, "no-steps"),
    ],
)
def test_injected_defect_is_reported_at_its_path(domain, defect, rule):
    rng = random.Random(rule)
    data, n = PAYLOAD_BUILDERS[domain](rng), rng.randrange(2, 12)
    records, path = RECORDS[domain]
    records(data)[n].update(defect)
    assert get_rules_and_paths(domain, data) == [(rule, path.format(n=n, odd=n % 2))]


@pytest.mark.parametrize("domain", PAYLOAD_BUILDERS)
def test_the_probe_finds_no_gap_in_a_generated_input(domain, cli):
    Path("in.json").write_text(json.dumps(PAYLOAD_BUILDERS[domain](random.Random(9), 6)))
    rows = cli("probe", "--domain", domain, "--input", "in.json", "--format", "json").json
    assert {row["mode"] for row in rows} == {"M1", "M2", "M3", "full"}
    for row in rows:
        assert row["negatives"] and not row["false_anchors"]
        assert row["mode"] == "M1" or row["anchored"] == row["positives"] > 0


@pytest.mark.parametrize("domain", PAYLOAD_BUILDERS)
def test_ten_thousand_records_are_all_candidates(domain):
    plan = build_plan(domain, PAYLOAD_BUILDERS[domain](random.Random(1), 10_000))
    assert len(plan.subject.documents) == 10_000


def test_artifact_defect_is_reported_once_at_an_admitted_observation():
    data = build_observation_payload(random.Random(0))
    del data["artifacts"][1]["authorisation"]
    results = get_rules_and_paths("reverse-engineering", data, exclude=["ö1"])
    assert results == [("no-authorisation", "vendor/1.min.js/ö3")]


def test_quote_of_unverified_observation_is_marked_as_conjecture():
    data = build_observation_payload(random.Random(0))
    data["observations"][0]["verified"] = False
    [anchor] = anchor_claims("reverse-engineering", data, {"path": "vendor/0.min.js/ö0", "quote": "Run it."})
    assert "conjecture" in anchor.fact


def test_quote_in_locator_must_match_the_located_item():
    data = build_feedback_payload(random.Random(0))
    matching, other = (item["verbatim"] for item in data["feedback"][:2])
    locator = {"fact": "feedback", "feedbackId": "反馈-0"}
    claims = [
        {"locator": locator | {"quote": matching}},
        {"locator": locator | {"quote": other}},
        {"locator": locator | {"quote": other}, "quote": matching},
        {"locator": locator | {"quote": matching}, "quote": other},
    ]
    results = anchor_claims(
        "user-feedback", data, *({"path": "feedback/反馈-0", **claim} for claim in claims)
    )
    assert [anchor.anchored for anchor in results] == [True, False, False, False]


def test_quote_does_not_match_another_surface_in_the_same_file():
    surfaces = [
        {"id": id, "path": "src/api.py", "evidence": f"sends the {id} field"} for id in ("email", "phone")
    ]
    data = {"clauses": [{"id": "c", "text": "t", "appliesTo": "src/*.py"}], "surface": surfaces}
    claims = [{"path": "src/api.py/email", "quote": f"sends the {id} field"} for id in ("email", "phone")]
    assert [anchor.anchored for anchor in anchor_claims("risk-compliance", data, *claims)] == [True, False]


def test_clause_scope_accepts_types_directories_and_negation():
    surfaces = [
        {"id": "a", "type": "log"},
        {"id": "b", "type": "log"},
        {"id": "c", "path": "billing/export.sql"},
        {"id": "d"},
    ]
    clauses = [{"id": "c1", "text": "t", "appliesTo": ["log", "billing/", "!b"]}]
    plan = build_plan("risk-compliance", {"clauses": clauses, "surface": surfaces})
    assert set(plan.subject.documents) == {"surface/a", "billing/export.sql"}
    assert "2 surfaces matched no clause and went unreviewed: b, d." in plan.notes


def test_too_many_pairs_are_refused():
    data = {
        "clauses": [{"id": n, "text": "t"} for n in range(1001)],
        "surface": [{"id": n} for n in range(1000)],
    }
    with pytest.raises(anvil.InputError, match="1,001,000 pairs"):
        build_plan("risk-compliance", data)


def test_both_sides_of_a_contradiction_are_kept():
    data = build_interview_payload(random.Random(0))
    pair = {"fact": "pair", "sessionId": "vendor", "otherSessionId": "vendor"}
    findings = [
        {
            "path": f"interview/vendor/{index}",
            "locator": pair | {"utteranceIndex": index, "otherUtteranceIndex": other_index},
            "severity": "high",
            "message": "The two disagree on refunds.",
        }
        for index, other_index in ((1, 3), (3, 1))
    ]
    run = anvil.submit(domain="requirement-research", input=data, findings={"findings": findings})
    assert [finding.disposition for finding in run.findings] == ["kept", "kept"]


@pytest.mark.parametrize("flag", ["withdrawn", "redacted"])
def test_withdrawn_text_is_absent_from_prompts_tools_and_payload(flag):
    data = build_interview_payload(random.Random(0))
    data["sessions"][0]["utterances"][3].update({"text": "my manager shouts", flag: True})
    plan = build_plan("requirement-research", data)
    tools = Toolbox(plan.subject)
    model_inputs = [plan.build_review_prompt(bundle).user for bundle in plan.bundles]
    model_inputs += tools.call_tool("around", {"path": "interview/vendor/2"}).items
    assert "interview/vendor/4" in "".join(model_inputs[1:]) and "shouts" not in "".join(model_inputs)
    with pytest.raises(EvidenceError):
        tools.call_tool("around", {"path": "interview/vendor/3"})
    assert "shouts" not in str(plan.payload)


def test_duplicate_id_error_names_both_records():
    with pytest.raises(anvil.InputError, match=r"feedback: \[0\] and \[1\] have the same id, '7'"):
        build_plan("user-feedback", {"feedback": [{"id": 7, "verbatim": "a"}, {"id": "7", "verbatim": "b"}]})


def test_feedback_without_verbatim_raises_input_error():
    with pytest.raises(anvil.InputError, match="verbatim"):
        build_plan("user-feedback", {"feedback": [{"id": "1", "text": "It crashes."}]})
