"""P5 to P7 for findings that were produced outside anvil."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from anvil.engine.errors import InputError, suggest_name
from anvil.engine.records import Anchor, Claim, RawFinding, VerifierVerdict, hash_json
from anvil.engine.replies import (
    MalformedReplyError,
    parse_reply_entries,
    parse_reviewer_findings,
)
from anvil.engine.run import Run
from anvil.models.budget import UsageTracker
from anvil.models.messages import Prompt
from anvil.models.session import ModelSession
from anvil.pipeline.anchoring import anchor_claim, mask_reviewer_reply
from anvil.pipeline.executor import (
    NOT_VERIFIED_NOTE,
    build_run,
    create_call_scope,
    persist_run,
    validate_models,
)
from anvil.pipeline.planning import Plan
from anvil.pipeline.review_stage import ReviewPass, ReviewRunner
from anvil.pipeline.verifier import (
    VerifierResult,
    build_verifier_prompt,
    create_finding_verifier,
    format_finding_evidence,
)
from anvil.sources.files import read_json
from anvil.sources.table_loader import convert_frame_to_records, is_frame

SUBMITTED_REVIEWER = "submitted"
EXTERNAL_VERIFIER = "outside"

_EXTERNAL_VERDICTS_NOTE = (
    "The verdicts came from outside, so anvil cannot vouch that the verifier had a fresh context."
)


def read_findings(plan: Plan, findings: Any) -> tuple[str, Any]:
    """Return a source name for error messages, and the findings as a masked reviewer reply.

    `findings` is a file path, a reply, a list or a data frame.
    """
    source_name = "findings"
    if isinstance(findings, str | os.PathLike):
        source_name, findings = os.fspath(findings), read_json(findings)
    elif is_frame(findings):
        findings = convert_frame_to_records(findings)
    if isinstance(findings, list | tuple):
        findings = {"findings": [f.model_dump() if isinstance(f, BaseModel) else f for f in findings]}
    if not isinstance(findings, Mapping):
        return source_name, findings
    return source_name, mask_reviewer_reply(plan, dict(findings))


def anchor_findings(plan: Plan, findings: Any) -> list[Anchor]:
    """Return one anchor per finding, in order. A malformed finding gets a refused anchor."""
    source_name, data = read_findings(plan, findings)
    try:
        claims, rejected = parse_reply_entries(Claim, data, "findings")
    except MalformedReplyError as error:
        raise InputError(f"{source_name}: {error}") from None
    anchors = [anchor_claim(claim, plan.subject) for claim in claims]
    for entry in rejected:
        anchors.insert(entry.position, Anchor.refused("no-excerpt", f"malformed: {entry.reason}"))
    return anchors


def build_submitted_pass(plan: Plan, findings: Any, reviewer: str = SUBMITTED_REVIEWER) -> ReviewPass:
    """Anchor `findings` as a review pass that covers the reply's `bundles` (default: all bundles)."""
    source_name, data = read_findings(plan, findings)
    try:
        valid_findings, rejected = parse_reviewer_findings(data)
    except MalformedReplyError as error:
        raise InputError(f"{source_name}: {error}") from None
    bundles_by_id = {bundle.id: bundle for bundle in plan.bundles}
    bundle_ids = data.get("bundles", list(bundles_by_id))
    if not isinstance(bundle_ids, list) or not all(isinstance(id, str) for id in bundle_ids):
        raise InputError(f"{source_name}: bundles: give a list of the ids of the bundles that were reviewed.")
    for id in set(bundle_ids) - bundles_by_id.keys():
        raise InputError(
            f"{source_name}: bundles: the plan has no bundle {id!r}. {suggest_name(id, bundles_by_id)}"
        )
    review_pass = ReviewPass(reviewer, [bundles_by_id[id] for id in dict.fromkeys(bundle_ids)])
    review_pass.add_findings(plan, valid_findings, rejected)
    return review_pass


def build_external_verifier_prompt(plan: Plan, review_pass: ReviewPass) -> Prompt | None:
    """Build the prompt for an external verifier, or return None if no finding is anchored."""
    if not (anchored := review_pass.anchored_findings):
        return None
    prompt = build_verifier_prompt(plan, anchored)
    ticket = f'Beside "verdicts", give "ticket": "{_compute_ticket(plan, anchored)}".'
    return prompt.model_copy(update={"user": f"{prompt.user}\n\n{ticket}", "reply_schema": None})


def apply_external_verdicts(plan: Plan, review_pass: ReviewPass, verdicts: Any) -> None:
    """Apply `verdicts`, a reply to `build_external_verifier_prompt`, to the pass's findings."""
    source_name, data = "verdicts", verdicts
    if isinstance(verdicts, str | os.PathLike):
        source_name, data = os.fspath(verdicts), read_json(verdicts)
    anchored = review_pass.anchored_findings
    if not isinstance(data, Mapping) or data.get("ticket") != _compute_ticket(plan, anchored):
        raise InputError(
            f"{source_name}: ticket: it is missing, or is not the one in the verifier's prompt for "
            "these findings and this input. Request that prompt again and submit the reply to it."
        )
    try:
        verdicts_by_number = create_finding_verifier(plan, anchored).parse_verdicts(dict(data), len(anchored))
    except MalformedReplyError as error:
        raise InputError(f"{source_name}: {error}") from None
    result = VerifierResult[VerifierVerdict]()
    result.add_batch(range(len(anchored)), verdicts_by_number)
    review_pass.apply_verifier_result(plan, result)


def _compute_ticket(plan: Plan, anchored: list[RawFinding]) -> str:
    """Hash the anchored findings. Verdicts refer to findings by number, so they fit only this list."""
    return hash_json([format_finding_evidence(plan, finding) for finding in anchored], length=12)


def get_explicit_verifier(plan: Plan) -> str | None:
    """Return the verifier only if the settings name one. Submitted findings have no default verifier."""
    return plan.settings.verifier_spec if plan.settings.verifier else None


async def submit_findings(
    plan: Plan, session: ModelSession, findings: Any, reviewer: str = SUBMITTED_REVIEWER, verdicts: Any = None
) -> Run:
    """Anchor, verify and decide `findings`, and save the run.

    The verdicts come from the `verifier` setting or from `verdicts`. Giving both raises `InputError`.
    """
    verifier = get_explicit_verifier(plan)
    if verifier and verdicts is not None:
        raise InputError(f"verdicts cannot be combined with verifier={verifier!r}. Give one or the other.")
    provenance = plan.build_provenance([reviewer], verifier if verdicts is None else EXTERNAL_VERIFIER)
    validate_models(plan, session, provenance, [verifier])
    review_pass = build_submitted_pass(plan, findings, reviewer)
    runner = ReviewRunner(plan, session, UsageTracker())
    with create_call_scope(plan).activate():
        if verdicts is None:
            await runner.verify_findings(review_pass, verifier)
            notes = [] if verifier else [NOT_VERIFIED_NOTE]
        else:
            apply_external_verdicts(plan, review_pass, verdicts)
            notes = [_EXTERNAL_VERDICTS_NOTE]
        run = build_run(plan, [review_pass], [reviewer], provenance, runner.usage_tracker, notes)
    return persist_run(session.store, run)
