"""API backends over HTTP: protocols, invalid replies, retries, the cache and the budget."""

import asyncio
import json
import threading
import time

import pytest

import anvil
from tests.support.model_server import (
    ErrorReply,
    TextReply,
    ToolCallReply,
    build_verdicts,
    make_reviewer_script,
)
from tests.support.repos import build_new_files_diff
from tests.support.samples import DIFF, FINDING, MODEL, generate_files

PROTOCOLS = [
    "openai-chat:gpt-4.1",
    "openai:gpt-6.1-sol",
    "anthropic:claude-sonnet-5-5",
    "anthropic:claude-3-haiku",
]
SIX_BUNDLE_OPTIONS = {"input": build_new_files_diff(generate_files(6)), "bundle_chars": 500, "model": MODEL}


def make_sequence_script(*replies):
    """Create a script that gives the reviewer these replies in order, and confirms every finding."""
    remaining_replies = iter(replies)
    return lambda request: build_verdicts(request) if request.is_verifier else next(remaining_replies)


@pytest.mark.parametrize("model", PROTOCOLS)
def test_a_tool_loop_and_a_verdict_in_each_protocol(server, repo, model):
    repo.commit({"callers.py": "print(mean([]))\n"})
    repo.commit({"app.py": "def mean(values):\n    return sum(values) / len(values)\n"})
    server.script = make_sequence_script(ToolCallReply("search", {"text": "mean("}), {"findings": [FINDING]})
    run = anvil.review("HEAD", repo=repo, model=model)
    [finding] = run.kept
    assert (run.status, finding.verdict, finding.anchor.start) == ("complete", "confirmed", 2)
    assert "callers.py:1: print(mean([]))" in server.requests[1].text
    assert run.usage.requests == len(server.requests) == 3
    assert run.usage.output_tokens == 150 and run.usage.usd > 0


@pytest.mark.parametrize("model", PROTOCOLS[:3])
def test_a_reply_that_was_cut_off_fails_even_if_it_parses(server, model):
    server.script = lambda request: TextReply('{"findings": []}', cut_off=True)
    assert anvil.review(input=DIFF, model=model).status == "failed"


@pytest.mark.parametrize(
    "invalid_reply",
    [
        '{"findings": [',
        "{}",
        "",
        "null",
        "Looks good to me!",
        '{"issues": []}',
        '{"findings": [{"file": "app.py", "text": "wrong names"}]}',
        ToolCallReply("no_such_tool", {}),
        ToolCallReply("read", "{not json"),
    ],
    ids=str,
)
def test_invalid_reply_fails_after_one_correction_and_is_not_cached(server, cli, tmp_path, invalid_reply):
    (tmp_path / "a.diff").write_text(DIFF)
    server.script = lambda request: invalid_reply
    result = cli("review", "--input", tmp_path / "a.diff", "--model", MODEL, "--format", "json")
    assert (result.status, result.json["status"], len(server.requests)) == (3, "failed", 2)
    assert [c["outcome"] for c in result.json["candidates"]] == ["failed"]
    assert result.json["problems"][0]["raw"].startswith(getattr(invalid_reply, "name", invalid_reply))
    server.script = make_reviewer_script(FINDING)
    assert anvil.review(input=DIFF, model=MODEL).status == "complete"


def test_corrected_reply_is_accepted_and_cached(server):
    server.script = make_sequence_script("Sure!", f"```json\n{json.dumps({'findings': [FINDING]})}\n```")
    assert len(anvil.review(input=DIFF, model=MODEL).kept) == 1
    assert "not JSON" in server.requests[1].turns[-1]
    assert anvil.review(input=DIFF, model=MODEL).usage.requests == 0


def test_one_malformed_finding_loses_no_other_and_makes_the_run_partial(server):
    server.script = make_reviewer_script({**FINDING, "severity": "dire"}, FINDING)
    run = anvil.review(input=DIFF, model=MODEL)
    assert (run.status, len(run.kept)) == ("partial", 1)
    assert "findings[0]: severity" in run.problems[0].reason and "dire" in run.problems[0].raw


