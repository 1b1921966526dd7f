"""Fixing loops on real repositories with real test suites."""

import json
import os
import sys
import venv
from itertools import pairwise

import pytest

import anvil
from anvil.fix_loop.api import load_loop_outcome
from anvil.reporting.loop_summary import format_final_summary, format_tuning_advice
from tests.support.loops import (
    CALC_SOURCE,
    MODEL,
    TEST_SOURCE,
    VERIFY_COMMAND,
    Bug,
    ScriptedModel,
    create_project,
    format_advisor_reply,
    get_commit_subjects,
    get_role,
    make_sum_bug,
    run_fix_loop,
)
from tests.support.model_server import ErrorReply, build_verdicts

DOUBLE = Bug("return value * 2", ["return value * 3"], "Doubling is done by the wrong factor.")


def test_the_default_loop_converges_and_commits(repo, server, cli):
    create_project(repo)
    server.script = ScriptedModel(make_sum_bug())
    result = cli("loop", "--repo", repo, "--model", MODEL, "--format", "json")
    run, loop = result.json, result.json["loop"]
    assert (result.status, run["status"], loop["ending"]) == (0, "complete", "converged")
    assert get_commit_subjects(repo) == ["fix(calc): count every value"]
    assert (repo.root / "calc.py").read_text() == CALC_SOURCE.replace("[1:]", "")
    assert repo.git("status", "--porcelain") == "" and len(repo.git("worktree", "list").splitlines()) == 1
    assert [(r["flag"], r["verification"]) for r in loop["rounds"]] == [
        ("material_findings", "passed"),
        ("clean", None),
    ]
    assert "pytest" in loop["verify_cmd"]
    assert [(f["id"], len(f["reviewers"])) for f in run["findings"]] == [("RAV-R1-F001", 3)]
    assert run["usage"]["requests"] == len(server.requests) and run["candidates"][0]["outcome"] == "reviewed"
    assert "RAV-R1-F001" in repo.git("log", "-1", "--format=%b")
    assert load_loop_outcome(repo=repo).loop.ending == "converged"


def test_the_text_output_has_each_round_and_ends_with_the_report_path(repo, server, cli):
    create_project(repo)
    server.script = ScriptedModel(make_sum_bug())
    result = cli(
        "loop",
        f"1 agent, verify with {VERIFY_COMMAND}, report_path: out/r.md",
        "--repo",
        repo,
        "--model",
        MODEL,
    )
    assert "Round 1/3: dispatching 1 openai-chat:scripted on main...HEAD" in result.out
    assert "### Round 1 — material_findings" in result.out and "### Round 2 — clean" in result.out
    assert (
        "- Checks: 1 concern checked, 1 confirmed" in result.out
        and "Converged after round 2 of 3" in result.out
    )
    assert result.out.splitlines()[-1] == "out/r.md"


def test_a_fix_that_breaks_the_tests_is_reverted(repo, server):
    create_project(repo)
    server.script = ScriptedModel(
        Bug(DOUBLE.quote, ["return value * 3", "return value * 4"], DOUBLE.message), make_sum_bug()
    )
    repo.commit({"other.py": "LIMIT = 10 / 0\n"})
    server.script.bugs = (
        server.script.bugs[0],
        Bug("LIMIT = 10 / 0", ["LIMIT = 10"], "Divides by zero.", "other.py"),
    )
    run = run_fix_loop(repo, "exactly 1 round")
    states = {item.finding.path: (item.state, item.cause) for item in run.loop.items}
    assert states == {"calc.py": ("deferred", "failed verification"), "other.py": ("fixed", None)}
    assert (repo.root / "calc.py").read_text() == CALC_SOURCE and "value * 3" not in repo.git(
        "log", "--all", "-p"
    )
    assert sum(get_role(request) == "fix" and "calc.py" in request.user for request in server.requests) == 2


