"""The input that a reader receives, and the lookup of readers by format name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_READERS_PACKAGE = "anvil.sources.readers"


@dataclass(frozen=True)
class InputSource:
    """One input that is not in the pack's JSON format."""

    name: str
    """The input's name in messages."""
    path: Path | None = None
    """An existing file or directory. None for a Python value or standard input."""
    json: Any = None
    """The parsed content, if the input is JSON or a dictionary."""
    frame: Any = None
    """A pandas or polars data frame."""
    root: Path = Path()
    """The `--repo` directory, which contains the source files that a report refers to."""
    columns: Mapping[str, str] = frozendict()
    """The column header that the user mapped to each field."""
    notes: list[str] = field(default_factory=list)
    """Messages from the reader, which the run displays."""
    headers: list[str] = field(default_factory=list)
    """The column headers of the tables read from this input."""

    @property
    def suffix(self) -> str:
        """The file's suffix in lower case, or an empty string if the input is not a file."""
        return self.path.suffix.lower() if self.path and self.path.is_file() else ""


def find_reader(format: str) -> ModuleType | None:
    """Import the reader of the input format `format`. Returns None if there is none."""
    module = format.replace("-", "_")
    if not module.isidentifier() or find_spec(f"{_READERS_PACKAGE}.{module}") is None:
        return None
    return import_module(f"{_READERS_PACKAGE}.{module}")
