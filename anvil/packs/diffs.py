"""The input and the candidate source of every pack that reviews a unified diff."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from anvil.engine.bundles import split_candidate
from anvil.engine.diff import FileDiff, normalize_diff, parse_diff
from anvil.engine.documents import Candidate, Document, Passage
from anvil.engine.masking import MASK, MASK_PATTERN, mask_secrets
from anvil.engine.notebooks import extract_cell_sources, is_notebook
from anvil.packs.contract import Enumeration, Input, Shape

DIFF_FORMAT = "unified-diff"

_MAX_PASSAGE_CHARS = 12_000
_MAX_CANDIDATE_CHARS = 2 * _MAX_PASSAGE_CHARS
_PATH_HEADER_PREFIXES = (
    "diff --git ",
    "--- ",
    "+++ ",
    "rename from ",
    "rename to ",
    "copy from ",
    "copy to ",
)


class FileFacts(Shape):
    """What the caller knows of a file, and the diff may not show."""

    path: str
    bytes: int | None = None
    binary: bool = False
    deleted: bool = False


class DiffInput(Input):
    diff: str
    files: list[FileFacts] = []

    @cached_property
    def changes(self) -> list[FileDiff]:
        return parse_diff(self.diff)

    def masked(self, found: set[str]) -> Self:
        diff = normalize_diff(self.diff)
        payload = mask_secrets({**self.payload(), "diff": diff}, found)
        payload["diff"] = _restore_header_paths(payload["diff"], diff)
        return self.model_validate(payload)

    def without(self, secret: Sequence[Candidate]) -> Self:
        paths = {candidate.path for candidate in secret}
        lines = self.diff.split("\n")
        for file in self.changes:
            if file.path not in paths:
                continue
            for hunk in file.hunks:
                lines[hunk.line_indexes.start] = lines[hunk.line_indexes.start].removesuffix(hunk.heading)
                for index in hunk.line_indexes[1:]:
                    lines[index] = (lines[index][:1] or " ") + MASK
            for index in file.binary_patch_indexes:
                lines[index] = ""
        return self.model_validate({**self.payload(), "diff": "\n".join(lines)})


def _restore_header_paths(masked_diff: str, diff: str) -> str:
    """Restore the header lines of `masked_diff` from `diff`.

    A password can equal a directory name, and the gate and the anchors need the original path.
    """
    header_indexes, line_index, position = set(), 0, 0
    for mask in MASK_PATTERN.finditer(masked_diff):
        line_index += masked_diff.count("\n", position, mask.start())
        newline = masked_diff.rfind("\n", position, mask.start())
        is_first_in_line = newline >= 0 or position == 0
        if is_first_in_line and masked_diff.startswith(_PATH_HEADER_PREFIXES, newline + 1):
            header_indexes.add(line_index)
        position = mask.end()
    if not header_indexes:
        return masked_diff
    lines, original_lines = masked_diff.split("\n"), diff.split("\n")
    content = {index for file in parse_diff(diff) for hunk in file.hunks for index in hunk.line_indexes}
    for index in header_indexes - content:
        lines[index] = original_lines[index].encode(errors="replace").decode()
    return "\n".join(lines)


def list_hunks(data: DiffInput) -> Enumeration:
    """List the candidates of a diff. This is the `Pack.source` of packs that review a diff.

    Args:
        data: The diff, and optional metadata of its files.

    Returns:
        One candidate for each hunk, and for each file without hunks. A long hunk is split into several.
    """
    facts_by_path = {facts.path: facts for facts in data.files}
    part = dict(data)
    candidates, documents = [], []
    counts: Counter[str] = Counter()
    changed = {file.path for file in data.changes}
    files_outside_diff = [
        FileDiff(f.path) for f in data.files if f.path not in changed and (f.binary or f.deleted)
    ]
    for file in (*data.changes, *files_outside_diff):
        facts = facts_by_path.get(file.path) or FileFacts(path=file.path)
        binary, deleted = file.binary or facts.binary, file.deleted or facts.deleted
        hunks = [] if binary or deleted else [(hunk.passage, hunk.heading) for hunk in file.hunks]
        changes = file.changes
        if is_notebook(file.path) and hunks:
            hunks = [(cell, "") for cell in extract_cell_sources([passage for passage, _ in hunks])]
            changes = [*changes, "cell sources only"]
        documents.append(Document(file.path, tuple(passage for passage, _ in hunks), file.old_path))
        size = facts.bytes or sum(len("\n".join(passage.lines).encode()) for passage, _ in hunks)
        sections = [(section, heading) for passage, heading in hunks for section in _split_passage(passage)]
        for index, (section, heading) in enumerate(sections or [(Passage([]), "")]):
            title_parts = [*changes, heading] if index == 0 else [heading]
            last = section.start + (
                0 if section.pinned else len(section.lines) - section.marks.count("-") - 1
            )
            candidate = Candidate(
                id=f"{file.path}#{counts[file.path] + 1}",
                path=file.path,
                text=section.render(),
                title=f"@@ {'; '.join(filter(None, title_parts))}".rstrip(),
                locator={"hunkIndex": index, "startLine": section.start, "endLine": max(last, section.start)},
                binary=binary,
                deleted=deleted,
                size=size,
                old_path=file.old_path,
                part=part,
            )
            for segment in split_candidate(candidate, _MAX_CANDIDATE_CHARS):
                counts[file.path] += 1
                is_split = segment is not candidate
                candidates.append(
                    replace(segment, id=f"{file.path}#{counts[file.path]}") if is_split else segment
                )
    return Enumeration(candidates, documents)


def _split_passage(passage: Passage) -> Iterator[Passage]:
    if sum(map(len, passage.lines)) + len(passage.lines) <= _MAX_PASSAGE_CHARS:
        yield passage
        return
    rows = list(passage.rows())
    first = size = 0
    for index, row in enumerate(rows, 1):
        size += len(row.text) + 1
        if size >= _MAX_PASSAGE_CHARS or index == len(rows):
            lines, marks = passage.lines[first:index], passage.marks[first:index]
            yield replace(passage, lines=lines, marks=marks, start=rows[first].new, old_start=rows[first].old)
            first, size = index, 0
