"""Reading JSON from files or standard input, and merging payloads."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from anvil.engine.errors import InputError, validate_input
from anvil.engine.limits import MAX_FILE_BYTES, check_input_size, check_nesting_depth
from anvil.filesystem import PathLike, read_text, require_text, translate_file_errors

STDIN = "-"
_FENCED_JSON = re.compile(r"\s*```\w*(\r?\n.*\n)```\s*", re.DOTALL)
"""JSON inside a Markdown code fence, as a model often returns it."""


def parse_json(text: str, source: str, line: int = 1) -> Any:
    """Parse JSON `text`. Errors name `source`, in which `text` starts at line number `line`."""
    try:
        data = json.loads(fenced[1] if (fenced := _FENCED_JSON.fullmatch(text)) else text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}: line {line + error.lineno - 1}, column {error.colno}: not JSON ({error.msg})."
        ) from None
    except RecursionError, ValueError:
        raise InputError(f"{source}: the JSON is nested too deeply, or an integer is too long.") from None
    check_nesting_depth(data, source)
    return data


def iter_json_lines(text: str, source: str) -> Iterator[tuple[str, Any]]:
    """Yield the location and the parsed value of each non-blank line of JSON Lines `text`."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{source}: line {number}", parse_json(line, source, number)


def read_json(path: PathLike) -> Any:
    """Parse the JSON file at `path`, or standard input if `path` is `-`."""
    if path == STDIN:
        return parse_json(require_text(read_input_bytes(None), "standard input"), "standard input")
    return parse_json(read_text(Path(path)), os.fspath(path))


def read_record[ModelT: BaseModel](model: type[ModelT], path: PathLike) -> ModelT:
    return validate_input(model, read_json(path), os.fspath(path))


def merge_payloads(payloads: Sequence[Any], source: str, key_path: str = "") -> Any:
    """Merge `payloads`: lists and diffs are concatenated, mappings merged, and other values must be equal."""
    values = [value for value in payloads if value is not None]
    if len(values) < 2:
        return values[0] if values else None
    if all(isinstance(value, Mapping) for value in values):
        by_key: dict[Any, list[Any]] = {}
        for value in values:
            for key, item in value.items():
                by_key.setdefault(key, []).append(item)
        return {key: merge_payloads(items, source, f"{key_path}.{key}") for key, items in by_key.items()}
    if all(isinstance(value, list | tuple) for value in values):
        return [item for value in values for item in value]
    if key_path == ".diff" and all(isinstance(value, str) for value in values):
        return "".join(value.removesuffix("\n") + "\n" for value in values if value)
    if any(value != values[0] for value in values):
        raise InputError(
            f"{source}: {key_path[1:]}: the inputs give different values. Keep it in one of them."
        )
    return values[0]


def read_input_bytes(path: Path | None) -> bytes:
    """Return the content of `path`, or of standard input if it is None."""
    with translate_file_errors(path or "standard input"):
        data = path.read_bytes() if path else sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    check_input_size(len(data), str(path or "standard input"))
    return data
