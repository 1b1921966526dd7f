"""The `improve-pr` preset's git work: checking that the checkout is the pull request's, and pushing to it."""

import os
from dataclasses import dataclass

from anvil.engine.errors import AnvilError, InputError
from anvil.sources.git import GitError, Repository, run_git
from anvil.sources.github import list_github_remotes, locate_pull_request
from anvil.sources.github_pull_requests import (
    PullRequest,
    create_client,
    fetch_pull_request,
    find_checked_out_pull_request,
)


@dataclass(frozen=True)
class PullRequestCheckout:
    """A pull request whose branch is checked out."""

    repository: Repository
    pull_request: PullRequest
    base: str

    @classmethod
    def from_repository(
        cls, repository: Repository, target: str | None, *, require_remote: bool
    ) -> PullRequestCheckout:
        if target:
            locator = locate_pull_request(target, repository)
            pull_request: PullRequest | None = fetch_pull_request(
                create_client(locator.project, repository), locator
            )
        else:
            pull_request = find_checked_out_pull_request(repository)
        if pull_request is None:
            raise InputError("No open pull request was found for this branch. Name it, and check your login.")
        if not pull_request.is_open:
            raise InputError(f"{pull_request.url} is closed. Name an open pull request.")
        branch = repository.get_current_branch()
        merge_base = repository.resolve_commit(pull_request.head) and repository.read_output(
            "merge-base", pull_request.head, "HEAD", exit_codes=(0, 1)
        )
        if branch != pull_request.branch or merge_base != pull_request.head:
            raise InputError(
                f"{pull_request.url} is the branch {pull_request.branch} at {pull_request.head[:12]}, "
                f"which is not what is checked out. Run `gh pr checkout {pull_request.locator.number}`."
            )
        tracking = [
            f"refs/remotes/{name}/{pull_request.base_branch}" for name in list_github_remotes(repository)
        ]
        base = next(filter(None, map(repository.resolve_commit, [pull_request.base, *tracking])), None)
        if base is None:
            raise InputError(
                f"The base of {pull_request.url}, {pull_request.base_branch}, is not in the local "
                "repository. Run `git fetch`."
            )
        checkout = cls(repository, pull_request, base)
        if require_remote:
            checkout.find_remote()
        return checkout

    def find_remote(self) -> str:
        """Return the name of the remote that holds the pull request's branch."""
        source = self.pull_request.source
        for name, project in list_github_remotes(self.repository).items():
            if source and (project.host, project.route.lower()) == (source.host, source.route.lower()):
                return name
        raise InputError(
            f"No git remote holds the branch of {self.pull_request.url}. Add one with `git remote add`."
        )

    def push_commit(self, commit: str) -> None:
        """Push `commit` with the user's credentials and hooks, without force."""
        refspec = f"{commit}:refs/heads/{self.pull_request.branch}"
        arguments = ("push", "--no-follow-tags", "--", self.find_remote(), refspec)
        try:
            run_git(self.repository.root, *arguments, config={}, environment=os.environ)
        except GitError as error:
            raise AnvilError(
                f"The fixes are committed, but the push failed and nothing was posted: "
                f"{error.stderr or error}"
            ) from error
