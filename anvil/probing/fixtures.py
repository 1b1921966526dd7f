"""A pack's fixtures: an input, the expected pipeline results, and labelled claims."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from anvil.engine.errors import suggest_name
from anvil.engine.records import Anchor, Claim, Record
from anvil.filesystem import get_bundled_directory
from anvil.packs.contract import Pack
from anvil.probing.claims import LabelledClaim, Truth
from anvil.sources.files import read_record


class Expected(Record):
    """The expected results of planning and of `checks`. An omitted key is not compared."""

    candidates: int | None = None
    paths: list[str] | None = None
    admitted: int | None = None
    excluded: dict[str, int] | None = Field(default=None, alias="excludedByPredicate")
    bounded: bool | None = None
    truncated: bool | None = None
    checks: list[str] | None = None
    notes: list[str] = []
    throws: str | None = None
    """The input must be refused, with a message that contains this text."""


class _ClaimEntry(Record):
    claim: Claim
    excerpt: str | None = None
    expect: dict[str, Any] = {}
    note: str = ""

    @field_validator("expect")
    @classmethod
    def _validate_anchor_fields(cls, expect: dict[str, Any]) -> dict[str, Any]:
        for name in expect.keys() - Anchor.model_fields:
            raise ValueError(f"an anchor has no field {name!r}. {suggest_name(name, Anchor.model_fields)}")
        return expect


_TRUTH_BY_GROUP: dict[str, Truth] = {"positive": "true", "negative": "false", "ambiguous": "ambiguous"}


class Fixture(Record):
    name: str
    domain: str
    format: str
    input: dict[str, Any]
    expect: Expected
    anchors: dict[Literal["positive", "negative", "ambiguous"], list[_ClaimEntry]] = {}
    note: str = ""

    @property
    def claims(self) -> list[LabelledClaim]:
        return [
            LabelledClaim(
                claim=e.claim if e.excerpt is None else e.claim.model_copy(update={"quote": e.excerpt}),
                truth=_TRUTH_BY_GROUP[group],
                kind="fixture",
                expect=e.expect,
            )
            for group, entries in self.anchors.items()
            for e in entries
        ]


def get_fixture_directory(pack: Pack[Any]) -> Path:
    """Return the pack's `fixtures` directory. Those of built-in packs are among the bundled fixtures."""
    directory = pack.directory or Path(pack.id)
    return (
        get_bundled_directory("fixtures") / pack.id
        if directory.parent == get_bundled_directory("domains")
        else directory / "fixtures"
    )


def read_fixtures(pack: Pack[Any]) -> list[Fixture]:
    files = sorted(get_fixture_directory(pack).glob("*.json"))
    return [read_record(Fixture, file) for file in files]
