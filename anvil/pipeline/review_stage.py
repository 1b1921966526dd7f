"""P4 to P6 for one reviewer and one bundle."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from anvil.engine.masking import mask_secrets
from anvil.engine.records import RawFinding, Remark, VerifierVerdict
from anvil.engine.replies import RejectedEntry, parse_json_reply, parse_reviewer_findings
from anvil.engine.run import Outcome, Problem
from anvil.models.budget import BudgetExhausted, UsageTracker
from anvil.models.messages import Prompt
from anvil.models.session import ModelSession
from anvil.packs.checks import run_checks
from anvil.pipeline.anchoring import anchor_reviewer_finding, mask_reviewer_reply
from anvil.pipeline.planning import Bundle, Plan
from anvil.pipeline.splitting import CallError, SplittingCall, get_part_id, split_bundle
from anvil.pipeline.verifier import (
    VerifierResult,
    attach_verdicts,
    build_finding_cases,
    create_finding_verifier,
)


@dataclass(frozen=True)
class Reviewer:
    """A model in one reviewer slot."""

    name: str
    model: str
    slot: int = 0
    """The index among the reviewers that use this model. Different slots never share a cached reply."""
    brief: str = ""
    """Additional instructions for this reviewer, such as a lens."""


def create_reviewers(models: Sequence[str]) -> list[Reviewer]:
    """Create one reviewer per model spec. The second reviewer with the same spec is named `SPEC#2`."""
    slot_counts: Counter[str] = Counter()
    reviewers = []
    for model in models:
        reviewers.append(
            Reviewer(
                f"{model}#{slot_counts[model] + 1}" if slot_counts[model] else model,
                model,
                slot_counts[model],
            )
        )
        slot_counts[model] += 1
    return reviewers


@dataclass
class ReviewPass:
    """The findings, problems and outcome of one reviewer on a set of bundles."""

    reviewer: str
    bundles: Sequence[Bundle]
    outcome: Outcome = "reviewed"
    """`reviewed` only if every candidate was reviewed."""
    reason: str = ""
    unreviewed_candidates: dict[str, tuple[Outcome, str]] = field(default_factory=dict)
    """The outcome and reason of each candidate of which some part was not reviewed, by id."""
    is_split: bool = False
    """Whether a bundle exceeded the model's context length, and was sent in parts."""
    raw_findings: list[RawFinding] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    is_budget_exhausted: bool = False

    def add_findings(
        self,
        plan: Plan,
        findings: Iterable[Remark],
        rejected: Iterable[RejectedEntry] = (),
        part_id: str | None = None,
    ) -> None:
        """P5: anchor a reviewer's findings, and record each malformed one as a problem."""
        self.raw_findings += [
            anchor_reviewer_finding(plan, finding, self.reviewer, part_id or self._bundle_id)
            for finding in findings
        ]
        for entry in rejected:
            self.record_problem("finding", entry.reason, entry.raw)

    @property
    def anchored_findings(self) -> list[RawFinding]:
        return [finding for finding in self.raw_findings if finding.anchor.anchored]

    def record_failure(self, bundles: Iterable[Bundle], error: CallError) -> None:
        """Record that the request for `bundles`, which may be parts of a bundle, ended in `error`."""
        outcome: Outcome = "skipped" if isinstance(error, BudgetExhausted) else "failed"
        self.is_budget_exhausted |= outcome == "skipped"
        for candidate in (candidate for bundle in bundles for candidate in bundle.candidates):
            self.unreviewed_candidates.setdefault(candidate.id, (outcome, str(error)))
        if self.outcome != "failed":
            self.outcome, self.reason = outcome, str(error)
        if outcome == "failed" and all(problem.reason != str(error) for problem in self.problems):
            self.record_problem("review", str(error), getattr(error, "raw", ""))

    def apply_verifier_result(self, plan: Plan, result: VerifierResult[VerifierVerdict]) -> None:
        """P6: apply the verdicts to the anchored findings, and record the missing ones as problems."""
        verified = iter(attach_verdicts(plan, self.anchored_findings, result.verdicts))
        self.raw_findings = [
            next(verified) if finding.anchor.anchored else finding for finding in self.raw_findings
        ]
        for missing in result.missing:
            self.is_budget_exhausted |= isinstance(missing.error, BudgetExhausted)
            self.record_problem("verify", missing.reason, getattr(missing.error, "raw", ""))

    def record_problem(self, stage: str, reason: str, raw: str = "") -> None:
        fields = {"stage": stage, "reviewer": self.reviewer, "bundle": self._bundle_id, "reason": reason}
        self.problems.append(Problem.model_validate({**fields, "raw": mask_secrets(raw)}))

    @property
    def _bundle_id(self) -> str | None:
        return self.bundles[0].id if len(self.bundles) == 1 else None


