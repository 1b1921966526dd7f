"""The risk-compliance pack: reviews each surface of a system against each clause that applies to it."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Self

from pydantic import field_validator

from anvil.engine.errors import InputError
from anvil.engine.gate import DEFAULT_PATHS, Globs
from anvil.engine.text import format_count, join_eliding_middle, truncate_to_line
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    EvidenceError,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Subject,
)
from anvil.packs.anchoring import make_attributing_anchorer
from anvil.packs.tables import Table, unique

_GLOB = re.compile(r"^!|[*?\[\\]")
_MAX_PAIRS = 1_000_000
_MAX_CLAUSE_CHARS = 1200
_MAX_QUOTED_CLAUSES = 3


class Clause(Shape):
    id: str
    title: str = ""
    text: str
    applies_to: tuple[str, ...] = ("*",)
    """The surfaces that it applies to, by id, type, path or glob."""

    @field_validator("applies_to", mode="before")
    @classmethod
    def _wrap_string_in_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def display_text(self) -> str:
        return truncate_to_line(f"{self.title}: {self.text}" if self.title else self.text, _MAX_CLAUSE_CHARS)


class Surface(Shape):
    id: str
    type: str = ""
    path: str = ""
    description: str = ""
    evidence: str = ""
    redacted: bool = False
    withdrawn: bool = False
    bytes: int | None = None

    @property
    def location(self) -> str:
        return self.path or f"surface/{self.id}"


class Register(Input):
    clauses: Annotated[list[Clause], unique("id")] = []
    surface: Annotated[list[Surface], unique("id")] = []

    @cached_property
    def clauses_by_id(self) -> Table[Clause]:
        return Table("clause", self.clauses)

    @cached_property
    def surfaces_by_id(self) -> Table[Surface]:
        return Table("surface", self.surface)

    @cached_property
    def paths_by_surface_id(self) -> dict[str, str]:
        """A unique path for each surface.

        Surfaces in one file get `FILE/ID`, so that a quote of one cannot match another.
        """
        return {
            s.id: f"{s.location}/{s.id}" if len(self._surface_ids_by_location[s.location]) > 1 else s.location
            for s in self.surface
        }

    @cached_property
    def surface_ids_by_path(self) -> dict[str, str]:
        return {path: name for name, path in self.paths_by_surface_id.items()}

    @cached_property
    def clauses_by_surface_id(self) -> dict[str, dict[str, Clause]]:
        """The clauses that apply to each surface."""
        clauses_by_surface: dict[str, dict[str, Clause]] = {surface.id: {} for surface in self.surface}
        scopes = {
            scope: self._resolve_scope(scope) for scope in {clause.applies_to for clause in self.clauses}
        }
        if (pair_count := sum(len(scopes[clause.applies_to]) for clause in self.clauses)) > _MAX_PAIRS:
            raise InputError(
                f"clauses: they make {pair_count:,} pairs with the surfaces, "
                f"and the limit is {_MAX_PAIRS:,}. "
                "Narrow their appliesTo."
            )
        for clause in self.clauses:
            for name in scopes[clause.applies_to]:
                clauses_by_surface[name][clause.id] = clause
        return clauses_by_surface

    @cached_property
    def _surface_ids_by_location(self) -> dict[str, list[str]]:
        ids_by_location: dict[str, list[str]] = {}
        for surface in self.surface:
            ids_by_location.setdefault(surface.location, []).append(surface.id)
        return ids_by_location

    @cached_property
    def _surface_ids_by_name(self) -> dict[str, set[str]]:
        """Surface ids by id, type, path and parent directory, so that a literal scope needs one lookup."""
        ids_by_name: dict[str, set[str]] = {}
        for surface in self.surface:
            parts = surface.location.split("/")
            directories = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
            for name in (surface.id, surface.type, *directories):
                ids_by_name.setdefault(name.strip("/"), set()).add(surface.id)
        return ids_by_name

    def _resolve_scope(self, scope: tuple[str, ...]) -> set[str]:
        """Return the ids of the surfaces in `scope`.

        As in .gitignore, a later `!` entry excludes earlier matches.
        """
        selected: set[str] = set()
        for entry in scope:
            pattern = entry.removeprefix("!")
            matches = self._surface_ids_by_name.get(pattern.strip("/"), set())
            if _GLOB.search(pattern):
                match = Globs.compile_cached((pattern,)).matches_path
                matches = matches | {s.id for s in self.surface if match(s.location) or match(s.id)}
            if entry.startswith("!"):
                selected -= matches
            else:
                selected |= matches
        return selected


class ClauseApplies(Locator[Register]):
    fact = "applies"
    prompt_description = (
        "The clause applies to the surface. Give it with each breach, beside a quote of the surface."
    )
    clause_id: str
    surface_id: str

    def recompute(self, data: Register) -> Fact:
        clause, surface = data.clauses_by_id[self.clause_id], data.surfaces_by_id[self.surface_id]
        if clause.id not in data.clauses_by_surface_id[surface.id]:
            raise Mismatch(f"{clause.id} does not apply to {surface.id}")
        return Fact(
            data.paths_by_surface_id[surface.id],
            f"{clause.id} applies to {surface.id}. It reads: {clause.display_text}",
        )

    @classmethod
    def suspects(cls, data: Register) -> Iterator[Self]:
        for surface, clauses in data.clauses_by_surface_id.items():
            yield from (cls(clause_id=clause, surface_id=surface) for clause in clauses)


class SurfaceExists(Locator[Register]):
    fact = "surface"
    prompt_description = "The surface exists. For a risk that none of its clauses covers."
    surface_id: str

    def recompute(self, data: Register) -> Fact:
        surface = data.surfaces_by_id[self.surface_id]
        clauses = list(data.clauses_by_surface_id[surface.id].values())
        clause_texts = "".join(
            f" {c.id} reads: {truncate_to_line(c.display_text)}" for c in clauses[:_MAX_QUOTED_CLAUSES]
        )
        clause_ids = join_eliding_middle([clause.id for clause in clauses]) or "no clause"
        return Fact(
            data.paths_by_surface_id[surface.id],
            f"The surface {surface.id} falls under {clause_ids}.{clause_texts}",
        )

    @classmethod
    def suspects(cls, data: Register) -> Iterator[Self]:
        return (cls(surface_id=surface.id) for surface in data.surface)


class MissingEvidence(SurfaceExists):
    fact = "unevidenced"
    rule = "no-evidence"
    prompt_description = "A clause applies to the surface, and its evidence is blank."

    def recompute(self, data: Register) -> Fact:
        surface = data.surfaces_by_id[self.surface_id]
        if surface.evidence.strip():
            raise Mismatch(f"{surface.id} has evidence")
        if not data.clauses_by_surface_id[surface.id]:
            raise Mismatch(f"no clause applies to {surface.id}")
        clauses = join_eliding_middle(list(data.clauses_by_surface_id[surface.id]))
        return Fact(
            data.paths_by_surface_id[surface.id],
            f"{surface.id} has no evidence that it complies with {clauses}.",
        )


def list_clause_surface_pairs(data: Register) -> Enumeration:
    if len(data.surface_ids_by_path) < len(data.surface):
        raise InputError("surface: one surface's path is another's path and id. Give each a path of its own.")
    part = {"clauses": data.clauses, "surface": data.surface}
    candidates = [
        Candidate(
            id=f"{data.paths_by_surface_id[surface.id]}#{clause.id}",
            path=data.paths_by_surface_id[surface.id],
            title=(
                f"[{surface.type or 'surface'} {surface.id}, under clause {clause.id}. {clause.display_text}]"
            ),
            text="\n".join(filter(None, [surface.description, surface.evidence])),
            locator=ClauseApplies(clause_id=clause.id, surface_id=surface.id).as_json(),
            binary=surface.redacted,
            deleted=surface.withdrawn,
            size=surface.bytes,
            part=part,
        )
        for surface in data.surface
        for clause in data.clauses_by_surface_id[surface.id].values()
    ]
    used = {clause for clauses in data.clauses_by_surface_id.values() for clause in clauses}
    notes = []
    if unused_clauses := [clause.id for clause in data.clauses if clause.id not in used]:
        notes.append(
            f"{format_count(len(unused_clauses), 'clause')} matched no surface and went unchecked: "
            f"{join_eliding_middle(unused_clauses)}."
        )
    if unmatched_surfaces := [
        s.id for s in data.surface if not (data.clauses_by_surface_id[s.id] or s.withdrawn)
    ]:
        notes.append(
            f"{format_count(len(unmatched_surfaces), 'surface')} matched no clause and went unreviewed: "
            f"{join_eliding_middle(unmatched_surfaces)}."
        )
    return Enumeration(candidates, notes=notes)


def read_clause(subject: Subject, id: str) -> Iterator[str]:
    data: Register = subject.data
    if id not in data.clauses_by_id:
        raise EvidenceError(f"There is no clause {id!r}.")
    yield from data.clauses_by_id[id].text.splitlines()
    for surface, clauses in data.clauses_by_surface_id.items():
        if id in clauses and data.paths_by_surface_id[surface] in subject.documents:
            yield f"applies to {data.paths_by_surface_id[surface]}"


CLAUSE_TOOL = EvidenceTool(
    read_clause, name="clause", description="Read a clause in full, with the surfaces that it applies to."
)


pack = Pack(
    id="risk-compliance",
    title="Risk and compliance",
    orientation="recall-first",
    format="clause-and-surface",
    input=Register,
    convention="compliance/register.json",
    source=list_clause_surface_pairs,
    anchorer=make_attributing_anchorer(
        lambda data, path: SurfaceExists(surface_id=data.surface_ids_by_path[path])
    ),
    tools=[READ, SEARCH, CLAUSE_TOOL],
    locators=[ClauseApplies, SurfaceExists, MissingEvidence],
    default_paths=(*DEFAULT_PATHS, "*.md"),  # A Markdown surface is usually a copy of the clauses.
)
