"""The data, charts, tables and widget of the `loop` notebook, and the bundled example project."""

import atexit
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from anvil.api.loops import aloop
from anvil.engine.errors import InputError, validate_input
from anvil.engine.specs import REPLAY
from anvil.engine.text import format_count
from anvil.filesystem import PathLike, get_bundled_directory
from anvil.fix_loop.api import load_loops
from anvil.fix_loop.progress import format_reviewer_mix
from anvil.fix_loop.records import Loop
from anvil.pipeline.setup import open_store, open_user_settings
from anvil.pipeline.sync import run_blocking
from anvil.reporting.html import View, note, render_definition_list, stack
from anvil.reporting.loop_pages import render_findings_table, render_rounds_table
from anvil.reporting.loop_summary import format_next_steps, format_outcome
from anvil.reporting.pages import render_calls
from anvil.sources.files import read_json
from anvil.sources.git import Repository
from anvil.store.transcripts import register_store
lazy from anvil.lab.charts.loop import plot_contributions, plot_cost_curves, plot_findings_by_round
lazy from anvil.lab.widgets.loop import build_loop_subset_widget, render_single_pass_misses
lazy from anvil.reporting.loop_metrics import (
    build_report_data,
    format_conclusion,
    render_contribution_tables,
    render_marginal_gains,
)

__all__ = [
    "LoopSelection",
    "build_loop_subset_widget",
    "build_report_data",
    "example_project",
    "format_conclusion",
    "plot_contributions",
    "plot_cost_curves",
    "plot_findings_by_round",
    "render_calls",
    "render_contribution_tables",
    "render_findings_table",
    "render_marginal_gains",
    "render_rounds_table",
    "render_single_pass_misses",
    "select_loops",
]

_TEST_COMMAND = shlex.join([sys.executable, "-S", "-m", "unittest"])
_EXAMPLE_NOTE = (
    "This is a bundled example: a real loop, with real commits and tests, on model-written replies whose "
    "tokens are estimated. One model wrote the project, its defects and every reply, and left one fix "
    "partial on purpose. It shows how to read a loop, and is no evidence about reviewers. "
    "To see your own, set the parameter repo."
)


@dataclass(frozen=True)
class LoopSelection:
    """The loops that the notebook shows, oldest first."""

    loops: list[Loop]
    notes: tuple[str, ...] = ()

    @property
    def latest(self) -> Loop:
        return self.loops[-1]

    def render_overview(self) -> View:
        """Render the parameters, outcome and warnings of the latest loop."""
        loop = self.latest
        return stack(
            render_definition_list(
                {
                    "Target": loop.place.name,
                    "Reviewers": format_reviewer_mix(loop),
                    "Protocol": loop.parameters.protocol,
                }
                | {"Mode": "fixing" if loop.parameters.applies_fixes else "read-only"}
            ),
            note(format_outcome(loop), "note" if loop.status == "complete" else "warning"),
            *map(note, [*loop.warnings, *loop.problems, *format_next_steps(loop), *self.notes]),
        )