@pytest.mark.parametrize(
    "verifier_reply",
    [
        ErrorReply(400),
        "I agree.",
        {"verdicts": []},
        {"verdicts": [{"finding": 1, "verdict": "confrimed"}]},
        {"verdicts": [{"finding": 1}]},
        {"verdicts": [{"finding": 0, "verdict": "confirmed"}]},
        {"verdicts": [{"finding": 1, "verdict": "confirmed"}, {"finding": 1, "verdict": "refuted"}]},
    ],
    ids=str,
)
def test_invalid_verifier_reply_leaves_the_finding_not_verified(server, verifier_reply):
    server.script = lambda request: verifier_reply if request.is_verifier else {"findings": [FINDING]}
    run = anvil.review(input=DIFF, model=MODEL)
    [finding] = run.findings
    assert (run.status, finding.verdict, finding.disposition) == ("partial", "not-verified", "deferred")


def test_missing_verdict_does_not_discard_the_others(server):
    other = {**FINDING, "quote": "def mean(values):", "message": "The name hides a builtin."}
    verifier_reply = {"verdicts": [{"finding": 2, "verdict": "Refuted", "reason": "It does not."}]}
    server.script = lambda request: verifier_reply if request.is_verifier else {"findings": [FINDING, other]}
    run = anvil.review(input=DIFF, model=MODEL)
    assert run.status == "partial"
    assert {f.anchor.start: f.verdict for f in run.findings} == {1: "refuted", 2: "not-verified"}


def test_a_model_that_never_stops_calling_tools_is_stopped(server):
    server.script = lambda request: ToolCallReply("read", {"path": "app.py"})
    assert anvil.review(input=DIFF, model=MODEL).status == "failed"
    assert len(server.requests) == 6 and server.requests[-1].body["tool_choice"] == "none"


def test_retry_after_is_honoured_and_a_bad_request_is_not_retried(server):
    server.script = make_sequence_script(ErrorReply(429, {"Retry-After": "1"}), {"findings": []})
    assert anvil.review(input=DIFF, model=MODEL).status == "complete"
    assert server.requests[1].received_at - server.requests[0].received_at >= 1
    server.script = lambda request: ErrorReply(400)
    assert anvil.review(input=DIFF, model=MODEL, repeat=1).usage.requests == 1


def test_persistent_503_gets_three_attempts_and_the_echoed_key_is_masked(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "plain-looking-value")
    server.script = lambda request: ErrorReply(503, {"Retry-After": "0"}, "bad key plain-looking-value")
    run = anvil.review(input=DIFF, model=MODEL, retries=2)
    assert (run.status, len(server.requests)) == ("failed", 3)
    assert "HTTP 503" in run.candidates[0].reason and "plain-looking-value" not in run.to_json()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("gpt", "PROVIDER:NAME"),
        ("nobody:x", "nobody"),
        ("anthropic:x", "ANTHROPIC_API_KEY"),
        ("replay:no", "no such"),
    ],
)
def test_a_model_that_cannot_be_used_is_a_usage_error(model, cause):
    with pytest.raises(anvil.InputError, match=cause):
        anvil.review(input=DIFF, model=model)


def test_rerun_with_another_policy_sends_no_request(server):
    server.script = make_reviewer_script(FINDING, verdict="unclear")
    first = anvil.review(input=DIFF, model=MODEL)
    second_run = anvil.review(input=DIFF, model=MODEL, orientation="recall-first", min_severity="medium")
    assert (len(server.requests), second_run.usage.requests, second_run.usage.cached) == (2, 0, 2)
    assert (first.findings[0].disposition, second_run.findings[0].disposition) == ("deferred", "kept")
    assert second_run.worth == first.usage


def test_each_repeat_and_reviewer_slot_is_sampled_and_cached(server):
    for _ in range(2):
        for repeat in range(3):
            anvil.review(input=DIFF, model=[MODEL, MODEL], repeat=repeat)
        assert len(server.requests) == 6


def test_another_endpoint_does_not_share_the_cache(server, monkeypatch):
    anvil.review(input=DIFF, model=MODEL)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/other/v1")
    assert anvil.review(input=DIFF, model=MODEL).usage.requests == 1


