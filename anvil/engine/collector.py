"""Pauses Python's cyclic garbage collector while many long-lived objects are allocated."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector inside the block, and then restore its previous state.

    Otherwise it traces the growing heap repeatedly. On Python 3.15 the saving is significant only when a
    large table is read and planned: see docs/benchmarks.md.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
