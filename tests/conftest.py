"""Each test runs in its own empty directory, without the user's API keys, tokens or settings."""

import json
import os
import re
import signal
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from anvil.cli.main import main
from tests.support.model_server import ModelServer
from tests.support.network import block_network
from tests.support.repos import Repo

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the tests of interrupts need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    for name in list(os.environ):
        if re.match(r"(ANVIL_(?!TEST_)|OPENAI_|ANTHROPIC_|GH_|GITHUB_)|.*_API_KEY$", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture(autouse=True)
def restrict_to_loopback(monkeypatch):
    """Only the set-up of a module-scoped fixture, which runs before this one, can download anything."""
    with block_network(monkeypatch) as refused_hosts:
        yield
    assert refused_hosts == []


@pytest.fixture
def server(monkeypatch):
    """A scripted model. `openai-chat:ANY`, `openai:ANY` and `anthropic:ANY` reach it."""
    with ModelServer() as model_server:
        for name, value in model_server.environment.items():
            monkeypatch.setenv(name, value)
        yield model_server


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "repo")


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run `anvil` with these arguments, in this process."""

    def run_cli(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as error:
            status = error.code
        return CommandResult(status, *capsys.readouterr())

    return run_cli
