"""The user's uncommitted work is the same, byte for byte, however a loop ends."""

import os
import signal
import subprocess
import sys
import time

import pytest

import anvil
from tests.support.loops import (
    CALC_SOURCE,
    MODEL,
    Bug,
    ScriptedModel,
    create_project,
    get_commit_subjects,
    get_role,
    make_dirty,
    make_sum_bug,
    read_all_files,
    read_uncommitted_work,
    run_fix_loop,
)


@pytest.fixture
def dirty_repo(repo, server):
    make_dirty(create_project(repo))
    server.script = ScriptedModel(make_sum_bug())
    return repo


def install_hook(repo, body, directory=".git/hooks", name="pre-commit"):
    repo.write({f"{directory}/{name}": f"#!/bin/sh\n{body}\n"})
    (repo.root / directory / name).chmod(0o755)


def test_a_commit_contains_only_the_fix(dirty_repo):
    dirty_repo.git("config", "merge.autoStash", "true")
    dirty_repo.git("config", "branch.feature.mergeOptions", "--no-ff --squash")
    before = read_uncommitted_work(dirty_repo)
    assert run_fix_loop(dirty_repo).loop.ending == "converged"
    assert dirty_repo.git("show", "--name-only", "--format=").split() == ["calc.py"]
    assert read_uncommitted_work(dirty_repo) == before and dirty_repo.git("stash", "list") == ""


def test_a_revert_loses_nothing(dirty_repo, server):
    server.script = ScriptedModel(Bug("return value * 2", ["return value * 3"]))
    before = read_uncommitted_work(dirty_repo)
    assert run_fix_loop(dirty_repo, "exactly 1 round").loop.rounds[0].verification == "reverted"
    assert read_uncommitted_work(dirty_repo) == before and get_commit_subjects(dirty_repo) == []


@pytest.mark.parametrize("directory", [".git/hooks", ".hooks/_"])
def test_a_failing_hook_stops_the_loop_and_is_never_bypassed(dirty_repo, directory):
    install_hook(dirty_repo, "echo lint says no; exit 1", directory)
    if directory != ".git/hooks":
        dirty_repo.git("config", "core.hooksPath", directory)
    before = read_uncommitted_work(dirty_repo)
    run = run_fix_loop(dirty_repo)
    assert run.status == "failed" and "lint says no" in run.loop.reason and len(run.kept) == 1
    assert read_uncommitted_work(dirty_repo) == before and get_commit_subjects(dirty_repo) == []
    [patch] = dirty_repo.root.glob(".anvil/loops/*/RAV-R1-P001.patch")
    dirty_repo.git("apply", "--check", str(patch))


def test_changes_made_by_a_hook_are_tested(dirty_repo):
    install_hook(dirty_repo, "sed -i.bak 's/value \\* 2/value/' calc.py; git add calc.py")
    assert (
        run_fix_loop(dirty_repo, "exactly 1 round").loop.items[0].cause == "failed verification"
        and get_commit_subjects(dirty_repo) == []
    )


@pytest.mark.parametrize("staged", [False, True])
def test_a_file_with_uncommitted_edits_is_not_committed_to(dirty_repo, staged):
    dirty_repo.write({"calc.py": CALC_SOURCE + "# mine\n"})
    if staged:
        dirty_repo.git("add", "calc.py")
    before = read_uncommitted_work(dirty_repo)
    assert run_fix_loop(dirty_repo, "exactly 1 round").loop.items[0].cause == "uncommitted work"
    assert read_uncommitted_work(dirty_repo) == before and get_commit_subjects(dirty_repo) == []


@pytest.mark.parametrize("target", ["uncommitted", "staged", "calc.py"])
def test_fixes_to_uncommitted_work_come_as_a_patch(dirty_repo, target):
    dirty_repo.git("commit", "-q", "-m", "undo", "--allow-empty", "--only")
    dirty_repo.write(
        {
            "calc.py": CALC_SOURCE.replace("result = 0", "result = 0.0"),
            "test_calc.py": "import helper\n",
            "helper.py": "",
        }
    )
    dirty_repo.git("add", "calc.py")
    before, commits = read_uncommitted_work(dirty_repo), dirty_repo.git("rev-list", "--all")
    run = run_fix_loop(dirty_repo, target, verify_cmd=f"{sys.executable} -S test_calc.py")
    assert (run.loop.ending, run.loop.rounds[0].verification) == ("converged", "passed")
    assert read_uncommitted_work(dirty_repo) == before and dirty_repo.git("rev-list", "--all") == commits
    dirty_repo.git("apply", run.loop.place.patch)
    assert (dirty_repo.root / "calc.py").read_text() == CALC_SOURCE.replace("= 0", "= 0.0").replace(
        "[1:]", ""
    )


def run_during_fix(server, action):
    """Call `action`, as the user would act, while the fixer's request is in flight."""
    model = server.script

    def act_then_reply(request):
        if get_role(request) == "fix":
            action()
        return model(request)

    server.script = act_then_reply


