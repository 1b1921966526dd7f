"""Providers' endpoints, options, response formats, context limits and errors."""

import asyncio
import json
import socket

import pytest

import anvil
from anvil.engine.settings import Settings
from anvil.models.backends import open_backend
from anvil.models.messages import (
    AccountFailure,
    ContextLengthExceeded,
    ForbiddenFailure,
    ModelFailure,
    OverloadFailure,
    Prompt,
    Request,
    TransientFailure,
)
from tests.support.model_server import ErrorReply, ModelServer, RawReply
from tests.support.samples import DIFF, FINDING, MODEL

CLAUDE = "anthropic:claude-sonnet-5-5"
GPT = "openai:gpt-6.1-sol"
ANSWER = json.dumps({"findings": [FINDING]})
DRAFT = '{"findings": []}'
LARGE_SOURCE = "".join(f"def step_{n}(value):\n    return value * {n} + {n * 7}\n" for n in range(400))


def build_chat_reply(content, finish_reason="stop", usage=None, **message):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, **message},
    }
    usage = {"prompt_tokens": 0, "completion_tokens": 50, "total_tokens": 50} | (usage or {})
    return RawReply(
        {
            "id": "c",
            "object": "chat.completion",
            "created": 1,
            "model": "m",
            "choices": [choice],
            "usage": usage,
        }
    )


def build_anthropic_reply(texts, stop_reason="end_turn", **fields):
    content = [{"type": "text", "text": text} for text in texts]
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": content}
    return RawReply(
        message | {"stop_reason": stop_reason, "usage": {"input_tokens": 900, "output_tokens": 50}} | fields
    )


def build_responses_reply(*phases_and_texts):
    output = [
        {"type": "message", "id": f"m{index}", "phase": phase, "role": "assistant", "status": "completed"}
        | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
        for index, (phase, text) in enumerate(phases_and_texts)
    ]
    return RawReply(
        {
            "id": "r",
            "model": "m",
            "object": "response",
            "created_at": 1,
            "status": "completed",
            "output": output,
        }
    )


def send_request(model, user="Review this.", **settings):
    """Send one request without retries, for the failure attributes that a run does not expose."""

    async def generate_reply():
        backend = open_backend(model, Settings(**settings))
        try:
            return await backend.generate_reply(
                Request(prompt=Prompt(role="review", label="b", system="Review.", user=user)), None
            )
        finally:
            await backend.close()

    return asyncio.run(generate_reply())


@pytest.mark.parametrize("spec", [MODEL, GPT, CLAUDE, "ollama:qwen3", "vllm:qwen3"])
def test_base_url_receives_only_the_key_that_api_key_env_names(server, monkeypatch, spec):
    for name in (
        "OPENAI_API_KEY",
        "OPENAI_ADMIN_KEY",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "OLLAMA_API_KEY",
        "VLLM_API_KEY",
    ):
        monkeypatch.setenv(name, "default-credential")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "X-Gateway-Key: default-credential")
    monkeypatch.setenv("LAB", "hunter2")
    with ModelServer(lambda request: ErrorReply(401, message="hunter2 is wrong")) as endpoint:
        anvil.review(input=DIFF, model=anvil.ModelConfig(spec, base_url=endpoint.url))
        run = anvil.review(
            input=DIFF, model=anvil.ModelConfig(spec, base_url=endpoint.url, api_key_env="LAB")
        )
    headers = [str(request.headers) for request in endpoint.requests]
    assert ["hunter2" in text for text in headers] == [False, True]
    assert "default-credential" not in str(headers) and not server.requests
    assert "authentication failed" in run.problems[0].reason and "hunter2" not in run.to_json()


