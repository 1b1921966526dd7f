"""Running variants of a reviewer over a data set."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import polars as pl
lazy from distributed import Client

from anvil.datasets.cases import CaseResult, Variant, VariantOptions
from anvil.datasets.dataset import Dataset, DatasetSource, TableSource, load_dataset
from anvil.datasets.from_labels import load_stored_labels
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.model_config import (
    ModelConfig,
    ModelLike,
    add_model_config,
    normalize_models,
    to_model_config,
)
from anvil.engine.run import Usage
from anvil.engine.settings import Settings
from anvil.engine.specs import AGENT_KINDS, CHECKS, is_free_spec
from anvil.engine.text import format_count
from anvil.evaluation.llm_judge import Judge
from anvil.evaluation.matching import is_at_defect_location
from anvil.evaluation.results import Results
from anvil.filesystem import PathLike
from anvil.models.session import ModelSession, gather_all
from anvil.packs.contract import Pack
from anvil.packs.loader import load_pack
from anvil.pipeline.estimate import estimate_usage
from anvil.pipeline.executor import execute_plan, validate_models
from anvil.pipeline.options import BudgetOptions, OneOrMany, ReviewOptions, SettingsOptions
from anvil.pipeline.planning import Plan
from anvil.pipeline.setup import open_settings, open_store
from anvil.pipeline.sync import run_blocking
from anvil.reporting.frontend import is_live
from anvil.reporting.progress import show_progress_bar
from anvil.store.store import Store
lazy from anvil.evaluation.distributed import ClusterSession

type Variants = (
    Mapping[str, VariantOptions | OneOrMany[ModelLike]]
    | Iterable[Variant | ModelLike]
    | Variant
    | ModelLike
    | None
)


class ResultsOptions(SettingsOptions, total=False):
    """The options with which `compare` and `calibrate` run an experiment on a data set."""

    data_dir: PathLike | None
    domain: str | None
    judge: ModelLike | None
    model: OneOrMany[Variant | ModelLike] | None
    findings: Mapping[str, TableSource] | None
    repeats: int
    budget: float | BudgetOptions | None
    client: Client | None
    progress: bool | None


_EXPERIMENT_SETTINGS = ("budget", "concurrency", "store", "prices", "domain")
_MODEL_CALL_SETTINGS = (
    "models",
    "verifier",
    "model_configs",
    "packs",
    "retries",
    "timeout",
    "temperature",
    "max_output_tokens",
    "output",
)


@dataclass(frozen=True)
class ExperimentPlan:
    """A validated experiment for which no request has been sent."""

    dataset: Dataset
    settings: Settings
    plans: Mapping[tuple[str, str], Plan]
    """The plans by variant name and case id."""
    repeats: int

    @cached_property
    def is_free(self) -> bool:
        """Whether every reply is recorded, or no model is used."""
        specs = {spec for plan in self.plans.values() for spec in plan.settings.used_specs}
        return all(is_free_spec(self.settings.resolve_model(spec).model) for spec in specs)

    @cached_property
    def estimated_cost(self) -> pl.DataFrame:
        """The estimated usage of each variant, assuming an empty cache."""
        totals: dict[str, Usage] = {}
        for (name, _), plan in self.plans.items():
            totals[name] = sum([estimate_usage(plan)] * self.repeats, totals.get(name, Usage()))
        schema = {"variant": str, "requests": int, "input_tokens": int, "output_tokens": int, "usd": float}
        return pl.DataFrame([{"variant": name, **dict(usage)} for name, usage in totals.items()], schema)

    def __str__(self) -> str:
        cost = self.estimated_cost
        price_text = "at an unknown price" if cost["usd"].has_nulls() else f"about ${cost['usd'].sum():,.2f}"
        return (
            f"{format_count(len(self.plans) * self.repeats, 'review')}: about "
            f"{cost['requests'].sum():,} requests "
            f"and {(cost['input_tokens'] + cost['output_tokens']).sum():,} tokens, {price_text}. "
            "What is cached costs nothing."
        )

    __repr__ = __str__

    async def run_reviews(
        self, session: ModelSession, advance: Callable[[], object] = lambda: None
    ) -> list[CaseResult]:
        """Review in case order, so that an exhausted budget leaves cases that every variant finished."""
        for plan in self.plans.values():
            models, verifier = plan.settings.models, plan.settings.verifier_spec
            model_specs = [model for model in models if model != CHECKS]
            validate_models(
                plan,
                session,
                plan.build_provenance(models, verifier if model_specs else None),
                [*model_specs, verifier],
            )
        # Allow more reviews than concurrent requests, so that no request slot idles during anchoring.
        semaphore = asyncio.Semaphore(self.settings.concurrency * 3 // 2 + 1)

        async def review_case(name: str, case: str, repeat: int) -> CaseResult:
            async with semaphore:
                run = await execute_plan(self.plans[name, case], session, sample=str(repeat or ""))
            advance()
            return CaseResult(name, case, repeat, run)

        return await gather_all(
            review_case(*key, repeat) for repeat in range(self.repeats) for key in self.plans
        )


def plan_experiment(
    dataset: DatasetSource = "bundled",
    variants: Variants = None,
    repeats: int = 1,
    *,
    data_dir: PathLike | None = None,
    **settings: Any,
) -> ExperimentPlan:
    """Plan every review of an experiment. An invalid variant or case raises `InputError`."""
    data = load_dataset(dataset, data_dir)
    if isinstance(repeats, bool) or not isinstance(repeats, int) or repeats < 1:
        raise InputError(f"repeats: expected an integer of 1 or more, got {repeats!r}.")
    for variant in data.variants.values():
        # A data set is untrusted input, and a config selects an endpoint and the key that it receives.
        if data.directory and "model_configs" in variant.settings:
            raise InputError(
                f"{data.name}: [{variant.name}]: a data set may not set model_configs. "
                "Define them in your own settings."
            )
    shared_settings = open_settings(**settings)
    # The session prices requests by name, so a name denotes one config in the whole experiment.
    configs = dict(shared_settings.model_configs)
    selected = _resolve_variants(data, variants, configs)
    if selected and (cases_without_input := [case.id for case in data.cases if case.input is None]):
        raise InputError(
            f"{data.name}: {format_count(len(cases_without_input), 'case has', 'cases have')} no input to "
            "review, such as "
            f"{cases_without_input[0]}. Name no model, to score the findings that the data set holds."
        )
    domains, shared = data.domains, Variant("", **settings)
    by_domain = {}
    for variant in selected:
        for key in variant.settings.keys() & _EXPERIMENT_SETTINGS:
            raise InputError(f"{variant.name}: {key} belongs to the whole experiment. Set it there.")
        variant_settings = open_settings(**shared.with_settings("", **variant.settings).settings)
        if variant.is_isolated:
            allowed_keys = {*shared.settings, *variant.settings, *_EXPERIMENT_SETTINGS, *_MODEL_CALL_SETTINGS}
            variant_settings = Settings(
                **{key: getattr(variant_settings, key) for key in allowed_keys & Settings.model_fields.keys()}
            )
        for spec in variant_settings.used_specs:
            variant_settings.resolve_model(spec)  # Raises for an unknown name.
            if config := variant_settings.model_configs.get(spec):
                add_model_config(configs, spec, config)
        by_domain[variant.name] = {
            domain: _get_domain_pack_and_settings(variant_settings, domain, domains) for domain in domains
        }
    plans = {
        (v.name, c.id): c.create_plan(*by_domain[v.name][c.domain]) for c in data.cases for v in selected
    }
    return ExperimentPlan(data, shared_settings.model_copy(update={"model_configs": configs}), plans, repeats)


def _resolve_variants(dataset: Dataset, variants: Variants, config_names: Collection[str]) -> list[Variant]:
    if variants is None:
        selected = [variant for variant in dataset.variants.values() if "models" in variant.settings]
        if not selected and not dataset.external_results:
            raise InputError(f"{dataset.name} has no recorded reviewers. Name a model, such as `checks`.")
        return selected
    if isinstance(variants, Mapping):
        variants = [
            Variant(name, model=value) if not isinstance(value, Mapping) else Variant(name, **value)
            for name, value in variants.items()
        ]
    selected = [_resolve_variant(dataset, item, config_names) for item in _wrap_in_list(variants)]
    names = Counter(
        [*(variant.name for variant in selected), *{review.reviewer for review in dataset.external_results}]
    )
    for name in (name for name, name_count in names.items() if name_count > 1):
        raise InputError(f"variants: two reviewers are called {name!r}. Rename one.")
    return selected


def _wrap_in_list(value: Any) -> list[Any]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping | ModelConfig)
    return list(value) if is_collection else [value]


def _create_config_variant(value: Any) -> Variant:
    """Return a variant that is named after the config or model object `value`."""
    config = to_model_config(value)
    return Variant(config.display_name, model=config)


def _resolve_variant(dataset: Dataset, value: Any, config_names: Collection[str]) -> Variant:
    """Resolve a string to a variant of the data set, or else to a model."""
    if isinstance(value, Variant):
        return value
    if isinstance(value, Mapping | list | tuple):
        raise InputError("variants: give each a name, as in {'mine': {'model': ...}}.")
    if not isinstance(value, str):
        return _create_config_variant(value)
    if value in dataset.variants:
        if value in config_names:
            raise InputError(
                f"{value!r} is both a variant of {dataset.name} and a model config. Rename the config."
            )
        return dataset.variants[value]
    if ":" not in value and value not in (models := (CHECKS, *AGENT_KINDS, *config_names)):
        hint = suggest_name(value, {*dataset.variants, *models})
        raise InputError(
            f"{value!r} is neither a variant of {dataset.name} nor a model such as openai:gpt-6.1-sol. {hint}"
        )
    return Variant(value, model=value)


def _get_domain_pack_and_settings(
    settings: Settings, domain: str, domains: Sequence[str]
) -> tuple[Pack[Any], Settings]:
    """Return the pack of `domain`, and the settings restricted to that pack's rule names and prompts."""
    update: dict[str, Any] = {"domain": domain}
    if settings.without_rules:
        names = {d: {rule.name for rule in load_pack(d, settings.packs).rules} for d in domains}
        other_rule_names = set().union(*names.values()) - names[domain]
        update["without_rules"] = tuple(
            name for name in settings.without_rules if name not in other_rule_names
        )
    if (directory := settings.prompts) and (directory / domain).is_dir():
        update["prompts"] = directory / domain
    elif directory and any(directory.glob("*/*.md")) and not any(directory.glob("*.md")):
        update["prompts"] = None
    return load_pack(domain, settings.packs), settings.model_copy(update=update)


