"""Benchmarks how the checks of the graph packs scale on a chain and on a cycle."""

from collections.abc import Iterator
from functools import partial

import anvil
from benchmarks.harness import Measurement, measure_in_subprocess, measure_scaling
from tests.support.graph_inputs import BUILDERS, make_chain


def _measure_scaling(domain: str, shape: str) -> Iterator[Measurement]:
    small, large = (
        partial(anvil.review, input=BUILDERS[domain](make_chain(size, shape == "cycle")), domain=domain)
        for size in (1_000, 10_000)
    )
    return measure_scaling(f"{domain}, a {shape} of 1,000 nodes", small, large)


def measure() -> Iterator[Measurement]:
    for domain in BUILDERS:
        for shape in ("chain", "cycle"):
            yield from measure_in_subprocess(_measure_scaling, domain, shape)