def test_one_retry_can_repair_a_failing_fix(repo, server):
    create_project(repo)
    server.script = ScriptedModel(
        Bug(DOUBLE.quote, ["return value * 3", "return value + value"], DOUBLE.message)
    )
    run = run_fix_loop(repo)
    assert run.loop.ending == "converged" and len(get_commit_subjects(repo)) == 1
    assert "value + value" in (repo.root / "calc.py").read_text()
    assert any("12 != 8" in request.user for request in server.requests)


def test_a_retry_may_not_weaken_the_tests(repo, server):
    create_project(repo)
    model = ScriptedModel(DOUBLE)
    weaken = {"edits": [{"path": "test_calc.py", "quote": "calc.double(4), 8)", "replacement": "8, 8)"}]}
    server.script = ScriptedModel(
        DOUBLE, fix=lambda request: weaken if "now fail" in request.user else model.get_default_reply(request)
    )
    assert (
        run_fix_loop(repo, "exactly 1 round").loop.items[0].cause == "failed verification"
        and get_commit_subjects(repo) == []
    )


@pytest.mark.parametrize(("bug", "commits"), [(make_sum_bug(), 1), (DOUBLE, 0)])
def test_only_new_failures_count(repo, server, bug, commits):
    create_project(repo, {"test_calc.py": TEST_SOURCE + "\n    def test_old(self):\n        self.fail()\n"})
    server.script = ScriptedModel(bug)
    run = run_fix_loop(repo, "1 round")
    assert len(get_commit_subjects(repo)) == commits and len(run.loop.rounds) == 1
    assert run.loop.rounds[0].verification == ("pre-existing failures" if commits else "reverted")


@pytest.mark.parametrize(
    ("quote", "command", "reason"),
    [
        ("def double(value):\n    return value * 2", VERIFY_COMMAND, "the code is still needed"),
        ("def double(value):\n    return value * 2", "none", "a deletion needs a test run"),
        ("result = 0", VERIFY_COMMAND, "fixed in"),
    ],
)
def test_a_deletion_must_pass_the_gate(repo, server, quote, command, reason):
    create_project(repo)
    finding = Bug(quote, message="This is unused, dead code.").finding
    edits = {"subject": "drop it", "edits": [{"path": "calc.py", "quote": quote, "replacement": ""}]}
    server.script = ScriptedModel(review={"findings": [finding]}, fix=edits)
    run = run_fix_loop(repo, "exactly 1 round, target: calc.py", agents=2, verify_cmd=command)
    assert run.loop.items[0].reason.startswith(reason)
    assert get_commit_subjects(repo) == (["refactor(calc): drop it"] if reason == "fixed in" else [])
    assert [get_role(request) for request in server.requests].count("reproduce") == 1


def test_the_tests_import_the_fix_and_not_an_editable_install(repo, server, monkeypatch):
    create_project(repo, {"calc.py": None, "src/calc.py": CALC_SOURCE})
    monkeypatch.setenv("PYTHONPATH", str(repo.root / "src"))
    server.script = ScriptedModel(Bug(DOUBLE.quote, DOUBLE.fixes, DOUBLE.message, "src/calc.py"))
    assert run_fix_loop(repo, "exactly 1 round, target: src").loop.items[0].cause == "failed verification"


