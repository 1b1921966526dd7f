"""The record of one review."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import model_validator

from anvil.engine.calibration import Provenance
from anvil.engine.policy import Policy
from anvil.engine.records import Finding, RawFinding, Record
from anvil.engine.specs import CHECKS
from anvil.engine.unread import UnreadFile, find_unread_files

Outcome = Literal["reviewed", "failed", "skipped", "excluded"]
Status = Literal["complete", "partial", "failed"]


class Coverage(Record):
    """The outcome of one candidate. It is `reviewed` if at least one reviewer finished it."""

    id: str
    path: str
    outcome: Outcome
    reason: str = ""
    """For `excluded`, the gate's predicate. For `failed` and `skipped`, the error."""
    bundle: str | None = None
    by_reviewer: dict[str, Outcome] = {}


class Usage(Record):
    """Model usage. Tokens, cost and seconds exclude cached and replayed replies."""

    requests: int = 0
    cached: int = 0
    input_tokens: int = 0
    """All input tokens, including those read from or written to the provider's prompt cache."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0
    """None if a requested model has no known price."""
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            requests=self.requests + other.requests,
            cached=self.cached + other.cached,
            input_tokens=self.input_tokens + other.input_tokens,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            usd=None if self.usd is None or other.usd is None else self.usd + other.usd,
            seconds=self.seconds + other.seconds,
        )


class Problem(Record):
    """An error that prevents a run from being complete."""

    stage: Literal["review", "finding", "verify"]
    reviewer: str
    bundle: str | None = None
    reason: str
    raw: str = ""
    """The model's unmodified reply."""


class Run(Record):
    """The record of one review, with everything needed to anchor and decide its findings again.

    Attributes:
        id: The identifier that `anvil.load_run` accepts.
        created: The time at which the review finished, in UTC.
        domain: The id of the pack.
        target: The name of the reviewed input.
        status: `complete`, `partial` or `failed`.
        findings: The merged findings of every disposition, most severe first.
        candidates: The outcome of each candidate: `reviewed`, `failed`, `skipped` or `excluded`.
        usage: The requests, tokens, cost and time that this run spent.
        worth: The usage of all its replies when they were first requested, including cached ones.
        estimate: The usage that was estimated before the run.
        call_count: The number of its model calls, or for a loop those of the last round's review. None if it
            was stored before anvil kept transcripts.
        problems: The errors that prevent it from being complete.
        is_budget_exhausted: Whether the budget prevented a review or verification request.
        notes: Messages for the user about the input and the settings.
        reviewers: The names of the reviewers.
        raised: Each reviewer's raw findings, before merging.
        policy: The policy that decided `findings`.
        provenance: The models, and the hashes of the prompts and rules.
        commit: The commit that the new side of the diff corresponds to, if any.
        restored_paths: The changed paths that configure the review. Their base versions were applied.
        numbered: The findings' paths that are real files with line numbers, and not records of the input.
        settings: The settings that differ from their defaults.
        input: The masked payload.
    """

    id: str
    created: datetime
    domain: str
    target: str
    status: Status
    findings: tuple[Finding, ...]
    candidates: tuple[Coverage, ...]
    usage: Usage
    worth: Usage = Usage()
    estimate: Usage = Usage()
    call_count: int | None = None
    problems: tuple[Problem, ...] = ()
    is_budget_exhausted: bool = False
    notes: tuple[str, ...] = ()
    reviewers: tuple[str, ...]
    raised: tuple[RawFinding, ...] = ()
    policy: Policy
    provenance: Provenance
    commit: str | None = None
    restored_paths: tuple[str, ...] = ()
    numbered: tuple[str, ...] = ()
    settings: dict[str, Any] = {}
    input: dict[str, Any] = {}

    @model_validator(mode="after")
    def _migrate_budget_flag(self) -> Self:
        """Release 0.1.0 stored an exhausted budget only as the end of a reason's text."""
        if "is_budget_exhausted" not in self.model_fields_set:
            reasons = [*(c.reason for c in self.candidates), *(problem.reason for problem in self.problems)]
            is_exhausted = any("does not cover another request" in reason for reason in reasons)
            object.__setattr__(self, "is_budget_exhausted", is_exhausted)
        return self

    @property
    def kept(self) -> list[Finding]:
        """The findings whose disposition is `kept`."""
        return [finding for finding in self.findings if finding.disposition == "kept"]

    @property
    def is_checks_only(self) -> bool:
        """Whether the pack's deterministic checks were the only reviewer."""
        return set(self.provenance.models) == {CHECKS}

    @property
    def unread(self) -> tuple[UnreadFile, ...]:
        """The files that no reviewer read, unless `exclude`, `extensions` or `allow_unread` covers them.

        While there is one, the run is not clean: it cannot approve, and it does not pass `--fail-on`.
        """
        return self._select_unread_files(allowed=False)

    @property
    def allowed_unread(self) -> tuple[UnreadFile, ...]:
        """The files that no reviewer read, for a reason that `allow_unread` lists."""
        return self._select_unread_files(allowed=True) if self.settings.get("allow_unread") else ()

    def _select_unread_files(self, *, allowed: bool) -> tuple[UnreadFile, ...]:
        # A run that was loaded from `--format json` has no input, and gets the stricter rule of a diff.
        diff = self.input.get("diff") if self.input else ""
        reasons = self.settings.get("allow_unread", ())
        files = find_unread_files(self.candidates, self.settings, diff)
        return tuple(file for file in files if (file.reason in reasons) == allowed)
