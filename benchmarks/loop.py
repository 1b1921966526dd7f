"""The loop: reviewers in parallel, and its own time around the models and the tests."""

import os
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import anvil
from anvil.lab.loops import example_project
from anvil.lab.widgets.loop import build_loop_subset_widget
from anvil.reporting import loop_metrics
from benchmarks.harness import ANVIL, Measurement, measure_command_seconds, measure_scaling, measure_seconds
from tests.support.loops import MODEL, VERIFY_COMMAND, ScriptedModel, create_project, make_sum_bug
from tests.support.model_server import ModelServer, make_reviewer_script
from tests.support.repos import Repo, build_new_files_diff

LATENCY = 5


def run_complete_loop(temp_directory: Path, args: str, **options: Any) -> Any:
    """Run one loop with an empty cache, and raise unless it completes."""
    result = anvil.loop(args, store=mkdtemp(dir=temp_directory), progress=False, **options)
    if result.status != "complete":
        raise RuntimeError(result)
    return result


def create_repository(root: Path, files: int) -> Repo:
    repo = Repo(root)
    repo.write({f"lib/p{n // 50}/m{n}.py": f"value_{n} = compute({n})\n" * 100 for n in range(files)})
    return create_project(repo)


def measure_reviewer_scaling(label: str, temp_directory: Path, **options: Any) -> Measurement:
    """Time 8 reviewers against 1. Reproduction is off, because it would slow only the single reviewer."""
    one, eight = (
        measure_seconds(
            partial(run_complete_loop, temp_directory, "skip reproduction", agents=n, **options), 1
        )
        for n in (1, 8)
    )
    return Measurement(label, eight / one, "x", at_most=1.3, detail=f"{one:.1f} s, {eight:.1f} s")


def build_large_loop_runner(temp_directory: Path, server: ModelServer, count: int) -> Callable[[], Any]:
    """Return a function that runs two rounds of two reviewers with `count` findings, ten in each file."""
    lines = [(f"m{n // 10}.py", f"value_{n} = compute({n})") for n in range(count)]
    files = {
        path: "".join(f"{line}\n" for line_path, line in lines if line_path == path) for path in dict(lines)
    }
    script = make_reviewer_script(
        *(
            {"path": path, "quote": line, "severity": "high", "message": f"{line} overflows."}
            for path, line in lines
        )
    )
    change = build_new_files_diff(files)

    def run_two_rounds() -> Any:
        server.script = script
        server.requests.clear()
        return run_complete_loop(temp_directory, "2 rounds, 2 agents", input=change, model=MODEL).loop

    return run_two_rounds


def measure() -> Iterator[Measurement]:
    with TemporaryDirectory() as directory, ModelServer(ScriptedModel(make_sum_bug())) as server:
        os.environ.update(server.environment)
        temp_directory = Path(directory)
        small, large = (
            create_repository(temp_directory / "small", 0),
            create_repository(temp_directory / "large", 2000),
        )
        run_complete_loop(temp_directory, "", repo=small, model=MODEL)  # Warm up the imports.

        server.latency = LATENCY
        yield measure_reviewer_scaling(
            "A round of 8 against a round of 1, a 5 s service", temp_directory, repo=small, model=MODEL
        )
        server.latency = 0
        agent = "cmd:" + shlex.join(["sh", "-c", f"sleep {LATENCY}; echo '{{\"findings\": []}}'"])
        for name, repo in (("4 files", small), ("2,000 files", large)):
            yield measure_reviewer_scaling(
                f"The same with a 5 s agent, {name}", temp_directory, repo=repo, model=agent
            )

        for name, repo in (("4 files", small), ("2,000 files", large)):
            fixing = partial(
                run_complete_loop,
                temp_directory,
                "",
                repo=repo,
                model=MODEL,
                preset="engine",
                verify_cmd=VERIFY_COMMAND,
            )
            yield Measurement(
                f"Review, fix, test, commit and review again, instant model, {name}",
                measure_seconds(fixing, 1),
                "s",
            )
        model = example_project(temp_directory / "example")
        command = (
            ANVIL,
            "loop",
            "4 agents",
            "--repo",
            temp_directory / "example",
            "--model",
            model,
            "--verify-cmd",
            VERIFY_COMMAND,
        )
        yield Measurement(
            "`anvil loop`, the bundled example: 3 rounds, 5 commits",
            measure_command_seconds(*command, repeats=1),
            "s",
        )

        few, many = (build_large_loop_runner(temp_directory, server, count) for count in (200, 2000))
        yield from measure_scaling("Two rounds of 200 findings", few, many)
        loop = many()
        yield Measurement(
            "The notebook's figures, 2,000 findings",
            measure_seconds(partial(loop_metrics.build_report_data, [loop])),
            "s",
        )
        slider = build_loop_subset_widget([loop]).children[0].children[1]
        yield Measurement(
            "The loop widget, 2,000 findings",
            measure_seconds(lambda: setattr(slider, "value", 3 - slider.value)),
            "s",
        )
        yield Measurement(
            "`anvil report loop`",
            measure_command_seconds(ANVIL, "report", "loop", "--out", temp_directory / "out", repeats=1),
            "s",
        )
