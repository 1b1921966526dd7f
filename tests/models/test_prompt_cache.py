"""Prompt caching: what is marked for the provider's cache, and what a tool loop costs."""

import json

import pytest

import anvil
from tests.support.anthropic_cache import AnthropicCache
from tests.support.model_server import RawReply, ToolCallReply
from tests.support.repos import build_new_files_diff
from tests.support.samples import DIFF, generate_files

CLAUDE = "anthropic:claude-sonnet-5-5"


def run_tool_loop(server, function_count, line_count, first_turn_calls=1, **options):
    """Review one file with a model that reads `line_count` lines in each of four turns."""
    cache = AnthropicCache()

    def build_reply(request):
        turn_index = len(cache.usages)
        arguments = {"path": "big.py", "start": 2 * function_count + 1 - line_count}
        content = [
            {"type": "tool_use", "id": f"call_{turn_index}_{index}", "name": "read", "input": arguments}
            for index in range(1 if turn_index else first_turn_calls)
        ]
        if turn_index == 4:
            content = [{"type": "text", "text": '{"findings": []}'}]
        stop_reason = "end_turn" if turn_index == 4 else "tool_use"
        message = {"id": "m", "type": "message", "role": "assistant", "model": request.model}
        return RawReply(
            message
            | {"content": content, "stop_reason": stop_reason, "usage": cache.compute_usage(request.body)}
        )

    server.script = build_reply
    source = "".join(
        f"def step_{n}(value):\n    return value * {n} + {n * 7}\n" for n in range(function_count)
    )
    run = anvil.review(input=build_new_files_diff({"big.py": source}), model=CLAUDE, **options)
    assert (run.status, len(server.requests)) == ("complete", 5)
    return run, cache


@pytest.mark.parametrize(
    ("function_count", "line_count", "max_ratio"),
    [(750, 2, 1 / 3), (750, 40, 0.35), (750, 200, 0.39), (100, 40, 0.39)],
)
def test_each_turn_of_a_tool_loop_reads_the_entire_previous_request(
    server, function_count, line_count, max_ratio
):
    run, cache = run_tool_loop(server, function_count, line_count)
    totals = [sum(usage.values()) for usage in cache.usages]
    assert [usage["cache_read_input_tokens"] for usage in cache.usages] == [0, *totals[:-1]]
    assert cache.usages[-1]["cache_creation_input_tokens"] == 0
    assert "final answer now" in server.requests[-1].turns[-1]
    assert run.usage.input_tokens == sum(totals)
    assert cache.compute_cost_ratio() <= max_ratio, totals


def test_parallel_calls_beyond_the_lookback_window_do_not_lose_the_cache(server):
    _, cache = run_tool_loop(server, 100, 2, first_turn_calls=12, max_tool_calls=20)
    totals = [sum(usage.values()) for usage in cache.usages]
    assert [usage["cache_read_input_tokens"] for usage in cache.usages] == [0, *totals[:-1]]


def test_a_model_that_ignores_the_final_turn_instruction_is_forced_to_answer(server):
    server.script = lambda request: (
        {"findings": []}
        if request.body["tool_choice"] == {"type": "none"}
        else ToolCallReply("read", {"path": "app.py"})
    )
    assert (anvil.review(input=DIFF, model=CLAUDE).status, len(server.requests)) == ("complete", 6)


@pytest.mark.parametrize(
    ("options", "expected"), [({"max_tool_calls": 0}, [False] * 10), ({}, [True] * 8 + [False] * 2)]
)
def test_a_bundle_is_not_written_to_the_cache_unless_a_tool_loop_is_likely(server, options, expected):
    diff = build_new_files_diff(generate_files(10))
    anvil.review(input=diff, model=CLAUDE, bundle_chars=500, concurrency=1, **options)
    bodies = [request.body for request in server.requests]
    assert ["cache_control" in json.dumps(body["messages"]) for body in bodies] == expected
    assert ("cache_control" in json.dumps(bodies[0])) == expected[0]
    assert "cache_control" in json.dumps(bodies[-1]["system"])


def test_provider_settings_disable_caching(server):
    anvil.review(input=DIFF, model=anvil.ModelConfig(CLAUDE, provider_settings={"cache": False}))
    assert "cache_control" not in json.dumps(server.requests[0].body)


def test_only_openai_models_get_a_cache_key_and_bundles_share_it(server):
    for model in ("openai:gpt-6.1-sol", "openai-chat:local"):
        anvil.review(input=build_new_files_diff(generate_files(2)), model=model, bundle_chars=500)
    keys = [request.body.get("prompt_cache_key") for request in server.requests]
    assert keys[0] and keys == [keys[0], keys[0], None, None]


def test_openrouter_gets_breakpoints_for_claude(server):
    config = anvil.ModelConfig("openrouter:anthropic/claude-sonnet-4.5", base_url=f"{server.url}/v1")
    anvil.review(input=DIFF, model=config)
    assert "cache_control" in json.dumps(server.requests[0].body["messages"][-1])
