"""The anchorer of packs that review a diff."""

from pydantic import AliasChoices, Field, ValidationError

from anvil.engine.anchor_resolution import anchor_quote
from anvil.engine.errors import format_validation_error
from anvil.engine.records import Anchor, Claim, Record, Side
from anvil.packs.anchoring import anchor_claim
from anvil.packs.context import Subject

_LINE_RANGE_KEYS = {"startLine", "start", "endLine", "end", "hunkIndex"}


class LineRangeLocator(Record):
    """The line range of a quote. Prompts do not request it, because the `line` hint uses fewer tokens."""

    start: int = Field(validation_alias=AliasChoices("startLine", "start"))
    end: int | None = Field(default=None, validation_alias=AliasChoices("endLine", "end"))
    hunk: int | None = Field(default=None, validation_alias="hunkIndex")
    side: Side | None = None


def anchor_in_diff(claim: Claim, subject: Subject) -> Anchor:
    """Anchor a claim like `anchor_claim`, and also accept a line range as the locator.

    Args:
        claim: The claim. A `{startLine, endLine?, hunkIndex?, side?}` locator must contain its quote.
        subject: The diff under review.

    Returns:
        The anchor, which is refused if the quote is missing or outside the range.
    """
    fields = {name: value for name, value in (claim.locator or {}).items() if value is not None}
    if "fact" in fields or not fields.keys() & _LINE_RANGE_KEYS:
        return anchor_claim(claim, subject)
    try:
        line_range = LineRangeLocator.model_validate(fields)
    except ValidationError as error:
        return Anchor.refused("locator-mismatch", f"not a locator of lines: {format_validation_error(error)}")
    if claim.quote is None:
        return Anchor.refused("no-excerpt", "line numbers alone cannot be recomputed; add the quote")
    hinted_claim = claim.model_copy(
        update={"line": claim.line or line_range.start, "side": line_range.side or claim.side}
    )
    last_line = line_range.start if line_range.end is None else line_range.end
    anchor = anchor_quote(hinted_claim, subject.corpus, within=(line_range.start, last_line))
    if anchor.path is None or anchor.start is None or anchor.end is None:
        return anchor
    is_old = anchor.side == "old"
    rows = subject.documents[anchor.path].rows
    hunks = (row.passage for row in rows if (row.old if is_old else row.new) == anchor.start)
    if (
        anchor.start < line_range.start
        or (line_range.end is not None and anchor.end > line_range.end)
        or line_range.side not in (None, anchor.side)
        or (line_range.hunk is not None and line_range.hunk not in hunks)
    ):
        return Anchor.refused(
            "locator-mismatch", f"the quote is at {anchor.location}, not where the locator says"
        )
    return anchor.model_copy(
        update={"tier": "declared-locator", "drift": anchor.drift if claim.line else None}
    )
