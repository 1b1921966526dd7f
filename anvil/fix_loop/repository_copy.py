"""Creating a repository that copies the checkout's refs and configuration, and reads its objects."""

import os
import re
import shutil
from pathlib import Path

from anvil.fix_loop.git_commands import get_git_path, read_git_output, run_detached_git
from anvil.fix_loop.isolation import PathRelocator
from anvil.sources.git import (
    Repository,
)

# Settings that locate the user's repository, or reach or authenticate to a remote one.
_UNCOPIED_CONFIG = re.compile(
    r"(?:include|includeif|extensions|remote|branch|submodule|credential|http|url|safe|sendemail)\..*"
    r"|core\.(?:worktree|bare|repositoryformatversion|hookspath|fsmonitor|splitindex)|lfs\.(?:storage|url)"
)


def create_repository(checkout: Repository, directory: Path, relocator: PathRelocator) -> None:
    """Initialize the repository in `directory`, without checking out any file."""
    root, git_directory = checkout.root, directory / ".git"
    object_format = read_git_output(root, "rev-parse", "--show-object-format")
    run_detached_git(
        directory.parent, "init", "--template=", f"--object-format={object_format}", str(directory)
    )
    objects = get_git_path(checkout, "objects").resolve()
    (git_directory / "objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
    refs = run_detached_git(root, "for-each-ref", "--format=%(objectname) %(refname)")
    (git_directory / "packed-refs").write_bytes(refs)
    (git_directory / "info").mkdir()
    for name in ("shallow", "info/exclude", "info/attributes", "info/sparse-checkout"):
        if (source := get_git_path(checkout, name)).is_file():
            shutil.copyfile(source, git_directory / name)
    for key, value in _read_effective_config(checkout.root):
        if re.fullmatch(r"filter\.(?!lfs\.).*", key):  # Encrypted files stay encrypted.
            value = "false" if key.endswith(".required") else ""
        if not _UNCOPIED_CONFIG.fullmatch(key):
            run_detached_git(directory, "config", "--add", key, relocator.rewrite_text(value))


def _read_effective_config(root: Path) -> list[tuple[str, str]]:
    """Return the checkout's effective git configuration, with conditional includes applied."""
    entries = read_git_output(root, "config", "--list", "-z").split("\0")
    fields = (entry.partition("\n") for entry in entries if entry)
    return [(key, value if separator else "true") for key, separator, value in fields]
