"""The review step of a round: all reviewers run concurrently on one snapshot, under either protocol."""

import re
from collections.abc import Sequence
from functools import partial

from anvil.engine.anchor_resolution import anchor_quote
from anvil.engine.masking import mask_secrets
from anvil.engine.records import Anchor, Claim, RawFinding, Remark
from anvil.engine.run import Run
from anvil.engine.specs import CHECKS
from anvil.engine.text import truncate_to_line, wrap_in_code_fence
from anvil.fix_loop.ids import ID_PATTERN
from anvil.fix_loop.model_calls import MODEL_CALL_ERRORS, ModelCallContext
from anvil.fix_loop.parameters import LARGE_DIFF_LINES
from anvil.fix_loop.records import ReviewerSlot, Round
from anvil.fix_loop.votes import BlockingFinding, CitationIndex, parse_vote
from anvil.models.budget import UsageTracker
from anvil.models.instructions import ChangeSnapshot
from anvil.models.messages import ModelFailure, Prompt
from anvil.models.session import gather_all
from anvil.pipeline.executor import NO_MODEL_NOTE, build_run
from anvil.pipeline.planning import Plan
from anvil.pipeline.review_stage import Reviewer, ReviewPass, ReviewRunner, run_checks_pass
from anvil.store.database import StoreError


async def run_review_round(calls: ModelCallContext) -> tuple[Round, Run]:
    """Run every reviewer, save the run in the store, and return the round and the run."""
    loop, plan = calls.loop, calls.plan
    voting = loop.parameters.protocol == "verdict"
    results = await gather_all(
        (_request_vote if voting else _request_findings)(calls, reviewer_slot) for reviewer_slot in loop.seats
    )
    models = [reviewer_slot.model for reviewer_slot in loop.seats]
    total = UsageTracker()
    total.usage, total.original_usage = calls.sum_usage()
    run = build_run(
        plan,
        [review_pass for _, passes in results for review_pass in passes],
        [reviewer_slot.name for reviewer_slot in loop.seats],
        plan.build_provenance(models, None if voting else plan.settings.verifier_spec),
        total,
        [NO_MODEL_NOTE] if models == [CHECKS] else [],
    )
    try:
        calls.session.store.save_run(run)
    except StoreError as error:  # The store keeps the run in memory.
        calls.problems.append(
            f"{error} The run of round {len(loop.rounds) + 1} or its replies are not saved."
        )
    reviewer_slots = tuple(reviewer_slot for reviewer_slot, _ in results)
    # `checks` never fails, so it must not hide the failure of every model.
    model_reviewers = [reviewer_slot for reviewer_slot in reviewer_slots if reviewer_slot.model != CHECKS]
    has_model_reply = any(
        c.by_reviewer.get(s.name) == "reviewed" for c in run.candidates for s in model_reviewers
    )
    round = Round(
        number=len(loop.rounds) + 1,
        run=run.id,
        head=plan.review_input.commit,
        start=loop.place.tip,
        status="failed" if model_reviewers and not has_model_reply else run.status,
        seats=reviewer_slots,
        problems=run.problems,
    )
    return round, run


def _render_reviewer_brief(calls: ModelCallContext, reviewer_slot: ReviewerSlot) -> str:
    loop = calls.loop
    brief = calls.render_prompt(
        "brief",
        lenses=reviewer_slot.lenses,
        only=(loop.parameters.focus or "").lower().startswith("only:"),
        closure=loop.parameters.applies_fixes and any(round.status == "complete" for round in loop.rounds),
        whole_files=bool(loop.place.paths),
        voting=loop.parameters.protocol == "verdict",
        huge=loop.place.changed_lines > LARGE_DIFF_LINES,
    )
    return "\n\n".join(filter(None, [calls.render_history(), brief]))


def _record_reviewer_result(
    reviewer_slot: ReviewerSlot, passes: Sequence[ReviewPass], usage_tracker: UsageTracker
) -> ReviewerSlot:
    failed = next((review_pass for review_pass in passes if review_pass.outcome != "reviewed"), None)
    reviewer_slot = reviewer_slot.with_changes(worth=usage_tracker.original_usage)
    return (
        reviewer_slot.with_changes(outcome=failed.outcome, reason=failed.reason) if failed else reviewer_slot
    )


async def _request_findings(
    calls: ModelCallContext, reviewer_slot: ReviewerSlot
) -> tuple[ReviewerSlot, list[ReviewPass]]:
    reviewer = Reviewer(
        reviewer_slot.name,
        reviewer_slot.model,
        reviewer_slot.slot,
        _render_reviewer_brief(calls, reviewer_slot),
    )
    if reviewer_slot.model == CHECKS:
        return reviewer_slot, [run_checks_pass(calls.plan, reviewer)]
    # A separate usage tracker per reviewer gives the cost of each one.
    requester = ReviewRunner(
        calls.plan, calls.session, calls.create_usage_tracker(), f"/round {len(calls.loop.rounds) + 1}"
    )
    passes = await gather_all(requester.review_bundle(reviewer, bundle) for bundle in calls.plan.bundles)
    return _record_reviewer_result(reviewer_slot, passes, requester.usage_tracker), passes


