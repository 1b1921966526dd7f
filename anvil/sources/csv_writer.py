"""Writing CSV whose text stays text in a spreadsheet."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anvil.filesystem import PathLike, translate_file_errors
from anvil.sources import cells


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV that a spreadsheet opens as UTF-8 without evaluating or converting any text.

    Such text is prefixed with an apostrophe, which `read_sheet` removes. Lists and mappings become JSON.
    """

    def serialize_cell(value: Any) -> Any:
        if isinstance(value, Mapping | list | tuple):
            return json.dumps(value, ensure_ascii=False)
        return cells.escape_cell(value) if isinstance(value, str) else value

    lines = [[serialize_cell(value) for value in row] for row in (header, *rows)]
    with (
        translate_file_errors(path),
        open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        # Quoting all text keeps it in its cell where a spreadsheet splits at semicolons too.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(lines)
