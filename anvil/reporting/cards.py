"""HTML views of findings, source excerpts and diffs."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

from markupsafe import Markup

from anvil.engine.errors import InputError
from anvil.engine.records import Finding, SourceLine
from anvil.engine.text import escape_control_characters, format_count
from anvil.reporting.highlighting import MAX_EXCERPT_LINES, get_token_class, tokenize_lines, truncate_excerpt
from anvil.reporting.html import View, note, stack
from anvil.reporting.summary import format_model_names, format_unanchored_reason
from anvil.reporting.transcript_pages import CallViewer

_Segments = list[tuple[str, bool]]


def _highlight_tokens(segments: Iterable[tuple[Any, str]]) -> Markup:
    span = Markup('<span class="{}">{}</span>')
    return Markup().join(
        span.format(name, escape_control_characters(text))
        if (name := get_token_class(kind))
        else escape_control_characters(text)
        for kind, text in segments
    )


def render_source(lines: Sequence[SourceLine], path: str, limit: int = MAX_EXCERPT_LINES) -> View:
    """Render up to `limit` numbered lines with syntax highlighting, and mark the quoted ones."""
    displayed, omitted_count = truncate_excerpt(lines, limit)
    rows = list(zip(displayed, map(_highlight_tokens, tokenize_lines(displayed, path)), strict=True))
    text = "\n".join(f"{line.number} {line.mark}{line.text}" for line in displayed)
    return View.from_template("source", text, rows=rows, more=omitted_count)


def render_diff(diff_lines: Sequence[str]) -> View:
    """Render the added and removed lines of a unified diff that has no header."""
    lines = [line for line in diff_lines if line[0] in "+-" and line[1:].strip()]
    displayed = lines[:MAX_EXCERPT_LINES]
    rows = [(line[0], [(line[1:], False)]) for line in displayed]
    for index, (old, new) in enumerate(pairwise(displayed)):
        if (old[0], new[0]) == ("-", "+") and (segments := _diff_words(old[1:], new[1:])):
            rows[index : index + 2] = zip("-+", segments, strict=True)
    return View.from_template("changes", "\n".join(lines), rows=rows, more=len(lines) - MAX_EXCERPT_LINES)


def _diff_words(old: str, new: str) -> tuple[_Segments, _Segments] | None:
    """Split two similar lines into (text, is_changed) segments, or return None if they differ too much."""
    before, after = re.findall(r"\S+\s*", f"{old} "), re.findall(r"\S+\s*", f"{new} ")
    matcher = SequenceMatcher(None, before, after)
    if matcher.ratio() < 0.5:
        return None
    opcodes = matcher.get_opcodes()
    return (
        [("".join(before[start:end]), operation != "equal") for operation, start, end, _, _ in opcodes],
        [("".join(after[start:end]), operation != "equal") for operation, _, _, start, end in opcodes],
    )


def render_finding_card(
    finding: Finding, badge: str = "", *, blind: bool = False, viewer: CallViewer | None = None
) -> View:
    """Render a finding next to its source, with an optional `badge`.

    `blind` hides the verdict and disposition. `viewer` adds buttons that open the finding's model calls.
    """
    text = f"{finding.disposition}: [{finding.severity}] {finding.location}: {finding.message}"
    code = render_source(finding.excerpt, finding.path).body if finding.excerpt else None
    return View.from_template(
        "card",
        text,
        finding=finding,
        source=code,
        blind=blind,
        remark=badge,
        call_buttons=viewer and viewer.render_finding_buttons(finding.id),
        reviewers=format_model_names(*finding.reviewers),
        unanchored=None if finding.anchor.anchored else format_unanchored_reason(finding.anchor),
    )


def render_finding_cards(
    findings: Sequence[Finding],
    *,
    limit: int = 50,
    empty: str = "No findings.",
    viewer: CallViewer | None = None,
) -> View:
    """Render a card for each of the first `limit` findings, and the number of the others."""
    if type(limit) is not int or limit < 0:
        raise InputError(f"limit: expected a non-negative integer, got {limit!r}.")
    if not findings:
        return note(empty)
    footer = (
        note(f"And {format_count(len(findings) - limit, 'more finding')}.") if len(findings) > limit else None
    )
    return stack(*(render_finding_card(finding, viewer=viewer) for finding in findings[:limit]), footer)
