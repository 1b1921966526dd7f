"""Locking the user's checkout, reading its state, and fast-forwarding it to the fixes."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
lazy import fcntl

from anvil.engine.errors import AnvilError, InputError
from anvil.fix_loop.git_commands import GIT_CONFIG, get_git_path, read_git_output, run_detached_git
from anvil.fix_loop.records import LoopTarget
from anvil.sources.git import Repository
from anvil.sources.review_input import ReviewInput

_IN_PROGRESS_MARKERS = (
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "rebase-merge",
    "rebase-apply",
    "BISECT_LOG",
)


def set_start_revision(repository: Repository, review_input: ReviewInput, target: LoopTarget) -> LoopTarget:
    """Return `target` starting at HEAD or, if uncommitted changes are reviewed, at a tree that has them."""
    for name in _IN_PROGRESS_MARKERS:
        if get_git_path(repository, name).exists():
            raise InputError(
                f"A git operation is in progress ({name} exists). Finish it, or use 'review only'."
            )
    if review_input.commit or (
        review_input.paths and not list_uncommitted_paths(repository, review_input.paths)
    ):
        for role in ("AUTHOR", "COMMITTER"):
            try:
                run_detached_git(repository.root, "var", f"GIT_{role}_IDENT")
            except AnvilError:
                raise InputError(
                    "git has no identity to commit with. Set user.name and user.email."
                ) from None
        start, delivery = repository.resolve_commit("HEAD"), "commits"
    else:
        with TemporaryDirectory() as temp_directory:
            index_file = Path(shutil.copy2(get_git_path(repository, "index"), temp_directory))
            if review_input.name != "staged":
                run_detached_git(repository.root, "add", "--update", index_file=index_file)
            if review_input.paths:
                run_detached_git(
                    repository.root, "add", "--all", "--", *review_input.paths, index_file=index_file
                )
            start, delivery = read_git_output(repository.root, "write-tree", index_file=index_file), "patch"
    return target.with_changes(
        delivery=delivery, branch=repository.get_current_branch(), start=start, tip=start, landed=start
    )


@contextmanager
def lock_checkout(repository: Repository) -> Iterator[None]:
    """Lock the checkout against other fixing loops. The lock is released if the process dies."""
    descriptor = os.open(get_git_path(repository, "HEAD").parent, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another loop is fixing {repository.root}. Wait for it to end.") from None
        yield
    finally:
        os.close(descriptor)


def list_uncommitted_paths(repository: Repository, paths: Sequence[str]) -> list[str]:
    """Return the files at or under `paths` that have staged, unstaged or untracked changes."""
    flags = ("--porcelain", "-z", "--no-renames", "--untracked-files=all")
    return [
        entry[3:]
        for entry in read_git_output(repository.root, "status", *flags, "--", *paths).split("\0")
        if entry
    ]


def list_changed_paths(repository: Repository, old: str, new: str) -> list[str]:
    """Return the paths that differ between the commits or trees `old` and `new`."""
    return repository.read_entries("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new, "--")


def fast_forward_checkout(checkout: Repository, target: LoopTarget) -> None:
    """Fast-forward the user's branch to `target.tip`. This is idempotent."""
    head = checkout.resolve_commit("HEAD")
    if head == target.tip:
        return
    try:
        if head != target.landed or checkout.get_current_branch() != target.branch:
            raise AnvilError("The checkout's HEAD or branch changed while the loop ran.")
        changed_paths = list_changed_paths(checkout, target.landed, target.tip)
        if dirty_paths := list_uncommitted_paths(checkout, changed_paths):
            raise AnvilError(f"{dirty_paths[0]} was changed while the loop ran.")
        config = GIT_CONFIG | {f"branch.{target.branch}.mergeOptions": "", "merge.verifySignatures": "false"}
        flags = ("--ff-only", "--no-autostash", "--no-overwrite-ignore", "--quiet")
        run_detached_git(checkout.root, "merge", *flags, target.tip, config=config)
    except AnvilError as error:
        raise AnvilError(
            f"{error}\nYour files are unchanged. To apply the fix, run `git cherry-pick {target.tip}`."
        ) from None
