"""Read-only rounds: targets, lenses, earlier feedback, probes and adversaries."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading

import pytest

import anvil
from anvil.fix_loop.api import LoopHooks, run_loop
from anvil.fix_loop.progress import format_adversary_summary
from anvil.fix_loop.records import PriorFeedback, PullRequestContext
from tests.support.loops import (
    MODEL,
    Bug,
    ScriptedModel,
    create_project,
    get_role,
    make_sum_bug,
    run_read_only_loop,
)
from tests.support.model_server import ErrorReply, build_verdicts
from tests.support.repos import build_new_files_diff


@pytest.fixture
def buggy_repo(repo, server):
    server.script = ScriptedModel(make_sum_bug(extra={"fix": "Start at 0."}))
    return create_project(repo)


def test_eight_reviewers_run_concurrently_each_with_a_lens(buggy_repo, server):
    barrier, model = threading.Barrier(8, timeout=30), server.script
    server.script = lambda request: (get_role(request) == "review" and barrier.wait(), model(request))[1]
    run = run_read_only_loop(buggy_repo, "focus: overflow", agents=8)
    prompts = [request.user for request in server.requests if get_role(request) == "review"]
    assert run.status == "complete" and len(run.findings[0].reviewers) == 8
    assert sum("- blast radius:" in text for text in prompts) == 2 and all(
        "- overflow" in text for text in prompts
    )


def test_each_round_is_a_new_sample_and_a_rerun_is_cached(buggy_repo, server):
    first, second = run_read_only_loop(buggy_repo, "2 rounds"), run_read_only_loop(buggy_repo, "2 rounds")
    assert [get_role(request) for request in server.requests].count("review") == 2
    assert second.usage.requests == 0 and second.findings == first.findings
    assert anvil.load_run(first.loop.rounds[1].run, repo=buggy_repo).findings


def test_one_failed_reviewer_does_not_stop_a_requested_round(buggy_repo, server):
    model = server.script
    server.script = lambda request: ErrorReply(400) if request.model == "b" else model(request)
    run = run_read_only_loop(buggy_repo, model=[MODEL, "openai-chat:b"], agents=2)
    assert (run.status, [slot.outcome for slot in run.loop.rounds[0].seats], len(run.kept)) == (
        "partial",
        ["reviewed", "failed"],
        1,
    )


def test_roles_use_their_configured_models(buggy_repo, server):
    run_read_only_loop(
        buggy_repo,
        "adversarial: challenge, reproducer: openai-chat:r, adversary: openai-chat:a",
        verifier="openai-chat:v",
    )
    expected = {"review": "scripted", "verify": "v", "author": "r", "reproduce": "r", "challenge": "a"}
    assert {get_role(request): request.model for request in server.requests} == expected


def test_a_budget_applies_to_all_steps(buggy_repo, server):
    run = run_read_only_loop(buggy_repo, budget={"requests": 3})
    assert (run.status, len(server.requests), run.findings[0].disposition) == ("partial", 3, "deferred")


def test_a_template_can_be_replaced(buggy_repo, server, tmp_path):
    (tmp_path / "prompts/loop").mkdir(parents=True)
    (tmp_path / "prompts/loop/brief.md").write_text("Mind {{ lenses[0] }}.")
    run_read_only_loop(buggy_repo, prompts=tmp_path / "prompts")
    assert server.requests[0].user.endswith("Mind correctness.")


def test_nothing_to_review_and_a_missing_agent_are_refused(repo, cli, monkeypatch, tmp_path):
    repo.commit({"a.py": "x = 1\n"})
    result = cli("loop", "--repo", repo, "--model", MODEL)
    assert result.status == 2 and "No target detected — nothing to review." in result.err
    monkeypatch.setenv("CODEX_BIN", str(tmp_path / "absent"))
    result = cli("loop", "1 agent", "--repo", repo)
    assert result.status == 2 and "The agent codex was not found" in result.err


@pytest.mark.parametrize("args", [["main", "--model", MODEL], ["--model", "checks"]])
def test_an_unfixable_target_forces_a_read_only_loop(buggy_repo, cli, args):
    result = cli("loop", *(["--target"] if args[0] == "main" else []), *args, "--repo", buggy_repo)
    assert result.status == 0 and "forcing commit_mode=none" in result.out and "0 (review-only)" in result.out


def test_a_huge_diff_is_reviewed_with_a_warning(server):
    run = anvil.loop(input=build_new_files_diff({"a.py": "x\n" * 5001}), model=MODEL, agents=1)
    assert "5,001 changed lines" in run.notes[0] and "very large" in server.requests[0].user


def test_prior_feedback_is_checked_against_the_code(buggy_repo, server):
    answers = {
        "The sum": ("confirmed", None),
        "Floats": ("refuted", "explained"),
        "Typo": ("refuted", None),
        "Slow": ("unclear", None),
    }
    prior = [
        PriorFeedback(text=text, status="open", path="calc.py", replies=("By design.",)) for text in answers
    ]
    prior[0] = prior[0].with_changes(
        id="RAV-RUN1-R2-F007", status="resolved", text="The sum skips its first value."
    )

    class FeedbackHost(LoopHooks):
        async def load_context(self, loop, review_input, repo):
            return PullRequestContext(run_ordinal=3, scope="Add totals", prior=prior)

    replies = [
        {"finding": n, "verdict": v, "cause": cause} for n, (v, cause) in enumerate(answers.values(), 1)
    ]
    server.script = ScriptedModel(
        make_sum_bug(), Bug("result = 0", message="Wrong start."), recall={"verdicts": replies}
    )
    run = asyncio.run(run_loop(hooks=FeedbackHost(), repo=buggy_repo, model=MODEL, agents=1))
    expected_statuses = ["resolved-but-still-present", "author-explanation-accepted", "fixed", "not-checked"]
    assert [entry.standing for entry in run.loop.context.prior] == expected_statuses
    assert {f.id for f in run.findings} == {"RAV-RUN1-R2-F007", "RAV-RUN3-R1-F001"}
    assert all(
        text in server.requests[1].user
        for text in ("Add totals", "RAV-RUN1-R2-F007 [resolved]", "By design.")
    )


def script_probe(server, source, name="probe.py"):
    probe = {"name": name, "source": source, "command": ["python", f"/proof/{name}"]}
    server.script = ScriptedModel(make_sum_bug(), author=lambda request: build_verdicts(request, probe=probe))


def get_reproduction_prompt(server):
    return next(request.user for request in server.requests if get_role(request) == "reproduce")


@pytest.fixture
def proof_runner(tmp_path):
    if (
        not shutil.which("bwrap")
        or subprocess.run(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]).returncode
    ):
        pytest.skip("bubblewrap is not installed, or may not make namespaces here")
    path = tmp_path / "runner"
    path.write_text(
        f"#!{sys.executable}\nimport sys\nfrom anvil.fix_loop.sandbox import main\nsys.exit(main())\n"
    )
    path.chmod(0o755)
    return path


def test_without_a_runner_a_probe_is_kept_and_not_run(buggy_repo, server, tmp_path):
    script_probe(server, f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert (
        run_read_only_loop(buggy_repo).kept
        and "no proof runner" in get_reproduction_prompt(server)
        and not (tmp_path / "ran").exists()
    )
    assert len(list(buggy_repo.root.glob(".anvil/loops/*/proofs-1/RAV-R1-F001/probe.py"))) == 1


def test_a_probe_runs_on_a_temporary_snapshot_with_no_network(buggy_repo, server, proof_runner):
    buggy_repo.commit({".env": "A=1"})
    port = int(server.url.rpartition(":")[2])
    source = f"""import calc, os, socket
