"""Recomputing the anchors of a stored run against its stored input."""

from collections.abc import Mapping
from typing import Any, Unpack

from anvil.engine.documents import Document
from anvil.engine.errors import validate_input
from anvil.engine.merging import get_anchor_excerpt, merge_findings
from anvil.engine.policy import Policy
from anvil.engine.records import Anchor, RawFinding
from anvil.engine.run import Problem, Run
from anvil.engine.settings import Settings
from anvil.engine.specs import CHECKS
from anvil.packs.loader import load_pack
from anvil.pipeline.anchoring import anchor_reviewer_finding
from anvil.pipeline.options import ReanchorOptions
from anvil.pipeline.planning import Plan, make_plan
from anvil.reporting.result import Review
from anvil.sources.review_input import ReviewInput


def create_plan_from_run(run: Run, **settings: Any) -> Plan:
    """Plan the stored input of `run` with its stored settings, overridden by `settings`."""
    # These settings do not affect anchoring, and their files may have been deleted.
    recorded = {name: value for name, value in run.settings.items() if name not in ("prompts", "calibration")}
    validated = validate_input(Settings, recorded | settings, "settings")
    return make_plan(load_pack(run.domain, validated.packs), ReviewInput(run.target, run.input), validated)


def is_outside_stored_input(anchor: Anchor, documents: Mapping[str, Document]) -> bool:
    """Whether `anchor` is outside the stored hunks of a diff, so that it cannot be recomputed."""
    return anchor.start is not None and not get_anchor_excerpt(anchor, documents, 0)


def reanchor(run: Run, **settings: Unpack[ReanchorOptions]) -> Review:
    """Anchor a run's findings again with the current version of its pack, and apply the policy again.

    No model is called, so a finding whose anchor moves loses its verdict. The stored run is not modified.

    Args:
        run: A run from `review`, `submit` or `load_run`.
        **settings: Overrides of the run's settings. `packs` can name a pack with another anchorer.
            None leaves a setting unchanged, except that `calibration=None` removes the calibration.

    Returns:
        A copy of the run with the new anchors and dispositions.

    Raises:
        InputError: The run's pack is not found, or a setting is invalid.

    Example:
        >>> import anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+<<<<<<< HEAD\\n"
        >>> run = anvil.review(input=diff)
        >>> anvil.reanchor(run).findings[0].anchor == run.findings[0].anchor
        True
    """
    overrides = {
        name: value for name, value in settings.items() if value is not None or name == "calibration"
    }
    changes: dict[str, Any] = {name: overrides.pop(name) for name in Policy.model_fields if name in overrides}
    plan = create_plan_from_run(run, **overrides)
    documents = plan.subject.documents
    raised: list[RawFinding] = []
    problems = list(run.problems)
    for old in run.raised:
        is_unverifiable = is_outside_stored_input(old.anchor, documents)
        new = old if is_unverifiable else anchor_reviewer_finding(plan, old.remark, old.reviewer, old.bundle)
        has_moved = (new.anchor.location, new.anchor.locator) != (old.anchor.location, old.anchor.locator)
        raised.append(new if has_moved else old.model_copy(update={"anchor": new.anchor}))
        if has_moved and new.anchor.anchored and (run.provenance.verifier or old.reviewer == CHECKS):
            reason = f"not verified at its new location, {new.anchor.location}"
            problems.append(Problem(stage="verify", reviewer=old.reviewer, bundle=old.bundle, reason=reason))
    excerpts = {finding.anchor.location: finding.excerpt for finding in run.findings}
    findings = (
        finding.model_copy(update={"excerpt": excerpts.get(finding.anchor.location, finding.excerpt)})
        for finding in merge_findings(raised, len(run.reviewers), documents)
    )
    update = {
        "raised": tuple(raised),
        "findings": tuple(findings),
        "problems": tuple(problems),
        "status": "partial" if problems and run.status == "complete" else run.status,
    }
    return Review.from_run(run.model_copy(update=update)).decide(**changes)
