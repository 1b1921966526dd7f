"""Planning, anchoring, reviewing and starting up, from Python and from the command line."""

import difflib
import json
import os
import random
import sys
import sysconfig
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from unittest import mock

from unidiff import PatchSet

import anvil
from anvil.pipeline.external_findings import anchor_findings
from benchmarks.harness import ANVIL, Measurement, measure_command_seconds, measure_scaling, measure_seconds
from tests.support.model_server import ModelServer, build_verdicts

MODEL = "openai-chat:scripted"


def generate_diff(line_count: int) -> str:
    """Generate a diff of about `line_count` lines by editing blocks of the standard library's source."""
    rng, patch = random.Random(0), []
    library = Path(sysconfig.get_path("stdlib"))
    files = [file for file in sorted(library.rglob("*.py")) if "site-packages" not in file.parts]
    for file in rng.sample(files, len(files)):
        after = file.read_text(errors="replace").split("\n")[:1500]
        blocks = [after[start : start + 20] for start in range(0, len(after), 20)]
        before = [
            line for block in blocks for line in rng.choice([block, block, [], [f"{x} # old" for x in block]])
        ]
        path = file.relative_to(library).as_posix()
        patch += difflib.unified_diff(before, after, f"a/{path}", f"b/{path}", lineterm="")
        if len(patch) >= line_count:
            break
    return "\n".join(patch) + "\n"


def sample_findings(diff: str, finding_count: int) -> list[dict[str, object]]:
    rows = [
        (path, row)
        for path, document in anvil.plan(input=diff).subject.documents.items()
        for row in document.rows
        if row.mark == "+" and row.text.strip()
    ]
    return [
        {"path": path, "quote": row.text, "line": row.new, "severity": "low", "message": f"Concern {n}."}
        for n, (path, row) in enumerate(random.Random(1).choices(rows, k=finding_count))
    ]


def find_by_sliding_window(lines: list[str], quote: str) -> list[int]:
    """The naive baseline: compare `quote` with every window of the normalised `lines`."""
    quote_lines = [line.strip() for line in quote.split("\n")]
    return [index for index in range(len(lines)) if lines[index : index + len(quote_lines)] == quote_lines]


def _measure_planning(small_diff: str, large_diff: str) -> Iterator[Measurement]:
    def build_prompts(diff: str) -> object:
        planned = anvil.plan(input=diff)
        return [planned.build_review_prompt(bundle) for bundle in planned.bundles]

    anvil_seconds, unidiff_seconds = (
        measure_seconds(lambda: build_prompts(large_diff)),
        measure_seconds(lambda: PatchSet(large_diff)),
    )
    detail = f"{anvil_seconds:.2f} s with masking and prompts; unidiff {unidiff_seconds:.2f} s"
    yield Measurement(
        "Planning 100,000 lines, over unidiff's parse",
        anvil_seconds / unidiff_seconds,
        "x",
        at_most=3,
        detail=detail,
    )
    yield from measure_scaling(
        "Planning", lambda: build_prompts(small_diff), lambda: build_prompts(large_diff)
    )


def _measure_anchoring(small_diff: str, large_diff: str) -> Iterator[Measurement]:
    small_findings, large_findings = sample_findings(small_diff, 1000), sample_findings(large_diff, 10_000)
    lines = [line[1:].strip() for line in large_diff.split("\n")]
    scan_seconds = (
        measure_seconds(
            lambda: [find_by_sliding_window(lines, str(q["quote"])) for q in large_findings[:100]]
        )
        * 100
    )
    anvil_seconds = measure_seconds(lambda: anvil.anchor(input=large_diff, findings=large_findings))
    detail = f"{anvil_seconds:.2f} s with planning; the scan {scan_seconds:.0f} s, from its first 100 quotes"
    yield Measurement(
        "Anchoring 10,000 quotes, against a sliding window",
        scan_seconds / anvil_seconds,
        "x faster",
        at_least=50,
        detail=detail,
    )
    plan = anvil.plan(input=large_diff)
    absent = [q | {"quote": f"{q['quote']} absent()"} for q in large_findings]
    anvil_seconds = measure_seconds(lambda: anchor_findings(plan, absent), repeats=1)
    yield Measurement(
        "Refusing 10,000 quotes that stand in no file",
        scan_seconds / anvil_seconds,
        "x faster",
        at_least=50,
        detail=f"{anvil_seconds:.2f} s",
    )
    yield from measure_scaling(
        "Submitting findings",
        lambda: anvil.submit(input=small_diff, findings=small_findings),
        lambda: anvil.submit(input=large_diff, findings=large_findings),
    )


def _measure_commands(small_diff: str, large_diff: str) -> Iterator[Measurement]:
    anvil_seconds = measure_command_seconds(ANVIL, "--help", repeats=5)
    import_seconds = measure_command_seconds(sys.executable, "-c", "import pydantic, polars", repeats=5)
    yield Measurement(
        "`anvil --help`, over importing pydantic and polars",
        anvil_seconds / import_seconds,
        "x",
        1,
        detail=f"{anvil_seconds:.3f} s",
    )
    yield Measurement("`anvil domains`", measure_command_seconds(ANVIL, "domains"), "s")
    repeat = count()
    for name, diff in (("500", generate_diff(500)), ("10,000", small_diff), ("100,000", large_diff)):
        Path("change.diff").write_text(diff)
        findings = sample_findings(diff, diff.count("\n") // 100)
        Path("findings.json").write_text(json.dumps({"findings": findings}))
        input_arguments = ("--input", "change.diff")
        times = {
            command: measure_command_seconds(ANVIL, command, *input_arguments, *flags, repeats=2)
            for command, *flags in (
                ["plan"],
                ["anchor", "--findings=findings.json"],
                ["submit", "--findings=findings.json"],
                ["review"],
            )
        }

        def build_reply(request, findings=findings):
            if request.is_verifier:
                return build_verdicts(request)
            paths = {line[3:] for line in request.user.split("\n") if line.startswith("## ")}
            return {"findings": [finding for finding in findings if finding["path"] in paths]}

        with ModelServer(build_reply) as server, mock.patch.dict(os.environ, server.environment):
            command = (ANVIL, "review", *input_arguments, "--model", MODEL)
            uncached_seconds = measure_seconds(
                lambda c=command: measure_command_seconds(*c, f"--repeat={next(repeat)}", repeats=1), 2
            )
            times["rerun"] = measure_command_seconds(*command, f"--repeat={next(repeat) - 1}", repeats=2)
        detail = "; ".join(f"{label} {duration:.2f} s" for label, duration in times.items())
        yield Measurement(
            f"`anvil review` of {name} lines, with a model that answers at once",
            uncached_seconds,
            "s",
            detail=detail,
        )


def measure() -> Iterator[Measurement]:
    small_diff, large_diff = generate_diff(10_000), generate_diff(100_000)
    for measure_stage in (_measure_planning, _measure_anchoring, _measure_commands):
        yield from measure_stage(small_diff, large_diff)
