"""Selecting, identifying and validating the variants that a tuning session compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anvil.datasets.cases import Variant
from anvil.datasets.dataset import Dataset
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.model_config import ModelLike
from anvil.engine.records import hash_json
from anvil.engine.specs import CHECKS
from anvil.optimization.edits import is_recorded
from anvil.pipeline.options import OneOrMany
from anvil.pipeline.planning import Plan

_TUNABLE_SETTINGS = {
    "models",
    "verifier",
    "model_configs",
    "prompts",
    "review_prompt",
    "verify_prompt",
    "rules",
    "without_rules",
}


class TrialNotRunError(InputError):
    """A trial cannot run: there is no edit, no model to call, or no unused held-out group."""


@dataclass(frozen=True)
class Ablation:
    """A variant that equals the baseline without the rule `rule_name`."""

    rule_name: str
    variant: Variant


def select_variants(
    dataset: Dataset,
    baseline: str | None,
    candidate: str | None,
    model: OneOrMany[ModelLike] | None,
    *,
    has_edits: bool,
) -> tuple[Variant, Variant]:
    """Return the baseline and the initial candidate. `model` replaces their recorded replies."""

    def get_variant(name: str) -> Variant:
        if name not in dataset.variants:
            raise InputError(
                f"{dataset.name} has no variant {name!r}. {suggest_name(name, dataset.variants)}"
            )
        variant = dataset.variants[name]
        return variant if model is None else variant.with_settings(name, model=model, verifier=None)

    # The `checks` reviewer has no prompt to tune.
    models = {name: variant.settings.get("models") for name, variant in dataset.variants.items()}
    names = [name for name, specs in models.items() if (model or specs) and specs not in (CHECKS, (CHECKS,))]
    if baseline or names:
        baseline_variant = get_variant(baseline or names[0])
    elif model:
        baseline_variant = Variant("baseline", model=model)
    else:
        raise InputError(f"{dataset.name} has no recorded reviewer to tune. Set the parameter model.")
    other_names = [name for name in names if name != baseline_variant.name]
    candidate = candidate or (other_names[-1] if other_names and not has_edits else None)
    return baseline_variant, get_variant(candidate) if candidate else baseline_variant


def build_ablations(baseline: Variant, plans: Sequence[Plan]) -> list[Ablation]:
    """Build one ablation for each rule that a bundle of the baseline's `plans` uses."""
    if is_recorded(plans[0]):
        raise TrialNotRunError("ablate: no replies were recorded without each rule. Set the parameter model.")
    names = sorted({rule.name for plan in plans for bundle in plan.bundles for rule in bundle.rules})
    excluded = plans[0].settings.without_rules
    return [
        Ablation(name, baseline.with_settings(f"without {name}", without_rules=(*excluded, name)))
        for name in names
    ]


def hash_planning_settings(plan: Plan) -> str:
    """Hash the settings other than models, prompts and rules."""
    return hash_json(_dump_planning_settings(plan))


def hash_plan(plan: Plan) -> str:
    """Hash the models, prompts, rules and settings that identify a plan's reviewer."""
    provenance = plan.build_provenance(plan.settings.models, plan.settings.verifier_spec)
    return hash_json(provenance.model_dump(), _dump_planning_settings(plan))


def check_runnable(candidate: Plan, baseline: Plan, initial_candidate: Plan) -> None:
    """Raise `TrialNotRunError` if the candidate equals the baseline, or its recording lacks its edit."""
    if hash_plan(candidate) == hash_plan(baseline):
        raise TrialNotRunError("The candidate is still the baseline. Edit a prompt or a rule.")
    if is_recorded(candidate) and not any(
        (candidate.settings.models, candidate.prompts.hash, candidate.rules)
        == (recorded.settings.models, recorded.prompts.hash, recorded.rules)
        for recorded in (initial_candidate, baseline)
    ):
        raise TrialNotRunError("No replies were recorded for this edit. Set the parameter model to run it.")


def _dump_planning_settings(plan: Plan) -> dict[str, Any]:
    return plan.settings.model_dump(mode="json", exclude=_TUNABLE_SETTINGS)
