"""Reading and writing cases and labels as JSON Lines and as tables."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from anvil.datasets.cases import Case
from anvil.engine.errors import InputError, suggest_name, validate_input
from anvil.filesystem import read_text, translate_file_errors
from anvil.packs.loader import load_pack
from anvil.pipeline.setup import open_settings
from anvil.sources import sheets
from anvil.sources import table_loader as grids
from anvil.sources.csv_writer import write_csv
from anvil.sources.files import iter_json_lines, parse_json, read_json
from anvil.sources.input_loader import read_input
from anvil.store.labels import Label

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_JSON_SUFFIXES, *grids.TABLE_SUFFIXES)

_LOCATION_FIELDS = {
    "path": ["file"],
    "start": ["line", "start line"],
    "end": ["end line"],
    "side": [],
    "severity": [],
}
"""The location columns and their accepted aliases."""
_CASE_FIELDS = {"id": ["case"], "group": [], "domain": [], "input": ["diff"], "exhaustive": []}
_DEFECT_FIELDS = {**_LOCATION_FIELDS, "description": ["defect"], "also": []}
_LABEL_FIELDS = {"case": [], "label": [], "finding": [], **_LOCATION_FIELDS, "description": ["message"]}
_CELL_READERS = dict.fromkeys(("start", "end", "line"), "get_integer") | {
    "confidence": "get_number",
    "exhaustive": "get_boolean",
}

Rows = Iterator[tuple[str, Any]]
"""Pairs of a source position, for error messages, and a record."""


def read_rows(source: Any, fields: sheets.Fields, required: Sequence[str]) -> Rows:
    """Yield each record of JSON Lines, a JSON list, a table or a frame."""
    if isinstance(source, list | tuple):
        yield from (
            (f"item {number}", _normalize_keys(item, fields)) for number, item in enumerate(source, 1)
        )
    elif not isinstance(source, str | Path) or Path(source).suffix.lower() not in _JSON_SUFFIXES:
        for row in sheets.read_sheet(source, fields, required):
            cells = {name: getattr(row, _CELL_READERS.get(name, "get_text"))(name) for name in fields}
            yield row.location, {name: value for name, value in cells.items() if value not in ("", None)}
    elif Path(source).suffix.lower() == ".json":
        if not isinstance(items := read_json(source), list):
            raise InputError(f"{source}: expected a JSON list. JSON Lines needs the suffix .jsonl.")
        yield from (
            (f"{source}: {source_name}", item) for source_name, item in read_rows(items, fields, required)
        )
    else:
        for source_name, item in iter_json_lines(read_text(Path(source)), str(source)):
            yield source_name, _normalize_keys(item, fields)


def _normalize_keys(item: Any, fields: sheets.Fields) -> Any:
    """Rename a JSON object's keys to the field names that they alias. A dotted alias reads a nested value."""
    if not isinstance(item, Mapping):
        return item
    remaining = {key: value for key, value in item.items() if value is not None and value != ""}
    keys, normalized = {sheets.normalize_header(str(key)): key for key in remaining}, {}
    for name, aliases in fields.items():
        for first, *nested_keys in (alias.split(".") for alias in (name, *aliases)):
            value = remaining.get(key := keys.get(sheets.normalize_header(first)))
            for nested_key in nested_keys:
                value = value.get(nested_key) if isinstance(value, Mapping) else None
            if value is not None and (name == "input" or not isinstance(value, Mapping)):
                normalized[name] = value if nested_keys else remaining.pop(key)
                break
    return remaining | normalized


def read_cases(source: Any) -> list[Case]:
    """Read cases. Each row of a table is one defect, unless it is a frame with a `defects` list column."""
    if grids.is_frame(source) and "defects" in source.columns:
        source = json.loads(
            source.write_json() if hasattr(source, "write_json") else source.to_json(orient="records")
        )
    if grids.is_frame(source) or (isinstance(source, Path) and source.suffix.lower() not in _JSON_SUFFIXES):
        rows = _group_defect_rows_by_case(
            read_rows(source, _CASE_FIELDS | _DEFECT_FIELDS, ["id", "description"])
        )
    else:
        rows = (
            (source_name, _normalize_defect_keys(row))
            for source_name, row in read_rows(source, _CASE_FIELDS | {"defects": []}, [])
        )
    directory = source.parent if isinstance(source, Path) else Path()
    return [
        validate_input(Case, _resolve_input_payload(row, source_name, directory), source_name)
        for source_name, row in rows
    ]


