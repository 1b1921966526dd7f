"""P4 to P7: execute a plan and save the run."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime

from anvil.engine.calibration import Provenance
from anvil.engine.merging import merge_findings
from anvil.engine.run import Coverage, Run, Status, Usage
from anvil.engine.specs import CHECKS
from anvil.engine.unread import UnreadFile, find_unread_files
from anvil.models.budget import UsageTracker
from anvil.models.call_scope import CallScope, get_call_scope, recorded_slot
from anvil.models.session import ModelSession, gather_all
from anvil.pipeline.estimate import estimate_usage
from anvil.pipeline.planning import Bundle, Plan
from anvil.pipeline.review_stage import Reviewer, ReviewPass, ReviewRunner, create_reviewers, run_checks_pass
from anvil.store.database import StoreError
from anvil.store.store import Store

NO_MODEL_NOTE = "No model took part: these are the pack's deterministic checks alone."
NOT_VERIFIED_NOTE = "No verifier was named, so nothing was verified."
_SPLIT_NOTE = (
    "A bundle exceeded the model's context length and was split. "
    "To avoid the extra requests, raise the context length or lower bundle_chars."
)


async def execute_plan(
    plan: Plan,
    session: ModelSession,
    *,
    reviewers: Sequence[Reviewer] | None = None,
    sample: str = "",
    on_progress: Callable[[], object] = lambda: None,
) -> Run:
    """Run stages P4 to P7 and save the run.

    `on_progress` is called each time a model finishes a bundle. `sample` identifies the round or repeat, and
    is part of the cache key, so each value gets its own replies.
    """
    reviewers = reviewers or create_reviewers(plan.settings.models)
    models = [reviewer for reviewer in reviewers if reviewer.model != CHECKS]
    verifier = plan.settings.verifier_spec if models else None
    provenance = plan.build_provenance([reviewer.model for reviewer in reviewers], verifier)
    validate_models(plan, session, provenance, [*(reviewer.model for reviewer in models), verifier])
    runner = ReviewRunner(plan, session, UsageTracker(), f"/{sample}" if sample else "")

    async def review_and_report_progress(reviewer: Reviewer, bundle: Bundle) -> ReviewPass:
        with recorded_slot.set(models.index(reviewer)):
            review_pass = await runner.review_bundle(reviewer, bundle)
        on_progress()
        return review_pass

    passes = [run_checks_pass(plan, reviewer) for reviewer in reviewers if reviewer.model == CHECKS]
    notes = [NO_MODEL_NOTE] if not models else [NOT_VERIFIED_NOTE] if verifier is None else []
    estimated_usage = estimate_usage(plan, provenance.models)
    with create_call_scope(plan).activate():
        passes += await gather_all(
            review_and_report_progress(reviewer, bundle) for bundle in plan.bundles for reviewer in models
        )
        names = [reviewer.name for reviewer in reviewers]
        run = build_run(plan, passes, names, provenance, runner.usage_tracker, notes, estimated_usage)
    return persist_run(session.store, run)


def create_call_scope(plan: Plan) -> CallScope:
    """Return the scope of a new run of `plan`. Its id exists first, so that each call is saved as it ends."""
    return CallScope(run_id=secrets.token_hex(6), secrets=plan.secrets, reviewed_paths=plan.subject.documents)


def persist_run(store: Store, run: Run) -> Run:
    """Save `run` and return it. If the store fails, the result is partial and has the cause as a note."""
    try:
        store.save_run(run)
    except StoreError as error:
        return add_write_failure(run, f"{error} This run or its replies are not saved: keep this output.")
    return run


def add_write_failure(run: Run, cause: str) -> Run:
    """Return a copy of `run` with `cause` as its first note and a status that gives exit status 3."""
    status = "partial" if run.status == "complete" else run.status
    return run.model_copy(update={"status": status, "notes": (cause, *run.notes)})


def validate_models(
    plan: Plan, session: ModelSession, provenance: Provenance, specs: Iterable[str | None]
) -> None:
    """Raise `InputError` for an invalid model spec or a mismatched calibration, before any request."""
    for spec in filter(None, specs):
        session.get_backend(spec, plan.settings)
    if plan.policy.calibration:
        plan.policy.calibration.check_provenance(provenance)


def build_run(
    plan: Plan,
    passes: Sequence[ReviewPass],
    reviewers: Sequence[str],
    provenance: Provenance,
    usage_tracker: UsageTracker,
    notes: Sequence[str] = (),
    estimated_usage: Usage | None = None,
) -> Run:
    """Merge and decide the findings (P6), and record coverage, usage and status (P7).

    The run's id, its call count and the providers' notes come from the active `CallScope`. In a loop, those
    notes become the loop's warnings.
    """
    scope = get_call_scope()
    raw_findings = [item for review_pass in passes for item in review_pass.raw_findings]
    findings = plan.policy.decide(merge_findings(raw_findings, len(reviewers), plan.subject.documents))
    cited_paths = {finding.path for finding in findings}
    coverage = _compute_coverage(plan, passes)
    problems = [problem for review_pass in passes for problem in review_pass.problems]
    if any(review_pass.is_split for review_pass in passes):
        notes = [*notes, _SPLIT_NOTE]
    return Run(
        id=scope.run_id or secrets.token_hex(6),
        created=datetime.now(UTC),
        domain=plan.pack.id,
        target=plan.review_input.name,
        status=_compute_status(coverage, has_problems=bool(problems)),
        findings=findings,
        candidates=tuple(coverage),
        usage=usage_tracker.usage,
        worth=usage_tracker.original_usage,
        estimate=estimated_usage or Usage(),
        call_count=scope.call_count,
        problems=tuple(problems),
        is_budget_exhausted=any(review_pass.is_budget_exhausted for review_pass in passes),
        notes=(*notes, *plan.notes, *sorted(() if scope.loop_id else scope.notes)),
        reviewers=tuple(reviewers),
        raised=tuple(raw_findings),
        policy=plan.policy,
        provenance=provenance,
        commit=plan.review_input.commit,
        restored_paths=plan.review_input.restored_paths,
        numbered=tuple(
            path for path, d in plan.subject.documents.items() if d.numbered and path in cited_paths
        ),
        settings=plan.settings.model_dump(mode="json", exclude_defaults=True),
        input=plan.payload,
    )


def _compute_status(coverage: Sequence[Coverage], *, has_problems: bool) -> Status:
    outcomes = {outcome for c in coverage for outcome in (c.outcome, *c.by_reviewer.values())}
    if outcomes & {"failed", "skipped"}:
        return "partial" if "reviewed" in outcomes else "failed"
    return "partial" if has_problems else "complete"


def predict_unread_files(plan: Plan) -> list[UnreadFile]:
    """Return what `Run.unread` will contain if every bundle of `plan` is reviewed."""
    coverage = _compute_coverage(plan, [ReviewPass("", plan.bundles)])
    files = find_unread_files(coverage, dict(plan.settings), plan.payload.get("diff"))
    return [file for file in files if file.reason not in plan.settings.allow_unread]


def _compute_coverage(plan: Plan, passes: Sequence[ReviewPass]) -> list[Coverage]:
    """Return each candidate's outcome. A reviewed candidate counts even if it has no findings."""
    passes_by_bundle: dict[str, list[ReviewPass]] = {bundle.id: [] for bundle in plan.bundles}
    for review_pass in passes:
        for bundle in review_pass.bundles:
            passes_by_bundle[bundle.id].append(review_pass)
    states = {}
    for bundle in plan.bundles:
        for candidate in bundle.candidates:
            results = {
                p.reviewer: p.unreviewed_candidates.get(candidate.id, ("reviewed", ""))
                for p in passes_by_bundle[bundle.id]
            }
            by_reviewer = {reviewer: outcome for reviewer, (outcome, _) in results.items()}
            reasons = [
                f"{reviewer}: {reason}" if len(results) > 1 else reason
                for reviewer, (_, reason) in results.items()
                if reason
            ]
            states[candidate.id] = {
                "outcome": next((o for o in ("reviewed", "failed") if o in by_reviewer.values()), "skipped"),
                "reason": "; ".join(reasons) if results else "no reviewer covered this bundle",
                "bundle": bundle.id,
                "by_reviewer": by_reviewer,
            }
    states.update(
        {id: {"outcome": "excluded", "reason": predicate} for id, predicate in plan.excluded.items()}
    )
    states.update({id: {"outcome": "skipped", "reason": "max_candidates"} for id in plan.skipped})
    return [Coverage.model_validate({"id": c.id, "path": c.path, **states[c.id]}) for c in plan.candidates]
