"""Posting a report as one review, at most once, and updating anvil's previous approval and threads."""

import time
from dataclasses import replace
from pathlib import Path

from anvil.engine.errors import InputError
from anvil.engine.text import format_count
from anvil.filesystem import PathLike
from anvil.publish.history import build_feedback_history, deduplicate_report, parse_run_marker
from anvil.publish.withdrawal import withdraw_approvals
from anvil.reporting.github_payload import (
    build_review_payload,
    format_comment_body,
    get_comment_position,
    select_inline_rows,
)
from anvil.reporting.loop_report import get_anvil_id
from anvil.reporting.publication import PostedReview
from anvil.reporting.report import Report, Row
from anvil.sources import github_client
from anvil.sources.git import Repository
from anvil.sources.github import PullRequestLocator, is_pull_request, locate_pull_request, resolve_endpoint
from anvil.sources.github_client import GitHubClient, GitHubError
from anvil.sources.github_pull_requests import (
    PullRequest,
    create_client,
    fetch_displayed_diff,
    fetch_pull_request,
)
from anvil.sources.github_threads import Post, read_conversation, read_reviews, resolve_thread

_MAX_POLL_ATTEMPTS = 3


def check_login(target: str, repo: PathLike | None) -> None:
    """Raise InputError if there is no token for the pull request `target`. No request is sent."""
    repository = Repository.find_containing(Path(repo or "."))
    host = locate_pull_request(target, repository).project.host
    if resolve_endpoint(host, repository).token is None:
        raise InputError(f"Posting needs a token for {host}. Set GH_TOKEN, or run `gh auth login`.")


def post_to_pull_request(report: Report, target: str | None, repo: PathLike | None) -> PostedReview:
    """Post `report` on the pull request `target`, which defaults to the one that was reviewed."""
    if target is None and not is_pull_request(report.target):
        raise InputError(
            f"This run reviewed {report.target}, which is not a pull request. Name one as `pull`."
        )
    repository = Repository.find_containing(Path(repo or "."))
    locator = locate_pull_request(target or report.target, repository)
    return post_report(report, create_client(locator.project, repository), locator)


def post_report(report: Report, client: GitHubClient, locator: PullRequestLocator) -> PostedReview:
    """Post `report`. Nothing is sent unless the whole history was read, because it could be a duplicate."""
    conversation = read_conversation(client, locator)
    pull_request = fetch_pull_request(client, locator)
    if report.changes and pull_request.head != report.commit:  # The API can lag behind a push.
        time.sleep(3 * github_client.REQUEST_DELAY_SECONDS)
        pull_request = fetch_pull_request(client, locator)
    withdrawal_note = withdrawal_error = None
    try:  # Withdraw first, so that the approval is removed even if posting fails.
        withdrawal_note = withdraw_approvals(report, conversation.reviews, client, pull_request)
    except GitHubError as error:
        withdrawal_error = error
    if existing_review := _find_posted_review(report, conversation.reviews):
        posted = PostedReview(url=existing_review.url)
    else:
        adapted_report = _adapt_to_head(
            deduplicate_report(report, build_feedback_history(conversation, pull_request.author)),
            client,
            pull_request,
        )
        posted = _send_review(adapted_report, client, locator)
        posted = posted.model_copy(
            update={"notes": (*adapted_report.notes[len(report.notes) :], *posted.notes)}
        )
    if withdrawal_error:
        raise GitHubError(
            f"The review is posted ({posted.url}), but anvil's earlier approval could not be withdrawn. "
            f"Dismiss it on GitHub, or run this again. {withdrawal_error}"
        )
    if withdrawal_note:
        posted = posted.model_copy(update={"notes": (*posted.notes, withdrawal_note)})
    return _resolve_threads(report, client, locator, posted) if report.resolutions else posted


def _find_posted_review(report: Report, reviews: tuple[Post, ...]) -> Post | None:
    """Return the review that holds `report`, unless anvil has since approved or withdrawn an approval."""
    for review in reversed(reviews):
        if fields := parse_run_marker(review):
            if fields.get("key") == report.key:
                return review
            if report.event == "APPROVE" or review.state in ("APPROVED", "DISMISSED"):
                break
    return None


def _add_note(report: Report, note: str) -> Report:
    return replace(report, notes=(*report.notes, note))


def _downgrade_to_comment(report: Report, reason: str) -> Report:
    return replace(_add_note(report, reason), event="COMMENT", decision=reason)