def test_every_option_except_the_name_is_in_the_cache_key(server):
    variants = [
        {},
        {"base_url": f"{server.url}/other"},
        {"api_key_env": "ANTHROPIC_API_KEY"},
        {"reasoning_effort": "low"},
        {"temperature": 0.5},
        {"max_output_tokens": 900},
        {"output": "tool"},
        {"context_tokens": 90_000},
        {"provider_settings": {"top_p": 0.5}},
        {"name": "renamed"},
    ]
    runs = [anvil.review(input=DIFF, model=anvil.ModelConfig(MODEL, **options)) for options in variants]
    assert [run.usage.requests for run in runs] == [1] * 9 + [0]
    assert (server.requests[4].body["temperature"], server.requests[8].body["top_p"]) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("spec", "effort", "expected"),
    [
        (GPT, "high", '"effort": "high"'),
        (MODEL, "low", '"reasoning_effort": "low"'),
        ("ollama:qwen3", "none", '"reasoning_effort": "none"'),
        (CLAUDE, "low", '"effort": "low"'),
        ("anthropic:claude-haiku-4-5", "high", '"budget_tokens": 12000'),
        ("openrouter:openai/gpt-5", "low", '"effort": "low"'),
    ],
)
def test_reasoning_effort_is_sent_in_the_format_of_the_provider(server, spec, effort, expected):
    anvil.review(input=DIFF, model=anvil.ModelConfig(spec, base_url=server.url, reasoning_effort=effort))
    assert expected in json.dumps(server.requests[0].body)


@pytest.mark.parametrize(
    ("spec", "options", "name"),
    [
        (CLAUDE, {"temperature": 0}, "temperature"),
        (GPT, {"temperature": 0.3}, "temperature"),
        ("anthropic:claude-haiku-4-5", {"temperature": 0, "reasoning_effort": "low"}, "temperature"),
        (MODEL, {"provider_settings": {"top_k": 5}}, "top_k"),
        (MODEL, {"provider_settings": {"min_p": 0.1}}, "min_p"),
        ("openai-chat:gpt-4.1", {"reasoning_effort": "low"}, "reasoning_effort"),
    ],
)
def test_an_unsupported_option_is_noted_and_not_sent(server, spec, options, name):
    run = anvil.review(input=DIFF, model=anvil.ModelConfig(spec, **options))
    assert run.status == "complete" and name not in server.requests[0].body
    assert any(f"does not accept {name}" in note for note in run.notes)


def test_provider_settings_cannot_raise_the_output_limit_above_the_budget(server):
    with pytest.raises(anvil.InputError, match="use max_output_tokens"):
        anvil.review(input=DIFF, model=anvil.ModelConfig(MODEL, provider_settings={"max_tokens": 99_000}))


def test_a_model_object_is_usable_in_consecutive_runs(server):
    from pydantic_ai.models.openai import OpenAIChatModel

    model = OpenAIChatModel("scripted")
    runs = [anvil.review(input=DIFF, model=model, repeat=repeat) for repeat in (0, 1, 1)]
    assert [(run.status, run.usage.requests) for run in runs] == [("complete", 1)] * 2 + [("complete", 0)]


@pytest.mark.parametrize(
    ("spec", "variable"), [(GPT, "OPENAI_API_KEY"), (MODEL, "OPENAI_API_KEY"), (CLAUDE, "ANTHROPIC_API_KEY")]
)
def test_an_empty_key_is_a_usage_error_of_one_line(server, cli, tmp_path, monkeypatch, spec, variable):
    monkeypatch.setenv(variable, "")
    (tmp_path / "a.diff").write_text(DIFF)
    result = cli("review", "--input", tmp_path / "a.diff", "--model", spec)
    [line] = result.err.splitlines()
    assert result.status == 2 and f"{variable} is empty" in line and not server.requests


def test_a_request_that_the_library_rejects_is_a_usage_error(server):
    with pytest.raises(anvil.InputError, match=f"not sent.*use {GPT}"):
        anvil.review(input=DIFF, model="openai-chat:gpt-6.1-sol")
    assert not server.requests


