"""Edge cases: a failed role, an unusual repository, an interrupt, a running event loop."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise

import pytest

import anvil
from anvil.reporting.loop_summary import format_transcript, format_tuning_advice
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
    run_read_only_loop,
)
from tests.support.model_server import ErrorReply, build_verdicts
from tests.support.repos import Repo

PROSE = "I think that the sum in calc.py is wrong."


@pytest.mark.parametrize("failing", ["author", "reproduce"])
def test_a_failed_reproduction_fixes_nothing(repo, server, failing):
    server.script = ScriptedModel(make_sum_bug(), **{failing: ErrorReply(400)})
    run = run_fix_loop(create_project(repo), "exactly 1 round")
    assert run.status == "partial" and get_commit_subjects(repo) == []
    assert "We set this aside because the verification check could not be completed" in format_transcript(
        run.loop
    )


def test_skipped_reproduction_is_reported_and_defers_a_single_reviewer_finding(repo, server):
    server.script = ScriptedModel(make_sum_bug())
    output = format_transcript(
        run_read_only_loop(create_project(repo), "skip reproduction", preset="readonly").loop
    )
    assert "- Checks: off" in output and "We set this aside because the needed check was not run" in output
    assert "commit_mode=none [pin]" in output and "author" not in map(get_role, server.requests)


def test_an_unparsed_reply_is_reported_in_a_requested_round_and_fails_an_adaptive_one(repo, server):
    model, models = ScriptedModel(make_sum_bug()), [MODEL, "openai-chat:b"]
    server.script = lambda request: PROSE if request.model == "b" else model(request)
    output = format_transcript(run_read_only_loop(create_project(repo), model=models, agents=2).loop)
    assert "unstructured findings (parse failed)" in output and f"- openai-chat:b: {PROSE}" in output

    server.script = lambda request: (
        PROSE if request.model == "b" and "closure" in request.user else model(request)
    )
    run = run_fix_loop(repo, "1 round", model=models, agents=2)
    assert run.status == "failed" and "adaptive round 2" in run.loop.reason


def test_conflicting_findings_are_both_reported(repo, server):
    models = {
        "a": ScriptedModel(make_sum_bug()),
        "b": ScriptedModel(make_sum_bug(message="This loop is dead code.")),
    }
    server.script = lambda request: models[request.model](request)
    run = run_read_only_loop(create_project(repo), model=["openai-chat:a", "openai-chat:b"], agents=2)
    assert len(run.kept) == 2
    assert (
        "RAV-R1-F001 (openai-chat:a) fixes what RAV-R1-F002 (openai-chat:b) would delete"
        in format_transcript(run.loop)
    )


def test_disagreement_depends_on_verdicts_and_not_on_reason_text(repo, server):
    verdict_values = ["confirmed", "refuted"]
    server.script = ScriptedModel(
        make_sum_bug(), verify=lambda request: build_verdicts(request, verdict_values.pop())
    )
    assert "was both confirmed and refuted" in format_transcript(
        run_read_only_loop(create_project(repo), agents=2).loop
    )
    server.script = ScriptedModel(
        make_sum_bug(), verify=lambda request: build_verdicts(request, reason="It is total / count.")
    )
    assert run_read_only_loop(repo, agents=2, model="openai-chat:other").loop.rounds[0].disagreements == ()


def test_adaptive_rounds_stop_at_max_rounds_with_tuning_advice(repo, server):
    steps = [f"for value in values[{n}:]:" for n in range(1, 6)]
    bugs = [Bug(old, [new], f"Step {n}.") for n, (old, new) in enumerate(pairwise(steps))]
    server.script, output = ScriptedModel(*bugs), []
    loop = run_fix_loop(create_project(repo), "advisor: none", progress=output.append).loop
    assert f"Round 4 (adaptive; requested 3, max 4): dispatching 1 {MODEL} on main...HEAD …" in output
    assert (loop.ending, len(get_commit_subjects(repo))) == ("capped", 4)
    assert "RAV-R1-P001: fix(calc): count every value" in output
    assert (
        format_tuning_advice(loop)
        == "small-diff adaptive cap (rounds+1=4) reached; re-run with max_rounds: 5 to continue"
    )


def test_a_fix_elsewhere_in_the_file_does_not_reopen_an_overruled_finding(repo, server):
    repeated_bug = Bug("return value * 2", message="Exposed: doubling may overflow.")
    steps = make_sum_bug("for value in values[1:]:  # 1", "for value in values:")

    def reply_with_findings(request):
        return {"findings": [repeated_bug.finding, *[steps.finding] * ("values[1:]" in request.user)]}

    server.script = ScriptedModel(
        steps,
        review=reply_with_findings,
        advise=format_advisor_reply("narrow", "Only the sum.", "RAV-R1-F001"),
    )
    loop = run_fix_loop(create_project(repo), "4 rounds").loop
    assert (loop.ending, [item.state for item in loop.items]) == ("converged", ["overruled", "fixed"])


def test_no_fix_is_committed_while_the_tests_cannot_start(repo, server):
    server.script = ScriptedModel(Bug("return value * 2", ["return value * 3"]))
    [item] = run_fix_loop(
        create_project(repo, {"test_calc.py": "import built\n" + TEST_SOURCE}), "exactly 1 round"
    ).loop.items
    assert "do not start in a fresh checkout" in item.reason and "'built'" in item.reason
    assert get_commit_subjects(repo) == []


def test_a_fix_may_not_pass_by_dropping_the_test_that_it_breaks(repo, server):
    edits = [
        {"path": "calc.py", "quote": "return value * 2", "replacement": "return value * 3"},
        {"path": "test_calc.py", "quote": "def test_double(self):", "replacement": "def double(self):"},
    ]
    server.script = ScriptedModel(make_sum_bug(), fix={"subject": "fix: it", "edits": edits})
    tests = TEST_SOURCE + "\n    def test_nothing(self):\n        self.assertEqual(calc.total([]), 0)\n"
    [item] = run_fix_loop(create_project(repo, {"test_calc.py": tests}), "exactly 1 round").loop.items
    assert "fewer tests pass" in item.reason and get_commit_subjects(repo) == []


def test_a_reverted_fix_is_cached_and_triggers_fail_on(repo, server, cli):
    server.script = ScriptedModel(Bug("return value * 2", ["return value * 3"]))
    slow = f"{VERIFY_COMMAND}; status=$?; echo finished in $$ms; exit $status"
    command = (
        "loop",
        "exactly 1 round",
        "--repo",
        create_project(repo),
        "--model",
        MODEL,
        "--verify-cmd",
        slow,
    )
    assert cli(*command, "--fail-on", "high").status == 1
    server.requests.clear()
    assert cli(*command, "--fail-on", "critical").status == 0 and not server.requests


def test_submodules_are_available_to_tests(repo, server, tmp_path):
    Repo(tmp_path / "library").commit({"factor.py": ""})
    create_project(repo).git("-c", "protocol.file.allow=always", "submodule", "add", tmp_path / "library")
    repo.commit({"test_calc.py": "import library.factor\n" + TEST_SOURCE})
    server.script = ScriptedModel(make_sum_bug())
    assert run_fix_loop(repo).loop.rounds[0].verification == "passed"
    assert repo.git("show", "--name-only", "--format=").split() == ["calc.py"]


def test_a_patch_without_a_test_command_is_reported_as_untested(repo, server):
    server.script = ScriptedModel(make_sum_bug())
    create_project(repo, {"test_calc.py": None}).write(
        {"notes.txt": "two\n", "calc.py": CALC_SOURCE + "# edit\n"}
    )
    loop = run_fix_loop(repo, "calc.py", verify_cmd=None).loop
    assert "fixes are not tested" in loop.warnings[0] and loop.rounds[0].verification == "none detected"
    assert loop.place.patch and get_commit_subjects(repo) == []


def test_unquoted_arguments_and_a_directory_as_report_path_are_rejected(repo, server, cli, tmp_path):
    options = ("--repo", create_project(repo), "--model", MODEL)
    assert cli("loop", "review", "only", *options).status == 2
    assert "is a directory" in cli("loop", "--report-path", tmp_path / "cwd", *options).err
    assert not server.requests and not list(tmp_path.glob("cwd.*"))


@pytest.mark.parametrize("during", ["verify", "author", "reproduce", "fix", "advise", "challenge"])
def test_resuming_after_an_interrupt_in_any_step_gives_the_same_result(repo, server, tmp_path, during):
    model = ScriptedModel(
        make_sum_bug("for value in values[1:]:  # 1", "for value in values:"),
        advise=format_advisor_reply("continue"),
    )
    options = (
        {"preset": "readonly", "adversarial": "challenge"} if during == "challenge" else {"preset": "engine"}
    )
    options |= {"model": MODEL, "agents": 1, "verify_cmd": "true"}
    server.script = model
    uninterrupted = anvil.loop(repo=create_project(Repo(tmp_path / "reference")), **options).loop
    expected_roles = [get_role(request) for request in server.requests]

    async def run_until_cancelled():
        task, running = asyncio.current_task(), asyncio.get_running_loop()

        async def cancel_task():
            task.cancel()

        def reply_and_cancel(request):
            if get_role(request) == during:
                asyncio.run_coroutine_threadsafe(cancel_task(), running).result()
            return model(request)

        server.script = reply_and_cancel
        with suppress(asyncio.CancelledError):
            await anvil.aloop(repo=create_project(repo), **options)

    asyncio.run(run_until_cancelled())
    stopped = anvil.load_loop(repo=repo)
    assert stopped.loop.ending == "interrupted" and stopped.status != "complete"
    server.script = model
    server.requests.clear()
    resumed = anvil.loop(repo=repo, **options).loop
    assert [get_role(request) for request in server.requests] == expected_roles[
        expected_roles.index(during) :
    ]
    assert (resumed.id, resumed.ending, resumed.status) == (stopped.id, uninterrupted.ending, "complete")
    assert [item.events for item in resumed.items] == [item.events for item in uninterrupted.items]


def test_an_interrupt_reaches_a_loop_inside_a_running_event_loop(repo, server, tmp_path):
    """As in Jupyter, the loop runs in a separate thread and polars has installed a SIGINT handler."""
    server.script = ScriptedModel(make_sum_bug())
    interrupting = f"grep -q '1:' calc.py || {{ kill -INT %d; sleep 20; touch {tmp_path}/late; }}"
    cell_source = f"""import asyncio, os, anvil, polars
