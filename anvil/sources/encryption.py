"""Finding the files that a git filter stores encrypted. No filter is run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from anvil.engine.encoding import decode_text
from anvil.sources.git import Repository

_ENCRYPTION_TOOL = re.compile(
    r"crypt|cipher|secret|sops|vault|gpg|pgp|openssl|strongbox|agebox|(?<![a-z])(?:r?age|enc)(?![a-z])",
    re.IGNORECASE,
)
_ARMORED_CIPHERTEXT = re.compile(rb"(?:-----BEGIN .*\n)?[A-Za-z0-9+/=]{16,}\r?(?:\n|\Z)")
_NON_ENCRYPTING_FILTERS = ("lfs", "nbstripout")
_SAMPLE_FILE_COUNT = 5


@dataclass
class EncryptionFilters:
    """A filter encrypts if its name or command names an encryption tool, or if its blobs are ciphertext."""

    repository: Repository

    def find_encrypted_paths(self, paths: Sequence[str], revision: str | None = None) -> frozenset[str]:
        """Return the `paths` that the attributes of `revision`, or of the work tree, mark as encrypted."""
        return frozenset(self._read_encrypting_filters(paths, revision))

    def find_encrypted_changed_paths(
        self, paths: Sequence[str], base: str, head: str | None
    ) -> frozenset[str]:
        """Return the `paths` that are encrypted at `base`, at `head` or in the work tree.

        A commit cannot hide a file from its review by adding an attribute whose filter is not installed.
        """
        current = self._read_encrypting_filters(paths, None)
        if not (current or self.installed_names or self.repository.is_bare or has_attributes_file(paths)):
            return frozenset()
        if head:
            declared = [*current.items(), *self._read_encrypting_filters(paths, head).items()]
            current = {path: name for path, name in declared if name in self.installed_names}
        return self.find_encrypted_paths(paths, base) | frozenset(current)

    @cached_property
    def installed_names(self) -> frozenset[str]:
        """The names of the encrypting filters that git's configuration defines."""
        commands: dict[str, str] = {}
        for key, value in self.repository.config.items():
            match = re.fullmatch(r"filter\.(.+)\.(?:clean|smudge|process)", key)
            if match and match[1] not in _NON_ENCRYPTING_FILTERS:
                commands[match[1]] = f"{commands.get(match[1], match[1])} {value}"
        matched_names = {name for name, command in commands.items() if _ENCRYPTION_TOOL.search(command)}
        return frozenset(matched_names | self._find_filters_by_ciphertext(commands.keys() - matched_names))

    def _find_filters_by_ciphertext(self, names: set[str]) -> set[str]:
        """Return the filters in `names` that have stored a text file as ciphertext."""
        if not names or self.repository.is_bare:
            return set()
        filters = self.repository.read_filter_attributes(self.repository.read_entries("ls-files", "-z"), None)
        samples = {name: [path for path in filters if filters[path] == name] for name in names}
        return {name for name in names if any(map(self._is_ciphertext, samples[name][:_SAMPLE_FILE_COUNT]))}

    def _is_ciphertext(self, path: str) -> bool:
        stored = self.repository.run_command("cat-file", "blob", f":0:{path}", exit_codes=(0, 128))
        file = self.repository.root / path
        if not file.is_file() or not (_ARMORED_CIPHERTEXT.match(stored) or decode_text(stored) is None):
            return False
        checked_out = file.read_bytes()
        return checked_out[:16] != stored[:16] and decode_text(checked_out) is not None

    def _read_encrypting_filters(self, paths: Sequence[str], revision: str | None) -> dict[str, str]:
        filters = self.repository.read_filter_attributes(paths, revision)
        names = {
            name for name in set(filters.values()) if _ENCRYPTION_TOOL.search(name)
        } | self.installed_names
        return {path: name for path, name in filters.items() if name in names}


def has_attributes_file(paths: Sequence[str]) -> bool:
    return any(path.endswith(".gitattributes") for path in paths)
