"""Parsing pull request references, and selecting the token for a GitHub host. No network access."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from anvil.engine.errors import InputError
from anvil.sources.git import Repository

PUBLIC_HOST = "github.com"
PAGE_SIZE = 100
"""The maximum number of items in one page of a GitHub response."""

_TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")
_ENTERPRISE_TOKEN_VARIABLES = ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
_HOST = r"(?P<host>[a-z0-9][a-z0-9.-]*(?::\d+)?)"
_SLUG = r"(?P<owner>\w[\w-]*)/(?P<name>(?!\.\.?[/#])[\w.-]+?)"
_NUMBER = r"(?P<number>[1-9]\d{0,8})"
_PULL_REQUEST_PATTERNS = (
    rf"https?://(?:www\.)?{_HOST}/{_SLUG}/pull/{_NUMBER}(?:[/?#]\S*)?",
    rf"{_SLUG}#{_NUMBER}",
    rf"(?:(?:pr|pull request) +#?|(?:pr)?#){_NUMBER}",
)
_REMOTE_URL_PATTERNS = (
    rf"https?://(?:[^/@]+@)?(?:www\.)?{_HOST}/{_SLUG}(?:\.git)?/?",
    rf"(?:ssh|git)://(?:[^/@]+@)?(?P<host>[a-z0-9][a-z0-9.-]*)(?::\d+)?/{_SLUG}(?:\.git)?/?",
    rf"(?:[^/@]+@)?(?P<host>[a-z0-9][a-z0-9.-]*):{_SLUG}(?:\.git)?/?",
)


@dataclass(frozen=True)
class Project:
    """A repository on a GitHub host."""

    host: str
    owner: str
    name: str

    @property
    def route(self) -> str:
        return f"/repos/{self.owner}/{self.name}"


@dataclass(frozen=True)
class PullRequestLocator:
    project: Project
    number: int

    @property
    def route(self) -> str:
        return f"{self.project.route}/pulls/{self.number}"

    @property
    def url(self) -> str:
        return f"https://{self.project.host}/{self.project.owner}/{self.project.name}/pull/{self.number}"


@dataclass(frozen=True)
class Endpoint:
    """A host's API URL and the token for that host."""

    api_url: str
    token: str | None = field(repr=False)


def get_login(account: dict[str, str] | None) -> str:
    """Return an account's login without REST's `[bot]` suffix, or `ghost` for a deleted account."""
    return account["login"].removesuffix("[bot]") if account else "ghost"


def _match_named_groups(patterns: tuple[str, ...], text: str) -> dict[str, str] | None:
    matches = (re.fullmatch(pattern, text.strip(), re.IGNORECASE | re.ASCII) for pattern in patterns)
    return next((match.groupdict() for match in matches if match), None)


def is_pull_request(target: str) -> bool:
    """Return whether `target` is a pull request's URL, `owner/name#42`, `PR #42` or `#42`."""
    return _match_named_groups(_PULL_REQUEST_PATTERNS, target) is not None


def locate_pull_request(target: str, repository: Repository | None = None) -> PullRequestLocator:
    """Parse `target` as a pull request. A number alone refers to a remote of `repository`."""
    parts = _match_named_groups(_PULL_REQUEST_PATTERNS, target)
    if parts is None:
        raise InputError(f"{target!r} is not a pull request. Give its URL, owner/name#42 or 'PR #42'.")
    project: Project | None
    if "owner" in parts:
        project = Project(parts.get("host", get_default_host()).lower(), parts["owner"], parts["name"])
    else:
        projects = list_github_remotes(repository).values() if repository else ()
        project = next(
            (p for p in projects if is_trusted_host(p.host) or _read_gh_token(p.host, repository)), None
        )
    if project is None:
        raise InputError(f"{target}: there is no GitHub remote here. Give the pull request's URL.")
    return PullRequestLocator(project, int(parts["number"]))


