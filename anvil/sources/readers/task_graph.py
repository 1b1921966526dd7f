"""Reads tasks, milestones and risks from a tracker export."""

from typing import Any

from anvil.sources.cells import MISSING_VALUES, parse_number_candidates, quote_cell
from anvil.sources.input_source import InputSource
from anvil.sources.readers.tickets import (
    FIELDS,
    TABLE_INPUTS,
    Ticket,
    Tickets,
    drop_empty_values,
    format_date_cell,
    note_missing_columns,
)
from anvil.sources.sheets import Row, Sheet, read_source_sheets

ACCEPTED_INPUTS = TABLE_INPUTS

_FIELDS = {
    **FIELDS,
    "estimateDays": ["Estimate (days)", "Duration (days)", "Effort (days)", "Days"],
    "estimateSeconds": ["Original estimate"],
    "milestone": ["Fix versions", "Fix version/s", "milestone.title", "里程碑"],
    "milestoneDue": ["Milestone due date", "milestone.dueOn", "milestone.due_on"],
    "due": ["Due date", "Deadline"],
    "tasks": [],
    "trigger": [],
    "impact": [],
    "mitigation": [],
}
_SECONDS_PER_WORKING_DAY = 8 * 3600
"""Jira's default working day. Jira exports estimates in seconds."""


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if not (sheets := read_source_sheets(source, _FIELDS, ["id", "title"])):
        return None
    note_missing_columns(source, sheets, "dependsOn", "blocks")
    tickets = Tickets(sheets)
    dependencies = tickets.collect_dependencies(source)
    sheets_in_seconds = {sheet for sheet in sheets if _has_estimates_in_seconds(sheet, source)}
    tasks, risks, milestones = [], [], {}
    for ticket in tickets.values():
        if _has_ticket_type(ticket, "risk"):
            risks.append(ticket.to_record("trigger", "impact", "mitigation"))
        elif _has_ticket_type(ticket, "milestone"):
            milestones[ticket.id] = _build_milestone(
                ticket, [*tickets.parse_linked_ids(ticket.row, "tasks"), *dependencies[ticket.id]]
            )
        else:
            schedule_fields = {
                "estimateDays": _parse_estimate_days(ticket.row, ticket.row.sheet in sheets_in_seconds),
                "dependsOn": dependencies[ticket.id],
            }
            tasks.append(ticket.to_record("owner") | drop_empty_values(schedule_fields))
    milestone_ids_by_title = {milestone.get("title"): id for id, milestone in milestones.items()}
    for ticket in (tickets[task["id"]] for task in tasks):
        for name in ticket.row.get_texts("milestone"):
            name = milestone_ids_by_title.get(name, name)
            milestone = milestones.setdefault(name, {"id": name, "tasks": []})
            milestone.update(
                drop_empty_values(
                    {"due": milestone.get("due") or format_date_cell(ticket.row, "milestoneDue")}
                )
            )
            milestone["tasks"].append(ticket.id)
        if parent := tickets.get_parent(ticket):  # An epic is treated as a milestone of its tasks.
            if parent.id not in milestones:
                milestones[parent.id] = _build_milestone(parent, [parent.id])
            milestones[parent.id]["tasks"].append(ticket.id)
    for milestone in milestones.values():
        milestone["tasks"] = list(dict.fromkeys(milestone["tasks"]))
    return {"tasks": tasks, "milestones": list(milestones.values()), "risks": risks}


def _has_ticket_type(ticket: Ticket, kind: str) -> bool:
    """Match `kind` against the ticket's type, or else against the name of its sheet or file."""
    return ticket.type == kind if ticket.type else f"{kind}s" in ticket.row.sheet.title.lower().split()


def _build_milestone(ticket: Ticket, tasks: list[str]) -> dict[str, Any]:
    return {
        **ticket.to_record(),
        **drop_empty_values({"due": format_date_cell(ticket.row, "due")}),
        "tasks": tasks,
    }


def _has_estimates_in_seconds(sheet: Sheet, source: InputSource) -> bool:
    """Return whether every estimate is a multiple of 60, as in Jira.

    Other trackers put hours or `2d 4h` under the same header.
    """
    for row in sheet:
        text = row.get_text("estimateSeconds")
        if text.lower() not in MISSING_VALUES and not any(
            value % 60 == 0 for value in parse_number_candidates(text).values()
        ):
            source.notes.append(
                f"{row.location}: the estimate {quote_cell(text)} is not Jira's count of seconds, "
                "so its column was not read. Give days with --column estimateDays=HEADER."
            )
            return False
    return True


def _parse_estimate_days(row: Row, in_seconds: bool) -> float | None:
    if (days := row.get_number("estimateDays")) is not None or not in_seconds:
        return days
    seconds = row.get_number("estimateSeconds")
    return None if seconds is None else round(seconds / _SECONDS_PER_WORKING_DAY, 3)
