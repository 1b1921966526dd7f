"""Matching a round's findings to previous findings and feedback, then assigning scope, ids and states."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from anvil.engine.gate import Globs
from anvil.engine.matcher import Quote
from anvil.engine.merging import SIMILARITY_THRESHOLD, anchors_overlap, compute_message_similarity
from anvil.engine.records import SEVERITIES, Finding, is_severity_at_least
from anvil.engine.specs import CHECKS
from anvil.fix_loop.ids import ID_PATTERN, make_id
from anvil.fix_loop.records import (
    CLOSED_STATUSES,
    FindingEvent,
    FollowUp,
    Loop,
    PriorFeedback,
    TrackedFinding,
)

ARCHIVAL_GLOBS = (
    *("CHANGELOG*", "CHANGES.*", "HISTORY.md", "HISTORY.rst", "NEWS.md", "!*.py", "**/docs/archive*/"),
    *("vendored/", "__snapshots__/", "*.snap", "**/fixtures/generated/", "**/examples/migrations/"),
)
"""Globs of historical records and generated files, which are out of scope.

Current documentation is in scope.
"""

_DELETION_PATTERN = re.compile(
    r"(?i)\b(?:dead (?:code|branch)|unused|never (?:used|called|read)|unreachable|redundant|simplif\w+"
    r"|(?:be|safe to) (?:safely )?(?:removed?|deleted?))\b|(?:^|[.;:\n] ?)(?:delete|remove)\b"
)
_NEARBY_LINES = 10

FindingKey = tuple[str | None, str | None, int | None, str, str]
"""The fields that identify a finding: id, path, line, quote and message."""


def is_deletion(finding: Finding) -> bool:
    """Return whether `finding` proposes removing code, the kind that is most often a false positive."""
    return _DELETION_PATTERN.search(f"{finding.message}\n{finding.fix or ''}") is not None


def is_fixable(loop: Loop, item: TrackedFinding) -> bool:
    """Return whether `item` qualifies for a fix. A finding that only a veto keeps open does not."""
    finding = item.finding
    is_confirmed = finding.verdict == "confirmed" or item.reproduced in (
        "confirmed",
        "narrowed",
        "downgraded",
    )
    meets_min_severity = is_severity_at_least(finding.severity, loop.parameters.min_fix_severity)
    return item.state == "open" and meets_min_severity and (is_confirmed or not finding.veto)


def add_round_findings(loop: Loop, findings: Sequence[Finding], disputed_ids: Collection[str] = ()) -> Loop:
    """Add the latest round's `findings`, each as a new item, a repetition of an item, or a follow-up."""
    round_number = len(loop.rounds)
    findings = sorted(findings, key=lambda f: (SEVERITIES.index(f.severity), f.path, f.anchor.start or 0))
    items_by_id = {item.id: item for item in loop.items}
    repeated_item_ids = _match_findings(
        findings, {item.id: _get_finding_key(item.finding) for item in loop.items}
    )
    prior_keys = {n: (p.id, p.path, p.line, "", p.text) for n, p in enumerate(loop.context.prior)}
    matched_prior_indices = {item.prior for item in loop.items}
    repeated_prior_indices = _match_findings(
        [None if n in repeated_item_ids else f for n, f in enumerate(findings)],
        {n: finding_key for n, finding_key in prior_keys.items() if n not in matched_prior_indices},
    )
    used_ids = {*items_by_id, *(prior.id for prior in loop.context.prior)}
    is_audit_complete = loop.parameters.applies_fixes and any(
        round.status == "complete" for round in loop.rounds[:-1]
    )
    fixed_paths = {path for plan in loop.applied for path in plan.paths}
    ordinal, items, new_follow_ups = loop.next_finding, [], []
    for item_index, finding in enumerate(map(_strip_id_prefix, findings)):
        event = FindingEvent(
            round=round_number, kind="raised", reviewers=finding.reviewers, finding_id=finding.id
        )
        if item_index in repeated_item_ids:
            item = items_by_id[repeated_item_ids[item_index]]
            items.append(
                _update_repeated_item(loop, item.with_changes(events=(*item.events, event)), finding)
            )
            continue
        prior = (
            loop.context.prior[repeated_prior_indices[item_index]]
            if item_index in repeated_prior_indices
            else None
        )
        is_reintroduced = (
            prior is not None
            and _has_message_prefix(finding, "reintroduced")
            and prior.status != "suppressed"
        )
        if follow_up := _get_follow_up_if_out_of_scope(loop, finding, None if is_reintroduced else prior):
            new_follow_ups.append(follow_up)
            continue
        item_id = prior.id if prior and prior.id not in items_by_id else None
        while item_id is None or (item_id in used_ids and not (prior and item_id == prior.id)):
            item_id, ordinal = make_id(loop.context.run_ordinal, round_number, "F", ordinal), ordinal + 1
        item = TrackedFinding(
            id=item_id,
            finding=finding,
            state="pending",
            events=(event,),
            prior=repeated_prior_indices.get(item_index),
        )
        items_by_id[item_id] = item = item.with_changes(reintroduced=is_reintroduced)
        is_late = (
            is_audit_complete
            and finding.severity == "medium"
            and finding.path not in fixed_paths
            and prior is None
        )
        if is_late and finding.disposition == "kept":
            items.append(
                item.with_state(
                    round_number, "suggested", "it was raised after the audit, and no fix caused it"
                )
            )
        else:
            items.append(_assign_initial_state(loop, item))
    duplicate_indices = _match_findings(
        [follow_up.finding for follow_up in new_follow_ups],
        dict(enumerate(_get_finding_key(f.finding) for f in loop.follow_ups)),
    )
    follow_ups = (
        *loop.follow_ups,
        *(follow_up for n, follow_up in enumerate(new_follow_ups) if n not in duplicate_indices),
    )
    loop = loop.with_items(*items).with_latest_round(
        raised=tuple(item.id for item in items),
        disagreements=tuple(_describe_disagreements(items, disputed_ids)),
    )
    return loop.with_changes(next_finding=ordinal, follow_ups=follow_ups)


