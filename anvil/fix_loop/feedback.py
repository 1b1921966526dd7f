"""Checking a pull request's prior feedback, and its author's replies, against the current code."""

from typing import Annotated, Literal

from anvil.engine.records import CaseInsensitive, VerifierVerdict
from anvil.engine.text import truncate_to_line, wrap_in_code_fence
from anvil.fix_loop.model_calls import ModelCallContext
from anvil.fix_loop.records import FeedbackStatus, Loop, PriorFeedback
from anvil.pipeline.verifier import VerifierCase

_ACTIVE_STATUSES = ("open", "resolved", "reported", "deferred")
_CONTEXT_LINES = 30


class FeedbackVerdict(VerifierVerdict):
    cause: Annotated[Literal["fixed", "stale", "explained"] | None, CaseInsensitive] = None


async def check_prior_feedback(calls: ModelCallContext) -> Loop:
    """Return the loop with the current status (`standing`) of each active feedback entry."""
    loop, prior = calls.loop, list(calls.loop.context.prior)
    active_indices = [
        prior_index for prior_index, entry in enumerate(prior) if entry.status in _ACTIVE_STATUSES
    ]
    cases = [VerifierCase(_format_feedback_case(calls, prior[prior_index])) for prior_index in active_indices]
    verdicts = await calls.request_verdicts(
        calls.get_role_model("reproducer"), "recall", calls.render_prompt("recall"), cases, FeedbackVerdict
    )
    for index, prior_index in enumerate(active_indices):
        entry, verdict = prior[prior_index], verdicts.get(index)
        status = _get_feedback_status(entry, verdict) if verdict else "not-checked"
        prior[prior_index] = entry.with_changes(standing=status, reason=verdict.reason if verdict else "")
    return mark_repeated_feedback(
        loop.with_changes(context=loop.context.with_changes(prior=tuple(prior)), recalled=loop.place.tip)
    )


def mark_repeated_feedback(loop: Loop) -> Loop:
    """Mark feedback as present if an unresolved finding repeats it, overriding the feedback's own check."""
    prior = list(loop.context.prior)
    for item in loop.items:
        if item.prior is not None and item.state in ("open", "suggested", "deferred"):
            status = "reintroduced" if item.reintroduced else _get_still_present_status(prior[item.prior])
            prior[item.prior] = prior[item.prior].with_changes(standing=status, reason=item.finding.message)
    return loop.with_changes(context=loop.context.with_changes(prior=tuple(prior)))


def _get_still_present_status(prior: PriorFeedback) -> FeedbackStatus:
    return "resolved-but-still-present" if prior.status == "resolved" else "still-open"


def _get_feedback_status(prior: PriorFeedback, reply: FeedbackVerdict) -> FeedbackStatus:
    if reply.verdict != "refuted":
        return _get_still_present_status(prior) if reply.verdict == "confirmed" else "not-checked"
    if reply.cause == "explained":
        return "author-explanation-accepted" if prior.replies else "stale"
    return reply.cause or "fixed"


def _format_feedback_case(calls: ModelCallContext, prior: PriorFeedback) -> str:
    lines = [
        f"Claim: {truncate_to_line(prior.text, 2000)}",
        *(f"The author replied: {truncate_to_line(reply, 2000)}" for reply in prior.replies),
    ]
    workspace = calls.plan.subject.workspace
    if prior.path and workspace:
        text = workspace.read(prior.path)
        first_line = max((prior.line or 1) - _CONTEXT_LINES, 1)
        excerpt_lines = (text or "").split("\n")[first_line - 1 : first_line + 2 * _CONTEXT_LINES]
        lines.append(
            f"At: {prior.path}" + (", which is gone or cannot be read" if text is None else ", as it is now")
        )
        lines += [f"{number} {line[:240]}" for number, line in enumerate(excerpt_lines, first_line) if text]
    return wrap_in_code_fence("\n".join(lines))