def test_ollama_gets_no_schema_together_with_tools(server):
    config = anvil.ModelConfig("ollama:qwen3", base_url=server.url)
    for max_tool_calls in (5, 0):
        assert anvil.review(input=DIFF, model=config, max_tool_calls=max_tool_calls).status == "complete"
    shapes = [("response_format" in request.body, "answer" in request.tools) for request in server.requests]
    assert shapes == [(False, True), (True, False)]


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("qwen3:8b", "max_tokens"), ("gpt-oss:20b", "max_tokens"), ("gpt-4.1", "max_completion_tokens")],
)
def test_the_output_limit_uses_the_parameter_that_the_server_reads(server, name, parameter):
    anvil.review(input=DIFF, model=f"openai-chat:{name}", max_output_tokens=321)
    assert {key: value for key, value in server.requests[0].body.items() if key.startswith("max_")} == {
        parameter: 321
    }


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (MODEL, f"<think>Perhaps {DRAFT}</think>{ANSWER}"),
        (MODEL, f"Perhaps\n```json\n{DRAFT}\n```\n</think>\n\n{ANSWER}"),
        (MODEL, f"[THINK]{DRAFT}[/THINK]{ANSWER}"),
        (MODEL, f"Here is my review: {ANSWER} I hope that it helps."),
        (MODEL, f'It fails for:\n```python\nmean({{"a": x}})\n```\n```json\n{ANSWER}\n```\nDone.'),
        (MODEL, build_chat_reply(ANSWER, reasoning_content=DRAFT)),
        (CLAUDE, build_anthropic_reply([ANSWER[:40], ANSWER[40:]])),
        (
            GPT,
            build_responses_reply(
                ("commentary", DRAFT), ("final_answer", ANSWER[:40]), ("final_answer", ANSWER[40:])
            ),
        ),
    ],
    ids=["tags", "closing-tag", "mistral-tags", "prose", "fences", "reasoning-field", "parts", "phases"],
)
def test_only_the_final_answer_is_read(server, model, reply):
    server.script = lambda request: reply
    run = anvil.review(input=DIFF, model=model, verifier="none")
    assert ([finding.message for finding in run.findings], run.usage.requests) == ([FINDING["message"]], 1)


@pytest.mark.parametrize("prefix", ["", "Let me see.</think>"])
def test_think_tags_inside_a_finding_are_preserved(server, prefix):
    message = "The parser drops <think>this text</think> and any lone <think> tag."
    server.script = lambda request: prefix + json.dumps({"findings": [FINDING | {"message": message}]})
    assert anvil.review(input=DIFF, model=MODEL, verifier="none").findings[0].message == message


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>Perhaps:\n{DRAFT}",
        f"{DRAFT}</think>",
        f"{DRAFT}\n{ANSWER}",
        f"```json\n{DRAFT}\n```\nNo, rather:\n{ANSWER[:-5]}",
        f"I would reply {DRAFT} if it were correct, but it is not.",
        build_chat_reply(None, reasoning_content=DRAFT),
    ],
    ids=["unclosed", "no-answer", "two-answers", "invalid-revision", "quotation", "reasoning-field"],
)
def test_a_draft_is_never_accepted_as_the_answer(server, reply):
    server.script = lambda request: reply
    assert anvil.review(input=DIFF, model=MODEL).status == "failed"


@pytest.mark.parametrize("prompt_tokens", [700, 2048, 3000, 4098])
def test_too_few_reported_prompt_tokens_are_a_truncation(server, prompt_tokens):
    server.script = lambda request: build_chat_reply(DRAFT, usage={"prompt_tokens": prompt_tokens})
    with pytest.raises(ContextLengthExceeded, match=f"read only {prompt_tokens} tokens") as caught:
        send_request(MODEL, LARGE_SOURCE)
    assert caught.value.reply.input_tokens == prompt_tokens


@pytest.mark.parametrize(
    ("text", "usage"),
    [
        (LARGE_SOURCE, {"prompt_tokens": 0}),
        (LARGE_SOURCE, {"prompt_tokens": 7000, "prompt_tokens_details": {"cached_tokens": 6900}}),
        (LARGE_SOURCE, {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 6900}}),
        (("=" * 80 + "\n" + " " * 60 + "x\n") * 200, {"prompt_tokens": 820}),
    ],
    ids=["unreported", "cache-included", "cache-excluded", "long-tokens"],
)
def test_a_plausible_token_count_is_not_a_truncation(server, text, usage):
    server.script = lambda request: build_chat_reply(DRAFT, usage=usage)
    assert send_request(MODEL, text).text == DRAFT


