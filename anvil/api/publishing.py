"""Rendering a review or a loop as Markdown, SARIF or a GitHub review, and posting that review."""

from typing import Any

from anvil.engine.run import Run
from anvil.filesystem import PathLike
from anvil.reporting.github_payload import build_review_payload
from anvil.reporting.markdown import render_markdown_report
from anvil.reporting.publication import PostedReview
from anvil.reporting.report import Report
from anvil.reporting.result import Review
from anvil.reporting.sarif import build_sarif_log
lazy from anvil.publish.github_review import post_to_pull_request


def _build_report(run: Run) -> Report:
    return (run if isinstance(run, Review) else Review.from_run(run)).report


def to_markdown(run: Run) -> str:
    """Render the report as GitHub Markdown: a summary, collapsed tables and hidden markers.

    Args:
        run: The result of a review or a loop.

    Returns:
        The whole report. Text from models and inputs is escaped.

    Example:
        >>> import anvil
        >>> anvil.to_markdown(anvil.review(input="")).splitlines()[-1]
        '_Reviewed with anvil._'
    """
    return render_markdown_report(_build_report(run))


def to_sarif(run: Run) -> dict[str, Any]:
    """Convert the report to a SARIF 2.1.0 log.

    Args:
        run: The result of a review or a loop.

    Returns:
        The log. If it would exceed GitHub's limits, the least severe results are omitted with a warning.

    Example:
        >>> import anvil
        >>> anvil.to_sarif(anvil.review(input=""))["version"]
        '2.1.0'
    """
    return build_sarif_log(_build_report(run))


def to_github(run: Run) -> dict[str, Any]:
    """Build the payload of GitHub's create-review request, without sending it.

    Args:
        run: The result of a review or a loop.

    Returns:
        The `event`, the `body`, the inline `comments` and, if the run has a commit, the `commit_id`.

    Example:
        >>> import anvil
        >>> anvil.to_github(anvil.review(input=""))["event"]
        'COMMENT'
    """
    return build_review_payload(_build_report(run))


def post(run: Run, pull: str | None = None, *, repo: PathLike | None = None) -> PostedReview:
    """Post the report on a pull request as one review. Posting the same report again sends nothing.

    Args:
        run: The result of a review or a loop.
        pull: The pull request: its URL, `owner/name#42` or `PR #42`. By default, the one that was reviewed.
        repo: The repository whose remotes resolve `pull`. By default, the current directory.

    Returns:
        The review's URL and event, the number of inline comments, and the threads that were resolved.

    Raises:
        InputError: `pull` is invalid, or it is missing and the run's target is not a pull request.
        AnvilError: GitHub rejected a request or could not be reached.

    Example:
        >>> import anvil
        >>> run = anvil.review("PR #42")  # doctest: +SKIP
        >>> anvil.post(run).event  # doctest: +SKIP
        'COMMENT'
    """
    return post_to_pull_request(_build_report(run), pull, repo)
