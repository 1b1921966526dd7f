"""File access that reports each error as an `InputError` with the file's path."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anvil.engine.encoding import decode_text
from anvil.engine.errors import InputError
from anvil.engine.limits import check_input_size

PathLike = str | os.PathLike[str]


def get_bundled_directory(name: str) -> Path:
    """Return the directory `domains`, `fixtures` or `notebooks`.

    It is inside the package in a wheel, and next to the package in a checkout.
    """
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


@contextmanager
def translate_file_errors(path: PathLike, hint: str = "Check the path.") -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names `path` and ends with `hint`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. {hint}") from None


def check_file_size(path: Path) -> None:
    with translate_file_errors(path):
        check_input_size(path.stat().st_size, str(path))


def read_text(path: Path, newline: str | None = None) -> str:
    """Read a text file in any encoding that `decode_text` detects. `newline` is as for `open`."""
    check_file_size(path)
    with translate_file_errors(path):
        return require_text(path.read_bytes(), str(path), newline)


def require_text(data: bytes, name: str, newline: str | None = None) -> str:
    """Decode `data`, or raise an `InputError` about `name` if it is binary. `newline` is as for `open`."""
    if (decoded := decode_text(data)) is None:
        raise InputError(f"{name}: this is binary data, not text. Check the path, or save it as UTF-8.")
    if newline is None and "\r" in decoded.text:
        return decoded.text.replace("\r\n", "\n").replace("\r", "\n")
    return decoded.text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not TOML ({error}). Put text in quotes.") from None


def write_atomic(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically. A symbolic link at `path` is replaced, not followed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        (temp_path := Path(directory, path.name)).write_bytes(data)
        temp_path.replace(path)


def create_git_ignored_directory(directory: Path) -> None:
    """Create a directory that git ignores, so that a review of uncommitted changes does not include it."""
    directory.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(directory / ".gitignore"):
        (directory / ".gitignore").write_text("*\n")
