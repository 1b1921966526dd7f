"""The summary of a planned review, as `anvil plan --format json` prints it."""

from typing import Any, Literal

from anvil.engine.records import Orientation, Record
from anvil.engine.run import Usage
from anvil.engine.text import format_count
from anvil.reporting.summary import format_usage


class PlannedCandidate(Record):
    id: str
    path: str
    outcome: Literal["admitted", "excluded", "skipped"]
    reason: str
    bundle: str | None
    locator: dict[str, Any]
    title: str
    text: str
    """Empty unless the candidate is admitted, so that excluded content is never shown."""


class PlannedBundle(Record):
    id: str
    paths: tuple[str, ...]
    candidates: tuple[str, ...]
    rules: tuple[str, ...]
    characters: int
    """The length of its rendered prompt."""


class PlannedRule(Record):
    name: str
    match: tuple[str, ...]
    bundles: int
    needs_expert_review: bool
    text: str


class PlannedPrompt(Record):
    bundle: str
    system: str
    user: str


class PlanSummary(Record):
    domain: str
    target: str
    orientation: Orientation
    models: tuple[str, ...]
    verifier: str | None
    candidates: tuple[PlannedCandidate, ...]
    bundles: tuple[PlannedBundle, ...]
    rules: tuple[PlannedRule, ...]
    paths_without_rule: tuple[str, ...]
    prompts: tuple[PlannedPrompt, ...]
    verifier_prompt: str
    """The verifier's instructions. The findings and their excerpts follow them."""
    estimate: Usage
    notes: tuple[str, ...]

    @property
    def headline(self) -> str:
        admitted = sum(candidate.outcome == "admitted" for candidate in self.candidates)
        return (
            f"{admitted:,} of {format_count(len(self.candidates), 'candidate')} admitted, in "
            f"{format_count(len(self.bundles), 'bundle')} "
            f"with {format_count(self.character_count, 'character')} of prompts."
        )

    @property
    def character_count(self) -> int:
        return sum(bundle.characters for bundle in self.bundles)

    @property
    def estimate_text(self) -> str:
        if not self.estimate.requests:
            return "Estimate: no request." + (" Name a model to see what it would cost." * bool(self.bundles))
        return f"Estimate, with nothing cached and before tool calls: {format_usage(self.estimate)}."
