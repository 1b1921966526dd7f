"""The input under review: candidates, which are units of work, and the documents that findings quote."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any, NamedTuple

from anvil.engine.records import Side, SourceLine


class Row(NamedTuple):
    """One line of a document."""

    mark: str
    text: str
    new: int
    old: int
    passage: int

    @property
    def display_number(self) -> int:
        """The line number that a prompt displays: the old one for a deleted line, otherwise the new one."""
        return self.old if self.mark == "-" else self.new


@dataclass(frozen=True, slots=True)
class Passage:
    """Consecutive lines of a file: a diff hunk, or a range of plain text.

    Attributes:
        lines: The lines, without line breaks or diff markers.
        start: The number of the first line in the new file.
        old_start: The number of the first line in the old file, for a diff.
    """

    lines: list[str]
    start: int = 1
    old_start: int = 1
    marks: str = ""
    """In a diff, one of `+`, `-` or a space for each line."""
    pinned: bool = False
    """Whether all its lines are stored on line `start` of the real file, as in one JSON string."""

    def rows(self, index: int = 0) -> Iterator[Row]:
        return map(Row, *self._get_columns(), repeat(index), strict=False)

    def _get_columns(self) -> tuple[str, list[str], Iterator[int], Iterator[int]]:
        """Return the lines' marks, texts, new line numbers and old line numbers."""
        marks, step = self.marks or " " * len(self.lines), int(not self.pinned)
        new_steps, old_steps = {" ": step, "+": step, "-": 0}, {" ": step, "+": 0, "-": step}
        new_numbers = accumulate(map(new_steps.__getitem__, marks), initial=self.start)
        old_numbers = accumulate(map(old_steps.__getitem__, marks), initial=self.old_start)
        return marks, self.lines, new_numbers, old_numbers

    def render(self) -> str:
        """Format the passage for a prompt.

        Returns:
            Each line, prefixed with its line number and diff marker.
        """
        columns = zip(*self._get_columns(), strict=False)
        return "\n".join([f"{old if mark == '-' else new} {mark}{text}" for mark, text, new, old in columns])


@dataclass(frozen=True, eq=False)
class Document:
    """The quotable text of one path.

    Attributes:
        path: The path that findings cite.
        passages: The quotable parts of the file, in order.
        old_path: The path before a rename, if any.
    """

    path: str
    passages: tuple[Passage, ...]
    old_path: str | None = None
    numbered: bool = True
    """Whether its line numbers are those of a real file."""
    load_full_document: Callable[[], Document | None] | None = field(default=None, repr=False)
    """For a diff in a repository, a function that loads the complete new file."""
    views: dict[Any, Any] = field(default_factory=dict, repr=False)
    """A cache of indexes of its text, each built on first use."""

    @classmethod
    def of_text(cls, path: str, text: str, *, start: int = 1, numbered: bool = False) -> Document:
        """Build a document with one passage.

        Args:
            path: The path that findings cite.
            text: The quotable text.
            start: The number of its first line.
            numbered: Whether the line numbers are those of a real file.

        Returns:
            The document.
        """
        return cls(path, (Passage(text.split("\n"), start, start),), numbered=numbered)

    @cached_property
    def rows(self) -> list[Row]:
        return [row for index, passage in enumerate(self.passages) for row in passage.rows(index)]

    @cached_property
    def full_document(self) -> Document | None:
        return self.load_full_document() if self.load_full_document else None

    def contains_line(self, line: int) -> bool:
        return ("new", line) in self._row_indexes_by_line

    @cached_property
    def is_diff(self) -> bool:
        return any(passage.marks for passage in self.passages)

    @cached_property
    def text(self) -> str:
        return "\n".join(line for passage in self.passages for line in passage.lines)

    @cached_property
    def _row_indexes_by_line(self) -> dict[tuple[Side, int], list[int]]:
        positions: dict[tuple[Side, int], list[int]] = {}
        for index, row in enumerate(self.rows):
            if row.mark != "-":
                positions.setdefault(("new", row.new), []).append(index)
            if row.mark != "+":
                positions.setdefault(("old", row.old), []).append(index)
        return positions

    def get_excerpt(self, side: Side, start: int, end: int, context: int) -> tuple[SourceLine, ...]:
        """Return lines `start` to `end`, with up to `context` lines of their passage on each side."""
        if (
            side == "new"
            and not (self.contains_line(start) and self.contains_line(end))
            and self.full_document
        ):
            return self.full_document.get_excerpt(side, start, end, context)
        return tuple(
            SourceLine(number=row.display_number, mark=row.mark, text=row.text.rstrip("\r"), quoted=quoted)
            for index, quoted in self.get_excerpt_row_indexes(side, start, end, context).items()
            for row in [self.rows[index]]
        )

    def get_excerpt_row_indexes(self, side: Side, start: int, end: int, context: int) -> dict[int, bool]:
        """Map the index of each row of the excerpt to whether it lies between `start` and `end`."""
        numbers = range(start, min(end, start + len(self.rows)) + 1)
        quoted = {index for number in numbers for index in self._row_indexes_by_line.get((side, number), ())}
        if not quoted:
            return {}
        return {
            index: index in quoted
            for index in self.expand_row_range(min(quoted), max(quoted), context, context)
        }

    def expand_row_range(self, first: int, last: int, before: int, after: int) -> list[int]:
        """Return row indexes `first` to `last`, extended by `before` and `after` within their passages."""
        passages = range(self.rows[first].passage, self.rows[last].passage + 1)
        nearby = range(max(0, first - before), min(len(self.rows), last + after + 1))
        return [index for index in nearby if self.rows[index].passage in passages]


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """One unit of review, such as a diff hunk, a graph edge or an utterance.

    Attributes:
        locator: The fact that the candidate represents, from `Locator.as_json`.
        binary: Whether its content is unreadable. The gate excludes it.
        deleted: Whether it was deleted or withdrawn. The gate excludes it.
        old_path: The path before a rename, if any.
    """

    id: str
    """An identifier that is stable, and unique within the input."""
    path: str
    """The path that the gate and the rules' globs match, and that a finding cites."""
    text: str
    """The text that the reviewer receives and may quote."""
    title: str = ""
    """A heading that is displayed above `text`, and cannot be quoted."""
    locator: Mapping[str, Any] = field(default_factory=dict)
    key: str | None = None
    """Candidates with an equal key share a bundle if they fit. The default is `path`."""
    binary: bool = False
    deleted: bool = False
    size: int | None = None
    """The size in bytes, for the gate. The default is the size of `text`."""
    old_path: str | None = None
    part: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The input records that it was built from, in the input's structure: `{"tasks": [task]}`."""
