"""Parses LCOV, Cobertura and coverage.py JSON reports into hit counts by file."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from defusedxml import DefusedXmlException, ElementTree
from pydantic import BaseModel

from anvil.engine.errors import InputError, validate_input


@dataclass
class FileCoverage:
    """One file's hit counts. Repeated records of a line or branch are summed."""

    lines: Counter[int] = field(default_factory=Counter)
    branches: dict[int, Counter[tuple[str, str]]] = field(default_factory=dict)
    """For each line, the hit counts by `(branch key, target description)`."""

    def add_branch(self, line: int, key: str, label: str, count: int) -> None:
        self.branches.setdefault(line, Counter())[key, label] += count

    def merge_counts(self, other: FileCoverage) -> None:
        """Add the counts of `other`.

        If a line's branch keys differ, keep the set with more branches taken.
        """
        self.lines.update(other.lines)
        for line, other_counts in other.branches.items():
            current_counts = self.branches.get(line, other_counts)
            if current_counts is not other_counts and current_counts.keys() == other_counts.keys():
                current_counts.update(other_counts)
            self.branches[line] = max(current_counts, other_counts, key=lambda counts: len(+counts))

    @property
    def has_gap(self) -> bool:
        return 0 in self.lines.values() or any(0 in counts.values() for counts in self.branches.values())

    @classmethod
    def from_payload(cls, payload: Mapping[str, Any]) -> FileCoverage:
        coverage = cls(Counter({int(line): int(count) for line, count in payload.get("lines", {}).items()}))
        for line, counts in payload.get("branches", {}).items():
            labels = iter(payload.get("labels", {}).get(line, ()))
            for branch, count in enumerate(counts):
                coverage.add_branch(int(line), str(branch), next(labels, ""), count)
        return coverage

    def to_payload(self) -> dict[str, Any]:
        branches = {line: counts for line, counts in sorted(self.branches.items()) if line > 0}
        return {
            "lines": {str(line): count for line, count in sorted(self.lines.items()) if line > 0},
            "branches": {str(line): list(counts.values()) for line, counts in branches.items()},
            "labels": {str(line): [label for _, label in counts] for line, counts in branches.items()},
        }


def _parse_hit_count(text: str) -> int:
    """Parse a count. `-` means that the block never ran, and gcov counters can overflow to negative."""
    return 0 if text.strip() == "-" else abs(int(float(text)))


def read_lcov(text: str, source: str) -> dict[str, FileCoverage]:
    files: dict[str, FileCoverage] = {}
    current = None
    for number, line in enumerate(text.split("\n"), 1):
        tag, _, rest = line.strip().partition(":")
        tag = tag.upper()
        if tag == "SF":
            current = files.setdefault(rest.strip(), FileCoverage())
        elif tag == "END_OF_RECORD":
            current = None
        elif tag in ("DA", "BRDA"):
            if current is None:
                raise InputError(
                    f"{source}: line {number}: {tag} is outside any SF record. Regenerate the report."
                )
            try:
                _add_lcov_record(current, tag, rest.split(","))
            except ValueError, OverflowError:
                raise InputError(
                    f"{source}: line {number}: not a valid {tag} record. Regenerate the report."
                ) from None
    if current is not None:
        raise InputError(
            f"{source}: the file is truncated: the last end_of_record is missing. Regenerate the report."
        )
    return files


def _add_lcov_record(coverage: FileCoverage, tag: str, fields: list[str]) -> None:
    if tag == "DA":
        line, count, *_ = fields
        coverage.lines[int(line)] += _parse_hit_count(count)
        return
    line, block, *branch_fields, count = fields
    branch = ",".join(branch_fields)
    if not re.search("[eU]", block):  # lcov marks exception branches `e` and unreachable ones `U`.
        coverage.add_branch(
            int(line), f"{block},{branch}", "" if branch.isdigit() else branch, _parse_hit_count(count)
        )


def read_cobertura(data: bytes, source: str) -> tuple[dict[str, FileCoverage], list[str]]:
    """Return the coverage by file name, and the source directories that the names are relative to."""
    try:
        root = ElementTree.fromstring(data)
    except (ElementTree.ParseError, DefusedXmlException, LookupError, ValueError) as error:
        raise InputError(
            f"{source}: not XML that can be read safely ({error}). Regenerate the report."
        ) from None
    if root.tag != "coverage" or root.find("packages") is None:
        raise InputError(f"{source}: this XML has no <coverage><packages>. Write the report as Cobertura.")
    files: dict[str, FileCoverage] = {}
    for class_element in root.iter("class"):
        try:
            coverage = files.setdefault(class_element.attrib["filename"], FileCoverage())
            for line in class_element.iterfind("lines/line"):
                _add_cobertura_line(coverage, line.attrib)
        except KeyError, ValueError, OverflowError:
            raise InputError(
                f"{source}: class {class_element.get('name')!r} lacks its filename, "
                "or a line's number or hits. "
                "Regenerate the report."
            ) from None
    return files, [directory.text.strip() for directory in root.iterfind("sources/source") if directory.text]


def _add_cobertura_line(coverage: FileCoverage, line: dict[str, str]) -> None:
    """Add one `<line>`. Cobertura records only how many branches were taken, so those are numbered first."""
    number = int(line["number"])
    coverage.lines[number] += _parse_hit_count(line["hits"])
    if ratio := re.search(r"\((\d{1,4})/(\d{1,4})\)", line.get("condition-coverage", "")):
        missing = iter(line.get("missing-branches", "").split(","))
        for branch in range(int(ratio[2])):
            is_taken = branch < int(ratio[1])
            key = str(len(coverage.branches.get(number, ())))
            coverage.add_branch(
                number, key, "" if is_taken else _describe_branch_target(next(missing, "")), is_taken
            )


def _describe_branch_target(target: str) -> str:
    return target and (f"jump to line {target}" if target.isdigit() else "leave the function")


class _PythonFile(BaseModel):
    executed_lines: list[int]
    missing_lines: list[int]
    executed_branches: list[tuple[int, int]] = []
    missing_branches: list[tuple[int, int]] = []


class _PythonReport(BaseModel):
    files: dict[str, _PythonFile]


def read_coverage_py(report: Any, source: str) -> dict[str, FileCoverage]:
    files = {}
    for name, file in validate_input(_PythonReport, report, source).files.items():
        coverage = files[name] = FileCoverage(
            Counter(dict.fromkeys(file.missing_lines, 0) | dict.fromkeys(file.executed_lines, 1))
        )
        arcs = dict.fromkeys(file.missing_branches, 0) | dict.fromkeys(file.executed_branches, 1)
        for (line, target), count in sorted(arcs.items()):
            coverage.add_branch(line, str(target), _describe_branch_target(str(target)), count)
    return files