open("calc.py", "w").close()
print([calc.total([5, 1]), socket.socket().connect_ex(("127.0.0.1", {port})) != 0])
print([os.path.exists(p) for p in (".env", {str(buggy_repo)!r})], os.environ.get("OPENAI_API_KEY"))"""
    script_probe(server, source)
    assert run_read_only_loop(buggy_repo, proof_runner=proof_runner).status == "complete"
    assert "status 0. Its output:\n[1, True]\n[False, False] None" in get_reproduction_prompt(server)
    assert buggy_repo.git("status", "--porcelain") == ""


def test_a_rejected_probe_and_a_failed_runner_prove_nothing(buggy_repo, server, tmp_path):
    (broken := tmp_path / "runner").write_text("#!/bin/sh\nexit 125\n")
    broken.chmod(0o755)
    script_probe(server, "print(1)", "../probe.py")
    run_read_only_loop(buggy_repo, proof_runner=broken)
    [manifest] = buggy_repo.root.glob(".anvil/loops/*/proofs-1/*/manifest.json")
    assert (
        "rejected and not run" in get_reproduction_prompt(server)
        and json.loads(manifest.read_text())["source"] == "print(1)"
    )
    server.requests.clear()
    script_probe(server, "print(1)")
    assert run_read_only_loop(buggy_repo, proof_runner=broken, store=tmp_path / "other").status == "partial"
    assert "shows nothing either way" in get_reproduction_prompt(server)


@pytest.mark.parametrize(
    ("path", "message"),
    [("runner", "relative"), ("{}/repo/run", "worktree"), ("{}/link", "worktree"), ("{}/text", "executable")],
)
def test_an_untrusted_runner_is_rejected_before_any_request(buggy_repo, server, tmp_path, path, message):
    (buggy_repo.root / "run").touch(0o755)
    (tmp_path / "link").symlink_to(buggy_repo.root / "run")
    (tmp_path / "text").touch()
    with pytest.raises(anvil.InputError, match=message):
        run_read_only_loop(buggy_repo, proof_runner=path.format(tmp_path))
    assert not server.requests


@pytest.mark.parametrize(
    ("snapshot", "proof", "program", "message"),
    [
        ("repo", "proof", "true", "is a checkout"),
        (".", "proof", "true", "neither inside the other"),
        ("cwd", "proof", "absent", "has no program absent"),
    ],
)
def test_the_reference_runner_refuses_what_it_cannot_isolate(
    proof_runner, repo, tmp_path, snapshot, proof, program, message
):
    (tmp_path / "proof").mkdir()
    result = subprocess.run(
        [proof_runner, snapshot, proof, "--", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 125 and message in result.stderr


def script_adversaries(server, auditor, breaker, plan=None):
    """Script the auditor's and the breaker's verdicts on the finding, and one shared verdict on the plan."""

    def reply_as_adversary(request):
        verdict = auditor if "false-positive" in request.system else breaker
        if verdict is None:
            return ErrorReply(400)
        return {"verdicts": [{"finding": n, **entry} for n, entry in enumerate([verdict, plan or UPHOLD], 1)]}

    server.script.scripts["challenge"] = reply_as_adversary


UPHOLD, DOUBT = {"verdict": "uphold"}, {"verdict": "drop", "reason": "Seems unlikely."}
DROP = {"verdict": "drop", "reason": "The first is a header.", "evidence": "calc.py:5"}
DEFER, MODIFY = DROP | {"verdict": "defer"}, {"verdict": "modify", "fix": "Use sum()."}


@pytest.mark.parametrize(
    ("verdicts", "policy", "expected"),
    [
        ((UPHOLD, UPHOLD), "defer", ("open", False, "Start at 0.", "proposed")),
        ((DOUBT, DOUBT), "defer", ("open", False, "Start at 0.", "proposed")),
        ((UPHOLD, MODIFY), "defer", ("open", False, "Use sum().", "proposed")),
        ((DROP, DROP), "defer", ("dropped", False, "Start at 0.", "dropped")),
        ((DROP, DEFER), "comment", ("deferred", False, "Start at 0.", "dropped")),
        ((DROP, UPHOLD), "defer", ("deferred", True, "Start at 0.", "dropped")),
        ((DROP, UPHOLD), "comment", ("open", True, "Start at 0.", "proposed")),
        ((UPHOLD, UPHOLD, DROP), "defer", ("open", False, None, "dropped")),
        ((UPHOLD, UPHOLD, MODIFY), "defer", ("open", False, "Use sum().", "proposed")),
    ],
)
def test_adversary_verdicts_update_findings_and_plans(buggy_repo, server, verdicts, policy, expected):
    script_adversaries(server, *verdicts)
    loop = run_read_only_loop(buggy_repo, adversarial="targeted", disagreement_policy=policy).loop
    [item], [plan] = loop.items, loop.plans
    assert (item.state, item.disputed, item.finding.fix, plan.state) == expected


@pytest.mark.parametrize(
    ("mode", "request_count"),
    [("off", 0), ("challenge", 1), ("auto", 2), ("targeted", 2), ("full", 3), ("strict", 3)],
)
def test_each_mode_has_its_adversaries(buggy_repo, server, mode, request_count):
    run = run_read_only_loop(buggy_repo, adversarial=mode, adversarial_rounds=2)
    assert [get_role(request) for request in server.requests].count("challenge") == request_count and len(
        run.kept
    ) == 1


@pytest.mark.parametrize(("directory", "mode"), [("src", "full"), ("generated", "off")])
def test_generated_lines_alone_call_no_adversary(server, directory, mode):
    run = anvil.loop(
        "adversarial: auto",
        input=build_new_files_diff({f"{directory}/a.py": "x\n" * 5001}),
        model=MODEL,
        agents=1,
    )
    assert run.loop.challenge.mode == mode


def test_a_deletion_adds_the_deletion_skeptic_role(buggy_repo, server):
    server.script = ScriptedModel(Bug("result = 0", message="This line is redundant."))
    roles = run_read_only_loop(buggy_repo, adversarial="targeted").loop.challenge.roles
    assert roles == ("false-positive-scope-auditor", "fix-plan-breaker + deletion-skeptic")


def test_a_second_pass_follows_a_change_and_a_failed_adversary_is_noted(buggy_repo, server):
    script_adversaries(server, None, MODIFY)
    run = run_read_only_loop(buggy_repo, adversarial="strict", adversarial_rounds=2)
    assert (run.loop.challenge.passes, run.status, len(run.kept)) == (2, "partial", 1)
    assert format_adversary_summary(run.loop).endswith(
        "1 clarified, 0 set aside, 0 removed; failed: false-positive-scope-auditor"
    )
