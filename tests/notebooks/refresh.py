"""Run notebooks, and save them as they are committed: `python -m tests.notebooks.refresh [NAME]...`."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
CHECKED = "nbval-check-output"
METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}


def refresh_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata = nbformat.from_dict(METADATA)
    with tempfile.TemporaryDirectory() as directory:
        NotebookClient(notebook, resources={"metadata": {"path": directory}}).execute()
    notebook.metadata = nbformat.from_dict(METADATA)
    for number, cell in enumerate(notebook.cells):
        tags = cell.metadata.get("tags", [])
        cell.id, cell.metadata = f"{path.stem}-{number}", {"tags": tags} if tags else {}
        if cell.cell_type == "code" and CHECKED not in tags:
            cell.outputs, cell.execution_count = [], None
        for output in cell.get("outputs", []):
            if "data" in output:
                output.data, output.metadata = {"text/plain": output.data["text/plain"]}, {}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")):
        refresh_notebook(NOTEBOOKS / f"{name}.ipynb")
