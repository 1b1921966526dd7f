"""Widget latency against a full recomputation, and the time to render a run, at 10,000 findings.

Redoing the analysis is the experiment with every reply cached, its scoring, and its statistics.
A response is the kernel's work for one action, until the widget holds its new HTML.
"""

import contextlib
import io
import os
import random
import re
from collections.abc import Callable, Iterator
from itertools import count
from unittest import mock

import anvil
from anvil.evaluation.statistics import compute_intervals
from anvil.lab.tuning.session import Tuning
from anvil.lab.widgets.editor import Editor
from anvil.lab.widgets.labelling import Labeller
from anvil.reporting.terminal import print_run
from benchmarks.harness import ANVIL, Measurement, measure_command_seconds, measure_scaling, measure_seconds
from tests.support.model_server import ModelServer
from tests.support.repos import build_new_files_diff

MODEL = "openai-chat:scripted"
CASES, FINDINGS_EACH = 500, 20


def make_case(number: int) -> dict:
    path = f"module_{number}.{'py' if number % 2 else 'go'}"
    text = "".join(f"value_{line} = compute({number}, {line})\n" for line in range(1, 5 * FINDINGS_EACH + 1))
    lines = random.Random(number).sample(range(5, 5 * FINDINGS_EACH + 1, 5), FINDINGS_EACH // 2)
    defects = [{"path": path, "start": n, "end": n, "description": f"value_{n} overflows."} for n in lines]
    return {"id": f"case-{number}", "input": {"diff": build_new_files_diff({path: text})}, "defects": defects}


def respond_to_request(request):
    rng = random.Random(request.user)
    if request.is_verifier:
        verdicts = rng.choices(("confirmed", "refuted", "unclear"), (3, 1, 1), k=request.findings)
        return {"verdicts": [{"finding": n, "verdict": verdict} for n, verdict in enumerate(verdicts, 1)]}
    common_fields = {
        "path": re.search(r"## (\S+)", request.user)[1],
        "severity": "medium",
        "rule": "boundaries",
    }
    return {
        "findings": [
            common_fields
            | {"quote": quote, "message": f"{quote.split()[0]} overflows.", "confidence": rng.random()}
            for quote in re.findall(r"value_\d*[05] = .*", request.user)
        ]
    }


def measure() -> Iterator[Measurement]:
    with ModelServer(respond_to_request) as server, mock.patch.dict(os.environ, server.environment):
        yield from measure_widget_latency(anvil.Dataset([make_case(number) for number in range(CASES)]))
    yield from measure_run_rendering()


def measure_widget_latency(data: anvil.Dataset) -> Iterator[Measurement]:
    def run_analysis():
        results = anvil.experiment(data, MODEL, progress=False)
        compute_intervals(results.reviews)
        return results

    results = run_analysis()
    assert len(results.findings) == CASES * FINDINGS_EACH
    analysis_seconds, turn = measure_seconds(run_analysis, 2), count()

    def measure_action(description: str, action: Callable[[], object]) -> Measurement:
        elapsed = measure_seconds(action, 5)
        return Measurement(
            f"{description}, over redoing the analysis",
            elapsed / analysis_seconds,
            "x",
            0.1,
            detail=f"{elapsed * 1000:.0f} ms, {analysis_seconds:.1f} s",
        )

    labeller = Labeller([(key[1], run, f) for key, run in results.runs.items() for f in run.findings])
    yield measure_action("Saving a label", labeller.buttons["right"].click)
    yield measure_action("Undoing a label", labeller.buttons["undo"].click)

    # Hold out very few groups, so that the editor works on almost all findings.
    editor = Editor(Tuning(data, model=MODEL, held_out=0.01))
    for part, description in (("The reviewer's prompt", "Editing a prompt"), ("python", "Editing a rule")):
        editor.part.value = part
        yield measure_action(
            description, lambda: setattr(editor.text, "value", f"{editor.text.value} Mind case {next(turn)}.")
        )
        assert "The edit touches" in editor.preview.value


def measure_run_rendering() -> Iterator[Measurement]:
    def review_conflict_markers(size: int):
        files = {
            f"f{n}.py": "".join(f"<<<<<<< side{i}\nx = 1\n" for i in range(10)) for n in range(size // 10)
        }
        return anvil.review(input=build_new_files_diff(files))

    def render_run(run) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            print_run(run)
        run._repr_html_(), run.frame()

    small, large = review_conflict_markers(1_000), review_conflict_markers(10_000)
    yield from measure_scaling(
        "A run as text, HTML and a frame", lambda: render_run(small), lambda: render_run(large)
    )
    example = measure_command_seconds(ANVIL, "report", "review")
    yield Measurement("`anvil report review`, the bundled example", example, "s")
    stored = measure_command_seconds(ANVIL, "report", "review", "-p", "run", large.id)
    yield Measurement("`anvil report review`, a stored run of 10,000 findings", stored, "s")
    yield Measurement("`anvil report`, all seven", measure_command_seconds(ANVIL, "report", repeats=1), "s")
