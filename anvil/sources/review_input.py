"""The input of a review, after it has been read."""

from dataclasses import dataclass
from typing import Any

from anvil.sources.snapshot import FileSource


@dataclass(frozen=True)
class ReviewInput:
    """A pack's payload, not yet validated or masked, and where it came from."""

    name: str
    """The name in errors and reports: a file path, a commit or a range."""
    payload: Any
    files: FileSource | None = None
    """The repository as it is reviewed, for evidence tools."""
    commit: str | None = None
    notes: tuple[str, ...] = ()
    base: str | None = None
    """The commit or tree that a git target's diff starts from."""
    paths: tuple[str, ...] = ()
    """For a path target, that path."""
    base_files: FileSource | None = None
    """The repository at the change's base. For a path target, which has no base, the files of HEAD."""
    restored_paths: tuple[str, ...] = ()
    """The changed paths that configure the review, and so apply as they were at the base."""
    secret_paths: frozenset[str] = frozenset()
    """The changed paths that a git filter stores encrypted. The payload names them, without content."""
