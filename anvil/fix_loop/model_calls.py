"""Prompt templates, model selection and model calls that all roles of the loop share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from anvil.engine.records import RawFinding, Remark
from anvil.engine.run import Usage
from anvil.engine.settings import Settings
from anvil.engine.specs import CHECKS
from anvil.engine.text import truncate_to_line, wrap_in_code_fence
from anvil.fix_loop.records import Loop, TrackedFinding
from anvil.models.budget import BudgetExhausted, UsageTracker
from anvil.models.messages import ContextLengthExceeded, ModelFailure, Prompt
from anvil.models.session import ModelSession
from anvil.packs.context import Subject
from anvil.packs.prompt_templates import render_template
from anvil.packs.rule_loader import read_prompts
from anvil.pipeline.planning import Plan
from anvil.pipeline.splitting import CONTEXT_LENGTH_REMEDY
from anvil.pipeline.verifier import (
    MissingVerdicts,
    Verifier,
    VerifierCase,
    VerifierResult,
    format_finding_evidence,
)
from anvil.sources.base_settings import read_user_prompts

TEMPLATE_NAMES = (
    "brief",
    "history",
    "vote",
    "author",
    "reproduce",
    "recall",
    "adversary",
    "advisor",
    "fixer",
)
MODEL_CALL_ERRORS = (ModelFailure, BudgetExhausted)
_MAX_LINE_CHARS = 600
_NO_MODEL_REASON = "no model takes part"


@cache
def _read_bundled_templates() -> dict[str, str]:
    return read_prompts(Path(__file__).with_name("prompts"), TEMPLATE_NAMES)


def read_templates(settings: Settings) -> dict[str, str]:
    """Return the loop's templates, overridden by those in `loop/` of the user's prompts directory."""
    return _read_bundled_templates() | read_user_prompts(settings, "loop", TEMPLATE_NAMES)


def get_role_models(loop: Loop, settings: Settings) -> dict[str, str | None]:
    """Return the model of each role: the configured one, or else the first reviewer's."""
    default_model = next(
        (reviewer_slot.model for reviewer_slot in loop.seats if reviewer_slot.model != CHECKS), None
    )
    parameters = loop.parameters
    return {
        "fixer": parameters.fixer or default_model,
        "reproducer": parameters.reproducer or settings.verifier_spec or default_model,
        "adversary": parameters.adversary or default_model,
        "advisor": None if parameters.advisor == "none" else parameters.advisor or default_model,
    }


