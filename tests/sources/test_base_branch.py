"""The base of a branch, untracked files, and git's configuration in the environment."""

import pytest

import anvil
from tests.support.repos import Repo
from tests.support.reviews import list_planned_paths


def clone_repository(source, directory, *options):
    source.git("clone", "-q", *options, source.root.as_uri(), str(directory))
    return Repo(directory)


def add_feature_branch(repo, base_name):
    repo.commit({"base.py": "base = 1\n"})
    repo.git("branch", "-M", base_name)
    repo.git("switch", "-qc", "feature")
    repo.commit({"one.py": "one = 1\n"})
    repo.commit({"two.py": "two = 1\n"})


@pytest.mark.parametrize("target", [(), ("branch",)])
@pytest.mark.parametrize("base_name", ["trunk", "develop", "master"])
def test_local_base_may_have_any_conventional_name(repo, base_name, target):
    add_feature_branch(repo, base_name)
    assert list_planned_paths(*target, repo=repo) == ["one.py", "two.py"]


@pytest.mark.parametrize("has_edits", [False, True])
def test_an_unknown_base_is_a_usage_error(repo, cli, has_edits):
    add_feature_branch(repo, "stable")
    repo.git("branch", "backup", "HEAD~1")
    repo.git("reflog", "expire", "--expire=all", "--all")
    repo.write({"one.py": "one = 2\n"} if has_edits else {})
    result = cli("review", "--repo", repo, "--fail-on", "high")
    assert result.status == 2 and "base branch of feature was not found" in result.err
    repo.git("config", "branch.feature.gh-merge-base", "stable")
    assert list_planned_paths(repo=repo) == ["one.py", "two.py"]


@pytest.mark.parametrize("base_name", ["prod", "live/eu"])
@pytest.mark.parametrize("has_reflog", [False, True])
def test_without_a_remote_the_evident_base_is_inferred(repo, base_name, has_reflog):
    add_feature_branch(repo, base_name)
    repo.git("branch", "backup", "HEAD~1" if has_reflog else "HEAD")
    if not has_reflog:
        repo.git("reflog", "expire", "--expire=all", "--all")
    repo.write({"base.py": "base = 2\n"})
    assert anvil.plan(repo=repo).review_input.name == f"{base_name}...HEAD"
    assert list_planned_paths(repo=repo) == ["one.py", "two.py"]


@pytest.mark.parametrize("base_name", ["prod", "stable"])
def test_uncommitted_changes_are_reviewed_if_every_branch_contains_head(repo, base_name):
    repo.commit({"a.py": "a = 1\n"})
    repo.git("branch", "-M", base_name)
    repo.git("switch", "-qc", "feature")
    repo.write({"a.py": "a = 2\n"})
    assert anvil.plan(repo=repo).review_input.name == "uncommitted"


def test_a_topic_branch_is_not_the_base_of_the_initial_branch(repo):
    add_feature_branch(repo, "prod")
    repo.git("switch", "-q", "prod")
    repo.commit({"later.py": "later = 1\n"})
    repo.write({"base.py": "base = 2\n"})
    assert list_planned_paths(repo=repo) == ["base.py"]


def test_uncommitted_changes_do_not_hide_the_commits_since_a_possible_base(repo, cli):
    repo.commit({"base.py": "base = 1\n"})
    repo.git("branch", "-M", "feature")
    repo.git("branch", "prod")
    repo.commit({"one.py": "one = 1\n"})
    repo.write({"base.py": "base = 2\n"})
    result = cli("review", "--repo", repo, "--fail-on", "high")
    assert result.status == 2 and "`uncommitted`" in result.err and "Fetch" not in result.err


def test_a_repository_with_one_branch_reviews_its_uncommitted_changes(repo):
    repo.commit({"a.py": "a = 1\n"})
    repo.git("branch", "-M", "stable")
    repo.write({"a.py": "a = 2\n"})
    assert anvil.plan(repo=repo).review_input.name == "uncommitted"


@pytest.mark.parametrize("options", [(), ("--no-single-branch",), ("--branch", "feature")])
@pytest.mark.parametrize("source_branch", ["main", "feature"])
@pytest.mark.parametrize("target", [(), ("branch",)])
def test_a_depth_1_clone_is_never_an_empty_review(repo, tmp_path, cli, options, source_branch, target):
    add_feature_branch(repo, "main")
    repo.git("switch", "-q", source_branch)
    shallow = clone_repository(repo, tmp_path / "clone", "--depth=1", *options)
    if "--no-single-branch" in options:
        shallow.git("switch", "-q", "feature")
    result = cli("review", *target, "--repo", shallow, "--fail-on", "high")
    assert result.status == 2 and "Fetch the base branch" in result.err


def test_a_remote_head_that_is_the_feature_branch_is_not_trusted(repo, tmp_path, cli):
    add_feature_branch(repo, "trunk")
    result = cli("review", "--repo", clone_repository(repo, tmp_path / "clone"), "--fail-on", "high")
    assert result.status == 2 and "may not be its base" in result.err


