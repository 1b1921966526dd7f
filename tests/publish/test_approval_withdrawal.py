"""anvil withdraws its approval when a newer run would not approve."""

import pytest

import anvil
from tests.support.github_server import DROP_RESPONSE, REVIEWER, URL, make_error_response
from tests.support.publishing import CHARGE
from tests.support.pull_loops import MEDIUM, MODEL, run_pr_loop

CRITICAL = {**CHARGE, "severity": "critical"}
REVIEW = ("review", URL, "--post", "--model", MODEL)
LOOP = ("loop", f"{URL}, 1 agent", "--preset", "pr", "--post", "--model", MODEL)


def get_states(github_server):
    return [review["state"] for review in github_server.reviews]


@pytest.fixture(autouse=True)
def initial_approval(github_server, script):
    assert run_pr_loop(post=True).posted.event == "APPROVE"


@pytest.mark.parametrize("command", [REVIEW, LOOP], ids=["review", "loop"])
@pytest.mark.parametrize(
    ("findings", "files"),
    [([CRITICAL], {"notes.txt": "More.\n"}), ([CHARGE], {"cart.py": "x = 1\n"}), ([], {"dist/a.js": "x\n"})],
    ids=["critical", "high", "unread"],
)
def test_a_push_that_is_not_approved_dismisses_the_approval(
    github_server, script, cli, command, findings, files
):
    script.findings, github_server.head = findings, github_server.repo.commit(files)
    result = cli(*command)
    assert result.status == 0 and "approval is withdrawn" in result.err
    assert get_states(github_server) == ["DISMISSED", "COMMENTED"]


def test_review_of_the_approved_commit_dismisses_only_with_a_blocking_finding(github_server, script, cli):
    cli(*REVIEW)
    assert get_states(github_server) == ["APPROVED", "COMMENTED"]
    script.findings = [CRITICAL]
    cli(*REVIEW, "--repeat", "1")
    assert get_states(github_server) == ["DISMISSED", "COMMENTED", "COMMENTED"]


def test_run_of_an_older_commit_keeps_the_approval_of_the_head(github_server):
    old_run = anvil.submit(URL, findings=[CRITICAL], orientation="recall-first")
    github_server.head = github_server.repo.commit({"notes.txt": "More.\n"})
    run_pr_loop(post=True)
    anvil.post(old_run)
    assert get_states(github_server) == ["DISMISSED", "APPROVED", "COMMENTED"]


def test_the_same_commit_can_be_approved_and_dismissed_again(github_server, cli):
    for _ in range(2):
        cli("review", URL, "--post")
        assert "APPROVED" not in get_states(github_server)
        assert run_pr_loop(post=True).posted.event == "APPROVE"
    assert run_pr_loop(post=True).posted.event is None


def test_human_approval_is_never_dismissed(github_server, cli):
    github_server.reviews += [
        github_server.make_comment("LGTM", REVIEWER, "APPROVED"),
        github_server.make_comment(github_server.posted[0]["body"], "p7", "APPROVED"),
    ]
    cli("review", URL, "--post")
    assert get_states(github_server) == ["DISMISSED", "APPROVED", "APPROVED", "COMMENTED"]


def test_without_permission_to_dismiss_changes_are_requested_once(github_server, script, cli):
    script.findings, github_server.can_dismiss = [CRITICAL], False
    assert "REQUEST_CHANGES replaces it" in cli(*REVIEW, "--repeat", "1").err
    assert "Already posted" in cli(*REVIEW, "--repeat", "1").err
    assert get_states(github_server) == ["APPROVED", "CHANGES_REQUESTED", "COMMENTED"]


def test_a_lost_response_to_the_dismissal_requests_no_changes(github_server, cli):
    github_server.inject_responses("dismissPullRequestReview", DROP_RESPONSE)
    assert cli("review", URL, "--post").status == 0
    assert get_states(github_server) == ["DISMISSED", "COMMENTED"]


def test_an_approval_that_cannot_be_withdrawn_is_an_error_and_a_rerun_withdraws_it(github_server, cli):
    github_server.can_dismiss = False
    github_server.inject_responses("REQUEST_CHANGES", make_error_response(403, "Forbidden"))
    result = cli("review", URL, "--post")
    assert result.status == 3 and "could not be withdrawn" in result.err
    assert get_states(github_server) == ["APPROVED", "COMMENTED"]
    github_server.can_dismiss = True
    assert cli("review", URL, "--post").status == 0 and get_states(github_server) == [
        "DISMISSED",
        "COMMENTED",
    ]


def test_deferred_finding_of_a_dismissed_review_gets_a_thread_once_kept(github_server):
    unconfirmed = anvil.submit(URL, findings=[MEDIUM])
    assert anvil.post(unconfirmed).comments == 0
    github_server.reviews[-1]["state"] = "DISMISSED"
    assert anvil.post(unconfirmed.decide(orientation="recall-first")).comments == 1
