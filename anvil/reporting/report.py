"""The format-independent report of a review or a loop."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from anvil.engine.records import Finding, hash_json, is_severity_at_least
from anvil.engine.run import Run, Status
from anvil.engine.text import format_count, join_first_names
from anvil.engine.unread import INCOMPLETE_REASONS, UnreadFile, format_unread_groups, format_unread_remedy
from anvil.reporting.publication import ReviewEvent

RowState = Literal["active", "set-aside", "outside", "fixed"]

_MAX_LISTED_PATHS = 200
_CLOSED_BY_DECISION = ("suppressed", "author-explanation-accepted")
"""The statuses that later runs can read only from a posted report."""


@dataclass(frozen=True)
class Row:
    """One finding in a report."""

    id: str
    finding: Finding
    state: RowState
    reason: str = ""
    """Why it is not active."""
    in_file: bool = False
    """Whether its path is a real file, and not a record of a structured input."""
    lines: tuple[int, int] | None = None
    """Its lines in that file, unless they have been edited since."""
    is_duplicate: bool = False
    """Whether the pull request already has this finding, so that it opens no thread."""
    previous_name: str | None = None
    """The name of the previous feedback that it repeats, so that the history keeps one entry for both."""
    reintroduced: bool = False
    unfixed: bool = False
    """Whether it is deferred because its fix was rejected, and not because it is unconfirmed."""

    @classmethod
    def from_finding(cls, finding: Finding, run: Run) -> Row:
        state: RowState = "active" if finding.disposition == "kept" else "set-aside"
        anchor = finding.anchor
        in_file = anchor.anchored and ("diff" in run.input or finding.path in run.numbered)
        lines = (anchor.start, anchor.end) if in_file and anchor.start and anchor.end else None
        return cls(finding.id, finding, state, format_deferral_reason(finding), in_file, lines)

    @property
    def is_significant(self) -> bool:
        return is_severity_at_least(self.finding.severity, "medium")

    @property
    def location(self) -> str | None:
        """The recomputed location. The location that the reviewer claimed is never shown."""
        return self.finding.anchor.location if self.lines else self.finding.anchor.path

    @property
    def issue(self) -> str:
        """The message, followed by the anchor's recomputed fact if the message does not contain it."""
        message, fact = self.finding.message, self.finding.anchor.fact
        return f"{message}\n{fact}" if fact and fact.rstrip(".") not in message else message


@dataclass(frozen=True)
class Feedback:
    """The current status of previous feedback on the pull request."""

    status: str
    text: str
    url: str
    id: str | None = None
    name: str | None = None
    """The `previous_name` of a row that repeats it."""


@dataclass(frozen=True)
class Resolution:
    """One of anvil's threads that the reviewed code shows can be resolved."""

    thread_id: str
    finding_id: str
    disposition: str
    reason: str


