"""Files that a git filter stores encrypted are excluded as secret."""

import pytest

import anvil
from tests.support.samples import MODEL


@pytest.mark.parametrize("target", ["uncommitted", "."])
@pytest.mark.parametrize("filter_name", ["git-crypt", "sops"])
def test_plain_text_reaches_no_prompt_and_no_store(repo, server, target, filter_name):
    repo.commit({".gitattributes": f"hosts.txt filter={filter_name}\n", "hosts.txt": "old\n", "a.py": ""})
    repo.write({"hosts.txt": "PLAIN-CANARY\n", "a.py": "a = 1\n"})
    run = anvil.review(target, repo=repo, model=MODEL)
    assert {c.path: c.reason for c in run.candidates if c.outcome == "excluded"} == {"hosts.txt": "secret"}
    assert server.requests and all("CANARY" not in request.text for request in server.requests)
    assert "CANARY" not in anvil.load_run(repo=repo).model_dump_json()
    assert anvil.plan(target, repo=repo).subject.workspace.read("hosts.txt") is None
