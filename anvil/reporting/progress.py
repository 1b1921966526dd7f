"""Progress bars and messages, for a terminal or a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from threading import Event, Thread

lazy from tqdm.auto import tqdm

from anvil.engine.text import escape_control_characters
from anvil.reporting.frontend import is_live


def select_progress_writer(progress: bool | Callable[[str], object] | None) -> Callable[[str], object]:
    """Return the receiver of progress messages. If `progress` is None, a terminal or notebook prints them."""
    if callable(progress):
        return progress
    if progress or (progress is None and ("ipykernel" in sys.modules or sys.stderr.isatty())):
        return lambda message: print(escape_control_characters(message), flush=True)
    return lambda message: None


@contextmanager
def show_progress_bar(
    total: int, label: str, unit: str, show: bool | None = None
) -> Iterator[Callable[[], object]]:
    """Yield a function that advances the bar.

    By default it appears after a second, in interactive use only.
    """
    if show is None:
        show = is_live() or sys.stderr.isatty()
    if not (show and total):
        yield lambda: None
        return
    stopped = Event()

    def refresh_until_stopped() -> None:
        # tqdm redraws only on an update, and one model call can take minutes.
        while not stopped.wait(1):
            bar.update(0)

    with tqdm(total=total, desc=label, unit=unit, leave=False, delay=0.9, miniters=0, smoothing=0) as bar:
        refresh_thread = Thread(target=copy_context().run, args=[refresh_until_stopped], daemon=True)
        refresh_thread.start()
        try:
            yield bar.update
        finally:
            stopped.set()
            refresh_thread.join()
