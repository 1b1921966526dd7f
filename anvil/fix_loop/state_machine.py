"""The loop's rules as a pure state machine.

`get_next_step` names a side effect, and an `apply_*` function takes its result. The order is review,
reproduce, advise, then fix and land for each plan. It repeats for each round, and challenge comes last.

No function here uses a file, a clock or a model, so a checkpoint is sufficient to resume.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, NamedTuple

from pydantic import ConfigDict

from anvil.engine.records import SEVERITIES, CaseInsensitive, Finding, Record, Severity, is_severity_at_least
from anvil.engine.text import format_count
from anvil.fix_loop.deduplication import add_round_findings, is_fixable, mark_item_open
from anvil.fix_loop.fix_plans import plan_fixes
from anvil.fix_loop.records import (
    AdvisorDecision,
    DeferralCause,
    Loop,
    ReproductionVerdict,
    Round,
    RoundFlag,
    Step,
    TerminationReason,
    TrackedFinding,
    VerificationStatus,
)

CHECK_NOT_RUN_REASON = "the needed check was not run"
CHECK_INCOMPLETE_REASON = "the verification check could not be completed"


class ReproductionReply(Record):
    """A model's reproduction verdict on one finding."""

    model_config = ConfigDict(extra="ignore")

    finding: int
    verdict: Annotated[ReproductionVerdict, CaseInsensitive]
    reason: str = ""
    message: str | None = None
    severity: Annotated[Severity | None, CaseInsensitive] = None


class AcceptedFix(NamedTuple):
    """A fix that passed every gate."""

    subject: str
    head_revision: str
    paths: tuple[str, ...]
    verification: VerificationStatus


class RejectedFix(NamedTuple):
    cause: DeferralCause
    reason: str


def get_next_step(loop: Loop) -> Step:
    if loop.ending in ("failed", "interrupted"):
        return "done"
    if loop.place.tip != loop.place.landed:
        return "land"
    if (
        loop.step in ("review", "challenge", "done")
        and loop.context.prior
        and loop.recalled != loop.place.tip
    ):
        return "recall"
    return loop.step


def apply_review_round(
    loop: Loop, round: Round, findings: Sequence[Finding], disputed_ids: Collection[str] = ()
) -> Loop:
    """Add a round. `disputed_ids` are those of the `findings` that were both confirmed and refuted."""
    severity_counts = Counter(finding.severity for finding in findings)
    round = round.with_changes(
        number=len(loop.rounds) + 1, adaptive=len(loop.rounds) >= loop.parameters.rounds
    )
    loop = add_round_findings(
        loop.with_changes(rounds=(*loop.rounds, round.with_changes(noticed=dict(severity_counts)))),
        findings,
        disputed_ids,
    )
    failure_summary = "; ".join(
        f"{reviewer_slot.name}: {reviewer_slot.reason}"
        for reviewer_slot in round.seats
        if reviewer_slot.outcome != "reviewed"
    )
    if round.status == "failed":
        return abort_loop(loop, "failed", f"Every reviewer failed in round {round.number}. {failure_summary}")
    if round.adaptive and (failure_summary or any(problem.stage == "finding" for problem in round.problems)):
        reason = f"A reviewer failed in adaptive round {round.number}, so its fixes were not applied."
        reason += f" {failure_summary}"
        return abort_loop(loop, "failed", reason.strip())
    if any(item.state == "pending" for item in loop.items) and loop.parameters.reproduction != "off":
        return loop.with_changes(step="reproduce")
    return _classify_round(_mark_pending_unconfirmed(loop, CHECK_NOT_RUN_REASON))


def apply_reproduction(loop: Loop, checks: Mapping[str, ReproductionReply], seconds: float = 0.0) -> Loop:
    """Apply the reproduction verdicts, by item id. An item without a verdict is treated as unconfirmed."""
    checked_items = [
        (item, checks[item.id]) for item in loop.items if item.state == "pending" and item.id in checks
    ]
    loop = loop.with_items(*(_apply_reproduction_verdict(loop, item, check) for item, check in checked_items))
    loop = loop.with_latest_round(
        checks=dict(Counter(check.verdict for _, check in checked_items)), check_seconds=seconds
    )
    return _classify_round(_mark_pending_unconfirmed(loop, CHECK_INCOMPLETE_REASON))


def apply_advisor_decision(loop: Loop, advisor_decision: AdvisorDecision | None) -> Loop:
    """Apply the advisor's decision. If it is None, the loop continues up to its round limit."""
    loop = loop.with_latest_round(ruling=advisor_decision)
    if advisor_decision and advisor_decision.decision == "stop":
        return _terminate_loop(loop, "stopped", f"The advisor stopped the loop: {advisor_decision.direction}")
    if advisor_decision and advisor_decision.decision == "narrow":
        excluded = [
            item for item in loop.items if item.id in advisor_decision.excluded and item.is_significant
        ]
        reason = f"the advisor narrowed the scope: {advisor_decision.direction}"
        loop = loop.with_items(
            *(
                item.with_state(len(loop.rounds), "overruled", reason)
                for item in excluded
                if not item.finding.veto
            )
        )
    return _schedule_fixes(loop)


