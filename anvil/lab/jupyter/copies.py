"""Keeping the user's copies of the bundled notebooks up to date without losing an edit."""

import hashlib
import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any

from pydantic import RootModel

from anvil.engine.errors import validate_input
from anvil.filesystem import (
    create_git_ignored_directory,
    get_bundled_directory,
    translate_file_errors,
    write_atomic,
)
from anvil.sources.files import read_json

DEFAULT_DIRECTORY = Path("anvil-notebooks")
_MANIFEST_NAME = ".anvil-notebooks.json"

# Release 0.1.0 wrote no manifest. These are the digests of the copies that it made.
_RELEASE_DIGESTS = {
    "calibrate": ["2855acfebaa69690"],
    "compare": ["b0530ef3ee594fd8"],
    "loop": ["a6d255be0b2fb36b"],
    "probe": ["f8f191c3d49609eb"],
    "review": ["3a3796a2c89f963c"],
    "tiers": ["6b7ec8dd989d64f4"],
    "tune": ["19de4f0a971b8c90"],
}


class _Manifest(RootModel[dict[str, list[str]]]):
    """For each notebook's file name, the digest of every version that anvil has written to the directory."""


@dataclass
class SyncResult:
    """The files that `sync_notebooks` wrote."""

    created: list[Path] = field(default_factory=list)
    replaced: list[Path] = field(default_factory=list)
    """Outdated copies that had no edits."""
    new_versions: dict[Path, Path] = field(default_factory=dict)
    """For each outdated copy that has edits, the file next to it that contains the current version."""


def sync_notebooks(directory: Path) -> SyncResult:
    """Copy the missing notebooks to `directory`, and replace the outdated ones that have no edits.

    An edited copy is never changed. Each new version is written next to it once, so a user who deletes
    that file does not get it again.
    """
    result, manifest_path = SyncResult(), directory / _MANIFEST_NAME
    with translate_file_errors(directory, "Choose another directory with --dir."):
        if directory == DEFAULT_DIRECTORY and not directory.exists():
            create_git_ignored_directory(directory)
        directory.mkdir(parents=True, exist_ok=True)
        stored = read_json(manifest_path) if manifest_path.exists() else {}
        manifest = validate_input(_Manifest, stored, str(manifest_path)).root
        for source in sorted(get_bundled_directory("notebooks").glob("*.ipynb")):
            notebook, path = _read_without_outputs(source), directory / source.name
            current_digest, written_digests = _hash_cells(notebook), manifest.setdefault(source.name, [])
            previous_digests = {*written_digests, *_RELEASE_DIGESTS.get(source.stem, ())}
            if not os.path.lexists(path):
                _write_json(path, notebook)
                result.created.append(path)
            elif _is_unedited(path, {current_digest}):
                pass
            elif _is_unedited(path, previous_digests):
                _write_json(path, notebook)
                result.replaced.append(path)
            elif current_digest not in previous_digests:
                new_path = _choose_new_version_path(path, {current_digest, *previous_digests})
                _write_json(new_path, notebook)
                result.new_versions[path] = new_path
            if current_digest not in written_digests:
                written_digests.append(current_digest)
                _write_json(manifest_path, manifest)
    return result


def _read_without_outputs(path: Path) -> dict[str, Any]:
    """Read a bundled notebook and clear its outputs, which are stored only for the tests."""
    notebook: dict[str, Any] = json.loads(path.read_bytes())
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def _hash_cells(notebook: dict[str, Any]) -> str:
    """Hash the type, source, tags and attachments of the cells, which running and saving do not change.

    Empty cells are ignored, because JupyterLab appends one when the last cell is run.
    """
    cells = [
        (cell["cell_type"], source, cell["metadata"].get("tags") or None, cell.get("attachments") or None)
        for cell in notebook["cells"]
        if (source := "".join(cell["source"]))
    ]
    return hashlib.sha256(json.dumps(cells).encode()).hexdigest()[:16]


def _is_unedited(path: Path, digests: Collection[str]) -> bool:
    """Return whether `path` is a regular notebook file whose cells have one of `digests`."""
    try:
        return not path.is_symlink() and _hash_cells(json.loads(path.read_bytes())) in digests
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return False


def _choose_new_version_path(path: Path, digests: Collection[str]) -> Path:
    """Return the first of NAME.new.ipynb, NAME.new-2.ipynb and so on that is absent or has no edits."""
    suffixes = chain([".new.ipynb"], (f".new-{number}.ipynb" for number in count(2)))
    candidates = map(path.with_suffix, suffixes)
    return next(other for other in candidates if not os.path.lexists(other) or _is_unedited(other, digests))


def _write_json(path: Path, data: Any) -> None:
    write_atomic(path, (json.dumps(data, indent=1) + "\n").encode())