def test_truncation_in_a_later_turn_is_not_a_clean_review(server):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path": "app.py"}'}}
    server.script = lambda request: (
        build_chat_reply(DRAFT, usage={"prompt_tokens": 2500})
        if request.body["messages"][-1]["role"] == "tool"
        else build_chat_reply(None, "tool_calls", {"prompt_tokens": 3900}, tool_calls=[call])
    )
    run = anvil.review(input=DIFF, model=MODEL)
    assert run.status == "failed" and "read only 2500 tokens" in run.problems[0].reason


def test_a_prompt_larger_than_context_tokens_is_not_sent(server):
    run = anvil.review(input=DIFF, model=anvil.ModelConfig(MODEL, context_tokens=200))
    assert (run.status, server.requests) == ("failed", []) and "context_tokens = 200" in run.problems[
        0
    ].reason


def build_error(status, message, **fields):
    return RawReply({"error": {"message": message, **fields}}, status)


@pytest.mark.parametrize(
    ("model", "reply", "failure_type", "phrase", "billing"),
    [
        (
            GPT,
            build_error(400, "Too long.", code="context_length_exceeded"),
            ContextLengthExceeded,
            "context",
            None,
        ),
        (
            CLAUDE,
            build_error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
            ContextLengthExceeded,
            "context",
            None,
        ),
        (
            MODEL,
            build_error(400, "This model's maximum context length is 4096 tokens."),
            ContextLengthExceeded,
            "context",
            None,
        ),
        (MODEL, build_error(500, "Context size has been exceeded."), ContextLengthExceeded, "context", None),
        (MODEL, build_chat_reply("{", "length"), ContextLengthExceeded, "during generation", "reported"),
        (
            CLAUDE,
            build_anthropic_reply(["{"], "model_context_window_exceeded"),
            ContextLengthExceeded,
            "during generation",
            "reported",
        ),
        (
            MODEL,
            build_chat_reply(None, refusal="Declined."),
            ModelFailure,
            "refused the request: Declined",
            "reported",
        ),
        (CLAUDE, build_anthropic_reply([], "refusal"), ModelFailure, "refused", "reported"),
        (MODEL, build_chat_reply(DRAFT, "content_filter"), ModelFailure, "content filter", "reported"),
        (
            GPT,
            build_error(429, "Check your plan.", code="insufficient_quota"),
            AccountFailure,
            "exhausted",
            None,
        ),
        (CLAUDE, build_error(400, "Your credit balance is too low."), AccountFailure, "exhausted", None),
        (GPT, build_error(429, "Slow down."), OverloadFailure, "rate limited", None),
        (CLAUDE, build_error(529, "Busy.", type="overloaded_error"), OverloadFailure, "is overloaded", None),
        (MODEL, build_error(504, "Gateway."), TransientFailure, "timed out", "unknown"),
        (MODEL, build_error(404, "No such model."), AccountFailure, "was not found", None),
        (MODEL, build_error(403, "Blocked."), ForbiddenFailure, "denied permission", None),
        (MODEL, build_error(403, "content_filter"), ModelFailure, "with a content filter", None),
        (MODEL, build_error(501, "Unimplemented."), ModelFailure, "rejected the request", None),
        (MODEL, RawReply(None), TransientFailure, "closed the connection", "unknown"),
        (MODEL, RawReply({"choices": "invalid"}), ModelFailure, "no valid response", "unknown"),
    ],
)
def test_each_failure_has_its_type_name_and_billing(server, model, reply, failure_type, phrase, billing):
    server.script = lambda request: reply
    with pytest.raises(ModelFailure, match=phrase) as caught:
        send_request(model)
    failure = caught.value
    assert (type(failure), len(server.requests)) == (failure_type, 1)
    assert (failure.reply is not None, failure.may_be_billed) == (billing == "reported", billing == "unknown")


def test_a_refused_connection_is_transient_and_not_billed(server, monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        with pytest.raises(TransientFailure, match="could not be reached") as caught:
            send_request(MODEL)
    assert not caught.value.may_be_billed
