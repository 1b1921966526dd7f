"""The adversarial check of a read-only loop: models challenge its findings and fix plans."""

import re
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict

from anvil.engine.gate import Globs
from anvil.engine.records import Record, is_severity_at_least
from anvil.engine.specs import CHECKS
from anvil.engine.text import wrap_in_code_fence
from anvil.fix_loop.model_calls import ModelCallContext
from anvil.fix_loop.parameters import LARGE_DIFF_LINES, AdversarialMode
from anvil.fix_loop.records import AdversaryVerdict, ChallengeResult, FixPlan, Loop, TrackedFinding
from anvil.fix_loop.review_round import build_citation_index
from anvil.models.session import gather_all
from anvil.pipeline.planning import Plan
from anvil.pipeline.verifier import VerifierCase
from anvil.sources.github import is_pull_request

AUDITOR, BREAKER, HUNTER = "false-positive-scope-auditor", "fix-plan-breaker", "second-order-bug-hunter"
_ROLES_BY_MODE: frozendict[AdversarialMode, list[tuple[str, ...]]] = frozendict(
    {
        "off": [],
        "challenge": [(AUDITOR, BREAKER)],
        "targeted": [(AUDITOR,), (BREAKER,)],
        "full": [(AUDITOR,), (BREAKER,), (HUNTER,)],
        "strict": [(AUDITOR,), (BREAKER,), (HUNTER,)],
    }
)
_GENERATED_GLOBS = (
    "fixtures/",
    "testdata/",
    "__snapshots__/",
    "*.snap",
    "generated/",
    "*_pb2.py",
    "*.pb.go",
    "*.g.*",
)
_FULL_MODE_SUBSYSTEM_COUNT = 5
_VERIFIER_VERDICT_MAP = frozendict({"confirmed": "uphold", "refuted": "drop", "unclear": "defer"})


def _normalize_verdict(value: Any) -> Any:
    return (
        _VERIFIER_VERDICT_MAP.get(value.strip().lower(), value.strip().lower())
        if isinstance(value, str)
        else value
    )


class AdversaryReply(Record):
    """One verdict of an adversary."""

    model_config = ConfigDict(extra="ignore")

    finding: int
    verdict: Annotated[AdversaryVerdict, BeforeValidator(_normalize_verdict)]
    reason: str = ""
    evidence: str | None = None
    fix: str | None = None


def count_changed_lines(plan: Plan) -> dict[str, int]:
    """Return the changed line count of each admitted file, except snapshots, fixtures and generated code."""
    line_counts = {
        path: sum(row.mark != " " for row in document.rows)
        for path, document in plan.subject.documents.items()
    }
    return {
        path: lines
        for path, lines in line_counts.items()
        if lines and not Globs.compile_cached(_GENERATED_GLOBS).matches_path(path)
    }


def _may_approve(loop: Loop) -> bool:
    return is_pull_request(loop.place.name) and loop.parameters.approve == "allowed"


def select_adversarial_mode(loop: Loop, line_counts: Mapping[str, int]) -> AdversarialMode:
    """Return the configured mode or, for `auto`, the cheapest sufficient one.

    `auto` never selects `strict`.
    """
    if loop.parameters.adversarial != "auto":
        return loop.parameters.adversarial
    line_count, file_count = sum(line_counts.values()), len(line_counts)
    is_large = line_count > 1000 or file_count > 20
    subsystems = {tuple(path.split("/")[:-1][:2]) for path in line_counts}
    if (
        line_count > LARGE_DIFF_LINES
        or file_count > 50
        or (is_large and len(subsystems) >= _FULL_MODE_SUBSYSTEM_COUNT)
    ):
        return "full"
    significant_items = [item for item in loop.items if item.is_significant]
    paths = {item.finding.path for item in loop.items if item.state in ("open", "suggested")}
    if (
        is_large
        or any(plan.risks for plan in loop.plans)
        or any(is_severity_at_least(item.finding.severity, "high") for item in significant_items)
        or any(prior.path in paths and prior.status in ("open", "resolved") for prior in loop.context.prior)
    ):
        return "targeted"
    if significant_items:
        return "challenge" if loop.parameters.approve == "never" else "targeted"
    return "challenge" if _may_approve(loop) else "off"


async def run_adversaries(calls: ModelCallContext) -> Loop:
    """Run up to `adversarial_rounds` passes, stopping after a pass that changes no significant advice."""
    loop = calls.loop
    mode = select_adversarial_mode(loop, count_changed_lines(calls.plan))
    roles = _ROLES_BY_MODE[mode]
    if any("deletion" in plan.risks for plan in loop.plans):
        roles = [(*role, "deletion-skeptic") if BREAKER in role else role for role in roles]
    if mode in ("full", "strict") and _may_approve(loop):
        roles = [*roles[:-1], (*roles[-1], "report-auditor")]
    loop = loop.with_changes(challenge=ChallengeResult(mode=mode, roles=tuple(map(" + ".join, roles))))
    for pass_number in range(1, loop.parameters.adversarial_rounds + 1):
        before = _collect_advice(loop)
        loop = await _run_adversarial_pass(calls, loop, roles, pass_number)
        if _collect_advice(loop) == before:
            break
    return loop.with_changes(step="done")


def _collect_advice(loop: Loop) -> list[object]:
    return [
        [(i.id, i.state, i.finding.fix) for i in loop.items if i.is_significant],
        [p.state for p in loop.plans],
    ]


