"""The side effects of the state machine: run each step, apply its result and save a checkpoint."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anvil.fix_loop import state_machine as machine
from anvil.fix_loop.adversaries import run_adversaries
from anvil.fix_loop.advisor import request_advisor_decision
from anvil.fix_loop.checkout import fast_forward_checkout
from anvil.fix_loop.deduplication import mark_previously_deferred
from anvil.fix_loop.feedback import check_prior_feedback, mark_repeated_feedback
from anvil.fix_loop.fixer import Fixer
from anvil.fix_loop.initialization import CHECKPOINT_KIND
from anvil.fix_loop.model_calls import ModelCallContext
from anvil.fix_loop.progress import format_fix_result, format_round_start, format_round_summary
from anvil.fix_loop.records import Loop, Step, TrackedFinding
from anvil.fix_loop.reproduction import reproduce_findings
from anvil.fix_loop.review_round import run_review_round
from anvil.models.call_scope import CallScope
from anvil.models.session import ModelSession
from anvil.pipeline.executor import create_call_scope
from anvil.pipeline.planning import Plan, make_plan
from anvil.store.database import StoreError


@dataclass
class LoopDriver:
    loop: Loop
    plan: Plan
    """The snapshot that the current round reviews."""
    session: ModelSession
    templates: dict[str, str]
    output_directory: Path
    """The directory for this loop's probes and patches."""
    root: Path | None
    fixer: Fixer | None
    deferred_before: Sequence[TrackedFinding]
    report_progress: Callable[[str], object]

    async def run_steps(self, between_steps: Callable[[], Awaitable[None]]) -> None:
        self.save_checkpoint()
        if self.loop.rounds:
            self._refresh_review_plan()
        while (step := machine.get_next_step(self.loop)) != "done":
            if step in ("review", "recall"):
                self._refresh_review_plan()
            if step == "review":
                if self.loop.rounds:
                    self.report_progress(format_round_summary(self.loop, self.loop.rounds[-1]))
                self.report_progress(format_round_start(self.loop))
            await between_steps()
            calls = ModelCallContext(
                self.loop, self._get_plan_with_timeout(step), self.session, self.templates
            )
            try:
                with (scope := self.create_call_scope(step)).activate():
                    self.loop = mark_repeated_feedback(await self._run_step(step, calls))
            finally:
                self._record_usage(calls)
                if new_notes := sorted(scope.notes.difference(self.loop.warnings)):
                    self.loop = self.loop.with_changes(warnings=(*self.loop.warnings, *new_notes))
                self.save_checkpoint()

    def create_call_scope(self, step: Step) -> CallScope:
        """Return the scope of the calls of `step`. Only a review step has a run."""
        loop, scope = self.loop, create_call_scope(self.plan)
        proposed_items = (plan.items for plan in loop.plans if plan.state == "proposed")
        return replace(
            scope,
            run_id=scope.run_id if step == "review" else None,
            loop_id=loop.id,
            round=len(loop.rounds) + (step == "review"),
            finding_keys=next(proposed_items, ()) if step == "fix" else (),
        )

    def save_checkpoint(self) -> None:
        """Save the loop's state.

        A store error is recorded as a problem, so that the findings are not lost.
        """
        try:
            self.session.store.save_checkpoint(CHECKPOINT_KIND, self.loop.id, self.loop.model_dump_json())
        except StoreError as error:
            if (problem := f"{error} A checkpoint was not saved.") not in self.loop.problems:
                self.loop = self.loop.with_changes(problems=(*self.loop.problems, problem))

    async def _run_step(self, step: Step, calls: ModelCallContext) -> Loop:
        loop = calls.loop
        match step:
            case "recall":
                return await check_prior_feedback(calls)
            case "review":
                round, run = await run_review_round(calls)
                disputed_ids = {
                    finding.id
                    for finding in run.findings
                    if {"confirmed", "refuted"} <= {run.raised[index].verdict for index in finding.raised}
                }
                loop = machine.apply_review_round(loop, round, run.findings, disputed_ids)
                return mark_previously_deferred(loop, self.deferred_before)
            case "reproduce":
                started = time.monotonic()
                checks = await reproduce_findings(
                    calls, self.output_directory / f"proofs-{len(loop.rounds)}", self.root
                )
                return machine.apply_reproduction(loop, checks, time.monotonic() - started)
            case "advise":
                return machine.apply_advisor_decision(loop, await request_advisor_decision(calls))
            case "challenge":
                return await run_adversaries(calls)
        assert self.fixer is not None
        if step == "fix":
            plan = next(plan for plan in loop.plans if plan.state == "proposed")
            loop = machine.apply_fix_result(loop, plan.id, await self.fixer.attempt_fix(calls, plan))
            self.report_progress(
                format_fix_result(
                    next(updated_plan for updated_plan in loop.plans if updated_plan.id == plan.id)
                )
            )
            return loop
        if loop.place.delivery == "patch":
            return machine.apply_fix_delivery(
                loop, str(self.fixer.save_patch("fixes", loop.place.start, loop.place.tip))
            )
        fast_forward_checkout(self.fixer.worktree.checkout, loop.place)
        return machine.apply_fix_delivery(loop)

    def _refresh_review_plan(self) -> None:
        """Plan the review again from the worktree. A read-only loop keeps its initial plan."""
        if self.fixer:
            review_input = replace(self.fixer.worktree.read_review_input(), name=self.loop.place.name)
            self.plan = make_plan(self.plan.pack, review_input, self.plan.settings)

    def _get_plan_with_timeout(self, step: Step) -> Plan:
        loop = self.loop
        adaptive = len(loop.rounds) + (step == "review") > loop.parameters.rounds
        timeout = loop.parameters.get_reply_timeout(loop.place.changed_lines, adaptive=adaptive)
        if loop.parameters.reviewer_timeout is None and "timeout" in self.plan.settings.model_fields_set:
            return self.plan
        return replace(self.plan, settings=self.plan.settings.model_copy(update={"timeout": timeout}))

    def _record_usage(self, calls: ModelCallContext) -> None:
        loop, (usage, original_usage) = self.loop, calls.sum_usage()
        if loop is calls.loop:  # The step did not finish. On resume it is repeated from the cache.
            self.loop = loop.with_changes(usage=loop.usage + usage)
            return
        loop = loop.with_changes(
            usage=loop.usage + usage,
            worth=loop.worth + original_usage,
            problems=(*loop.problems, *calls.problems),
        )
        self.loop = (
            loop.with_latest_round(worth=loop.rounds[-1].worth + original_usage) if loop.rounds else loop
        )
