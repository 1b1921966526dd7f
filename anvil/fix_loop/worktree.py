"""The worktree: a temporary repository in which fixes are made, tested and committed.

It has separate refs, configuration and hooks, and only reads the user's git objects. The user's files are
written by one command, `git merge --ff-only`, and only if they have no uncommitted changes. So nothing needs
to be restored after a revert, a failing hook, Ctrl-C or kill -9.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from anvil.engine.records import hash_json
from anvil.fix_loop.checkout import list_changed_paths
from anvil.fix_loop.git_commands import (
    get_git_path,
    read_git_output,
    run_detached_git,
)
from anvil.fix_loop.records import LoopTarget
from anvil.fix_loop.repository_copy import create_repository
from anvil.fix_loop.worktree_runner import CommitError, WorktreeRunner
from anvil.sources.encryption import EncryptionFilters
from anvil.sources.git import (
    Repository,
)
from anvil.sources.review_input import ReviewInput
from anvil.sources.targets import read_target


class Worktree:
    """A temporary repository in `directory`, with the files of `target.tip`."""

    def __init__(
        self,
        checkout: Repository,
        directory: Path,
        target: LoopTarget,
        command: str,
        variables: Sequence[str],
    ) -> None:
        self.checkout, self.directory, self._target = checkout, directory, target
        self.repository = Repository(directory)
        self.runner = WorktreeRunner(checkout, directory, target, command, variables)
        self._head = read_git_output(checkout.root, "rev-parse", "HEAD")
        create_repository(checkout, directory, self.runner.relocator)
        self._config = (directory / ".git/config").read_bytes()
        self.reset_to(target.tip)

    @classmethod
    @contextmanager
    def create_temporary(
        cls, repository: Repository, target: LoopTarget, command: str = "", variables: Sequence[str] = ()
    ) -> Iterator[Worktree]:
        """Create a worktree, and delete it on exit. Hold `lock_checkout`, as this deletes stale worktrees.

        `command` is the test command, and `variables` are patterns that extend the environment allow-list.
        """
        prefix = f"anvil-loop-{hash_json(str(repository.root), length=8)}-"
        marker = get_git_path(repository, "anvil-scratch")  # It contains the temporary directory's path.
        if marker.is_file() and (stale := Path(os.fsdecode(marker.read_bytes()))).name.startswith(prefix):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as parent:
                marker.write_bytes(os.fsencode(parent))
                directory = Path(parent).resolve() / repository.root.name
                yield cls(repository, directory, target, command, variables)
        finally:
            marker.unlink(missing_ok=True)

    def read_review_input(self) -> ReviewInput:
        """Read the target from the worktree, including every accepted fix."""
        target = self._target
        if target.paths or (target.delivery == "commits" and target.base == self.checkout.empty_tree):
            locator = str(self.directory.joinpath(*target.paths))
        else:
            locator = "staged" if target.delivery == "patch" else f"{target.base}..HEAD"
        review_input = read_target(self.repository, locator)
        return replace(review_input, secret_paths=review_input.secret_paths | self._encrypted_paths)

    @cached_property
    def _encrypted_paths(self) -> frozenset[str]:
        """The worktree has no filter commands, so only the checkout can identify these."""
        return EncryptionFilters(self.checkout).find_encrypted_paths(
            self.repository.read_entries("ls-files", "-z")
        )

    def reset_to(self, revision: str) -> None:
        """Reset the files, index, HEAD and configuration to the commit or tree `revision`."""
        (self.directory / ".git/config").write_bytes(self._config)
        self._head = self.repository.resolve_commit(revision) or self._head
        run_detached_git(self.directory, "update-ref", "--no-deref", "HEAD", self._head)
        run_detached_git(self.directory, "read-tree", "--reset", "-u", revision)
        for name in set(self.repository.list_untracked()) - self.runner.copied_paths:
            if not name.endswith("/"):
                (self.directory / name).unlink(missing_ok=True)

    def write_and_stage(self, contents: Mapping[str, bytes | None]) -> str:
        """Write and stage files, and return the tree that results."""
        for path, content in contents.items():
            if content is None:
                (self.directory / path).unlink()
            else:
                (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
                (self.directory / path).write_bytes(content)
        run_detached_git(self.directory, "add", "--all", "--", *contents)
        return read_git_output(self.directory, "write-tree")

    def revert_paths(self, revision: str, source: str, paths: Sequence[str]) -> str:
        """Return the tree of `revision` with `paths` as they are in `source`."""
        with TemporaryDirectory() as directory:
            index_file = Path(directory, "index")
            run_detached_git(self.directory, "read-tree", revision, index_file=index_file)
            run_detached_git(
                self.directory,
                "restore",
                "--staged",
                f"--source={source}",
                "--",
                *paths,
                index_file=index_file,
            )
            return read_git_output(self.directory, "write-tree", index_file=index_file)

    def export_objects(self, old: str, new: str) -> None:
        """Add the git objects of `new` to the user's repository, so that it can be merged or resumed."""
        revisions = f"{new}\n^{old}\n".encode()
        pack = run_detached_git(
            self.directory, "pack-objects", "--revs", "--local", "--stdout", "--quiet", stdin=revisions
        )
        run_detached_git(self.checkout.root, "unpack-objects", "-q", stdin=pack)

    def list_changed_paths(self, old: str, new: str) -> list[str]:
        return list_changed_paths(self.repository, old, new)

    def create_patch(self, old: str, new: str) -> bytes:
        return run_detached_git(self.directory, "diff-tree", "-r", "--patch", "--binary", old, new, "--")

    async def commit_staged(self, message: str, timeout: float) -> str:
        """Commit the index and return the commit id. Raise `CommitError` if a hook fails or interferes."""
        await self.runner.run_git_commit(message, timeout)
        if read_git_output(self.directory, "rev-parse", "HEAD^@") != self._head:
            raise CommitError("a hook created another commit or moved HEAD")
        if os.fsencode(self.directory) in self.create_patch(self._head, "HEAD"):
            raise CommitError("a hook staged a file that contains the temporary worktree's path")
        return read_git_output(self.directory, "rev-parse", "HEAD")
