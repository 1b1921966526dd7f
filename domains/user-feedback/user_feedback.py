"""The user-feedback pack: reviews each feedback item's verbatim text, status and decision."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import model_validator

from anvil.engine.text import join_eliding_middle, truncate_to_line
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Subject,
)
from anvil.packs.anchoring import make_attributing_anchorer
from anvil.packs.notations.statuses import CLOSED, DECLINED, DELIVERED, DUPLICATE, OPEN, Statuses
from anvil.packs.tables import Table, unique

_CLOSED = CLOSED | Statuses.from_names("archived")
_TERMINAL = DELIVERED | DECLINED | _CLOSED
_DISCARDED = DUPLICATE | Statuses.from_names("spam deleted 垃圾")
_RECOGNIZED = _TERMINAL | _DISCARDED | OPEN | Statuses.from_names("accepted")


class Decision(Shape):
    reason: str = ""
    decided_at: str = ""


class Item(Shape):
    id: str
    channel: str = ""
    received_at: str = ""
    verbatim: str = ""
    status: str = ""
    closed: bool | None = None
    """Overrides `status`, for a custom status that anvil does not recognize."""
    decision: Decision | None = None
    spam: bool = False
    duplicate: bool = False
    duplicate_of: str | None = None
    attachment: Any = None
    bytes: int | None = None

    @model_validator(mode="after")
    def _validate_has_content(self) -> Self:
        if "verbatim" not in self.model_fields_set and not self.attachment:
            raise ValueError("give the user's words as `verbatim`, or else an `attachment`")
        return self

    @property
    def path(self) -> str:
        return f"feedback/{self.id}"

    @property
    def has_status(self) -> bool:
        return any(map(str.isalnum, self.status))

    @property
    def reason(self) -> str:
        return self.decision.reason.strip() if self.decision else ""

    @property
    def is_discarded(self) -> bool:
        return self.spam or self.duplicate or bool(self.duplicate_of) or self.status in _DISCARDED

    @property
    def is_closed(self) -> bool:
        if self.closed is not None:
            return self.closed
        return self.status in _TERMINAL if self.has_status else bool(self.reason)

    @property
    def status_summary(self) -> str:
        """The item's channel, date, status and decision on one line."""
        decided = f" on {self.decision.decided_at}" if self.decision and self.decision.decided_at else ""
        details = [
            self.channel and f"channel: {self.channel}",
            self.received_at and f"received: {self.received_at}",
            f"status: {self.status or 'none'}",
            f"decision{decided}: {truncate_to_line(self.reason, 600)}" if self.reason else "no decision",
        ]
        return "; ".join(filter(None, details))


class Ledger(Input):
    feedback: Annotated[list[Item], unique("id")] = []

    @cached_property
    def items_by_id(self) -> Table[Item]:
        return Table("feedback", self.feedback)

    @cached_property
    def has_any_reason(self) -> bool:
        return any(item.reason for item in self.feedback)


class FeedbackExists(Locator[Ledger]):
    fact = "feedback"
    prompt_description = "The item exists, and a quote beside it is that item's."
    feedback_id: str
    status: str | None = None

    def recompute(self, data: Ledger) -> Fact:
        item = data.items_by_id[self.feedback_id]
        return Fact(
            item.path,
            f"{item.id} {self.check_and_describe(item, data)} ({item.status_summary}).",
            {"status": item.status},
        )

    def check_and_describe(self, item: Item, data: Ledger) -> str:
        """Return the predicate of the fact's statement. Subclasses raise `Mismatch` if it does not hold."""
        return "is closed" if item.is_closed else "is not closed"

    @classmethod
    def suspects(cls, data: Ledger) -> Iterator[Self]:
        return (cls(feedback_id=item.id) for item in data.feedback)


class UnclosedFeedback(FeedbackExists):
    fact = "unclosed"
    rule = "unclosed"
    prompt_description = "The item has not been closed."

    def check_and_describe(self, item: Item, data: Ledger) -> str:
        if item.is_closed:
            raise Mismatch(f"{item.id} is closed")
        return "has not been closed"


class ClosedWithoutReason(FeedbackExists):
    fact = "unexplained"
    rule = "closed-without-reason"
    prompt_description = "The item was closed or declined with no reason on record."

    def check_and_describe(self, item: Item, data: Ledger) -> str:
        # If no item has a reason, the export does not record reasons, so `closed` needs none.
        needs_reason = item.status in DECLINED or (item.status in _CLOSED and data.has_any_reason)
        if item.reason or not (needs_reason and item.is_closed):
            raise Mismatch(f"{item.id} is open, was delivered, or has a reason")
        return "was closed with no reason on record"


def list_feedback(data: Ledger) -> Enumeration:
    candidates = [
        Candidate(
            id=item.path,
            path=item.path,
            title=f"[{item.status_summary}]",
            text=item.verbatim,
            locator=FeedbackExists(feedback_id=item.id).as_json(),
            binary=bool(item.attachment) and not item.verbatim.strip(),
            deleted=item.is_discarded,
            size=item.bytes,
            part={"feedback": [item]},
        )
        for item in data.feedback
    ]
    unknown_statuses = sorted(
        {i.status for i in data.feedback if i.has_status and i.status not in _RECOGNIZED and i.closed is None}
    )
    note = (
        f"Statuses taken as not closed: {join_eliding_middle(unknown_statuses)}. If they are, "
        "set `closed` on the items."
    )
    return Enumeration(candidates, notes=[note] if unknown_statuses else [])


def search_feedback(subject: Subject, text: str) -> Iterator[str]:
    data: Ledger = subject.data
    for item in data.feedback:
        if item.path in subject.documents and text.casefold() in item.verbatim.casefold():
            yield f"{item.path} [{item.status_summary}]: {truncate_to_line(item.verbatim, 200)}"


SIMILAR_TOOL = EvidenceTool(
    search_feedback,
    name="similar",
    description="List the items that mention this text, in any letter case, with what became of each.",
    max_items=40,
)


pack = Pack(
    id="user-feedback",
    title="User feedback",
    orientation="recall-first",
    format="feedback-ledger",
    input=Ledger,
    convention="feedback/ledger.json",
    source=list_feedback,
    anchorer=make_attributing_anchorer(
        lambda _, path: FeedbackExists(feedback_id=path.removeprefix("feedback/"))
    ),
    tools=[READ, SEARCH, SIMILAR_TOOL],
    locators=[FeedbackExists, UnclosedFeedback, ClosedWithoutReason],
    default_paths=(),
)
