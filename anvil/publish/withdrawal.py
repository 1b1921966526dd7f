"""Withdrawing anvil's approval of a pull request when a newer run would not give it."""

from collections.abc import Sequence

from anvil.engine.records import is_severity_at_least
from anvil.publish.history import parse_run_marker
from anvil.reporting.report import Report
from anvil.sources.github_client import GitHubClient, GitHubError
from anvil.sources.github_pull_requests import PullRequest
from anvil.sources.github_threads import Post, dismiss_review, read_reviews

_MESSAGE = "anvil withdraws its approval, because a newer review does not approve this pull request."


def withdraw_approvals(
    report: Report, reviews: Sequence[Post], client: GitHubClient, pull_request: PullRequest
) -> str | None:
    """Dismiss the approvals among `reviews` that `report` supersedes. Return a note if there were any.

    A COMMENT review leaves an approval in force. Dismissal needs write access, and branch protection can
    restrict it further. Without that permission, only REQUEST_CHANGES replaces the account's approval.
    """
    approvals = [
        review for review in _find_approvals(reviews) if _is_superseded(review, report, pull_request.head)
    ]
    if not approvals:
        return None
    try:
        for approval in approvals:
            dismiss_review(client, approval.id, _MESSAGE)
    except GitHubError as error:
        # After a lost response, the retry fails because the first attempt succeeded.
        current_reviews = read_reviews(client, pull_request.locator)
        decisions = [
            r for r in current_reviews if r.is_by_viewer and r.state not in ("COMMENTED", "DISMISSED")
        ]
        if decisions and decisions[-1] in approvals:
            body = f"{_MESSAGE} GitHub did not let this account dismiss the approval."
            client.post_json(
                f"{pull_request.locator.route}/reviews", {"event": "REQUEST_CHANGES", "body": body}
            )
            return f"The earlier approval could not be dismissed, so REQUEST_CHANGES replaces it. {error}"
    return "The earlier approval is withdrawn."


def _find_approvals(reviews: Sequence[Post]) -> list[Post]:
    """anvil's approvals that are in force. A person's approval has no marker, even from the same account."""
    approvals: list[Post] = []
    for review in reviews:
        if review.is_by_viewer and review.state == "CHANGES_REQUESTED":
            approvals.clear()
        elif review.state == "APPROVED" and parse_run_marker(review):
            approvals.append(review)
    return approvals


def _is_superseded(approval: Post, report: Report, head_commit: str) -> bool:
    is_report_current = report.commit == head_commit
    if report.event == "APPROVE" and is_report_current:
        return False
    if (parse_run_marker(approval) or {}).get("commit") != head_commit:
        return True
    # The approval is of the head. A run of other code, such as a slow job's, is not the newer one.
    return is_report_current and (report.is_loop or _has_objection(report))


def _has_objection(report: Report) -> bool:
    """A single review never approves. This is whether its result would also keep a loop from approving."""
    return (
        report.status != "complete"
        or report.is_checks_only
        or bool(report.unread)
        or any(is_severity_at_least(row.finding.severity, "high") for row in report.rows)
    )
