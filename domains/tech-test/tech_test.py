"""The tech-test pack: reviews uncovered lines and branches, and test cases with weak assertions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, zip_longest
from typing import Annotated, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveInt

from anvil.engine.gate import DEFAULT_PATHS, Globs
from anvil.engine.text import format_count, join_eliding_middle
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Document,
    Enumeration,
    EvidenceError,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Passage,
    Shape,
    Subject,
    anchor_claim,
)
from anvil.packs.tables import Table, unique

_GENERATED_PATHS = (
    "generated/",
    "__generated__/",
    "*.generated.*",
    "*.gen.*",
    "*_pb2.py",
    "*_pb2_grpc.py",
    "*.pb.go",
)
_SYSTEM_PATHS = (
    "/usr/include/",
    "/usr/lib/",
    "/usr/local/include/",
    "/opt/homebrew/",
    "*.sdk/",
    "*.xctoolchain/",
)
"""gcov measures the standard library's templates along with the code that uses them."""
_WEAK_ASSERTION_KINDS = {"nonnull", "notnull", "notnone", "defined", "truthy", "snapshot"}
_CONTEXT_LINES = 4


class Assertion(Shape):
    kind: str
    target: str = ""

    @property
    def is_weak(self) -> bool:
        return "".join(filter(str.isalpha, self.kind.lower())) in _WEAK_ASSERTION_KINDS


class Case(Shape):
    id: str
    file: str
    name: str = ""
    line: PositiveInt | None = None
    end_line: PositiveInt | None = None
    assertions: list[Assertion] | None = None
    """None if the inventory does not record assertions."""
    deleted: bool = False
    binary: bool = False

    @property
    def is_weak(self) -> bool:
        return self.assertions is not None and all(assertion.is_weak for assertion in self.assertions)

    @property
    def lines(self) -> tuple[int, int] | None:
        return (self.line, max(self.end_line or 0, self.line)) if self.line else None

    @property
    def display_text(self) -> str:
        assertion_list = (
            join_eliding_middle([f"{a.kind}({a.target})" for a in self.assertions or ()]) or "nothing"
        )
        label = f"{self.id} ({self.name})" if self.name else self.id
        return f"Case {label}" + ("" if self.assertions is None else f" asserts {assertion_list}")


class Measured(Shape):
    """One file's coverage, by line number."""

    lines: dict[PositiveInt, NonNegativeInt] = {}
    branches: dict[PositiveInt, list[NonNegativeInt]] = {}
    labels: dict[PositiveInt, list[str]] = {}
    """The target of each branch of a line, if the report has it."""
    deleted: bool = False
    binary: bool = False

    @cached_property
    def uncovered_ranges(self) -> dict[int, tuple[int, int]]:
        """For each uncovered line, the first and last line of its run of uncovered lines."""
        ranges = {}
        for is_covered, group in groupby(sorted(self.lines), key=lambda line: self.lines[line] > 0):
            if not is_covered:
                lines = list(group)
                ranges.update(dict.fromkeys(lines, (lines[0], lines[-1])))
        return ranges

    @property
    def untaken_branches(self) -> list[tuple[int, int]]:
        """Each `(line, branch)` that was never taken, except on lines that are themselves uncovered."""
        covered_line_branches = {
            line: hits for line, hits in self.branches.items() if line not in self.uncovered_ranges
        }
        return [
            (line, branch)
            for line in sorted(covered_line_branches)
            for branch, hits in enumerate(covered_line_branches[line])
            if not hits
        ]

    def describe_branch(self, line: int, branch: int) -> str:
        label = "".join(self.labels.get(line, [])[branch : branch + 1])
        return f"Branch {branch} of line {line}" + (f" ({label})" if label else "")


class Report(Shape):
    files: dict[str, Measured]


class Listing(Shape):
    lines: list[str] = []