FINDER = """import sys
from importlib.util import spec_from_file_location

MAPPING = {{"calc": "{0}/calc"}}


class Finder:
    def find_spec(name, *_):
        return spec_from_file_location(name, MAPPING[name] + ".py") if name in MAPPING else None


sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("install", ["{0}", "import __editable___calc_finder"])
def test_an_editable_install_of_any_directory_resolves_to_the_worktree(repo, server, install):
    create_project(repo, {"calc.py": None, "lib/calc.py": CALC_SOURCE, ".gitignore": ".venv/\n"})
    venv.create(repo.root / ".venv")
    [site], library = repo.root.glob(".venv/lib/*/site-packages"), repo.root / "lib"
    (site / "calc.pth").write_text(install.format(library))
    (site / "__editable___calc_finder.py").write_text(FINDER.format(library))
    server.script = ScriptedModel(Bug(DOUBLE.quote, DOUBLE.fixes, DOUBLE.message, "lib/calc.py"))
    command = f"{repo.root}/.venv/bin/python -m unittest"
    assert (
        "test_double"
        in run_fix_loop(repo, "exactly 1 round, target: lib", verify_cmd=command).loop.items[0].reason
    )
    assert get_commit_subjects(repo) == []


def test_the_projects_sitecustomize_still_runs(repo, server):
    create_project(repo, {"sitecustomize.py": "import sys\n\nsys.customized = True\n"})
    server.script = ScriptedModel(make_sum_bug())
    run = run_fix_loop(repo, verify_cmd=f"{sys.executable} -c 'import sys; sys.customized'")
    assert run.loop.rounds[0].verification == "passed"


@pytest.mark.parametrize("name", ["calc", "@acme/calc"])
def test_a_workspace_package_resolves_to_the_worktree(repo, server, name):
    create_project(
        repo, {"calc.py": None, "packages/calc/calc.py": CALC_SOURCE, ".gitignore": "node_modules/\n"}
    )
    repo.write({"node_modules/@acme/left/index.js": ""})
    link = repo.root / "node_modules" / name
    link.symlink_to(os.path.relpath(repo.root / "packages/calc", link.parent))
    server.script = ScriptedModel(Bug(DOUBLE.quote, DOUBLE.fixes, DOUBLE.message, "packages/calc/calc.py"))
    command = f"test -f node_modules/@acme/left/index.js && PYTHONPATH=node_modules/{name} {VERIFY_COMMAND}"
    run = run_fix_loop(repo, "exactly 1 round, target: packages", verify_cmd=command)
    assert "test_double" in run.loop.items[0].reason and get_commit_subjects(repo) == []


def test_the_tests_get_ignored_files_and_no_keys(repo, server):
    create_project(repo, {".gitignore": "_version.py\nnode_modules/\n.env\n"})
    repo.write({"_version.py": "", "node_modules/left/index.js": "", ".env": "A=1"})
    server.script = ScriptedModel(make_sum_bug())
    command = 'test -f _version.py -a -f node_modules/left/index.js -a ! -e .env -a -z "$OPENAI_API_KEY"'
    run = run_fix_loop(repo, verify_cmd=command)
    assert run.loop.rounds[0].verification == "passed" and run.loop.applied[0].paths == ("calc.py",)
    assert (repo.root / "node_modules/left/index.js").exists()


def test_a_verify_cmd_that_cannot_run_is_an_error(repo, server):
    create_project(repo)
    server.script = ScriptedModel(make_sum_bug())
    with pytest.raises(anvil.InputError, match=r"verify_cmd.*cannot run"):
        run_fix_loop(repo, verify_cmd="no-such-test-runner")
    assert get_commit_subjects(repo) == []


@pytest.mark.parametrize(
    ("replacement", "args", "cause"),
    [
        ("import numpy\n    for value in values:", "", "new dependency"),
        ("import numpy\n    for value in values:", "allow new deps", None),
        ("import math, test_calc\n    for value in values:", "", None),
        ("pass\n" + "    pass\n" * 200 + "    for value in values:", "", "size cap"),
        ("pass\n" + "    pass\n" * 199 + "    for value in values:", "", None),
    ],
    ids=["dependency", "allowed", "known", "201-lines", "200-lines"],
)
def test_dependency_and_size_limits_defer_a_fix(repo, server, replacement, args, cause):
    create_project(repo)
    server.script = ScriptedModel(make_sum_bug(replacement))
    run = run_fix_loop(repo, f"exactly 1 round, {args}", verify_cmd="true")
    assert run.loop.items[0].cause == cause and len(get_commit_subjects(repo)) == (cause is None)


def test_the_severity_gate_lists_and_does_not_fix(repo, server):
    create_project(repo)
    server.script = ScriptedModel(make_sum_bug())
    run = run_fix_loop(repo, "exactly 1 round, fix only critical")
    assert [f.id for f in run.kept] == ["RAV-R1-F001"] and get_commit_subjects(repo) == []


@pytest.mark.parametrize("verdict", ["refuted", "unclear"])
def test_a_veto_alone_never_triggers_a_fix(repo, server, verdict):
    create_project(repo)

    def reply_with_verdict(request):
        return build_verdicts(request, verdict, subject="security")

    server.script = ScriptedModel(make_sum_bug(), verify=reply_with_verdict, reproduce=reply_with_verdict)
    run = run_fix_loop(repo, "exactly 1 round", agents=2)
    assert [f.veto for f in run.kept] == [True] and "fix" not in map(get_role, server.requests)


def test_secrets_survive_a_fix_and_reach_no_model(repo, server):
    key = "ghp_" + "a1B2" * 9
    create_project(repo, {"calc.py": ("\ufeff" + f'TOKEN = "{key}"\n' + CALC_SOURCE).replace("\n", "\r\n")})
    before = (repo.root / "calc.py").read_bytes()
    server.script = ScriptedModel(make_sum_bug())
    run = run_fix_loop(repo)
    assert (repo.root / "calc.py").read_bytes() == before.replace(b"[1:]", b"")
    assert not any(key in request.text for request in server.requests) and key not in run.model_dump_json()


@pytest.mark.parametrize(
    "path", ["../outside.py", "/outside.py", ".git/hooks/pre-commit", ".env", "link/x.py", "out/x.py"]
)
def test_an_edit_to_a_forbidden_path_is_rejected(repo, server, tmp_path, path):
    (tmp_path / "elsewhere").mkdir()
    (repo.root / "link").symlink_to(tmp_path / "elsewhere")
    create_project(repo, {".gitignore": "out/\n"})
    server.script = ScriptedModel(
        make_sum_bug(), fix={"edits": [{"path": path, "quote": "", "replacement": "x = 1\n"}]}
    )
    run = run_fix_loop(repo, "exactly 1 round", verify_cmd="none")
    assert (run.status, run.loop.items[0].cause) == ("partial", "no usable fix")
    assert get_commit_subjects(repo) == [] and not list((tmp_path / "elsewhere").iterdir())


def make_bug_chain():
    """Return a chain of bugs in which each fix introduces the next bug."""
    steps = [f"for value in values[{n}:]:" for n in range(1, 12)]
    return [Bug(old, [new]) for old, new in pairwise(steps)]


def test_the_advisor_stops_a_loop_that_does_not_converge(repo, server):
    create_project(repo)
    server.script = ScriptedModel(
        *make_bug_chain(), advise=format_advisor_reply("stop", "The user must choose.")
    )
    run = run_fix_loop(repo, "5 rounds", verify_cmd="true")
    assert (run.loop.ending, len(run.loop.rounds), len(get_commit_subjects(repo))) == ("stopped", 2, 1)
    [item] = run.loop.items
    assert item.state == "open" and "reopened" in [event.kind for event in item.events]


def test_repeated_advice_is_rejected_and_max_rounds_ends_the_loop(repo, server):
    create_project(repo)
    server.script = ScriptedModel(*make_bug_chain(), advise=format_advisor_reply("continue"))
    run = run_fix_loop(repo, verify_cmd="true")
    assert (run.loop.ending, [r.adaptive for r in run.loop.rounds]) == ("capped", [False, False, False, True])
    assert [bool(r.ruling) for r in run.loop.rounds] == [False, True, False, False]
    assert "repeats earlier advice" in run.loop.problems[0] and run.status == "partial"
    assert (
        format_tuning_advice(run.loop)
        == "small-diff adaptive cap (rounds+1=4) reached; re-run with max_rounds: 5 to continue"
    )
    later = [request for request in server.requests if get_role(request) in ("review", "fix")][-2:]
    assert all("Change the loop's bounds." in request.user for request in later)


def test_a_narrowed_scope_applies_to_later_rounds(repo, server):
    create_project(repo)
    server.script = ScriptedModel(
        DOUBLE, advise=format_advisor_reply("narrow", "Leave doubling be.", "RAV-R1-F001")
    )
    run = run_fix_loop(repo, "5 rounds")
    assert [r.flag for r in run.loop.rounds] == ["material_findings", "material_findings", "clean"]
    assert [item.state for item in run.loop.items] == ["overruled"]


def test_a_reviewer_who_fails_in_an_adaptive_round_stops_its_fixes(repo, server):
    create_project(repo)
    model = ScriptedModel(*make_bug_chain())
    server.script = lambda request: (
        ErrorReply(400) if request.model == "b" and "[2:]" in request.user else model(request)
    )
    run = run_fix_loop(repo, "1 round", model=[MODEL, "openai-chat:b"], agents=2, verify_cmd="true")
    assert (run.status, len(get_commit_subjects(repo))) == (
        "failed",
        1,
    ) and "adaptive round 2" in run.loop.reason


def test_all_reviewers_failing_is_a_failure_with_a_report(repo, server, cli, tmp_path):
    create_project(repo)
    server.script = lambda request: "I see a bug in total, shall I go on?"
    report = tmp_path / "new" / "report.md"
    result = cli("loop", f"report_path: {report}", "--repo", repo, "--model", MODEL, "--model", "checks")
    assert result.status == 3 and "Every reviewer failed in round 1" in result.out
    assert "unstructured findings (parse failed)" in result.out and len(server.requests) == 6
    assert "## Failure" in report.read_text()
    assert json.loads((tmp_path / "new" / "report.md.approval.json").read_text())["event"] == "COMMENT"


@pytest.mark.parametrize("args", ["0 rounds", "target: nowhere", "proof_runner: relative"])
def test_bad_input_leaves_a_report_too(repo, cli, tmp_path, args):
    create_project(repo)
    result = cli("loop", f"{args}, report_path: {tmp_path}/r.md", "--repo", repo, "--model", MODEL)
    assert result.status == 2 and "## Failure" in (tmp_path / "r.md").read_text()


def test_a_rerun_lists_previously_deferred_findings(repo, server):
    create_project(repo)
    server.script = ScriptedModel(DOUBLE)
    first, second = run_fix_loop(repo, "exactly 1 round"), run_fix_loop(repo, "exactly 1 round")
    assert "previous runs" not in format_final_summary(first.loop) and first.id != second.id
    assert "## Deferred from previous runs (still present)\n- RAV-R1-F001" in format_final_summary(
        second.loop
    )


@pytest.mark.parametrize("target", ["HEAD", "last 1 commit", "calc.py"])
def test_the_base_is_constant_while_head_moves(repo, server, target):
    create_project(repo)
    server.script = ScriptedModel(make_sum_bug())
    assert run_fix_loop(repo, target, verify_cmd="true").loop.ending == "converged"
    assert "+def total(values):" in server.requests[-1].user and len(get_commit_subjects(repo)) == 1


def test_an_agent_edits_a_workspace_copy(repo, server, tmp_path):
    create_project(repo)
    script = tmp_path / "agent.py"
    script.write_text(
        "t = open('calc.py').read()\nopen('calc.py', 'w').write(t.replace('[1:]', ''))\nprint('Done.')"
    )
    server.script = ScriptedModel(make_sum_bug())
    run = run_fix_loop(repo, fixer=f"cmd:{sys.executable} -S {script}")
    assert run.loop.ending == "converged" and get_commit_subjects(repo) == [
        "fix(calc): The sum skips its first value"
    ]


def test_ignored_files_that_an_agent_creates_are_not_committed(repo, server, tmp_path):
    create_project(repo, {".gitignore": "*.log\n"})
    server.script = ScriptedModel(make_sum_bug())
    (agent := tmp_path / "agent.sh").write_text(
        "cat > /dev/null; sed 's/\\[1:]//' calc.py > run.log; cp run.log calc.py\n"
        """echo '{"subject": "fix: count all", "edits": []}'\n"""
    )
    assert [plan.paths for plan in run_fix_loop(repo, fixer=f"cmd:/bin/sh {agent}").loop.applied] == [
        ("calc.py",)
    ]
