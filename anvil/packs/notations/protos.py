"""Finds breaking field changes in the diff of a .proto file.

Hunks are partial, so a full parser cannot be used.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from anvil.engine.diff import FileDiff

_MESSAGE = re.compile(r"\s*message\s+(\w+)")
_FIELD = re.compile(
    r"\s*(?:(?:optional|required|repeated)\s+)?(?!option\b)(map\s*<[^>]*>|[\w.]+)\s+(\w+)\s*=\s*(\d{1,9})\s*[;\[]"
)
_RESERVED = re.compile(r"\s*reserved\s+(\d[^;]*)")
_RANGE = re.compile(r"(\d{1,9})(?:\s+to\s+(\d{1,9}|max))?")
_MAX_FIELD_NUMBER = 2**29 - 1
_ENCODINGS = (
    ("int32", "int64", "uint32", "uint64", "bool"),
    ("sint32", "sint64"),
    ("fixed32", "sfixed32"),
    ("fixed64", "sfixed64"),
    ("string", "bytes"),
    ("float",),
    ("double",),
)
"""Groups of wire-compatible scalar types."""
_ENCODING_BY_TYPE = {name: group for group in _ENCODINGS for name in group}


class MessageScope(NamedTuple):
    """The messages that enclose a line, outermost first, as far as its hunk shows them."""

    names: tuple[str, ...]
    is_complete: bool
    """Whether the hunk shows the start of the outermost message, so that `names` is complete."""

    def may_equal(self, other: MessageScope) -> bool:
        """Return whether the scopes may be the same.

        Assuming so when uncertain avoids false positives for moved fields.
        """
        short, long = sorted((self, other), key=lambda scope: len(scope.names))
        return short.names == (long.names if short.is_complete else long.names[: len(short.names)])


@dataclass(frozen=True)
class Field:
    scope: MessageScope
    type: str
    name: str
    number: int
    line: int


@dataclass(frozen=True)
class BreakingChange:
    """A field whose number was removed without being reserved, or now has an incompatible type."""

    old: Field
    new: Field | None


class _ScopeIndex[T]:
    """Declarations indexed by outermost message, so that a lookup does not scan the file."""

    def __init__(self) -> None:
        self.groups: defaultdict[tuple[str, ...], list[tuple[MessageScope, T]]] = defaultdict(list)

    def add_item(self, scope: MessageScope, item: T) -> None:
        self.groups[scope.names[:1]].append((scope, item))

    def iter_in_scope(self, scope: MessageScope) -> Iterator[T]:
        for outermost in (scope.names[:1], ()) if scope.names else self.groups:
            yield from (item for other, item in self.groups.get(outermost, ()) if scope.may_equal(other))


@dataclass
class _Declarations:
    """The declarations on one side of a diff."""

    fields: list[Field] = field(default_factory=list)
    messages: set[str] = field(default_factory=set)
    reserved: _ScopeIndex[range] = field(default_factory=_ScopeIndex)


def _parse_declarations(file: FileDiff, mark: str) -> _Declarations:
    declarations = _Declarations()
    for hunk in file.hunks:
        heading = _MESSAGE.match(hunk.heading)
        # Braces opened above the hunk are not visible, so nesting is inferred from indentation.
        enclosing = [(0, heading[1])] if heading else []
        is_complete = False
        for row in hunk.passage.rows():
            if row.mark not in (" ", mark) or row.text.strip()[:1] in ("", "/", "*", "{"):
                continue
            indent = len(row.text) - len(row.text.lstrip())
            enclosing = [outer for outer in enclosing if outer[0] < indent]
            is_complete = is_complete or not indent
            scope = MessageScope(tuple(name for _, name in enclosing), is_complete)
            if message := _MESSAGE.match(row.text):
                enclosing.append((indent, message[1]))
                declarations.messages |= {message[1]} if row.mark == mark else set()
            elif reserved := _RESERVED.match(row.text):
                for first, last in _RANGE.findall(reserved[1]):
                    stop = _MAX_FIELD_NUMBER if last == "max" else int(last or first)
                    declarations.reserved.add_item(scope, range(int(first), stop + 1))
            elif row.mark == mark and (match := _FIELD.match(row.text)):
                declarations.fields.append(
                    Field(scope, match[1], match[2], int(match[3]), row.display_number)
                )
    return declarations


def find_breaking_changes(file: FileDiff) -> Iterator[BreakingChange]:
    """Yield the breaking changes in `file`. Renaming a field or deleting a whole message is not breaking."""
    before, after = _parse_declarations(file, "-"), _parse_declarations(file, "+")
    fields_by_number: defaultdict[int, _ScopeIndex[Field]] = defaultdict(_ScopeIndex)
    for added in after.fields:
        fields_by_number[added.number].add_item(added.scope, added)
    deleted_messages = before.messages - after.messages
    for old in before.fields:
        if deleted_messages.intersection(old.scope.names):
            continue
        if replacement := next(fields_by_number[old.number].iter_in_scope(old.scope), None):
            if all(
                _has_incompatible_encoding(old, new)
                for new in fields_by_number[old.number].iter_in_scope(old.scope)
            ):
                yield BreakingChange(old, replacement)
        elif not any(old.number in numbers for numbers in after.reserved.iter_in_scope(old.scope)):
            yield BreakingChange(old, None)


def _has_incompatible_encoding(old: Field, new: Field) -> bool:
    """Compare scalar types only, because a named type may be an enum or an alias."""
    return (
        old.type in _ENCODING_BY_TYPE
        and new.type in _ENCODING_BY_TYPE
        and _ENCODING_BY_TYPE[old.type] != _ENCODING_BY_TYPE[new.type]
    )
