"""Agent instruction files. An agent's copy has the base version of each one that the change edits."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from anvil.engine.gate import Gate, Globs
from anvil.sources.change import Change
from anvil.sources.review_input import ReviewInput
from anvil.sources.snapshot import FileSource, GitTree, Snapshot

_INSTRUCTION_PATHS = (
    *(
        f"{name}{suffix}.md"
        for name in ("claude", "agent", "agents", "gemini", "qwen")
        for suffix in ("", ".*")
    ),
    *("copilot-instructions.md", "*.instructions.md", ".cursorrules", ".windsurfrules", ".clinerules"),
    *(".goosehints", ".rules", ".roorules", ".aider.conf.yml", "opencode.json", "opencode.jsonc"),
    *(".agents/", ".cursor/", ".gemini/", ".qwen/", ".opencode/", ".windsurf/", ".roo/", ".junie/", ".kiro/"),
)
_IMPORT_PATTERN = re.compile(r"(?<![\w@])@((?:\\ |[^\s`\"'<>])+)")


class _BaseFiles(FileSource):
    """The base versions of the regular files that a change edits."""

    def __init__(self, change: Change) -> None:
        self._change = change

    def list_paths(self) -> list[str]:
        return list(self._change.files)

    def read_file(self, path: str) -> bytes | None:
        versions = self._change.get_versions(path)
        return versions.base.content if versions and versions.base.kind == "file" else None

    def find_paths_containing(self, text: str) -> list[str]:
        return self.list_paths()


class ChangeSnapshot(Snapshot):
    """A snapshot that can also read the base's files, with the same gate and masking."""

    def __init__(
        self,
        review_input: ReviewInput,
        files: FileSource,
        gate: Gate,
        hidden_paths: frozenset[str],
        secrets: frozenset[str],
    ) -> None:
        super().__init__(files, gate, hidden_paths, secrets)
        self._change = Change(
            review_input, files.repository.root if isinstance(files, GitTree) else Path.cwd()
        )
        self._base = Snapshot(_BaseFiles(self._change), gate, hidden_paths, secrets)

    def get_base_instructions(self, files: Mapping[str, str]) -> dict[str, str | None]:
        """The base text of each changed path that is an instruction file, or is imported by one.

        `files` is the agent's copy. A value is None if the base has no readable file at that path.
        """
        paths_by_lowercase: dict[str, list[str]] = {}
        for path in dict.fromkeys([*files, *self._change.files]):
            paths_by_lowercase.setdefault(path.lower(), []).append(path)
        pending = list(filter(Globs.compile_cached(_INSTRUCTION_PATHS).matches_path, paths_by_lowercase))
        base_texts: dict[str, str | None] = {}
        while pending:
            for path in paths_by_lowercase.pop(pending.pop(), ()):
                if self._change.get_versions(path):
                    base_texts[path] = self._base.read(path)
                pending += _list_imports(path, base_texts.get(path, files.get(path)) or "")
        return base_texts


def _list_imports(path: str, text: str) -> list[str]:
    """The lowercase paths that `@path` in `text` may name, with and without the punctuation after it."""
    targets = [target.replace("\\ ", " ").partition("#")[0] for target in _IMPORT_PATTERN.findall(text)]
    return [
        posixpath.normpath(posixpath.join(posixpath.dirname(path), name)).lower()
        for target in targets
        for name in (target, target.rstrip(".,;:!?)]*_"))
    ]
