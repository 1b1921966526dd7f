"""Comparing the anchor tiers of the same claims across modes, normalisers, anchorers and reviewers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from anvil.engine.errors import InputError, suggest_name
from anvil.engine.records import RawFinding, hash_json
from anvil.engine.run import Run
from anvil.engine.settings import Settings
from anvil.engine.specs import CHECKS
from anvil.engine.text import format_count
from anvil.packs.loader import PackError, load_pack
from anvil.pipeline.planning import Plan, make_plan
from anvil.probing.anchor_comparison import (
    ANCHOR_STRATEGIES,
    GENERIC_FALLBACK,
    NORMALISER_STRATEGIES,
    PRODUCTION,
    STRATEGY_FAMILIES,
    AnchorComparison,
    compare_anchors,
)
from anvil.probing.claim_generation import derive_claims
from anvil.probing.inputs import InputCollection, select_gate_settings, split_names
from anvil.sources.review_input import ReviewInput

_DISAGREEMENT_SCHEMA = {
    "way": str,
    **dict.fromkeys(("differ", "true_missed", "false_anchors", "findings_lost"), int),
}
_REVIEWER_SCHEMA = {
    "reviewer": str,
    "claims": int,
    "anchored": float,
    "at_least": float,
    "failed": int,
    "commonest_failure": str,
    "line_hints": int,
    "hints_exact": float,
    "median_drift": float,
    "largest_drift": int,
}

TierPair = tuple[str, str]
NamedRun = tuple[str | None, Run]
"""A run, and the name of its variant if it has one."""


@dataclass(frozen=True, repr=False)
class TierComparison:
    """The result of `tiers`: labelled claims and reviewers' claims, anchored with every strategy."""

    comparisons: Sequence[AnchorComparison]
    lower_bound: Callable[[NDArray[np.float64], NDArray[np.float64]], float]
    """Computes a 95% lower bound on a rate from the successes and the trials of each group."""

    @cached_property
    def _group_cache(self) -> dict[tuple[str, str], dict[TierPair, list[AnchorComparison]]]:
        return {}

    def group_by_tier_pair(
        self, strategy: str, reference: str = PRODUCTION
    ) -> dict[TierPair, list[AnchorComparison]]:
        """Group the claims by their tier under `reference` and their tier under `strategy`."""
        for name in {strategy, reference} - set(ANCHOR_STRATEGIES):
            raise InputError(
                f"There is no anchoring strategy {name!r}. {suggest_name(name, ANCHOR_STRATEGIES)}"
            )
        if (strategy, reference) not in self._group_cache:
            cells: dict[TierPair, list[AnchorComparison]] = {}
            for comparison in self.comparisons:
                cells.setdefault(
                    (comparison.anchors[reference].tier, comparison.anchors[strategy].tier), []
                ).append(comparison)
            self._group_cache[strategy, reference] = cells
        return self._group_cache[strategy, reference]

    def count_transitions(self, *strategies: str, reference: str = PRODUCTION) -> pl.DataFrame:
        """Return the transition matrices, as a row for each strategy and pair of tiers."""
        rows = [
            (strategy, *cell, len(comparisons))
            for strategy in strategies or ANCHOR_STRATEGIES[1:]
            for cell, comparisons in sorted(self.group_by_tier_pair(strategy, reference).items())
        ]
        return pl.DataFrame(rows, {"way": str, "before": str, "after": str, "claims": int}, orient="row")

    @cached_property
    def disagreements(self) -> pl.DataFrame:
        """For each strategy, the number of claims that differ from production, and the resulting errors."""
        anchored_findings = [
            comparison
            for comparison in self.comparisons
            if comparison.reviewer and comparison.anchors[PRODUCTION].anchored
        ]
        rows = []
        for strategy in ANCHOR_STRATEGIES:
            outcomes = Counter(
                comparison.labelled.classify_anchor(comparison.anchors[strategy])
                for comparison in self.comparisons
                if comparison.labelled
            )
            differing = sum(
                comparison.anchors_differ(PRODUCTION, strategy) for comparison in self.comparisons
            )
            unanchored_count = sum(
                not comparison.anchors[strategy].anchored for comparison in anchored_findings
            )
            rows.append((strategy, differing, outcomes["missed"], outcomes["false anchor"], unanchored_count))
        return pl.DataFrame(rows, _DISAGREEMENT_SCHEMA, orient="row")

    @cached_property
    def _truth_counts(self) -> Counter[str]:
        return Counter(comparison.labelled.truth for comparison in self.comparisons if comparison.labelled)

    @property
    def caption(self) -> str:
        """The totals for the counts in `disagreements`."""
        true_count = self._truth_counts["true"]
        return (
            f"{format_count(len(self.comparisons), 'claim')}: {true_count:,} true, "
            f"{self._truth_counts.total() - true_count:,} false "
            f"or ambiguous, and {len(self.reviewer_claims):,} by reviewers"
        )

    def get_disagreement_counts(self, strategy: str) -> dict[str, Any]:
        """Return the row of `disagreements` for `strategy`."""
        return self.disagreements.row(by_predicate=pl.col("way") == strategy, named=True)

    @cached_property
    def by_reviewer(self) -> dict[str, list[AnchorComparison]]:
        groups: dict[str, list[AnchorComparison]] = {}
        for comparison in self.comparisons:
            if comparison.reviewer:
                groups.setdefault(comparison.reviewer, []).append(comparison)
        return groups

    @cached_property
    def reviewers(self) -> pl.DataFrame:
        """For each reviewer: the share of claims that anchor, the commonest failure and the line drift.

        `median_drift` covers inexact line hints only. `at_least` is a 95% lower bound on the share that
        anchors, with the inputs as the sampling unit.

        Example:
            >>> from anvil.lab.probing.tiers import tiers
            >>> table = tiers(domain="user-feedback").reviewers
        """
        rows = []
        for name, comparisons in self.by_reviewer.items():
            failures = Counter(
                comparison.failure_reason for comparison in comparisons if comparison.failure_reason
            )
            drifts = [
                abs(drift)
                for comparison in comparisons
                if (drift := comparison.anchors[PRODUCTION].drift) is not None
            ]
            nonzero_drifts = [drift for drift in drifts if drift]
            failed = (failures.total(), max(sorted(failures), key=failures.__getitem__, default=None))
            exact = 1 - len(nonzero_drifts) / len(drifts) if drifts else None
            hints = (
                len(drifts),
                exact,
                median(nonzero_drifts) if nonzero_drifts else None,
                max(drifts, default=None),
            )
            trials = Counter(comparison.context.corpus for comparison in comparisons)
            hits = Counter(
                comparison.context.corpus for comparison in comparisons if not comparison.failure_reason
            )
            bound = self.lower_bound(
                *np.array([(hits[key], count) for key, count in trials.items()], float).T
            )
            shares = (hits.total() / len(comparisons), bound or None)
            rows.append((name, len(comparisons), *shares, *failed, *hints))
        return pl.DataFrame(rows, _REVIEWER_SCHEMA, orient="row")

    @cached_property
    def reviewer_claims(self) -> pl.DataFrame:
        """A row for each claim that a reviewer made."""
        rows = [
            (
                name,
                comparison.context.pack.id,
                comparison.input,
                comparison.anchors[PRODUCTION].tier,
                comparison.failure_reason,
                comparison.anchors[PRODUCTION].drift,
            )
            for name, comparisons in self.by_reviewer.items()
            for comparison in comparisons
        ]
        schema = {**dict.fromkeys(("reviewer", "domain", "input", "tier", "failure"), str), "drift": int}
        return pl.DataFrame(rows, schema, orient="row")

    def describe_family_errors(self, family: str) -> str:
        """Summarise the missed claims and the false anchors of one family of strategies."""
        family_counts = [self.get_disagreement_counts(strategy) for strategy in STRATEGY_FAMILIES[family]]
        missed, false_anchors = (
            _format_range(counts[name] for counts in family_counts)
            for name in ("true_missed", "false_anchors")
        )
        if family == "modes":
            first, *others = (f"{counts['way']} misses {counts['true_missed']:,}" for counts in family_counts)
            return ", ".join([f"{first} true claims", *others])
        if family == "ladder":
            return (
                f"The {GENERIC_FALLBACK} misses {missed} true claims and makes {false_anchors} false anchors"
            )
        return (
            f"The {len(NORMALISER_STRATEGIES)} normalisers miss {missed} true claims "
            f"and make {false_anchors} false anchors"
        )

    @property
    def sentence(self) -> str:
        production_counts = self.get_disagreement_counts(PRODUCTION)
        sentences = [
            f"A real run misses {production_counts['true_missed']:,} of "
            f"{format_count(self._truth_counts['true'], 'true claim')} and "
            f"makes {format_count(production_counts['false_anchors'], 'false anchor')}",
            *map(self.describe_family_errors, STRATEGY_FAMILIES),
        ]
        if self.by_reviewer:
            hinted = self.reviewer_claims["drift"].drop_nulls()
            sentences.append(
                f"Of {format_count(len(self.reviewer_claims), 'claim')} by "
                f"{format_count(len(self.by_reviewer), 'reviewer')}, "
                f"{self.reviewers['failed'].sum():,} failed to anchor, and {(hinted != 0).sum():,} of "
                f"{format_count(len(hinted), 'line hint')} missed the quote"
            )
        return ". ".join(sentences) + "."

    def __repr__(self) -> str:
        return self.sentence