def test_an_edit_made_while_the_loop_runs_is_kept(dirty_repo, server):
    run_during_fix(server, lambda: dirty_repo.write({"calc.py": CALC_SOURCE + "# mine\n"}))
    run = run_fix_loop(dirty_repo, "exactly 1 round")
    assert run.loop.items[0].cause == "uncommitted work"
    assert (dirty_repo.root / "calc.py").read_text() == CALC_SOURCE + "# mine\n"


def test_a_branch_that_moves_while_the_loop_runs_is_not_updated(dirty_repo, server):
    run_during_fix(server, lambda: dirty_repo.git("commit", "-q", "-m", "mine"))
    run = run_fix_loop(dirty_repo)
    assert run.status == "failed" and "git cherry-pick" in run.loop.reason
    assert (
        get_commit_subjects(dirty_repo) == ["mine"]
        and run.loop.items[0].state == "open"
        and not run.loop.applied
    )


def test_git_is_never_told_to_force_amend_or_skip_hooks(dirty_repo, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_TRACE", str(tmp_path / "trace"))
    run_fix_loop(dirty_repo)
    lines = (tmp_path / "trace").read_text().splitlines()
    # For `git grep`, `-f` names the pattern file.
    words = {word for line in lines if "built-in: git grep " not in line for word in line.split()}
    assert {"commit", "merge"} <= words
    assert not words & {"--no-verify", "-n", "--amend", "--force", "-f", "stash", "reset", "push", "clean"}


@pytest.mark.parametrize("args", ["review only", "review only, 2 rounds, adversarial: full, uncommitted"])
def test_a_read_only_loop_writes_nothing_outside_the_store(dirty_repo, args):
    before = read_all_files(dirty_repo)
    assert run_fix_loop(dirty_repo, args).status == "complete"
    assert read_all_files(dirty_repo) == before and not os.listdir()


def test_python_is_read_only_by_default(dirty_repo, server):
    before = read_all_files(dirty_repo)
    run = anvil.loop(repo=dirty_repo, model=MODEL)
    assert len(run.kept) == len(run.loop.rounds) == 1 and read_all_files(dirty_repo) == before


def test_a_merge_in_progress_is_rejected(dirty_repo):
    (dirty_repo.root / ".git/MERGE_HEAD").write_text(dirty_repo.git("rev-parse", "main"))
    with pytest.raises(anvil.InputError, match="in progress"):
        run_fix_loop(dirty_repo)


@pytest.mark.parametrize(
    ("signal_number", "during"),
    [
        (signal.SIGINT, "tests"),
        (signal.SIGKILL, "tests"),
        (signal.SIGKILL, "pre-commit"),
        (signal.SIGKILL, "landing"),
    ],
)
def test_a_stopped_loop_loses_nothing_and_resumes(
    dirty_repo, server, tmp_path, cli, monkeypatch, signal_number, during
):
    reached, resume_marker, report = tmp_path / "reached", tmp_path / "go", tmp_path / "report.md"
    wait = f"touch {reached}; for _ in $(seq 600); do test -e {resume_marker} && break; sleep 0.05; done"
    command = f"grep -q '1:' calc.py || {{ {wait}; }}" if during == "tests" else "true"
    if during == "pre-commit":
        install_hook(dirty_repo, wait)
    if during == "landing":  # A smudge filter blocks git while it writes the user's file.
        dirty_repo.write({".git/info/attributes": "calc.py filter=slow\n"})
        dirty_repo.git(
            "config", "filter.slow.smudge", f'test "$(pwd -P)" = {dirty_repo} && {{ {wait}; }}; cat'
        )
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    args = [
        "loop",
        "1 agent",
        "--repo",
        dirty_repo,
        "--model",
        MODEL,
        "--verify-cmd",
        command,
        "--report-path",
        report,
    ]
    before = read_uncommitted_work(dirty_repo)
    process = subprocess.Popen([sys.executable, "-m", "anvil", *map(str, args)], start_new_session=True)
    try:
        while not reached.exists():
            assert process.poll() is None
            time.sleep(0.02)
        assert "Another loop" in cli(*args[:-2]).err
        os.killpg(process.pid, signal_number)
        assert process.wait(30) == (130 if signal_number == signal.SIGINT else -9)
    finally:
        resume_marker.touch()
        process.kill()
    deadline = time.monotonic() + 30
    while during == "landing" and not get_commit_subjects(dirty_repo) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert read_uncommitted_work(dirty_repo) == before and len(get_commit_subjects(dirty_repo)) == (
        during == "landing"
    )
    assert "interrupted" in report.read_text() and "RAV-R1-F001" in report.read_text()

    server.requests.clear()
    result = cli(*args, "--no-clarity")
    assert result.status == 0 and "Resuming" in result.out
    assert [get_role(request) for request in server.requests] == ["review"]
    assert read_uncommitted_work(dirty_repo) == before and len(get_commit_subjects(dirty_repo)) == 1
    assert len(dirty_repo.git("worktree", "list").splitlines()) == 1 and not list(
        tmp_path.glob("anvil-loop-*")
    )