def apply_fix_result(loop: Loop, plan_id: str, result: AcceptedFix | RejectedFix) -> Loop:
    plan = next(plan for plan in loop.plans if plan.id == plan_id)
    round_number, items = len(loop.rounds), [item for item in loop.items if item.id in plan.items]
    if isinstance(result, RejectedFix):
        loop = loop.with_plans(plan.with_changes(state="deferred", reason=result.reason))
        loop = loop.with_items(
            *(item.with_state(round_number, "deferred", result.reason, result.cause) for item in items)
        )
        if result.cause == "failed verification" and loop.rounds[-1].verification is None:
            loop = loop.with_latest_round(verification="reverted")
    else:
        commit = result.head_revision if loop.place.delivery == "commits" else None
        reason = f"fixed in {commit[:10]}" if commit else "fixed in the patch, which is yours to apply"
        loop = loop.with_plans(
            plan.with_changes(state="applied", subject=result.subject, paths=result.paths, commit=commit)
        )
        loop = loop.with_items(
            *(item.with_state(round_number, "fixed", reason).with_changes(fixed_by=plan.id) for item in items)
        )
        loop = loop.with_latest_round(verification=result.verification).with_changes(
            place=loop.place.with_changes(tip=result.head_revision)
        )
    return loop if any(plan.state == "proposed" for plan in loop.plans) else _finish_round(loop)


def apply_fix_delivery(loop: Loop, patch: str | None = None) -> Loop:
    return loop.with_changes(place=loop.place.with_changes(landed=loop.place.tip, patch=patch))


def abort_loop(loop: Loop, termination_reason: TerminationReason, reason: str) -> Loop:
    """End the loop immediately. Pending items become unconfirmed, and an undelivered fix is discarded."""
    loop = _mark_pending_unconfirmed(loop, CHECK_NOT_RUN_REASON)
    if loop.place.tip != loop.place.landed:
        plan = loop.applied[-1]
        deferral_reason = "its fix could not be handed over"
        reopened_items = [item for item in loop.items if item.fixed_by == plan.id]
        loop = loop.with_plans(plan.with_changes(state="deferred", reason=deferral_reason))
        loop = loop.with_items(
            *(
                i.with_state(len(loop.rounds), "open", deferral_reason).with_changes(fixed_by=None)
                for i in reopened_items
            )
        )
        loop = loop.with_changes(place=loop.place.with_changes(tip=loop.place.landed))
    return loop.with_changes(step="done", ending=termination_reason, reason=reason)


def _apply_reproduction_verdict(loop: Loop, item: TrackedFinding, check: ReproductionReply) -> TrackedFinding:
    round_number, finding = len(loop.rounds), item.finding
    item = item.with_changes(reproduced=check.verdict)
    if check.verdict == "unclear":
        return _mark_item_unconfirmed(
            item, round_number, f"it is still unproved: {check.reason}".rstrip(": ")
        )
    if check.verdict == "refuted":
        if finding.veto and not item.fixed_by:
            vetoed = item.with_changes(finding=finding.model_copy(update={"verdict": "refuted"}))
            return vetoed.with_state(
                round_number, "open", f"{finding.reason}, though refuted; it is not fixed"
            )
        if item.fixed_by:
            return item.with_state(round_number, "fixed", f"the fix of {item.fixed_by} holds")
        return item.with_state(round_number, "refuted", f"it was ruled out: {check.reason}".rstrip(": "))
    changes: dict[str, str] = {"verdict": "confirmed", "verdict_reason": check.reason}
    if check.verdict == "narrowed" and check.message:
        changes["message"] = check.message
    if check.verdict == "downgraded":
        lower = SEVERITIES[min(SEVERITIES.index(finding.severity) + 1, len(SEVERITIES) - 1)]
        changes["severity"] = (
            check.severity if check.severity and is_severity_at_least(lower, check.severity) else lower
        )
    item = item.with_changes(finding=(finding := finding.model_copy(update=changes)))
    if is_severity_at_least(finding.severity, "medium") or is_severity_at_least(
        finding.severity, loop.parameters.min_fix_severity
    ):
        return mark_item_open(item, round_number, f"{check.verdict} by reproduction")
    return item.with_state(round_number, "suggested", "reproduction lowered its priority")


