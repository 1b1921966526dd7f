"""Finding the disagreements between reviewers, and ranking them for labelling."""

from itertools import combinations
from typing import Any

import polars as pl

from anvil.evaluation.clustering import assign_topics
from anvil.evaluation.matching import STRONG_MATCH_SIMILARITY
from anvil.evaluation.results import Results
from anvil.evaluation.scoring import REVIEW_KEY

TIERS = ("exists", "kept", "severity", "place")
"""Whether the defect exists, whether it is kept, how severe it is, and where."""

_FINDING_COLUMNS = {
    "case": str,
    "repeat": int,
    "reviewer": str,
    "id": str,
    "path": str,
    "start": int,
    "message": str,
}
_SCHEMA: dict[str, Any] = {"tier": str, "worth": float, "why": str, "counted_as": str, **_FINDING_COLUMNS}
_SCHEMA |= dict.fromkeys(("tiers", "raised_by", "kept_by", "silent"), list[str])


def find_disagreements(results: Results, differences: pl.DataFrame) -> pl.DataFrame:
    """Return one row per topic on which reviewers differ, in descending labelling priority.

    `tiers` lists the kinds of disagreement, and `tier` is the first. `silent` lists the reviewers that did
    not report the topic. `worth` is the uncertainty of its current label, times the weighted fraction of
    undecided comparisons that it affects.
    """
    pair_weights = {frozenset((a, b)): 0.1 + p for a, b, p in differences.select("a", "b", "p").rows()}
    total_weight = sum(pair_weights.values()) or 1.0
    finished = results.reviews.filter(pl.col("status").is_in(["complete", "partial"]))
    reviewers_by_case = {
        (case, repeat): sorted(names)
        for case, repeat, names in finished.group_by("case", "repeat").agg("reviewer").rows()
    }
    # Findings that match the same defect form one topic, regardless of their text.
    topic_key = pl.coalesce(-1 - pl.col("defects").list.first(), pl.col("topic"))
    findings = assign_topics(results.findings.filter("anchored")).with_columns(subject=topic_key)
    findings_by_topic: dict[tuple[str, int, int], list[dict[str, Any]]] = {}
    for row in findings.sort(~pl.col("kept"), "reviewer", "id").iter_rows(named=True):
        findings_by_topic.setdefault((row["case"], row["repeat"], row["subject"]), []).append(row)
    topic_is_correct = dict(findings.group_by("topic").agg(pl.col("right").any()).rows())
    reviews_with_misses = set(finished.filter(pl.col("fn") > 0).select(REVIEW_KEY).rows())
    rows = []
    for (case, repeat, _), topic_findings in findings_by_topic.items():
        all_reviewers = reviewers_by_case.get((case, repeat), [])
        reporters, keepers = (
            {row["reviewer"] for row in topic_findings if row["kept"] or include_dropped}
            for include_dropped in (True, False)
        )
        if len(all_reviewers) < 2 or not (
            tiers := _classify_disagreement(topic_findings, reporters, keepers, set(all_reviewers))
        ):
            continue
        affected_pairs = (
            pair for pair in combinations(all_reviewers, 2) if (pair[0] in keepers) != (pair[1] in keepers)
        )
        affected_weight = (
            sum(pair_weights.get(frozenset(pair), 0.0) for pair in affected_pairs) / total_weight
        )
        reporter_fraction, is_open = len(reporters) / len(all_reviewers), not results.cases[case].exhaustive
        uncertainties = [
            _estimate_label_uncertainty(
                row,
                reporter_fraction,
                topic_is_correct[row["topic"]],
                is_open,
                (row["reviewer"], case, repeat) in reviews_with_misses,
            )
            for row in topic_findings
        ]
        representative = max(
            range(len(topic_findings)), key=lambda n: (topic_findings[n]["kept"], uncertainties[n][0])
        )
        uncertainty, reason = uncertainties[representative]
        counted_as = {True: "right", False: "wrong", None: "not judged"}[
            topic_findings[representative]["right"]
        ]
        rows.append(
            {name: topic_findings[representative][name] for name in _FINDING_COLUMNS}
            | {
                "worth": round(uncertainty * (affected_weight + 0.01), 9),
                "why": reason,
                "counted_as": counted_as,
            }
            | {"tier": tiers[0], "tiers": tiers, "raised_by": sorted(reporters), "kept_by": sorted(keepers)}
            | {"silent": sorted(set(all_reviewers) - reporters)}
        )
    frame = pl.DataFrame(rows, _SCHEMA)
    return frame.sort(-pl.col("worth"), "case", "id", "reviewer", "repeat")


def _classify_disagreement(
    topic_findings: list[dict[str, Any]], reporters: set[str], keepers: set[str], all_reviewers: set[str]
) -> list[str]:
    """Return the tiers that apply to a topic, using each reviewer's first finding on it."""
    first_findings = list({row["reviewer"]: row for row in reversed(topic_findings)}.values())
    lines = [(row["start"], row["end"] or row["start"]) for row in first_findings if row["start"]]
    differs = (
        all_reviewers - reporters,
        keepers and reporters - keepers,
        len({row["severity"] for row in first_findings}) > 1,
        len({row["path"] for row in first_findings}) > 1
        or any(start > end for start, _ in lines for _, end in lines),
    )
    return [tier for tier, applies in zip(TIERS, differs, strict=True) if applies]


def _estimate_label_uncertainty(
    row: dict[str, Any], agreement: float, similar_is_correct: bool, is_open: bool, has_missed_defect: bool
) -> tuple[float, str]:
    """Return a heuristic probability that a label would change how the finding counts, and the reason."""
    if row["label"]:
        return 0.0, f"labelled {row['label']}"
    if row["right"] is None:
        return (1.0, "it has no label") if is_open else (0.0, "its publisher leaves it out")
    if row["right"]:
        weak = row["fit"] is not None and row["fit"] < STRONG_MATCH_SIMILARITY
        return (0.5, "it matches a known defect only weakly") if weak else (0.05, "it matches a known defect")
    if row["fit"] is not None and has_missed_defect:
        return 0.8, "it is at a known defect, but its words differ"
    if similar_is_correct:
        return 0.7, "no known defect matches it, yet one much like it is right"
    confirmed = row["verdict"] == "confirmed"
    return (
        0.1 + 0.2 * confirmed + 0.6 * agreement,
        "no known defect matches it" + ", yet it was confirmed" * confirmed,
    )