def _normalize_defect_keys(row: Any) -> Any:
    if isinstance(row, dict) and isinstance(defects := row.get("defects"), list):
        return row | {"defects": [_normalize_keys(defect, _DEFECT_FIELDS) for defect in defects]}
    return row


def _group_defect_rows_by_case(rows: Rows) -> Rows:
    cases: dict[str, tuple[str, dict[str, Any]]] = {}
    for source_name, row in rows:
        _, case = cases.setdefault(row.get("id", source_name), (source_name, {"defects": []}))
        for name in row.keys() & _CASE_FIELDS:
            if case.setdefault(name, row[name]) != row[name]:
                raise InputError(f"{source_name}: {name}: another row of this case differs. Keep one value.")
        if defect := {name: row[name] for name in row.keys() & _DEFECT_FIELDS}:
            if "also" in defect:
                defect["also"] = parse_json(defect["also"], f"{source_name}: also")
            case["defects"].append(defect)
    yield from cases.values()


def _resolve_input_payload(row: Any, source_name: str, directory: Path) -> Any:
    """Resolve the row's `input`: a payload, its JSON, a diff's text, or a file in the data set directory."""
    value = row.get("input") if isinstance(row, Mapping) else None
    if isinstance(value, Mapping) and "payload" in value:
        return {**row, "input": value["payload"]}
    if not isinstance(value, str):
        return row
    if value.lstrip().startswith("{"):
        return _resolve_input_payload(
            {**row, "input": parse_json(value, f"{source_name}: input")}, source_name, directory
        )
    if "\n" not in value and not (value := (directory / value).resolve()).is_relative_to(directory.resolve()):
        raise InputError(f"{source_name}: input: {value} is outside the data set directory. Move it there.")
    try:
        pack = load_pack(row.get("domain", "code-review"), open_settings().packs)
        return {**row, "input": read_input(value, pack, directory, {}).payload}
    except InputError as error:
        raise InputError(f"{source_name}: {error}") from None


def read_labels(source: Any, cases: Collection[str]) -> list[Label]:
    """Read labels from a file, a frame or a list, skipping rows whose label is empty."""
    labels = []
    for source_name, row in read_rows(source, _LABEL_FIELDS, ["case", "label"]):
        if not (isinstance(row, dict) and row.keys() <= _LABEL_FIELDS.keys() - {"label"}):
            labels.append(label := validate_input(Label, row, source_name))
            if label.case not in cases:
                raise InputError(
                    f"{source_name}: there is no case {label.case!r}. {suggest_name(label.case, cases)}"
                )
    return labels


def write_cases(path: Path, cases: Sequence[Case]) -> None:
    def iter_defect_rows() -> Iterator[dict[str, Any]]:
        for case in cases:
            case_fields = case.model_dump(exclude={"defects"}, exclude_none=True)
            for defect in case.defects or [None]:
                yield case_fields | (defect.model_dump(exclude_defaults=True) if defect else {})
                case_fields.pop("input", None)

    _write_csv_or_jsonl(
        path,
        (case.model_dump(exclude_none=True) for case in cases),
        [*_CASE_FIELDS, *_DEFECT_FIELDS],
        iter_defect_rows(),
    )


def write_labels(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a new label file. Rows may have an empty label."""
    if path.exists():
        raise InputError(f"{path} already exists and may contain labels. Choose a new path.")
    _write_csv_or_jsonl(
        path, ({name: row.get(name) for name in _LABEL_FIELDS} for row in rows), list(_LABEL_FIELDS), rows
    )


def _write_csv_or_jsonl(
    path: Path, records: Iterable[Any], header: list[str], rows: Iterable[Mapping[str, Any]]
) -> None:
    if path.suffix.lower() == ".csv":
        write_csv(path, header, ([row.get(name) for name in header] for row in rows))
    elif path.suffix.lower() == ".jsonl":
        lines = (json.dumps(record) + "\n" for record in records)
        with translate_file_errors(path):
            path.write_text("".join(lines), encoding="utf-8")
    else:
        raise InputError(f"{path}: expected the suffix .jsonl or .csv, got {path.suffix!r}.")