@dataclass
class ModelCallContext:
    """Makes the model calls of one step, and records their usage and failures."""

    loop: Loop
    plan: Plan
    session: ModelSession
    templates: dict[str, str]
    usage_trackers: list[UsageTracker] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def create_usage_tracker(self) -> UsageTracker:
        self.usage_trackers.append(UsageTracker())
        return self.usage_trackers[-1]

    def sum_usage(self) -> tuple[Usage, Usage]:
        """Return the usage of this step's requests, and the original usage including cached replies."""
        return sum((tracker.usage for tracker in self.usage_trackers), Usage()), sum(
            (tracker.original_usage for tracker in self.usage_trackers), Usage()
        )

    def get_role_model(self, role: str) -> str | None:
        return get_role_models(self.loop, self.plan.settings)[role]

    def render_prompt(self, name: str, **context: Any) -> str:
        return render_template(f"loop/{name}", self.templates[name], context)

    async def request_reply[T](
        self,
        model: str | None,
        prompt: Prompt,
        parse_reply: Callable[[str], T],
        *,
        sample: str = "",
        review_context: Subject | None = None,
        usage_tracker: UsageTracker | None = None,
        reviewer: str | None = None,
        finding_keys: Sequence[str] = (),
    ) -> T:
        """Return the parsed reply to a prompt that cannot be split, such as a vote on the whole change."""
        if model is None:
            raise ModelFailure(_NO_MODEL_REASON)
        try:
            return await self.session.call_model(
                model,
                prompt,
                parse_reply,
                sample=self._get_round_sample(sample),
                subject=review_context or self.plan.subject,
                usage_tracker=usage_tracker or self.create_usage_tracker(),
                settings=self.plan.settings,
                reviewer=reviewer,
                finding_keys=finding_keys,
            )
        except ContextLengthExceeded as error:
            raise ContextLengthExceeded(
                f"the {prompt.role} prompt cannot be split, and exceeds the context length of {model} "
                f"({error}). {CONTEXT_LENGTH_REMEDY}",
                error.raw,
            ) from None

    async def request_verdicts[ModelT: BaseModel](
        self,
        model: str | None,
        role: str,
        system: str,
        cases: Sequence[VerifierCase],
        verdict_type: type[ModelT],
        sample: str = "",
    ) -> dict[int, ModelT]:
        """Run the verifier with evidence tools, and return its verdicts by index into `cases`.

        Missing verdicts are added to `problems`.
        """
        if not cases:
            return {}
        label = f"round {len(self.loop.rounds)}"
        verifier = Verifier(
            self.plan, role, label, system, verdict_type, has_tools=True, has_exact_count=False
        )
        result = VerifierResult[ModelT](missing=[MissingVerdicts(len(cases), ModelFailure(_NO_MODEL_REASON))])
        if model is not None:
            result = await verifier.request_verdicts(
                self.session,
                model,
                cases,
                sample=self._get_round_sample(sample),
                usage_tracker=self.create_usage_tracker(),
            )
        self.problems += [
            f"The {sample or role} pass of {label} {'failed' if missing.error else 'is incomplete'}: "
            f"{missing.reason}"
            for missing in result.missing
        ]
        return result.verdicts

    def _get_round_sample(self, sample: str) -> str:
        return f"{sample}/{len(self.loop.rounds)}"

    def build_case(self, item: TrackedFinding, *notes: str) -> VerifierCase:
        return VerifierCase(self.format_case(item, *notes), [item.id])

    def format_case(self, item: TrackedFinding, *notes: str) -> str:
        """Format `item` with the engine's excerpt and `notes`, fenced as data."""
        finding = item.finding
        reviewer_finding = Remark(path=finding.path, severity=finding.severity, message=finding.message)
        evidence = format_finding_evidence(
            self.plan, RawFinding(reviewer="", remark=reviewer_finding, anchor=finding.anchor)
        )
        notes_text = "\n".join(filter(None, notes))
        return "\n".join(
            [
                f"{item.id}, {finding.severity}",
                evidence,
                *([wrap_in_code_fence(notes_text)] if notes_text else []),
            ]
        )

    def render_history(self) -> str:
        """Render the change's scope, the tracked findings, the advisor's decisions and prior feedback."""
        loop = self.loop
        items = [
            f"{item.id} [{item.state}{f': {item.reason}' if item.state == 'deferred' else ''}] "
            f"{item.finding.severity}, {item.finding.path}: "
            f"{truncate_to_line(item.finding.message, _MAX_LINE_CHARS)}"
            for item in loop.items
            if loop.parameters.applies_fixes and item.cause != "unanchored"
        ]
        decisions = [
            f"Round {round.number}, {advisor_decision.decision}: "
            f"{truncate_to_line(advisor_decision.direction, _MAX_LINE_CHARS)}"
            for round in loop.rounds
            if (advisor_decision := round.ruling)
        ]
        feedback = [
            f"{prior.id or prior.legacy or '-'} [{prior.status}{', outdated' * prior.outdated}] "
            f"{prior.path or ''}: {truncate_to_line(prior.text, _MAX_LINE_CHARS)}"
            + "".join(
                f"\n  The author replied: {truncate_to_line(reply, _MAX_LINE_CHARS)}"
                for reply in prior.replies
            )
            for prior in loop.context.prior
        ]
        parts = {
            "scope": loop.context.scope.splitlines(),
            "items": items,
            "rulings": decisions,
            "feedback": feedback,
        }
        if not any(parts.values()):
            return ""
        return self.render_prompt(
            "history",
            **{name: wrap_in_code_fence("\n".join(lines)) if lines else "" for name, lines in parts.items()},
        )
