"""`anvil.report`: running the jobs, and writing their files and the index."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Unpack, overload

from anvil.engine.errors import AnvilError, InputError
from anvil.engine.masking import mask_secrets
from anvil.filesystem import PathLike, create_git_ignored_directory, translate_file_errors, write_atomic
from anvil.lab.reports import pages
from anvil.lab.reports.jobs import NOTEBOOKS, Job, plan_jobs
from anvil.lab.reports.kernels import ExecutionResult, NotebookExecutor
from anvil.lab.reports.options import BundledParameters, ParameterGrid, ParameterValue
from anvil.reporting.progress import show_progress_bar
from anvil.reporting.result import RecordList

DEFAULT_OUTPUT_DIRECTORY = Path("reports")

_SUFFIXES = (".ipynb", ".html", ".json")
_MAX_KERNELS = 4


@dataclass(frozen=True)
class Report:
    """One report. NAME.ipynb and NAME.json are in the same directory as its `page`."""

    name: str
    conclusion: str
    page: str
    data: dict[str, Any] = field(repr=False)
    """The content of NAME.json."""


@overload
def report(
    *names: PathLike,
    out: PathLike = ...,
    grid: ParameterGrid | None = ...,
    **parameters: Unpack[BundledParameters],
) -> RecordList[Report]: ...
@overload
def report(
    path: Path,
    /,
    *names: PathLike,
    out: PathLike = ...,
    grid: ParameterGrid | None = ...,
    **parameters: ParameterValue,
) -> RecordList[Report]: ...
def report(
    *names: PathLike,
    out: PathLike = DEFAULT_OUTPUT_DIRECTORY,
    grid: ParameterGrid | None = None,
    **parameters: object,
) -> RecordList[Report]:
    """Run notebooks, and write an HTML page, a JSON file and the executed notebook for each, with an index.

    Args:
        *names: Names of bundled notebooks, or paths of your own. The default is every bundled notebook.
        out: The output directory.
        grid: Several values for each parameter. Each combination makes one report.
        **parameters: Notebook parameters. Each notebook takes those that it declares. Type checkers accept
            the names that bundled notebooks declare, or any name if the first notebook is a `Path`.

    Returns:
        The reports, each with its `conclusion`, its `page` and the `data` of its JSON file.

    Raises:
        InputError: A notebook or parameter is unknown, a value has the wrong type or looks like a key, a
            file that is not a report would be overwritten, or a notebook rejects its input.
        AnvilError: A notebook raised another exception. The other reports are still written.

    Example:
        >>> import anvil
        >>> (report,) = anvil.report("review", domain="architecture")
        >>> report.data["domain"]
        'architecture'
    """
    values_by_name = {name: [value] for name, value in parameters.items()}
    for name, values in (grid or {}).items():
        values_by_name[name] = [values] if isinstance(values, str) else list(values)
    return run_reports(names, values_by_name, Path(out))


def run_reports(
    names: Iterable[PathLike], values_by_name: Mapping[str, Sequence[Any]], out: Path
) -> RecordList[Report]:
    """Run a report for each combination of values. One failure does not stop the other reports."""
    jobs = plan_jobs(names, values_by_name)
    _reject_overwrites(out, jobs)
    executor, reports, failures = NotebookExecutor(), [], []
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_KERNELS))
    try:
        with show_progress_bar(len(jobs), "Running", "notebook") as advance:
            for job, execution in zip(jobs, pool.map(executor.execute_job, jobs), strict=True):
                if execution.error:
                    failures.append(_record_failure(job, execution, out))
                else:
                    reports.append(_write_report(job, execution.notebook, out))
                advance()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        executor.terminate_kernels()
        if reports:
            _write_index(out)
    if failures:
        error_class = (
            InputError if all(isinstance(failure, InputError) for failure in failures) else AnvilError
        )
        notes = [f"The other reports are in {out}."] if reports else []
        raise error_class("\n".join([*map(str, failures), *notes]))
    return RecordList(reports, {"name": str, "conclusion": str, "page": str})


def _reject_overwrites(out: Path, jobs: Iterable[Job]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"out: {out} is a file. Give a directory.")
    for path in [out / "index.html", *(out / (job.name + suffix) for job in jobs for suffix in _SUFFIXES)]:
        if path.exists() and not _is_report_file(path):
            raise InputError(
                f"out: {path} is not a report, and would be overwritten. Choose another directory."
            )


def _is_report_file(path: Path) -> bool:
    return path.is_file() and pages.FORMAT.encode() in path.read_bytes()


def _write_output_file(path: Path, content: Any) -> None:
    text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    with translate_file_errors(f"out: {path}", "Choose another directory."):
        if path.parent == DEFAULT_OUTPUT_DIRECTORY and not DEFAULT_OUTPUT_DIRECTORY.exists():
            create_git_ignored_directory(DEFAULT_OUTPUT_DIRECTORY)
        write_atomic(path, text.encode(errors="replace"))


def _write_notebook(path: Path, job: Job, notebook: dict[str, Any]) -> None:
    notebook["metadata"]["anvil"] = {"format": pages.FORMAT}
    papermill = notebook["metadata"].setdefault("papermill", {})
    papermill.update(input_path=job.notebook.name, output_path=path.name)
    _write_output_file(path, notebook)


def _write_report(job: Job, notebook: dict[str, Any], out: Path) -> Report:
    metadata = {
        "format": pages.FORMAT,
        "name": job.notebook.stem,
        "question": pages.get_first_heading(notebook) or job.name,
        "parameters": job.parameters,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    result: dict[str, Any] = pages.extract_report_data(notebook) | {"notebook": metadata}
    page = out / f"{job.name}.html"
    _write_notebook(page.with_suffix(".ipynb"), job, notebook)
    _write_output_file(page.with_suffix(".json"), result)
    _write_output_file(page, pages.render_report_page(notebook, result, job.defaults | job.parameters))
    return Report(job.name, result.get("conclusion", ""), str(page), result)


def _record_failure(job: Job, execution: ExecutionResult, out: Path) -> AnvilError:
    """Return the error of a failed job, and save its traceback unless the cause is invalid input.

    A previous report of the same name is left in place.
    """
    error_name, message = mask_secrets(execution.error)
    if error_name == "InputError":
        return InputError(f"{job.name}: {message}")
    path = out / f"{job.name}.failed.ipynb"
    _write_notebook(path, job, execution.notebook)
    return AnvilError(f"{job.name}: {error_name}: {message} ({path} has the traceback)")


def _write_index(out: Path) -> None:
    """Write the index of every report in `out`, including those of previous calls."""
    paths = [p for p in sorted(out.glob("*.json")) if _is_report_file(p) and p.with_suffix(".html").exists()]
    reports = {path.stem: json.loads(path.read_bytes()) for path in paths}
    order = [*NOTEBOOKS, *(result["notebook"]["name"] for result in reports.values())]
    ordered = sorted(reports.items(), key=lambda item: order.index(item[1]["notebook"]["name"]))
    _write_output_file(out / "index.html", pages.render_index_page(dict(ordered)))