async def _run_adversarial_pass(
    calls: ModelCallContext, loop: Loop, roles: Sequence[tuple[str, ...]], pass_number: int
) -> Loop:
    plans = [plan for plan in loop.plans if plan.state == "proposed"]
    planned_ids = {id for plan in plans for id in plan.items}
    items = {i.id: i for i in loop.items if i.state == "open" and (i.is_significant or i.id in planned_ids)}
    if not (items and roles and loop.challenge):
        return loop
    cases = [
        calls.build_case(item, (item.finding.fix and f"Proposed fix: {item.finding.fix}") or "")
        for item in items.values()
    ]
    cases += [VerifierCase(_format_plan_case(plan, items), plan.items) for plan in plans]
    reviewer_models = [
        reviewer_slot.model
        for reviewer_slot in loop.seats
        if reviewer_slot.model != CHECKS and not loop.parameters.adversary
    ]
    models = cycle(list(dict.fromkeys(reviewer_models)) or [calls.get_role_model("adversary")])
    approval = "possible" if _may_approve(loop) else "not-applicable"
    systems = [
        calls.render_prompt("adversary", roles=role, approval=approval, history=calls.render_history())
        for role in roles
    ]
    role_verdicts = await gather_all(
        calls.request_verdicts(
            next(models), "challenge", system, cases, AdversaryReply, f"{role[0]} {pass_number}"
        )
        for role, system in zip(roles, systems, strict=True)
    )
    failures = [
        role[0] for role, verdicts in zip(roles, role_verdicts, strict=True) if len(verdicts) < len(cases)
    ]
    files = build_citation_index(calls.plan)
    verdicts_by_id = {
        target: [
            entry
            for verdicts in role_verdicts
            if (entry := verdicts.get(item_index))
            and _is_verdict_supported(entry, bool(files.find_cited_paths(entry.reason)[0]))
        ]
        for item_index, target in enumerate([*items, *(plan.id for plan in plans)])
    }
    record = loop.challenge.with_changes(
        passes=pass_number, failures=tuple(dict.fromkeys([*loop.challenge.failures, *failures]))
    )
    return apply_verdicts(loop.with_changes(challenge=record), verdicts_by_id)


def _format_plan_case(plan: FixPlan, items: Mapping[str, TrackedFinding]) -> str:
    steps = [
        f"{id}: {items[id].finding.fix or items[id].finding.message}" for id in plan.items if id in items
    ]
    return f"{plan.id}, a plan\n" + wrap_in_code_fence(
        "\n".join([plan.subject, f"Risks: {', '.join(plan.risks) or 'none'}", *steps])
    )


def _is_verdict_supported(entry: AdversaryReply, cites_a_file: bool) -> bool:
    """Return whether a verdict is supported. `drop` and `defer` need evidence, a file or quoted code."""
    if entry.verdict in ("drop", "defer"):
        return bool((entry.evidence or "").strip() or cites_a_file or re.search(r"`[^`]+`", entry.reason))
    return entry.verdict == "uphold" or bool(entry.fix)


def apply_verdicts(loop: Loop, verdicts_by_id: Mapping[str, Sequence[AdversaryReply]]) -> Loop:
    """Apply the supported verdicts to each finding and plan, by id. They never promote a finding."""
    assert loop.challenge is not None
    decisions = dict(loop.challenge.rulings)
    items = {item.id: item for item in loop.items}
    plans = {plan.id: plan for plan in loop.plans}
    for target, entries in verdicts_by_id.items():
        rejections = [entry for entry in entries if entry.verdict in ("drop", "defer")]
        modified_fix = next((entry.fix for entry in entries if entry.verdict == "modify"), None)
        verdict: AdversaryVerdict = "modify" if modified_fix else "uphold"
        if rejections:
            verdict = "drop" if all(entry.verdict == "drop" for entry in entries) else "defer"
        reason = rejections[0].reason if rejections else ""
        if target in items:
            items[target] = _apply_item_verdict(
                loop, items[target], verdict, reason, modified_fix, is_disputed=len(rejections) < len(entries)
            )
        elif verdict != "uphold":
            # A verdict on a plan changes the fixes of its findings, but not their states.
            state = {"modify": "proposed", "defer": "deferred", "drop": "dropped"}[verdict]
            plans[target] = plans[target].with_changes(state=state, reason=reason)
            for id in plans[target].items:
                items[id] = _with_fix(items[id], None if rejections else modified_fix)
        if entries and (verdict != "uphold" or target not in decisions):
            decisions[target] = verdict
    for plan in plans.values():
        if plan.state == "proposed" and all(items[id].state != "open" for id in plan.items):
            plans[plan.id] = plan.with_changes(state="dropped", reason="none of its findings stands")
    return (
        loop.with_items(*items.values())
        .with_plans(*plans.values())
        .with_changes(challenge=loop.challenge.with_changes(rulings=decisions))
    )


def _with_fix(item: TrackedFinding, fix: str | None) -> TrackedFinding:
    return item.with_changes(finding=item.finding.model_copy(update={"fix": fix}))


def _apply_item_verdict(
    loop: Loop,
    item: TrackedFinding,
    verdict: AdversaryVerdict,
    reason: str,
    modified_fix: str | None,
    *,
    is_disputed: bool,
) -> TrackedFinding:
    round_number = len(loop.rounds)
    if verdict in ("uphold", "modify"):
        return _with_fix(item, modified_fix) if modified_fix else item
    if item.finding.veto or (is_disputed and loop.parameters.disagreement_policy == "comment"):
        return item.with_changes(disputed=True, reason=f"kept, though disputed: {reason}")
    if verdict == "drop":
        return item.with_state(round_number, "dropped", f"a second check ruled it out: {reason}")
    return item.with_changes(disputed=is_disputed).with_state(
        round_number, "deferred", f"a second check disputed it: {reason}", "second check"
    )
