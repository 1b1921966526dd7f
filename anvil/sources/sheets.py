"""Detecting the header of a table, and reading its rows by field name."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from itertools import islice
from math import isfinite
from typing import Any
from unicodedata import normalize

from anvil.engine.errors import InputError, suggest_name
from anvil.sources import cells
from anvil.sources.input_source import InputSource
from anvil.sources.table_loader import TABLE_SUFFIXES, Grid, NumberedRow, build_grid_from_records, load_grids

HEADER_SEARCH_ROW_COUNT = 50
"""The number of leading rows that are searched for the header."""

_DUPLICATE_SUFFIX = re.compile(r"(?:\.|_duplicated_)\d+$")
"""The suffix that pandas and polars add to a duplicate header, as in Jira's exports."""

type Fields = Mapping[str, Sequence[str]]
"""For each field, its accepted headers in priority order. Unless listed, the field's name comes first."""


@dataclass(eq=False)
class Sheet:
    """A table with a detected header. Iteration yields its non-empty rows."""

    name: str
    title: str
    """The worksheet's name, or else the file's."""
    header: list[str]
    column_indices: dict[str, list[int]]
    """The column indices of each field that the table has."""
    delimiter: str = ""
    lines: list[NumberedRow] = field(default_factory=list)
    """Raw rows. Storing `Row` objects would create a reference cycle that delays freeing the table."""
    footer_location: str | None = None
    """The location of the last row, if it was skipped as a footer."""
    _formats: dict[Any, str | None] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Row]:
        return (Row(self, *line) for line in self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self.column_indices

    def list_unmapped_columns(self) -> list[tuple[int, str]]:
        """Return the index and header of each column that is not mapped to a field."""
        mapped_indices = {
            column_index for column_indices in self.column_indices.values() for column_index in column_indices
        }
        return [
            (column_index, name)
            for column_index, name in enumerate(self.header)
            if name and column_index not in mapped_indices
        ]

    def infer_format(self, parse: Callable[[str], dict[str, Any]], column_index: int | None) -> str | None:
        """Infer the number or date format of a column, or of all columns if `column_index` is None."""
        if (parse, column_index) not in self._formats:
            column_indices = range(len(self.header)) if column_index is None else [column_index]
            texts = {
                cell for row in self for index in column_indices if isinstance(cell := row.values[index], str)
            }
            self._formats[parse, column_index] = cells.infer_common_format(parse(text) for text in texts)
        return self._formats[parse, column_index]


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """A table row. `column` is a field name or a column index; a missing column reads as empty."""

    sheet: Sheet
    line: int
    values: Sequence[Any]

    @property
    def location(self) -> str:
        return f"{self.sheet.name}: {'line' if self.sheet.delimiter else 'row'} {self.line}"

    def build_error(self, column: str | int, message: str) -> InputError:
        header = next((self.sheet.header[index] for index in self._get_column_indices(column)), column)
        return InputError(f"{self.location}: {header}: {message}")

    def get_texts(self, column: str | int) -> list[str]:
        """Return the non-empty cells of `column`, which Jira repeats for each value."""
        return [
            text
            for index in self._get_column_indices(column)
            if (text := cells.format_cell(self.values[index]))
        ]

    def get_text(self, column: str | int) -> str:
        return next(iter(self.get_texts(column)), "")

    def get_required_text(self, column: str | int) -> str:
        if not (text := self.get_text(column)):
            raise self.build_error(column, "the cell is empty. Fill it in, or remove the row.")
        return text

    def get_list(self, column: str | int) -> list[str]:
        """Return the ids or labels in repeated columns, split at commas, semicolons, bars or newlines."""
        parts = (
            part.strip(" []'\"") for text in self.get_texts(column) for part in re.split(r"[,;|\n，、]", text)
        )
        return list(dict.fromkeys(part for part in parts if part.lower() not in cells.MISSING_VALUES))

    def get_boolean(self, column: str | int) -> bool | None:
        if (text := self.get_text(column)).lower() in cells.MISSING_VALUES:
            return None
        if text.lower() not in cells.BOOLEAN_VALUES:
            raise self.build_error(
                column, f"{cells.quote_cell(text)} is neither true nor false. Write yes or no."
            )
        return cells.BOOLEAN_VALUES[text.lower()]

    def get_number(self, column: str | int) -> float | None:
        value = self._parse_cell(column, cells.parse_number_candidates, "number", "1234.5")
        if value is not None and not isfinite(value):
            raise self.build_error(column, "the number is too large. Correct it.")
        return value

    def get_integer(self, column: str | int) -> int | None:
        if (value := self.get_number(column)) is not None and not value.is_integer():
            raise self.build_error(
                column, f"{cells.quote_cell(self.get_text(column))} is not a whole number. Write it as 1234."
            )
        return None if value is None else int(value)

    def get_date(self, column: str | int) -> date | None:
        return self._parse_cell(column, cells.parse_date_candidates, "date", "2026-01-31")

    def _get_column_indices(self, column: str | int) -> Sequence[int]:
        return [column] if isinstance(column, int) else self.sheet.column_indices.get(column, ())

    def _parse_cell[ValueT](
        self, column: str | int, parse: Callable[[str], dict[str, ValueT]], kind: str, example: str
    ) -> ValueT | None:
        """Parse a cell. An ambiguous value follows its column's format, or else raises `InputError`."""
        if (text := self.get_text(column)).lower() in cells.MISSING_VALUES:
            return None
        candidates, sheet = parse(text), self.sheet
        if len(set(candidates.values())) == 1:
            return next(iter(candidates.values()))
        if not candidates:
            raise self.build_error(
                column, f"{cells.quote_cell(text)} is not a {kind}. Write it as {example}."
            )
        column_index = next(index for index in self._get_column_indices(column) if self.get_text(index))
        if not isinstance(self.values[column_index], str):
            return candidates["."]
        cell_format = sheet.infer_format(parse, column_index)
        if cell_format is None and sheet.delimiter != ";" and "." in candidates and "." in text:
            cell_format = "."  # Locales that group thousands with a point use ";" as the delimiter.
        if (cell_format := cell_format or sheet.infer_format(parse, None)) is None:
            alternatives = " or ".join(map(cells.format_cell, candidates.values()))
            raise self.build_error(
                column, f"{cells.quote_cell(text)} may be {alternatives}. Write it as {example}."
            )
        return candidates[cell_format]


def read_sheet(
    table: Any, fields: Fields, required: Sequence[str] = (), columns: Mapping[str, str] | None = None
) -> Sheet:
    """Read `table`: a CSV or TSV file, a workbook, or a pandas or polars data frame.

    The header is the row that matches the most `fields`, ignoring case, spaces and underscores. `columns`
    maps a field to the user's header for it. Raises `InputError` if a field in `required` has no column.
    Cells are converted to numbers only on request.
    """
    sheets = _detect_sheets(load_grids(table), fields, columns or {})
    check_columns(columns or {}, [name for sheet, _ in sheets for name in sheet.header], sheets[0][0].name)
    complete_sheets = [(sheet, rows) for sheet, rows in sheets if all(name in sheet for name in required)]
    if not complete_sheets:
        sheet = max((sheet for sheet, _ in sheets), key=_score_header)
        raise _build_missing_column_error(sheet, next(name for name in required if name not in sheet), fields)
    sheet, rows = max(complete_sheets, key=lambda entry: _score_header(entry[0]))
    for other, _ in complete_sheets:
        if other is not sheet and other.column_indices.keys() == sheet.column_indices.keys():
            raise InputError(
                f"{sheet.name} and {other.name} have the same columns. Put each table in its own file."
            )
    sheet.lines.extend(rows)
    return sheet


def read_source_sheets(source: InputSource, fields: Fields, key_fields: Sequence[str]) -> list[Sheet]:
    """Read each table in `source` that has a field in `key_fields`. Empty if `source` is not tabular."""
    if isinstance(source.json, list) and all(isinstance(record, dict) for record in source.json):
        table_grids = [build_grid_from_records(source.name, source.json)]
    elif source.frame is not None or source.suffix in TABLE_SUFFIXES:
        table_grids = load_grids(source.path or source.frame)
    else:
        return []
    detected = _detect_sheets(table_grids, fields, source.columns)
    sheets = []
    for sheet, rows in detected:
        source.headers.extend(filter(None, sheet.header))
        if any(name in sheet for name in key_fields):
            sheet.lines.extend(rows)
            sheets.append(sheet)
            if sheet.footer_location:
                source.notes.append(
                    f"{sheet.footer_location} was taken for a footer. If it is data, move it up."
                )
        else:
            source.notes.append(f"{sheet.name} was not read: no column holds {key_fields[0]}.")
    if not sheets:
        raise _build_missing_column_error(
            detected[0][0], key_fields[0], fields, f", or name it with --column {key_fields[0]}=HEADER"
        )
    return sheets


def check_columns(columns: Mapping[str, str], headers: Sequence[str], source: str) -> None:
    """Raise `InputError` unless each header in `columns` is in `headers`, which may span several tables."""
    present = set(map(normalize_header, headers))
    for name, header in columns.items():
        if not all(
            normalize_header(part) in present
            for part in ([header] if normalize_header(header) in present else header.split(","))
        ):
            hint = suggest_name(header, filter(None, headers[:200]))
            raise InputError(f"{source}: columns: {name}: there is no column {header!r}. {hint}")


def _detect_sheets(
    table_grids: Sequence[Grid], fields: Fields, columns: Mapping[str, str]
) -> list[tuple[Sheet, Iterator[NumberedRow]]]:
    """Return each table with its best-scoring delimiter and header, and a lazy iterator of its rows."""
    fields_by_key = {normalize_header(name): name for name in fields}
    for name in columns:
        if normalize_header(name) not in fields_by_key:
            raise InputError(f"columns: this table has no field {name!r}. {suggest_name(name, fields)}")
    user_headers = {
        fields_by_key[normalize_header(name)]: normalize_header(header) for name, header in columns.items()
    }
    keys = {}
    for name, aliases in fields.items():
        default_keys = [
            key
            for key in map(normalize_header, aliases if name in aliases else [name, *aliases])
            if key not in user_headers.values()
        ]
        keys[name] = [user_headers[name], *default_keys] if name in user_headers else default_keys
    best: dict[str, tuple[Sheet, Iterator[NumberedRow]]] = {}
    for grid in table_grids:
        for line, sheet in _iter_header_candidates(grid, keys):
            if grid.name not in best or _score_header(sheet) > _score_header(best[grid.name][0]):
                best[grid.name] = sheet, _iter_data_rows(grid, sheet, line)
    if not best:
        raise InputError(f"{table_grids[0].name}: it holds no table. Pass a table with a header row.")
    return list(best.values())


def _score_header(sheet: Sheet) -> tuple[int, int]:
    """Return the number of matched columns, then the number of non-empty headers."""
    matched_indices = {index for indices in sheet.column_indices.values() for index in indices[:1]}
    return len(matched_indices), sum(map(bool, sheet.header[1:]))  # pandas leaves the first header empty.


@lru_cache(maxsize=4096)
def normalize_header(header: str) -> str:
    """Normalize a header or JSON key for comparison: case, whitespace, `_` and `-` are ignored."""
    return re.sub(r"[\s_\ufeff-]", "", normalize("NFKC", header)).casefold()


def _iter_header_candidates(grid: Grid, keys: Fields) -> Iterator[tuple[int, Sheet]]:
    """Yield the row number and the `Sheet` that results from using each leading row as the header."""
    with suppress(InputError):  # The wrong delimiter can cause a quoting error.
        for line, values in islice(grid.read_rows(), HEADER_SEARCH_ROW_COUNT):
            header = [cells.unescape_cell(cells.format_cell(value)).strip() for value in values]
            indices_by_header: dict[str, list[int]] = {}
            for column_index, text in enumerate(header):
                base_key = normalize_header(_DUPLICATE_SUFFIX.sub("", text[:200]))
                key = base_key if base_key in indices_by_header else normalize_header(text[:200])
                indices_by_header.setdefault(key, []).append(column_index)
            matches = {
                name: [indices_by_header[key] for key in aliases if key in indices_by_header]
                for name, aliases in keys.items()
            }
            if any(header):
                column_indices = {name: columns[0] for name, columns in matches.items() if columns}
                yield line, Sheet(grid.name, grid.title, header, column_indices, grid.delimiter)
            if line < 0:  # A frame's header is known.
                return


def _build_missing_column_error(
    sheet: Sheet, name: str, fields: Fields, alternative_hint: str = ""
) -> InputError:
    aliases = " or ".join(map(repr, list(dict.fromkeys([name, *fields[name]]))[:4]))
    actual_headers = ", ".join(map(cells.quote_cell, islice(filter(None, sheet.header), 20)))
    return InputError(
        f"{sheet.name}: no column holds {name}: there is none called {aliases} among {actual_headers}. "
        f"Rename it{alternative_hint}."
    )


def _iter_data_rows(grid: Grid, sheet: Sheet, header_line: int) -> Iterator[NumberedRow]:
    width = len(sheet.header)
    clean = cells.unescape_cell if grid.delimiter else cells.trim_cell
    last: NumberedRow | None = None
    for line, raw in grid.read_rows():
        values = [clean(value) if isinstance(value, str) else value for value in raw]
        if line <= header_line or not any(map(cells.format_cell, values)) or values == sheet.header:
            continue
        if last:
            yield last
        last = line, values[:width] + [""] * (width - len(values))
        if any(values[width:]):
            raise InputError(
                f"{Row(sheet, *last).location}: it has {len(values)} cells, and the header has {width}. "
                f"Put a cell that holds {grid.delimiter!r} in double quotes."
            )
    if last and header_line >= 0 and cells.is_footer(last[1]):
        sheet.footer_location = Row(sheet, *last).location
    elif last:
        yield last
