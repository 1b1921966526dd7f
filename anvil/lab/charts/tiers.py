"""Charts of the transitions between anchor tiers, and of the outcomes of each reviewer's claims."""

from typing import Any, get_args

import altair as alt
import polars as pl

from anvil.engine.records import TRUSTED_TIERS, RefusedTier
from anvil.engine.text import format_count
from anvil.lab.charts.theme import BLUE, GREY, ORANGE, PURPLE
from anvil.probing.anchor_comparison import FAILURES, STRATEGY_FAMILIES
from anvil.probing.tier_comparison import TierComparison
from anvil.reporting.html import note

TIERS = [*TRUSTED_TIERS, *get_args(RefusedTier)]
_DRIFT_BINS = {"exact": 0, "1": 1, "2 to 3": 3, "4 to 10": 10, "11 to 50": 50, "over 50": float("inf")}
_CELL_WIDTH = 27
_CHANGE_COLOURS = {
    "the same tier": BLUE,
    "another tier, same outcome": GREY,
    "no longer anchored": ORANGE,
    "newly anchored": PURPLE,
}
_GRID_AXIS: dict[str, Any] = {"grid": True, "tickBand": "extent"}


def _plot_count_grid(counts: pl.DataFrame, x: Any, y: Any, colour: Any, width: int) -> Any:
    """Plot counts as a grid of cells whose opacity increases with the count."""
    base = alt.Chart({"values": counts.to_dicts()}).encode(x, y)
    opacity = alt.Opacity("claims:Q").scale(type="log", range=[0.3, 0.7]).legend(None)
    labels = base.mark_text(fontSize=10).encode(text="claims:Q")
    tiles = base.mark_rect(stroke="white").encode(colour, opacity)
    return (tiles + labels).properties(width=alt.Step(width), height=alt.Step(26))


def _plot_counts_by_reviewer(counts: pl.DataFrame, x: Any, width: int) -> Any:
    """Plot a row of counts for each reviewer: blue where `agrees` is true, and otherwise orange."""
    colour = alt.Color("agrees:N").scale(domain=[True, False], range=[BLUE, ORANGE]).legend(None)
    y = alt.Y("reviewer:N", title=None).axis(**_GRID_AXIS)
    return _plot_count_grid(counts.sort(counts.columns), x.axis(labelAngle=0, **_GRID_AXIS), y, colour, width)


def plot_transition_matrices(result: TierComparison, family: str) -> Any:
    """Plot the production tier against each strategy's, for `modes`, `normalisers` or `ladder`."""
    strategies = list(STRATEGY_FAMILIES[family])
    before, after = pl.col("before"), pl.col("after")
    was_anchored, is_anchored = before.is_in(list(TRUSTED_TIERS)), after.is_in(list(TRUSTED_TIERS))
    changes = zip(
        (before == after, was_anchored == is_anchored, was_anchored, is_anchored),
        _CHANGE_COLOURS,
        strict=True,
    )
    counts = result.count_transitions(*strategies).with_columns(
        change=pl.coalesce(pl.when(condition).then(pl.lit(name)) for condition, name in changes)
    )
    seen = {*counts["before"], *counts["after"]}
    tier_scale = alt.Scale(domain=[tier for tier in TIERS if tier in seen])
    x = alt.X("after:N", scale=tier_scale, title="Tier with this strategy").axis(labelAngle=-45, **_GRID_AXIS)
    y = alt.Y("before:N", scale=tier_scale, title="Tier in a real run").axis(**_GRID_AXIS)
    colour = alt.Color("change:N", title=None).scale(
        domain=list(_CHANGE_COLOURS), range=list(_CHANGE_COLOURS.values())
    )
    grid = _plot_count_grid(counts, x, y, colour.legend(orient="top", symbolOpacity=0.6), _CELL_WIDTH)
    column = alt.Column("way:N", sort=strategies, title=None).header(labelFontWeight="bold")
    return grid.facet(column=column, spacing=14, bounds="flush").properties(
        title=result.describe_family_errors(family)
    )


def plot_reviewer_outcomes(result: TierComparison) -> Any:
    """Plot each reviewer's anchored claims by tier, and the others by failure reason."""
    if not result.by_reviewer:
        return note('There is no reviewer\'s claim here. Set runs to "all" for your stored reviews.')
    outcome = pl.coalesce("failure", "tier")
    counts = result.reviewer_claims.group_by(
        "reviewer", outcome=outcome, agrees=pl.col("failure").is_null()
    ).len("claims")
    x = alt.X("outcome:N", sort=[*TRUSTED_TIERS, *FAILURES], title="Tier (blue), or how it failed (orange)")
    worst = result.reviewers.sort("anchored", "reviewer").row(0, named=True)
    title = f"{worst['reviewer']} loses most: {worst['failed']:,} of {format_count(worst['claims'], 'claim')}"
    all_anchored_title = f"All {format_count(len(result.reviewer_claims), 'claim')} by reviewers anchor"
    return _plot_counts_by_reviewer(counts, x, 116).properties(
        title=title if worst["failed"] else all_anchored_title
    )


def plot_line_drift(result: TierComparison) -> Any:
    """Plot the distance in lines between each reviewer's line hints and its quotes."""
    hinted = result.reviewer_claims.drop_nulls("drift")
    if hinted.is_empty():
        return note("No anchored claim of a reviewer's gave a line.") if result.by_reviewer else None
    band = pl.coalesce(
        pl.when(pl.col("drift").abs() <= upper_bound).then(pl.lit(name))
        for name, upper_bound in _DRIFT_BINS.items()
    )
    counts = hinted.group_by("reviewer", band=band, agrees=pl.col("drift") == 0).len("claims")
    x = alt.X("band:N", title="Lines between the hint and the quote").scale(domain=list(_DRIFT_BINS))
    title = f"{(hinted['drift'] != 0).sum():,} of {format_count(len(hinted), 'line hint')} missed the quote"
    return _plot_counts_by_reviewer(counts, x, 72).properties(title=title)
