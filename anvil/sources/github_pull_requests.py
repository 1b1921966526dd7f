"""Reading a pull request as a review input, through the API. Nothing is checked out or executed."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from anvil.engine.diff import format_git_header, quote_path
from anvil.engine.errors import AnvilError, InputError
from anvil.engine.gate import is_secret_path
from anvil.sources.encryption import EncryptionFilters
from anvil.sources.git import Repository
from anvil.sources.github import (
    Project,
    PullRequestLocator,
    get_login,
    is_trusted_host,
    list_github_remotes,
    locate_pull_request,
    resolve_endpoint,
)
from anvil.sources.github_files import RemoteFiles, TarballFiles
from anvil.sources.patches import BINARY_NOTICE, decode_patch, read_file_versions
from anvil.sources.review_input import ReviewInput
from anvil.sources.snapshot import FileSource, GitTree
lazy from anvil.sources.github_client import GitHubClient, GitHubError


@dataclass(frozen=True)
class PullRequest:
    """A snapshot of a pull request. `title` and `body` are untrusted text from its author."""

    locator: PullRequestLocator
    title: str
    body: str
    author: str
    is_open: bool
    base: str
    base_branch: str
    head: str
    branch: str
    source: Project | None
    """The repository of the head branch. None if that fork was deleted."""
    file_count: int

    @classmethod
    def from_api_response(cls, project: Project, data: dict[str, Any]) -> PullRequest:
        fork = data["head"]["repo"]
        return cls(
            locator=PullRequestLocator(project, data["number"]),
            title=data["title"],
            body=data["body"] or "",
            author=get_login(data["user"]),
            is_open=data["state"] == "open",
            base=data["base"]["sha"],
            base_branch=data["base"]["ref"],
            head=data["head"]["sha"],
            branch=data["head"]["ref"],
            source=fork and Project(project.host, *fork["full_name"].split("/")),
            file_count=data.get("changed_files", 0),
        )

    @property
    def url(self) -> str:
        return self.locator.url


@dataclass(frozen=True, kw_only=True)
class PullRequestInput(ReviewInput):
    pull_request: PullRequest


def create_client(project: Project, repository: Repository | None = None) -> GitHubClient:
    return GitHubClient(resolve_endpoint(project.host, repository))


def fetch_pull_request(client: GitHubClient, locator: PullRequestLocator) -> PullRequest:
    return PullRequest.from_api_response(locator.project, client.get_json(locator.route))


def find_checked_out_pull_request(repository: Repository) -> PullRequest | None:
    """Return the current branch's open pull request. Sends no request without a GitHub remote and token."""
    projects = [
        project for project in list_github_remotes(repository).values() if is_trusted_host(project.host)
    ]
    branch = projects and repository.get_current_branch()
    if not branch or not (api_endpoint := resolve_endpoint(projects[0].host, repository)).token:
        return None
    client = GitHubClient(api_endpoint, retry=False)
    projects = list(dict.fromkeys(project for project in projects if project.host == projects[0].host))
    for project in projects:
        for owner in dict.fromkeys(fork.owner for fork in reversed(projects)):
            if matches := client.get_json(f"{project.route}/pulls", head=f"{owner}:{branch}", state="open"):
                return PullRequest.from_api_response(project, matches[0])
    return None


def read_pull_request(target: str, repository: Repository | None) -> PullRequestInput:
    """Read the diff of the pull request `target` from GitHub, with access to its base and head files."""
    locator = locate_pull_request(target, repository)
    client = create_client(locator.project, repository)
    pull_request = fetch_pull_request(client, locator)
    patch = fetch_diff(client, pull_request)
    if fetch_pull_request(client, locator).head != pull_request.head:
        raise AnvilError(f"{pull_request.url} was pushed to while it was being read. Run this again.")
    files: FileSource = TarballFiles(client, locator.project, pull_request.head)
    base_files: FileSource = RemoteFiles(client, locator.project, pull_request.base)
    if repository and repository.resolve_commit(pull_request.head):
        files = GitTree(repository, pull_request.head)
    if repository and repository.resolve_commit(pull_request.base):
        base_files = GitTree(repository, pull_request.base)

    @cache
    def fetch_merge_base() -> RemoteFiles:
        comparison = client.get_json(
            f"{locator.project.route}/compare/{pull_request.base}...{pull_request.head}", per_page=1
        )
        return RemoteFiles(client, locator.project, comparison["merge_base_commit"]["sha"])

    def find_secret_paths(paths: list[str]) -> frozenset[str]:
        if not (isinstance(files, GitTree) and isinstance(base_files, GitTree)):
            return frozenset()  # GitHub has only the ciphertext.
        return EncryptionFilters(files.repository).find_encrypted_changed_paths(
            paths, pull_request.base, pull_request.head
        )

    head_files = (
        files if isinstance(files, GitTree) else RemoteFiles(client, locator.project, pull_request.head)
    )
    read_versions = partial(
        read_file_versions, lambda p: fetch_merge_base().read_file(p), head_files.read_file
    )
    diff, secret_paths = decode_patch(patch, read_versions, find_secret_paths)
    return PullRequestInput(
        pull_request.url,
        {"diff": diff},
        files,
        pull_request.head,
        base_files=base_files,
        secret_paths=secret_paths,
        pull_request=pull_request,
    )


def fetch_diff(client: GitHubClient, pull_request: PullRequest) -> bytes:
    """Download the diff in one request or, if it is too large for GitHub, from the file list."""
    try:
        return client.download_bytes(pull_request.locator.route, "diff")
    except GitHubError as error:
        if error.status not in (406, 422):
            raise
    files = list(client.iter_paginated(f"{pull_request.locator.route}/files"))
    if len(files) < pull_request.file_count:
        raise InputError(
            f"{pull_request.url}: GitHub lists only {len(files):,} of its {pull_request.file_count:,} files. "
            "Check it out, and review BASE...HEAD."
        )
    return "".join(_format_file_diff(file, _get_intact_patch(file)) for file in files).encode(
        errors="replace"
    )


def _get_intact_patch(file: dict[str, Any]) -> str:
    """Return a file's hunks, or `BINARY_NOTICE` if GitHub omitted them or replaced non-UTF-8 bytes."""
    patch = file.get("patch") or ""
    if patch and "\ufffd" not in patch:
        return patch
    is_secret = is_secret_path(file["filename"]) or is_secret_path(file.get("previous_filename", ""))
    return "" if file["status"] == "removed" or is_secret else BINARY_NOTICE


def fetch_displayed_diff(client: GitHubClient, pull_request: PullRequest) -> str:
    """Download the part of the diff that GitHub displays, which is where it accepts comments."""
    return "".join(
        _format_file_diff(file, file.get("patch", ""))
        for file in client.iter_paginated(f"{pull_request.locator.route}/files")
    )


def _format_file_diff(file: dict[str, Any], patch: str) -> str:
    """Format an entry of a pull request's file list as a section of a diff."""
    new, status = file["filename"], file["status"]
    old = file.get("previous_filename", new)
    lines = [format_git_header(old, new)]
    if status in ("added", "removed"):
        lines.append(f"{'new' if status == 'added' else 'deleted'} file mode 100644")
    if old != new:
        verb = "copy" if status == "copied" else "rename"
        lines += [f"{verb} from {quote_path(old)}", f"{verb} to {quote_path(new)}"]
    return "\n".join([*lines, *filter(None, [patch]), ""])
