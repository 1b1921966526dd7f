"""Reads requirements and plans from a tracker export, or from one table of each."""

from collections.abc import Container
from typing import Any

from anvil.engine.text import format_count
from anvil.sources.cells import MISSING_VALUES, parse_number_candidates
from anvil.sources.input_source import InputSource
from anvil.sources.readers.tickets import (
    FIELDS,
    TABLE_INPUTS,
    Ticket,
    Tickets,
    drop_empty_values,
    note_missing_columns,
)
from anvil.sources.sheets import Row, read_source_sheets

ACCEPTED_INPUTS = TABLE_INPUTS

_FIELDS = {
    **FIELDS,
    "serves": ["Outward issue link (Implements)", "Implements", "Requirements", "Requirement IDs"],
    "priority": [],
    "sourceQuoteId": ["Source quote", "Source"],
    "metric": ["Metric name", "metric.name", "Success metric", "KPI"],
    "baseline": ["Metric baseline", "metric.baseline"],
    "target": ["Metric target", "metric.target"],
    "window": ["Metric window", "metric.window"],
    "risks": ["Risk"],
}
_REQUIREMENT_TYPES = {"requirement", "need", "epic", "initiative", "goal", "idea", "需求"}
_STORY_TYPES = {"story", "user-story", "feature", "new-feature"}
"""These are plans if the export has epics, and requirements otherwise."""
_IGNORED_TYPES = {"bug", "defect", "incident", "test", "test-case"}
_MAX_PARENT_DEPTH = 20


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if not (sheets := read_source_sheets(source, _FIELDS, ["id", "title"])):
        return None
    tickets = Tickets(sheets)
    requirement_tickets, dependencies = _select_requirements(tickets), tickets.collect_dependencies(source)
    others = [ticket for id, ticket in tickets.items() if id not in requirement_tickets]
    plans = [
        _build_plan(t, _find_served_requirements(t, tickets, requirement_tickets), dependencies[t.id])
        for t in others
        if t.type not in _IGNORED_TYPES
    ]
    if plans:
        note_missing_columns(source, sheets, "serves", "parent")
        note_missing_columns(source, sheets, "metric")
    if ignored_count := len(others) - len(plans):
        source.notes.append(
            f"{source.name}: {format_count(ignored_count, 'bug or test', 'bugs and tests')} left out."
        )
    if not any(ticket.type for ticket in tickets.values()):
        source.notes.append(
            f"{source.name}: no column holds type, so its rows were taken as "
            f"{format_count(len(requirement_tickets), 'requirement')} and {format_count(len(plans), 'plan')}."
        )
    requirements = [ticket.to_record("priority", "sourceQuoteId") for ticket in requirement_tickets.values()]
    return {"requirements": requirements, "plans": plans}


def _select_requirements(tickets: Tickets) -> dict[str, Ticket]:
    types = (
        _REQUIREMENT_TYPES
        if any(ticket.type in _REQUIREMENT_TYPES for ticket in tickets.values())
        else _STORY_TYPES
    )
    served = {id for ticket in tickets.values() for id in tickets.parse_linked_ids(ticket.row, "serves")}

    def is_requirement(ticket: Ticket) -> bool:
        if ticket.type:
            return ticket.type in types
        sheet = ticket.row.sheet
        is_plan_sheet = "serves" in sheet or "metric" in sheet or "plans" in sheet.title.lower().split()
        return not is_plan_sheet or ticket.id in served or ticket.id.lower().startswith("req")

    return {id: ticket for id, ticket in tickets.items() if is_requirement(ticket)}


def _find_served_requirements(
    ticket: Ticket, tickets: Tickets, requirement_tickets: Container[str]
) -> list[str]:
    """Return the ids in the `serves` column, or else the parent. A sub-task inherits from its parent plan."""
    for _ in range(_MAX_PARENT_DEPTH):
        if linked_ids := tickets.parse_linked_ids(ticket.row, "serves"):
            return linked_ids
        parent = tickets.get_parent(ticket)
        if parent is None or parent.id in requirement_tickets:
            return tickets.parse_linked_ids(ticket.row, "parent")
        ticket = parent
    return []


def _build_plan(ticket: Ticket, serves: list[str], deps: list[str]) -> dict[str, Any]:
    row = ticket.row
    levels = {name: _parse_metric_level(row, name) for name in ("baseline", "target")}
    metric = drop_empty_values({"name": row.get_text("metric"), **levels, "window": row.get_text("window")})
    links = {"serves": serves, "metric": metric, "deps": deps, "risks": row.get_texts("risks")}
    unknown = {} if metric or "metric" in row.sheet else {"metricKnown": False}
    return ticket.to_record("owner") | drop_empty_values(links) | unknown


def _parse_metric_level(row: Row, field: str) -> float | str | None:
    """Parse a plain number. A value with a unit, such as `60 s` or `12%`, stays text."""
    text = row.get_text(field)
    is_plain_number = text.lower() in MISSING_VALUES or (
        parse_number_candidates(text) and not text.endswith("%")
    )
    return row.get_number(field) if is_plain_number else text
