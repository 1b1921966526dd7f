"""The improve-pr preset: it fixes the checked-out branch, then pushes and posts if asked to."""

import pytest

import anvil
from tests.support.github_server import URL
from tests.support.model_server import ErrorReply
from tests.support.publishing import CHARGE, find_section
from tests.support.pull_loops import MODEL, run_pr_loop


@pytest.fixture
def origin(github_server, repo, tmp_path):
    """The pull request's repository. A push to it moves the head, as GitHub does."""
    remote_path = tmp_path / "origin.git"
    repo.git("clone", "-q", "--bare", ".", str(remote_path))
    repo.git("remote", "add", "origin", "https://github.com/acme/shop.git")
    repo.git("config", "remote.origin.pushurl", str(remote_path))
    github_server.push_remote = remote_path
    return remote_path


def run_improve_pr_loop(repo, args="", **options):
    return anvil.loop(
        f"1 agent, verify_cmd: true, {args}", preset="improve-pr", repo=repo, model=MODEL, **options
    )


def test_improve_pr_commits_locally_without_pushing_or_posting_by_default(
    github_server, repo, origin, script
):
    script.findings, before = [CHARGE], github_server.head
    run = run_improve_pr_loop(repo)
    assert repo.git("log", "-1", "--format=%s").strip() == "fix(pay): save before charging"
    assert (github_server.head, github_server.posted, run.pushed) == (before, [], None)
    assert (
        "save before charging"
        in find_section((repo.root / ".anvil/report.md").read_text(), "Changes made").text
    )


def test_improve_pr_pushes_then_posts_then_resolves(github_server, repo, origin, script):
    script.findings = [CHARGE]
    run_pr_loop(post=True)
    script.history_verdict = {"verdict": "refuted", "cause": "fixed"}
    run = run_improve_pr_loop(repo, "PR #7", push=True, post=True)
    assert (
        run.pushed
        == github_server.head
        == repo.git("rev-parse", "HEAD").strip()
        == github_server.posted[1]["commit_id"]
    )
    assert (run.posted.event, run.posted.resolved) == ("COMMENT", ("PRRT_1",))


def test_confirmed_issue_whose_fix_failed_is_reported_as_unfixed(github_server, repo, origin, script):
    script.findings = [{**CHARGE, "path": "cart.py", "quote": "tot = 0"}]
    script.edits = []
    run = run_improve_pr_loop(repo, "exactly 1 round")
    assert anvil.to_markdown(run).partition("\n")[0].endswith("1 confirmed issue is left unfixed.")
    assert "was confirmed" not in anvil.to_markdown(run)


def test_failed_loop_does_not_push_an_applied_fix(github_server, repo, origin, script, server):
    script.findings, before = [CHARGE], github_server.head
    server.script = lambda request: ErrorReply(400) if "5 +save(order)" in request.user else script(request)
    run = run_improve_pr_loop(repo, push=True)
    assert (run.status, len(run.loop.applied), run.pushed) == ("failed", 1, None)
    assert repo.git("-C", str(origin), "rev-parse", "feature").strip() == before


def test_nothing_is_posted_after_a_rejected_push(github_server, repo, origin, script):
    script.findings = [CHARGE]
    (hook := origin / "hooks/pre-receive").write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    with pytest.raises(anvil.AnvilError, match="the push failed"):
        run_improve_pr_loop(repo, push=True, post=True)
    assert github_server.posted == []


def test_improve_pr_rejects_another_checkout_and_writes_a_failure_report(
    github_server, repo, origin, script, server
):
    repo.git("checkout", "-q", "main")
    with pytest.raises(anvil.InputError, match="gh pr checkout 7"):
        run_improve_pr_loop(repo, URL, push=True)
    assert "## Failure" in (repo.root / ".anvil/report.md").read_text() and server.requests == []
    assert not repo.git("status", "--porcelain")
    with pytest.raises(anvil.InputError, match="Only the improve-pr preset pushes"):
        run_pr_loop(push=True)
