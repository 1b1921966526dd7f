"""`anvil.probe`, its result, and the widget of the `probe` notebook.

`anvil.probing` does the computation. This module supplies what that package may not import: data sets,
the Dask cluster and the chart.
"""

from __future__ import annotations  # Reading the signature must not import Dask, which is optional.

from collections.abc import Iterable
from functools import partial
from typing import Unpack

lazy import altair as alt
lazy from distributed import Client

from anvil.engine.errors import InputError
from anvil.filesystem import PathLike
from anvil.probing.claim_generation import PER_KIND
from anvil.probing.inputs import collect_inputs
from anvil.probing.result import ProbeResult
from anvil.probing.runner import read_baseline, run_probe
from anvil.sources.review_input import ReviewInput
lazy from anvil.datasets.dataset import Dataset, load_dataset
lazy from anvil.evaluation.distributed import map_work
lazy from anvil.lab.charts.probe import plot_probe_heat_map
lazy from anvil.lab.widgets.probe import build_trial_browser
lazy from anvil.pipeline.options import Frame, InputSource, SettingsOptions

__all__ = ["Probe", "build_trial_browser", "probe"]


class Probe(ProbeResult):
    """The result of `anvil.probe`. Iterating over it yields a row for each domain and mode."""

    def chart(self) -> alt.LayerChart:
        """Plot the share of true claims that each domain anchors in each mode.

        Returns:
            An Altair heat map, in which a cell with a gap is orange.

        Example:
            >>> import anvil
            >>> chart = anvil.probe(domain="code-review").chart()
        """
        chart: alt.LayerChart = plot_probe_heat_map(self)
        return chart


def probe(
    target: str | None = None,
    *,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    dataset: Dataset | PathLike | Frame | None = None,
    domain: str | Iterable[str] | None = None,
    derive: bool = False,
    per_kind: int = PER_KIND,
    seed: int = 0,
    baseline: ProbeResult | PathLike | None = None,
    client: Client | None = None,
    **settings: Unpack[SettingsOptions],
) -> Probe:
    """Anchor true and false claims with the production anchorer, in the modes M1, M2, M3 and full.

    Without an input, the claims come from the packs' fixtures. With `target`, `repo`, `input` or `dataset`,
    they are generated from that input. No model is called and nothing is stored.

    Args:
        target: A commit, range or path in `repo`.
        repo: The git repository.
        input: A diff or a domain's input, instead of a target.
        dataset: A data set, or anything that `anvil.load_dataset` accepts. Each of its inputs is probed.
        domain: One or more pack ids. The default is every pack, or the configured domain for your input.
        derive: Whether to also generate claims from the fixtures' inputs.
        per_kind: The maximum number of generated claims of each kind, for each input.
        seed: The seed for sampling the generated claims.
        baseline: A previous result, or its JSON file, to check for regressions.
        client: A Dask client. Each input is then probed on a worker.
        **settings: Settings such as `packs` and `exclude`.

    Returns:
        The counts and the diagnosis for each domain and mode, and the outcome of every claim.

    Raises:
        InputError: A domain is unknown, the arguments conflict, or an input or the baseline is invalid.

    Example:
        >>> import anvil
        >>> anvil.probe(domain="code-review").diagnoses
        {'code-review': 'no gap'}
    """
    baseline_rows = None if baseline is None else read_baseline(baseline)
    inputs = collect_inputs(
        target,
        repo=repo,
        input=input,
        load_cases=None if dataset is None else partial(_load_case_inputs, dataset),
        domain=domain,
        derive=derive,
        per_kind=per_kind,
        seed=seed,
        **settings,
    )
    if baseline_rows and (domain or any(argument is not None for argument in (target, repo, input))):
        baseline_rows = [row for row in baseline_rows if row.domain in inputs.domains]
    result = run_probe(inputs, baseline_rows, None if client is None else partial(map_work, client=client))
    return Probe(result.rows, result.trials, result.regressions)


def _load_case_inputs(source: Dataset | PathLike | Frame) -> list[tuple[str, ReviewInput]]:
    """Return the domain and the input of each case that has an input."""
    dataset = load_dataset(source)
    cases = [(c.domain, ReviewInput(c.id, c.input)) for c in dataset.cases if c.input is not None]
    if not cases:
        raise InputError(
            f"{dataset.name}: no case has an input to derive claims from. Give another data set."
        )
    return cases
