"""The files of an input that no reviewer read, other than those that the user's settings exclude."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Protocol

from anvil.engine.diff import FileDiff, parse_diff
from anvil.engine.gate import Gate, Globs
from anvil.engine.records import Record
from anvil.engine.text import format_count, join_first_names

AllowedReason = Literal["binary", "secret", "deleted", "extension", "default-path", "too-large", "submodule"]
"""The values of `allow_unread`. A failed or skipped request cannot be allowed."""

INCOMPLETE_REASONS = ("failed", "skipped")

_PACK_SCOPE_PREDICATES = ("binary", "deleted", "extension", "default-path")
"""A document pack defines its scope with these: a cancelled task, a redacted utterance, a changelog."""
_SUBMODULE_LINE = "Subproject commit "
_MAX_LISTED_PATHS = 200


class CandidateOutcome(Protocol):
    """The attributes of a run's `Coverage` record that determine whether its file was read."""

    @property
    def path(self) -> str: ...
    @property
    def outcome(self) -> str: ...
    @property
    def reason(self) -> str: ...


class UnreadFile(Record):
    """A path of which some part reached no reviewer."""

    path: str
    reason: str
    """An `AllowedReason`, `failed` or `skipped`."""


def find_unread_files(
    candidates: Iterable[CandidateOutcome], settings: Mapping[str, Any], diff: str | None
) -> tuple[UnreadFile, ...]:
    """Return one entry for each unread path and reason. `diff` is None if the input is a document.

    The reviewer sees a mode change, a rename and a symbolic link's target, so they count as read.
    """
    gate = Gate(exclude=tuple(settings.get("exclude", ())))
    include = Globs.compile_cached(tuple(settings.get("include", ())))
    extensions = tuple(settings.get("extensions") or ())

    def is_excluded(path: str) -> bool:
        has_other_extension = bool(extensions) and not path.lower().endswith(extensions)
        return gate.is_user_excluded(path) or (has_other_extension and not include.matches_path(path))

    ignored_reasons = ("user-exclude", *(_PACK_SCOPE_PREDICATES if diff is None else ()))
    entries = [
        (candidate.path, candidate.reason if candidate.outcome == "excluded" else candidate.outcome)
        for candidate in candidates
        if candidate.outcome != "reviewed"
    ]
    has_exclusions = bool(entries) and bool(gate.exclude or extensions)
    for file in _parse_special_changes(diff or "", include_renames=has_exclusions):
        if _is_submodule(file):
            entries.append((file.path, "submodule"))
        elif file.old_path and f"renamed from {file.old_path}" in file.changes and is_excluded(file.path):
            entries.append((file.old_path, "deleted"))  # No reviewer saw it move to an excluded path.
    return tuple(
        UnreadFile(path=path, reason=reason)
        for path, reason in dict.fromkeys(entries)
        if reason not in ignored_reasons and not is_excluded(path)
    )


def _parse_special_changes(diff: str, *, include_renames: bool) -> list[FileDiff]:
    """Parse `diff` only if it can hold a submodule or a relevant rename, which few diffs do."""
    markers = (_SUBMODULE_LINE, "Submodule ", *(["\nrename from "] if include_renames else []))
    return parse_diff(diff) if any(marker in diff for marker in markers) else []


def _is_submodule(file: FileDiff) -> bool:
    """The diff of a submodule holds two commit ids, and none of the code between them."""
    lines = [line for hunk in file.hunks for line in hunk.passage.lines]
    if not lines:
        return any(change.startswith(("submodule moved ", "new submodule")) for change in file.changes)
    return not file.deleted and all(line.startswith(_SUBMODULE_LINE) for line in lines)


def format_unread_count(files: Iterable[UnreadFile]) -> str:
    """Return a count such as `2 files were not read`."""
    return f"{format_count(len({file.path for file in files}), 'file was', 'files were')} not read"


def format_unread_groups(files: Iterable[UnreadFile], label: str = "Not read") -> Iterator[str]:
    """Yield one line for each reason, such as `Not read (binary): a.png, b.png`."""
    paths_by_reason: dict[str, list[str]] = {}
    for file in files:
        paths_by_reason.setdefault(file.reason, []).append(file.path)
    for reason, paths in paths_by_reason.items():
        yield f"{label} ({reason}): {join_first_names(paths, _MAX_LISTED_PATHS)}"


def format_unread_remedy(files: Iterable[UnreadFile]) -> str:
    """Name the settings that make anvil read or accept `files`. Empty if only requests failed."""
    reasons = sorted({file.reason for file in files} - set(INCOMPLETE_REASONS))
    if not reasons:
        return ""
    flags = " ".join(f"--allow-unread {reason}" for reason in reasons)
    remedy = f"To accept these files unread, pass {flags}, or match them with --exclude."
    if {"extension", "default-path", "too-large"}.intersection(reasons):
        remedy += " To review a text file among them, match it with --include."
    return remedy
