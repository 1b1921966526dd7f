"""Benchmarks the time from an input file to a plan, and how it scales with ten times the rows."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import openpyxl

import anvil
from anvil.engine.limits import MAX_FILE_BYTES
from benchmarks.harness import Measurement, measure_in_subprocess, measure_scaling, measure_seconds

ROWS = 1000


def _generate_issue_rows(row_count: int) -> list[list[str]]:
    header = ["Issue key", "Summary", "Issue Type", "Status", "Created", "Inward issue link (Blocks)"]
    body = [
        [f"A-{n}", f"Export {n} is slow", "Task", "To Do", "02/Jan/26 9:00 AM", f"A-{n - 1}" if n else ""]
        for n in range(row_count)
    ]
    return [header, *body]


def _write_text_file(name: str, text: str) -> Path:
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def _write_jira_csv(row_count: int) -> Path:
    return _write_text_file(
        f"jira-{row_count}.csv", "\n".join(map(",".join, _generate_issue_rows(row_count)))
    )


def _write_jira_workbook(row_count: int) -> Path:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in _generate_issue_rows(row_count):
        sheet.append(row)
    book.save(path := Path(f"jira-{row_count}.xlsx"))
    return path


def _write_mlflow_csv(row_count: int) -> Path:
    runs = (f"r{n},FINISHED,0.{n + 1},1.{n},0.001,r0" for n in range(row_count))
    header = "run_id,status,metrics.auc,metrics.loss,params.lr,tags.baseline_run_id"
    return _write_text_file(f"runs-{row_count}.csv", "\n".join([header, *runs]))


def _write_transcript(row_count: int) -> Path:
    times = (f"{n // 3600:02}:{n // 60 % 60:02}:{n % 60:02}" for n in range(row_count))
    cues = (f"{t}.000 --> {t}.900\nP{n % 2}: Export {n} is slow." for n, t in enumerate(times))
    return _write_text_file(f"call-{row_count}.vtt", "\n\n".join(["WEBVTT", *cues]))


def _write_lcov_report(row_count: int) -> Path:
    """Write a report on files of 100 lines, in which every tenth line is uncovered."""
    hits = "".join(f"DA:{line},{line % 10}\n" for line in range(1, 101))
    names = [_write_text_file(f"m{n}.py", "total += price\n" * 100) for n in range(row_count // 10)]
    return _write_text_file(
        f"{row_count}.info", "".join(f"SF:{name}\n{hits}end_of_record\n" for name in names)
    )


def _write_design_tokens(row_count: int) -> Path:
    chain = {f"c{n}": {"$value": f"{{color.c{n - 1}}}" if n else "#06c"} for n in range(row_count)}
    return _write_text_file(f"{row_count}.tokens", json.dumps({"color": {"$type": "color", **chain}}))


def _write_documented_project(row_count: int) -> Path:
    """Write a package and its documentation, with ten functions per module and page."""
    for directory in ("shop", "docs"):
        Path(f"project-{row_count}", directory).mkdir(parents=True)
    _write_text_file(f"project-{row_count}/shop/__init__.py", "")
    for page in range(row_count // 10):
        names = [f"step_{page}_{n}" for n in range(10)]
        code = (f"def {name}(path, retries=3): ..." for name in names)
        text = (f"## {name}\n\nCall `{name}(path)`, as in [the first](p0.md#step_0_0).\n" for name in names)
        _write_text_file(f"project-{row_count}/shop/m{page}.py", "\n".join(code))
        _write_text_file(f"project-{row_count}/docs/p{page}.md", "\n".join(text))
    return Path(f"project-{row_count}")


def _write_dbt_manifest(row_count: int) -> Path:
    nodes = {
        f"model.shop.m{n}": {
            "resource_type": "model",
            "package_name": "shop",
            "original_file_path": f"models/m{n}.sql",
            "depends_on": {"nodes": [f"model.shop.m{n // 2}"] if n else []},
        }
        for n in range(row_count)
    }
    return _write_text_file(
        f"manifest-{row_count}.json",
        json.dumps({"metadata": {"dbt_schema_version": "dbt/manifest/v12.json"}, "nodes": nodes}),
    )


_CASES: list[tuple[str, str, Callable[[int], Path]]] = [
    ("Jira CSV", "project-management", _write_jira_csv),
    ("xlsx", "user-feedback", _write_jira_workbook),
    ("MLflow CSV", "algo-model", _write_mlflow_csv),
    ("WebVTT", "requirement-research", _write_transcript),
    ("LCOV gaps", "tech-test", _write_lcov_report),
    ("design tokens", "ui-visual", _write_design_tokens),
    ("a dbt manifest", "data-engineering", _write_dbt_manifest),
    ("Markdown and Python", "tech-doc", _write_documented_project),
]


def _measure_scaling(kind: str, domain: str, write_input: Callable[[int], Path]) -> Iterator[Measurement]:
    small, large = (
        partial(anvil.plan, domain=domain, input=write_input(row_count)) for row_count in (ROWS, 10 * ROWS)
    )
    return measure_scaling(f"Planning {ROWS:,} rows of {kind}", small, large)


def measure() -> Iterator[Measurement]:
    for case in _CASES:
        yield from measure_in_subprocess(_measure_scaling, *case)
    for kind, path in _write_oversized_files():
        yield Measurement(f"Refusing {kind}", measure_seconds(partial(_assert_input_rejected, path)), "s", 1)


def _write_oversized_files() -> Iterator[tuple[str, Path]]:
    with (huge := Path("huge.csv")).open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    yield "a file past the limit of size", huge
    yield "JSON nested a million deep", _write_text_file("deep.json", "[" * 1_000_000)
    book = openpyxl.Workbook()
    book.worksheets[0]["A1"] = book.worksheets[0]["XFD1048576"] = "id"
    book.save(wide := Path("wide.xlsx"))
    yield "a sheet of 17 billion cells", wide


def _assert_input_rejected(path: Path) -> None:
    try:
        anvil.plan(domain="project-management", input=path)
    except anvil.InputError:
        return
    raise RuntimeError(f"{path} was not refused")