@pytest.mark.parametrize(("remote", "base_name"), [("origin", "main"), ("work", "stable")])
def test_a_stale_local_base_does_not_add_the_commits_of_others(repo, tmp_path, remote, base_name):
    repo.commit({"base.py": "base = 1\n"})
    repo.git("branch", "-M", base_name)
    local = clone_repository(repo, tmp_path / "clone", "--origin", remote)
    repo.commit({"theirs.py": "theirs = 1\n"})
    local.git("fetch", "-q")
    local.git("switch", "-qc", "mine", "--no-track", f"{remote}/{base_name}")
    local.commit({"mine.py": "mine = 1\n"})
    local.git("push", "-qu", remote, "mine:pushed")
    assert list_planned_paths(repo=local) == ["mine.py"]
    assert anvil.plan(repo=local).review_input.name == f"{remote}/{base_name}...HEAD"


def test_a_fork_is_compared_with_upstream(repo, tmp_path):
    repo.commit({"base.py": "base = 1\n"})
    local = clone_repository(clone_repository(repo, tmp_path / "fork"), tmp_path / "clone")
    repo.commit({"theirs.py": "theirs = 1\n"})
    local.git("remote", "add", "-f", "upstream", str(repo))
    local.git("switch", "-qc", "mine", "--no-track", "upstream/main")
    local.commit({"mine.py": "mine = 1\n"})
    assert list_planned_paths(repo=local) == ["mine.py"]


def test_unpushed_commits_on_the_default_branch_are_reviewed(repo, tmp_path):
    repo.commit({"base.py": "base = 1\n"})
    local = clone_repository(repo, tmp_path / "clone")
    local.commit({"unpushed.py": "unpushed = 1\n"})
    assert list_planned_paths(repo=local) == list_planned_paths("branch", repo=local) == ["unpushed.py"]


@pytest.mark.parametrize("base_name", ["develop", "release/2.1"])
def test_a_branch_that_tracks_an_integration_branch_is_compared_with_it(repo, tmp_path, base_name):
    repo.commit({"base.py": "base = 1\n"})
    repo.git("switch", "-qc", base_name)
    repo.commit({"theirs.py": "theirs = 1\n"})
    repo.git("switch", "-q", "main")
    local = clone_repository(repo, tmp_path / "clone")
    local.git("switch", "-qc", "mine", f"origin/{base_name}")
    local.commit({"mine.py": "mine = 1\n"})
    assert list_planned_paths(repo=local) == ["mine.py"]


def test_nearest_conventional_branch_is_the_base(repo):
    repo.commit({"released.py": "released = 1\n"})
    repo.git("switch", "-qc", "develop")
    add_feature_branch(repo, "develop")
    assert list_planned_paths(repo=repo) == ["one.py", "two.py"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("GITHUB_BASE_REF", "v2"),
        ("CI_MERGE_REQUEST_TARGET_BRANCH_NAME", "v2"),
        ("SYSTEM_PULLREQUEST_TARGETBRANCH", "refs/heads/v2"),
    ],
)
def test_a_detached_head_in_ci_is_compared_with_the_declared_base(
    repo, tmp_path, cli, monkeypatch, variable, value
):
    repo.commit({"released.py": "released = 1\n"})
    repo.git("switch", "-qc", "v2")
    add_feature_branch(repo, "v2")
    repo.git("switch", "-q", "main")
    checkout = clone_repository(repo, tmp_path / "clone")
    checkout.git("switch", "-q", "--detach", "origin/feature")
    monkeypatch.setenv(variable, value)
    assert list_planned_paths(repo=checkout) == ["one.py", "two.py"]
    checkout.git("branch", "-qrd", "origin/v2")
    result = cli("review", "--repo", checkout)
    assert result.status == 2 and f"{variable} names the base branch 'v2'" in result.err


def test_the_declared_base_does_not_apply_outside_the_ci_workspace(repo, tmp_path, monkeypatch):
    add_feature_branch(repo, "main")
    monkeypatch.setenv("GITHUB_BASE_REF", "v2")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / "workspace"))
    assert list_planned_paths(repo=repo) == ["one.py", "two.py"]


@pytest.mark.parametrize("target", [(), ("uncommitted",)])
def test_untracked_files_are_listed_and_not_reported_as_reviewed(repo, cli, target):
    repo.commit({"a.py": "a = 1\n"})
    untracked = {f"new{index}.py": "x = 1\n" for index in range(8)}
    repo.write(untracked)
    result = cli("review", *target, "--repo", repo, "--fail-on", "high")
    assert result.status == 2 and all(path in result.err for path in untracked)
    repo.write({"a.py": "a = 2\n"})
    assert all(path in anvil.plan(*target, repo=repo).notes[0] for path in untracked)


@pytest.mark.parametrize("target", [(), ("HEAD",), ("uncommitted",), (".",)])
def test_safe_directory_in_the_environment_works_as_in_git(repo, cli, monkeypatch, target):
    repo.commit({"a.py": "a = 1\n"})
    repo.write({"a.py": "a = 2\n"})
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    result = cli("review", *target, "--repo", repo)
    assert result.status == 2 and "safe.directory" in result.err
    monkeypatch.setenv("GIT_CONFIG_COUNT", "2")
    for index, (key, value) in enumerate({"core.quotePath": "false", "safe.directory": str(repo)}.items()):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{index}", key)
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{index}", value)
    assert list_planned_paths(*target, repo=repo) == ["a.py"]
