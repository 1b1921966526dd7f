"""Files that a git filter stores encrypted."""

import pytest

import anvil
from tests.support.model_server import ToolCallReply
from tests.support.tool_calls import run_tool_calls

PLAIN_TEXT = "ledger phrase: violet otter marmalade\n"
PATH = "private/pay roll.txt"
FILTERS = {
    "git-crypt": r"printf '\0GITCRYPT\0'; base64",
    "crypt": "base64",
    "prod": "rev # sops --encrypt",
    "house-rules": "base64",
}


def add_encrypted_file(repo, name, command):
    repo.git("config", f"filter.{name}.clean", command)
    repo.commit({".gitattributes": f"private/** filter={name}\n", PATH: PLAIN_TEXT, "app.py": "x = 1\n"})


@pytest.mark.parametrize("target", ["HEAD", "staged", "uncommitted", "."])
@pytest.mark.parametrize(("name", "command"), FILTERS.items())
def test_encrypted_file_is_excluded_from_every_target(repo, server, name, command, target):
    add_encrypted_file(repo, name, command)
    repo.write({PATH: PLAIN_TEXT + "second otter\n", "private/new.txt": PLAIN_TEXT, "app.py": "x = 2\n"})
    repo.git("add", "-A")
    if target == "HEAD":
        repo.commit({})
    calls = [ToolCallReply("read", {"path": PATH}), ToolCallReply("search", {"text": "phrase"})]
    read_result, search_result = run_tool_calls(server, calls, target, repo=repo)
    assert "may not be read" in read_result and search_result == "[nothing found]"
    assert not any("otter" in request.text for request in server.requests)
    plan = anvil.plan(target, repo=repo)
    assert plan.excluded == {f"{PATH}#1": "secret", "private/new.txt#1": "secret"}
    assert "otter" not in str(plan.payload)
    assert sorted(plan.subject.workspace.texts()) == [".gitattributes", "app.py"]


def test_tools_cannot_read_an_encrypted_file_that_is_unchanged(repo, server):
    add_encrypted_file(repo, "git-crypt", FILTERS["git-crypt"])
    diff = "--- a/app.py\n+++ b/app.py\n@@ -1 +1 @@\n-x = 0\n+x = 1\n"
    [result] = run_tool_calls(server, [ToolCallReply("read", {"path": PATH})], input=diff, repo=repo)
    assert "may not be read" in result


def test_removing_the_attribute_does_not_reveal_the_file(repo):
    add_encrypted_file(repo, "crypt", "base64")
    repo.write({".gitattributes": "\n", PATH: PLAIN_TEXT * 2})
    plan = anvil.plan("uncommitted", repo=repo)
    assert "otter" not in str(plan.payload) and plan.subject.workspace.read(PATH) is None


@pytest.mark.parametrize(("name", "command"), [("lfs", "base64"), ("nbstripout", "cat"), ("tabs", "expand")])
def test_non_encrypting_filters_exclude_nothing(repo, name, command):
    add_encrypted_file(repo, name, command)
    plan = anvil.plan(".", repo=repo)
    assert not plan.excluded and plan.subject.workspace.read(PATH) == PLAIN_TEXT


def test_a_commit_cannot_hide_a_file_behind_a_filter_that_is_not_installed(repo):
    repo.commit({"app.py": "x = 1\n"})
    repo.commit({".gitattributes": "*.py filter=git-crypt\n", "app.py": "x = eval(text)\n"})
    assert "eval(text)" in anvil.plan("HEAD", repo=repo).bundles[0].text
