"""The versions of a file before and after the reviewed change."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from anvil.engine.diff import FileDiff, normalize_diff, parse_diff
from anvil.engine.encoding import decode_text
from anvil.engine.errors import InputError
from anvil.sources.git import Repository
from anvil.sources.github_pull_requests import PullRequestInput
from anvil.sources.review_input import ReviewInput
from anvil.sources.snapshot import FileSource, GitTree, read_file_under_root

type Kind = Literal["absent", "file", "symlink", "directory", "submodule"]

_KIND_BY_MODE: Mapping[str, Kind] = frozendict(
    {"120000": "symlink", "040000": "directory", "160000": "submodule"}
)
_MAX_HISTORY_COMMITS = 50


@dataclass(frozen=True)
class Entry:
    """The kind and content of a path."""

    kind: Kind
    content: bytes | None = None
    """A file's bytes, or a symlink's target. None if it is to be read from the disk."""


ABSENT = Entry("absent")


@dataclass(frozen=True)
class Versions:
    base: Entry
    head: bytes | None
    """None if the change leaves no regular file."""


class Change:
    """The diff in `review_input`, as it affects the checkout in `root`. It is parsed on first use."""

    def __init__(self, review_input: ReviewInput, root: Path) -> None:
        self._review_input, self.root = review_input, root
        self._repository = Repository.find_containing(root)
        diff = review_input.payload.get("diff") if isinstance(review_input.payload, Mapping) else None
        # A path target is a list of whole files. It changes none of them.
        self._diff = diff if isinstance(diff, str) and not review_input.paths else ""
        self._versions: dict[str, Versions | None] = {}

    @cached_property
    def files(self) -> dict[str, FileDiff]:
        """The changed files, by their new path and their old."""
        try:
            files = parse_diff(normalize_diff(self._diff))
        except InputError:  # Planning reports it, with the input's name.
            return {}
        renamed = {file.old_path: file for file in files if file.old_path and not _is_copy(file)}
        return renamed | {file.path: file for file in files}

    @cached_property
    def _lowercase_diff(self) -> bytes:
        return self._diff.encode(errors="replace").lower()  # Much faster than Unicode case mapping.

    def may_affect(self, path: str) -> bool:
        """Return False only if no changed path is `path` or under it. This avoids parsing most diffs."""
        name = path.rpartition("/")[2].lower()
        is_plain_name = re.fullmatch(r"[a-z0-9_.-]+", name)
        return name.encode() in self._lowercase_diff if is_plain_name else bool(self._diff)

    def get_versions(self, path: str) -> Versions | None:
        """Return the versions of `path`, or None if it is unchanged or the checkout lacks the patch."""
        if not self.may_affect(path) or path not in self.files:
            return None
        if path not in self._versions:
            base_files, files = self._review_input.base_files, self._review_input.files
            if base_files is None or files is None:
                self._versions[path] = self._find_patch_versions(path)
            elif "new file" in self.files[path].changes and not isinstance(base_files, GitTree):
                self._versions[path] = Versions(ABSENT, files.read_file(path))  # It saves a request.
            else:
                self._versions[path] = Versions(_read_entry(base_files, path), files.read_file(path))
        return self._versions[path]

    def is_in_checkout(self, path: str) -> bool:
        """Whether the checkout's version of the changed `path` may come from the change."""
        if not self._is_checkout_independent:
            return True
        content = read_file_under_root(self.root, path)
        versions = None if content is None else self.get_versions(path)
        return versions is not None and content == versions.head

    @cached_property
    def _is_checkout_independent(self) -> bool:
        """Whether the checkout is the branch that the change would be merged into, or another project."""
        review_input, repository = self._review_input, self._repository
        if review_input.commit is None:
            return False
        if repository is None or (checkout := repository.resolve_commit("HEAD")) is None:
            return True
        if isinstance(review_input, PullRequestInput) and review_input.pull_request:
            if checkout == review_input.pull_request.base:
                return True
            if not repository.resolve_commit(review_input.commit):
                # A shallow clone of the merge commit names the head as a parent, and does not hold it.
                is_merge = f"\nparent {review_input.commit}\n" in repository.read_output(
                    "cat-file", "commit", checkout
                )
                return not is_merge and not repository.resolve_commit(review_input.pull_request.base)
        base = review_input.base_files.revision if isinstance(review_input.base_files, GitTree) else None
        return repository.read_output("merge-base", checkout, review_input.commit, exit_codes=(0, 1)) == base

    def _find_patch_versions(self, path: str) -> Versions | None:
        """Find the versions of `path` in git's history, because the old side of a patch is untrusted."""
        file = self.files[path]
        is_added = path == file.path and (
            file.old_path is not None
            or any(change.startswith("new ") and "mode" not in change for change in file.changes)
            or [set(hunk.passage.marks) for hunk in file.hunks] == [{"+"}]
        )
        if file.deleted or path != file.path:
            if (self.root / path).exists():
                return None
            return Versions(next((e for e in self._iter_history(path) if e != ABSENT), ABSENT), None)
        if not (file.hunks or is_added):
            return None
        head: Entry | None = None
        for entry in self._iter_history(path):
            lines = _split_lines(entry.content)
            has_old, has_new = (_contains_side(lines, file, omitted) for omitted in "+-")
            # Where both sides match, the shorter one is only a part of the longer.
            is_longer = sum(h.passage.marks.count("+") - h.passage.marks.count("-") for h in file.hunks) > 0
            if entry != ABSENT and has_new and (is_added or is_longer or not has_old):
                head = entry
            elif has_old and not is_added:
                return Versions(entry, head.content) if head else None
            if head and is_added:
                return Versions(ABSENT, None)
        return Versions(ABSENT, None) if head else None

    def _iter_history(self, path: str) -> Iterator[Entry]:
        """Yield the versions of `path`, newest first: from the disk, then from the commits."""
        file = self.root / path
        if file.is_symlink():
            yield Entry("symlink", bytes(file.readlink()))
        else:
            content = read_file_under_root(self.root, path)
            yield ABSENT if content is None else Entry("file", content)
        if (repository := self._repository) and repository.resolve_commit("HEAD"):
            for commit in repository.read_output(
                "rev-list", f"-{_MAX_HISTORY_COMMITS}", "HEAD", "--", path
            ).split():
                yield _read_entry(GitTree(repository, commit), path)


