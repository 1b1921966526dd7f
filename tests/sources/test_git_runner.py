"""`run_git`: its safe defaults, and the options for writes, hooks and remotes."""

import os
import subprocess
import sys

import pytest

from anvil.sources.git import GitError, build_git_invocation, run_git
from tests.support.repos import Repo


@pytest.fixture
def repository(tmp_path):
    repository = Repo(tmp_path / "repository")
    repository.commit({"a.txt": "a\n"})
    return repository


def install_hook(repository, name, script):
    repository.write({f".git/hooks/{name}": f"#!/bin/sh\n{script}\n"})
    (repository.root / ".git/hooks" / name).chmod(0o755)


def test_hooks_run_only_with_the_user_config(repository):
    install_hook(repository, "pre-commit", 'echo "rejected by $REVIEWER" >&2; exit 1')
    arguments = (repository.root, "commit", "--allow-empty", "-m", "empty")
    run_git(*arguments)
    with pytest.raises(GitError, match="git commit failed") as error:
        run_git(*arguments, config={}, environment=os.environ | {"REVIEWER": "the hook"})
    assert error.value.stderr == "rejected by the hook"


def test_remotes_are_reachable_only_with_the_user_config(repository, tmp_path):
    clone = Repo(tmp_path / "clone")
    arguments = (clone.root, "fetch", str(repository), "main:fetched")
    with pytest.raises(GitError, match="not allowed"):
        run_git(*arguments)
    run_git(*arguments, config={})
    assert clone.git("show", "fetched:a.txt") == "a\n"


def test_config_overrides_inherited_settings_and_accepts_any_key(repository, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_PARAMETERS", "'filter.a=b.clean'='inherited'")
    assert run_git(repository.root, "config", "filter.a=b.clean", config={"filter.a=b.clean": ""}) == b"\n"


@pytest.mark.parametrize("detached", [False, True])
def test_streams_and_exit_codes(repository, detached):
    assert run_git(repository.root, "stripspace", stdin=b"text  ", detached=detached) == b"text\n"
    assert run_git(repository.root, "config", "no.value", exit_codes=(0, 1), detached=detached) == b""
    with pytest.raises(GitError, match="missing-branch"):
        run_git(repository.root, "log", "missing-branch", detached=detached)


@pytest.mark.parametrize("detached", [False, True])
def test_detached_git_has_its_own_process_group(repository, detached):
    config = {"alias.group": f"!{sys.executable} -c 'import os; print(os.getpgrp())'"}
    process_group = int(run_git(repository.root, "group", config=config, detached=detached))
    assert (process_group != os.getpgrp()) == detached


def test_command_prefix_wraps_git(repository):
    command, environment = build_git_invocation(
        repository.root, "var", "GIT_AUTHOR_IDENT", command_prefix=["env", "GIT_AUTHOR_NAME=Wrapped"]
    )
    assert subprocess.check_output(command, env=environment).startswith(b"Wrapped <")
