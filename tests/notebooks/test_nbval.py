import shutil
import subprocess
import sys

import nbformat
import pytest

from anvil.lab.reports.jobs import NOTEBOOKS as NAMES
from tests.notebooks.refresh import CHECKED, NOTEBOOKS

PATHS = sorted(NOTEBOOKS.glob("*.ipynb"))

# Only the plain text of an output is committed, so that a change of style makes none of them stale.
CONFTEST = """
def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml", "application/vnd.vegalite.v5+json")
"""


def test_every_notebook_is_a_report():
    assert {path.stem for path in PATHS} == set(NAMES)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_notebook_opens_with_its_question_and_parameters_and_commits_its_conclusion(path):
    cells = nbformat.read(path, as_version=4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert cells[0].source.startswith("# ") and cells[0].source.split("\n")[0].endswith("?")
    assert [cell for cell in code if "parameters" in cell.metadata.get("tags", ())] == code[:1]
    assert "nb.start()" in code[1].source
    checked = [cell for cell in code if CHECKED in cell.metadata.get("tags", ())]
    assert [cell for cell in code if cell.outputs] == checked, "Run python -m tests.notebooks.refresh."
    assert all(cell.execution_count for cell in checked), "nbval compares nothing in a cell that never ran."
    assert any("nb.conclude(" in cell.source for cell in checked)
    assert str(NOTEBOOKS.parent) not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_nbval_gets_the_committed_outputs(path, tmp_path):
    """After an intended change to the outputs, run `python -m tests.notebooks.refresh NAME`."""
    shutil.copy(path, ".")
    (tmp_path / "cwd" / "conftest.py").write_text(CONFTEST)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "nbval.plugin", "-q", "-x"]
    result = subprocess.run(
        [*command, "--nbval-lax", "--nbval-current-env", path.name], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
