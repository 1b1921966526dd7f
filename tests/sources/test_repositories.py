"""Targets, evidence tools and settings, in real git repositories."""

import subprocess
import sys
from pathlib import Path

import pytest

import anvil
from tests.support.model_server import ToolCallReply
from tests.support.reviews import list_planned_paths
from tests.support.samples import DIFF, MODEL
from tests.support.tool_calls import run_tool_calls


def test_each_kind_of_target(repo):
    root = repo.commit({"src/a.py": "a = 1\n", "b.py": "b = 1\n"})
    repo.git("switch", "-qc", "work")
    repo.commit({"c.py": "c = 1\n"})
    repo.git("switch", "-q", "main")
    repo.commit({"d.py": "d = 1\n"})
    repo.write({"b.py": "b = 2\n", "e.py": "e = 1\n", "src/new.py": "n = 1\n"})
    repo.git("add", "e.py")
    assert list_planned_paths(root, repo=repo) == ["b.py", "src/a.py"]
    assert list_planned_paths("main...work", repo=repo) == ["c.py"]
    assert list_planned_paths("main..work", repo=repo) == ["c.py", "d.py"]
    assert list_planned_paths("src", repo=repo) == ["src/a.py", "src/new.py"]
    assert list_planned_paths("staged", repo=repo) == ["e.py"]
    assert list_planned_paths(repo=repo.root / "src") == ["b.py", "e.py"]
    assert "src/new.py" in anvil.plan(repo=repo).notes[0]
    repo.git("switch", "-q", "work")
    assert list_planned_paths(repo=repo) == ["c.py"]


def test_a_merge_is_reviewed_against_its_first_parent(repo):
    repo.commit({"a.py": "a = 1\n"})
    repo.git("switch", "-qc", "work")
    repo.commit({"c.py": "c = 1\n"})
    repo.git("switch", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "-m", "merge", "work")
    assert list_planned_paths("HEAD", repo=repo) == ["c.py"]


@pytest.mark.parametrize("target", ["nothing", "HEAD..nothing", "--output=x", "../cwd"])
def test_a_bad_target_is_a_usage_error(repo, cli, target):
    repo.commit({"a.py": "a = 1\n"})
    result = cli("review", "--repo", repo, "--", target)
    assert result.status == 2 and "not a commit" in result.err


def test_shallow_clone_head_is_not_treated_as_a_root_commit(repo, tmp_path):
    repo.commit({"a.py": "a = 1\n"})
    repo.commit({"b.py": "b = 1\n"})
    repo.git("clone", "-q", "--depth=1", repo.root.as_uri(), str(tmp_path / "shallow"))
    with pytest.raises(anvil.InputError, match="deepen"):
        anvil.plan("HEAD", repo=tmp_path / "shallow")


def test_review_runs_no_configured_command_and_modifies_nothing(repo, tmp_path):
    repo.commit({".gitattributes": "*.py filter=x diff=x\n", "a.py": "a = 1\n"})
    repo.write({"a.py": "a = 22\n"})
    status, index = repo.git("status", "--porcelain"), (repo.root / ".git/index").read_bytes()
    keys = ("filter.x.clean", "diff.x.textconv", "diff.x.command", "core.fsmonitor")
    for key in keys:
        repo.git("config", key, f"touch {tmp_path / 'ran'}; cat")
    assert anvil.review(repo=repo).candidates[0].outcome == "reviewed"
    assert not (tmp_path / "ran").exists() and (repo.root / ".git/index").read_bytes() == index
    for key in keys:
        repo.git("config", "--unset", key)
    assert repo.git("status", "--porcelain") == status


def test_attributes_cannot_mark_source_as_binary(repo):
    repo.commit({".gitattributes": "*.py -diff\n*.png binary\n", "a.py": "a = 1\n", "b.png": b"\0\1"})
    run = anvil.review("HEAD", repo=repo)
    assert {c.path: c.outcome for c in run.candidates} == {
        ".gitattributes": "reviewed",
        "a.py": "reviewed",
        "b.png": "excluded",
    }


