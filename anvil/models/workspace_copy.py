"""The temporary copy of the gated and masked files in which an agent or a reproduction runs."""

import os
from collections.abc import Mapping
from pathlib import Path

from anvil.engine.encoding import decode_text
from anvil.engine.gate import Globs
from anvil.models.instructions import ChangeSnapshot
from anvil.packs.context import Workspace

# These files would let a repository make an agent run hooks and MCP servers.
_AGENT_SETTINGS = (".claude/", ".codex/", ".mcp.json")
_IGNORED_NEW_PATHS = ("__pycache__/", ".*_cache/", "node_modules/", ".git/", *_AGENT_SETTINGS)


def get_readable_files(workspace: Workspace | None) -> dict[str, str]:
    """Return the text of each file that an external program may read, by path."""
    texts, settings = workspace.texts() if workspace else {}, Globs.compile_cached(_AGENT_SETTINGS)
    return {path: text for path, text in texts.items() if not settings.matches_path(path.lower())}


def get_agent_files(workspace: Workspace | None) -> tuple[dict[str, str], frozenset[str]]:
    """Return an agent's files, and the instruction paths that were reset to the change's base."""
    files = get_readable_files(workspace)
    base_texts = workspace.get_base_instructions(files) if isinstance(workspace, ChangeSnapshot) else {}
    settings = Globs.compile_cached(_AGENT_SETTINGS)
    base_texts = {path: text for path, text in base_texts.items() if not settings.matches_path(path.lower())}
    return {path: text for path, text in (files | base_texts).items() if text is not None}, frozenset(
        base_texts
    )


def write_files(directory: Path, files: Mapping[str, str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    # A crafted git tree can hold such names.
    paths = [path for path in files if not {"", "..", ".git"} & set(path.lower().split("/"))]
    for parent in {os.path.dirname(path) for path in paths}:
        (directory / parent).mkdir(parents=True, exist_ok=True)
    for path in paths:
        (directory / path).write_bytes(files[path].encode(errors="replace"))


def find_changed_files(copy_directory: Path, files: Mapping[str, str]) -> dict[str, str | None]:
    """Return the text of each file that differs from `files`, and None for each deleted file."""
    current_texts: dict[str, str | None] = dict.fromkeys(files)
    for directory, _, names in os.walk(copy_directory):
        for file in (Path(directory, name) for name in names):
            path = file.relative_to(copy_directory).as_posix()
            if (
                file.is_file()
                and not file.is_symlink()
                and (path in files or not Globs.compile_cached(_IGNORED_NEW_PATHS).matches_path(path))
            ):
                data = file.read_bytes()
                if path in files and data == files[path].encode(errors="replace"):
                    current_texts[path] = files[path]
                elif decoded := decode_text(data):
                    current_texts[path] = decoded.text
                else:  # A binary file cannot be applied as an edit.
                    current_texts.pop(path, None)
    return {path: text for path, text in current_texts.items() if text != files.get(path)}