def preview(
    dataset: DatasetSource = "bundled",
    variants: Variants = None,
    repeats: int = 1,
    *,
    data_dir: PathLike | None = None,
    **settings: Unpack[ReviewOptions],
) -> pl.DataFrame:
    """Estimate the cost of an experiment without sending a request.

    Args:
        dataset: A data set, or anything that `load_dataset` accepts.
        variants: The reviewers, as for `experiment`.
        repeats: The number of reviews of each case by each variant.
        data_dir: A directory with clones of the public data sets.
        **settings: Settings that all variants share.

    Returns:
        One row per variant, with its requests, tokens and US dollars, assuming an empty cache.

    Raises:
        InputError: The data set, a variant or a setting is invalid.

    Example:
        >>> import anvil
        >>> anvil.preview("bundled", {"sonnet": "anthropic:claude-sonnet-5-5"})["variant"].to_list()
        ['sonnet']
    """
    return plan_experiment(dataset, variants, repeats, data_dir=data_dir, **settings).estimated_cost


def experiment(
    dataset: DatasetSource = "bundled",
    variants: Variants = None,
    repeats: int = 1,
    budget: float | BudgetOptions | None = None,
    *,
    data_dir: PathLike | None = None,
    judge: ModelLike | None = None,
    client: Client | None = None,
    progress: bool | None = None,
    **settings: Unpack[VariantOptions],
) -> Results:
    """Review each case with each variant, and score the findings.

    Every reply is cached, so repeating the call resumes an experiment that an interrupt or the budget
    stopped. The call blocks, and also works inside Jupyter's event loop. `aexperiment` is the coroutine.

    Args:
        dataset: A data set, or anything that `load_dataset` accepts.
        variants: A mapping from names to models or settings, or a list of models, names of the data
            set's variants and `Variant` objects. The default is the data set's recorded variants.
        repeats: The number of reviews of each case by each variant.
        budget: A hard limit that includes the judge: US dollars, or `requests`, `tokens` and `usd`.
        data_dir: A directory with clones of the public data sets.
        judge: A model that matches findings to defects. The default is word overlap.
        client: A Dask client whose workers send the requests.
        progress: Whether to display the estimate and a progress bar. None decides automatically.
        **settings: Settings that all variants share.

    Returns:
        The scored reviews and findings. A failed review is recorded in them, not raised.

    Raises:
        InputError: The data set, a variant or a setting is invalid.

    Example:
        >>> import anvil
        >>> anvil.experiment("bundled", ["default", "exhaustive"]).reviewers
        ['default', 'exhaustive']
    """
    return run_blocking(
        aexperiment(
            dataset,
            variants,
            repeats,
            budget,
            data_dir=data_dir,
            judge=judge,
            client=client,
            progress=progress,
            **settings,
        )
    )


