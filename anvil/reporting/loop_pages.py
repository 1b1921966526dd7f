"""HTML views of a loop."""

from collections.abc import Mapping
from typing import Any

from anvil.engine.run import Run
from anvil.fix_loop.records import Loop, TrackedFinding
from anvil.reporting import loop_frames as frames
from anvil.reporting.html import View, note, render_preformatted, stack, table
from anvil.reporting.loop_summary import format_next_steps, format_outcome, format_transcript
from anvil.reporting.pages import render_unreviewed_paths
from anvil.reporting.summary import format_caveats, format_usage
from anvil.reporting.transcript import open_call_viewer
from anvil.reporting.transcript_pages import CallViewer


def render_loop_page(loop: Loop, run: Run) -> View:
    viewer = open_call_viewer(loop)
    is_complete = loop.status == "complete" and not run.unread
    return stack(
        note(" ".join([format_outcome(loop), *format_caveats(run)]), "heading" if is_complete else "warning"),
        note(f"{loop.place.name}. {format_usage(loop.usage)}"),
        *map(note, [*run.notes[:20], *format_next_steps(loop)]),
        render_rounds_table(loop),
        _render_findings_table(loop, viewer),
        render_unreviewed_paths(run) if loop.rounds else None,
        render_preformatted(format_transcript(loop), "Each round's summary"),
        viewer.render_collapsed_call_list(),
        viewer.render_popovers(),
    )


def render_metrics_table(frame: Any, formats: Mapping[str, str] | None = None) -> View:
    """Render `frame` as a table, without the columns that are all null."""
    non_null_columns = frame.select(column.name for column in frame if column.null_count() < len(column))
    return table(non_null_columns, formats={"usd": "${:,.4f}", **(formats or {})})


def render_rounds_table(loop: Loop) -> View:
    return render_metrics_table(frames.build_rounds_frame(loop))


def render_findings_table(loop: Loop, limit: int = 100) -> View:
    """Tabulate the findings with their state histories and model calls, unresolved ones first."""
    viewer = open_call_viewer(loop)
    return stack(_render_findings_table(loop, viewer, limit), viewer.render_popovers())


def _render_findings_table(loop: Loop, viewer: CallViewer, limit: int = 100) -> View:
    items = sorted(loop.items, key=lambda item: (not item.is_significant, item.state != "fixed"))
    rows = [
        {
            "id": item.id,
            "severity": item.finding.severity,
            "place": item.finding.location,
            "finding": item.finding.message,
            "story": _format_state_history(item),
        }
        for item in items
    ]
    buttons = [viewer.render_finding_buttons(item.id) for item in items[:limit]]
    return table(rows, limit=limit, row_actions=buttons) if rows else note("No finding was raised.")


def _format_state_history(item: TrackedFinding) -> str:
    """Return text such as `round 1: fixed; round 2: reopened, fixed`, with the reason unless it is fixed."""
    rounds: dict[int, list[str]] = {}
    for event in item.events:
        if event.kind != "raised":
            rounds[event.round] = [
                *(["reopened"] if "reopened" in rounds.get(event.round, ()) else []),
                event.kind,
            ]
    history = "; ".join(f"round {number}: {', '.join(kinds)}" for number, kinds in rounds.items())
    return history if item.reason == item.state or item.state == "fixed" else f"{history} ({item.reason})"
