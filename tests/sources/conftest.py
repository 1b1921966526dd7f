from contextlib import ExitStack

import pytest

from tests.support.github_git_server import GitHubGitServer
from tests.support.github_server import TOKEN


@pytest.fixture
def serve_pull_request(repo, monkeypatch):
    """Returns a function that serves `main...feature` of `repo` as a pull request."""
    with ExitStack() as stack:

        def start_server():
            server = stack.enter_context(GitHubGitServer(repo))
            monkeypatch.setenv("GITHUB_API_URL", server.api)
            monkeypatch.setenv("GH_TOKEN", TOKEN)
            return server

        yield start_server
