"""Previewing and saving an edit to prompts or rules: its diff, the affected bundles and the cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import unified_diff
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from anvil.engine.model_config import ModelConfig
from anvil.engine.rules import Rule, select_rules
from anvil.engine.run import Usage
from anvil.engine.specs import REPLAY
from anvil.engine.text import format_count
from anvil.filesystem import translate_file_errors
from anvil.packs.prompt_templates import Prompts
from anvil.pipeline.estimate import estimate_usage
from anvil.pipeline.planning import Bundle, Plan
from anvil.reporting.cards import render_diff
from anvil.reporting.html import View, note, render_preformatted, stack
from anvil.reporting.summary import format_usage

REFERENCE_PRICE_MODEL = "anthropic:claude-sonnet-5-5"
"""The model whose prices are used to estimate an edit when the variants only replay recordings."""


def is_recorded(plan: Plan) -> bool:
    return any(config.model.startswith(REPLAY) for config in _resolve_models(plan, plan.settings.models))


def _resolve_models(plan: Plan, specs: Sequence[str | None]) -> list[ModelConfig]:
    """Return the configs of `specs` without their names, which do not affect the cache."""
    return [plan.settings.resolve_model(spec).model_copy(update={"name": None}) for spec in specs if spec]


def serialize_rule(rule: Rule) -> str:
    """Serialize a rule in the format of a rule file."""
    front_matter = rule.model_dump(mode="json", by_alias=True, exclude={"text"}, exclude_none=True)
    dumped = yaml.safe_dump(
        front_matter, sort_keys=False, allow_unicode=True, default_flow_style=None, width=inf
    )
    return f"---\n{dumped}---\n{rule.text}\n"


@dataclass(frozen=True, repr=False)
class EditImpact:
    """The effect of an edit. Unaffected bundles keep their cached replies."""

    bundle_count: int
    affected_bundles: list[tuple[str, str]]
    """The case and the paths of each bundle that must be reviewed again."""
    reverified_count: int
    """The number of other bundles to verify again because the verifier changed."""
    cost: Usage
    priced_as: str | None
    prompt_diff: list[str]
    prompt: str

    @property
    def sentence(self) -> str:
        if not (self.affected_bundles or self.reverified_count):
            return (
                f"The edit touches none of {format_count(self.bundle_count, 'bundle')}, so "
                f"no request is repeated."
            )
        reverified_clause = (
            f", and {self.reverified_count:,} more are verified again" if self.reverified_count else ""
        )
        rates = f", at the rates of {self.priced_as}" if self.priced_as else ""
        return (
            f"The edit touches {len(self.affected_bundles):,} of "
            f"{format_count(self.bundle_count, 'bundle')}{reverified_clause}. "
            f"Estimate{rates}: {format_usage(self.cost)}."
        )

    @property
    def view(self) -> View:
        bundle_list = "\n".join(f"{case}: {paths}" for case, paths in self.affected_bundles[:200])
        return stack(
            note(self.sentence, "heading"),
            render_diff(self.prompt_diff) if self.prompt_diff else None,
            render_preformatted(self.prompt, "The rendered prompt"),
            render_preformatted(bundle_list, "The bundles that it touches") if bundle_list else None,
        )

    def to_dict(self) -> dict[str, Any]:
        return {"bundles": self.bundle_count, "touched": len(self.affected_bundles), "estimate": self.cost}

    def _repr_html_(self) -> str:
        return self.view.html

    def __repr__(self) -> str:
        return self.sentence


def compute_edit_impact(
    before: Sequence[Plan], after: Sequence[Plan], edited_plan: Plan, repeats: int
) -> EditImpact:
    """Compare each case's plans, taking the edited prompts, rules and models from `edited_plan`.

    No input is read or planned again, so this is fast enough to run after every edit in a widget.
    """
    baseline_plan, settings, priced_as = (
        before[0],
        edited_plan.settings,
        REFERENCE_PRICE_MODEL if is_recorded(edited_plan) else None,
    )
    # All recordings count as the same model, regardless of their file.
    same_reviewer = bool(priced_as) or (
        _resolve_models(baseline_plan, baseline_plan.settings.models)
        == _resolve_models(edited_plan, settings.models)
    )
    same_verifier = bool(priced_as) or (
        _resolve_models(baseline_plan, [baseline_plan.settings.verifier_spec])
        == _resolve_models(edited_plan, [settings.verifier_spec])
    )
    same_verifier = (
        same_verifier and baseline_plan.prompts.verifier_prompt == edited_plan.prompts.verifier_prompt
    )

    uncached: list[Bundle] = []
    cached: list[Bundle] = []
    affected_bundles, example = [], None
    render_old_prompt, render_new_prompt = (
        _make_prompt_renderer(baseline_plan),
        _make_prompt_renderer(edited_plan),
    )
    for old_plan, plan in zip(before, after, strict=True):
        old_prompts = {bundle.text: render_old_prompt(bundle.rules) for bundle in old_plan.bundles}
        for bundle in plan.bundles:
            rules, paths_without_rules = select_rules(edited_plan.rules, bundle.paths)
            if same_reviewer and old_prompts.get(bundle.text) == render_new_prompt(rules):
                cached.append(bundle)
            else:
                uncached.append(Bundle(bundle.candidates, rules, paths_without_rules))
                affected_bundles.append((plan.review_input.name, ", ".join(bundle.paths)))
                example = example or (old_prompts.get(bundle.text, ""), render_new_prompt(rules), bundle.text)

    default_prompt = render_new_prompt(
        edited_plan.bundles[0].rules if edited_plan.bundles else edited_plan.rules
    )
    old_prompt, new_prompt, bundle_text = example or (default_prompt, default_prompt, "")
    old_lines = f"{old_prompt}\n{baseline_plan.prompts.verifier_prompt}".split("\n")
    new_lines = f"{new_prompt}\n{edited_plan.prompts.verifier_prompt}".split("\n")
    verified = [] if same_verifier else cached
    return EditImpact(
        bundle_count=len(uncached) + len(cached),
        affected_bundles=affected_bundles,
        reverified_count=len(verified),
        cost=sum([_estimate_bundle_usage(edited_plan, uncached, verified, priced_as)] * repeats, Usage()),
        priced_as=priced_as,
        prompt_diff=list(unified_diff(old_lines, new_lines, n=0, lineterm=""))[2:],
        prompt=edited_plan.prompts.verifier_prompt
        if verified and not uncached
        else f"{new_prompt}\n\n{bundle_text}".strip(),
    )


def _make_prompt_renderer(plan: Plan) -> Callable[[Sequence[Rule]], str]:
    """Return a function that renders the system prompt for a rule set. It caches each result."""
    by_names = cache(
        lambda *names: plan.prompts.render_reviewer_prompt([plan.rules_by_name[name] for name in names])
    )
    return lambda rules: by_names(*[rule.name for rule in rules])


def _estimate_bundle_usage(
    plan: Plan, reviewed: list[Bundle], verified: list[Bundle], priced_as: str | None
) -> Usage:
    """Estimate the usage of reviewing and verifying some bundles, and of only verifying others."""
    settings = plan.settings
    if priced_as:
        verifier = priced_as if settings.verifier_spec else "none"
        settings = settings.model_copy(update={"models": (priced_as,), "verifier": verifier})
    total = estimate_usage(replace(plan, settings=settings, bundles=reviewed + verified))
    unverified = settings.model_copy(update={"verifier": "none"})
    return _subtract_usage(total, estimate_usage(replace(plan, settings=unverified, bundles=verified)))


def _subtract_usage(total: Usage, part: Usage) -> Usage:
    return Usage(**{name: None if None in (a, b := getattr(part, name)) else a - b for name, a in total})


def save_prompts_and_rules(plan: Plan, output_directory: Path) -> Path:
    """Write the prompts and rules that differ from the pack's to a new directory; return its anvil.toml."""
    pack = plan.pack
    templates = plan.prompts.templates
    default_templates = Prompts(pack, {}, numbered=True).templates
    files = {
        f"prompts/{name}.md": text for name, text in templates.items() if text != default_templates[name]
    }
    files |= {f"rules/{rule.name}.md": serialize_rule(rule) for rule in plan.rules if rule not in pack.rules}
    settings: dict[str, Any] = {"domain": pack.id, **{(kind := name.split("/")[0]): kind for name in files}}
    settings["without_rules"] = [rule.name for rule in pack.rules if rule.name not in plan.rules_by_name]
    files["anvil.toml"] = tomli_w.dumps(settings)
    with translate_file_errors(output_directory, "Choose a new directory; nothing is overwritten."):
        output_directory.mkdir(parents=True)
        for name, text in files.items():
            (output_directory / name).parent.mkdir(exist_ok=True)
            (output_directory / name).write_text(text, encoding="utf-8")
    return output_directory / "anvil.toml"