def _mark_item_unconfirmed(item: TrackedFinding, round_number: int, reason: str) -> TrackedFinding:
    if item.finding.veto:  # It remains reported, but its verdict prevents a fix.
        item = item.with_changes(finding=item.finding.model_copy(update={"verdict": "unclear"}))
        return item.with_state(round_number, "open", f"{item.finding.reason}; not fixed, as {reason}")
    return item.with_state(round_number, "deferred", reason, "not confirmed")


def _mark_pending_unconfirmed(loop: Loop, reason: str) -> Loop:
    pending = [item for item in loop.items if item.state == "pending"]
    return loop.with_items(*(_mark_item_unconfirmed(item, len(loop.rounds), reason) for item in pending))


def _classify_round(loop: Loop) -> Loop:
    """Set the round's flag, and schedule the advisor after two consecutive `material_findings` flags."""
    round = loop.rounds[-1]
    round_items = loop.get_round_items(round)
    flag: RoundFlag = (
        "nits_only" if any(item.state in ("open", "suggested") for item in round_items) else "clean"
    )
    # A FAIL does not block if all its findings were overruled or are only suggestions.
    is_non_blocking = all(item.state in ("overruled", "suggested") for item in round_items)
    if (round.verdict == "FAIL" and not is_non_blocking) or any(item.is_significant for item in round_items):
        flag = "material_findings"
    loop = loop.with_latest_round(flag=flag)
    failed_twice = [round.flag for round in loop.rounds[-2:]] == ["material_findings"] * 2
    if failed_twice and loop.parameters.applies_fixes and loop.parameters.advisor != "none":
        return loop.with_changes(step="advise")
    return _schedule_fixes(loop)


def _schedule_fixes(loop: Loop) -> Loop:
    planned_ids = {id for plan in loop.plans if plan.state == "proposed" for id in plan.items}
    plans = plan_fixes(loop, [i for i in loop.items if is_fixable(loop, i) and i.id not in planned_ids])
    loop = loop.with_plans(*plans)
    return loop.with_changes(step="fix") if plans and loop.parameters.applies_fixes else _finish_round(loop)


def _finish_round(loop: Loop) -> Loop:
    """Schedule another round, or end the loop."""
    round, requested_rounds = loop.rounds[-1], loop.parameters.rounds
    if loop.parameters.applies_fixes and round.flag != "material_findings":
        if unfixed_count := sum(item.is_significant for item in loop.items):
            unfixed_text = format_count(unfixed_count, "earlier finding")
            return _terminate_loop(
                loop,
                "stalled",
                f"Round {round.number} found nothing material, but {unfixed_text} went unfixed.",
            )
        return _terminate_loop(
            loop, "converged", f"Converged after round {round.number} of {requested_rounds} requested."
        )
    if round.number < requested_rounds:
        return loop.with_changes(step="review")
    if not loop.parameters.applies_fixes:
        return _terminate_loop(
            loop, "reviewed", f"Reviewed in {format_count(round.number, 'round')}, and nothing was changed."
        )
    if blocking_reason := _get_adaptive_round_blocker(loop):
        termination_reason: TerminationReason = "capped" if round.number >= loop.max_rounds else "exhausted"
        loop = loop.with_latest_round(continuation=f"not continued because {blocking_reason}")
        return _terminate_loop(
            loop,
            termination_reason,
            f"Round {round.number} still had material findings, and {blocking_reason}.",
        )
    continuation = (
        f"continued to round {round.number + 1} because verified fixes of new findings need another look"
    )
    return loop.with_latest_round(continuation=continuation).with_changes(step="review")


def _get_adaptive_round_blocker(loop: Loop) -> str | None:
    """Return the reason that no adaptive round may follow, or None if one may."""
    round = loop.rounds[-1]
    if round.number >= loop.max_rounds:
        return f"the cap of {format_count(loop.max_rounds, 'round')} was reached"
    if round.status != "complete":
        return "not every reviewer gave a usable answer"
    fixed = [
        item
        for item in loop.get_round_items(round)
        if item.state == "fixed" and item.events[-1].round == round.number
    ]
    if not any(plan.round == round.number for plan in loop.applied):
        return "no fix was applied"
    if round.verification != "passed":
        return f"the fixes were not verified ({round.verification})"
    new = [
        item
        for item in fixed
        if item.first_round == round.number
        or any(e.kind == "reopened" and e.round == round.number for e in item.events)
    ]
    if not any(is_severity_at_least(item.finding.severity, "medium") for item in new):
        return "no new material finding was fixed"
    return None


def _terminate_loop(loop: Loop, termination_reason: TerminationReason, reason: str) -> Loop:
    step: Step = "done" if loop.parameters.adversarial == "off" else "challenge"
    return loop.with_changes(step=step, ending=termination_reason, reason=reason)
