"""Loading the raw cells of a CSV file, a workbook or a data frame."""

import csv
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

lazy from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from anvil.engine.errors import InputError
from anvil.engine.limits import MAX_FILE_BYTES, check_input_size
from anvil.filesystem import check_file_size, read_text
from anvil.sources.ods import CellRange, read_merged_ranges

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOK_SUFFIXES)

type NumberedRow = tuple[int, Sequence[Any]]
"""A row's number, as displayed to the user, and its cells."""


@dataclass(frozen=True)
class Grid:
    """A candidate table: a text file split at one delimiter, or one worksheet of a workbook."""

    name: str
    title: str
    read_rows: Callable[[], Iterable[NumberedRow]]
    delimiter: str = ""


def is_frame(value: Any) -> bool:
    """Return whether `value` is a pandas or polars data frame, without importing either library."""
    return any(kind.__name__ in ("DataFrame", "LazyFrame") for kind in type(value).__mro__)


def load_grids(table: Any) -> list[Grid]:
    if is_frame(table):
        return [Grid("the data frame", "", partial(_iter_frame_rows, table))]
    path = Path(table)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _load_worksheets(path)
    text = read_text(path, newline="")
    return [
        Grid(str(path), path.stem, partial(_iter_csv_rows, str(path), text, delimiter), delimiter)
        for delimiter in ",;\t|"
    ]


def build_grid_from_records(name: str, records: Sequence[Mapping[str, Any]]) -> Grid:
    """Build a grid from a list of JSON objects, as `gh issue list --json` and GitHub's API return."""
    records = [{**record, **dict(_iter_nested_fields(record))} for record in records]
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = [[record.get(key) for key in header] for record in records]
    return Grid(name, "", lambda: [(-1, header), *enumerate(rows, 1)])


def convert_frame_to_records(frame: Any) -> list[dict[str, Any]]:
    """Return the rows of `frame` as dictionaries, with None for each missing value."""
    (_, header), *rows = _iter_frame_rows(frame)
    return [dict(zip(header, cells, strict=True)) for _, cells in rows]


def _iter_nested_fields(record: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the fields of the objects nested in `record`, with dotted keys such as `milestone.dueOn`."""
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", item) for name, item in value.items())


def _iter_csv_rows(name: str, text: str, delimiter: str) -> Iterator[NumberedRow]:
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{name}: line {start}: a quoted cell is malformed ({error}). Write " inside a cell as "".'
        ) from None


def _load_worksheets(path: Path) -> list[Grid]:
    check_file_size(path)
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_input_size(sum(member.file_size for member in archive.infolist()), str(path))
        with CalamineWorkbook.from_path(path) as workbook:
            names = [
                sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
            ]
            is_ods = path.suffix.lower() == ".ods"
            ods_ranges = read_merged_ranges(path) if is_ods else {}
            cells = {}
            for name in names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
                cells[name] = _read_worksheet_rows(
                    sheet, ods_ranges.get(name, []) if is_ods else sheet.merged_cell_ranges
                )
    except (CalamineError, OSError, SyntaxError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: not a readable workbook ({error}). Copy the table to a new one, with no password."
        ) from None
    if not names:
        raise InputError(f"{path}: all its sheets are hidden. Show the one that holds the table.")
    return [
        Grid(
            f"{path}, sheet {name}" if len(names) > 1 else str(path),
            name if len(names) > 1 else f"{path.stem} {name}",
            partial(enumerate, rows, 1),
        )
        for name, rows in cells.items()
    ]


def _read_worksheet_rows(sheet: Any, merged_ranges: Sequence[CellRange]) -> list[list[Any]]:
    """Return the rows of `sheet`, with each vertically merged cell repeated in every row that it spans."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in merged_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _iter_frame_rows(frame: Any) -> Iterator[NumberedRow]:
    if hasattr(type(frame), "lazy"):
        frame = frame.lazy().collect()
        rows = frame.iter_rows()
    else:
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index()
        rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    yield -1, list(frame.columns)
    for row_index, row in enumerate(rows):
        yield row_index, [cell.tolist() if hasattr(cell, "tolist") else cell for cell in row]
