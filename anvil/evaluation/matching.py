"""Matching findings to known defects one to one: by location, then by text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

lazy import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from anvil.datasets.cases import Defect, FindingSpan, Location
from anvil.engine.merging import compute_message_similarity

LINE_TOLERANCE = 2
"""The maximum distance in lines between a finding and its defect."""
MIN_MATCH_SIMILARITY, STRONG_MATCH_SIMILARITY = 0.2, 0.33
"""The minimum similarity of a match: at the defect's location, and when either location is missing."""
_MIN_RELATIVE_SCORE = 0.6
"""The fraction of the best score that a second-best defect or finding must reach."""


class Match(NamedTuple):
    defect: int | None
    fit: float | None
    """The best similarity to a defect at the finding's location, or None if there is no such defect."""


MatchScorer = Callable[[FindingSpan, Defect], float]
"""Scores a finding at a defect's location. Positive means that it describes the defect; higher is better."""


def _is_near_location(span: FindingSpan, location: Location) -> bool:
    if span.path is None or location.path is None:
        return True
    if span.path != location.path:
        return False
    if span.start is None or location.start is None:
        return True
    near = (
        span.start <= (location.end or location.start) + LINE_TOLERANCE
        and location.start <= (span.end or span.start) + LINE_TOLERANCE
    )
    return near and (span.side or "new") == (location.side or "new")


def is_at_defect_location(span: FindingSpan, defect: Defect) -> bool:
    return any(_is_near_location(span, location) for location in (defect, *defect.also))


def score_word_overlap(span: FindingSpan, defect: Defect) -> float:
    """Score a pair by word overlap. The minimum is higher when either has no path."""
    fit = compute_message_similarity(span.message, defect.description)
    return (
        fit
        if fit >= (MIN_MATCH_SIMILARITY if span.path and defect.path else STRONG_MATCH_SIMILARITY)
        else 0.0
    )


def match_findings_to_defects(
    findings: Sequence[FindingSpan], defects: Sequence[Defect], scorer: MatchScorer = score_word_overlap
) -> list[Match]:
    """Match each finding of one review to a defect, maximizing the number of matched defects.

    An additional finding that scores almost as well matches the same defect. It counts as a false positive
    unless the policy drops the first.
    """
    by_path: dict[str | None, set[int]] = {}
    for index, defect in enumerate(defects):
        for location in (defect, *defect.also):
            by_path.setdefault(location.path, set()).add(index)
    scores_by_finding, similarities = [], []
    for span in findings:
        on_path = (
            by_path.get(span.path, set()) | by_path.get(None, set()) if span.path else range(len(defects))
        )
        near = [index for index in sorted(on_path) if is_at_defect_location(span, defects[index])]
        weights = {index: weight for index in near if (weight := scorer(span, defects[index])) > 0}
        best = max(weights.values(), default=0.0)
        scores_by_finding.append(
            {index: weight for index, weight in weights.items() if weight >= _MIN_RELATIVE_SCORE * best}
        )
        similarities.append(
            max(
                (compute_message_similarity(span.message, defects[i].description) for i in near), default=None
            )
        )
    assignments = [max(weights, key=weights.__getitem__, default=None) for weights in scores_by_finding]
    if any(len(weights) > 1 for weights in scores_by_finding):
        for finding, index in _solve_assignment(scores_by_finding, len(defects)):
            assignments[finding] = index
    scored_assignments = [
        (index, 0.0 if index is None else weights[index])
        for weights, index in zip(scores_by_finding, assignments, strict=True)
    ]
    best_score_by_defect = dict(sorted(scored_assignments, key=lambda pair: pair[1]))
    # Reject weak matches: a different finding on the same lines also shares some words with the defect.
    return [
        Match(index if weight >= _MIN_RELATIVE_SCORE * best_score_by_defect[index] else None, fit)
        for (index, weight), fit in zip(scored_assignments, similarities, strict=True)
    ]


def _solve_assignment(
    scores_by_finding: Sequence[dict[int, float]], defect_count: int
) -> list[tuple[int, int]]:
    """Return the maximum one-to-one matching with the highest total score."""
    gains = np.zeros((len(scores_by_finding), defect_count))
    for finding, weights in enumerate(scores_by_finding):
        gains[finding, list(weights)] = [2 * defect_count + weight for weight in weights.values()]
    pairs = zip(*linear_sum_assignment(gains, maximize=True), strict=True)
    return [(int(finding), int(index)) for finding, index in pairs if gains[finding, index]]
