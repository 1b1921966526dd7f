"""The backend-engineering pack: reviews diff hunks by service, and detects breaking protobuf changes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

from anvil.engine.gate import DEFAULT_PATHS, Globs
from anvil.packs import READ, SEARCH, Enumeration, Fact, Locator, Mismatch, Pack
from anvil.packs.diffs import DIFF_FORMAT, DiffInput, list_hunks
from anvil.packs.lines import anchor_in_diff
from anvil.packs.notations.protos import BreakingChange, find_breaking_changes

GENERATED_PATHS = (
    *("*.pb.go", "*.pb.gw.go", "*.pb.cc", "*.pb.h", "*.pb.swift", "*.pb.dart", "*.pb.ts"),
    *("*_pb2.py", "*_pb2.pyi", "*_pb2_grpc.py", "*_pb.js", "*_pb.ts", "*_pb.d.ts", "*_pb.rb"),
)


class BackendChange(DiffInput):
    service_map: dict[str, str] = {}
    """The service that owns each glob."""

    def get_service(self, path: str) -> str | None:
        """Return the service that owns `path`. If several globs match, the longest wins."""
        globs = [glob for glob in self.service_map if Globs.compile_cached((glob,)).matches_path(path)]
        return self.service_map[max(globs, key=len)] if globs else None

    @cached_property
    def breaking_changes(self) -> dict[tuple[str, str, bool], dict[int, BreakingChange]]:
        """Breaking changes, keyed by `(file, field name, is_removal)` and then by old line number."""
        changes_by_field: dict[tuple[str, str, bool], dict[int, BreakingChange]] = {}
        for file in self.changes:
            for change in find_breaking_changes(file) if file.path.endswith(".proto") else ():
                key = (file.path, change.old.name, change.new is None)
                changes_by_field.setdefault(key, {})[change.old.line] = change
        return changes_by_field


class BrokenField(Locator[BackendChange]):
    is_removal: ClassVar[bool]

    file: str
    field: str
    old_line: int | None = None
    number: int | None = None
    service: str | None = None

    def recompute(self, data: BackendChange) -> Fact:
        by_line = data.breaking_changes.get((self.file, self.field, self.is_removal))
        if not by_line:
            raise Mismatch(f"the diff shows no {self.fact.replace('-', ' ')} {self.field} in {self.file}")
        changes = [by_line[self.old_line]] if self.old_line in by_line else list(by_line.values())
        if len(changes) > 1:
            locations = (f"{self.file}:{change.old.line} (old)" for change in changes)
            raise Mismatch(
                f"several messages had a {self.field}; give oldLine", "relocation-ambiguous", locations
            )
        old, new, service = changes[0].old, changes[0].new, data.get_service(self.file)
        name = f"{old.type} {'.'.join((*old.scope.names, old.name))} = {old.number}"
        if new is None:
            consequence = "is removed and its number is not reserved, so a later field can take it"
        else:
            consequence = f"becomes {new.type} {new.name}, which cannot read the bytes that old writers send"
        return Fact(
            self.file,
            f"The field `{name}`{f' of the service {service}' if service else ''} {consequence}.",
            {"old_line": old.line, "number": old.number, "service": service},
            lines=(old.line, old.line),
            side="old",
        )

    @classmethod
    def suspects(cls, data: BackendChange) -> Iterator[Self]:
        for (file, field, is_removal), lines in data.breaking_changes.items():
            if is_removal == cls.is_removal:
                yield from (cls(file=file, field=field, old_line=line) for line in lines)


class RemovedField(BrokenField):
    fact = "removed-field"
    rule = "proto-field-removed"
    is_removal = True
    prompt_description = "A .proto field is deleted or renumbered, and its old number is not reserved."


class RetypedField(BrokenField):
    fact = "retyped-field"
    rule = "proto-field-retyped"
    is_removal = False
    prompt_description = "A .proto field's number now has a scalar type with another encoding."


def list_hunks_by_service(data: BackendChange) -> Enumeration:
    """Return the diff's hunks, keyed so that those of one service share a bundle."""
    enumeration = list_hunks(data)
    services = {document.path: data.get_service(document.path) for document in enumeration.documents}
    candidates = [
        replace(hunk, key=f"service:{name}", title=f"{hunk.title} [service {name}]")
        if (name := services[hunk.path])
        else hunk
        for hunk in enumeration.candidates
    ]
    return replace(enumeration, candidates=candidates)


pack = Pack(
    id="backend-engineering",
    title="Backend engineering",
    orientation="precision-first",
    format=DIFF_FORMAT,
    input=BackendChange,
    convention="changes/backend.json",
    source=list_hunks_by_service,
    anchorer=anchor_in_diff,
    tools=[READ, SEARCH],
    locators=[RemovedField, RetypedField],
    default_paths=(*DEFAULT_PATHS, *GENERATED_PATHS),
    relocates=True,
)
