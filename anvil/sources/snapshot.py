"""A repository's files as they were reviewed, for evidence tools and agents."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from io import BytesIO
from pathlib import Path

from anvil.engine.documents import Document
from anvil.engine.encoding import decode_text, list_encoded_forms
from anvil.engine.gate import Gate
from anvil.engine.masking import mask_secrets
from anvil.engine.notebooks import build_source_document
from anvil.sources.encryption import EncryptionFilters, has_attributes_file
from anvil.sources.git import Repository

INDEX = ":index"
"""The pseudo-revision of the staged files."""
_UTF16_BOM_PATTERN = b"^(\xff\xfe|\xfe\xff)"
"""git cannot search UTF-16, so every such file is a possible match."""


class FileSource(ABC):
    """Raw access to a set of files, before the gate and secret masking are applied."""

    @abstractmethod
    def list_paths(self) -> list[str]: ...

    @abstractmethod
    def read_file(self, path: str) -> bytes | None: ...

    @abstractmethod
    def find_paths_containing(self, text: str) -> list[str]: ...

    def read_files(self, paths: Sequence[str], max_bytes: int) -> Iterator[tuple[str, bytes | None]]:
        """Yield each path with its content, which may be None if it is larger than `max_bytes`."""
        return ((path, self.read_file(path)) for path in paths)


class GitTree(FileSource):
    """The regular files of a commit or `INDEX` or, if `revision` is None, the work tree's tracked files.

    Files that a git filter stores encrypted are omitted.
    """

    def __init__(self, repository: Repository, revision: str | None, untracked: Sequence[str] = ()) -> None:
        self.repository, self.revision, self.untracked = repository, revision, untracked

    @cached_property
    def _blobs(self) -> dict[str, str]:
        in_index = self.revision in (None, INDEX)
        listing = ("ls-files", "-z", "--stage") if in_index else ("ls-tree", "-z", "-r", str(self.revision))
        blobs = dict.fromkeys(self.untracked, "")
        for entry in self.repository.read_entries(*listing):
            metadata, _, path = entry.partition("\t")
            if metadata.startswith("100"):
                blobs[path] = metadata.split()[1 if in_index else 2]
        filters, paths = EncryptionFilters(self.repository), list(blobs)
        if has_attributes_file(paths) or filters.installed_names:
            for path in filters.find_encrypted_paths(paths, None if in_index else self.revision):
                blobs.pop(path, None)
        return blobs

    def list_paths(self) -> list[str]:
        return list(self._blobs)

    def read_file(self, path: str) -> bytes | None:
        if path not in self._blobs:
            return None
        if self.revision is not None:
            return self.repository.run_command("cat-file", "blob", self._blobs[path])
        return read_file_under_root(self.repository.root, path)

    def read_files(self, paths: Sequence[str], max_bytes: int) -> Iterator[tuple[str, bytes | None]]:
        """Read all `paths` of a revision with two git commands."""
        if self.revision is None or not paths:
            return super().read_files(paths, max_bytes)

        def run_cat_file(option: str, names: Sequence[str]) -> BytesIO:
            object_ids = "".join(f"{self._blobs[path]}\n" for path in names).encode()
            return BytesIO(self.repository.run_command("cat-file", option, stdin=object_ids))

        sizes = (line.split()[-1] for line in run_cat_file("--batch-check", paths))
        sizes_within_limit = {
            p: int(n) for p, n in zip(paths, sizes, strict=True) if n.isdigit() and int(n) <= max_bytes
        }
        stream = run_cat_file(
            "--batch", list(sizes_within_limit)
        )  # Each is a header line, the content and a line end.
        return (
            (
                path,
                stream.readline() and stream.read(sizes_within_limit[path] + 1)[:-1]
                if path in sizes_within_limit
                else None,
            )
            for path in paths
        )

    def find_paths_containing(self, text: str) -> list[str]:
        commit = [] if self.revision in (None, INDEX) else [str(self.revision)]
        scope_options = ["--cached"] if self.revision == INDEX else ["--untracked"] if self.untracked else []
        flags = (
            "-z",
            "-l",
            "-E",
            "--text",
            "--no-textconv",
            "--no-recurse-submodules",
            "--no-color",
            *scope_options,
        )
        patterns = [re.sub(rb"[][\\.^$*+?(){}|]", rb"\\\g<0>", form) for form in list_encoded_forms(text)]
        stdin = b"\n".join([*patterns, _UTF16_BOM_PATTERN])
        output = self.repository.run_command(
            "grep", *flags, "-f", "-", *commit, "--", exit_codes=(0, 1), stdin=stdin
        )
        names = output.decode(errors="replace").split("\0")
        paths = (name.removeprefix(f"{self.revision}:") if commit else name for name in names)
        return [path for path in paths if path in self._blobs]


def read_file_under_root(root: Path, path: str) -> bytes | None:
    """Read the regular file `path` under `root`. Returns None if it is missing or involves a symlink."""
    file = root / path
    return file.read_bytes() if file.resolve() == file and file.is_file() else None


class Snapshot:
    """The `Workspace` of a run: the files that the gate allows, with their secrets masked."""

    def __init__(
        self,
        files: FileSource,
        gate: Gate,
        hidden: frozenset[str] = frozenset(),
        secrets: frozenset[str] = frozenset(),
    ) -> None:
        self._files, self._gate, self._hidden, self._secrets = files, gate, hidden, secrets
        self._texts: dict[str, str | None] = {}

    def _is_visible(self, path: str) -> bool:
        return path not in self._hidden and not self._gate.is_hidden_path(path)

    def paths(self) -> list[str]:
        return list(filter(self._is_visible, self._files.list_paths()))

    def read(self, path: str) -> str | None:
        path = path.removeprefix("./")
        if path not in self._texts:
            self._cache_masked_text(path, self._files.read_file(path) if self._is_visible(path) else None)
        return self._texts[path]

    def texts(self) -> dict[str, str]:
        paths = self.paths()
        unread = [path for path in paths if path not in self._texts]
        for path, data in self._files.read_files(unread, self._gate.max_bytes):
            self._cache_masked_text(path, data)
        return {path: text for path in paths if (text := self.read(path)) is not None}

    def _cache_masked_text(self, path: str, data: bytes | None) -> None:
        decoded = decode_text(data) if data is not None and len(data) <= self._gate.max_bytes else None
        text = decoded.text.replace("\r\n", "\n") if decoded else ""
        is_readable = decoded is not None and "\0" not in text
        self._texts[path] = mask_secrets(text, set(self._secrets), path=path) if is_readable else None

    def document(self, path: str) -> Document | None:
        text = self.read(path)
        return None if text is None else build_source_document(path, text)

    def containing(self, text: str) -> list[str]:
        return list(filter(self._is_visible, self._files.find_paths_containing(text)))
