"""The git configuration and the queries that the checkout and its worktree share."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from anvil.engine.errors import AnvilError
from anvil.sources.git import (
    GitError,
    Repository,
    build_git_environment,
    run_git,
)

GIT_CONFIG = frozendict(
    {
        "gc.auto": "0",
        "maintenance.auto": "false",
        "core.fsmonitor": "false",
        "submodule.recurse": "false",
        "core.hooksPath": os.devnull,
    }
)
"""Disables hooks and background processes. The user's attributes and filters still apply."""


def run_detached_git(
    directory: Path,
    *args: str,
    config: Mapping[str, str] = GIT_CONFIG,
    index_file: Path | None = None,
    stdin: bytes = b"",
) -> bytes:
    """Run a git command that completes even if anvil is killed, and return its output."""
    # `create_repository` writes refs as a `packed-refs` file, which needs the `files` format.
    environment = build_git_environment() | {"GIT_DEFAULT_REF_FORMAT": "files"}
    try:
        return run_git(
            directory,
            *args,
            config=config,
            environment=environment,
            stdin=stdin,
            index_file=index_file,
            detached=True,
        )
    except GitError as error:  # An `InputError` would leave the loop resumable instead of failing it.
        raise AnvilError(str(error)) from None


def read_git_output(directory: Path, *args: str, index_file: Path | None = None) -> str:
    """Return the decoded output of `run_detached_git`, without trailing newlines."""
    return os.fsdecode(run_detached_git(directory, *args, index_file=index_file)).rstrip("\n")


def get_git_path(repository: Repository, name: str) -> Path:
    """Return the path of the file `name` in the repository's git directory."""
    return repository.root / repository.read_output("rev-parse", "--git-path", name)


def get_common_git_directory(root: Path) -> Path:
    """Return the git directory that the checkout at `root` shares with its linked worktrees."""
    return (root / read_git_output(root, "rev-parse", "--git-common-dir")).resolve()


def is_ignored_path(directory: Path, path: str) -> bool:
    """Return whether git ignores `path`, or rejects it, as it does for a path behind a symbolic link."""
    environment = build_git_environment() | {"GIT_LITERAL_PATHSPECS": "0"}  # check-ignore rejects "1".
    arguments = ("check-ignore", "--", f"./{path}")
    try:
        return bool(
            run_git(directory, *arguments, config=GIT_CONFIG, environment=environment, exit_codes=(0, 1))
        )
    except GitError:
        return True


def find_filtered_paths(directory: Path, paths: Sequence[str]) -> set[str]:
    """Return those of `paths` that a git filter other than LFS would transform, for example encrypt."""
    request = b"".join(os.fsencode(path) + b"\0" for path in paths)
    output = run_detached_git(directory, "check-attr", "-z", "--stdin", "filter", stdin=request)
    fields = os.fsdecode(output).split("\0")
    values = zip(fields[:-1:3], fields[2::3], strict=True)
    return {path for path, value in values if value not in ("unspecified", "unset", "lfs")}
