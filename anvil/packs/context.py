"""The review context, which is the only input of an anchorer, a check or an evidence tool."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, ValidationError

from anvil.engine.anchor_resolution import Corpus
from anvil.engine.documents import Candidate, Document
from anvil.engine.records import Anchor, Claim, Remark
from anvil.packs.locators import Locator


class PackView(Protocol):
    """The attributes of a `Pack` that are read through a `Subject`. `Pack` documents them."""

    @property
    def id(self) -> str: ...
    @property
    def input(self) -> type[BaseModel]: ...
    @property
    def anchorer(self) -> Callable[[Claim, Subject], Anchor]: ...
    @property
    def tools(self) -> Sequence[Any]: ...
    @property
    def locators(self) -> Sequence[type[Locator[Any]]]: ...
    @property
    def checks(self) -> Callable[[Subject], Iterable[Remark]] | None: ...
    @property
    def relocates(self) -> bool: ...
    @property
    def directory(self) -> Path | None: ...


class Workspace(Protocol):
    """A read-only view of the reviewed repository, after the gate and masking."""

    def paths(self) -> list[str]:
        """Return the path of every readable file."""

    def read(self, path: str) -> str | None:
        """Return the text of `path`, or None if it is absent, hidden, binary or too large."""

    def document(self, path: str) -> Document | None:
        """Return `path` as a document, or None as `read` does. A notebook has only its cell sources."""

    def texts(self) -> dict[str, str]:
        """Return the text of every readable file, by path."""

    def containing(self, text: str) -> list[str]:
        """Return the paths of the readable files that may contain the literal `text`."""


@dataclass(frozen=True)
class Subject:
    """The review context that an anchorer, a check or an evidence tool receives.

    A real run sets every attribute that applies. The probe omits some, to test what an anchorer needs.

    Attributes:
        pack: The pack that is running.
        corpus: The admitted documents, indexed for quote matching.
        convention: The input as a JSON document, at the path `Pack.convention`.
        candidates: The input's candidates.
        input: The validated input. Use `data`, which falls back to `convention` and `candidates`.
        workspace: Read access to the reviewed repository, if there is one.
    """

    pack: PackView
    corpus: Corpus
    convention: Document | None = None
    candidates: Sequence[Candidate] | None = None
    input: Any = None
    workspace: Workspace | None = None

    @property
    def documents(self) -> Mapping[str, Document]:
        """The admitted documents by path."""
        return self.corpus.documents

    @cached_property
    def data(self) -> Any:
        """The pack's typed input, from `input`, `convention` or `candidates`, or None if none has it."""
        if self.input is not None:
            return self.input
        try:
            if self.convention is not None:
                return self.pack.input.model_validate(json.loads(self.convention.text))
            if self.candidates and (parts := [c.part for c in self.candidates if c.part]):
                return self.pack.input.model_validate(_merge_input_parts(parts))
        except ValidationError, json.JSONDecodeError:
            return None
        return None


def _merge_input_parts(parts: Iterable[Any]) -> Any:
    """Merge the candidates' `parts` into one input: lists are united, and mappings are merged by key."""
    distinct = list({id(part): part for part in parts}.values())
    if isinstance(distinct[0], list | tuple):
        return list({id(item): item for part in distinct for item in part}.values())
    if not isinstance(distinct[0], Mapping):
        return distinct[0]
    by_key: dict[Any, list[Any]] = {}
    for part in distinct:
        for key, value in part.items():
            by_key.setdefault(key, []).append(value)
    return {key: _merge_input_parts(values) for key, values in by_key.items()}
