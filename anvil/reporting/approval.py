"""The conditions under which a loop does not approve a pull request."""

import os
from collections.abc import Iterator
from pathlib import PurePath
from posixpath import dirname

from anvil.engine.records import is_severity_at_least
from anvil.engine.run import Run
from anvil.engine.specs import CHECKS
from anvil.engine.unread import format_unread_count
from anvil.fix_loop.records import Loop
from anvil.sources.github import is_pull_request
from anvil.sources.settings import FILE_NAME

APPROVAL_REASON = "No critical or high finding stands; slighter ones are left to the author."

_RESOLVED_STATUSES = ("fixed", "stale", "author-explanation-accepted")


def iter_approval_prohibitions(run: Run, loop: Loop, rewrite_error: str | None) -> Iterator[str]:
    """Yield the reasons, other than findings, that forbid approval. `rewrite_error` is the clarity pass's."""
    parameters = loop.parameters
    if parameters.applies_fixes or not is_pull_request(run.target):
        yield "Only a read-only loop on a pull request can approve."
    if parameters.approve == "never" or os.environ.get("REVIEW_ANVIL_NO_APPROVE") == "1":
        yield "Approval is switched off."
    if run.status != "complete":
        yield "The review is not complete."
    if all(reviewer.model == CHECKS for reviewer in loop.seats):
        yield "No model took part."
    if parameters.adversarial == "off":
        yield "The findings had no second check."
    if loop.context.run_ordinal is None:
        yield "The pull request's history was not read."
    if rewrite_error:
        yield "The reworded report did not pass its checks."


def iter_approval_objections(run: Run, loop: Loop) -> Iterator[str]:
    """Yield the findings and coverage gaps that block approval."""
    unresolved = [item for item in loop.items if item.state in ("pending", "open", "suggested", "deferred")]
    if any(is_severity_at_least(item.finding.severity, "high") for item in unresolved):
        yield "A critical or high finding stands, or was set aside unsettled."
    if any(
        (prior.status in ("open", "resolved", "reported") or prior.standing == "still-open")
        and prior.standing not in _RESOLVED_STATUSES
        and is_severity_at_least(prior.severity or "nit", "high")
        for prior in loop.context.prior
    ):
        yield "Critical or high feedback from an earlier review is not addressed."
    repeated_prior_indexes = {item.prior for item in unresolved}
    if any(
        prior.standing == "still-open" and prior.severity is None and index not in repeated_prior_indexes
        for index, prior in enumerate(loop.context.prior)
    ):
        yield "Another reviewer's comment still holds, and its severity is not known."
    if loop.parameters.disagreement_policy == "comment" and any(
        i.disputed and i.is_significant for i in unresolved
    ):
        yield "A material finding is in dispute."
    if loop.challenge and loop.challenge.mode == "strict" and loop.challenge.failures:
        yield "A required second check failed."
    if loop.verdict == "FAIL":
        yield "A reviewer voted FAIL."
    if unread := run.unread:
        yield f"{format_unread_count(unread)}."
    if not any(candidate.outcome == "reviewed" for candidate in run.candidates):
        yield "Nothing was reviewed."
    for path in _find_changed_config_paths(run):
        yield f"The change edits {path}, which can steer its own review."


def _find_changed_config_paths(run: Run) -> list[str]:
    """Return the changed paths that hold the settings, or the rules, prompts or calibration in use."""
    configured_paths = [
        *run.settings.get("rules", ()),
        run.settings.get("prompts"),
        run.settings.get("calibration"),
    ]
    used = [PurePath(path).as_posix() for path in configured_paths if isinstance(path, str)]
    return [
        path
        for path in dict.fromkeys(candidate.path for candidate in run.candidates)
        if path in (FILE_NAME, *run.restored_paths)
        or any(f"/{used_path}".endswith((f"/{path}", f"/{dirname(path)}")) for used_path in used)
    ]