def test_tools_read_the_reviewed_commit_and_not_the_work_tree(server, repo):
    commit = repo.commit({"a.py": "a = 1\n", "long.py": "then = 1\n" * 300})
    repo.commit({"long.py": "now = 1\n"})
    calls = [
        ToolCallReply("read", {"path": "long.py", "start": 50}),
        ToolCallReply("search", {"text": "now ="}),
    ]
    read, search = run_tool_calls(server, calls, commit, repo=repo)
    assert read.startswith("50 then = 1") and "249 then = 1\n[truncated" in read
    assert search == "[nothing found]"


@pytest.mark.parametrize("target", ["HEAD", "a.py"])
def test_tools_cannot_read_external_or_excluded_files(server, repo, tmp_path, target):
    (tmp_path / "outside.txt").write_text("OUTSIDE\n")
    (repo.root / "link").symlink_to(tmp_path / "outside.txt")
    repo.commit({"private/x.txt": "PRIVATE\n"})
    repo.commit({"a.py": "a = 1\n"})
    calls = [
        ToolCallReply("read", {"path": path})
        for path in ("../outside.txt", "link", ".git/config", "private/x.txt")
    ]
    results = run_tool_calls(server, calls, target, repo=repo, exclude="private/")
    assert len(results) == 4 and all("may not be read" in result for result in results)


@pytest.mark.parametrize(
    "line",
    ['models = ["cmd:./run"]', 'verifier = "openai:x"', 'packs = ["."]', 'store = "x"', 'rules = [".."]'],
)
def test_reviewed_repository_cannot_set_user_only_keys(repo, cli, line):
    repo.commit({"anvil.toml": line})
    repo.commit({"a.py": "a = 1\n"})
    result = cli("review", "HEAD", "--repo", repo)
    assert result.status == 2 and f"anvil.toml: {line.split()[0]}:" in result.err


@pytest.mark.parametrize("negated_globs", ['"!private/", "!private/**"', '"!private/notes.txt"', '"!*.txt"'])
@pytest.mark.parametrize("by_flag", [True, False])
def test_reviewed_repository_cannot_negate_user_exclusions(repo, tmp_path, negated_globs, by_flag):
    (tmp_path / "config/anvil").mkdir(parents=True)
    (tmp_path / "config/anvil/anvil.toml").write_text("" if by_flag else 'exclude = "private/"')
    repo.commit({"anvil.toml": f"exclude = [{negated_globs}]"})
    repo.commit({"private/notes.txt": "quiet\n"})
    plan = anvil.plan("HEAD", repo=repo, exclude="private/" if by_flag else None)
    assert plan.excluded == {"private/notes.txt#1": "user-exclude"}
    assert plan.subject.workspace.read("private/notes.txt") is None


def test_repository_settings_add_a_note_unless_passed_as_config(repo):
    repo.commit({"anvil.toml": 'without_rules = "*"\nmin_severity = "critical"'})
    repo.commit({"a.py": "a = 1\n"})
    note = "The reviewed repository's anvil.toml sets min_severity, without_rules."
    assert note in anvil.review("HEAD", repo=repo).notes
    assert note not in anvil.review("HEAD", repo=repo, config=repo.root / "anvil.toml").notes
    assert note in anvil.loop("HEAD", repo=repo, model="checks").notes
    assert note not in anvil.loop("HEAD", repo=repo, model="checks", config=repo.root / "anvil.toml").notes


def test_staged_target_uses_the_temporary_index_in_a_commit_hook(repo):
    repo.commit({"a.py": "a = 1\n"})
    repo.write(
        {
            "a.py": "a = 1\n<<<<<<< HEAD\n",
            ".git/hooks/pre-commit": f"#!/bin/sh\n'{sys.executable}' -m anvil review staged --fail-on high\n",
        }
    )
    (repo.root / ".git/hooks/pre-commit").chmod(0o755)
    result = subprocess.run(["git", "commit", "-am", "all"], cwd=repo.root, capture_output=True, text=True)
    assert result.returncode == 1 and "a.py:2  conflict-markers" in result.stderr


def test_staged_target_reports_a_merge_conflict(repo, cli):
    repo.commit({"a.py": "a = 1\n"})
    repo.git("checkout", "-qb", "side")
    repo.commit({"a.py": "a = 2\n", "b.py": "b = 1\n"})
    repo.git("checkout", "-q", "main")
    repo.commit({"a.py": "a = 3\n"})
    subprocess.run(["git", "merge", "side"], cwd=repo.root, capture_output=True)
    result = cli("review", "staged", "--repo", repo)
    assert result.status == 2 and "a.py has a merge conflict" in result.err


