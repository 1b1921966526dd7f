import subprocess
import sys

import pytest

import anvil
from anvil.sources.github import is_pull_request, resolve_endpoint
from tests.support.github_server import (
    TOKEN,
    URL,
    GitHubServer,
    Response,
    make_error_response,
    make_primary_rate_limit,
    make_secondary_rate_limit,
)
from tests.support.model_server import ToolCallReply
from tests.support.publishing import AFTER, create_feature_branch

REMOTE = "git@github.com:acme/shop.git"


def list_candidates(plan):
    return [(c.path, c.text, plan.excluded.get(c.id)) for c in plan.candidates]


@pytest.mark.parametrize("target", [URL, f"{URL}/files#diff-1", "acme/shop#7", "PR #7", "pr 7", "#7"])
def test_each_locator_format_resolves_to_the_pull_request(github_server, repo, target):
    repo.git("remote", "add", "origin", REMOTE)
    run = anvil.review(target, repo=repo)
    assert (run.target, run.commit) == (URL, github_server.head)
    assert not any(line.startswith("POST") for line, _ in github_server.requests)


@pytest.mark.parametrize("target", ["7", "pr7", "main...HEAD", "src/pay.py", "a/..#7", "a/b#0"])
def test_other_targets_are_not_pull_requests(target):
    assert not is_pull_request(target)


def test_pull_request_is_reviewed_without_a_clone_and_tools_read_its_head(github_server, server):
    server.script = lambda request: (
        {"findings": []} if "def release" in request.text else ToolCallReply("read", {"path": "stock.py"})
    )
    assert anvil.review(URL, model="openai-chat:m").status == "complete"


def test_review_executes_no_pull_request_code_and_does_not_modify_the_checkout(github_server, repo, tmp_path):
    marker_script = f"#!/bin/sh\ntouch {tmp_path}/ran\n"
    repo.write({"bin/gh": marker_script})
    (repo.root / "bin/gh").chmod(0o755)
    github_server.head = repo.commit({"conftest.py": f"open('{tmp_path}/ran', 'w')"})
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GH_TOKEN")
        patch.setenv("PATH", str(repo.root / "bin"), prepend=":")
        assert anvil.review(URL, repo=repo).status == "complete"
    assert not (tmp_path / "ran").exists() and not repo.git("status", "--porcelain")


def test_oversized_diff_is_fetched_per_file_with_identical_candidates(github_server, repo):
    repo.git("mv", "stock.py", "stock é.py")
    many = {f"gen/{n}.py": f"x = {n}\n" for n in range(301)}
    github_server.head = repo.commit({**many, "pay.py": AFTER + "more()\n" * 200, "logo.png": b"\x89\0\1"})
    github_server.max_patch = 1000
    assert list_candidates(anvil.plan(URL)) == list_candidates(anvil.plan("main...HEAD", repo=repo))
    assert sum("/files" in line for line, _ in github_server.requests) == 4


def test_truncated_file_list_is_an_error(github_server, cli):
    github_server.max_files = 1
    github_server.inject_responses("/files", Response(200, []))
    result = cli("review", URL)
    assert result.status == 2 and "lists only 0 of its 2 files" in result.err


@pytest.mark.parametrize(
    "error_response",
    [make_primary_rate_limit(), make_secondary_rate_limit(), make_error_response(502, "Bad gateway")],
)
def test_read_retries_after_a_rate_limit_or_server_error(github_server, error_response):
    github_server.inject_responses("GET", error_response)
    assert anvil.review(URL).status == "complete"


def test_client_sleeps_for_the_retry_after_interval(github_server, monkeypatch):
    waits = []
    monkeypatch.setattr("anvil.sources.github_client.time.sleep", waits.append)
    github_server.inject_responses("GET", make_secondary_rate_limit(30))
    anvil.plan(URL)
    assert 30 in waits


@pytest.mark.parametrize(
    ("error_response", "status", "expected_message"),
    [
        (make_primary_rate_limit(3000), 3, "rate limit is reached. Try again in"),
        (make_error_response(404, "Not Found"), 2, "gh auth login"),
    ],
)
def test_github_error_message_includes_a_remedy(github_server, cli, error_response, status, expected_message):
    github_server.inject_responses("GET", error_response)
    result = cli("review", URL)
    assert result.status == status and expected_message in result.err and TOKEN not in result.err


