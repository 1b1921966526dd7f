"""Timing functions. A benchmark is a module here with `measure() -> Iterator[Measurement]`."""

import gc
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

ANVIL = str(Path(sys.executable).with_name("anvil"))
PAIR_COUNT = 7


@dataclass(frozen=True)
class Measurement:
    """One measurement and its optional target bounds."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def meets_target(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return not (too_high or (self.at_least is not None and self.value < self.at_least))


def measure_in_subprocess(
    measure: Callable[..., Iterator[Measurement]], *arguments: Any
) -> list[Measurement]:
    """Run `measure` in a new process, because a heap left by previous work slows large inputs most."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_collect_measurements, measure, *arguments).result()


def _collect_measurements(
    measure: Callable[..., Iterator[Measurement]], *arguments: Any
) -> list[Measurement]:
    return list(measure(*arguments))


def measure_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum wall time of `repeats` runs, which is the least affected by other processes."""
    times = []
    for _ in range(repeats):
        gc.collect()
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def measure_command_seconds(*argv: object, repeats: int = 3, allow: tuple[int, ...] = (0,)) -> float:
    """Return the minimum wall time of a command. An exit status outside `allow` is an error."""

    def run_command() -> None:
        process = subprocess.run([str(argument) for argument in argv], capture_output=True, text=True)
        if process.returncode not in allow:
            raise RuntimeError(f"{argv} exited with {process.returncode}: {process.stderr[-500:]}")

    return measure_seconds(run_command, repeats)


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Return the peak memory that Python objects use during the call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_scaling(
    name: str, run_small: Callable[[], object], run_large: Callable[[], object]
) -> Iterator[Measurement]:
    """Measure the growth of time and memory for an input that is ten times larger.

    Ten consecutive runs of the small input are paired with one run of the large input, so that both see
    the same machine load. The growth is the median ratio of several pairs.
    """

    def run_small_ten_times() -> None:
        for _ in range(10):
            run_small()

    run_small()
    pairs = [
        (measure_seconds(run_small_ten_times, 1) / 10, measure_seconds(run_large, 1))
        for _ in range(PAIR_COUNT)
    ]
    ratios = sorted(large_seconds / small_seconds for small_seconds, large_seconds in pairs)
    small_seconds, large_seconds = map(median, zip(*pairs, strict=True))
    detail = f"{small_seconds:.3f} s, {large_seconds:.3f} s; pairs from {ratios[0]:.1f} to {ratios[-1]:.1f}"
    yield Measurement(f"{name}, 10x the input: time", median(ratios), "x", 12, detail=detail)
    yield Measurement(
        f"{name}, 10x the input: memory",
        measure_peak_bytes(run_large) / measure_peak_bytes(run_small),
        "x",
        12,
    )