@dataclass(frozen=True)
class Report:
    target: str
    domain: str
    status: Status
    rows: tuple[Row, ...]
    reviewed_count: int
    """How many candidates were reviewed."""
    commit: str | None = None
    diff: str | None = None
    gaps: tuple[str, ...] = ()
    """The reasons why the review is incomplete."""
    unread: tuple[UnreadFile, ...] = ()
    allowed_unread: tuple[UnreadFile, ...] = ()
    is_checks_only: bool = False
    notes: tuple[str, ...] = ()
    context: tuple[tuple[str, str], ...] = ()
    prior_feedback: tuple[Feedback, ...] = ()
    changes: tuple[tuple[str | None, str], ...] = ()
    """The commit, if there is one, and the subject of each fix that a loop made."""
    failure: str | None = None
    rounds: tuple[str, ...] = ()
    """The summaries of a loop's rounds, which are shown if it failed."""
    is_loop: bool = False
    event: ReviewEvent = "COMMENT"
    decision: str = "Only a loop can approve."
    ordinal: int | None = None
    resolutions: tuple[Resolution, ...] = ()
    key: str = ""
    """A hash of the outcome and the commit, by which a duplicate report is detected."""

    def __post_init__(self) -> None:
        if not self.key:
            finding_states = sorted(
                (row.finding.id, row.state) for row in self.rows if row.state != "outside"
            )
            closed = sorted(
                {item.id or "" for item in self.prior_feedback if item.status in _CLOSED_BY_DECISION}
            )
            outcome = (
                self.commit,
                self.domain,
                self.status,
                self.event,
                finding_states,
                closed,
                self.changes,
            )
            caveats = [*(file.path for file in self.unread), *filter(None, [self.is_checks_only])]
            key = hash_json(*outcome, *caveats)
            object.__setattr__(self, "key", key)

    @classmethod
    def from_run(cls, run: Run) -> Report:
        context = {
            "Target": run.target + (f" at {run.commit[:12]}" if run.commit else ""),
            "Domain": f"{run.domain}, {run.policy.orientation}",
            "Scope": format_scope(run),
            "Reviewers": ", ".join(run.reviewers),
            "Verifier": run.provenance.verifier or "none",
            "Dropped": _format_reason_counts(f.reason for f in run.findings if f.disposition == "dropped"),
        }
        return cls(
            target=run.target,
            domain=run.domain,
            status=run.status,
            rows=tuple(Row.from_finding(f, run) for f in run.findings if f.disposition != "dropped"),
            reviewed_count=sum(candidate.outcome == "reviewed" for candidate in run.candidates),
            commit=run.commit,
            diff=run.input.get("diff"),
            gaps=format_coverage_gaps(run),
            unread=run.unread,
            allowed_unread=run.allowed_unread,
            is_checks_only=run.is_checks_only,
            notes=run.notes,
            context=tuple((name, value) for name, value in context.items() if value),
        )

    def format_unread(self) -> list[str]:
        """List the unread files by reason, with the remedy. `gaps` lists failed and skipped requests."""
        files = [file for file in self.unread if file.reason not in INCOMPLETE_REASONS]
        allowed = format_unread_groups(self.allowed_unread, "Not read, as allow_unread permits")
        return list(filter(None, [*format_unread_groups(files), format_unread_remedy(files), *allowed]))

    def get_rows(self, state: RowState) -> list[Row]:
        return [row for row in self.rows if row.state == state]


def format_deferral_reason(finding: Finding) -> str:
    if not finding.anchor.anchored:
        return (
            f"its location could not be found in the input ({finding.anchor.detail or finding.anchor.tier})"
        )
    if finding.disposition == "kept":
        return ""
    if finding.verdict == "not-verified":
        return "it was not verified"
    return f"it could not be confirmed ({finding.verdict_reason or finding.reason})"


def format_scope(run: Run) -> str:
    reviewed = sum(candidate.outcome == "reviewed" for candidate in run.candidates)
    excluded = _format_reason_counts(c.reason for c in run.candidates if c.outcome == "excluded")
    scope = f"{reviewed:,} of {format_count(len(run.candidates), 'candidate')} reviewed"
    return f"{scope}; excluded: {excluded}" if excluded else scope


def format_coverage_gaps(run: Run) -> tuple[str, ...]:
    """Return a sentence for each cause of incomplete work, with the affected paths."""
    paths: dict[str, dict[str, None]] = {}
    for candidate in run.candidates:
        if {"failed", "skipped"} & {candidate.outcome, *candidate.by_reviewer.values()}:
            extent = "Not reviewed by all" if candidate.outcome == "reviewed" else "Not reviewed"
            paths.setdefault(f"{extent} ({candidate.reason})", {})[candidate.path] = None
    gaps = [
        f"{cause}: {join_first_names(list(gap_paths), _MAX_LISTED_PATHS)}"
        for cause, gap_paths in paths.items()
    ]
    for problem in run.problems:
        if problem.stage == "finding":
            gaps.append(f"A finding was malformed: {problem.reason}")
        elif problem.stage == "verify":
            gaps.append(problem.reason)
    return tuple(dict.fromkeys(gaps))


def _format_reason_counts(reasons: Iterable[str]) -> str:
    return ", ".join(f"{number:,} {reason}" for reason, number in Counter(reasons).most_common())