def mark_previously_deferred(loop: Loop, previous_items: Sequence[TrackedFinding]) -> Loop:
    """Mark the items that match `previous_items`, which a previous loop deferred."""
    matches = _match_findings(
        [item.finding for item in loop.items],
        {item.id: _get_finding_key(item.finding) for item in previous_items},
    )
    return loop.with_items(
        *(loop.items[item_index].with_changes(deferred_before=True) for item_index in matches)
    )


def _describe_disagreements(items: Sequence[TrackedFinding], disputed_ids: Collection[str]) -> Iterator[str]:
    """Describe opposite verdicts on a finding, and code that one reviewer would delete and another fix."""
    deletions: defaultdict[str, list[TrackedFinding]] = defaultdict(list)
    for item in items:
        if is_deletion(item.finding):
            deletions[item.finding.path].append(item)
    for item in items:
        finding, reviewer_names = item.finding, ", ".join(item.finding.reviewers)
        if finding.id in disputed_ids:
            yield f"{item.id} ({reviewer_names}) was both confirmed and refuted"
        for other in deletions[finding.path]:
            other_reviewers = other.finding.reviewers
            is_conflict = anchors_overlap(finding.anchor, other.finding.anchor) and not {
                *finding.reviewers
            } & {*other_reviewers}
            if is_conflict and not is_deletion(finding):
                other_names = ", ".join(other_reviewers)
                yield f"{item.id} ({reviewer_names}) fixes what {other.id} ({other_names}) would delete"


def _strip_id_prefix(finding: Finding) -> Finding:
    """Remove the id with which a reviewer prefixes the message of a repeated finding."""
    message = re.sub(rf"^[\[`* ]*{ID_PATTERN.pattern}[\]`*]*[:.—– -]*", "", finding.message)
    return finding.model_copy(update={"message": message or finding.message})


def _get_finding_key(finding: Finding) -> FindingKey:
    return (
        finding.id,
        finding.path,
        finding.anchor.start,
        Quote(finding.quote or "").normalized_text,
        finding.message,
    )


def _match_findings[Key](
    findings: Sequence[Finding | None], existing_keys: Mapping[Key, FindingKey]
) -> dict[int, Key]:
    """Match indices of `findings` one to one with keys of `existing_keys`, most similar pairs first."""
    by_path: defaultdict[str | None, list[Key]] = defaultdict(list)
    for key, finding_key in existing_keys.items():
        by_path[finding_key[1]].append(key)
    by_id: dict[object, Key] = {
        name: key for key, finding_key in existing_keys.items() for name in (key, finding_key[0])
    }
    scored: list[tuple[float, int, Key]] = []
    for item_index, finding in enumerate(findings):
        if finding is None:
            continue
        if (cited := ID_PATTERN.match(finding.message.lstrip("[`* "))) and cited[0] in by_id:
            scored.append((9, item_index, by_id[cited[0]]))
        for key in (*by_path[finding.path], *by_path[None]):
            scored.append(
                (_compute_match_score(_get_finding_key(finding), existing_keys[key]), item_index, key)
            )
    pairs: dict[int, Key] = {}
    matched = set()
    for score, item_index, key in sorted(scored, key=lambda entry: -entry[0]):
        if score and item_index not in pairs and key not in matched:
            pairs[item_index] = key
            matched.add(key)
    return pairs


def _compute_match_score(new: FindingKey, old: FindingKey) -> float:
    """Return a score above 0 if both keys describe one finding. Distant lines need more similar messages."""
    *_, line, quote, message = new
    *_, old_line, old_quote, old_message = old
    message_similarity = compute_message_similarity(message, old_message)
    line_distance = abs(line - old_line) if line and old_line else _NEARBY_LINES + 1
    same_quote = bool(quote) and quote == old_quote
    threshold = (
        SIMILARITY_THRESHOLD
        if same_quote
        else 1.5 * SIMILARITY_THRESHOLD
        if line_distance <= _NEARBY_LINES
        else 2 * SIMILARITY_THRESHOLD
    )
    return message_similarity + same_quote + 1 / (2 + line_distance) if message_similarity >= threshold else 0


