"""The quote matcher: finds every verbatim occurrence of a quote in a document."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from anvil.engine.documents import Document, Row
from anvil.engine.records import Side

Strategy = Literal["default", "strict-diff-marks", "whitespace-only", "markdown-list-aware"]

LINE_NORMALIZERS: frozendict[Strategy, Callable[[str], str]] = frozendict(
    {
        "default": str.strip,
        "strict-diff-marks": lambda line: "".join(re.sub(r"^[+-]", "", line).split()),
        "whitespace-only": lambda line: "".join(line.split()),
        "markdown-list-aware": lambda line: " ".join(re.sub(r"^\s*(?:[-+*>]+|\d+[.)])\s*", "", line).split()),
    }
)
"""The line normalizer of each strategy. All except `default` are baselines that match only full lines."""

MAX_SKIPPED_LINES = 40
"""The maximum number of non-blank lines that one `...` can replace."""

_PASSAGE_SEPARATOR = "\0"
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_WORD = rf"(?:(?![{_UNSPACED}])[\w$\u0300-\u036f])"
_TOKEN = re.compile(rf"{_WORD}+|\S")
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
_OPERATOR = r"[-+*/%=!<>&|^~?:]"
# A position inside a token: a word, an operator such as `!=`, a decimal number, or a sign and its operand.
_INSIDE_TOKEN = re.compile(
    rf"(?<={_WORD})(?={_WORD})|(?<={_OPERATOR})(?={_OPERATOR})|(?<=\d)(?=\.\d)|(?<=\d\.)(?=\d)"
    rf"|(?<=-)(?<![\w)\]]-)(?={_WORD})"
)
_ELLIPSIS = re.compile(r"(?m)^(?:#|//|--) ?(?:\.\.\.|…)$|\[\.\.\.\]|\.{3,}|…+")
# A line in the prompt's format, with a line number in another format, and with only a diff marker.
_PREFIXED_LINE_PATTERNS = (
    re.compile(r"\s*(\d+) ([-+ ]?)(.*)", re.DOTALL),
    re.compile(r"\s*(\d+)(?:[:|]|\s|$)\s?([-+]?)(.*)", re.DOTALL),
    re.compile(r"()([-+]?)(.*)", re.DOTALL),
)


class Occurrence(NamedTuple):
    """One occurrence of a quote in a document."""

    side: Side
    start: int
    end: int
    changed: bool


class Quote:
    """A quote, with its normalized text and its alternative parses."""

    def __init__(self, text: str, strategy: Strategy = "default") -> None:
        self.strategy = strategy
        self.lines = text.replace(_PASSAGE_SEPARATOR, "\ufffd").split("\n")
        self.normalized_text = "\n".join(filter(None, map(LINE_NORMALIZERS[strategy], self.lines)))

    @cached_property
    def prefixed_parses(self) -> list[list[tuple[str, str, str]]]:
        """Its parses as (number, marker, text) lines, if it may include line numbers or diff markers."""
        parses = []
        lines = [line for line in self.lines if line.strip() and not _ELLIPSIS.fullmatch(line.strip())]
        for pattern in _PREFIXED_LINE_PATTERNS if self.strategy == "default" else ():
            matches = [pattern.fullmatch(line) for line in lines]
            parts = [(match[1], match[2], match[3].strip()) for match in matches if match]
            if len(parts) == len(lines) and any(number or mark for number, mark, _ in parts):
                parses.append([part for part in parts if part[2]])
        return [parsed_lines for parsed_lines in parses if parsed_lines]

    @cached_property
    def ellipsis_segments(self) -> list[str]:
        """The segments between its ellipses. Empty if it has no ellipsis."""
        parts = _ELLIPSIS.split(self.normalized_text) if self.strategy == "default" else []
        return [part.strip() for part in parts if part.strip()] if len(parts) > 1 else []

    @cached_property
    def has_ellipsis_line(self) -> bool:
        return any(_ELLIPSIS.fullmatch(line.strip()) for line in self.lines)


def is_long_enough_to_anchor(text: str) -> bool:
    """Whether `text`, which is part of a line, is long enough to identify a location."""
    weight = len("".join(text.split())) + len(_UNSPACED_LETTER.findall(text))
    return weight >= (6 if _TOKEN.fullmatch(text) is None else 8) and any(map(str.isalnum, text))


class _SearchIndex:
    """The non-blank lines of one side of a document, normalized and joined for substring search."""

    def __init__(self, document: Document, excluded_mark: str, strategy: Strategy) -> None:
        normalize = LINE_NORMALIZERS[strategy]
        self.rows: list[Row] = []
        texts: list[str] = []
        for row in document.rows:
            if row.mark != excluded_mark and (text := normalize(row.text)):
                if self.rows:
                    texts[-1] += "\n" if row.passage == self.rows[-1].passage else _PASSAGE_SEPARATOR
                self.rows.append(row)
                texts.append(text)
        self.text = _PASSAGE_SEPARATOR + "".join(texts) + _PASSAGE_SEPARATOR
        self.starts = list(accumulate(map(len, texts), initial=1))

    def get_row_index(self, offset: int) -> int:
        return bisect_right(self.starts, offset) - 1

    def get_rows_between(self, start: int, end: int) -> list[Row]:
        return self.rows[self.get_row_index(start) : self.get_row_index(end - 1) + 1]

    def spans_full_lines(self, start: int, end: int) -> bool:
        return self.text[start - 1] in "\n\0" and self.text[end] in "\n\0"

    def find_at_token_boundaries(
        self, needle: str, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yield the offsets of each occurrence of `needle` that begins and ends at a token boundary."""
        text, is_inside_token = self.text, _INSIDE_TOKEN.match
        while (start := text.find(needle, start + 1, stop)) >= 0:
            end = start + len(needle)
            if self.spans_full_lines(start, end) or not (
                is_inside_token(text, start) or is_inside_token(text, end)
            ):
                yield start, end

    def find_after_ellipsis(self, end: int, segment: str) -> Iterator[tuple[int, int]]:
        """Yield the occurrences of `segment` that an ellipsis at the offset `end` can reach."""
        last = self.get_row_index(end - 1) + MAX_SKIPPED_LINES + 2 + segment.count("\n")
        stop = self.starts[min(last, len(self.starts) - 1)]
        boundary = self.text.find(_PASSAGE_SEPARATOR, end, stop)
        return self.find_at_token_boundaries(segment, end - 1, stop if boundary < 0 else boundary)


