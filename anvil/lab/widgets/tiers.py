"""Widgets and static views that show the claims in a cell of a tier matrix next to their source."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from anvil.engine.records import Anchor
from anvil.engine.text import escape_control_characters, format_count
from anvil.probing.anchor_comparison import ANCHOR_STRATEGIES, PRODUCTION, STRATEGY_FAMILIES, AnchorComparison
from anvil.probing.tier_comparison import TierComparison
from anvil.reporting.cards import render_source
from anvil.reporting.html import View, note, render_collapsed, render_preformatted, stack

Groups = Mapping[str, Sequence[AnchorComparison]]

_CARD = Markup(
    '<div class="card"><div class="head"><span class="place">{}</span><span class="state">{}</span></div>'
    '<div class="halves"><div class="words">{}</div>{}</div></div>'
)


def render_claim_card(comparison: AnchorComparison, *strategies: str) -> View:
    """Render a claim, its anchor under each of `strategies`, and its source."""
    claim = comparison.claim
    details = stack(
        render_preformatted(claim.quote) if claim.quote else None,
        render_preformatted(json.dumps(claim.locator, ensure_ascii=False)) if claim.locator else None,
        *(_render_anchor(strategy, comparison.anchors[strategy]) for strategy in dict.fromkeys(strategies)),
    )
    path, lines = comparison.get_source_excerpt(*strategies)
    location = escape_control_characters(claim.path + (f", line {claim.line}" if claim.line else ""))
    code = render_source(lines, path).body if lines else ""
    return View(
        _CARD.format(location, escape_control_characters(comparison.origin), details.body, code),
        f"{location}\n{details.text}",
    )


def _render_anchor(strategy: str, anchor: Anchor) -> View:
    description = escape_control_characters(
        f"at {anchor.location}. {anchor.fact or ''}" if anchor.anchored else anchor.detail
    )
    html = Markup('<p><b>{}</b> <span class="badge">{}</span> {}</p>').format(
        strategy, anchor.tier, description
    )
    return View(html, f"{strategy}: {anchor.tier}, {description}")


def _group_by_transition(result: TierComparison, strategy: str, reference: str = PRODUCTION) -> Groups:
    """Group the claims by their pair of tiers, with disagreements first."""
    cells = sorted(
        result.group_by_tier_pair(strategy, reference).items(),
        key=lambda c: (c[0][0] == c[0][1], -len(c[1]), c[0]),
    )
    return {f"{before} → {after}": comparisons for (before, after), comparisons in cells}


def _group_by_outcome(result: TierComparison, reviewer: str | None) -> Groups:
    """Group a reviewer's claims by outcome, with failures first."""
    groups: dict[str, list[AnchorComparison]] = {}
    comparisons = result.by_reviewer.get(reviewer or "", [])
    for comparison in sorted(
        comparisons, key=lambda r: (not r.failure_reason, -abs(r.anchors[PRODUCTION].drift or 0))
    ):
        outcome = comparison.failure_reason or (
            "line hint is off" if comparison.anchors[PRODUCTION].drift else "anchored"
        )
        groups.setdefault(outcome, []).append(comparison)
    return groups


def _build_claim_browser(
    selectors: Sequence[Any], get_groups: Callable[[], Groups], get_strategies: Callable[[], Sequence[str]]
) -> Any:
    """Build a list of the groups that `selectors` determine, and a slider over a group's claims."""
    group = widgets.Select(rows=6, description="Claims", layout={"width": "36em"})
    position = widgets.IntSlider(value=1, min=1, max=1, description="Claim")
    card = widgets.HTML()
    current: dict[str, Sequence[AnchorComparison]] = {}

    def update_card(_: object = None) -> None:
        comparisons = current.get(group.value, ())
        position.max = max(len(comparisons), 1)
        view = (
            render_claim_card(comparisons[position.value - 1], *get_strategies())
            if comparisons
            else note("There is no claim.")
        )
        card.value = view.html

    def update_groups(_: object = None) -> None:
        current.clear()
        current.update(
            {
                escape_control_characters(f"{name} ({len(members):,})"): members
                for name, members in get_groups().items()
            }
        )
        group.options = list(current)
        group.value = next(iter(current), None)
        update_card()

    for selector in selectors:
        selector.observe(update_groups, "value")
    group.observe(update_card, "value")
    position.observe(update_card, "value")
    update_groups()
    return widgets.VBox([widgets.HBox(list(selectors)), group, position, card])


def build_strategy_browser(result: TierComparison, family: str) -> Any:
    """Build a widget that compares any two strategies, starting with the first of `family`."""
    reference = widgets.Dropdown(options=ANCHOR_STRATEGIES, value=PRODUCTION, description="From")
    strategy = widgets.Dropdown(
        options=ANCHOR_STRATEGIES, value=STRATEGY_FAMILIES[family][0], description="To"
    )
    return _build_claim_browser(
        [reference, strategy],
        lambda: _group_by_transition(result, strategy.value, reference.value),
        lambda: (reference.value, strategy.value),
    )


def build_reviewer_browser(result: TierComparison) -> Any:
    """Build a widget that steps through each reviewer's claims by outcome."""
    reviewer = widgets.Dropdown(options=list(result.by_reviewer), description="Reviewer")
    return _build_claim_browser(
        [reviewer], lambda: _group_by_outcome(result, reviewer.value), lambda: [PRODUCTION]
    )


def _render_group_examples(name: str, groups: Groups, strategies: Sequence[str], empty_message: str) -> View:
    """Render the first claim of each group in a collapsed section."""
    if not groups:
        return note(f"{name}: {empty_message}")
    cards = (
        stack(note(f"{label} ({len(members):,})", "heading"), render_claim_card(members[0], *strategies))
        for label, members in groups.items()
    )
    return render_collapsed(
        f"{name}: {format_count(len(groups), 'example')}, each beside its source", stack(*cards)
    )


def render_strategy_examples(result: TierComparison, family: str) -> View:
    """Render one claim for each pair of tiers that disagree, for a page without widgets."""
    views = []
    for strategy in STRATEGY_FAMILIES[family]:
        cells = _group_by_transition(result, strategy).items()
        changed = {
            cell: members
            for cell, members in cells
            if members[0].anchors[PRODUCTION].tier != members[0].anchors[strategy].tier
        }
        views.append(
            _render_group_examples(
                strategy,
                changed,
                (PRODUCTION, strategy),
                "every claim has the tier that a real run gives it.",
            )
        )
    return stack(*views)


def render_reviewer_examples(result: TierComparison) -> View:
    """Render one claim for each reviewer and failure reason, for a page without widgets."""
    views = []
    for reviewer in result.by_reviewer:
        failures = {
            outcome: members
            for outcome, members in _group_by_outcome(result, reviewer).items()
            if outcome != "anchored"
        }
        views.append(
            _render_group_examples(
                reviewer, failures, [PRODUCTION], "every claim anchors, and no line hint is off."
            )
        )
    return stack(*views)