async def cell():
    anvil.loop(model={MODEL!r}, agents=1, commit_mode="per_fix", verify_cmd={interrupting!r} % os.getpid())
asyncio.new_event_loop().run_until_complete(cell())"""
    process = subprocess.run(
        [sys.executable, "-c", cell_source], cwd=create_project(repo), capture_output=True, text=True
    )
    assert "KeyboardInterrupt" in process.stderr and not (tmp_path / "late").exists()
    assert get_commit_subjects(repo) == [] and len(repo.git("worktree", "list").splitlines()) == 1


def test_loop_fixes_and_renders_inside_a_running_event_loop(repo, server):
    server.script = ScriptedModel(make_sum_bug(message="The sum skips <b>its</b> first value."))

    async def run_cell():
        return run_fix_loop(create_project(repo))

    run = asyncio.run(run_cell())
    assert (repo.root / "calc.py").read_text() == CALC_SOURCE.replace("[1:]", "")
    assert (
        "Converged" in repr(run) and "round 1: fixed" in (page := run._repr_html_()) and "<b>its" not in page
    )
    assert run.frame("rounds").select("opened", "fixed", "standing").rows() == [(1, 1, 0), (0, 0, 0)]
    assert run.frame("events")["kind"].to_list() == ["raised", "open", "fixed"]
    assert run.frame("seats")["raised"].to_list() == [1, 0] and len(run.frame("findings")) == 1
    with pytest.raises(anvil.InputError, match="load_run"):
        run.decide(min_severity="low")
