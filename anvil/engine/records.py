"""The core records: a reviewer's claim, its anchor, its verdict and the resulting finding."""

import hashlib
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


CaseInsensitive = BeforeValidator(_normalize_case)

Severity = Literal["critical", "high", "medium", "low", "nit"]
Orientation = Literal["precision-first", "recall-first"]
Side = Literal["new", "old"]
Verdict = Literal["confirmed", "refuted", "unclear", "not-verified"]
Disposition = Literal["kept", "deferred", "dropped"]
Protected = Literal["security", "privacy", "safety", "data-loss", "legal"]
TrustedTier = Literal["declared-locator", "declared-document", "recomputed-unique", "relocated-unique"]
RefusedTier = Literal[
    "locator-mismatch",
    "relocation-ambiguous",
    "no-match",
    "no-excerpt",
    "empty-excerpt",
    "kind-mismatch",
    "no-documents",
    "invalid-verdict",
]

SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""Ordered from the most to the least severe."""
PROTECTED: tuple[Protected, ...] = get_args(Protected)
TRUSTED_TIERS: tuple[TrustedTier, ...] = get_args(TrustedTier)


def is_severity_at_least(severity: Severity, minimum: Severity) -> bool:
    """Whether `severity` is at least as severe as `minimum`."""
    return SEVERITIES.index(severity) <= SEVERITIES.index(minimum)


def hash_json(*parts: Any, length: int = 16) -> str:
    """Return a stable hash of the JSON data `parts`, as `length` hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


class Record(BaseModel):
    """An immutable record that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Claim(Record):
    """The location that a reviewer gives for a finding. Every field is untrusted."""

    model_config = ConfigDict(extra="ignore")

    path: str
    quote: str | None = None
    locator: dict[str, Any] | None = None
    line: int | None = None
    side: Annotated[Side | None, CaseInsensitive] = None


class Remark(Claim):
    """One finding as a reviewer returns it."""

    severity: Annotated[Severity, CaseInsensitive]
    message: str = Field(min_length=1)
    subject: Annotated[str | None, CaseInsensitive] = None
    rule: str | None = None
    fix: str | None = None
    confidence: float | None = Field(default=None, ge=0, le=1)


class VerifierVerdict(Record):
    """One verdict as a verifier returns it."""

    model_config = ConfigDict(extra="ignore")

    finding: int
    verdict: Annotated[Literal["confirmed", "refuted", "unclear"], CaseInsensitive]
    reason: str = ""
    subject: Annotated[str | None, CaseInsensitive] = None
    confidence: float | None = Field(default=None, ge=0, le=1)


class Anchor(Record):
    """The location at which the engine found a claim in the input, or the reason that it found none.

    Attributes:
        status: `anchored` or `unanchored`.
        tier: How the location was established, such as `recomputed-unique`, or why the claim was refused,
            such as `no-match`.
        via: `anchorer` for the pack's anchorer, or `generic-ladder` for the baseline that ignores locators.
        path: The path of the document. None if unanchored.
        side: `new` or `old`: the version of the file that `start` and `end` refer to.
        start: The first line number, counted from 1. None if unanchored, or for a fact without lines.
        end: The last line number, inclusive.
        locator: The claimed locator, completed with the recomputed values.
        fact: A description of the recomputed fact, which the verifier and the reports display.
        changed: Whether the lines include an added or deleted one. None outside a diff.
        drift: The reviewer's line hint minus the nearest anchored line. None without a hint.
        ambiguous_in: The locations that match, if the claim was refused as ambiguous.
        detail: The explanation of a refusal.
    """

    status: Literal["anchored", "unanchored"]
    tier: TrustedTier | RefusedTier
    via: Literal["anchorer", "generic-ladder"] = "anchorer"
    path: str | None = None
    side: Side | None = None
    start: int | None = None
    end: int | None = None
    locator: dict[str, Any] | None = None
    fact: str | None = None
    changed: bool | None = None
    drift: int | None = None
    ambiguous_in: tuple[str, ...] = ()
    detail: str = ""

    @model_validator(mode="after")
    def _validate_tier_and_location(self) -> Self:
        if self.anchored != (self.tier in TRUSTED_TIERS):
            raise ValueError(f"tier {self.tier} cannot be {self.status}")
        lines = self.start is not None and self.end is not None and 1 <= self.start <= self.end
        if self.anchored and not (self.path and (lines or self.locator)):
            raise ValueError("an anchor needs a path, and lines or a locator")
        return self

    @classmethod
    def refused(cls, tier: RefusedTier, detail: str, ambiguous_in: tuple[str, ...] = ()) -> Self:
        """Build the anchor of a claim that was refused.

        Args:
            tier: The category of the refusal.
            detail: The explanation.
            ambiguous_in: The locations that match, if there are several.

        Returns:
            An anchor with the status `unanchored`.
        """
        return cls(status="unanchored", tier=tier, detail=detail, ambiguous_in=ambiguous_in)

    @property
    def anchored(self) -> bool:
        """Whether `status` is `anchored`."""
        return self.status == "anchored"

    @property
    def location(self) -> str:
        """The location for display, as `path:start-end`."""
        if self.start is None:
            return self.path or ""
        lines = str(self.start) if self.start == self.end else f"{self.start}-{self.end}"
        return f"{self.path}:{lines}" + (" (old)" if self.side == "old" else "")


@dataclass(frozen=True, slots=True)
class SourceLine:
    """One line of the excerpt around an anchor."""

    number: int
    """Its line number in the new file, or in the old file if it was deleted."""
    mark: str
    text: str
    quoted: bool


class RawFinding(Record):
    """One reviewer's finding, anchored and verified, before merging."""

    reviewer: str
    bundle: str | None = None
    remark: Remark
    anchor: Anchor
    verdict: Verdict = "not-verified"
    verdict_reason: str = ""
    verdict_confidence: float | None = None
    protected: Protected | None = None
    """The protected subject, from the cited rule or the verifier."""