def _has_message_prefix(finding: Finding, prefix_pattern: str) -> bool:
    return re.match(rf"(?i)\W*{prefix_pattern}\W*:", finding.message) is not None


def _get_follow_up_if_out_of_scope(
    loop: Loop, finding: Finding, prior: PriorFeedback | None
) -> FollowUp | None:
    """Return a follow-up if `finding` is outside the scope of this review, otherwise None."""

    def create_follow_up(triage: str, reason: str) -> FollowUp:
        fields = {"finding": finding, "round": len(loop.rounds), "triage": triage, "reason": reason}
        return FollowUp.model_validate(fields)

    if prior and (
        closed_statuses := [status for status in (prior.status, prior.standing) if status in CLOSED_STATUSES]
    ):
        return create_follow_up("omitted", f"it repeats earlier feedback that is {closed_statuses[0]}")
    if loop.place.paths or loop.parameters.protocol == "verdict" or not finding.anchor.anchored:
        return None  # These targets have no out-of-scope lines, and an unanchored finding has no line.
    if Globs.compile_cached(ARCHIVAL_GLOBS).matches_path(finding.path) and not finding.veto:
        return create_follow_up("omitted", "the file is a record of the past, or generated")
    # For an unchanged line, proximity to a change decides, unless the message has a prefix.
    is_near_change = any(line.mark != " " for line in finding.excerpt) and not _has_message_prefix(
        finding, "pre-existing"
    )
    if (
        finding.anchor.changed is not False
        or is_near_change
        or _has_message_prefix(finding, "(?:exposed|reintroduced)")
    ):
        return None
    if prior or finding.disposition == "dropped" or not is_severity_at_least(finding.severity, "medium"):
        return create_follow_up(
            "omitted", "it predates the change, and is slight, refuted or already tracked"
        )
    if finding.verdict == "confirmed" and is_severity_at_least(finding.severity, "high"):
        return create_follow_up("auto_approved", "it predates the change, and is severe and confirmed")
    return create_follow_up("needs_triage", "it predates the change, and its weight is uncertain")


def _update_repeated_item(loop: Loop, item: TrackedFinding, finding: Finding) -> TrackedFinding:
    """Update `item` for a repeated `finding`. A previous decision is kept unless the code has changed."""
    decision_round = next(event.round for event in reversed(item.events) if event.kind != "raised")
    changed = any(plan.round >= decision_round and finding.path in plan.paths for plan in loop.applied)
    if item.state == "overruled" and finding.anchor.start:  # Ignore fixes elsewhere in the file.
        changed &= [line.text for line in finding.excerpt] != [line.text for line in item.finding.excerpt]
    is_final = item.state == "overruled" or (item.state == "refuted" and item.reproduced == "refuted")
    if item.state == "suggested":
        keeps_state = not is_severity_at_least(
            finding.severity, "high" if item.finding.severity == "medium" else "medium"
        )
    else:
        keeps_state = item.state == "open" and not loop.parameters.applies_fixes
    is_unsupported = (
        finding.disposition == "dropped" or not finding.anchor.anchored or finding.verdict == "refuted"
    )
    if keeps_state or (is_final and not changed) or (is_unsupported and item.cause != "unanchored"):
        return item
    return _assign_initial_state(loop, item.with_changes(finding=finding, reproduced=None))


def _assign_initial_state(loop: Loop, item: TrackedFinding) -> TrackedFinding:
    finding, round_number = item.finding, len(loop.rounds)
    if not finding.anchor.anchored:
        return item.with_state(
            round_number, "deferred", f"it could not be placed: {finding.anchor.detail}", "unanchored"
        )
    if finding.disposition == "dropped":
        return item.with_state(
            round_number, "refuted" if finding.reason == "refuted" else "dropped", finding.reason
        )
    if finding.veto and finding.verdict == "refuted":
        return item.with_state(round_number, "open", f"{finding.reason}, though refuted; it is not fixed")
    if not is_severity_at_least(finding.severity, "medium") and not is_severity_at_least(
        finding.severity, loop.parameters.min_fix_severity
    ):
        return item.with_state(round_number, "suggested", "it is of low priority")
    if _needs_reproduction(loop, item):
        return item.with_changes(state="pending", reason="it awaits reproduction", cause=None)
    return mark_item_open(item, round_number, finding.reason)


def _needs_reproduction(loop: Loop, item: TrackedFinding) -> bool:
    finding = item.finding
    if loop.parameters.protocol == "verdict" or CHECKS in finding.reviewers:
        return False
    has_single_reviewer = len(finding.reviewers) == 1 and is_severity_at_least(finding.severity, "medium")
    return (
        has_single_reviewer
        or is_deletion(finding)
        or finding.verdict != "confirmed"
        or item.fixed_by is not None
    )


def mark_item_open(item: TrackedFinding, round_number: int, reason: str) -> TrackedFinding:
    """Return `item` in the `open` state, with a `reopened` event if it had been fixed."""
    if item.fixed_by:
        item = item.with_changes(
            fixed_by=None, events=(*item.events, FindingEvent(round=round_number, kind="reopened"))
        )
    return item.with_state(round_number, "open", reason)