def _format_range(values: Iterable[int]) -> str:
    ordered = sorted(set(values))
    return f"{ordered[0]:,}" if len(ordered) == 1 else f"{ordered[0]:,} to {ordered[-1]:,}"


def collect_anchor_comparisons(
    inputs: InputCollection | None,
    reviews: Iterable[NamedRun],
    domain: str | Iterable[str] | None,
    settings: Settings,
) -> list[AnchorComparison]:
    """Anchor the labelled claims of `inputs` and the findings of `reviews` with every strategy.

    If `inputs` is None, labelled claims are generated from the inputs of `reviews`.
    """
    comparisons: list[AnchorComparison] = []
    if inputs:
        for error in inputs.errors.values():
            raise PackError(error)
        for probe_input in inputs.probe_inputs:
            comparisons += compare_anchors(probe_input.plan, probe_input.claims)
    for plan, raw_findings in _group_findings_by_input(reviews, split_names(domain), settings):
        comparisons += compare_anchors(plan, () if inputs else derive_claims(plan), raw_findings)
    if not comparisons:
        raise InputError("There is no claim to compare: nothing was admitted, or no run is of that domain.")
    return comparisons


def _group_findings_by_input(
    reviews: Iterable[NamedRun], domains: Sequence[str], settings: Settings
) -> Iterator[tuple[Plan, list[tuple[str, RawFinding]]]]:
    """Yield a plan for each distinct input, with the findings that models reported on it."""
    groups: dict[str, list[NamedRun]] = {}
    for name, run in reviews:
        if not domains or run.domain in domains:
            key = hash_json([run.domain, run.input, select_gate_settings(run.settings).model_dump_json()])
            groups.setdefault(key, []).append((name, run))
    for group in groups.values():
        run = group[0][1]
        pack, review_input = load_pack(run.domain, settings.packs), ReviewInput(run.target, run.input)
        raw_findings = [
            (name or finding.reviewer, finding)
            for name, run in group
            for finding in run.raised
            if finding.reviewer != CHECKS
        ]
        yield make_plan(pack, review_input, select_gate_settings(run.settings)), raw_findings
