import json
import re
from pathlib import Path

import pytest

from tests.support.publishing import CHARGE, NAMING, UNANCHORED, create_feature_branch


@pytest.fixture
def submit_command(cli, repo):
    create_feature_branch(repo)

    def run_submit(reply, *flags, verdicts=None):
        Path("findings.json").write_text(json.dumps(reply))
        if verdicts:
            Path("verdicts.json").write_text(json.dumps(verdicts))
            flags += ("--verdicts", "verdicts.json")
        return cli("submit", "--repo", repo, "--findings", "findings.json", "--format", "json", *flags)

    return run_submit


def make_verifier_reply(submit_command, reply, *verdicts):
    ticket = re.search(r'"ticket": "(\w+)"', submit_command(reply, "--verifier-prompt").json["user"])[1]
    return {"ticket": ticket, "verdicts": [{"finding": n, "verdict": v} for n, v in enumerate(verdicts, 1)]}


def test_plan_then_submit_with_an_external_verifier(cli, repo, submit_command):
    [prompt] = cli("plan", "--repo", repo, "--format", "json").json["prompts"]
    reply = {"bundles": [prompt["bundle"]], "findings": [UNANCHORED, CHARGE, NAMING]}
    result = submit_command(
        reply, verdicts=make_verifier_reply(submit_command, reply, "confirmed", "refuted")
    )
    dispositions = {finding["path"]: finding["disposition"] for finding in result.json["findings"]}
    assert (result.status, dispositions) == (
        0,
        {"ghost.py": "deferred", "pay.py": "kept", "cart.py": "dropped"},
    )


def test_reply_in_a_code_fence_is_parsed(cli, repo):
    Path("reply.json").write_text(f"```json\n{json.dumps({'findings': [CHARGE]})}\n```\n")
    result = cli(
        "submit", "--repo", create_feature_branch(repo), "--findings", "reply.json", "--format", "json"
    )
    assert [finding["message"] for finding in result.json["findings"]] == [CHARGE["message"]]


def test_a_missing_verdict_makes_the_run_partial(submit_command):
    reply = {"findings": [CHARGE, NAMING]}
    result = submit_command(reply, verdicts=make_verifier_reply(submit_command, reply, "confirmed"))
    assert (result.status, result.json["status"]) == (3, "partial")


def test_verdicts_are_rejected_for_other_findings_or_with_a_verifier_model(submit_command):
    verdicts = make_verifier_reply(submit_command, [CHARGE, NAMING], "confirmed", "refuted")
    swapped = submit_command([NAMING, CHARGE], verdicts=verdicts)
    assert swapped.status == 2 and "verdicts.json: ticket" in swapped.err
    assert (
        "one or the other"
        in submit_command([CHARGE, NAMING], "--verifier", "openai-chat:m", verdicts=verdicts).err
    )


def test_verdicts_in_the_reviewer_reply_are_ignored(submit_command):
    reply = {"findings": [CHARGE]}
    [finding] = submit_command(reply | make_verifier_reply(submit_command, reply, "confirmed")).json[
        "findings"
    ]
    assert finding["verdict"] == "not-verified"


def test_coverage_includes_only_the_listed_bundles(submit_command):
    result = submit_command({"findings": [], "bundles": []})
    assert (result.status, result.json["status"]) == (3, "failed")
    assert "Did you mean 'cart.py#1'" in submit_command({"findings": [], "bundles": ["cart.py"]}).err
    assert "give a list" in submit_command({"findings": [], "bundles": "all"}).err
