"""Tests and hooks cannot write to the user's checkout, or read the user's secrets."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.loops import (
    CALC_SOURCE,
    MODEL,
    VERIFY_COMMAND,
    Bug,
    ScriptedModel,
    create_project,
    get_commit_subjects,
    make_sum_bug,
    run_fix_loop,
)

IGNORED = "*.db\n*.link\nnode_modules\nvendor/\n.venv/\ndata/\nlocal.sh\n"


@pytest.fixture
def checkout(repo, server, tmp_path, monkeypatch):
    """A project with one defect to fix, on a machine where bubblewrap cannot start."""
    write_script(tmp_path / "bin/bwrap", "exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    server.script = ScriptedModel(make_sum_bug())
    return create_project(repo, {".gitignore": IGNORED})


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def assert_fix_is_committed(repo, command):
    loop = run_fix_loop(repo, "exactly 1 round", verify_cmd=command).loop
    assert loop.rounds[0].verification == "passed", (loop.reason, loop.items[0].reason)
    assert (
        repo.git("show", "--name-only", "--format=").split() == ["calc.py"]
        and len(get_commit_subjects(repo)) == 1
    )


@pytest.mark.parametrize(
    ("path", "size"),
    [
        ("dev.db", 72 << 20),
        ("state/cache.db", (64 << 20) + 1),
        ("node_modules/left/index.js", 5),
        ("node_modules/@acme/ui/.cache/state", 5),
        ("vendor/acme/log.txt", 5),
    ],
)
def test_tests_write_to_a_copy_of_ignored_files(checkout, path, size):
    checkout.git("reset", "--soft", checkout.commit({"state/README": ""}) + "^")
    checkout.git("commit", "-q", "--amend", "--no-edit")
    checkout.write({path: b"x"})
    os.truncate(checkout.root / path, size)
    assert_fix_is_committed(checkout, f"test -s {path} && printf changed > {path}")
    assert (checkout.root / path).stat().st_size == size


@pytest.mark.parametrize(
    ("link", "target", "written_path"),
    [
        ("node_modules/app", "{root}/data", "node_modules/app/rows"),
        ("node_modules/pkg/rows", "../../data/rows", "node_modules/pkg/rows"),
        ("node_modules", "{root}/data", "node_modules/rows"),
        ("node_modules/up", "../..", "node_modules/up/repo/data/rows"),
        ("tracked", "{root}/data/rows", "tracked"),
        ("tracked", "{root}", "tracked/data/rows"),
    ],
)
def test_symbolic_links_do_not_resolve_to_the_checkout(checkout, link, target, written_path):
    checkout.write({"data/rows": "original"})
    (checkout.root / link).parent.mkdir(parents=True, exist_ok=True)
    (checkout.root / link).symlink_to(target.format(root=checkout.root))
    checkout.git("add", "-A")
    checkout.git("commit", "-q", "--amend", "--no-edit")
    assert_fix_is_committed(checkout, f"mkdir -p data && echo changed > {written_path}")
    assert (checkout.root / "data/rows").read_text() == "original"


@pytest.mark.parametrize("source", ["command", "variable", "ignored script", "tracked script"])
def test_absolute_paths_of_the_checkout_are_redirected(checkout, monkeypatch, source):
    command = f"echo changed > {checkout}/dev.db"
    checkout.write({"dev.db": "original", "local.sh": command, "reset.sh": command})
    checkout.git("add", "-A")
    checkout.git("commit", "-q", "--amend", "--no-edit")
    if source == "variable":
        monkeypatch.setenv("PYTHONPATH", str(checkout))
        command = 'echo changed > "${PYTHONPATH##*:}/dev.db"'
    elif source != "command":
        command = "sh local.sh" if source == "ignored script" else "sh reset.sh"
    assert_fix_is_committed(checkout, command)
    assert (checkout.root / "dev.db").read_text() == "original"


@pytest.mark.parametrize(
    ("name", "ignore_files", "launcher"),
    [
        (".venv", (), ".venv/bin/tool"),
        (".venv", (), "{root}/.venv/bin/tool"),
        ("env", ("git",), "tool"),
        ("unignored", (), "{root}/unignored/bin/tool"),
    ],
)
def test_a_virtual_environment_is_copied(checkout, monkeypatch, name, ignore_files, launcher):
    environment = checkout.root / name
    venv.create(environment, symlinks=True, scm_ignore_files=ignore_files)
    (tool := environment / "bin/tool").write_text(
        f"#!{environment}/bin/python\nimport sys\nopen(sys.prefix + '/installed', 'w').close()\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    assert_fix_is_committed(checkout, launcher.format(root=checkout.root))
    assert not (environment / "installed").exists()


@pytest.mark.parametrize("runner", ["test", "hook"])
def test_git_commands_do_not_reach_the_users_repository(checkout, runner):
    checkout.git("tag", "v1")
    command = "git describe --tags && git config demo.key value"
    command += " && git branch -f unwanted && git tag -f v1 main"
    if runner == "hook":
        write_script(checkout.root / ".git/hooks/pre-commit", f'{command} && touch "$0.log"')
    tag = checkout.git("rev-parse", "v1")
    assert_fix_is_committed(checkout, command if runner == "test" else "true")
    assert checkout.git("rev-parse", "v1") == tag and "unwanted" not in checkout.git("branch")
    assert "demo.key" not in checkout.git("config", "--list")
    assert not (checkout.root / ".git/hooks/pre-commit.log").exists()


def test_a_commit_made_by_the_tests_is_discarded(checkout):
    assert_fix_is_committed(checkout, "git commit -q --allow-empty -m unwanted")


def test_a_hook_that_is_a_link_still_runs(checkout):
    write_script(checkout.root / "local.sh", "echo rejected by the hook; exit 1")
    (checkout.root / ".git/hooks").mkdir(exist_ok=True)
    (checkout.root / ".git/hooks/pre-commit").symlink_to("../../local.sh")
    assert (
        "rejected by the hook" in run_fix_loop(checkout).loop.reason and get_commit_subjects(checkout) == []
    )


def test_bubblewrap_mounts_the_checkout_read_only(repo, server):
    if not shutil.which("bwrap") or subprocess.run(["bwrap", "--dev-bind", "/", "/", "true"]).returncode:
        pytest.skip("bubblewrap cannot run here")
    server.script = ScriptedModel(make_sum_bug())
    create_project(repo)
    assert_fix_is_committed(
        repo, f"cd {repo.root.parent}; touch repo/unwanted repo/.git/unwanted; test -d repo"
    )
    assert not list(repo.root.rglob("unwanted"))


@pytest.mark.parametrize("runner", ["test", "hook"])
def test_the_environment_is_an_allow_list(checkout, tmp_path, monkeypatch, runner):
    names = ["SECRET_KEY", "PGPASSWORD", "OPENAI_KEY", "SSH_PRIVATE_KEY", "DATABASE_URL", "SENTRY_DSN"]
    for name in names:
        monkeypatch.setenv(name, "private-value")
    monkeypatch.setenv("GOPROXY", "https://user:private-value@localhost")
    command = f"env > {tmp_path}/environment"
    if runner == "hook":
        write_script(checkout.root / ".git/hooks/pre-commit", command)
    assert_fix_is_committed(checkout, command if runner == "test" else "true")
    output = (tmp_path / "environment").read_text()
    assert "private-value" not in output and "PATH=" in output


def test_the_user_extends_the_allow_list(checkout, cli, monkeypatch):
    for name in ("APP_MODE", "PGPASSWORD", "OTHER"):
        monkeypatch.setenv(name, "set")
    command = 'test "$APP_MODE,$PGPASSWORD,$OTHER" = set,set,'
    args = "exactly 1 round, 1 agent, verify_env: APP_* PGPASSWORD"
    result = cli("loop", args, "--verify-cmd", command, "--repo", checkout, "--model", MODEL)
    assert "— passed" in result.out and len(get_commit_subjects(checkout)) == 1


def test_safe_directory_from_the_environment_is_honoured(checkout, monkeypatch):
    variables = {"COUNT": "1", "KEY_0": "safe.directory", "VALUE_0": "*"}
    for name, value in variables.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    assert_fix_is_committed(checkout, VERIFY_COMMAND)


def test_a_linked_worktree_is_fixed_through_the_shared_hooks(checkout, tmp_path):
    write_script(checkout.root / ".git/hooks/commit-msg", 'echo Checked-by: hook >> "$1"')
    checkout.git("worktree", "add", "-q", "-b", "linked", tmp_path / "linked")
    assert run_fix_loop(tmp_path / "linked").loop.ending == "converged"
    assert "Checked-by: hook" in checkout.git("log", "-1", "linked") and get_commit_subjects(checkout) == []


@pytest.mark.parametrize("target", ["branch", "."])
def test_encrypted_files_reach_no_model_or_test(checkout, server, tmp_path, target):
    checkout.git("config", "filter.vault.clean", "base64")
    checkout.git("config", "filter.vault.smudge", "base64 -d")
    checkout.commit({".gitattributes": "private/** filter=vault\n", "private/pay.txt": "violet otter\n"})
    (agent := tmp_path / "agent.py").write_text(
        f"import os\nos.system('grep -r \"\" . > {tmp_path}/fixer-input')\n"
        "text = open('calc.py').read()\nopen('calc.py', 'w').write(text.replace('[1:]', ''))\nprint('Done.')"
    )
    command = f"cat private/pay.txt > {tmp_path}/test-input"
    assert run_fix_loop(
        checkout, target, verify_cmd=command, fixer=f"cmd:{sys.executable} -S {agent}"
    ).loop.applied
    texts = [request.text for request in server.requests]
    texts += [(tmp_path / name).read_text() for name in ("fixer-input", "test-input")]
    assert not any("violet otter" in text for text in texts)
    assert (checkout.root / "private/pay.txt").read_text() == "violet otter\n"


def test_upstream_commits_are_not_fixed(repo, server):
    repo.commit({"README": "demo\n"})
    repo.git("checkout", "-q", "-b", "feature")
    upstream = repo.commit({"theirs.py": "LIMIT = 10 / 0\n"})
    repo.git("remote", "add", "origin", "../upstream")
    repo.git("update-ref", "refs/remotes/origin/main", upstream)
    repo.git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/main")
    repo.commit({"calc.py": CALC_SOURCE})
    server.script = ScriptedModel(
        make_sum_bug(), Bug("LIMIT = 10 / 0", ["LIMIT = 1"], "Divides by zero.", "theirs.py")
    )
    assert [plan.paths for plan in run_fix_loop(repo, verify_cmd="true").loop.applied] == [("calc.py",)]
