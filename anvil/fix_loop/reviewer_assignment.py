"""Assigning models and lenses (review topics) to a loop's reviewers."""

from collections.abc import Sequence
from itertools import cycle, islice

from anvil.engine.errors import InputError
from anvil.engine.specs import CHECKS
from anvil.fix_loop.arguments import ParsedArguments
from anvil.fix_loop.parameters import MAX_AGENTS
from anvil.fix_loop.records import ReviewerSlot
from anvil.pipeline.review_stage import create_reviewers

LENSES = ("correctness", "blast radius", "simplicity", "maintainability")

_LENSES_BY_REVIEWER_COUNT: frozendict[int, list[tuple[str, ...]]] = frozendict(
    {
        1: [LENSES],
        2: [LENSES[:2], LENSES[2:]],
        3: [LENSES[:1], LENSES[1:2], LENSES[2:]],
    }
)


def get_default_agent_mix(agent_count: int) -> list[str]:
    """Return `agent_count` agent names, 60% codex (rounded) and the rest claude."""
    codex_count = round(agent_count * 0.6)
    return ["codex"] * codex_count + ["claude"] * (agent_count - codex_count)


def assign_lenses(reviewer_count: int, focus: str | None) -> list[tuple[str, ...]]:
    """Return each reviewer's lenses. `focus` is added to all, or replaces them if it starts with `only:`."""
    if focus and focus.lower().startswith("only:"):
        return [(focus[len("only:") :].strip(),)] * reviewer_count
    lens_groups = _LENSES_BY_REVIEWER_COUNT.get(reviewer_count) or [
        (lens,) for lens in islice(cycle(LENSES), reviewer_count)
    ]
    return [(*group, *filter(None, [focus])) for group in lens_groups]


def assign_reviewer_slots(
    arguments: ParsedArguments, configured_models: Sequence[str]
) -> tuple[ReviewerSlot, ...]:
    """Return the reviewers, cycling through `configured_models`. `checks` is added once, as an extra."""
    models = [spec for spec in configured_models if spec != CHECKS]
    count = (
        arguments.parameters.agents
        if "agents" in arguments.explicit_names or len(models) < 2
        else len(models)
    )
    if len(models) > min(count, MAX_AGENTS):
        raise InputError(
            f"agents: {len(models)} models are configured for {min(count, MAX_AGENTS)} reviewers. "
            f"Use fewer models, or increase agents (at most {MAX_AGENTS})."
        )
    specs = (
        list(islice(cycle(models), count))
        if configured_models
        else list(arguments.agent_mix) or get_default_agent_mix(count)
    )
    lenses = assign_lenses(len(specs), arguments.parameters.focus)
    reviewer_slots = [
        ReviewerSlot(name=reviewer.name, model=reviewer.model, slot=reviewer.slot, lenses=reviewer_lenses)
        for reviewer, reviewer_lenses in zip(create_reviewers(specs), lenses, strict=True)
    ]
    return (
        *reviewer_slots,
        *([ReviewerSlot(name=CHECKS, model=CHECKS)] if CHECKS in configured_models else []),
    )
