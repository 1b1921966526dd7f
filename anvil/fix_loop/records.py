"""The state of a loop. Checkpoints store these records and reports are rendered from them.

Field names are part of the stored format.
"""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, Literal, Self
from uuid import uuid4

from anvil.engine.records import Finding, Record, Severity, is_severity_at_least
from anvil.engine.run import Outcome, Problem, Status, Usage
from anvil.fix_loop.parameters import AdversarialMode, Parameters

FindingState = Literal["pending", "open", "suggested", "fixed", "deferred", "refuted", "overruled", "dropped"]
"""`pending` awaits reproduction, so no finished loop has it. `overruled` is set by the advisor."""
DeferralCause = Literal[
    "unanchored",
    "not confirmed",
    "new dependency",
    "size cap",
    "failed verification",
    "no usable fix",
    "uncommitted work",
    "second check",
]
ReproductionVerdict = Literal["confirmed", "refuted", "unclear", "narrowed", "downgraded"]
RoundFlag = Literal["clean", "nits_only", "material_findings"]
VerificationStatus = Literal["passed", "pre-existing failures", "reverted", "none detected", "skipped"]
Step = Literal["recall", "review", "reproduce", "advise", "fix", "land", "challenge", "done"]
TerminationReason = Literal[
    "converged", "stalled", "reviewed", "exhausted", "capped", "stopped", "failed", "interrupted"
]
PriorStatus = Literal[
    "open",
    "resolved",
    "reported",
    "deferred",
    "outside",
    "review-dismissed",
    "suppressed",
    "author-resolved",
    "author-explanation-accepted",
]
CLOSED_STATUSES: tuple[PriorStatus, ...] = ("author-resolved", "author-explanation-accepted", "suppressed")
"""A finding that repeats feedback with one of these statuses is reported only if it was reintroduced."""
AdversaryVerdict = Literal["uphold", "modify", "defer", "drop"]
FeedbackStatus = Literal[
    "still-open",
    "resolved-but-still-present",
    "fixed",
    "stale",
    "author-explanation-accepted",
    "reintroduced",
    "not-checked",
]


class LoopRecord(Record):
    """An immutable part of the loop's state."""

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced, without validation."""
        return self.model_copy(update=changes)


class PriorFeedback(LoopRecord):
    """One previous comment on a pull request. `text` and `replies` are untrusted."""

    text: str
    status: PriorStatus
    id: str | None = None
    """The finding id, which a matching finding inherits."""
    legacy: str | None = None
    path: str | None = None
    line: int | None = None
    severity: Severity | None = None
    outdated: bool = False
    urls: tuple[str, ...] = ()
    thread: str | None = None
    ours: bool = False
    replies: tuple[str, ...] = ()
    """The replies of the pull request's author."""
    standing: FeedbackStatus = "not-checked"
    """The status according to the code at the end of the loop."""
    reason: str = ""


class PullRequestContext(LoopRecord):
    """Information about the pull request, from a trusted caller."""

    run_ordinal: int | None = None
    scope: str = ""
    """The stated purpose of the change."""
    prior: tuple[PriorFeedback, ...] = ()


class FindingEvent(LoopRecord):
    round: int
    kind: Literal["raised", "reopened", FindingState]
    """`raised` is recorded in every round in which a reviewer reported the finding."""
    reviewers: tuple[str, ...] = ()
    finding_id: str | None = None
    """For `raised`, the id of the finding in that round's run."""


