"""Reads the rows of a Jira, GitHub or custom tracker export. Four readers share it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.text import join_eliding_middle, to_kebab_case
from anvil.packs.notations.statuses import DONE, DROPPED
from anvil.sources.input_source import InputSource
from anvil.sources.sheets import Fields, Row, Sheet

TABLE_INPUTS = "a table (CSV, TSV, xlsx, a data frame or a JSON list of objects)"

FIELDS: Fields = {
    "id": ["Issue key", "Key", "Number", "id", "Issue number", "Task ID", "Ticket ID", "Issue id", "编号"],
    "title": ["Summary", "Name", "Subject", "Task name", "Task", "标题"],
    "description": ["Body", "Details", "Notes", "描述"],
    "type": ["Issue type", "Work type", "Work item type", "Kind", "类型"],
    "status": ["State", "状态"],
    "statusCategory": [],
    "resolution": ["State reason"],
    "owner": ["Assignee", "Assignees", "Assigned to", "负责人"],
    "parent": ["Parent key", "parent", "Parent id", "Parent issue", "Epic link", "Custom field (Epic Link)"],
    "dependsOn": ["Inward issue link (Blocks)", "Blocked by", "Dependencies", "Predecessors", "Deps", "依赖"],
    "blocks": ["Outward issue link (Blocks)", "Blocking", "Successors"],
    "labels": ["Tags"],
    "url": ["html_url"],
    "internalId": ["Issue id"],
    "archived": ["Deleted"],
}

_GITHUB = re.compile(r"https?://[^/]+/[^/]+/([^/]+)/(?:issues|pull)/(\d+)/?")
_SPACED_IDS = re.compile(r"(?:(?:#|[A-Za-z]+-)\d+(?: +|$))+")


@dataclass(frozen=True, eq=False)
class Ticket:
    id: str
    row: Row

    @property
    def type(self) -> str:
        return to_kebab_case(self.row.get_text("type"))

    @property
    def status(self) -> str:
        """The status.

        Jira's category replaces a custom one such as `Live`, and a resolution such as `Won't Fix` replaces
        `Closed`.
        """
        status, category, resolution = map(self.row.get_text, ("status", "statusCategory", "resolution"))
        if category in DONE and status not in DONE and status not in DROPPED:
            status = category
        return resolution if status in DONE and resolution in DROPPED else status

    def to_record(self, *fields: str) -> dict[str, Any]:
        """Return the id, title, description, status and `fields`, without empty values."""
        texts = {name: self.row.get_text(name) for name in ("title", "description", *fields)}
        return drop_empty_values(
            {"id": self.id, **texts, "status": self.status, "deleted": self.row.get_boolean("archived")}
        )


class Tickets(dict[str, Ticket]):
    """The rows of some tables, by id."""

    def __init__(self, sheets: Iterable[Sheet]) -> None:
        self._aliases: dict[str, str] = {}
        for row in (row for sheet in sheets for row in sheet):
            ticket = Ticket(self._derive_ticket_id(row), row)
            if (previous := self.setdefault(ticket.id, ticket)) is not ticket:
                raise row.build_error(
                    "id", f"{ticket.id!r} is also at {previous.row.location}. Ids must be unique."
                )
            for alias in (
                ticket.id,
                _normalize_id(row.get_text("internalId")),
                row.get_text("url"),
                ticket.id.partition("#")[2],
            ):
                existing_id = self._aliases.setdefault(alias.casefold(), ticket.id)
                self._aliases[alias.casefold()] = ticket.id if existing_id == ticket.id else ""

    def _derive_ticket_id(self, row: Row) -> str:
        if "id" in row.sheet:
            return _normalize_id(row.get_required_text("id"))
        if url_match := _GITHUB.fullmatch(row.get_text("url")):  # GitHub Projects exports no number.
            return f"{url_match[1]}#{url_match[2]}"
        return row.get_text("title") or str(len(self) + 1)

    def parse_linked_ids(self, row: Row, field: str | int) -> list[str]:
        """Return the ids in a cell, given by key, `#12`, URL or Jira's internal id, in any letter case."""
        if (cell_texts := row.get_texts(field)) and all(text in self for text in cell_texts):
            return cell_texts
        names = [
            n
            for item in row.get_list(field)
            for n in (item.split() if _SPACED_IDS.fullmatch(item) else [item])
        ]
        return [
            name if name in self else self._aliases.get(name.casefold()) or name
            for name in map(_normalize_id, names)
        ]

    def collect_dependencies(self, source: InputSource) -> dict[str, list[str]]:
        """Return each ticket's dependencies, from both the `dependsOn` and `blocks` columns."""
        dependencies = {
            id: dict.fromkeys(self.parse_linked_ids(ticket.row, "dependsOn")) for id, ticket in self.items()
        }
        unresolved = []
        for id, ticket in self.items():
            for blocked in self.parse_linked_ids(ticket.row, "blocks"):
                if blocked in dependencies:
                    dependencies[blocked][id] = None
                else:
                    unresolved.append(f"{id} blocks {blocked}")
        if unresolved:
            source.notes.append(
                f"{source.name}: no row has the blocked issue of these: {join_eliding_middle(unresolved)}."
            )
        return {id: list(targets) for id, targets in dependencies.items()}

    def get_parent(self, ticket: Ticket) -> Ticket | None:
        return next((self[id] for id in self.parse_linked_ids(ticket.row, "parent") if id in self), None)


def _normalize_id(id: str) -> str:
    """Return `12` for `#12`, and for the `12.0` that pandas writes in a column with missing values."""
    return re.sub(r"^#|^(\d+)\.0$", r"\1", id)


def drop_empty_values(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value not in (None, "", [], {})}


def format_date_cell(row: Row, field: str) -> str:
    """Return a date in ISO format. An ambiguous date, or text such as `Q3`, is returned unchanged."""
    try:
        return str(row.get_date(field) or "")
    except InputError:
        return row.get_text(field)


def note_missing_columns(source: InputSource, sheets: Sequence[Sheet], *fields: str) -> None:
    """Add a note if no sheet has any of `fields`, because an unrecognized header could hide findings."""
    if not any(field in sheet for sheet in sheets for field in fields):
        source.notes.append(
            f"{source.name}: no column holds {fields[0]}. "
            f"If there is one, name it with --column {fields[0]}=HEADER."
        )
