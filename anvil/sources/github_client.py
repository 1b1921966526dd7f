"""The GitHub API client, with retries for reads, waits for rate limits and descriptive errors."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from githubkit import GitHub
from githubkit.exception import GitHubException, GraphQLFailed, RateLimitExceeded, RequestFailed

from anvil.engine.errors import AnvilError, InputError
from anvil.sources.github import PAGE_SIZE, Endpoint

REQUEST_DELAY_SECONDS = 1.0
"""The delay before a retry, in seconds."""
_MAX_WAIT_SECONDS = 120
_MAX_RATE_LIMIT_WAITS = 2


class GitHubError(AnvilError):
    """A request failed. If `status` is None, no response arrived, and a write may have been applied."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_outcome_unknown(self) -> bool:
        return self.status is None or self.status >= 500


class NotAccessibleError(GitHubError, InputError):
    """The token is invalid, or the requested resource does not exist or is private."""


class GitHubClient:
    """The API of one host. With `retry=False`, it has a short timeout and never waits or retries."""

    def __init__(self, endpoint: Endpoint, *, retry: bool = True) -> None:
        self.is_authenticated, self._should_retry = endpoint.token is not None, retry
        # githubkit's own retry would send a review again after a 502, which can post it twice.
        self._github = GitHub(
            endpoint.token,
            base_url=endpoint.api_url,
            user_agent="anvil",
            timeout=60 if retry else 5,
            http_cache=False,
            auto_retry=False,
        )

    def get_json(self, route: str, **params: Any) -> Any:
        return self._send_with_retries(
            lambda: self._github.request("GET", route, params=params).json(), is_idempotent=True
        )

    def download_bytes(self, route: str, media_type: str = "raw", **params: Any) -> bytes:
        headers = {"Accept": f"application/vnd.github.{media_type}"}
        send = partial(self._github.request, "GET", route, params=params, headers=headers)
        return self._send_with_retries(lambda: send().content, is_idempotent=True)

    def iter_paginated(self, route: str) -> Iterator[Any]:
        """Yield each item of a paginated list. `Link` headers are ignored: they could redirect the token."""
        for page in count(1):
            items = self.get_json(route, per_page=PAGE_SIZE, page=page)
            yield from items
            if len(items) < PAGE_SIZE:
                return

    def post_json(self, route: str, body: Any) -> Any:
        return self._send_with_retries(
            lambda: self._github.request("POST", route, json=body).json(), is_idempotent=False
        )

    def execute_graphql(self, query: str, **variables: Any) -> dict[str, Any]:
        """Execute a GraphQL query or an idempotent mutation, and return its data."""
        if not self.is_authenticated:
            raise InputError("This needs a GitHub token. Set GH_TOKEN, or run `gh auth login`.")
        return self._send_with_retries(lambda: self._github.graphql(query, variables), is_idempotent=True)

    def _send_with_retries[ResultT](self, send: Callable[[], ResultT], *, is_idempotent: bool) -> ResultT:
        waits_left, retries_left = (
            (_MAX_RATE_LIMIT_WAITS, int(is_idempotent)) if self._should_retry else (0, 0)
        )
        while True:
            try:
                return send()
            except RateLimitExceeded as limit:
                seconds = limit.retry_after.total_seconds()
                if not waits_left or seconds > _MAX_WAIT_SECONDS:
                    hint = f"Try again in {seconds / 60:.0f} min" + (
                        "" if self.is_authenticated else ", or log in"
                    )
                    raise GitHubError(f"GitHub's rate limit is reached. {hint}.", 429) from None
                waits_left -= 1
                time.sleep(max(seconds, REQUEST_DELAY_SECONDS))
            except (GitHubException, ValueError) as cause:  # A ValueError is a response that is not JSON.
                error = _to_github_error(cause)
                if not (retries_left and error.is_outcome_unknown):
                    raise error from None
                retries_left -= 1
                time.sleep(REQUEST_DELAY_SECONDS)


def _to_github_error(cause: Exception) -> GitHubError:
    if isinstance(cause, GraphQLFailed):
        return GitHubError(
            "GitHub returned an error: " + "; ".join(e.message for e in cause.response.errors or ())
        )
    if not isinstance(cause, RequestFailed):
        # The cause's message can quote a header that contains the token.
        kind = type(getattr(cause, "exc", cause)).__name__
        return GitHubError(f"GitHub gave no usable answer ({kind}).")
    status = cause.response.status_code
    message = f"GitHub answered {status} for {cause.request.url.path}: {cause.response.text[:300].strip()}"
    if status in (401, 404):
        return NotAccessibleError(
            f"{message} Check the name, and that GH_TOKEN or `gh auth login` may see it.", status
        )
    return GitHubError(message, status)