def test_editing_a_rule_invalidates_only_the_bundles_that_use_it(server, tmp_path):
    rule = tmp_path / "rules" / "mine.md"
    rule.parent.mkdir()
    for text in ("Look for the first thing.", "Look for the second thing."):
        rule.write_text(f"---\nmatch: m002.py\n---\n{text}\n")
        run = anvil.review(**SIX_BUNDLE_OPTIONS, rules=rule.parent)
    assert (run.usage.requests, run.usage.cached) == (1, 5)
    assert "second thing" in server.requests[-1].system and "m002.py" in server.requests[-1].user


def test_tool_loop_is_reused_only_while_tool_results_are_unchanged(server, repo):
    repo.commit({"app.py": "x = 1\n", "limits.py": "LIMIT = 1\n"})
    server.script = lambda a: (
        {"findings": []} if "LIMIT" in a.text else ToolCallReply("read", {"path": "limits.py"})
    )
    request_counts = []
    for limit in (1, 1, 2):
        repo.write({"limits.py": f"LIMIT = {limit}\n"})
        request_counts.append(anvil.review("app.py", repo=repo, model=MODEL).usage.requests)
    assert request_counts == [2, 0, 1]


def test_exhausted_budget_skips_bundles_and_a_rerun_completes_them(server):
    run = anvil.review(**SIX_BUNDLE_OPTIONS, budget={"requests": 4})
    skipped = [c for c in run.candidates if c.outcome == "skipped"]
    assert (run.status, len(server.requests), len(skipped)) == ("partial", 4, 2)
    assert all("budget of 4 requests" in c.reason for c in skipped)
    assert anvil.review(**SIX_BUNDLE_OPTIONS, budget={"requests": 4}).status == "complete"
    assert len(server.requests) == 6


def test_cost_is_reserved_so_that_concurrent_requests_cannot_overspend(server):
    prices = {MODEL: {"input": 0, "output": 10_000}}
    run = anvil.review(**SIX_BUNDLE_OPTIONS, prices=prices, max_output_tokens=100, budget={"usd": 2.2})
    assert (run.usage.requests, run.usage.usd) == (3, pytest.approx(1.5))
    with pytest.raises(anvil.InputError, match="no known price"):
        anvil.review(**SIX_BUNDLE_OPTIONS, budget={"usd": 1})


def test_requests_overlap_up_to_the_limit(server):
    barrier, active, peak = threading.Barrier(3, timeout=30), [], []

    def build_reply(request):
        active.append(request)
        peak.append(len(active))
        barrier.wait()
        time.sleep(0.02)
        active.remove(request)
        return {"findings": []}

    server.script = build_reply
    assert anvil.review(**SIX_BUNDLE_OPTIONS, concurrency=3).status == "complete"
    assert max(peak) == 3


def test_review_and_areview_work_inside_a_running_event_loop(server):
    server.script = make_reviewer_script(FINDING)

    async def run_cell():
        return anvil.review(input=DIFF, model=MODEL), await anvil.areview(input=DIFF, model=MODEL, repeat=1)

    assert [len(run.kept) for run in asyncio.run(run_cell())] == [1, 1]


def test_recording_replays_offline_and_a_miss_reports_what_changed(server, tmp_path):
    server.script = make_sequence_script(ToolCallReply("read", {"path": "app.py"}), {"findings": [FINDING]})
    live = anvil.review(input=DIFF, model=MODEL, record=tmp_path / "replies.jsonl")
    replay = f"replay:{tmp_path / 'replies.jsonl'}"
    assert [f.id for f in anvil.review(input=DIFF, model=replay).kept] == [live.kept[0].id]
    assert len(server.requests) == 3
    rule = anvil.Rule(name="new", match="*", text="Look for something new.")
    for changed, options in {
        "the rules changed": {"input": DIFF, "rules": rule},
        "the material changed": {"input": DIFF.replace("sum", "max")},
        "the instructions changed": {"input": DIFF, "review_prompt": "Be brief."},
    }.items():
        run = anvil.review(model=replay, **options)
        assert run.status == "failed" and changed in run.candidates[0].reason
