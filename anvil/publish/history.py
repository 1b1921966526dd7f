"""Reading the previous feedback on a pull request, and removing duplicates of it from a new report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from anvil.engine.masking import mask_secrets
from anvil.engine.merging import SIMILARITY_THRESHOLD, compute_message_similarity
from anvil.engine.records import SEVERITIES
from anvil.engine.text import truncate_text
from anvil.fix_loop.ids import LEGACY_ID_PATTERN, is_valid_id
from anvil.fix_loop.records import CLOSED_STATUSES, PriorFeedback, PriorStatus
from anvil.reporting.escaping import unescape_markdown
from anvil.reporting.github_payload import SUGGESTIONS
from anvil.reporting.loop_report import build_feedback, get_anvil_id, get_history_name
from anvil.reporting.markers import split_marker
from anvil.reporting.report import Report, Row
from anvil.sources.github_threads import Conversation, Post, Thread

_NEAR_IDENTICAL_SIMILARITY = 0.9
_TEXT_LIMIT = 2_000
_SEVERITY_LABEL = re.compile(rf"(?i)\W*({'|'.join(SEVERITIES)})\**[:\]]")
_ROW_STATUS: frozendict[str, PriorStatus] = frozendict(
    {"active": "reported", "set-aside": "deferred", "outside": "outside"}
)
_RECORDED_STATUS: frozendict[str, PriorStatus] = frozendict(
    {
        "author-explanation-accepted": "author-explanation-accepted",
        "suppressed": "suppressed",
        "fixed": "resolved",
        "stale": "resolved",
    }
)


def parse_run_marker(post: Post) -> dict[str, str] | None:
    """Return the fields of the run marker above the footer, if anvil posted `post`."""
    parsed = (
        split_marker("review-anvil-run", post.body.rstrip().rpartition("\n")[0])
        if post.is_by_viewer
        else None
    )
    return parsed[1] if parsed else None


def compute_next_run_ordinal(conversation: Conversation) -> int:
    """Return the next run's number. It exceeds every number in anvil's posted ids, so no id is reused."""
    reports = [
        fields
        for post in (*conversation.reviews, *conversation.comments)
        if (fields := parse_run_marker(post))
    ]
    numbers = [int(fields["ordinal"]) for fields in reports if fields.get("ordinal", "").isdecimal()]
    return max([len(reports), *numbers]) + 1


def build_feedback_history(conversation: Conversation, author: str) -> tuple[PriorFeedback, ...]:
    """Return one entry for each root cause, with all its URLs and its highest-priority status."""
    history = _FeedbackHistory(author)
    for post in (*conversation.comments, *conversation.reviews):
        if parse_run_marker(post):
            history.read_report(post)
    for post in conversation.reviews:
        if (
            post.body.strip()
            and post.author != author
            and post.state != "APPROVED"
            and not parse_run_marker(post)
        ):
            status: PriorStatus = "review-dismissed" if post.state == "DISMISSED" else "reported"
            history.upsert_entry(post.url, _convert_post_to_prior(post, status))
    for thread in conversation.threads:
        history.read_thread(thread)
    for key, status in history.recorded_statuses.items():
        # On the user's own pull request, a thread that we resolved as fixed looks author-resolved.
        if (entry := history.entries.get(key)) and (status in CLOSED_STATUSES or entry.status != "open"):
            history.entries[key] = entry.with_changes(status=status)
    return tuple(history.entries.values())


@dataclass
class _FeedbackHistory:
    """Accumulates feedback entries, each keyed by the first name that its root cause had."""

    author: str
    entries: dict[str, PriorFeedback] = field(default_factory=dict)
    first_names: dict[str, str] = field(default_factory=dict)
    recorded_statuses: dict[str, PriorStatus] = field(default_factory=dict)
    """The status that anvil's latest report recorded for each entry."""
    reintroduced: set[str] = field(default_factory=set)

    def read_report(self, post: Post) -> None:
        for line in post.body.split("\n"):
            if parsed := split_marker("review-anvil-earlier", line):
                if status := _RECORDED_STATUS.get(parsed[1].get("status", "")):
                    self.recorded_statuses[self._resolve_key(parsed[1])] = status
            elif parsed := split_marker("review-anvil-report", line):
                visible_text, fields = parsed
                key, cells = self._resolve_key(fields), visible_text.split(" | ")
                issue = (
                    cells[2]
                    if visible_text.startswith("|") and len(cells) > 2
                    else visible_text.partition(" — ")[2]
                )
                status = _ROW_STATUS.get(fields.get("disposition", ""), "reported")
                self.entries[key] = PriorFeedback(
                    text=_mask_and_truncate(
                        unescape_markdown(re.split("<br>(?:_|I set this aside)", issue)[0])
                    ),
                    status="review-dismissed"
                    if post.state == "DISMISSED" and status == "reported"
                    else status,
                    path=None if fields.get("path") == "-" else fields.get("path"),
                    line=int(fields["start"]) if fields.get("start", "").isdecimal() else None,
                    urls=(post.url, *(self.entries[key].urls if key in self.entries else ())),
                    **_parse_identity_fields(fields),
                )
                self.recorded_statuses.pop(key, None)
                if "prior_feedback" in fields:
                    self.reintroduced.add(key)

    def read_thread(self, thread: Thread) -> None:
        root, *replies = thread.posts
        status: PriorStatus = "open"
        if thread.resolved:
            status = "author-resolved" if thread.resolved_by == self.author else "resolved"
        key, prior, fields = thread.id, _convert_post_to_prior(root, status), dict[str, str]()
        if root.is_by_viewer and (parsed := split_marker("review-anvil", root.body)):
            visible_text, fields = parsed
            text = _mask_and_truncate(
                unescape_markdown(re.split(f"\n\n(?:_|{SUGGESTIONS})", visible_text)[0])
            )
            key, prior = (
                self._resolve_key(fields),
                prior.with_changes(text=text, **_parse_identity_fields(fields)),
            )
        if thread.resolved and key in self.reintroduced and "prior_feedback" not in fields:
            self.entries[key] = self.entries[key].with_changes(urls=(*self.entries[key].urls, root.url))
            return  # It was resolved before the finding was reintroduced.
        answers = tuple(_mask_and_truncate(reply.body) for reply in replies if reply.author == self.author)
        location = {"path": thread.path, "line": thread.start, "outdated": thread.outdated}
        self.upsert_entry(key, prior.with_changes(thread=thread.id, replies=answers, **location))

    def upsert_entry(self, key: str, prior: PriorFeedback) -> None:
        """Add or update an entry.

        `prior` sets the status. The id and severity of anvil's last report are kept.
        """
        if existing := self.entries.get(key):
            urls, severity = (*prior.urls, *existing.urls), existing.severity or prior.severity
            prior = prior.with_changes(urls=urls, id=existing.id or prior.id, severity=severity)
        self.entries[key] = prior

    def _resolve_key(self, fields: dict[str, str]) -> str:
        name = _get_finding_name(fields)
        previous_name = fields.get("was", name)
        return self.first_names.setdefault(name, self.first_names.get(previous_name, previous_name))