def test_the_checked_out_pull_request_is_detected(github_server, repo):
    repo.git("remote", "add", "origin", REMOTE)
    assert anvil.review(repo=repo).target == URL
    repo.commit({"cart.py": "total = 0\n"})
    ahead = anvil.review(repo=repo)
    assert ahead.target == "main...HEAD" and any("another commit" in note for note in ahead.notes)
    github_server.inject_responses("GET", make_error_response(500, "Down"))
    assert any("No pull request could be looked for" in note for note in anvil.review(repo=repo).notes)


def test_detection_sends_no_request_without_a_github_remote_or_a_token(
    github_server, repo, fake_gh, monkeypatch
):
    monkeypatch.delenv("GH_TOKEN")
    repo.git("remote", "add", "origin", "https://code.example.invalid/acme/shop.git")
    assert anvil.plan(repo=repo).review_input.name == "main...HEAD"
    assert not (fake_gh / "calls").exists()
    repo.git("remote", "set-url", "origin", REMOTE)
    script = f"import anvil, sys; anvil.plan(repo={str(repo)!r}); sys.exit('githubkit' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert github_server.requests == []


def test_the_gh_login_is_used(github_server, fake_gh, monkeypatch):
    monkeypatch.delenv("GH_TOKEN")
    (fake_gh / "github.com").write_text(f"{TOKEN}\n")
    anvil.plan(URL)
    assert {token for _, token in github_server.requests} == {f"token {TOKEN}"}


def test_review_and_post_work_on_enterprise_server(repo, monkeypatch):
    with GitHubServer(create_feature_branch(repo), prefix="/api/v3") as github_server:
        monkeypatch.setenv("GITHUB_API_URL", github_server.api)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        run = anvil.review("acme/shop#7")
        assert run.target == f"https://{github_server.host}/acme/shop/pull/7"
        assert anvil.post(run).event == "COMMENT"


def test_host_from_only_a_url_or_a_remote_is_not_contacted(github_server, repo, cli, monkeypatch):
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", TOKEN)
    with GitHubServer(repo) as untrusted_server:
        repo.git("remote", "add", "origin", f"http://{untrusted_server.host}/acme/shop.git")
        by_url = cli("review", f"http://{untrusted_server.host}/acme/shop/pull/7")
        by_remote = cli("review", "PR #7", "--repo", repo)
        assert (by_url.status, by_remote.status) == (2, 2) and "not logged in" in by_url.err
        assert untrusted_server.requests == github_server.requests == []


def test_redirect_to_another_host_omits_the_token(github_server, repo):
    with GitHubServer(repo) as other:
        github_server.inject_responses(
            "GET", Response(301, headers={"Location": f"{other.api}/repos/acme/shop/pulls/7"})
        )
        anvil.plan(URL)
        assert [token for _, token in other.requests] == [None]


CORP = "git.example.invalid"


@pytest.mark.parametrize(
    ("environment", "host", "api", "token"),
    [
        ({}, "github.com", "https://api.github.com", "public"),
        ({"GH_HOST": CORP}, "github.com", "https://api.github.com", "public"),
        ({"GH_HOST": CORP}, CORP, f"https://{CORP}/api/v3", None),
        ({"GH_HOST": CORP, "GH_ENTERPRISE_TOKEN": "corp"}, CORP, f"https://{CORP}/api/v3", "corp"),
        ({"GITHUB_API_URL": f"https://{CORP}/api/v3"}, CORP, f"https://{CORP}/api/v3", "public"),
        ({"GITHUB_API_URL": f"https://{CORP}/api/v3"}, "github.com", "https://api.github.com", None),
        ({"GH_HOST": "acme.ghe.com"}, "acme.ghe.com", "https://api.acme.ghe.com", "public"),
        ({"GH_HOST": "acme.ghe.com"}, "github.com", "https://api.github.com", None),
    ],
)
def test_token_is_selected_by_host(monkeypatch, environment, host, api, token):
    for name, value in {"GH_TOKEN": "public", **environment}.items():
        monkeypatch.setenv(name, value)
    actual = resolve_endpoint(host)  # This computes a URL and opens no connection.
    assert (actual.api_url, actual.token) == (api, token)