def _is_copy(file: FileDiff) -> bool:
    return f"copied from {file.old_path}" in file.changes


def _read_entry(files: FileSource, path: str) -> Entry:
    """Read the entry of `path`. `FileSource` lists only regular files, so git supplies the other kinds."""
    if isinstance(files, GitTree) and files.revision:
        for line in files.repository.read_entries("ls-tree", "-z", files.revision, "--", path):
            mode, _, object_id = line.partition("\t")[0].split()
            kind: Kind = _KIND_BY_MODE.get(mode, "file")
            is_blob = kind in ("file", "symlink")
            return Entry(
                kind, files.repository.run_command("cat-file", "blob", object_id) if is_blob else None
            )
        return ABSENT
    content = files.read_file(path)
    return ABSENT if content is None else Entry("file", content)


def _split_lines(content: bytes | None) -> list[str]:
    decoded = decode_text(content or b"")
    return normalize_diff(decoded.text).split("\n") if decoded else []


def _contains_side(lines: list[str], file: FileDiff, omitted_mark: str) -> bool:
    """Return whether `lines` contain each hunk of `file`, without the lines that have `omitted_mark`."""
    text = "\n".join(["", *lines, ""])
    for passage in (hunk.passage for hunk in file.hunks):
        side = [line for mark, line in zip(passage.marks, passage.lines, strict=True) if mark != omitted_mark]
        if "\n".join(["", *side, ""]) not in text:
            return False
    return True
