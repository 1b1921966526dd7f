"""Probes that distinguish a truncated prompt from a token count that only resembles one."""

import pytest

import anvil
from tests.models.test_providers import DRAFT, build_chat_reply
from tests.support.repos import build_new_files_diff
from tests.support.samples import MODEL, generate_files

SOURCE = "".join(f"value_{n} = compute({n})\n" for n in range(120))
DIFF = build_new_files_diff({"big.py": SOURCE})


def script_token_count(server, count_tokens):
    server.script = lambda request: build_chat_reply(DRAFT, usage={"prompt_tokens": count_tokens(request)})


def count_with_offset(server, expected_count):
    """Return a token counter for which the whole bundle of `DIFF` has `expected_count` tokens."""
    anvil.review(input=DIFF, model=MODEL, repeat=9)
    offset = expected_count - len(server.requests.pop().text) // 2
    return lambda request: len(request.text) // 2 + offset if "big.py" in request.text else 20


@pytest.mark.parametrize("excess_tokens", [10, 150])
def test_a_prompt_that_barely_exceeds_the_context_window_is_reviewed_in_parts(server, excess_tokens):
    count_tokens = count_with_offset(server, 4096 + excess_tokens)
    script_token_count(server, lambda request: min(count_tokens(request), 4096))
    run = anvil.review(input=DIFF, model=MODEL)
    read_text = "".join(r.user for r in server.requests if count_tokens(r) < 4096)
    assert run.status == "complete" and all(line in read_text for line in SOURCE.splitlines())
    assert run.usage.requests == len(server.requests)


def test_a_prompt_of_exactly_a_power_of_two_tokens_is_accepted_and_cached(server):
    script_token_count(server, count_with_offset(server, 4096))
    runs = [anvil.review(input=DIFF, model=MODEL) for _ in range(2)]
    assert [(run.status, run.usage.requests, run.notes) for run in runs] == [
        ("complete", 3, ()),
        ("complete", 0, ()),
    ]


@pytest.mark.parametrize("token_count", [150, 512, 1000])
def test_a_server_that_reports_a_constant_count_is_probed_once(server, token_count):
    script_token_count(server, lambda request: token_count)
    run = anvil.review(input=build_new_files_diff(generate_files(3, 120)), model=MODEL, bundle_chars=5000)
    assert (run.status, run.usage.requests) == ("complete", 3 + 1)
    assert sum(f"reports {token_count} input tokens for every prompt" in note for note in run.notes) == 1


def test_a_truncation_to_any_length_fails_and_is_charged(server):
    script_token_count(server, lambda request: min(len(request.text) // 3, 300))
    run = anvil.review(input=DIFF, model=anvil.ModelConfig(MODEL, price={"input": 1e6, "output": 0}))
    billed_tokens = sum(min(len(request.text) // 3, 300) for request in server.requests)
    assert (run.status, run.usage.usd) == ("failed", billed_tokens)


def test_a_probe_is_not_sent_beyond_the_budget(server):
    script_token_count(server, lambda request: 150)
    run = anvil.review(input=DIFF, model=MODEL, budget={"requests": 1})
    assert (run.candidates[0].outcome, len(server.requests)) == ("skipped", 1)