class TrackedFinding(LoopRecord):
    """One finding, tracked across rounds."""

    id: str
    finding: Finding
    """The latest version, including any narrowed message, lowered severity or modified fix."""
    state: FindingState
    reason: str = ""
    cause: DeferralCause | None = None
    """The category of the reason for which it is deferred."""
    events: tuple[FindingEvent, ...] = ()
    reproduced: ReproductionVerdict | None = None
    prior: int | None = None
    """The index in the context's `prior` of the feedback that it repeats. It gets no new thread."""
    reintroduced: bool = False
    disputed: bool = False
    """Whether the adversaries' verdicts on it conflict."""
    deferred_before: bool = False
    """Whether a previous loop on this target also deferred it."""
    fixed_by: str | None = None
    """The id of the fix plan."""

    @property
    def first_round(self) -> int:
        return self.events[0].round

    @property
    def is_significant(self) -> bool:
        """Whether its severity is at least medium and it is pending, open or deferred."""
        return self.state in ("pending", "open", "deferred") and is_severity_at_least(
            self.finding.severity, "medium"
        )

    @property
    def is_real_defect(self) -> bool:
        """Whether it counts as a real defect: open, fixed, or deferred because a gate rejected its fix."""
        is_unconfirmed = self.cause in ("unanchored", "not confirmed", "second check")
        is_kept_by_veto = self.finding.veto and self.finding.verdict in ("refuted", "unclear")
        return self.state in ("open", "fixed", "deferred") and not (is_unconfirmed or is_kept_by_veto)

    def get_state_after(self, round_number: int) -> str:
        """Return the state at the end of round `round_number`."""
        event_kinds = (e.kind for e in reversed(self.events) if e.round <= round_number)
        return next((kind for kind in event_kinds if kind not in ("raised", "reopened")), "pending")

    def with_state(
        self, round_number: int, state: FindingState, reason: str, cause: DeferralCause | None = None
    ) -> TrackedFinding:
        """Return a copy in `state`, with an event that records the transition."""
        events = (*self.events, FindingEvent(round=round_number, kind=state))
        return self.with_changes(state=state, reason=reason, cause=cause, events=events)


class FollowUp(LoopRecord):
    """A finding outside the scope of this review. It has no id, blocks nothing and is never fixed."""

    finding: Finding
    round: int
    triage: Literal["auto_approved", "needs_triage", "omitted"]
    reason: str


class FixPlan(LoopRecord):
    """A group of findings that one commit fixes, or would fix."""

    id: str
    round: int
    items: tuple[str, ...]
    subject: str
    risks: tuple[str, ...] = ()
    state: Literal["proposed", "applied", "deferred", "dropped"] = "proposed"
    reason: str = ""
    paths: tuple[str, ...] = ()
    """The files that it changed, once applied."""
    commit: str | None = None


class ReviewerSlot(LoopRecord):
    """A reviewer's configuration and, within a round, its result."""

    name: str
    model: str
    slot: int = 0
    lenses: tuple[str, ...] = ()
    outcome: Outcome = "reviewed"
    reason: str = ""
    vote: Literal["PASS", "FAIL", "error"] | None = None
    summary: str = ""
    suggestions: tuple[str, ...] = ()
    """The non-blocking suggestions of its vote. They are never fixed."""
    worth: Usage = Usage()
    """The original usage (before caching) of its review and the verification of its findings."""


class AdvisorDecision(LoopRecord):
    """The advisor's decision, which also applies to later rounds."""

    decision: Literal["continue", "narrow", "stop"]
    verification: str
    root_cause: str
    direction: str
    excluded: tuple[str, ...] = ()


def _combine_votes(votes: Collection[str | None]) -> Literal["PASS", "FAIL"] | None:
    return "FAIL" if "FAIL" in votes else "PASS" if "PASS" in votes else None


class Round(LoopRecord):
    number: int
    adaptive: bool = False
    run: str
    """The id of its review in the store."""
    head: str | None = None
    start: str = ""
    """The target's `tip` at the start of the round."""
    status: Status
    seats: tuple[ReviewerSlot, ...]
    raised: tuple[str, ...] = ()
    """The ids of the findings that were reported in this round, including repeated ones."""
    noticed: dict[Severity, int] = {}
    disagreements: tuple[str, ...] = ()
    """Descriptions of the conflicts between reviewers or between verdicts."""
    flag: RoundFlag | None = None
    """None if the round failed before it was classified."""
    checks: dict[ReproductionVerdict, int] = {}
    check_seconds: float = 0.0
    ruling: AdvisorDecision | None = None
    verification: VerificationStatus | None = None
    continuation: str = ""
    problems: tuple[Problem, ...] = ()
    worth: Usage = Usage()

    @property
    def verdict(self) -> Literal["PASS", "FAIL"] | None:
        """FAIL if any valid vote is FAIL, otherwise PASS if any is PASS. Errors are ignored."""
        return _combine_votes({reviewer_slot.vote for reviewer_slot in self.seats})


class ChallengeResult(LoopRecord):
    """The result of the adversarial passes."""

    mode: AdversarialMode
    roles: tuple[str, ...] = ()
    passes: int = 0
    rulings: dict[str, AdversaryVerdict] = {}
    failures: tuple[str, ...] = ()


