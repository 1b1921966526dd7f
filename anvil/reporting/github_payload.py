"""GitHub's create-review payload: the report as its body, and inline comments where they are possible."""

import re
from typing import Any, NamedTuple

from anvil.engine.diff import parse_diff
from anvil.engine.records import SEVERITIES
from anvil.engine.text import truncate_text
from anvil.reporting.escaping import escape_block, escape_inline
from anvil.reporting.markdown import (
    BODY_LIMIT,
    format_row_caveat,
    format_row_marker,
    render_truncated_markdown,
)
from anvil.reporting.report import Report, Row

SUGGESTIONS = "Suggestions:"
MAX_INLINE_COMMENTS = 50
"""GitHub's secondary rate limit allows 80 comments a minute, and rejects a review with more."""

_TEXT_LIMIT = 1_500
"""The length to which an oversized comment's texts are cut. Escaped, they still fit in `BODY_LIMIT`."""


def build_review_payload(report: Report) -> dict[str, Any]:
    rows = select_inline_rows(report)
    return {
        **({"commit_id": report.commit} if report.commit else {}),
        "event": report.event,
        "body": render_truncated_markdown(report, {row.id for row in rows}),
        "comments": [{**get_comment_position(row), "body": format_comment_body(row)} for row in rows],
    }


def select_inline_rows(report: Report) -> list[Row]:
    """Return the new findings of medium or higher severity within one hunk. GitHub rejects other positions.

    Only the `MAX_INLINE_COMMENTS` most severe are returned. The summary lists the others.
    """
    rows = [row for row in report.get_rows("active") if row.is_significant and not row.is_duplicate]
    diff_lines = _index_diff_lines(report.diff or "", {row.finding.path for row in rows}) if rows else {}

    def is_within_one_hunk(row: Row) -> bool:
        first, last = (
            diff_lines.get((row.finding.path, _get_diff_side(row), line)) for line in row.lines or (0, 0)
        )
        if not first or not last or first.hunk != last.hunk:
            return False
        # Old line numbers are those of the reviewed base, which need not be the pull request's.
        return _get_diff_side(row) == "RIGHT" or any(
            line.quoted and line.text == first.text for line in row.finding.excerpt
        )

    ranked = sorted(filter(is_within_one_hunk, rows), key=lambda row: SEVERITIES.index(row.finding.severity))
    return ranked[:MAX_INLINE_COMMENTS]


def get_comment_position(row: Row) -> dict[str, Any]:
    start, end = row.lines or (None, None)
    first = {"start_line": start, "start_side": _get_diff_side(row)} if start != end else {}
    return {"path": row.finding.path, **first, "line": end, "side": _get_diff_side(row)}


def format_comment_body(row: Row) -> str:
    """Format an inline comment: the message, a bullet for each suggested change, and the marker."""

    def join_blocks(issue: str, fix: str) -> str:
        blocks = [
            escape_block(issue),
            format_row_caveat(row) and f"_{format_row_caveat(row)}_",
            _format_suggestions(fix),
        ]
        return "\n\n".join([*filter(None, blocks), format_row_marker("review-anvil", row)])

    fix = row.finding.fix or ""
    full_text = join_blocks(row.issue, fix)
    if len(full_text) <= BODY_LIMIT:
        return full_text
    return join_blocks(truncate_text(row.issue, _TEXT_LIMIT), truncate_text(fix, _TEXT_LIMIT))


def _format_suggestions(fix: str) -> str:
    if "```" in fix:
        return f"{SUGGESTIONS}\n\n{escape_block(fix)}"
    steps = [
        escape_inline(re.sub(r"^ *(?:[-*]|\d+\.) +(?=\w)", "", line))
        for line in fix.split("\n")
        if line.strip()
    ]
    return "\n- ".join([SUGGESTIONS, *steps]) if steps else ""


def _get_diff_side(row: Row) -> str:
    return "LEFT" if row.finding.anchor.side == "old" else "RIGHT"


class _DiffLine(NamedTuple):
    hunk: int
    text: str


def _index_diff_lines(diff: str, paths: set[str]) -> dict[tuple[str, str, int], _DiffLine]:
    """Map (path, side, line number) to each line of `paths` in `diff`."""
    lines = {}
    for file in parse_diff(diff):
        for hunk in file.hunks if file.path in paths else ():
            for row in hunk.passage.rows():
                if row.mark != "-":
                    lines[file.path, "RIGHT", row.new] = _DiffLine(hunk.line_indexes.start, row.text)
                if row.mark != "+":
                    lines[file.path, "LEFT", row.old] = _DiffLine(hunk.line_indexes.start, row.text)
    return lines
