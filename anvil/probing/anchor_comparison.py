"""Anchoring one claim with each of the strategies that the `tiers` notebook compares."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from anvil.api.reanchoring import is_outside_stored_input
from anvil.engine.anchor_resolution import Corpus, anchor_quote, anchor_without_pack
from anvil.engine.documents import Document
from anvil.engine.matcher import LINE_NORMALIZERS, Strategy
from anvil.engine.merging import get_anchor_excerpt
from anvil.engine.records import Anchor, Claim, RawFinding, SourceLine
from anvil.packs.context import Subject
from anvil.pipeline.anchoring import anchor_claim
from anvil.pipeline.planning import Plan
from anvil.probing.claims import LabelledClaim
from anvil.probing.trials import build_mode_contexts

PRODUCTION = "full"
"""The strategy of a real review, with which the other strategies are compared."""
GENERIC_FALLBACK = "generic ladder"
NORMALISER_STRATEGIES: tuple[Strategy, ...] = tuple(name for name in LINE_NORMALIZERS if name != "default")
STRATEGY_FAMILIES: dict[str, tuple[str, ...]] = {
    "modes": ("M1", "M2", "M3"),
    "normalisers": NORMALISER_STRATEGIES,
    "ladder": (GENERIC_FALLBACK,),
}
ANCHOR_STRATEGIES = (
    PRODUCTION,
    *(strategy for family_strategies in STRATEGY_FAMILIES.values() for strategy in family_strategies),
)

Failure = Literal[
    "false locator", "several copies", "no quote", "unknown path", "changed spacing", "lines left out",
    "partly reworded", "reworded",
]  # fmt: skip
FAILURES: tuple[Failure, ...] = get_args(Failure)

_CONTEXT_LINES = 4
_MAX_QUOTE_LINES = 20


@dataclass(frozen=True, eq=False)
class AnchorComparison:
    """One claim, and its anchor under each strategy."""

    claim: Claim
    labelled: LabelledClaim | None
    """The claim's ground truth, or None for a reviewer's claim."""
    reviewer: str | None
    input: str
    context: Subject
    anchors: dict[str, Anchor]

    @property
    def origin(self) -> str:
        author = f"{self.labelled.truth} claim ({self.labelled.kind})" if self.labelled else self.reviewer
        return f"{self.context.pack.id}: {author}"

    def anchors_differ(self, first_strategy: str, second_strategy: str) -> bool:
        """Return whether two strategies give the claim different tiers or locations."""
        first, second = self.anchors[first_strategy], self.anchors[second_strategy]
        return (first.tier, first.location) != (second.tier, second.location)

    @cached_property
    def failure_reason(self) -> Failure | None:
        """Why the claim did not anchor in production, or None if it did."""
        anchor, corpus = self.anchors[PRODUCTION], self.context.corpus
        if anchor.anchored:
            return None
        if anchor.tier == "relocation-ambiguous":
            return "several copies"
        if anchor.tier != "no-match" and self.claim.locator:
            return "false locator"
        if anchor.tier in ("no-excerpt", "empty-excerpt"):
            return "no quote"
        if corpus.get_document(self.claim.path) is None:
            return "unknown path"
        if self.anchors["whitespace-only"].tier != "no-match":
            return "changed spacing"
        lines = [line for line in (self.claim.quote or "").split("\n") if any(map(str.isalnum, line))]
        line_claims = (Claim(path=self.claim.path, quote=line) for line in lines[:_MAX_QUOTE_LINES])
        line_matches = [anchor_quote(line_claim, corpus).tier != "no-match" for line_claim in line_claims]
        return (
            "reworded"
            if not any(line_matches)
            else "lines left out"
            if all(line_matches)
            else "partly reworded"
        )

    def get_source_excerpt(self, *strategies: str) -> tuple[str, tuple[SourceLine, ...]]:
        """Return the path and lines at which one of `strategies` anchored the claim.

        If none did, return the lines that are most similar to its quote.
        """
        for anchor in (self.anchors[strategy] for strategy in (*strategies, PRODUCTION)):
            if anchor.path and anchor.start:
                return anchor.path, get_anchor_excerpt(anchor, self.context.documents, _CONTEXT_LINES)
        document = self.context.corpus.get_document(self.claim.path)
        return self.claim.path, _find_most_similar_lines(
            document, self.claim
        ) if document and document.rows else ()


def _find_most_similar_lines(document: Document, claim: Claim) -> tuple[SourceLine, ...]:
    words = _extract_words(" ".join(map(str, [claim.quote or "", *(claim.locator or {}).values()])))
    words -= _extract_words(claim.path) if claim.locator else set()
    row = max(
        document.rows,
        key=lambda row: (len(words & _extract_words(row.text)), row.display_number == claim.line),
    )
    lines = document.get_excerpt(
        "old" if row.mark == "-" else "new", row.display_number, row.display_number, _CONTEXT_LINES
    )
    return tuple(replace(line, quoted=False) for line in lines)


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def compare_anchors(
    plan: Plan,
    labelled_claims: Iterable[LabelledClaim] = (),
    raw_findings: Iterable[tuple[str, RawFinding]] = (),
) -> Iterator[AnchorComparison]:
    """Anchor labelled claims, and findings paired with their reviewers' names, with every strategy."""
    contexts: dict[str, Subject] = {str(mode): context for mode, context in build_mode_contexts(plan).items()}
    for strategy in NORMALISER_STRATEGIES:
        contexts[strategy] = replace(plan.subject, corpus=Corpus(plan.subject.documents.values(), strategy))

    def anchor_with_each_strategy(claim: Claim) -> dict[str, Anchor]:
        anchors = {strategy: anchor_claim(claim, context) for strategy, context in contexts.items()}
        return anchors | {GENERIC_FALLBACK: anchor_without_pack(claim, plan.subject.corpus)}

    for labelled in labelled_claims:
        yield AnchorComparison(
            labelled.claim,
            labelled,
            None,
            plan.review_input.name,
            plan.subject,
            anchor_with_each_strategy(labelled.claim),
        )
    for reviewer, raw_finding in raw_findings:
        is_outside_diff = is_outside_stored_input(raw_finding.anchor, plan.subject.documents)
        anchors = (
            dict.fromkeys(ANCHOR_STRATEGIES, raw_finding.anchor)
            if is_outside_diff
            else anchor_with_each_strategy(raw_finding.remark)
        )
        yield AnchorComparison(
            raw_finding.remark, None, reviewer, plan.review_input.name, plan.subject, anchors
        )
