"""A review closes its event loop and connections, however it ends."""

import asyncio
import os
import signal
import threading
from contextlib import closing, contextmanager, nullcontext
from unittest import mock

import pytest

import anvil
from anvil.models.api_backend import ApiBackend
from tests.support.model_server import ErrorReply
from tests.support.samples import DIFF, MODEL


def call_directly(function):
    return function()


def call_in_event_loop(function):
    """Call `function` as a Jupyter cell does: in a running loop, with the default SIGINT handler."""

    async def run_cell():
        return function()

    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(run_cell())


@contextmanager
def assert_resources_are_closed():
    """Fail unless the block closes every event loop and transport that it creates."""
    with (
        record_instances(asyncio.BaseEventLoop) as loops,
        record_instances(asyncio.BaseTransport) as transports,
    ):
        yield
    assert {loop.is_closed() for loop in loops} == {True}
    assert {transport.is_closing() for transport in transports} == {True}


@contextmanager
def record_instances(cls):
    instances = []
    original_init = cls.__init__

    def initialize_and_record(instance, *args, **kwargs):
        original_init(instance, *args, **kwargs)
        instances.append(instance)

    with mock.patch.object(cls, "__init__", initialize_and_record):
        yield instances


@pytest.mark.parametrize("call_function", [call_directly, call_in_event_loop])
@pytest.mark.parametrize("model", [MODEL, "anthropic:scripted"])
@pytest.mark.parametrize("outcome", ["complete", "failed", "interrupted"])
def test_review_closes_its_event_loop_and_connections(server, call_function, model, outcome):
    review_ended = threading.Event()

    def build_reply(request):
        if outcome == "interrupted":
            os.kill(os.getpid(), signal.SIGINT)
            review_ended.wait(30)
        return ErrorReply(400) if outcome == "failed" else {"findings": []}

    server.script = build_reply
    expectation = pytest.raises(KeyboardInterrupt) if outcome == "interrupted" else nullcontext()
    with assert_resources_are_closed(), expectation:
        assert call_function(lambda: anvil.review(input=DIFF, model=model)).status == outcome
    review_ended.set()


def test_a_backend_that_fails_to_close_does_not_leave_others_open(server, monkeypatch):
    close_backend = ApiBackend.close

    async def close_and_raise(backend):
        await close_backend(backend)
        raise OSError("close failed")

    monkeypatch.setattr(ApiBackend, "close", close_and_raise)
    with assert_resources_are_closed(), pytest.raises(OSError, match="close failed"):
        anvil.review(input=DIFF, model=[MODEL, "anthropic:scripted"])


def test_review_keeps_the_current_event_loop_of_its_thread():
    with asyncio.Runner() as runner:
        anvil.review(input=DIFF)
        assert asyncio.get_event_loop() is runner.get_loop()
