"""Reading a review input from files, directories, standard input or Python values."""

import os
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from anvil.engine.diff_decoding import decode_diff
from anvil.engine.encoding import decode_text
from anvil.engine.errors import InputError
from anvil.engine.limits import check_nesting_depth
from anvil.filesystem import check_file_size, read_text, translate_file_errors
from anvil.packs.contract import Input, Pack
from anvil.packs.diffs import DIFF_FORMAT
from anvil.sources.files import STDIN, merge_payloads, parse_json, read_input_bytes
from anvil.sources.input_source import InputSource, find_reader
from anvil.sources.review_input import ReviewInput
from anvil.sources.sheets import check_columns
from anvil.sources.table_loader import is_frame


def read_input(value: Any, pack: Pack[Any], root: Path, columns: Mapping[str, str]) -> ReviewInput:
    """Read `value`: a path, `-`, diff text, a payload, a data frame, or a list of these to merge."""
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise InputError("input: the list is empty. Pass at least one file.")
    sources = [replace(_open_source(item, pack), root=root, columns=columns) for item in values]
    payloads = [_read_payload(source, pack) for source in sources]
    name = ", ".join(source.name for source in sources)
    if headers := [header for source in sources for header in source.headers]:
        check_columns(columns, headers, name)
    merged_source = InputSource(name, notes=[note for source in sources for note in source.notes])
    merge_function = len(payloads) > 1 and getattr(find_reader(pack.format), "combine_payloads", None)
    payload = merge_function(payloads, merged_source) if merge_function else merge_payloads(payloads, name)
    return ReviewInput(name, payload, notes=tuple(dict.fromkeys(merged_source.notes)))


def _open_source(value: Any, pack: Pack[Any]) -> InputSource:
    """Wrap `value` in an `InputSource`, and parse its content if that is JSON or a diff."""
    if isinstance(value, Input):
        return InputSource("input", json=value.payload())
    if isinstance(value, Mapping):
        check_nesting_depth(dict(value), "input")
        return InputSource("input", json=value)
    if is_frame(value):
        return InputSource("the data frame", frame=value)
    if not isinstance(value, str | os.PathLike):
        kind = type(value).__name__
        raise InputError(f"input: give a path, a diff, a dictionary or a data frame, not a {kind}.")
    if value == STDIN:
        return _parse_source_text("standard input", None, _read_json_or_diff_text(None), pack)
    if isinstance(value, str) and (not value or "\n" in value):
        return _parse_source_text("input", None, value, pack)
    name, path = os.fspath(value), Path(value).expanduser()
    check_file_size(path)
    if pack.format == DIFF_FORMAT:
        return _parse_source_text(name, path, _read_json_or_diff_text(path), pack)
    # A pipe, as from `<(jq ...)`, has no suffix and can be read only once.
    if path.is_dir() or (path.is_file() and not _is_json_file(path)):
        return InputSource(name, path)
    return _parse_source_text(name, path, read_text(path), pack)


def _parse_source_text(name: str, path: Path | None, text: str, pack: Pack[Any]) -> InputSource:
    if pack.format == DIFF_FORMAT and not text.lstrip().startswith("{"):
        return InputSource(name, path, json={"diff": text})
    return InputSource(name, path, json=parse_json(text, name))


def _read_json_or_diff_text(path: Path | None) -> str:
    """Read JSON or a diff. In a diff, each file has its own encoding and a lone CR is not a line ending."""
    data = read_input_bytes(path)
    decoded = decode_text(data)
    if decoded and decoded.text.lstrip().startswith("{"):
        return decoded.text
    # PowerShell's `>` saves a whole diff as UTF-16.
    return decode_diff(decoded.text.encode() if decoded and decoded.encoding.startswith("utf") else data)


def _read_payload(source: InputSource, pack: Pack[Any]) -> Any:
    data = source.json
    reader = None if _is_pack_json(data, pack) else find_reader(pack.format)
    if reader and (payload := reader.read_payload(source)) is not None:
        return payload
    if not isinstance(data, Mapping) or (reader and not _resembles_pack_json(data, pack)):
        alternatives = f", or {reader.ACCEPTED_INPUTS}" if reader else ""
        raise InputError(
            f"{source.name}: {pack.id} takes a JSON object in the format {pack.format}{alternatives}."
        )
    return _unwrap_payload(source.name, data, pack)


def _is_json_file(path: Path) -> bool:
    with translate_file_errors(path), path.open("rb") as file:
        start = decode_text(file.read(4096))
    return path.suffix.lower() == ".json" or bool(start and start.text.lstrip().startswith("{"))


def _is_pack_json(data: Any, pack: Pack[Any]) -> bool:
    if not isinstance(data, Mapping):
        return False
    return "payload" in data or _is_fixture(data) or data.keys() <= _get_input_keys(pack)


def _resembles_pack_json(data: Mapping[str, Any], pack: Pack[Any]) -> bool:
    """Return whether `data` looks like the pack's JSON with a typo, rather than another tool's format."""
    return any(get_close_matches(str(key), _get_input_keys(pack), cutoff=0.75) for key in islice(data, 20))


def _get_input_keys(pack: Pack[Any]) -> set[str]:
    return {key for name, field in pack.input.model_fields.items() for key in (name, field.alias) if key}


def _is_fixture(data: Mapping[str, Any]) -> bool:
    return {"expect", "input"} <= data.keys() and isinstance(data["input"], Mapping)


def _unwrap_payload(name: str, data: Mapping[str, Any], pack: Pack[Any]) -> Any:
    if _is_fixture(data):
        data = data["input"]
    if "payload" not in data:
        return data
    if data.get("format", pack.format) != pack.format:
        raise InputError(
            f"{name}: format: {pack.id} takes {pack.format}, not {data['format']}. "
            "Choose its pack with --domain; `anvil domains` lists their formats."
        )
    return data["payload"]