class Suite(Input):
    cases: Annotated[list[Case], unique("id")] = []
    coverage: Report = Report(files={})
    source: dict[str, Listing] = {}

    @cached_property
    def cases_by_id(self) -> Table[Case]:
        return Table("case", self.cases)

    def get_file_coverage(self, path: str) -> Measured:
        if path not in self.coverage.files:
            raise Mismatch(f"the coverage report has no file {path!r}")
        return self.coverage.files[path]

    def without(self, secret: Sequence[Candidate]) -> Self:
        paths = {candidate.path for candidate in secret}
        return self.model_validate(
            {
                **self.payload(),
                "source": {path: text for path, text in self.source.items() if path not in paths},
            }
        )


class UncoveredLine(Locator[Suite]):
    fact = "uncovered-line"
    rule = "uncovered-line"
    prompt_description = "No test ran this line. It stands for the uncovered lines that follow it, too."
    path: str
    line: int

    def recompute(self, data: Suite) -> Fact:
        file = data.get_file_coverage(self.path)
        if self.line not in file.uncovered_ranges:
            hits = file.lines.get(self.line)
            raise Mismatch(
                f"line {self.line} " + (f"ran {format_count(hits, 'time')}" if hits else "is not measured")
            )
        last = file.uncovered_ranges[self.line][1]
        file_note = " No line of this file ran." if len(file.uncovered_ranges) == len(file.lines) else ""
        return Fact(
            self.path,
            f"No test runs {_format_line_range(self.line, last)}.{file_note}",
            lines=(self.line, last),
        )

    @classmethod
    def suspects(cls, data: Suite) -> Iterator[Self]:
        for path, file in data.coverage.files.items():
            yield from (
                cls(path=path, line=first) for first, _ in dict.fromkeys(file.uncovered_ranges.values())
            )


class UncoveredBranch(Locator[Suite]):
    fact = "uncovered-branch"
    rule = "uncovered-branch"
    prompt_description = "No test took this branch of the line. Branches count from 0."
    path: str
    line: int
    branch: NonNegativeInt

    def recompute(self, data: Suite) -> Fact:
        file = data.get_file_coverage(self.path)
        if file.branches.get(self.line, [])[self.branch : self.branch + 1] != [0]:
            raise Mismatch(f"line {self.line} has no branch {self.branch}, or a test took it")
        return Fact(
            self.path,
            f"{file.describe_branch(self.line, self.branch)} is never taken.",
            lines=(self.line,) * 2,
        )

    @classmethod
    def suspects(cls, data: Suite) -> Iterator[Self]:
        for path, file in data.coverage.files.items():
            yield from (cls(path=path, line=line, branch=branch) for line, branch in file.untaken_branches)


class CaseExists(Locator[Suite]):
    fact = "case"
    prompt_description = "The file has this test case."
    case_id: str

    def recompute(self, data: Suite) -> Fact:
        case = data.cases_by_id[self.case_id]
        if case.deleted or case.binary:
            raise Mismatch(f"the case {case.id} is not among those reviewed", "no-documents")
        return Fact(case.file, f"{case.display_text}.", lines=case.lines)

    @classmethod
    def suspects(cls, data: Suite) -> Iterator[Self]:
        return (cls(case_id=case.id) for case in data.cases)


class WeakCase(CaseExists):
    fact = "weak-assertion"
    rule = "weak-assertion"
    prompt_description = (
        "The case asserts nothing, or only that a value exists, is truthy or matches a snapshot."
    )

    def recompute(self, data: Suite) -> Fact:
        fact, case = super().recompute(data), data.cases_by_id[self.case_id]
        if not case.is_weak:
            raise Mismatch(f"the case {case.id} is not known to have weak assertions alone")
        return replace(
            fact, statement=f"{case.display_text}: it states no expected value, so a wrong result can pass."
        )


def _format_line_range(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first}-{last}"


class _Gap(NamedTuple):
    lines: tuple[int, int] | None
    name: str
    title: str
    locator: Locator[Suite]
    record: Measured | Case


def _iter_gaps(path: str, file: Measured, cases: Sequence[Case]) -> Iterator[_Gap]:
    for line, (first, last) in file.uncovered_ranges.items():
        title = f"Never run: {_format_line_range(first, last)}" if line == first else ""
        yield _Gap((line, line), f"{line}", title, UncoveredLine(path=path, line=line), file)
    for line, branch in file.untaken_branches:
        locator = UncoveredBranch(path=path, line=line, branch=branch)
        yield _Gap(
            (line, line),
            f"{line}.{branch}",
            f"Never taken: {file.describe_branch(line, branch)}",
            locator,
            file,
        )
    for case in cases:
        yield _Gap(case.lines, f"case:{case.id}", case.display_text, WeakCase(case_id=case.id), case)