def test_detected_branch_adds_a_note_about_uncommitted_changes(repo):
    repo.commit({"a.py": "a = 1\n"})
    repo.git("checkout", "-qb", "side")
    repo.commit({"a.py": "a = 2\n"})
    assert not anvil.plan(repo=repo).notes
    repo.write({"a.py": "a = 3\n"})
    assert "`uncommitted`" in anvil.plan(repo=repo).notes[0]


@pytest.mark.parametrize("target", [".", "caf\udce9.py"])
def test_a_file_whose_name_is_not_utf8_has_an_outcome(repo, target):
    repo.commit({"caf\udce9.py": "a = 1\n"})
    assert [c.outcome for c in anvil.review(target, repo=repo).candidates] == ["excluded"]


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ([""], "", "TARGET is empty"),
        (["x" * 300], "", "is not a commit"),
        (["--record", "absent/replies.jsonl"], "", "record: absent/replies.jsonl"),
        ([], 'rules = "~nobody-at-all/rules"', "anvil.toml: rules: not a usable path"),
    ],
)
def test_invalid_target_or_path_is_a_usage_error(repo, cli, arguments, settings, cause):
    repo.commit({"anvil.toml": settings})
    result = cli("review", *arguments, "--repo", repo)
    assert result.status == 2 and cause in result.err


def test_a_target_may_be_a_path_object_and_not_a_number(repo):
    repo.commit({"main/a.py": "a = 1\n", "b.py": "b = 1\n"})
    assert anvil.plan(Path("main"), repo=repo).bundles[0].paths == ["main/a.py"]
    with pytest.raises(anvil.InputError, match="target: 42"):
        anvil.plan(42, repo=repo)


@pytest.mark.parametrize(
    ("link", "link_target"),
    [("review.md", "repo/.env"), ("review.md", "repo/.git/config"), ("loop/fixer.md", "notes.md")],
)
def test_prompt_symlink_to_a_private_file_is_rejected(repo, tmp_path, cli, link, link_target):
    repo.commit({"anvil.toml": 'prompts = "own"'})
    repo.commit({"a.py": "a = 1\n"})
    repo.write({".env": "WORDS=quiet\n", "../notes.md": "quiet\n"})
    (repo.root / "own/loop").mkdir(parents=True)
    (repo.root / "own" / link).symlink_to(tmp_path / link_target)
    result = cli("plan", "HEAD", "--repo", repo, "--show-prompts")
    assert result.status == 2 and "anvil.toml: prompts:" in result.err


def test_flags_override_the_project_which_overrides_the_user(repo, tmp_path, server):
    (tmp_path / "config/anvil").mkdir(parents=True)
    (tmp_path / "config/anvil/anvil.toml").write_text(
        f'models = "{MODEL}"\nmin_severity = "high"\nexclude = "a.py"'
    )
    project = '\ufeffmin_severity = "Low"\r\norientation = "recall-first"\r\nexclude = ["*.toml"]\r\n'
    repo.commit({"anvil.toml": project})
    repo.commit({"other.toml": "a = 1\n", "a.py": "a = 1\n", "b.py": "b = 1\n"})
    run = anvil.review("HEAD", repo=repo, orientation="precision-first")
    assert (run.reviewers, run.policy.min_severity, run.policy.orientation) == (
        (MODEL,),
        "low",
        "precision-first",
    )
    assert [c.path for c in run.candidates if c.outcome == "reviewed"] == ["b.py"]


def test_exclude_and_budget_flags_merge_with_settings(tmp_path, server):
    (tmp_path / "anvil.toml").write_text('exclude = "app.py"\n[budget]\nrequests = 0')
    plan = anvil.plan(input=DIFF, config=tmp_path / "anvil.toml", exclude="other.py", budget={"tokens": 9})
    assert not plan.bundles and (plan.settings.budget.requests, plan.settings.budget.tokens) == (0, 9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("concurency = 2", "concurency: unknown key.*'concurrency'"),
        ("retries = -1", "retries"),
        ("a = b", "not TOML"),
    ],
)
def test_bad_settings_name_the_file_and_the_key(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(anvil.InputError, match=f"mine.toml: {cause}"):
        anvil.plan(input=DIFF, config=tmp_path / "mine.toml")