def _get_finding_name(fields: dict[str, str]) -> str:
    """Return the marker's id, or its fingerprint if the id has no run number and so is not unique."""
    name = fields.get("id", "")
    return fields.get("finding", name) if is_valid_id(name) and not name.startswith("RAV-RUN") else name


def _parse_identity_fields(fields: dict[str, str]) -> dict[str, Any]:
    """Return the fields that identify prior feedback. A single review's id (a fingerprint) is an alias."""
    name, severity = _get_finding_name(fields), fields.get("severity")
    return {
        "id": name if is_valid_id(name) else None,
        "legacy": fields.get("finding") if is_valid_id(name) else name,
        "severity": severity if severity in SEVERITIES else None,
        "ours": True,
    }


def _convert_post_to_prior(post: Post, status: PriorStatus) -> PriorFeedback:
    label = _SEVERITY_LABEL.match(post.body)
    return PriorFeedback.model_validate(
        {
            "text": _mask_and_truncate(post.body),
            "status": status,
            "urls": [post.url],
            "legacy": next(iter(LEGACY_ID_PATTERN.findall(post.body)), None),
            "severity": label and label[1].lower(),
        }
    )


def _mask_and_truncate(text: str) -> str:
    return truncate_text(mask_secrets(text.strip()), _TEXT_LIMIT)


def deduplicate_report(report: Report, priors: Sequence[PriorFeedback]) -> Report:
    """Mark the rows that repeat `priors`, so that they open no thread, and remove those that were closed."""
    rows, prior_feedback = {row.id: row for row in report.rows}, list(report.prior_feedback)
    listed = {item.name for item in prior_feedback}
    for row, prior in _match_rows_to_priors(report, priors):
        status: str = "resolved-but-still-present" if prior.status == "resolved" else "still-open"
        if prior.status in CLOSED_STATUSES:
            status = prior.status
            del rows[row.id]
        else:
            name = None if is_valid_id(row.id) else get_anvil_id(prior)
            rows[row.id] = replace(
                row, id=name or row.id, previous_name=get_history_name(prior), is_duplicate=True
            )
        if get_history_name(prior) not in listed:
            prior_feedback.append(build_feedback(prior, status))
    return replace(report, rows=tuple(rows.values()), prior_feedback=tuple(prior_feedback))


def _match_rows_to_priors(
    report: Report, priors: Sequence[PriorFeedback]
) -> Iterator[tuple[Row, PriorFeedback]]:
    """Match rows to priors one to one, closest first, so that one thread cannot suppress two locations."""
    matched_names = {row.previous_name for row in report.rows if row.is_duplicate or row.reintroduced}
    rows = [row for row in report.get_rows("active") if not (row.is_duplicate or row.reintroduced)]
    by_path: defaultdict[str | None, list[PriorFeedback]] = defaultdict(list)
    for prior in priors:
        if prior.status not in ("deferred", "outside") and get_history_name(prior) not in matched_names:
            by_path[prior.path].append(prior)
    scored = []
    for row in rows:
        start, end = row.lines or (0, 0)
        for prior in by_path[row.finding.path]:
            is_same_id = row.finding.id == prior.legacy
            text_similarity = compute_message_similarity(row.issue, prior.text)
            is_same_location = prior.line is not None and start <= prior.line <= end
            if is_same_id or text_similarity >= (
                SIMILARITY_THRESHOLD if is_same_location else _NEAR_IDENTICAL_SIMILARITY
            ):
                scored.append(
                    (
                        (is_same_location, is_same_id, text_similarity, -abs((prior.line or 0) - start)),
                        row,
                        prior,
                    )
                )
    paired: set[int] = set()
    for _, row, prior in sorted(scored, key=lambda pair: pair[0], reverse=True):
        if not {id(row), id(prior)} & paired:
            paired |= {id(row), id(prior)}
            yield row, prior