def _iter_gap_candidates(
    path: str, gaps: list[_Gap], lines: list[str], part: dict[str, object]
) -> Iterator[Candidate]:
    """Yield a candidate for each gap with its surrounding source lines. No line is repeated."""
    last_listed_line = 0
    for gap, next_gap in zip_longest(gaps, gaps[1:]):
        first, last = gap.lines or (0, -_CONTEXT_LINES)
        start, end = max(first - _CONTEXT_LINES, last_listed_line + 1), last + _CONTEXT_LINES
        if next_gap and next_gap.lines:
            end = max(last, min(end, next_gap.lines[0] - 1))
        passage = Passage(lines[start - 1 : end], start)
        if not (gap.record.deleted or gap.record.binary):
            last_listed_line = max(last_listed_line, end)
        yield Candidate(
            id=f"{path}:{gap.name}",
            path=path,
            title=gap.title if lines else "",
            text=passage.render() if lines else gap.title,
            locator=gap.locator.as_json(),
            binary=gap.record.binary or path.endswith(".snap"),
            deleted=gap.record.deleted,
            part=part,
        )


def list_coverage_gaps(data: Suite) -> Enumeration:
    weak_cases_by_file: dict[str, list[Case]] = {}
    for case in data.cases:
        if case.is_weak:
            weak_cases_by_file.setdefault(case.file, []).append(case)
    candidates: list[Candidate] = []
    documents, paths_without_source, stale_paths = [], [], []
    excluded_globs = Globs.compile_cached(pack.default_paths)
    part: dict[str, object] = {"cases": data.cases, "coverage": data.coverage, "source": data.source}
    for path in data.coverage.files | weak_cases_by_file:
        file, lines = data.coverage.files.get(path, Measured()), data.source.get(path, Listing()).lines
        gaps = sorted(
            _iter_gaps(path, file, weak_cases_by_file.get(path, ())), key=lambda gap: gap.lines or (0, 0)
        )
        candidates += _iter_gap_candidates(path, gaps, lines, part)
        if lines:
            documents.append(Document(path, (Passage(lines),)))
            if max(file.lines, default=0) > len(lines):
                stale_paths.append(path)
        elif any(gap.record is file for gap in gaps) and not excluded_globs.matches_path(path):
            paths_without_source.append(path)
    notes = []
    if paths_without_source:
        notes.append(
            f"There is no source for {join_eliding_middle(paths_without_source)}, so only line "
            f"numbers are shown."
        )
    if stale_paths:
        notes.append(
            f"The report has lines past the end of {join_eliding_middle(stale_paths)}. Measure the "
            f"coverage again."
        )
    return Enumeration(candidates, documents, notes)


def list_hit_counts(subject: Subject, path: str, start: int = 1) -> Iterator[str]:
    if path not in subject.documents or path not in subject.data.coverage.files:
        raise EvidenceError(f"{path} was not measured or may not be read.")
    file: Measured = subject.data.coverage.files[path]
    for line in sorted(file.lines):
        if line >= start:
            yield f"{line}: {file.lines[line]}" + (
                f", branches {file.branches[line]}" if line in file.branches else ""
            )


HITS_TOOL = EvidenceTool(
    list_hit_counts,
    name="hits",
    description="List how often each line of a file ran and each branch was taken, from line `start`.",
    max_items=200,
)


pack = Pack(
    id="tech-test",
    title="Tests and coverage",
    orientation="recall-first",
    format="test-inventory-and-coverage",
    input=Suite,
    convention="tests/inventory.json",
    source=list_coverage_gaps,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, HITS_TOOL],
    locators=[UncoveredLine, UncoveredBranch, CaseExists, WeakCase],
    default_paths=(*DEFAULT_PATHS, *_GENERATED_PATHS, *_SYSTEM_PATHS),
)
