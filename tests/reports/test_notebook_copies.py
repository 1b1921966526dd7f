"""`anvil lab` updates the user's copies of the notebooks, and never loses an edit."""

import shutil
from pathlib import Path

import nbformat
import pytest

from anvil.filesystem import get_bundled_directory
from anvil.lab.jupyter import copies
from anvil.lab.reports.jobs import NOTEBOOKS

DIRECTORY = Path("anvil-notebooks")
REVIEW, NEW_REVIEW = DIRECTORY / "review.ipynb", DIRECTORY / "review.new.ipynb"
RELEASE_COPIES = Path(__file__).with_name("notebook-copies-0.1.0.zip")
"""The files that `anvil lab --copy-only` of release 0.1.0 wrote."""


def read_sources(path):
    return [cell.source for cell in nbformat.read(path, as_version=4).cells]


def append_cell(path, source):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(source))
    nbformat.write(notebook, path)


def simulate_run_and_save(path):
    """Make the changes that JupyterLab makes when a notebook is run to its end and saved."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.widgets = {"application/vnd.jupyter.widget-state+json": {"state": {}}}
    notebook.metadata.language_info.version = "3.15.0"
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.update(execution_count=1, outputs=[nbformat.v4.new_output("stream", text="output")])
        cell.metadata.scrolled = True
    nbformat.write(notebook, path)
    append_cell(path, "")


@pytest.fixture
def sync_copies(cli):
    def run_copy_only():
        result = cli("lab", "--copy-only")
        assert result.status == 0, result.err
        return result.out

    return run_copy_only


@pytest.fixture
def publish_version(tmp_path, monkeypatch):
    """A function that simulates an upgrade of anvil which changes review.ipynb."""
    shutil.copytree(get_bundled_directory("notebooks"), tmp_path / "notebooks")
    monkeypatch.setattr(copies, "get_bundled_directory", tmp_path.joinpath)
    return lambda source: append_cell(tmp_path / "notebooks/review.ipynb", source)


def test_unedited_release_copies_are_replaced_even_after_a_run(sync_copies):
    shutil.unpack_archive(RELEASE_COPIES, DIRECTORY)
    simulate_run_and_save(REVIEW)
    assert f"Updated {REVIEW}" in sync_copies()
    assert {path.stem for path in DIRECTORY.glob("*.ipynb")} == set(NOTEBOOKS)
    for path in DIRECTORY.glob("*.ipynb"):
        assert read_sources(path) == read_sources(get_bundled_directory("notebooks") / path.name)


def test_edited_release_copy_is_kept_and_new_version_is_announced_once(sync_copies):
    shutil.unpack_archive(RELEASE_COPIES, DIRECTORY)
    append_cell(REVIEW, "my_analysis()")
    edited = REVIEW.read_bytes()
    assert str(NEW_REVIEW) in sync_copies()
    assert read_sources(NEW_REVIEW) == read_sources(get_bundled_directory("notebooks") / "review.ipynb")
    assert str(NEW_REVIEW) not in sync_copies()
    NEW_REVIEW.unlink()
    sync_copies()
    assert (NEW_REVIEW.exists(), REVIEW.read_bytes()) == (False, edited)


def test_current_copy_keeps_its_outputs_until_an_upgrade(sync_copies, publish_version):
    sync_copies()
    simulate_run_and_save(REVIEW)
    saved = REVIEW.read_bytes()
    sync_copies()
    assert REVIEW.read_bytes() == saved
    publish_version("version = 2")
    sync_copies()
    assert (read_sources(REVIEW)[-1], NEW_REVIEW.exists()) == ("version = 2", False)


def test_edits_to_a_new_version_are_kept_too(sync_copies, publish_version):
    sync_copies()
    append_cell(REVIEW, "first_edit()")
    for version in (2, 3):
        publish_version(f"version = {version}")
        sync_copies()
    assert read_sources(NEW_REVIEW)[-1] == "version = 3"
    append_cell(NEW_REVIEW, "second_edit()")
    publish_version("version = 4")
    sync_copies()
    last_cells = [read_sources(path)[-1] for path in (REVIEW, NEW_REVIEW, DIRECTORY / "review.new-2.ipynb")]
    assert last_cells == ["first_edit()", "second_edit()", "version = 4"]


def test_missing_copy_is_restored_and_an_edited_current_copy_is_left_alone(sync_copies):
    sync_copies()
    (DIRECTORY / "tune.ipynb").write_text("not JSON")
    REVIEW.unlink()
    assert "Copied 1 notebook " in sync_copies()
    assert (DIRECTORY / "tune.ipynb").read_text() == "not JSON"
    assert {path.stem for path in DIRECTORY.glob("*.ipynb")} == set(NOTEBOOKS)
