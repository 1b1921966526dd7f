"""A session for tuning a reviewer's prompts and rules, with part of the data set held out.

Selecting the best of many edits on the same cases overestimates its quality. Only the first evaluation on the
held-out cases is unbiased.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import polars as pl
from pydantic import Field

from anvil.datasets.cases import Variant
from anvil.datasets.dataset import Dataset, DatasetSource, load_dataset
from anvil.engine.errors import validate_input
from anvil.engine.model_config import ModelLike
from anvil.engine.records import Record
from anvil.engine.rules import Rule
from anvil.engine.text import format_count
from anvil.evaluation.experiments import experiment, plan_experiment
from anvil.evaluation.results import Results
from anvil.filesystem import PathLike
from anvil.optimization.candidates import (
    build_ablations,
    check_runnable,
    hash_plan,
    hash_planning_settings,
    select_variants,
)
from anvil.optimization.edits import EditImpact, compute_edit_impact, save_prompts_and_rules
from anvil.optimization.held_out import register_held_out_evaluation
from anvil.optimization.trials import Trial, compute_rule_impact
from anvil.pipeline.options import OneOrMany, SettingsOptions
from anvil.pipeline.planning import Plan

__all__ = ["Tuning"]


class _TuningParameters(Record):
    held_out: float
    seed: int
    repeats: int = Field(ge=1)
    budget: float | None = Field(ge=0)


class Tuning:
    """A baseline variant, and a candidate that is edited and compared with it.

    Args:
        dataset: A data set, or anything that `load_dataset` accepts.
        domain: The pack to tune. The default is the data set's most frequent domain.
        data_dir: A directory with clones of the public data sets.
        baseline: The name of a variant of the data set. The default is its first.
        candidate: The name of another variant. The default is the last, or the baseline if `edits` is set.
        model: One or more models to call instead of replaying recordings.
        held_out: The fraction of groups to hold out.
        seed: Selects the held-out groups.
        repeats: The number of reviews of each case.
        budget: A hard limit in US dollars for the entire session.
        **edits: Settings to apply to the candidate, such as `prompts`, `rules` and `without_rules`.

    Raises:
        InputError: An argument is invalid, or there is neither a recorded variant nor a `model`.

    Example:
        >>> from anvil.lab.tuning.session import Tuning
        >>> Tuning("bundled").baseline.name
        'default'
    """

    def __init__(
        self,
        dataset: DatasetSource = "bundled",
        domain: str | None = None,
        *,
        data_dir: PathLike | None = None,
        baseline: str | None = None,
        candidate: str | None = None,
        model: OneOrMany[ModelLike] | None = None,
        held_out: float = 0.3,
        seed: int = 0,
        repeats: int = 1,
        budget: float | None = None,
        **edits: Unpack[SettingsOptions],
    ) -> None:
        arguments = {"held_out": held_out, "seed": seed, "repeats": repeats, "budget": budget}
        parameters = validate_input(_TuningParameters, arguments, "tune")
        data = load_dataset(dataset, data_dir)
        self.domain: str = domain or data.frame["domain"].mode().sort()[0]
        self.working, self.held_out = data.select(domain=self.domain).split(
            parameters.held_out, parameters.seed
        )
        self.repeats, self.budget, self.spent_usd = parameters.repeats, parameters.budget, 0.0
        self._plans: dict[str, list[Plan]] = {}
        self._trials: dict[str, Trial] = {}
        overrides: dict[str, Any] = {name: value for name, value in edits.items() if value is not None}
        self.baseline, self.candidate = select_variants(
            data, baseline, candidate, model, has_edits=bool(overrides)
        )
        self._initial_candidate = self.candidate
        self.is_example = isinstance(dataset, str) and dataset == "bundled" and model is None
        if overrides:
            self.edit_candidate(**overrides)

    def plan_first_case(self, variant: Variant | None = None) -> Plan:
        """Plan one case, to obtain the prompts and rules of `variant` (by default the candidate)."""
        single_case = replace(self.working, cases=self.working.cases[:1], external_results=())
        return next(iter(plan_experiment(single_case, [variant or self.candidate]).plans.values()))

    def edit_candidate(self, **settings: Unpack[SettingsOptions]) -> None:
        """Apply `settings` to the candidate. Invalid settings raise `InputError` and leave it unchanged."""
        edited = self.candidate.with_settings(
            "edited" if self.baseline.name != "edited" else "edited again", **settings
        )
        self.plan_first_case(edited)
        self.candidate = edited

    def edit_rule(self, rule: Rule, replaces: str | None = None) -> None:
        """Add a rule to the candidate, replacing any rule of the same name.

        Args:
            rule: The new rule.
            replaces: The name of another rule to remove.

        Raises:
            InputError: `replaces` names no rule.

        Example:
            >>> import anvil
            >>> Tuning().edit_rule(anvil.Rule(name="money", match=("*.py",), text="Money is never a float."))
        """
        settings = self.plan_first_case().settings
        excluded_rules = {*settings.without_rules, replaces or rule.name} - {rule.name}
        self.edit_candidate(rules=(*settings.rules, rule), without_rules=sorted(excluded_rules))

    def remove_rule(self, name: str) -> None:
        """Remove the rule called `name` from the candidate."""
        self.edit_candidate(without_rules=(*self.plan_first_case().settings.without_rules, name))

    def preview(self) -> EditImpact:
        """Preview the candidate without calling a model.

        Returns:
            The rendered prompt, its diff, the affected bundles and the estimated cost.

        Example:
            >>> impact = Tuning(without_rules="python").preview()
        """
        before, after = self._plan_working_cases(self.baseline), self._plan_working_cases(self.candidate)
        return compute_edit_impact(before, after, self.plan_first_case(), self.repeats)

    def run(self) -> Trial:
        """Compare the candidate with the baseline on the working cases. Unchanged requests are cached.

        Returns:
            The paired differences, and the findings that were gained and lost.

        Raises:
            InputError: The candidate equals the baseline, or it has no recording and `model` is not set.

        Example:
            >>> trial = Tuning("bundled").run()
        """
        if (key := hash_plan(self.plan_first_case())) not in self._trials:
            trial = self._run_trial(self.working)
            # Do not cache an incomplete trial: another run may complete it.
            if set(trial.results.reviews["status"]) != {"complete"}:
                return trial
            self._trials[key] = trial
        return self._trials[key]

    def measure_rules(self, ablate: bool = False) -> pl.DataFrame:
        """Measure the impact of each baseline rule. `ablate` reviews again without each, at model cost."""
        plans = self._plan_working_cases(self.baseline)
        ablations = build_ablations(self.baseline, plans) if ablate else []
        results = self._run_within_budget(
            self.working, [self.baseline, *(ablation.variant for ablation in ablations)]
        )
        reviewer_by_rule = {ablation.rule_name: ablation.variant.name for ablation in ablations}
        return compute_rule_impact(results, self.baseline.name, plans, reviewer_by_rule)

    def run_held_out(self, allow_reuse: bool = False) -> Trial:
        """Compare the candidate with the baseline on the held-out cases.

        The store records the evaluation. Another candidate on any of the same groups raises `InputError`,
        unless `allow_reuse` is set; its result then includes a warning.
        """
        self._check_runnable()
        if self.is_example:
            return self._run_trial(self.held_out)
        previous_count = register_held_out_evaluation(
            self.plan_first_case(self.baseline),
            self.plan_first_case(),
            domain=self.domain,
            candidate_name=self.candidate.name,
            groups=self.held_out.groups,
            allow_reuse=allow_reuse,
        )
        return replace(self._run_trial(self.held_out), previous_evaluation_count=previous_count)

    def save_candidate(self, output_directory: PathLike) -> Path:
        """Write the candidate's prompts and rules to a new directory, for `anvil review --config`."""
        return save_prompts_and_rules(self.plan_first_case(), Path(output_directory))

    def __repr__(self) -> str:
        return (
            f"Tuning {self.domain} on {format_count(len(self.working), 'case')} of {self.working.name}, with "
            f"{len(self.held_out):,} more held out. Baseline: {self.baseline.name}. "
            f"Candidate: {self.candidate.name}."
        )

    def _plan_working_cases(self, variant: Variant) -> list[Plan]:
        """Plan each working case. Variants that differ only in prompts, rules or models share plans."""
        key = hash_planning_settings(self.plan_first_case(variant))
        if key not in self._plans:
            self._plans[key] = list(plan_experiment(self.working, [variant]).plans.values())
        return self._plans[key]

    def _check_runnable(self) -> None:
        check_runnable(
            self.plan_first_case(),
            self.plan_first_case(self.baseline),
            self.plan_first_case(self._initial_candidate),
        )

    def _run_trial(self, data: Dataset) -> Trial:
        self._check_runnable()
        results = self._run_within_budget(data, [self.baseline, self.candidate])
        return Trial(results, self.baseline.name, self.candidate.name)

    def _run_within_budget(self, data: Dataset, variants: list[Variant]) -> Results:
        remaining_budget = None if self.budget is None else max(self.budget - self.spent_usd, 0.0)
        results = experiment(replace(data, external_results=()), variants, self.repeats, remaining_budget)
        self.spent_usd += results.usage.usd or 0.0
        return results
