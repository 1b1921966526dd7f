"""Hidden HTML comments by which a later run recognises what a previous run posted."""

import re
from typing import Literal
from urllib.parse import quote, unquote

MarkerKind = Literal["review-anvil", "review-anvil-report", "review-anvil-earlier", "review-anvil-run"]
"""The markers of an inline comment, a report row, a line of previous feedback, and the whole report."""

VERSION = "1"

_TRAILING_MARKER = re.compile(r"<!-- (review-anvil[a-z-]*): ([^<>\n]*) -->[ |]*\Z")


def format_marker(kind: MarkerKind, **fields: object) -> str:
    """Format a marker. Values are percent-encoded, so that none can end the comment or the table cell."""
    values = {name: str(value) for name, value in {"v": VERSION, **fields}.items() if value is not None}
    pairs = " ".join(f"{name}={quote(value, errors='replace')}" for name, value in values.items())
    return f"<!-- {kind}: {pairs.replace('--', '-%2D')} -->"


def split_marker(kind: MarkerKind, text: str) -> tuple[str, dict[str, str]] | None:
    """Return the text before the trailing marker of `kind`, and its fields. Other markers are ignored."""
    match = _TRAILING_MARKER.search(text.rstrip())
    if match is None or match[1] != kind:
        return None
    fields = {name: unquote(value) for name, _, value in (pair.partition("=") for pair in match[2].split())}
    return (text[: match.start()].rstrip(), fields) if fields.get("v") == VERSION else None