def select_loops(
    run: PathLike | Sequence[PathLike] | None = None,
    repo: PathLike | None = None,
    *,
    model: str | Sequence[str] | None = None,
    target: str | None = None,
    args: str = "",
) -> LoopSelection:
    """Load stored loops, run a new read-only loop, or, with no argument, replay the bundled example.

    `run` is an id, "latest", "all", a saved JSON file, or a list of these. `model`, `target` and `args` start
    a new loop. InputError is raised if the arguments conflict or no loop finished a round.
    """
    arguments = {"model": model, "target": target}
    options: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    if options or args:
        if run is not None:
            raise InputError("run: a stored loop is not run again, so leave out model, target and args.")
        if "model" not in options:
            raise InputError("model: name one to run a loop here, or give only repo to show a stored one.")
        loops = [run_blocking(aloop(args, preset="readonly", repo=repo, progress=False, **options)).loop]
    elif run is None and repo is None:
        return LoopSelection([_run_example_loop()], (_EXAMPLE_NOTE,))
    else:
        names = run if isinstance(run, Sequence) and not isinstance(run, str) else [run or "latest"]
        loops = [loop for name in names for loop in _load_stored_loops(os.fspath(name), repo)]
    loops = sorted({loop.id: loop for loop in loops}.values(), key=lambda loop: loop.created)
    usable = [loop for loop in loops if any(round.flag for round in loop.rounds)]
    if not usable:
        raise InputError(
            " ".join(
                ["No loop finished a round, so there is nothing to show.", *(x.reason for x in loops[-1:])]
            )
        )
    # Rounds of fixing and read-only loops are not comparable. A rerun replays the same replies, so counting
    # it again would narrow the intervals without adding data.
    same_mode = [
        loop for loop in usable if loop.parameters.applies_fixes == usable[-1].parameters.applies_fixes
    ]
    latest = {(loop.key, loop.rounds[0].start): loop.id for loop in same_mode}
    distinct = [loop for loop in same_mode if loop.id in latest.values()]
    notes = []
    if len(distinct) > 1:
        notes.append(f"That is the latest of {len(distinct):,} loops. The section on cost pools them all.")
    if omitted_count := len(loops) - len(distinct):
        mode = "was read-only" if usable[-1].parameters.applies_fixes else "was fixing"
        notes.append(
            f"Left out: {format_count(omitted_count, 'loop')} that repeated another, {mode} or "
            f"finished no round."
        )
    return LoopSelection(distinct, tuple(notes))


def _load_stored_loops(name: str, repo: PathLike | None) -> list[Loop]:
    if not name.lower().endswith(".json"):
        loops = load_loops(name, repo=repo)
        with open_store(repo, open_user_settings(repo)) as store:
            for loop in loops:
                register_store(loop.id, store)
        return loops
    saved = read_json(name)
    if not isinstance(saved, dict) or "loop" not in saved:
        raise InputError(f"{name}: this is not a loop. Save one with `anvil loop --format json`.")
    return [validate_input(Loop, saved["loop"], name)]


def example_project(directory: PathLike) -> str:
    """Create the bundled example repository, in which a loop runs without an API key.

    Args:
        directory: Where to create the repository. It must not exist.

    Returns:
        The model spec that replays the recorded replies of the example's loop.

    Raises:
        InputError: `directory` exists already.

    Example:
        >>> from anvil.lab.loops import example_project
        >>> example_project("lending").startswith("replay:")
        True
    """
    fixtures = get_bundled_directory("fixtures") / "loop"
    try:
        Path(directory).mkdir(parents=True)
    except FileExistsError:
        raise InputError(f"{directory} exists already. Name a new directory.") from None
    git = Repository(Path(directory).resolve()).run_command
    git("init", "--quiet", "--initial-branch=main")
    git_config = {"user.name": "anvil", "user.email": "anvil@example.invalid", "commit.gpgSign": "false"}
    for key, value in (git_config | {"core.hooksPath": ".git/hooks", "core.autocrlf": "false"}).items():
        git("config", key, value)
    for patch, branch, commit_subject in (
        ("base", "main", "Lend books"),
        ("change", "fines", "Add fines and renewals"),
    ):
        git("checkout", "--quiet", "-B", branch)
        git("apply", "--index", str(fixtures / f"{patch}.diff"))
        git("commit", "--quiet", "--message", commit_subject)
    return f"{REPLAY}{fixtures / 'replies.jsonl'}"


def _run_example_loop() -> Loop:
    temp_directory = mkdtemp()  # Later cells read the transcripts from its store.
    atexit.register(shutil.rmtree, temp_directory, ignore_errors=True)
    model = example_project(repo := Path(temp_directory, "lending"))
    # The current project's settings must not apply to the example.
    settings: dict[str, Any] = {
        "model": model,
        "verifier": model,
        "config": os.devnull,
        "store": temp_directory,
    }
    coroutine = aloop(
        "4 agents", preset="engine", repo=repo, verify_cmd=_TEST_COMMAND, progress=False, **settings
    )
    return run_blocking(coroutine).loop
