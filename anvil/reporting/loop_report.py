"""Building a loop's report, and writing it with its four JSON sidecar files."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from anvil.engine.records import Finding
from anvil.engine.run import Run
from anvil.engine.text import format_count, truncate_to_line
from anvil.filesystem import translate_file_errors, write_atomic
from anvil.fix_loop.ids import ID_PATTERN
from anvil.fix_loop.progress import (
    format_adversary_summary,
    format_reproduction_summary,
    format_round_summary,
)
from anvil.fix_loop.records import CLOSED_STATUSES, FollowUp, Loop, PriorFeedback, TrackedFinding
from anvil.reporting.approval import APPROVAL_REASON, iter_approval_objections, iter_approval_prohibitions
from anvil.reporting.github_payload import format_comment_body, get_comment_position, select_inline_rows
from anvil.reporting.loop_summary import format_outcome, format_tuning_advice
from anvil.reporting.markdown import render_markdown_report
from anvil.reporting.publication import RewriteResult
from anvil.reporting.report import Feedback, Report, Resolution, Row, RowState, format_scope

_ROW_STATES: frozendict[str, RowState] = frozendict(
    {
        "open": "active",
        "suggested": "active",
        "pending": "set-aside",
        "deferred": "set-aside",
        "fixed": "fixed",
    }
)
_MESSAGE_FLAGS = re.compile(
    rf"(?i)^(?:[\[`* ]*(?:{ID_PATTERN.pattern}|(?:reintroduced|pre-existing)(?=\W*:))[\]`*: —-]*)+"
)
_FIX_REJECTION_CAUSES = (
    "new dependency",
    "size cap",
    "failed verification",
    "no usable fix",
    "uncommitted work",
)
_OUT_OF_SCOPE_REASON = "it is not part of this change"


def build_loop_report(run: Run, loop: Loop, rewrite_result: RewriteResult) -> Report:
    base = Report.from_run(run)
    blocking_reasons = [
        *iter_approval_prohibitions(run, loop, rewrite_result.fallback),
        *iter_approval_objections(run, loop),
    ]
    rewrites = {w.id: {"message": w.issue, "fix": w.fix or None} for w in rewrite_result.wordings}
    rows = [
        replace(row, finding=row.finding.model_copy(update=rewrites.get(row.id)))
        for row in build_original_rows(run, loop)
    ]
    stopped = loop.ending in ("failed", "interrupted", None)
    committed = loop.place.delivery == "commits"
    return replace(
        base,
        key="",
        is_loop=True,
        rows=tuple(rows),
        commit=loop.place.landed or run.commit if committed else run.commit,
        gaps=tuple(dict.fromkeys([*base.gaps, *_iter_unfinished_reviews(loop), *loop.problems])),
        notes=(*(note for note in run.notes if note not in loop.problems), *_format_patch_note(loop)),
        context=tuple(
            (name, value) for name, value in _build_context_fields(run, loop, rewrite_result).items() if value
        ),
        prior_feedback=tuple(_iter_prior_feedback(loop)),
        changes=tuple((plan.commit if committed else None, plan.subject) for plan in loop.applied),
        failure=loop.reason if stopped else None,
        rounds=tuple(format_round_summary(loop, round) for round in loop.rounds) if stopped else (),
        event="COMMENT" if blocking_reasons else "APPROVE",
        decision=blocking_reasons[0] if blocking_reasons else APPROVAL_REASON,
        ordinal=loop.context.run_ordinal,
        resolutions=() if stopped else tuple(_iter_resolutions(loop)),
    )


def build_original_rows(run: Run, loop: Loop) -> list[Row]:
    rows = [_build_row(item, run, loop) for item in loop.items if item.state in _ROW_STATES]
    outside = [
        Row.from_finding(_strip_message_flags(follow_up.finding), run)
        for follow_up in _get_distinct_follow_ups(loop)
    ]
    return rows + [replace(row, state="outside", reason=_OUT_OF_SCOPE_REASON) for row in outside]


def _build_row(item: TrackedFinding, run: Run, loop: Loop) -> Row:
    row = Row.from_finding(_strip_message_flags(item.finding), run)
    last_reported_round = max(
        (event.round for event in item.events if event.kind in ("raised", "reopened")), default=0
    )
    edited = any(
        plan.round >= last_reported_round and row.finding.path in plan.paths for plan in loop.applied
    )
    prior = None if item.prior is None else loop.context.prior[item.prior]
    was_reported = prior is not None and prior.status not in ("deferred", "outside")
    return replace(
        row,
        id=item.id,
        state=_ROW_STATES[item.state],
        reason=(item.reason or "it was not checked") + ", as in an earlier run" * item.deferred_before,
        lines=None if edited else row.lines,
        is_duplicate=was_reported and not item.reintroduced,
        previous_name=get_history_name(prior) if prior else None,
        reintroduced=item.reintroduced,
        unfixed=item.state == "deferred" and item.cause in _FIX_REJECTION_CAUSES,
    )


def _strip_message_flags(finding: Finding) -> Finding:
    """Remove the leading id or flag, which the reviewer addressed to the loop, from the message."""
    return finding.model_copy(update={"message": _MESSAGE_FLAGS.sub("", finding.message) or finding.message})


def _get_distinct_follow_ups(loop: Loop) -> list[FollowUp]:
    return list({f.finding.id: f for f in loop.follow_ups if f.triage != "omitted"}.values())


def _iter_unfinished_reviews(loop: Loop) -> Iterator[str]:
    """Describe the unfinished reviews of all rounds but the last, whose gaps the run already lists."""
    for round in loop.rounds[:-1]:
        for reviewer in round.seats:
            if reviewer.outcome != "reviewed":
                yield f"Round {round.number}, {reviewer.name}: {reviewer.outcome} ({reviewer.reason})"


def _format_patch_note(loop: Loop) -> list[str]:
    return [f"The fixes are not committed. They are in {loop.place.patch}."] if loop.place.patch else []


def _build_context_fields(run: Run, loop: Loop, rewrite_result: RewriteResult) -> dict[str, str | None]:
    target = loop.place
    return {
        "Result": format_outcome(loop),
        "Scope": "; ".join(filter(None, [loop.context.scope.partition("\n")[0], format_scope(run)])),
        "Target": f"{target.name} ({format_count(target.files, 'file')}, +{target.added}/-{target.deleted})",
        "Run ordinal": str(loop.context.run_ordinal or "unavailable"),
        "Rounds": f"{len(loop.rounds)}/{loop.parameters.rounds}; {loop.ending}",
        "Reviewers": ", ".join(run.reviewers),
        "Checks": format_reproduction_summary(loop),
        "Second check": format_adversary_summary(loop),
        "Wording": rewrite_result.fallback and f"the reviewers' own, because {rewrite_result.fallback}",
        "Next time": format_tuning_advice(loop),
    }


def get_anvil_id(prior: PriorFeedback) -> str | None:
    """Return the id that anvil's reports gave `prior`, if any."""
    return prior.id or (prior.legacy if prior.ours else None)


