"""The files of a pull request that is not in a local repository."""

import pytest

import anvil
from tests.support.github_server import URL
from tests.support.model_server import ToolCallReply
from tests.support.tool_calls import run_tool_calls

VERSION = 'version = "$Format:%H$"'


@pytest.fixture
def github(repo, serve_pull_request):
    (repo.root / "tests").mkdir()
    (repo.root / "tests/link").symlink_to("../.env")
    attributes = "/tests export-ignore\n.gitattributes export-ignore\nversion.py export-subst\n"
    tests = {f"tests/test_{index}.py": f"def test_case_{index}(): pass\n" for index in range(30)}
    repo.commit({".gitattributes": attributes, "version.py": VERSION, ".env": "A=1\n", **tests})
    repo.git("switch", "-qc", "feature")
    repo.commit({"app.py": "x = 1\n", "tests/test_0.py": "def test_edited(): pass\n"})
    return serve_pull_request()


def test_tools_read_export_ignore_and_export_subst_files_as_committed(github, server):
    calls = [
        ToolCallReply("read", {"path": path}) for path in ("tests/test_7.py", "version.py", "tests/link")
    ]
    ignored, substituted, link, search_result = run_tool_calls(
        server, [*calls, ToolCallReply("search", {"text": "test_case_21"})], URL
    )
    assert (ignored, substituted) == ("1 def test_case_7(): pass", f"1 {VERSION}")
    assert "may not be read" in link
    assert search_result == "tests/test_21.py:1: def test_case_21(): pass"
    assert sum("/contents/tests/" in line for line, _ in github.requests) <= 2


def test_a_file_that_a_truncated_tree_omits_is_read(github, server):
    github.is_tree_truncated = True
    calls = [ToolCallReply("read", {"path": path}) for path in ("tests/test_7.py", "absent.py", "../pulls/7")]
    ignored, absent, outside = run_tool_calls(server, calls, URL)
    assert ignored == "1 def test_case_7(): pass"
    assert "may not be read" in absent and "may not be read" in outside


@pytest.mark.parametrize("is_local", [False, True])
def test_base_files_are_those_of_the_base_branch(github, repo, is_local):
    base_files = anvil.plan(URL, repo=repo if is_local else None).review_input.base_files
    assert base_files.read_file("tests/test_0.py") == b"def test_case_0(): pass\n"
    assert base_files.read_file("app.py") is None
    assert not any("tarball" in line for line, _ in github.requests)