def _adapt_to_head(report: Report, client: GitHubClient, pull_request: PullRequest) -> Report:
    """Adapt `report` to the current head of the pull request, which may differ from the reviewed commit."""
    if report.commit == pull_request.head:
        return replace(report, diff=fetch_displayed_diff(client, pull_request))
    reviewed = f"commit {report.commit[:12]}" if report.commit else "changes that are in no commit"
    reason = f"This review is of {reviewed}, and the pull request is now at {pull_request.head[:12]}."
    if report.changes:
        reason += " The fixes listed here may not be on it."
    is_same_pull_request = report.target == pull_request.url
    return _downgrade_to_comment(
        report if is_same_pull_request else replace(report, diff="", commit=None), reason
    )


def _send_review(report: Report, client: GitHubClient, locator: PullRequestLocator) -> PostedReview:
    """Send the review. HTTP 422 creates nothing, so it is safe to retry with a reduced payload."""
    original_note_count = len(report.notes)
    separate_rows: list[Row] = []
    while True:
        payload = build_review_payload(report)
        try:
            url = client.post_json(f"{locator.route}/reviews", payload)["html_url"]
        except GitHubError as error:
            is_approval_refused = report.event == "APPROVE" and "approve" in str(error).lower()
            if error.status in (422, 429) and payload["comments"] and not is_approval_refused:
                # GitHub does not say which comment it refused, and it counts each against the rate limit.
                separate_rows, report = select_inline_rows(report), replace(report, diff="")
                continue
            if error.status == 422 and (
                fallback_report := _build_fallback_report(report, is_approval_refused)
            ):
                report = fallback_report
                continue
            if not error.is_outcome_unknown:
                raise
            url = _poll_for_posted_review(report, client, locator, error)
        notes = report.notes[original_note_count:]
        comment_count = _post_comments(separate_rows, report.commit, client, locator) if report.commit else 0
        if refused_count := len(separate_rows) - comment_count:
            notes += (f"GitHub refused {format_count(refused_count, 'inline comment')}; see the summary.",)
        return PostedReview(
            url=url, event=report.event, comments=len(payload["comments"]) + comment_count, notes=notes
        )


def _post_comments(rows: list[Row], commit: str, client: GitHubClient, locator: PullRequestLocator) -> int:
    """Post each of `rows` as a separate comment, and return how many GitHub accepted."""
    comment_count = 0
    for row in rows:
        time.sleep(
            github_client.REQUEST_DELAY_SECONDS
        )  # GitHub recommends one second between requests that create content.
        comment = {"commit_id": commit, **get_comment_position(row), "body": format_comment_body(row)}
        try:
            client.post_json(f"{locator.route}/comments", comment)
        except GitHubError as error:
            if error.status != 422:
                break
        else:
            comment_count += 1
    return comment_count


def _build_fallback_report(report: Report, is_approval_refused: bool) -> Report | None:
    if is_approval_refused:
        return _downgrade_to_comment(report, "GitHub does not let this account approve this pull request.")
    if report.commit is not None:
        reason = f"GitHub refused a review of commit {report.commit[:12]}, which a push may have replaced."
        return replace(_downgrade_to_comment(report, reason), commit=None)
    return None


def _poll_for_posted_review(
    report: Report, client: GitHubClient, locator: PullRequestLocator, error: GitHubError
) -> str:
    """Return the review's URL once it appears. It is not resent, as GitHub may still be creating it."""
    for attempt in range(_MAX_POLL_ATTEMPTS):
        time.sleep(github_client.REQUEST_DELAY_SECONDS * 2**attempt)
        if review := _find_posted_review(report, read_reviews(client, locator)):
            return review.url
    raise GitHubError(f"{error} The review has not appeared. Run this again: it will not be posted twice.")


def _resolve_threads(
    report: Report, client: GitHubClient, locator: PullRequestLocator, posted: PostedReview
) -> PostedReview:
    """Resolve the threads in `report.resolutions`, after checking each against the current pull request."""
    resolved, notes = [], list(posted.notes)
    try:
        pull_request = fetch_pull_request(client, locator)
        if pull_request.head != report.commit:
            return posted
        conversation = read_conversation(client, locator)
        unresolved = {thread.id for thread in conversation.threads if not thread.resolved}
        anvil_threads = {
            p.thread: p
            for p in build_feedback_history(conversation, pull_request.author)
            if p.ours and p.thread in unresolved
        }
        for resolution in report.resolutions:
            prior = anvil_threads.get(resolution.thread_id)
            if prior is None or get_anvil_id(prior) != resolution.finding_id:
                continue
            if prior.replies or resolution.disposition != "author-explanation-accepted":
                resolve_thread(client, resolution.thread_id)
                resolved.append(resolution.thread_id)
    except GitHubError as error:
        notes.append(f"Not every settled thread could be resolved. {error}")
    return posted.model_copy(update={"resolved": tuple(resolved), "notes": tuple(notes)})
