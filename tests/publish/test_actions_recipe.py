import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.github_server import URL
from tests.support.model_server import make_reviewer_script
from tests.support.publishing import CHARGE, validate_sarif_run

PAGE = Path(__file__).parents[2] / "docs" / "github-actions.md"
[WORKFLOW] = re.findall(r"(?ms)^```yaml\n(.*?)^```", PAGE.read_text())


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_documented_workflow_passes_actionlint():
    def run_actionlint(text):
        return subprocess.run(["actionlint", "-"], input=text, capture_output=True, text=True)

    assert (result := run_actionlint(WORKFLOW)).returncode == 0, result.stdout
    assert run_actionlint(WORKFLOW.replace("github.token", "github.tokn")).returncode == 1


def test_documented_workflow_command_posts_and_writes_sarif(github_server, server, cli):
    [step] = [s for s in yaml.safe_load(WORKFLOW)["jobs"]["review"]["steps"] if s.get("name") == "Review"]
    server.script = make_reviewer_script(CHARGE)
    result = cli(*shlex.split(step["run"].partition(" > ")[0].replace("$PULL", URL))[1:])
    assert (
        result.status == 0
        and len(validate_sarif_run(result.json)["results"]) == len(github_server.posted) == 1
    )
