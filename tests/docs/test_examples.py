"""The manual's Python and shell examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anvil
from tests.docs.pages import DOCS_DIRECTORY, PAGES, extract_examples, get_relative_path
from tests.support.model_server import build_verdicts

TUTORIAL = DOCS_DIRECTORY / "tutorial.md"
PAGES_WITH_EXAMPLES = [page for page in PAGES if extract_examples(page.read_text()) and page != TUTORIAL]


@pytest.fixture
def run_examples(monkeypatch):
    """Return a function that runs the examples of a Markdown text in order, in one shared namespace."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "__main__"}

    def run_examples(markdown):
        for language, code in extract_examples(markdown):
            if language == "python":
                exec(code, namespace)
            else:
                result = subprocess.run(
                    ["bash", "-euo", "pipefail", "-c", code], capture_output=True, text=True
                )
                assert result.returncode == 0, f"{code}\n{result.stdout[-500:]}\n{result.stderr[-1500:]}"

    return run_examples


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_relative_path)
def test_page_examples_run_in_order(page, run_examples):
    run_examples(page.read_text())


def test_tutorial_produces_a_calibration_that_filters_findings(run_examples, repo, server, monkeypatch):
    for index in range(21):
        repo.commit({f"part{index}.py": f"mean = total / count\nlog(mean, {index})\n"})

    def generate_reply(request):
        if request.is_verifier:
            return build_verdicts(request, "unclear")
        common_fields = {"path": re.search(r"part\d+\.py", request.user)[0], "severity": "high"}
        true_positive = {"quote": "total / count", "message": "It divides by zero.", "confidence": 0.9}
        false_positive = {"quote": "log(mean,", "message": "Logging may be slow.", "confidence": 0.2}
        return {"findings": [common_fields | true_positive, common_fields | false_positive]}

    server.script = generate_reply
    monkeypatch.setenv("ANVIL_MODEL", "openai-chat:scripted")
    monkeypatch.chdir(repo)
    review_steps, calibration_steps = TUTORIAL.read_text().split("## 4. Calibrate")
    run_examples(review_steps)
    widget = anvil.label()
    for _ in range(40):
        widget.buttons["right" if "divides" in widget.page.value else "wrong"].click()
    run_examples(calibration_steps)
    assert anvil.review("HEAD").kept == []
    calibrated_run = anvil.review("HEAD", calibration="calibration.json")
    assert [finding.quote for finding in calibrated_run.kept] == ["total / count"]
