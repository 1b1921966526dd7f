"""Builders of small data sets, and the location of the public ones."""

import json
from pathlib import Path

import pytest

PUBLIC_DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_public = pytest.mark.skipif(
    not (PUBLIC_DATA_DIRECTORY / "martian").is_dir(),
    reason=f"NOT TESTED: Martian and AACR are not in {PUBLIC_DATA_DIRECTORY}",
)

TRUE_POSITIVE_MESSAGE = "Dividing by the count fails when the list is empty."
FALSE_POSITIVE_MESSAGE = "The name of this total is unclear."


def make_diff(path):
    lines = [
        "def mean(values):",
        "    total = sum(values)",
        *["    pass"] * 6,
        "    return total / len(values)",
    ]
    return f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,9 @@\n" + "".join(f"+{line}\n" for line in lines)


def make_case(number, **overrides):
    path = f"m{number}.py"
    defect = {"path": path, "start": 9, "description": "An empty list divides by zero."}
    return {"id": f"case-{number}", "input": {"diff": make_diff(path)}, "defects": [defect], **overrides}


def make_true_positive(number, **overrides):
    quote = "return total / len(values)"
    return {
        "path": f"m{number}.py",
        "quote": quote,
        "severity": "high",
        "message": TRUE_POSITIVE_MESSAGE,
        **overrides,
    }


def make_false_positive(number, **overrides):
    return {
        "path": f"m{number}.py",
        "quote": "total = sum(values)",
        "severity": "low",
        "message": FALSE_POSITIVE_MESSAGE,
        **overrides,
    }


def write_cases(directory, cases):
    directory.mkdir(exist_ok=True)
    (directory / "cases.jsonl").write_text("".join(json.dumps(item) + "\n" for item in cases))
    return directory
