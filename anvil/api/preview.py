"""The result of `anvil.plan`."""

from collections import Counter
from functools import cached_property
from typing import Any, Self

lazy import polars as pl

from anvil.engine.documents import Candidate
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.run import Usage
from anvil.pipeline.estimate import estimate_usage
from anvil.pipeline.planning import Plan
from anvil.reporting import frames
from anvil.reporting.plan_summary import (
    PlannedBundle,
    PlannedCandidate,
    PlannedPrompt,
    PlannedRule,
    PlanSummary,
)
lazy from anvil.reporting.pages import render_plan_page

_ROW_TYPES = frozendict[str, Any](
    {
        "candidates": PlannedCandidate,
        "bundles": PlannedBundle,
        "rules": PlannedRule,
        "prompts": PlannedPrompt,
    }
)


class PlanPreview(Plan):
    """A plan with a notebook display and frames, which are computed on first use."""

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        return cls(**{name: getattr(plan, name) for name in Plan.__dataclass_fields__})

    @cached_property
    def estimate(self) -> Usage:
        """The estimated usage of the configured models, assuming an empty cache."""
        return estimate_usage(self)

    @cached_property
    def outline(self) -> PlanSummary:
        prompts = [self.build_review_prompt(bundle) for bundle in self.bundles]
        bundle_ids = {candidate.id: bundle.id for bundle in self.bundles for candidate in bundle.candidates}
        bundle_counts = Counter(rule.name for bundle in self.bundles for rule in bundle.rules)
        return PlanSummary(
            domain=self.pack.id,
            target=self.review_input.name,
            orientation=self.policy.orientation,
            models=self.settings.models,
            verifier=self.settings.verifier_spec,
            candidates=tuple(self._describe_candidate(c, bundle_ids.get(c.id)) for c in self.candidates),
            bundles=tuple(
                PlannedBundle(
                    id=bundle.id,
                    paths=tuple(bundle.paths),
                    candidates=tuple(candidate.id for candidate in bundle.candidates),
                    rules=tuple(rule.name for rule in bundle.rules),
                    characters=len(prompt.system) + len(prompt.user),
                )
                for bundle, prompt in zip(self.bundles, prompts, strict=True)
            ),
            rules=tuple(
                PlannedRule(
                    **rule.model_dump(include=set(PlannedRule.model_fields)), bundles=bundle_counts[rule.name]
                )
                for rule in self.rules
            ),
            paths_without_rule=tuple(
                dict.fromkeys(path for b in self.bundles for path in b.paths_without_rules)
            ),
            prompts=tuple(PlannedPrompt(bundle=p.label, system=p.system, user=p.user) for p in prompts),
            verifier_prompt=self.prompts.verifier_prompt,
            estimate=self.estimate,
            notes=self.notes,
        )

    def frame(self, name: str = "candidates") -> pl.DataFrame:
        """Return the frame `candidates`, `bundles`, `rules` or `prompts`."""
        if name not in _ROW_TYPES:
            raise InputError(f"A plan has no frame {name!r}. {suggest_name(name, _ROW_TYPES)}")
        return frames.build_frame(
            map(vars, getattr(self.outline, name)), frames.get_column_types(_ROW_TYPES[name])
        )

    def to_json(self) -> str:
        return self.outline.model_dump_json(indent=2)

    def __repr__(self) -> str:
        return f"<Plan of {self.review_input.name!r}: {self.outline.headline}>"

    def _repr_html_(self) -> str:
        return render_plan_page(self.outline).html

    def _describe_candidate(self, candidate: Candidate, bundle: str | None) -> PlannedCandidate:
        skipped = candidate.id in self.skipped
        return PlannedCandidate(
            id=candidate.id,
            path=candidate.path,
            outcome="admitted" if bundle else "skipped" if skipped else "excluded",
            reason="max_candidates" if skipped else self.excluded.get(candidate.id, ""),
            bundle=bundle,
            locator=dict(candidate.locator),
            title=candidate.title if bundle else "",
            text=candidate.text if bundle else "",
        )