async def aexperiment(
    dataset: DatasetSource = "bundled",
    variants: Variants = None,
    repeats: int = 1,
    budget: float | BudgetOptions | None = None,
    *,
    data_dir: PathLike | None = None,
    judge: ModelLike | None = None,
    client: Client | None = None,
    progress: bool | None = None,
    **settings: Unpack[VariantOptions],
) -> Results:
    """Run `experiment` as a coroutine.

    Args:
        dataset: A data set, or anything that `load_dataset` accepts.
        variants: The reviewers, as for `experiment`.
        repeats: The number of reviews of each case by each variant.
        budget: A hard limit that includes the judge: US dollars, or `requests`, `tokens` and `usd`.
        data_dir: A directory with clones of the public data sets.
        judge: A model that matches findings to defects. The default is word overlap.
        client: A Dask client whose workers send the requests.
        progress: Whether to display the estimate and a progress bar. None decides automatically.
        **settings: Settings that all variants share.

    Returns:
        The scored reviews and findings. A failed review is recorded in them, not raised.

    Raises:
        InputError: The data set, a variant or a setting is invalid.

    Example:
        >>> import asyncio, anvil
        >>> asyncio.run(anvil.aexperiment("bundled", "default")).reviewers
        ['default']
    """
    limits = budget if budget is None or isinstance(budget, Mapping) else {"usd": budget}
    options = normalize_models({**settings, "judge": judge}, ["judge"])
    judge_spec: str | None = options.pop("judge")
    experiment_plan = plan_experiment(dataset, variants, repeats, data_dir=data_dir, budget=limits, **options)
    data, shared = experiment_plan.dataset, experiment_plan.settings
    if progress is not False and not experiment_plan.is_free:
        print(experiment_plan, file=sys.stdout if is_live() else sys.stderr)
    # Replayed runs are free to reproduce, so keep them out of the user's store.
    with Store(None) if experiment_plan.is_free and not judge_spec else open_store(None, shared) as store:
        async with _create_session(shared, store, client) as session:
            if judge_spec:
                session.get_backend(judge_spec)
            with show_progress_bar(
                len(experiment_plan.plans) * repeats, "Reviewing", "review", progress
            ) as advance:
                case_results = await experiment_plan.run_reviews(session, advance)
            results = Results(
                data, (*case_results, *data.external_results), tuple(load_stored_labels(shared))
            )
            if judge_spec:
                results = replace(
                    results, judge=await _judge_findings_against_defects(Judge(judge_spec), results, session)
                )
            cached = sum(review.run.usage.cached for review in case_results if review.run)
            return replace(results, usage=session.sender.budget_tracker.spent + Usage(cached=cached))