class LoopTarget(LoopRecord):
    """The reviewed target, and the revisions that track the progress of the fixes."""

    name: str
    delivery: Literal["none", "commits", "patch"] = "none"
    """Fixes to uncommitted work are delivered as a patch, because a commit would include that work."""
    base: str | None = None
    paths: tuple[str, ...] = ()
    branch: str | None = None
    start: str = ""
    """The commit or tree at which the loop began, or a hash of the diff if it is read-only."""
    tip: str = ""
    """The commit or tree that includes every accepted fix."""
    landed: str = ""
    """The commit or tree that includes every fix that has been delivered to the user."""
    patch: str | None = None
    files: int = 0
    added: int = 0
    deleted: int = 0

    @property
    def changed_lines(self) -> int:
        return self.added + self.deleted


class Loop(LoopRecord):
    format: Literal[1] = 1
    id: str
    created: datetime
    key: str = ""
    """A hash of the request. An unfinished loop with the same key is resumed."""
    preset: str = "engine"
    parameters: Parameters
    pinned: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    place: LoopTarget
    context: PullRequestContext = PullRequestContext()
    recalled: str | None = None
    """The `place.tip` against which prior feedback was last checked."""
    seats: tuple[ReviewerSlot, ...] = ()
    verify_cmd: str | None = None
    step: Step = "review"
    rounds: tuple[Round, ...] = ()
    items: tuple[TrackedFinding, ...] = ()
    plans: tuple[FixPlan, ...] = ()
    follow_ups: tuple[FollowUp, ...] = ()
    next_finding: int = 1
    challenge: ChallengeResult | None = None
    ending: TerminationReason | None = None
    reason: str = ""
    """A sentence that explains why the loop ended."""
    problems: tuple[str, ...] = ()
    """The failures outside the reviews. Any entry makes the status `partial`."""
    usage: Usage = Usage()
    worth: Usage = Usage()

    @classmethod
    def create_empty(cls, target: str, parameters: Parameters) -> Self:
        """Return a new loop with no rounds."""
        return cls(
            id=uuid4().hex, created=datetime.now(UTC), parameters=parameters, place=LoopTarget(name=target)
        )

    @property
    def max_rounds(self) -> int:
        return self.parameters.get_max_rounds(self.place.changed_lines)

    @property
    def verdict(self) -> Literal["PASS", "FAIL"] | None:
        """The last round's verdict.

        In a read-only loop all rounds review the same code, so any FAIL counts.
        """
        return _combine_votes(
            {r.verdict for r in (self.rounds[-1:] if self.parameters.applies_fixes else self.rounds)}
        )

    @property
    def applied(self) -> list[FixPlan]:
        return [plan for plan in self.plans if plan.state == "applied"]

    @property
    def unfixed(self) -> list[TrackedFinding]:
        """The defects that remain in the user's files, including unanchored findings of a valid FAIL vote."""
        uses_votes = self.parameters.protocol == "verdict"
        return [
            item
            for item in self.items
            if (item.is_real_defect or (uses_votes and item.is_significant))
            and (item.state != "fixed" or self.place.delivery == "patch")
        ]

    @property
    def status(self) -> Status:
        if self.ending == "failed" or not self.rounds:
            return "failed"
        has_problems = self.problems or any(round.status != "complete" for round in self.rounds)
        return "partial" if has_problems or self.ending in (None, "interrupted") else "complete"

    def get_round_items(self, round: Round) -> list[TrackedFinding]:
        ids = set(round.raised)
        return [item for item in self.items if item.id in ids]

    def with_items(self, *changed: TrackedFinding) -> Loop:
        """Return a copy in which `changed` replace the items with the same ids. New items are appended."""
        return self.with_changes(items=tuple({item.id: item for item in (*self.items, *changed)}.values()))

    def with_plans(self, *changed: FixPlan) -> Loop:
        return self.with_changes(plans=tuple({plan.id: plan for plan in (*self.plans, *changed)}.values()))

    def with_latest_round(self, **changes: Any) -> Loop:
        """Return a copy with `changes` applied to the latest round."""
        return self.with_changes(rounds=(*self.rounds[:-1], self.rounds[-1].with_changes(**changes)))
