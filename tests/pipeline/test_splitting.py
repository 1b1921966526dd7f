"""Bundles and verifier batches that exceed the model's context length."""

import json
import re

import pytest

import anvil
from anvil.engine.model_call import select_finding_calls
from anvil.store.transcripts import load_run_calls
from tests.support.loops import Bug, ScriptedModel, create_project, get_role, make_sum_bug, run_read_only_loop
from tests.support.model_server import ErrorReply, RawReply, build_verdicts
from tests.support.repos import build_new_files_diff
from tests.support.samples import MODEL, generate_files

CONTEXT_ERROR = ErrorReply(400, message="This model's maximum context length is 2048 tokens.")
LONG_FILE = {"big.py": "".join(f"value_{n} = compute({n})\n" for n in range(300))}


def report_findings(request):
    """Report each visible line that computes 7, and confirm every finding."""
    if request.is_verifier:
        return build_verdicts(request)
    findings = [
        {"path": path, "quote": quote, "severity": "high", "message": f"{quote} overflows."}
        for path, text in re.findall(r"(?s)## (\S+)\n(.*?)(?=\n## |\Z)", request.user)
        for quote in re.findall(r"\w+ = compute\(7\)", text)
    ]
    return {"findings": findings}


def limit_context(max_chars, script=report_findings):
    return lambda request: CONTEXT_ERROR if len(request.user) > max_chars else script(request)


@pytest.mark.parametrize(
    ("files", "max_chars"),
    [(generate_files(12), 1500), (LONG_FILE, 1200), (LONG_FILE | generate_files(3), 4000)],
)
def test_every_line_is_reviewed_once_and_a_rerun_sends_nothing(server, files, max_chars):
    server.script = limit_context(max_chars)
    run = anvil.review(input=build_new_files_diff(files), model=MODEL)
    accepted = [r.user for r in server.requests if not r.is_verifier and len(r.user) <= max_chars]
    expected_lines = "".join(files.values()).splitlines()
    assert sorted(re.findall(r"(?m)^\d+ \+(.*)$", "\n".join(accepted))) == sorted(expected_lines)
    assert run.status == "complete" and {c.outcome for c in run.candidates} == {"reviewed"}
    assert {(f.path, f.anchor.start, f.verdict) for f in run.kept} == {(p, 8, "confirmed") for p in files}
    for finding in run.kept:
        calls = select_finding_calls(load_run_calls(run), run, finding)
        assert [call.role for call in calls if not call.error] == ["review", "verify"]
        assert all(finding.quote in call.user for call in calls)
    server.requests.clear()
    rerun = anvil.review(input=build_new_files_diff(files), model=MODEL)
    assert server.requests == [] and rerun.findings == run.findings


@pytest.mark.parametrize("context_tokens", [1024, 2048])
def test_a_silently_truncated_bundle_is_sent_again_in_parts(server, context_tokens):
    def read_prompt_suffix(request):
        token_count = min(len(request.text) // 3, context_tokens)
        is_visible = "= compute(7)" in request.text[-3 * context_tokens :]
        reply = report_findings(request) if is_visible else {"findings": []}
        message = {"role": "assistant", "content": json.dumps(reply)}
        usage = {"prompt_tokens": token_count, "completion_tokens": 9, "total_tokens": token_count + 9}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        metadata = {"id": "1", "object": "chat.completion", "created": 1, "model": request.model}
        return RawReply(metadata | {"choices": choices, "usage": usage})

    server.script = read_prompt_suffix
    run = anvil.review(input=build_new_files_diff(LONG_FILE), model=MODEL)
    assert (run.status, [finding.anchor.start for finding in run.kept]) == ("complete", [8])


def test_a_candidate_with_a_failed_part_is_not_reviewed(server):
    server.script = limit_context(
        1200, lambda request: CONTEXT_ERROR if "value_250 " in request.user else report_findings(request)
    )
    diff = build_new_files_diff(LONG_FILE | generate_files(1))
    run = anvil.review(input=diff, model=MODEL)
    assert run.status == "partial" and len(run.kept) == 2
    assert {c.path: c.outcome for c in run.candidates} == {"big.py": "failed", "pkg/m000.py": "reviewed"}
    assert any("lower bundle_chars" in note for note in run.notes)
    server.requests.clear()
    server.script = report_findings
    assert anvil.review(input=diff, model=MODEL).status == "complete"
    assert ["value_250 " in request.user for request in server.requests] == [True]


@pytest.mark.parametrize(
    ("files", "bundle_chars"),
    [(generate_files(200), 500), (generate_files(200), 48_000), (LONG_FILE, 48_000)],
)
def test_instructions_that_do_not_fit_fail_fast(server, files, bundle_chars):
    server.script = limit_context(0)
    options = {"input": build_new_files_diff(files), "model": MODEL, "bundle_chars": bundle_chars}
    run = anvil.review(**options, concurrency=4)
    assert run.status == "failed" and {c.outcome for c in run.candidates} == {"failed"}
    assert len(server.requests) <= 25
    assert all("context length" in c.reason and "--ctx-size" in c.reason for c in run.candidates)


def test_a_failed_split_is_not_repeated_after_the_context_length_is_raised(server):
    server.script = limit_context(0)
    anvil.review(input=build_new_files_diff(LONG_FILE), model=MODEL)
    server.requests.clear()
    server.script = report_findings
    assert anvil.review(input=build_new_files_diff(LONG_FILE), model=MODEL).status == "complete"
    assert [request.is_verifier for request in server.requests] == [False, True]


def test_a_split_batch_gives_each_finding_its_own_verdict(server):
    def build_reply(request):
        if not request.is_verifier:
            return report_findings(request)
        paths = re.findall(r"At: (\S+):", request.user)
        if len(paths) > 2 or "pkg/m004.py" in paths:
            return CONTEXT_ERROR
        verdicts = [{"finding": n, "verdict": "confirmed", "reason": path} for n, path in enumerate(paths, 1)]
        return {"verdicts": verdicts}

    server.script = build_reply
    files = generate_files(7)
    run = anvil.review(input=build_new_files_diff(files), model=MODEL)
    expected = {path: path for path in files} | {"pkg/m004.py": ""}
    assert {finding.path: finding.verdict_reason for finding in run.findings} == expected
    [problem] = run.problems
    assert run.status == "partial" and problem.reason.startswith("1 finding not verified")


def test_a_recording_of_a_split_review_replays(server, cli, tmp_path):
    server.script = limit_context(1200)
    (tmp_path / "change.diff").write_text(build_new_files_diff(LONG_FILE))
    arguments = ("review", "--input", tmp_path / "change.diff", "--format", "json")
    recorded = cli(*arguments, "--model", MODEL, "--record", tmp_path / "replies.jsonl").json
    replayed = cli(*arguments, "--model", f"replay:{tmp_path / 'replies.jsonl'}").json
    assert replayed["status"] == "complete"
    assert [f["id"] for f in replayed["findings"]] == [f["id"] for f in recorded["findings"]] != []


def test_reproduction_splits_its_batch_and_keeps_its_tools(repo, server):
    model = ScriptedModel(make_sum_bug(), Bug("return result", message="It returns a float."))
    server.script = lambda request: CONTEXT_ERROR if request.findings > 1 else model(request)
    loop = run_read_only_loop(create_project(repo)).loop
    assert [item.reproduced for item in loop.items] == ["confirmed", "confirmed"] and not loop.problems
    tools_by_role = {get_role(request): request.tools for request in server.requests}
    assert (tools_by_role["verify"], tools_by_role["reproduce"]) == ([], ["read", "search"])