def build_citation_index(plan: Plan) -> CitationIndex:
    """Return an index of the snapshot's files and the files that the change deleted."""
    workspace = plan.subject.workspace

    def occurs_in_code(name: str) -> bool:
        is_in_bundle = any(name in bundle.text for bundle in plan.bundles)
        return is_in_bundle or bool(workspace and workspace.containing(name))

    return CitationIndex(
        [*(workspace.paths() if workspace else ()), *(c.path for c in plan.candidates)], occurs_in_code
    )


async def _request_vote(
    calls: ModelCallContext, reviewer_slot: ReviewerSlot
) -> tuple[ReviewerSlot, list[ReviewPass]]:
    """Request one vote on all bundles together, because no single bundle shows whether the request is met."""
    plan, usage_tracker = calls.plan, calls.create_usage_tracker()
    review_pass = ReviewPass(reviewer_slot.name, plan.bundles)
    workspace = plan.subject.workspace
    instructions = workspace and workspace.read("AGENTS.md")
    if isinstance(workspace, ChangeSnapshot):  # A change does not instruct its own reviewers.
        instructions = workspace.get_base_instructions({}).get("AGENTS.md", instructions)
    parts = [
        f"The request:\n{wrap_in_code_fence(calls.loop.parameters.request or '')}",
        f"The project's AGENTS.md:\n{wrap_in_code_fence(instructions)}" if instructions else "",
        "The delivery:",
        *(bundle.text for bundle in plan.bundles[:-1]),
        plan.build_review_prompt(plan.bundles[-1], _render_reviewer_brief(calls, reviewer_slot)).user,
    ]
    prompt = Prompt(
        role="vote",
        label="delivery",
        system=calls.render_prompt("vote"),
        user="\n\n".join(filter(None, parts)),
    )
    parse_reply = partial(parse_vote, files=build_citation_index(plan))
    try:
        vote = await calls.request_reply(
            reviewer_slot.model,
            prompt,
            lambda text: parse_reply(mask_secrets(text)),
            sample=str(reviewer_slot.slot),
            usage_tracker=usage_tracker,
            reviewer=reviewer_slot.name,
        )
    except MODEL_CALL_ERRORS as error:
        # A vote that the budget prevents is a failed vote too.
        review_pass.record_failure(plan.bundles, ModelFailure(str(error), getattr(error, "raw", "")))
        return _record_reviewer_result(
            reviewer_slot.with_changes(vote="error"), [review_pass], usage_tracker
        ), [review_pass]
    review_pass.raw_findings = [
        _convert_to_raw_finding(plan, reviewer_slot, blocking_finding)
        for blocking_finding in vote.blocking_findings
    ]
    return _record_reviewer_result(
        reviewer_slot.with_changes(vote=vote.verdict, summary=vote.summary, suggestions=vote.suggestions),
        [review_pass],
        usage_tracker,
    ), [review_pass]


def _convert_to_raw_finding(
    plan: Plan, reviewer_slot: ReviewerSlot, blocking_finding: BlockingFinding
) -> RawFinding:
    """Convert a blocking finding, anchoring it to its quoted code or else to the file that it cites."""
    claims = (
        Claim(path=path, quote=quote)
        for quote in re.findall(r"`([^`]+)`", blocking_finding.evidence)
        for path in blocking_finding.files
    )
    anchored_claims = ((claim, anchor_quote(claim, plan.subject.corpus)) for claim in claims)
    claim, anchor = next((pair for pair in anchored_claims if pair[1].anchored), (None, None))
    path = next(iter(blocking_finding.files), "")
    if anchor is None and path:
        anchor = Anchor(
            status="anchored",
            tier="declared-document",
            path=path,
            locator={"fact": "file"},
            fact=f"{path} exists.",
        )
    previous_id = ID_PATTERN.search(blocking_finding.title)
    reviewer_finding = Remark(
        path=path,
        quote=claim and claim.quote,
        severity=blocking_finding.severity,
        message=truncate_to_line(
            f"{previous_id[0]}: {blocking_finding.issue}" if previous_id else blocking_finding.issue, 2000
        ),
        fix=f"Expected: {blocking_finding.expected}\nEvidence: {blocking_finding.evidence}\n"
        f"Verify with: {blocking_finding.command}",
    )
    return RawFinding(
        reviewer=reviewer_slot.name,
        remark=reviewer_finding,
        anchor=anchor or Anchor.refused("no-excerpt", "it names no file"),
    )
