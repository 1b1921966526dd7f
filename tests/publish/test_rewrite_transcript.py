"""The calls of the clarity pass are in the transcript of their loop."""

import anvil
from tests.support.pull_loops import MEDIUM, REWRITTEN_MESSAGE, run_pr_loop


def test_a_finding_selects_the_calls_that_rewrote_and_audited_it(github_server, script):
    script.findings = [MEDIUM]
    script.rewrite = lambda row: {**row, "issue": REWRITTEN_MESSAGE}
    result = run_pr_loop()
    calls = anvil.transcript(result, finding=result.loop.items[0].id).calls
    assert [call.role for call in calls][-3:] == ["reword", "audit", "audit"]
    assert REWRITTEN_MESSAGE in calls[-3].reply
