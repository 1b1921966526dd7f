"""Prices, budgets, retries and deadlines of API requests."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

import pytest

import anvil
from anvil.engine.settings import Settings
from anvil.models import retries
from anvil.models.budget import UsageTracker
from anvil.models.messages import Backend, Prompt, Request
from anvil.models.sender import RequestSender
from tests.models.test_providers import build_chat_reply
from tests.support import model_server
from tests.support.model_server import ErrorReply
from tests.support.repos import build_new_files_diff
from tests.support.samples import DIFF, MODEL, generate_files

SIX_BUNDLES = {"input": build_new_files_diff(generate_files(6)), "bundle_chars": 500}
OUTPUT_PRICE = {"prices": {MODEL: {"input": 0, "output": 10_000}}, "max_output_tokens": 100}
"""A request reserves $1, and a scripted reply costs $0.50."""


@pytest.fixture
def retry_delays(monkeypatch):
    """Collect the delays of the retry policy, and skip them."""
    delays, get_retry_delay = [], retries.RetryPolicy.get_retry_delay
    monkeypatch.setattr(
        retries.RetryPolicy, "get_retry_delay", lambda *args: delays.append(get_retry_delay(*args)) or 0
    )
    return delays


@pytest.mark.parametrize(
    ("uncached", "read", "written", "price", "expected_usd"),
    [
        (10_000, 80_000, 10_000, None, 0.03 + 0.024 + 0.0375 + 0.015),
        (200_000, 100_000, 0, None, 1.2 + 0.06 + 0.0225),
        (0, 50_000, 100_000, {"input": 1, "output": 0}, 0.05 + 0.125),
        (0, 50_000, 100_000, {"input": 1, "output": 0, "cache_read": 0, "cache_write": 2}, 0.2),
    ],
    ids=["list", "long context", "default cache rates", "own cache rates"],
)
def test_cost_follows_cache_and_long_context_rates(
    server, monkeypatch, uncached, read, written, price, expected_usd
):
    usage = {
        "input_tokens": uncached,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": 1000,
    }
    build_body = model_server._build_response_body
    monkeypatch.setattr(model_server, "_build_response_body", lambda *a: build_body(*a) | {"usage": usage})
    run = anvil.review(input=DIFF, model=anvil.ModelConfig("anthropic:claude-sonnet-4-5", price=price))
    assert run.usage.usd == pytest.approx(expected_usd)
    assert (run.usage.cache_read_tokens, run.usage.cache_write_tokens) == (read, written)


def test_a_config_has_its_models_list_price_unless_it_has_its_own_endpoint(server):
    def estimate_cost(model):
        return anvil.plan(input=DIFF, model=model).estimate.usd

    spec = "openai:gpt-6.1-sol"
    assert estimate_cost(anvil.ModelConfig(spec, name="hosted")) == estimate_cost(spec) > 0
    local = anvil.ModelConfig(spec, base_url=f"{server.url}/v1")
    assert estimate_cost(local) is None
    with pytest.raises(anvil.InputError, match="no known price"):
        anvil.review(input=DIFF, model=local, budget={"usd": 1})


def test_a_configs_own_output_limit_is_reserved(server):
    model = anvil.ModelConfig(MODEL, max_output_tokens=300)
    run = anvil.review(input=DIFF, model=model, budget={"usd": 2}, **OUTPUT_PRICE)
    assert (run.candidates[0].outcome, server.requests) == ("skipped", [])


def test_a_slow_response_times_out_and_is_charged_its_reservation(server, monkeypatch, retry_delays):
    def send_slowly(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, suppress(ConnectionError):
                    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n")
                    for _ in range(100):
                        connection.sendall(b" ")
                        time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_slowly, args=(listener,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
        run = anvil.review(input=DIFF, model=MODEL, timeout=0.2, budget={"usd": 2.5}, **OUTPUT_PRICE)
    assert (run.usage.requests, run.usage.usd, run.candidates[0].outcome) == (2, 2, "skipped")


def test_a_cancelled_request_is_charged_its_reservation():
    class CancellingBackend(Backend):
        async def generate_reply(self, request, workspace):
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    settings, tracker = Settings(**OUTPUT_PRICE), UsageTracker()
    sender = RequestSender(settings)
    request = Request(prompt=Prompt(role="review", label="", system="", user=""))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(sender.send_with_retries(MODEL, CancellingBackend(), request, None, tracker, settings))
    assert tracker.usage.usd == sender.budget_tracker.spent.usd == 1


@pytest.mark.parametrize(("status", "seconds"), [(529, 3), (529, 60), (429, 60), (503, 80)])
def test_an_overload_is_retried_until_it_ends(server, retry_delays, status, seconds):
    server.script = lambda request: ErrorReply(status) if sum(retry_delays) < seconds else {"findings": []}
    assert anvil.review(input=DIFF, model=MODEL).status == "complete"
    assert sum(retry_delays) >= seconds


@pytest.mark.parametrize(
    ("options", "request_count"), [({}, 14 + 5), ({"retries": 0}, 6), ({"retries": 2}, 18)]
)
def test_request_count_during_a_persistent_overload(server, retry_delays, options, request_count):
    server.script = lambda request: ErrorReply(529)
    assert anvil.review(**SIX_BUNDLES, model=MODEL, concurrency=1, **options).status == "failed"
    assert len(server.requests) == request_count


def test_a_refused_connection_fails_after_two_retries(server, monkeypatch, retry_delays):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{bound_socket.getsockname()[1]}/v1")
        run = anvil.review(**SIX_BUNDLES, model=MODEL, concurrency=1)
    assert (run.status, run.usage.requests, len(retry_delays)) == ("failed", 3 + 5, 2)


@pytest.mark.parametrize(("status", "request_count"), [(401, 1), (402, 1), (404, 1), (400, 6), (403, 6)])
def test_an_account_error_is_not_repeated_for_each_bundle(server, status, request_count):
    server.script = lambda request: ErrorReply(status)
    run = anvil.review(**SIX_BUNDLES, model=MODEL, concurrency=1)
    assert (run.status, len(server.requests)) == ("failed", request_count)
    assert all(f"HTTP {status}" in candidate.reason for candidate in run.candidates)


@pytest.mark.parametrize("refusal", ["The HTTP 404 handler is unsafe.", "It exhausted the account's quota."])
def test_the_text_of_a_refusal_does_not_stop_other_bundles(server, refusal):
    server.script = lambda request: (
        build_chat_reply(None, refusal=refusal) if "m000.py" in request.user else {"findings": []}
    )
    run = anvil.review(**SIX_BUNDLES, model=MODEL, concurrency=1)
    assert [candidate.outcome for candidate in run.candidates] == ["failed", *["reviewed"] * 5]


def test_one_models_backoff_does_not_block_another_model(server):
    server.script = lambda request: (
        ErrorReply(429, {"Retry-After": "0.3"}) if len(server.requests) == 1 else {"findings": []}
    )
    anvil.review(input=DIFF, model=[MODEL, "openai-chat:other"], concurrency=1)
    assert [request.model for request in server.requests] == ["scripted", "other", "scripted"]