def get_or_run_results(
    dataset: Results | DatasetSource,
    reviewers: str | Sequence[str] | None = None,
    *,
    data_dir: PathLike | None = None,
    domain: str | None = None,
    judge: ModelLike | None = None,
    model: OneOrMany[Variant | ModelLike] | None = None,
    findings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Results:
    """Filter existing results, or run an experiment on the data set's reviewers, `model` and `findings`."""
    if isinstance(dataset, Results):
        unused = {"data_dir": data_dir, "judge": judge, "model": model, "findings": findings, **options}
        for name in (name for name, value in unused.items() if value is not None):
            raise InputError(f"{name}: cannot be applied to existing results. Pass it to `experiment`.")
        return dataset.select(reviewers, domain=domain)
    options = normalize_models({**options, "judge": judge}, ["judge"])
    judge_spec: str | None = options.pop("judge")
    data = load_dataset(dataset, data_dir, judge=judge_spec)
    for tool, tool_findings in (findings or {}).items():
        data = data.with_findings(tool, tool_findings)
    data = data.select(domain=domain)
    names = [reviewers] if isinstance(reviewers, str) else list(reviewers or ())
    models = [
        item if isinstance(item, str | Variant) else _create_config_variant(item)
        for item in _wrap_in_list(() if model is None else model)
    ]
    valid_names = {*data.variants, *(review.reviewer for review in data.external_results)}
    for name in set(names) - valid_names:
        raise InputError(f"{data.name} has no reviewer {name!r}. {suggest_name(name, valid_names)}")
    variants = [*(data.variants[name] for name in names if name in data.variants), *models]
    # If the publisher judged the data set, `judge` already selected one of the publisher's judges.
    results = experiment(
        data,
        variants if names or models else None,
        judge=judge_spec if data.judge_decisions is None else None,
        **options,
    )
    return results.select(names and names + [m if isinstance(m, str) else m.name for m in models])


def _create_session(settings: Settings, store: Store, client: Client | None) -> ModelSession:
    if client is None:
        return ModelSession(settings, store)
    return ClusterSession(settings, store, client)


async def _judge_findings_against_defects(judge: Judge, results: Results, session: ModelSession) -> Judge:
    pairs = (
        (span.message, defect.description)
        for review in results.case_results
        for span, row in zip(review.spans, review.rows, strict=True)
        for defect in results.cases[review.case].defects
        if row.get("defects") is None and is_at_defect_location(span, defect)
    )
    await judge.judge_pairs(pairs, session)
    return judge
