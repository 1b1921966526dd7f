"""Reading a pull request's threads, reviews and comments, resolving threads and dismissing reviews."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from anvil.sources.github import PAGE_SIZE, PullRequestLocator, get_login
lazy from anvil.sources.github_client import GitHubClient

_POST_FIELDS = "body url viewerDidAuthor author { login }"
_PAGE_INFO = "pageInfo { hasNextPage endCursor }"
_THREAD_FIELDS = (
    "id path line startLine isResolved isOutdated resolvedBy { login } "
    f"comments(first: {PAGE_SIZE}) {{ {_PAGE_INFO} nodes {{ {_POST_FIELDS} state }} }}"
)
_CONNECTION_QUERY = """query($owner: String!, $name: String!, $number: Int!, $cursor: String) {{
  repository(owner: $owner, name: $name) {{ pullRequest(number: $number) {{
    {connection}(first: {page}, after: $cursor) {{ {more} nodes {{ {fields} }} }}
  }} }}
}}"""
_REPLIES_QUERY = f"""query($thread: ID!, $cursor: String) {{
  node(id: $thread) {{ ... on PullRequestReviewThread {{
    comments(first: {PAGE_SIZE}, after: $cursor) {{ {_PAGE_INFO} nodes {{ {_POST_FIELDS} state }} }}
  }} }}
}}"""
_RESOLVE_MUTATION = (
    "mutation($thread: ID!) { resolveReviewThread(input: {threadId: $thread}) { thread { id } } }"
)
_DISMISS_MUTATION = """mutation($review: ID!, $message: String!) {
  dismissPullRequestReview(input: {pullRequestReviewId: $review, message: $message}) {
    pullRequestReview { id }
  }
}"""


@dataclass(frozen=True)
class Post:
    """A comment, or a review's body."""

    body: str
    url: str
    author: str
    is_by_viewer: bool
    """Whether the authenticated account wrote it. Unlike a marker in the body, this cannot be forged."""
    state: str | None = None
    """A review's state, such as APPROVED or DISMISSED."""
    id: str = ""
    """A review's GraphQL node id."""


@dataclass(frozen=True)
class Thread:
    id: str
    path: str
    start: int | None
    end: int | None
    resolved: bool
    resolved_by: str
    outdated: bool
    posts: tuple[Post, ...]


@dataclass(frozen=True)
class Conversation:
    """The posts that the pull request's author can see, oldest first. Pending reviews are omitted."""

    threads: tuple[Thread, ...]
    reviews: tuple[Post, ...]
    comments: tuple[Post, ...]


def read_conversation(client: GitHubClient, locator: PullRequestLocator) -> Conversation:
    threads = [
        _read_thread(client, node)
        for node in _iter_connection_nodes(client, locator, "reviewThreads", _THREAD_FIELDS)
    ]
    return Conversation(
        threads=tuple(thread for thread in threads if thread.posts),
        reviews=read_reviews(client, locator),
        comments=_parse_posts(list(_iter_connection_nodes(client, locator, "comments", _POST_FIELDS))),
    )


def read_reviews(client: GitHubClient, locator: PullRequestLocator) -> tuple[Post, ...]:
    return _parse_posts(list(_iter_connection_nodes(client, locator, "reviews", f"id {_POST_FIELDS} state")))


def resolve_thread(client: GitHubClient, thread_id: str) -> None:
    client.execute_graphql(_RESOLVE_MUTATION, thread=thread_id)


def dismiss_review(client: GitHubClient, review_id: str, message: str) -> None:
    client.execute_graphql(_DISMISS_MUTATION, review=review_id, message=message)


def _iter_connection_nodes(
    client: GitHubClient, locator: PullRequestLocator, connection: str, fields: str
) -> Iterator[Any]:
    query = _CONNECTION_QUERY.format(connection=connection, page=PAGE_SIZE, more=_PAGE_INFO, fields=fields)
    variables = {"owner": locator.project.owner, "name": locator.project.name, "number": locator.number}
    cursor = None
    while True:
        page = client.execute_graphql(query, **variables, cursor=cursor)["repository"]["pullRequest"][
            connection
        ]
        yield from page["nodes"]
        if not page["pageInfo"]["hasNextPage"]:
            return
        cursor = page["pageInfo"]["endCursor"]


def _read_thread(client: GitHubClient, node: dict[str, Any]) -> Thread:
    page = node["comments"]
    comment_nodes = list(page["nodes"])
    while page["pageInfo"]["hasNextPage"]:
        page = client.execute_graphql(_REPLIES_QUERY, thread=node["id"], cursor=page["pageInfo"]["endCursor"])
        page = page["node"]["comments"]
        comment_nodes += page["nodes"]
    return Thread(
        id=node["id"],
        path=node["path"],
        start=node["startLine"] or node["line"],
        end=node["line"],
        resolved=node["isResolved"],
        resolved_by=get_login(node["resolvedBy"]),
        outdated=node["isOutdated"],
        posts=_parse_posts(comment_nodes),
    )


def _parse_posts(nodes: list[dict[str, Any]]) -> tuple[Post, ...]:
    return tuple(
        Post(
            body=node["body"].replace("\r\n", "\n"),
            url=node["url"],
            author=get_login(node["author"]),
            is_by_viewer=node["viewerDidAuthor"],
            state=node.get("state"),
            id=node.get("id", ""),
        )
        for node in nodes
        if node.get("state") != "PENDING"
    )