def run_checks_pass(plan: Plan, reviewer: Reviewer) -> ReviewPass:
    """Run the pack's deterministic checks as a review pass. Their findings count as confirmed."""
    review_pass = ReviewPass(reviewer.name, plan.bundles)
    review_pass.add_findings(plan, run_checks(plan.subject, plan.rules))
    confirmed = {"verdict": "confirmed", "verdict_reason": "A deterministic check found it."}
    review_pass.raw_findings = [finding.model_copy(update=confirmed) for finding in review_pass.raw_findings]
    return review_pass


@dataclass(frozen=True)
class ReviewRunner:
    """Sends the reviewer and verifier requests of one run."""

    plan: Plan
    session: ModelSession
    usage_tracker: UsageTracker
    sample: str = ""

    async def review_bundle(self, reviewer: Reviewer, bundle: Bundle) -> ReviewPass:
        """Request findings for `bundle`, in parts if it is too long, then anchor and verify them."""
        plan, sample = self.plan, f"{reviewer.slot}{self.sample}"

        def build_prompt(part: Bundle) -> Prompt:
            return plan.build_review_prompt(part, reviewer.brief).model_copy(
                update={"label": get_part_id(bundle, part)}
            )

        async def send_prompt(part: Bundle, prompt: Prompt) -> tuple[list[Remark], list[RejectedEntry]]:
            return await self.session.call_model(
                reviewer.model,
                prompt,
                lambda text: parse_reviewer_findings(mask_reviewer_reply(plan, parse_json_reply(text))),
                sample=sample,
                subject=plan.subject,
                usage_tracker=self.usage_tracker,
                settings=plan.settings,
                reviewer=reviewer.name,
            )

        call = SplittingCall(
            self.session, reviewer.model, plan.settings, sample, build_prompt, split_bundle, send_prompt
        )
        parts = await call.request_parts(bundle)  # P4
        review_pass = ReviewPass(reviewer.name, [bundle], is_split=len(parts) > 1)
        for part, reply in parts:
            if isinstance(reply, Exception):
                review_pass.record_failure([part], reply)
            else:
                review_pass.add_findings(plan, *reply, part_id=get_part_id(bundle, part))  # P5
        await self.verify_findings(review_pass, plan.settings.verifier_spec, reviewer.slot)  # P6
        return review_pass

    async def verify_findings(self, review_pass: ReviewPass, verifier: str | None, slot: int = 0) -> None:
        """Request verdicts for the pass's anchored findings. One without a verdict stays `not-verified`."""
        if verifier is None or not (anchored := review_pass.anchored_findings):
            return
        result = await create_finding_verifier(self.plan, anchored).request_verdicts(
            self.session,
            verifier,
            build_finding_cases(self.plan, anchored),
            sample=f"{slot}{self.sample}",
            usage_tracker=self.usage_tracker,
            reviewer=review_pass.reviewer,
        )
        review_pass.apply_verifier_result(self.plan, result)
