"""The parameters of a loop, and the defaults that depend on the size of the target."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from anvil.engine.records import CaseInsensitive, Record, Severity

MAX_AGENTS = 8
LARGE_DIFF_LINES = 5000
MODEL_ROLES = ("fixer", "reproducer", "adversary", "advisor")
"""The parameters whose value is a model."""

AdversarialMode = Literal["off", "challenge", "targeted", "full", "strict"]


class Parameters(Record):
    """The values set by ARGS, flags and keywords. Each description is also the help text of its flag."""

    target: str | None = Field(None, description="a commit, range, path, pull request, branch or uncommitted")
    rounds: int = Field(3, ge=1, description="the rounds requested (default: 3, or 1 if read-only)")
    max_rounds: int | None = Field(None, ge=1, description="the cap with adaptive rounds (default: by size)")
    agents: int = Field(
        3,
        ge=1,
        le=MAX_AGENTS,
        description="how many reviewers, or a mix (default: 2 codex + 1 claude, unless models are named)",
    )
    focus: str | None = Field(None, description="a concern to add to the lenses; 'only: X' replaces them")
    protocol: Annotated[Literal["findings", "verdict"], CaseInsensitive] = Field(
        "findings", description="verdict: reviewers answer PASS or FAIL on a request"
    )
    request: str | None = Field(None, description="for verdict: the task's text, or a file or transcript")
    commit_mode: Annotated[Literal["per_fix", "none"], CaseInsensitive] = Field(
        "per_fix", description="per_fix commits each group of fixes; none is read-only"
    )
    min_fix_severity: Annotated[Severity, CaseInsensitive] = Field(
        "medium", description="less severe findings are listed and not fixed (default: medium)"
    )
    allow_new_deps: bool = Field(False, description="let a fix bring in a new dependency")
    verify_cmd: str | None = Field(
        None, description="the build and test command, or none (default: detected)"
    )
    verify_timeout: float = Field(1800, gt=0, description="seconds for one run of it (default: 1800)")
    verify_env: str | None = Field(
        None,
        description="more environment variables for tests and hooks: names or globs, separated by spaces",
        pattern=r"^[\w*?\s,]*$",
        exclude_if=lambda value: value is None,  # An unset value is no part of the resume key.
    )
    reproduction: Annotated[Literal["auto", "on", "off"], CaseInsensitive] = Field(
        "auto", description="check doubtful findings before acting on them: auto, on or off"
    )
    proof_runner: Path | None = Field(None, description="the absolute path of a sandbox for probes")
    adversarial: Annotated[Literal["auto", AdversarialMode], CaseInsensitive] = Field(
        "off", description="off, auto, challenge, targeted, full or strict; read-only loops only"
    )
    adversarial_rounds: int = Field(1, ge=1, le=2, description="1 or 2")
    disagreement_policy: Annotated[Literal["defer", "comment"], CaseInsensitive] = Field(
        "defer", description="defer sets a disputed finding aside; comment keeps it and withholds approval"
    )
    approve: Annotated[Literal["allowed", "never"], CaseInsensitive] = Field(
        "allowed", description="never: a pull request gets a comment and no approval"
    )
    reviewer_timeout: float | None = Field(None, gt=0, description="seconds for one reply (default: by size)")
    report_path: str | None = Field(None, description="where to write the final report")
    fixer: str | None = Field(None, description="the model that writes fixes (default: the first reviewer)")
    reproducer: str | None = Field(None, description="the model that reproduces (default: the verifier)")
    adversary: str | None = Field(None, description="the adversaries' model (default: the reviewers')")
    advisor: str | None = Field(
        None, description="the advisor's model, or none (default: the first reviewer)"
    )

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.max_rounds is not None and self.max_rounds < self.rounds:
            raise ValueError(
                f"max_rounds ({self.max_rounds}) is less than rounds ({self.rounds}); increase it"
            )
        if self.protocol == "verdict" and not (self.request or "").strip():
            raise ValueError("protocol: verdict checks the change against a request; set `request`")
        return self

    @property
    def applies_fixes(self) -> bool:
        return self.commit_mode == "per_fix"

    def get_max_rounds(self, changed_lines: int) -> int:
        """Return the maximum number of rounds. A larger change allows more adaptive rounds."""
        if not self.applies_fixes:
            return self.rounds
        extra_rounds = 1 if changed_lines < 200 else 2 if changed_lines <= 1000 else 3
        return self.max_rounds or min(max(6, self.rounds), self.rounds + extra_rounds)

    def get_reply_timeout(self, changed_lines: int, *, adaptive: bool = False) -> float:
        """Return the timeout of one reply in seconds. An explicit `reviewer_timeout` is not scaled."""
        if self.reviewer_timeout is not None:
            return self.reviewer_timeout
        if changed_lines > LARGE_DIFF_LINES:
            return 1200
        return 420 if changed_lines < 500 and not adaptive else 600