def list_github_remotes(repository: Repository) -> dict[str, Project]:
    """Return the remotes that have a GitHub-style URL, by name, with `upstream` and `origin` first."""
    projects = {}
    for entry in repository.read_entries(
        "config", "-z", "--get-regexp", r"^remote\..*\.url$", exit_codes=(0, 1)
    ):
        key, _, url = entry.partition("\n")
        if parts := _match_named_groups(_REMOTE_URL_PATTERNS, url):
            name = key.removeprefix("remote.").removesuffix(".url")
            projects[name] = Project(parts["host"].lower(), parts["owner"], parts["name"])
    return dict(sorted(projects.items(), key=lambda item: (item[0] != "upstream", item[0] != "origin")))


def get_default_host() -> str:
    """Return the host to use for a pull request reference that has none."""
    return _get_api_url_host() or os.environ.get("GH_HOST", "").lower() or PUBLIC_HOST


def _get_api_url_host() -> str | None:
    """Return the host of GITHUB_API_URL. A URL of unrecognized form is treated as a proxy for github.com."""
    api = urlsplit(os.environ.get("GITHUB_API_URL", "").lower())
    if not api.netloc:
        return None
    if api.path.rstrip("/").endswith("/api/v3"):
        return api.netloc
    return api.netloc.removeprefix("api.") if api.netloc.startswith("api.") else PUBLIC_HOST


def is_trusted_host(host: str) -> bool:
    """Return whether `host` is github.com, or is configured by GH_HOST or GITHUB_API_URL."""
    return host in (PUBLIC_HOST, _get_api_url_host(), os.environ.get("GH_HOST", "").lower())


def resolve_endpoint(host: str, repository: Repository | None = None) -> Endpoint:
    """Return the API URL and token of `host`. Raises `InputError` for an untrusted host with no login."""
    is_cloud_host = host == PUBLIC_HOST or host.endswith(".ghe.com")
    api_url = f"https://api.{host}" if is_cloud_host else f"https://{host}/api/v3"
    token_variables: tuple[str, ...] = ()
    if host == _get_api_url_host():
        api_url, token_variables = (
            os.environ["GITHUB_API_URL"],
            _TOKEN_VARIABLES if is_cloud_host else _ENTERPRISE_TOKEN_VARIABLES + _TOKEN_VARIABLES,
        )
    elif is_trusted_host(host) and not is_cloud_host:
        token_variables = _ENTERPRISE_TOKEN_VARIABLES
    elif (
        is_trusted_host(host)
        and _get_api_url_host() is None
        and (host != PUBLIC_HOST or not _is_default_host_enterprise_cloud())
    ):
        token_variables = _TOKEN_VARIABLES
    token = next(filter(None, (os.environ.get(name, "").strip() for name in token_variables)), None)
    token = token or _read_gh_token(host, repository)
    if token is None and not is_trusted_host(host):
        raise InputError(
            f"You are not logged in to {host}, so it was not contacted. Run `gh auth login --hostname "
            f"{host}`, or set GH_HOST to it and GH_ENTERPRISE_TOKEN to its token."
        )
    return Endpoint(api_url, token)


def _is_default_host_enterprise_cloud() -> bool:
    """Return whether GH_TOKEN belongs to an Enterprise Cloud host rather than to github.com."""
    return get_default_host().endswith(".ghe.com")


def _read_gh_token(host: str, repository: Repository | None) -> str | None:
    """Return the token that `gh` has stored for `host`. A `gh` inside `repository` is never run."""
    program = Path(shutil.which("gh") or "")
    if not program.is_absolute() or (repository and program.resolve().is_relative_to(repository.root)):
        return None
    # gh would return these variables' tokens for any host.
    environment = {
        k: v for k, v in os.environ.items() if k not in _TOKEN_VARIABLES + _ENTERPRISE_TOKEN_VARIABLES
    }
    command = [str(program), "auth", "token", "--hostname", host]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=environment, timeout=20
        )
    except OSError, subprocess.TimeoutExpired:
        return None
    return (result.returncode == 0 and result.stdout.strip()) or None
