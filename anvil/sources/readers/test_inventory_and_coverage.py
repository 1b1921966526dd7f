"""Reads a coverage report, and the source files that it refers to, for the tech-test pack."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from anvil.engine.encoding import decode_text
from anvil.engine.errors import InputError
from anvil.engine.gate import DEFAULT_PATHS, MAX_BYTES, Globs, is_secret_path
from anvil.filesystem import read_text
from anvil.sources import files as inputs
from anvil.sources.input_source import InputSource
from anvil.sources.readers.coverage_reports import FileCoverage, read_cobertura, read_coverage_py, read_lcov
from anvil.sources.snapshot import read_file_under_root

ACCEPTED_INPUTS = "a coverage report in LCOV, Cobertura XML or coverage.py's JSON"

_TYPE_CHECKING = re.compile(r"(?m)^([ \t]*)if (?:\w+\.)?TYPE_CHECKING:.*(?:\n(?:\1[ \t].*|[ \t]*(?:#.*)?$))*")


def read_payload(source: InputSource) -> dict[str, Any] | None:
    report = _parse_report(source)
    if report is None:
        return None
    coverage_by_name, directories = report
    if not any(coverage.lines for coverage in coverage_by_name.values()):
        raise InputError(
            f"{source.name}: the report measures no line. Check which sources the test run covers."
        )
    root = source.root.resolve()
    paths = _resolve_source_paths(list(coverage_by_name), directories, root, source.path)
    files: dict[str, FileCoverage] = {}
    for name, coverage in coverage_by_name.items():
        files.setdefault(paths.get(name) or _to_posix_path(name), FileCoverage()).merge_counts(coverage)
    texts = {path: _read_source_lines(root, path) for path in paths.values() if files[path].has_gap}
    for path, lines in texts.items():
        if path.endswith(".py"):
            _drop_type_checking_blocks(files[path], "\n".join(lines))
    return {
        "coverage": {"files": {path: coverage.to_payload() for path, coverage in sorted(files.items())}},
        "source": {path: {"lines": lines} for path, lines in sorted(texts.items()) if lines},
    }


def combine_payloads(payloads: Sequence[Any], source: InputSource) -> dict[str, Any]:
    """Sum the reports of several test runs, and merge any test case inventories."""
    coverage_by_path: dict[str, FileCoverage] = {}
    sources: dict[str, Any] = {}
    try:
        for payload in payloads:
            sources |= payload.get("source", {})
            for path, file in payload.get("coverage", {"files": {}})["files"].items():
                coverage_by_path.setdefault(path, FileCoverage()).merge_counts(
                    FileCoverage.from_payload(file)
                )
    except AttributeError, KeyError, TypeError, ValueError:
        raise InputError(
            f"{source.name}: coverage or source is malformed in one input. Review each separately to find it."
        ) from None
    rest = inputs.merge_payloads(
        [{**payload, "source": None, "coverage": None} for payload in payloads], source.name
    )
    return {
        **rest,
        "source": sources,
        "coverage": {"files": {p: coverage.to_payload() for p, coverage in coverage_by_path.items()}},
    }


def _parse_report(source: InputSource) -> tuple[dict[str, FileCoverage], list[str]] | None:
    if isinstance(source.json, Mapping) and "files" in source.json:
        return read_coverage_py(source.json, source.name), []
    if source.json is not None or source.path is None or not source.path.is_file():
        return None
    with source.path.open("rb") as file:
        head = file.read(4096)
    if source.suffix == ".xml" or re.match(rb"\W{0,8}<", head):
        return read_cobertura(source.path.read_bytes(), source.name)
    if head.startswith(b"SQLite"):
        raise InputError(
            f"{source.name}: this is coverage.py's own database. Export it with `coverage json`."
        )
    text = read_text(source.path)
    return (read_lcov(text, source.name), []) if re.search(r"(?im)^[ \t]*SF:", text) else None


def _drop_type_checking_blocks(coverage: FileCoverage, text: str) -> None:
    """Remove the gaps in `if t.TYPE_CHECKING:` blocks. coverage.py excludes only two spellings of it."""
    for block in _TYPE_CHECKING.finditer(text):
        first = text.count("\n", 0, block.start()) + 1
        coverage.branches.pop(first, None)
        for line in range(first + 1, first + block[0].count("\n") + 1):
            if coverage.lines.get(line) == 0:
                del coverage.lines[line]


def _to_posix_path(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _resolve_source_paths(
    names: Sequence[str], directories: Sequence[str], root: Path, report: Path | None
) -> dict[str, str]:
    """Map the file names in a report to paths in the repository.

    A report from another machine has that machine's directory as a prefix. Only the prefix that resolves
    the most names is stripped, so that a library's `utils.py` is not mistaken for the project's.
    """
    report_parents = (
        [directory for directory in report.resolve().parents if directory.is_relative_to(root)]
        if report
        else []
    )
    base_directories = list(
        dict.fromkeys(["", *(directory.relative_to(root).as_posix() for directory in report_parents), "src"])
    )

    def iter_path_matches(name: str) -> Iterator[tuple[tuple[str, str], str]]:
        for directory in [*directories, ""]:
            full = _to_posix_path(posixpath.join(_to_posix_path(directory), _to_posix_path(name)))
            parts = full.removeprefix(f"{root.as_posix()}/").split("/")
            is_outside_root = parts[0] in ("", "..") or parts[0].endswith(":")
            for prefix_length in range(1, len(parts)) if is_outside_root else [0]:
                for base_directory in base_directories:
                    path = posixpath.normpath(posixpath.join(base_directory, *parts[prefix_length:]))
                    if not path.startswith("..") and os.path.isfile(root / path):
                        yield ("/".join(parts[:prefix_length]), base_directory), path

    options = {name: dict(reversed(list(iter_path_matches(name)))) for name in names}
    votes = Counter(mapping for matches in options.values() for mapping in reversed(matches))
    best_prefix = next((prefix for (prefix, _), _ in votes.most_common(1)), "")
    allowed = {
        name: [mapping for mapping in reversed(matches) if mapping[0] in ("", best_prefix)]
        for name, matches in options.items()
    }
    return {
        name: options[name][max(mappings, key=votes.__getitem__)]
        for name, mappings in allowed.items()
        if mappings
    }


def _read_source_lines(root: Path, path: str) -> list[str]:
    if (
        is_secret_path(path)
        or Globs.compile_cached(DEFAULT_PATHS).matches_path(path)
        or (root / path).stat().st_size > MAX_BYTES
    ):
        return []
    text = decoded.text if (decoded := decode_text(read_file_under_root(root, path) or b"")) else ""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
