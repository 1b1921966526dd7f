"""`tiers`, which compares anchoring strategies, and the charts and widgets of the `tiers` notebook."""

from collections.abc import Iterable
from typing import Unpack

from anvil.datasets.dataset import Dataset
from anvil.engine.errors import InputError
from anvil.engine.run import Run
from anvil.engine.settings import Settings
from anvil.evaluation.bounds import compute_lower_bound
from anvil.evaluation.experiments import experiment
from anvil.filesystem import PathLike
from anvil.pipeline.options import InputSource, SettingsOptions
from anvil.pipeline.setup import open_settings, open_store
from anvil.probing.inputs import collect_inputs, split_names
from anvil.probing.tier_comparison import NamedRun, TierComparison, collect_anchor_comparisons
lazy from anvil.lab.charts.tiers import plot_line_drift, plot_reviewer_outcomes, plot_transition_matrices
lazy from anvil.lab.widgets.tiers import (
    build_reviewer_browser,
    build_strategy_browser,
    render_reviewer_examples,
    render_strategy_examples,
)

__all__ = [
    "TierComparison",
    "build_reviewer_browser",
    "build_strategy_browser",
    "plot_line_drift",
    "plot_reviewer_outcomes",
    "plot_transition_matrices",
    "render_reviewer_examples",
    "render_strategy_examples",
    "tiers",
]


def tiers(
    target: str | None = None,
    *,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    domain: str | Iterable[str] | None = None,
    runs: str | Run | Iterable[str | Run] | None = None,
    dataset: Dataset | PathLike | None = None,
    **settings: Unpack[SettingsOptions],
) -> TierComparison:
    """Anchor the same claims with eight strategies, and compare their tiers. No model is called.

    Reviewers' claims come from `runs` or `dataset`. Claims of known truth are generated from `target` or
    `input`, or else from the inputs of those reviews. With no argument, the packs' fixtures and the bundled
    data set are used.

    Args:
        target: A commit, range or path in `repo`.
        repo: The git repository, whose store contains `runs`.
        input: A diff or a domain's input, instead of a target.
        domain: One or more pack ids to restrict the comparison to.
        runs: Runs, their ids, "latest" or "all".
        dataset: A data set with recorded reviewers, instead of `runs`.
        **settings: Settings such as `packs` and `exclude`.

    Returns:
        Every claim with its anchor under each strategy, and frames that summarise them.

    Raises:
        InputError: Both `runs` and `dataset` are given, a pack or a run cannot be loaded, or there is no
            claim to compare.

    Example:
        >>> from anvil.lab.probing.tiers import tiers
        >>> result = tiers(domain="user-feedback")
        >>> sorted(result.reviewers["reviewer"])
        ['bare', 'default', 'exhaustive']
    """
    if runs is not None and dataset is not None:
        raise InputError("Give `runs` or a `dataset`, not both.")
    resolved_settings = open_settings(repo, **settings)
    has_user_input = target is not None or input is not None or (repo is not None and runs is None)
    reviews = _replay_dataset(dataset) if runs is None else _load_runs(runs, repo, resolved_settings)
    inputs = None
    if has_user_input or not reviews:
        input_repo = repo if has_user_input else None
        inputs = collect_inputs(target, repo=input_repo, input=input, domain=domain, derive=True, **settings)
    if not has_user_input and runs is None and dataset is None:
        reviews = _replay_dataset("bundled")
    return TierComparison(
        collect_anchor_comparisons(inputs, reviews, domain, resolved_settings), compute_lower_bound
    )


def _replay_dataset(dataset: Dataset | PathLike | None) -> list[NamedRun]:
    """Return the runs that `dataset` contains or can replay, with the names of their variants."""
    if dataset is None:
        return []
    results = experiment(dataset, progress=False)
    if not results.runs:
        raise InputError(f"dataset: {results.dataset.name} has no findings with quotes. Give another.")
    return [(name, run) for (name, _, _), run in results.runs.items()]


def _load_runs(
    runs: str | Run | Iterable[str | Run], repo: PathLike | None, settings: Settings
) -> list[NamedRun]:
    requested = (
        split_names(runs) if isinstance(runs, str) else [runs] if isinstance(runs, Run) else list(runs)
    )
    with open_store(repo, settings) as store:
        if requested == ["all"] and not (requested := [row["id"] for row in store.list_runs()]):
            raise InputError(
                f"runs: the store in {store.directory} is empty. Run a review first, or set `repo`."
            )
        return [(None, run if isinstance(run, Run) else store.load_run(run.strip())) for run in requested]