def get_history_name(prior: PriorFeedback) -> str | None:
    """Return the name of `prior` in the history: anvil's id, the thread id or the URL."""
    return get_anvil_id(prior) or prior.thread or next(iter(prior.urls), None)


def build_feedback(prior: PriorFeedback, status: str, reason: str = "") -> Feedback:
    text = truncate_to_line(prior.text, 200) + (f" ({reason})" if reason else "")
    return Feedback(status, text, next(iter(prior.urls), ""), get_anvil_id(prior), get_history_name(prior))


def _iter_prior_feedback(loop: Loop) -> Iterator[Feedback]:
    repeated_prior_indexes = {
        item.prior for item in loop.items if _ROW_STATES.get(item.state) in ("active", "set-aside")
    }
    for index, prior in enumerate(loop.context.prior):
        if prior.standing != "not-checked":
            yield build_feedback(
                prior, prior.standing, "" if index in repeated_prior_indexes else prior.reason
            )
        elif prior.status in CLOSED_STATUSES:
            yield build_feedback(prior, prior.status)
        elif prior.status == "open":
            yield build_feedback(prior, "not-checked")


def _iter_resolutions(loop: Loop) -> Iterator[Resolution]:
    for prior in loop.context.prior:
        explained = prior.standing == "author-explanation-accepted" and prior.replies
        is_resolved = explained or prior.standing in ("fixed", "stale")
        if is_resolved and prior.ours and prior.thread and prior.status == "open":
            yield Resolution(prior.thread, get_anvil_id(prior) or "", prior.standing, prior.reason)


def build_sidecar_files(
    run: Run, loop: Loop, rewrite_result: RewriteResult, report: Report
) -> dict[str, Any]:
    """Return the content of each sidecar file, keyed by the suffix of its name."""
    return {
        "approval": {
            "event": report.event,
            "head_sha": report.commit,
            "adversarial_mode": loop.challenge.mode if loop.challenge else "off",
            "approval_allowed": not any(iter_approval_prohibitions(run, loop, rewrite_result.fallback)),
            "reason": report.decision,
        },
        "inline": [
            {**get_comment_position(row), "severity": row.finding.severity, "body": format_comment_body(row)}
            | ({"prior_feedback": "reintroduced"} if row.reintroduced else {})
            for row in select_inline_rows(report)
        ],
        "resolutions": {"head_sha": report.commit, "threads": [asdict(r) for r in report.resolutions]},
        "followups": [_serialize_follow_up(follow_up) for follow_up in _get_distinct_follow_ups(loop)],
    }


def _serialize_follow_up(follow_up: FollowUp) -> dict[str, Any]:
    finding = follow_up.finding
    return {
        "approval": follow_up.triage,
        "severity": finding.severity,
        "area": finding.rule or finding.path,
        "title": _strip_message_flags(finding).message,
        "why": finding.verdict_reason,
        "evidence": {"file": finding.anchor.path, "line": finding.anchor.start},
        "separate_pr_reason": follow_up.reason,
        "dedupe_key": finding.id,
    }


def write_loop_report(path: Path, run: Run, loop: Loop, rewrite_result: RewriteResult) -> None:
    """Write the Markdown report to `path`, and the sidecar files next to it."""
    report = build_loop_report(run, loop, rewrite_result)
    texts = {
        Path(f"{path}.{name}.json"): json.dumps(content, indent=2) + "\n"
        for name, content in build_sidecar_files(run, loop, rewrite_result, report).items()
    }
    with translate_file_errors(f"report_path: {path}", "Choose another path."):
        for file, text in {**texts, path: render_markdown_report(report)}.items():
            write_atomic(file, text.encode())