class Finding(Record):
    """One finding of a run, after merging, scoring and the policy's decision.

    Attributes:
        id: A fingerprint of its content, which is stable across reruns and line shifts.
        path: The anchor's path, or the path that the reviewer gave if it is unanchored.
        message: The reviewer's description of the defect.
        severity: `critical`, `high`, `medium`, `low` or `nit`.
        quote: The text that the reviewer quoted, if any.
        rule: The name of the rule that it cites, if any.
        fix: The reviewer's suggested fix, if any.
        reviewers: The names of the reviewers that reported it.
        anchor: Its recomputed location, or the reason that it has none.
        verdict: `confirmed`, `refuted`, `unclear` or `not-verified`.
        verdict_reason: The verifier's explanation.
        confidence: The mean confidence that its reviewers stated, from 0 to 1, or None.
        verdict_confidence: The mean confidence that the verifier stated, from 0 to 1, or None.
        agreement: The fraction of the run's reviewers that reported it.
        protected: Its protected subject, such as `security`, from the cited rule or the verifier.
        score: The calibrated probability that it is correct. None without a calibration.
        disposition: The policy's decision: `kept`, `deferred` or `dropped`.
        reason: The policy's reason for `disposition`.
        veto: Whether it is kept because its subject is protected, regardless of verdict and severity.
        excerpt: The source lines around the anchor.
        raised: The indexes in `Run.raised` of the raw findings that were merged into it.
    """

    id: str
    path: str
    message: str
    severity: Severity
    quote: str | None = None
    rule: str | None = None
    fix: str | None = None
    reviewers: tuple[str, ...]
    anchor: Anchor
    verdict: Verdict
    verdict_reason: str = ""
    confidence: float | None = None
    verdict_confidence: float | None = None
    agreement: float = 1.0
    protected: Protected | None = None
    score: float | None = None
    disposition: Disposition
    reason: str
    veto: bool = False
    excerpt: tuple[SourceLine, ...] = ()
    raised: tuple[int, ...] = ()

    @property
    def location(self) -> str:
        """The anchor's location for display, or `path` if it is unanchored."""
        return self.anchor.location or self.path
