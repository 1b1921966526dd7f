"""Finding the branch that a pull request from HEAD would be merged into."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from anvil.engine.errors import InputError
from anvil.sources.git import Repository

BASE_ADVICE = "Fetch the base branch with its history, or name a target: BASE...HEAD or `uncommitted`."

_CI_BASE_VARIABLES = frozendict(
    {
        "GITHUB_BASE_REF": "GITHUB_WORKSPACE",
        "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "CI_PROJECT_DIR",
        "BITBUCKET_PR_DESTINATION_BRANCH": "BITBUCKET_CLONE_DIR",
        "SYSTEM_PULLREQUEST_TARGETBRANCH": "PIPELINE_WORKSPACE",
        "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "BUILDKITE_BUILD_CHECKOUT_PATH",
        "CHANGE_TARGET": "WORKSPACE",
    }
)
"""Each CI service's variable for the base branch, and for the directory that it applies to."""
_DEFAULT_BRANCH_NAMES = ("main", "master", "trunk", "develop", "development", "dev", "mainline", "default")


@dataclass(frozen=True)
class BaseBranch:
    name: str
    """The abbreviated ref name, such as `origin/main`."""
    commit: str
    is_certain: bool = True
    """False if HEAD may have commits to review even where this branch contains it."""


def find_base_branch(repository: Repository) -> BaseBranch:
    """Return the base branch of HEAD, which must be a commit. Raises `InputError` if it is unknown."""
    refs = _Refs(repository)
    if declared := _read_declared_base(repository, refs.current_branch):
        source, name = declared
        for remote in (*refs.remotes, ""):
            if name in refs.commits[remote]:
                return refs.get_branch(remote, name)
        raise InputError(
            f"{source} names the base branch {name!r}, which is not in this clone. {BASE_ADVICE}"
        )
    for remote in (*refs.remotes, ""):
        if base := refs.find_default_branch(remote):
            return base
    is_local = not refs.remotes and not repository.is_shallow
    if is_local and (base := refs.infer_local_base()):
        return base
    advice = "Name a target: BASE...HEAD or `uncommitted`." if is_local else BASE_ADVICE
    raise InputError(f"The base branch of {refs.current_branch or 'HEAD'} was not found. {advice}")


def _read_declared_base(repository: Repository, branch: str) -> tuple[str, str] | None:
    """Return the variable or config key that names the base branch, and its value."""
    for variable, directory_variable in _CI_BASE_VARIABLES.items():
        directory = Path(os.environ.get(directory_variable) or repository.root).resolve()
        if (name := os.environ.get(variable)) and repository.root.is_relative_to(directory):
            return variable, name.removeprefix("refs/heads/")
    key = f"branch.{branch}.gh-merge-base"
    return (key, repository.config[key]) if repository.config.get(key) else None


class _Refs:
    """A repository's branches, by remote. Local branches have the remote `""`."""

    def __init__(self, repository: Repository) -> None:
        self._repository, config = repository, repository.config
        self.current_branch = ""
        self.commits: dict[str, dict[str, str]] = {"": {}}
        self._remote_heads: dict[str, str] = {}
        ref_format = "--format=%(HEAD)%00%(refname)%00%(objectname)%00%(symref)"
        for line in repository.read_output(
            "for-each-ref", ref_format, "refs/heads", "refs/remotes"
        ).splitlines():
            marker, ref, commit, target = line.split("\0")
            _, kind, name = ref.split("/", 2)
            remote, _, name = ("", "", name) if kind == "heads" else name.partition("/")
            if remote and name == "HEAD":
                self._remote_heads[remote] = target.removeprefix(f"refs/remotes/{remote}/")
            else:
                self.commits.setdefault(remote, {})[name] = commit
            if marker == "*":
                self.current_branch = name
        tracked_remote = config.get(f"branch.{self.current_branch}.remote")
        self.remotes = sorted(
            filter(None, self.commits),
            key=lambda remote: (
                config.get(f"remote.{remote}.gh-resolved") != "base",  # From `gh repo set-default`.
                *(remote != preferred for preferred in ("upstream", "origin", tracked_remote)),
            ),
        )

    def get_branch(self, remote: str, name: str, *, is_certain: bool = True) -> BaseBranch:
        return BaseBranch(f"{remote}/{name}".removeprefix("/"), self.commits[remote][name], is_certain)

    def infer_local_base(self) -> BaseBranch | None:
        """Return the base that the history shows, where no branch has a conventional name."""
        current, read_output = self.current_branch, self._repository.read_output
        others = [name for name in self.commits[""] if name != current]
        if not others:
            return self.get_branch("", current) if current else None
        containing = read_output("branch", "--contains", "HEAD", "--format=%(refname:lstrip=2)").splitlines()
        candidates = [name for name in others if name not in containing]
        if not candidates:
            # No choice of base leaves a commit to review, so uncommitted changes hide none.
            return self.get_branch("", others[0], is_certain=False)
        reflog = read_output("log", "--walk-reflogs", "--branches", "--format=%gD %gs", "--")
        commits = re.findall(r"(?m)^(?:refs/heads/)?(\S+)@\{\d+\} commit( \(initial\))?", reflog)
        initial_branches = {name for name, is_initial in commits if is_initial}
        if initial_branches == {current}:
            # A branch without commits of its own may mark this branch's base, and is not a topic branch.
            has_only_topics = {name for name, _ in commits}.issuperset(candidates)
            return self.get_branch("", current, is_certain=False) if has_only_topics else None
        if len(initial_branches) == 1 and (name := initial_branches.pop()) in candidates:
            return self.get_branch("", name)
        merge_bases = {
            read_output("merge-base", self.commits[""][name], "HEAD", exit_codes=(0, 1))
            for name in candidates
        }
        return self.get_branch("", candidates[0]) if len(merge_bases) == 1 else None

    def find_default_branch(self, remote: str) -> BaseBranch | None:
        branches, config, current = self.commits[remote], self._repository.config, self.current_branch
        conventional_names = dict.fromkeys((*_DEFAULT_BRANCH_NAMES, config.get("init.defaultbranch", "main")))
        names = [name for name in conventional_names if name in branches]
        tracked = config.get(f"branch.{current}.merge", "").removeprefix("refs/heads/")
        # Any other upstream branch may be where this one is pushed to.
        is_integration_branch = tracked in names or tracked.startswith(("release/", "release-"))
        if is_integration_branch and tracked != current and tracked in branches:
            return self.get_branch(remote, tracked)
        if (name := self._remote_heads.get(remote, "")) in branches:
            if name in conventional_names or current not in (name, ""):
                return self.get_branch(remote, name)
            # A clone's `origin/HEAD` is whichever branch its source had checked out, perhaps this one.
            if names or not self._repository.is_shallow:
                return self.get_branch(remote, name, is_certain=False)
        if names[:1] != [current]:
            names = [name for name in names if name != current]
        if len(names) < 2 or names[0] == current:
            return self.get_branch(remote, names[0]) if names else None
        ahead_counts = {
            name: int(self._repository.read_output("rev-list", "--count", f"{branches[name]}..HEAD", "--"))
            for name in names
        }
        nearest = min(names, key=ahead_counts.__getitem__)
        return self.get_branch(remote, nearest, is_certain=nearest == names[0])
