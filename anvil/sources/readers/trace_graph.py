"""Reads a trace graph from a tracker export, an edge list or a traceability matrix."""

import re
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.text import join_eliding_middle, to_kebab_case
from anvil.packs.notations.statuses import Statuses
from anvil.sources.input_source import InputSource
from anvil.sources.readers.tickets import FIELDS, TABLE_INPUTS, Tickets, drop_empty_values
from anvil.sources.sheets import Row, Sheet, read_source_sheets

ACCEPTED_INPUTS = TABLE_INPUTS

_STAGES = {
    "feedback": ["Bug", "Defect", "Incident", "Support request"],
    "requirement": ["Requirements", "Req", "Story", "User story", "Epic", "Feature", "Need"],
    "plan": ["Plans", "Initiative"],
    "design": ["Designs", "Spec", "Specification", "ADR"],
    "implementation": ["Task", "Sub-task", "Subtask", "Code", "Commit", "Pull request"],
    "case": ["Cases", "Test case", "Test cases", "Test", "Tests"],
}
"""The stages in order, each with the ticket types and matrix headers that map to it."""
_STAGE_BY_NAME = {to_kebab_case(name): stage for stage, names in _STAGES.items() for name in (stage, *names)}
_MATRIX_STAGES = [stage for stage in _STAGES if stage != "feedback"]

_FIELDS = {
    **{name: headers for name, headers in FIELDS.items() if name not in ("dependsOn", "blocks")},
    "ref": ["URL", "Reference"],
    "tracesTo": ["Covered by", "Verified by", "Tested by", "Implemented by", "Downstream", "Links"],
    "tracesFrom": ["Covers", "Verifies", "Implements", "Derived from", "Upstream"],
    "from": ["From ID", "Source ID", "Source"],
    "to": ["To ID", "Target ID", "Target"],
    "kind": ["Link type", "Relation", "Type"],
    **{s: [*(f"{name} ID" for name in (s, *_STAGES[s])), s, *_STAGES[s]] for s in _MATRIX_STAGES},
}
_JIRA_LINK = re.compile(r"(in|out)ward issue link \((.+)\)", re.IGNORECASE)
_PLACEHOLDERS = Statuses.from_names(
    "tbd tbc tba todo pending missing no notcovered uncovered nottested untested notstarted 待定 无"
)
"""Placeholders in a matrix cell that mean that the requirement is not covered."""
_NON_TRACE_LINK_TYPES = ("blocks", "cloners", "duplicate", "relates")


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if not (sheets := read_source_sheets(source, _FIELDS, ["id", "url", "from", "requirement"])):
        return None
    edge_sheets = [sheet for sheet in sheets if "from" in sheet and "to" in sheet]
    matrices = [sheet for sheet in sheets if sheet not in edge_sheets and _is_traceability_matrix(sheet)]
    node_sheets = [sheet for sheet in sheets if sheet not in edge_sheets + matrices]
    for sheet in node_sheets:
        if not ("id" in sheet or "url" in sheet):
            raise InputError(f"{sheet.name}: no column holds id. Name it with --column id=HEADER.")
    tickets = Tickets(node_sheets)
    nodes = {}
    for id, ticket in tickets.items():
        type_name = ticket.type or to_kebab_case(ticket.row.sheet.title)
        nodes[id] = ticket.to_record("ref") | drop_empty_values({"type": _STAGE_BY_NAME.get(type_name)})
    if unknown := sorted({ticket.type for ticket in tickets.values()} - {"", *_STAGE_BY_NAME}):
        source.notes.append(
            f"{source.name}: these types are none of {', '.join(_STAGES)}: {join_eliding_middle(unknown)}."
        )
    edges = list(_iter_ticket_edges(tickets))
    for row in (row for sheet in edge_sheets for row in sheet):
        endpoints = product(
            *(tickets.parse_linked_ids(row, end) for end in ("from", "to") if row.get_required_text(end))
        )
        edges += [
            (source_id, target_id, row.get_text("kind") or "traces-to") for source_id, target_id in endpoints
        ]
    for row in (row for sheet in matrices for row in sheet):
        chain = {stage: ids for stage in _MATRIX_STAGES if (ids := _parse_matrix_cell(row, stage, tickets))}
        for stage, ids in chain.items():
            title_field = (
                {"title": row.get_text("title") or row.get_text("description")}
                if stage == "requirement"
                else {}
            )
            nodes.update(
                {
                    id: drop_empty_values({"id": id, "type": stage, **title_field})
                    for id in ids
                    if id not in nodes
                }
            )
        edges += [
            (*endpoints, "traces-to") for sides in pairwise(chain.values()) for endpoints in product(*sides)
        ]
    if nodes and not edges:
        source.notes.append(
            f"{source.name}: no links were found. Name their column with --column tracesTo=HEADER."
        )
    links = [
        {"from": source_id, "to": target_id, "kind": kind}
        for source_id, target_id, kind in dict.fromkeys(edges)
    ]
    return {"nodes": list(nodes.values()), "edges": links}


def _is_traceability_matrix(sheet: Sheet) -> bool:
    """Return whether the sheet has one row per requirement and one column per stage."""
    return (
        "requirement" in sheet and "type" not in sheet and sum(stage in sheet for stage in _MATRIX_STAGES) > 1
    )


def _parse_matrix_cell(row: Row, stage: str, tickets: Tickets) -> list[str]:
    """Parse a cell as a list of ids, or as free text that is not split at commas."""
    names = tickets.parse_linked_ids(row, stage)
    if any(" " in name and name not in tickets and not re.search(r"\d", name) for name in names):
        names = [
            line for text in row.get_texts(stage) for line in filter(None, map(str.strip, text.split("\n")))
        ]
    return [
        name for name in names if name in tickets or (re.search(r"\w", name) and name not in _PLACEHOLDERS)
    ]


def _iter_ticket_edges(tickets: Tickets) -> Iterator[tuple[str, str, str]]:
    jira_link_columns = {
        sheet: [
            (index, link)
            for index, header in sheet.list_unmapped_columns()
            if (link := _JIRA_LINK.match(header))
        ]
        for sheet in {ticket.row.sheet for ticket in tickets.values()}
    }
    for id, ticket in tickets.items():
        row = ticket.row
        yield from ((id, other, "traces-to") for other in tickets.parse_linked_ids(row, "tracesTo"))
        for field in ("tracesFrom", "parent", "requirement"):
            yield from (
                (other, id, "traces-to") for other in tickets.parse_linked_ids(row, field) if other != id
            )
        for position, link in jira_link_columns[row.sheet]:
            kind = "relates-to" if link[2].lower() in _NON_TRACE_LINK_TYPES else to_kebab_case(link[2])
            for other in tickets.parse_linked_ids(row, position):
                if kind != "relates-to" or other in tickets:
                    yield (id, other, kind) if link[1].lower() == "out" else (other, id, kind)
