"""Finds the other locations that a finding's message refers to.

A defect often involves two locations, such as a caller and a changed function. With only the anchor, a
verifier can answer only "unclear". The identifiers in the message identify the second location.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from anvil.engine.documents import Document

MAX_LOCATIONS = 3
"""The maximum number of locations that one finding adds."""
_LINES_BEFORE, _LINES_AFTER = 6, 12
_MAX_OCCURRENCES = 30
_NAME = re.compile(r"[^\W\d]\w{2,}")
_CODE = re.compile(
    r"""`[^`]+`
      | \b\w+(?:(?:\.|::|->)\w+)+        # Vm::step
      | \b\w+(?=[(\[])                   # close(
      | \b\w*(?:_|[a-z][A-Z])\w*         # by_name, byName
      | (?<=[a-z,]\ )[A-Z]\w+            # A capitalized word inside a sentence.
    """,
    re.VERBOSE,
)

RowLocation = tuple[str, int]
"""A document's path, and the index of one of its rows."""


def find_referenced_rows(
    message: str, documents: Sequence[Document], displayed_rows: Iterable[RowLocation]
) -> set[RowLocation]:
    """Return the rows around the best matches of the identifiers in `message`, except `displayed_rows`."""
    by_path = {document.path: document for document in documents}
    scores: Counter[RowLocation] = Counter()
    for name in sorted({name for code in _CODE.findall(message) for name in _NAME.findall(code)}):
        locations = [
            (d.path, index) for d in documents for index in _index_rows_by_identifier(d).get(name, ())
        ]
        if len(locations) <= _MAX_OCCURRENCES:
            scores.update(dict.fromkeys(locations, _MAX_OCCURRENCES // max(len(locations), 1)))
    seen, added, remaining_count = set(displayed_rows), set[RowLocation](), MAX_LOCATIONS
    for path, index in sorted(scores, key=lambda location: (-scores[location], location)):
        if remaining_count and (path, index) not in seen and (path, index) not in added:
            added |= {
                (path, row_index)
                for row_index in by_path[path].expand_row_range(index, index, _LINES_BEFORE, _LINES_AFTER)
            }
            remaining_count -= 1
    return added - seen


def _index_rows_by_identifier(document: Document) -> dict[str, list[int]]:
    rows: dict[str, list[int]] | None = document.views.get("names")
    if rows is None:
        rows = document.views["names"] = {}
        for index, row in enumerate(document.rows):
            for name in set(_NAME.findall(row.text)):
                rows.setdefault(name, []).append(index)
    return rows
