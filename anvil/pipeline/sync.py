"""Call coroutines from synchronous code, including inside Jupyter's running event loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from typing import Any


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` and return its result. An interrupt cancels it and waits for its cleanup."""
    if not _is_event_loop_running():
        # With a `loop_factory`, the thread's current loop stays set, and is not discarded unclosed.
        return asyncio.run(coroutine, loop_factory=asyncio.new_event_loop)
    # Jupyter's event loop is blocked by the calling cell, so use a new loop in a separate thread.
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=copy_context())

    def run_event_loop() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(run_event_loop)
            # polars makes SIGINT restart system calls, so a wait without a timeout is never interrupted.
            while not future.done():
                wait([future], timeout=0.1)
            return future.result()
        except BaseException:  # KeyboardInterrupt, or whatever another signal handler raises.
            with suppress(RuntimeError):  # The task has finished and its loop is closed.
                loop.call_soon_threadsafe(task.cancel)
            raise


def _is_event_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
