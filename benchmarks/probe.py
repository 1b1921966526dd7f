"""The probe, the conformance suite and the tier comparison."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import anvil
from anvil.filesystem import get_bundled_directory
from anvil.lab.probing.probe import probe
from anvil.lab.probing.tiers import tiers
from anvil.lab.widgets.probe import build_trial_browser
from anvil.lab.widgets.tiers import build_strategy_browser
from benchmarks.harness import ANVIL, Measurement, measure_command_seconds, measure_scaling, measure_seconds


def generate_diff(files: int) -> str:
    """Return a diff that adds `files` files of 100 lines."""
    return "".join(
        f"--- /dev/null\n+++ b/pkg/m{n}.py\n@@ -0,0 +1,100 @@\n"
        + "".join(f"+value_{n}_{line} = compute(batch, {line})\n" for line in range(100))
        for n in range(files)
    )


def generate_task_cycle(nodes: int) -> dict[str, Any]:
    """Return a project whose tasks form one dependency cycle."""
    tasks = [
        {"id": f"T{n}", "title": f"Carry out step {n} of the move", "dependsOn": [f"T{(n + 1) % nodes}"]}
        for n in range(nodes)
    ]
    return {"tasks": tasks}


def generate_proto_diff(messages: int) -> str:
    """Return a diff in which each message loses one field and has another reindented."""
    body = "".join(
        f" message M{n} {{\n-  string a = 1;\n-  string b = 2;\n+    string a = 1;\n }}\n"
        for n in range(messages)
    )
    return f"--- a/api.proto\n+++ b/api.proto\n@@ -1,{4 * messages} +1,{3 * messages} @@\n{body}"


def measure() -> Iterator[Measurement]:
    yield Measurement("`anvil probe`, every pack's fixtures", measure_command_seconds(ANVIL, "probe"), "s")
    directory = get_bundled_directory("domains") / "code-review"
    yield Measurement(
        "`anvil check-pack`, code-review", measure_command_seconds(ANVIL, "check-pack", directory), "s"
    )
    yield from measure_scaling(
        "Probing a diff of 10,000 lines", *(partial(probe, input=generate_diff(n)) for n in (100, 1000))
    )
    tasks = partial(probe, domain="project-management")
    yield from measure_scaling(
        "Probing a cycle of 1,000 tasks",
        *(partial(tasks, input=generate_task_cycle(n)) for n in (1000, 10_000)),
    )
    checks = (
        partial(anvil.review, input=generate_proto_diff(n), domain="backend-engineering") for n in (500, 5000)
    )
    yield from measure_scaling("Checks on 500 broken proto messages", *checks)

    with TemporaryDirectory() as out:
        for name in ("probe", "tiers"):
            yield Measurement(
                f"`anvil report {name}`", measure_command_seconds(ANVIL, "report", name, "--out", out), "s"
            )

    run_probe = partial(probe, input=generate_diff(100), per_kind=1500)
    yield _measure_widget_latency(
        "probe", build_trial_browser(run_probe()).children[0].children[1], measure_seconds(run_probe, 1)
    )
    result = tiers(runs=[])
    repeat_count = -(-10_000 // len(result.comparisons))
    strategy = (
        build_strategy_browser(
            replace(result, comparisons=list(result.comparisons) * repeat_count), "normalisers"
        )
        .children[0]
        .children[1]
    )
    yield _measure_widget_latency(
        "tiers", strategy, repeat_count * measure_seconds(partial(tiers, runs=[]), 1)
    )


def _measure_widget_latency(name: str, control: Any, analysis_seconds: float) -> Measurement:
    others = [option for option in control.options if option != control.value]
    slowest = max(measure_seconds(partial(setattr, control, "value", option), 1) for option in others)
    label = f"The {name} widget at 10,000 claims, against redoing the analysis"
    return Measurement(label, slowest / analysis_seconds, "x", at_most=0.1)
