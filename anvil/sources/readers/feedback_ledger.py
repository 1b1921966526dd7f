"""Reads feedback items from a tracker, help desk or survey export."""

from typing import Any

from anvil.packs.notations.statuses import OPEN
from anvil.sources.cells import MISSING_VALUES, parse_date_candidates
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
from anvil.sources.sheets import read_source_sheets

ACCEPTED_INPUTS = TABLE_INPUTS

_FIELDS = {
    "id": [*FIELDS["id"], "Feedback ID"],
    "verbatim": ["Feedback", "Description", "Body", "Text", "Message", "Comment", "Review", "反馈内容"],
    "subject": ["Summary", "Title"],
    "channel": ["Source", "Via", "渠道"],
    "receivedAt": ["Created", "Created at", "Received", "Submitted at", "Date", "Timestamp"],
    "status": FIELDS["status"],
    "statusCategory": FIELDS["statusCategory"],
    "closed": [],
    "resolution": FIELDS["resolution"],
    "reason": ["Decision reason", "decision.reason", "Decision"],
    "decidedAt": ["decision.decidedAt", "Resolved", "Closed at", "Solved at"],
    "labels": FIELDS["labels"],
    "url": FIELDS["url"],
    "attachment": ["Attachments"],
}
_NO_RESOLUTION = MISSING_VALUES | {"unresolved", "reopened"}


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if not (sheets := read_source_sheets(source, _FIELDS, ["verbatim", "subject"])):
        return None
    note_missing_columns(source, sheets, "verbatim")
    note_missing_columns(source, sheets, "status", "closed", "reason")
    return {"feedback": [_parse_feedback_item(ticket) for ticket in Tickets(sheets).values()]}


def _parse_feedback_item(ticket: Ticket) -> dict[str, Any]:
    row = ticket.row
    resolution = "" if row.get_text("resolution").lower() in _NO_RESOLUTION else row.get_text("resolution")
    labels = {mark.lower() for mark in (*row.get_list("labels"), resolution)}
    # Custom statuses are ambiguous, but Jira assigns each to To Do, In Progress or Done.
    category = row.get_text("statusCategory").lower()
    resolved = (
        bool(resolution) and row.get_text("status") not in OPEN
    )  # A reopened item keeps its resolution.
    closed = category == "done" if category else resolved or None
    if closed_cell := row.get_text("closed"):  # A boolean, or the closing date.
        closed = bool(parse_date_candidates(closed_cell)) or row.get_boolean("closed")
    decision = {
        "reason": row.get_text("reason") or resolution,
        "decidedAt": format_date_cell(row, "decidedAt"),
    }
    record = {
        "id": ticket.id,
        "channel": row.get_text("channel"),
        "receivedAt": format_date_cell(row, "receivedAt"),
        "status": row.get_text("status"),
        "closed": closed,
        "decision": drop_empty_values(decision),
        "spam": "spam" in labels or None,
        "duplicate": "duplicate" in labels or None,
        "attachment": bool(row.get_text("attachment")) or None,
    }
    text_parts = dict.fromkeys([row.get_text("subject"), *row.get_texts("verbatim")])
    return {**drop_empty_values(record), "verbatim": "\n".join(filter(None, text_parts))}