def _get_search_index(document: Document, excluded_mark: str, strategy: Strategy) -> _SearchIndex:
    key = (excluded_mark if document.is_diff else "", strategy)
    if key not in document.views:
        document.views[key] = _SearchIndex(document, excluded_mark, strategy)
    search_index: _SearchIndex = document.views[key]
    return search_index


def _find_verbatim_matches(quote: Quote, search_index: _SearchIndex) -> Iterator[list[Row]]:
    for start, end in search_index.find_at_token_boundaries(quote.normalized_text):
        if search_index.spans_full_lines(start, end) or (
            quote.strategy == "default" and is_long_enough_to_anchor(quote.normalized_text)
        ):
            yield search_index.get_rows_between(start, end)


def _find_prefixed_matches(quote: Quote, search_index: _SearchIndex) -> Iterator[list[Row]]:
    """Yield the matches of a quote with line numbers or diff markers, if all of those are correct."""

    def line_matches_row(part: tuple[str, str, str], row: Row) -> bool:
        number, mark, text = part
        return mark in ("", row.mark) and number in ("", str(row.display_number)) and text == row.text.strip()

    for parsed_lines in quote.prefixed_parses:
        for start, _ in search_index.find_at_token_boundaries(parsed_lines[0][2]):
            first = last = search_index.get_row_index(start)
            if start != search_index.starts[first] or not line_matches_row(
                parsed_lines[0], search_index.rows[first]
            ):
                continue
            for part in parsed_lines[1:]:
                reachable_indexes = range(
                    last + 1,
                    min(last + 2 + quote.has_ellipsis_line * MAX_SKIPPED_LINES, len(search_index.rows)),
                )
                last = next(
                    (
                        index
                        for index in reachable_indexes
                        if line_matches_row(part, search_index.rows[index])
                    ),
                    -1,
                )
                if last < 0 or search_index.rows[last].passage != search_index.rows[first].passage:
                    break
            else:
                yield search_index.rows[first : last + 1]


def _find_ellipsis_matches(quote: Quote, search_index: _SearchIndex) -> Iterator[list[Row]]:
    if not any(map(is_long_enough_to_anchor, quote.ellipsis_segments)):
        return
    first, *others = quote.ellipsis_segments
    for start, end in search_index.find_at_token_boundaries(first):
        ends = [end]
        for segment in others:
            ends = sorted(
                {
                    segment_end
                    for end in ends
                    for _, segment_end in search_index.find_after_ellipsis(end, segment)
                }
            )[: MAX_SKIPPED_LINES + 1]
        if ends:
            yield search_index.get_rows_between(start, ends[0])


def _build_occurrence(rows: list[Row], side: Side) -> Occurrence:
    changed = any(row.mark != " " for row in rows)
    numbers = [row.new for row in rows if row.mark != "-"] if side == "new" else []
    if not numbers:
        side, numbers = "old", [row.old for row in rows if row.mark != "+"]
    return Occurrence(side, numbers[0], numbers[-1], changed)


def find_occurrences(quote: Quote, document: Document, side: Side) -> list[Occurrence]:
    """Return every occurrence of `quote` on one `side` of `document`, in line order."""
    if not quote.normalized_text or (side == "old" and not document.is_diff):
        return []
    search_index = _get_search_index(document, "-" if side == "new" else "+", quote.strategy)
    matches = [
        *_find_verbatim_matches(quote, search_index),
        *_find_prefixed_matches(quote, search_index),
    ] or list(_find_ellipsis_matches(quote, search_index))
    if not matches and side == "new" and document.is_diff and quote.prefixed_parses:
        # The quote may contain both deleted and added lines, as the prompt displays the hunk.
        mixed = _find_prefixed_matches(quote, _get_search_index(document, "", quote.strategy))
        matches = [rows for rows in mixed if {"+", "-"} <= {row.mark for row in rows}]
    return sorted({_build_occurrence(rows, side) for rows in matches})
