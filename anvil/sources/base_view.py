"""A read-only view of the file system in which each changed path is as it was at the change's base."""

import os
from pathlib import Path

from anvil.engine.errors import InputError
from anvil.filesystem import read_text, require_text
from anvil.sources.change import ABSENT, Change, Entry, Kind, Versions

_MAX_SYMLINKS = 40


class BaseView:
    """Paths that the change does not edit are read from the disk, with the user's uncommitted edits."""

    def __init__(self) -> None:
        self.change: Change | None = None
        """If None, every path is read from the disk."""
        self.restored_paths: list[str] = []
        """A log with one entry for each lookup of a changed path."""
        self._disk_texts: dict[Path, str] = {}

    def resolve_path(self, path: Path) -> Path:
        """Resolve `path` like `Path.resolve`, following the symlinks of the base."""
        pending, resolved, symlink_count = list(reversed(path.absolute().parts)), Path(), 0
        while pending:
            part = pending.pop()
            candidate = resolved.parent if part == ".." else resolved / part
            entry = self._get_entry(candidate)
            if entry.kind != "symlink":
                resolved = candidate
                continue
            if (symlink_count := symlink_count + 1) > _MAX_SYMLINKS:
                raise InputError(f"{path}: too many levels of symbolic links. Remove the cycle.")
            pending += reversed(Path(os.fsdecode(entry.content or b"")).parts)
        return resolved

    def get_kind(self, path: Path) -> Kind:
        return self._get_entry(self.resolve_path(path)).kind

    def list_directory(self, path: Path) -> list[Path]:
        """Return the sorted entries of `path`, or an empty list if it is not a directory."""
        directory = self.resolve_path(path)
        if self._get_entry(directory).kind != "directory":
            return []
        names = set(os.listdir(directory) if directory.is_dir() else ())
        names.update(child.partition("/")[0] for child in self._list_changed_descendants(directory))
        return [path / name for name in sorted(names)]

    def read_text(self, path: Path) -> str | None:
        """Return the text of `path` at the base, or None if it is not a regular file."""
        resolved = self.resolve_path(path)
        entry = self._get_entry(resolved)
        if entry.kind != "file":
            return None
        return (
            self.read_disk_text(resolved) if entry.content is None else require_text(entry.content, str(path))
        )

    def read_disk_text(self, path: Path) -> str:
        if path not in self._disk_texts:
            self._disk_texts[path] = read_text(path)
        return self._disk_texts[path]

    def read_head_text(self, path: Path) -> str | None:
        """Return the text of `path` after the change, or None unless it is a changed regular file."""
        versions = self._get_versions(self._get_relative_path(path))
        return None if versions is None or versions.head is None else require_text(versions.head, str(path))

    def _get_relative_path(self, path: Path) -> str | None:
        """Return `path` as it appears in a diff, or None if the change cannot affect it."""
        if self.change is None or not path.is_relative_to(self.change.root):
            return None
        name = os.fsencode(path.relative_to(self.change.root).as_posix()).decode(errors="replace")
        return name if name == "." or self.change.may_affect(name) else None

    def _get_versions(self, name: str | None) -> Versions | None:
        if self.change is None or name in (None, "."):
            return None
        assert name is not None
        root, files = self.change.root, self.change.files
        if name not in files and (root / name).exists():  # The file system may ignore letter case.
            variants = (other for other in files if other.lower() == name.lower() and (root / other).exists())
            name = next((other for other in variants if (root / other).samefile(root / name)), name)
        return self.change.get_versions(name) if name in files and self.change.is_in_checkout(name) else None

    def _list_changed_descendants(self, directory: Path) -> list[str]:
        """Return the changed paths under `directory` that exist at the base, relative to it."""
        if self.change is None or (name := self._get_relative_path(directory)) is None:
            return []
        prefix = "" if name == "." else f"{name}/"
        return [
            path.removeprefix(prefix)
            for path in self.change.files
            if path.startswith(prefix) and (versions := self._get_versions(path)) and versions.base != ABSENT
        ]

    def _get_entry(self, path: Path) -> Entry:
        """Return the entry of `path` at the base. Its parents must already be resolved."""
        name = self._get_relative_path(path)
        if name and (versions := self._get_versions(name)):
            self.restored_paths.append(name)
            entry = versions.base
            if entry.kind == "submodule":
                raise InputError(
                    f"{path}: the change moves this submodule, which holds settings, rules or prompts. "
                    "Name a copy outside the repository with --config, --rules or --prompts."
                )
        elif self.change and os.path.realpath(path.parent) != str(path.parent):
            entry = ABSENT  # The change has replaced a parent directory with a symlink.
        elif path.is_symlink():
            entry = Entry("symlink", bytes(path.readlink()))
        else:
            entry = Entry("directory" if path.is_dir() else "file" if path.is_file() else "absent")
        return Entry("directory") if entry == ABSENT and self._list_changed_descendants(path) else entry
