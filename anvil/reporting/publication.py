"""The records that publishing adds to a result: the rewritten findings, and the posted review."""

from typing import Literal

from anvil.engine.records import Record
from anvil.engine.run import Usage
from anvil.engine.text import format_count

ReviewEvent = Literal["APPROVE", "COMMENT"]


# Its name is part of the rewriting model's reply schema, as a docstring would be.
class Wording(Record):
    id: str
    issue: str
    fix: str = ""


class RewriteResult(Record):
    """The result of the clarity pass, in which a model rewrites a loop's findings."""

    wordings: tuple[Wording, ...] = ()
    fallback: str | None = None
    """Why the pass failed. If set, every finding keeps its original text."""
    usage: Usage = Usage()


class PostedReview(Record):
    """The result of posting a review on a pull request."""

    url: str
    event: ReviewEvent | None = None
    """None if the pull request already had this report, so that nothing was sent."""
    comments: int = 0
    resolved: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        action = f"Posted {self.event} with {format_count(self.comments, 'inline comment')}"
        resolved = [f"Resolved {format_count(len(self.resolved), 'thread')}."] if self.resolved else []
        return "\n".join(
            [f"{action if self.event else 'Already posted'}: {self.url}", *resolved, *self.notes]
        )
