"""A merge never hides a confirmed claim."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anvil
from anvil.engine.records import SEVERITIES, is_severity_at_least
from tests.support.model_server import build_verdicts
from tests.support.samples import DIFF, FINDING, MODEL

ZERO_DIVISION_MESSAGE = "`count` can be zero, raises ZeroDivisionError"
INDEX_ERROR_MESSAGE = "`count` can be out of range, raises IndexError"
MESSAGES = [
    ZERO_DIVISION_MESSAGE,
    INDEX_ERROR_MESSAGE,
    "The values list can be empty here",
    "The values list can be None here",
    "An empty values list divides by zero",
]


@pytest.mark.parametrize(
    ("first", "second", "second_verdict", "expected"),
    [
        (ZERO_DIVISION_MESSAGE, INDEX_ERROR_MESSAGE, "refuted", [ZERO_DIVISION_MESSAGE]),
        (INDEX_ERROR_MESSAGE, ZERO_DIVISION_MESSAGE, "refuted", [INDEX_ERROR_MESSAGE]),
        (MESSAGES[2], MESSAGES[3], "refuted", [MESSAGES[2]]),
        (
            ZERO_DIVISION_MESSAGE,
            INDEX_ERROR_MESSAGE,
            "confirmed",
            [INDEX_ERROR_MESSAGE, ZERO_DIVISION_MESSAGE],
        ),
    ],
)
def test_different_claims_on_one_line_stay_separate(server, cli, first, second, second_verdict, expected):
    def respond_to_request(request):
        if request.is_verifier:
            return build_verdicts(request, "confirmed" if first in request.user else second_verdict)
        return {"findings": [FINDING | {"message": first if request.model == "a" else second}]}

    server.script = respond_to_request
    Path("a.diff").write_text(DIFF)
    models = ("--model", "openai-chat:a", "--model", "openai-chat:b")
    result = cli("review", "--input", "a.diff", *models, "--fail-on", "high", "--format", "json")
    assert (result.status, len(result.json["findings"])) == (1, 2)
    assert [f["message"] for f in result.json["findings"] if f["disposition"] == "kept"] == expected


def test_every_confirmed_claim_is_in_a_kept_finding_with_a_confirmed_message(server):
    claims = st.tuples(
        st.sampled_from(MESSAGES),
        st.sampled_from(SEVERITIES),
        st.sampled_from(["confirmed", "refuted", "unclear", "not-verified"]),
        st.sampled_from("abc"),
    )
    server.script = lambda request: (
        build_verdicts(request) if request.is_verifier else {"findings": [FINDING]}
    )
    template = anvil.review(input=DIFF, model=MODEL)
    [item] = template.raised

    @settings(max_examples=80)
    @given(st.lists(claims, min_size=2, max_size=6))
    def check_property(rows):
        raw_findings = tuple(
            item.model_copy(
                update={
                    "remark": item.remark.model_copy(update={"message": message, "severity": severity}),
                    "verdict": verdict,
                    "reviewer": reviewer,
                }
            )
            for message, severity, verdict, reviewer in rows
        )
        run = anvil.reanchor(template.model_copy(update={"raised": raw_findings, "reviewers": tuple("abc")}))
        assert sorted(index for f in run.findings for index in f.raised) == list(range(len(rows)))
        for finding in run.findings:
            confirmed = [rows[index] for index in finding.raised if rows[index][2] == "confirmed"]
            for message, severity, _, _ in confirmed:
                assert (finding.verdict, finding.disposition) == ("confirmed", "kept")
                assert is_severity_at_least(finding.severity, severity)
                assert finding.message in [row[0] for row in confirmed]
                assert {message, finding.message} != {ZERO_DIVISION_MESSAGE, INDEX_ERROR_MESSAGE}

    check_property()
