"""The outcome of a loop: its record and its last review, which together read as one run."""

from dataclasses import dataclass

from anvil.engine.calibration import Provenance
from anvil.engine.policy import Policy
from anvil.engine.records import SEVERITIES, Disposition, Finding
from anvil.engine.run import Run
from anvil.fix_loop.records import FindingState, Loop, TrackedFinding

_DISPOSITIONS: frozendict[FindingState, Disposition] = frozendict(
    {"open": "kept", "suggested": "kept", "pending": "deferred", "deferred": "deferred"}
)


@dataclass(frozen=True)
class LoopOutcome:
    """A loop, and the stored review of its last round if it began one."""

    loop: Loop
    last_run: Run | None = None

    @property
    def findings(self) -> list[Finding]:
        """The findings of all rounds under their RAV ids, most severe first."""
        findings = map(_convert_to_finding, self.loop.items)
        return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))

    def to_run(self) -> Run:
        """Combine the findings and usage of all rounds with the candidates, input and commit of the last."""
        loop, last_run = self.loop, self.last_run
        models = tuple(reviewer.model for reviewer in loop.seats)
        defaults = {
            "domain": "code-review",
            "candidates": (),
            "policy": Policy(),
            "provenance": Provenance(models=models, verifier=None, prompts={}),
        }
        overrides = {
            "id": loop.id,
            "created": loop.created,
            "target": loop.place.name,
            "status": loop.status,
            "findings": self.findings,
            "raised": (),
            "reviewers": [reviewer.name for reviewer in loop.seats],
            "usage": loop.usage,
            "worth": loop.worth,
            "problems": [problem for round in loop.rounds for problem in round.problems],
            "notes": [*loop.warnings, *loop.problems, *(last_run.notes if last_run else ())],
        }
        return Run.model_validate({**(dict(last_run) if last_run else defaults), **overrides})


def _convert_to_finding(item: TrackedFinding) -> Finding:
    disposition = _DISPOSITIONS.get(item.state, "dropped")
    return item.finding.model_copy(
        update={"id": item.id, "disposition": disposition, "reason": item.reason, "raised": ()}
    )
