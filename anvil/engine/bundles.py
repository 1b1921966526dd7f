"""P2: packing candidates into bundles, so that an edit to one file moves few boundaries."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from zlib import crc32

from anvil.engine.documents import Candidate

_HEADING_CHARS = 8
_MIN_SEGMENT_CHARS = 100
_LINE_LABEL = re.compile(r"\d{1,10} [-+ ]")
# The positions at which a line may be split, best first: after a statement, a word or any other token.
_BOUNDARIES = (re.compile(r".*[;}]"), re.compile(r".*[\s,]"), re.compile(r".*\w(?=[^\w.\]-])"))


def split_candidate(candidate: Candidate, budget: int) -> list[Candidate]:
    """Split `candidate` into parts that each fit `budget` characters. Later ids end in `~2`, `~3`."""
    max_chars = max(budget - len(candidate.title) - len(candidate.path) - _HEADING_CHARS, _MIN_SEGMENT_CHARS)
    if len(candidate.text) <= max_chars:
        return [candidate]
    parts: list[list[str]] = [[]]
    char_count = 0
    for line in candidate.text.split("\n"):
        for segment in _split_line(line, max_chars):
            if char_count + len(segment) > max_chars:
                parts.append([])
                char_count = 0
            parts[-1].append(segment)
            char_count += len(segment) + 1
    return [
        replace(
            candidate, id=f"{candidate.id}~{number}" if number > 1 else candidate.id, text="\n".join(lines)
        )
        for number, lines in enumerate(parts, 1)
    ]


def _split_line(line: str, max_chars: int) -> Iterator[str]:
    """Yield segments of at most `max_chars` characters, each with the line's number and diff marker."""
    label = match[0] if (match := _LINE_LABEL.match(line)) else ""
    start, width = len(label), max_chars - len(label)
    while len(line) - start > width:
        matches = (boundary.match(line, start + width // 2, start + width) for boundary in _BOUNDARIES)
        end = next((match.end() for match in matches if match), start + width)
        yield label + line[start:end]
        start = end
    yield label + line[start:]


def pack_bundles(candidates: Sequence[Candidate], budget: int) -> list[list[Candidate]]:
    """Group `candidates` into bundles of at most `budget` characters. A larger one gets its own bundle.

    With greedy left-to-right packing, one longer file would shift every later boundary and invalidate every
    cached reply. Instead, adjacent candidates merge in an order that depends only on their keys: first equal
    keys, then by the depth of the shared directory, then by a hash.
    """
    ordered = sorted(candidates, key=_get_grouping_key)
    keys = [_get_grouping_key(candidate) for candidate in ordered]
    sizes = [len(c.text) + len(c.title) + len(c.path) + _HEADING_CHARS for c in ordered]

    def get_merge_priority(boundary_index: int) -> tuple[bool, int, int]:
        left, right = keys[boundary_index], keys[boundary_index + 1]
        if left == right:
            return False, 0, boundary_index
        return True, -_count_shared_directories(left, right), crc32(right.encode(errors="replace"))

    # Each end of a range of merged candidates stores the index of the other end, and the range's size.
    other_end = list(range(len(ordered)))
    for boundary_index in sorted(range(len(ordered) - 1), key=get_merge_priority):
        if (size := sizes[boundary_index] + sizes[boundary_index + 1]) <= budget:
            first, last = other_end[boundary_index], other_end[boundary_index + 1]
            other_end[first], other_end[last] = last, first
            sizes[first] = sizes[last] = size
    bundles, first = [], 0
    while first < len(ordered):
        bundles.append(ordered[first : other_end[first] + 1])
        first = other_end[first] + 1
    return bundles


def _count_shared_directories(left: str, right: str) -> int:
    pairs = zip(left.split("/")[:-1], right.split("/")[:-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _get_grouping_key(candidate: Candidate) -> str:
    return candidate.path if candidate.key is None else candidate.key
