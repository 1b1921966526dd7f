import os

import pytest

from tests.support.github_server import TOKEN, GitHubServer
from tests.support.publishing import create_feature_branch
from tests.support.pull_loops import LoopModelScript


@pytest.fixture(autouse=True)
def fake_gh(tmp_path, monkeypatch):
    """A fake `gh`. It is logged in to each host for which this directory has a file."""
    directory = tmp_path / "gh"
    directory.mkdir()
    script = (
        f'#!/bin/sh\necho "$@" >> {directory}/calls\n'
        f'echo "$GH_ENTERPRISE_TOKEN" | grep . || cat "{directory}/$4"\n'
    )
    (directory / "gh").write_text(script)
    (directory / "gh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    return directory


@pytest.fixture
def github_server(repo, monkeypatch):
    """GitHub, with the pull request's branch checked out in `repo`."""
    monkeypatch.setattr("anvil.sources.github_client.REQUEST_DELAY_SECONDS", 0.0)
    with GitHubServer(create_feature_branch(repo)) as running_server:
        monkeypatch.setenv("GITHUB_API_URL", running_server.api)
        monkeypatch.setenv("GH_TOKEN", TOKEN)
        yield running_server


@pytest.fixture
def script(server):
    server.script = LoopModelScript()
    return server.script
