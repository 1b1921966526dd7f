"""Scoring reviews against known defects and labels, into a review frame and a finding frame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from anvil.datasets.cases import Case, CaseResult, Defect, FindingSpan
from anvil.engine.policy import INPUT_SCHEMA, Policy
from anvil.evaluation.matching import (
    MatchScorer,
    is_at_defect_location,
    match_findings_to_defects,
    score_word_overlap,
)
from anvil.store.labels import Label, get_latest_labels

REVIEW_KEY = ("reviewer", "case", "repeat")
"""The columns that identify one review."""

_COMMON_COLUMNS = {"reviewer": str, "case": str, "repeat": int, "group": str, "domain": str}
REVIEW_SCHEMA: dict[str, Any] = {
    **_COMMON_COLUMNS,
    "known": int,
    "status": str,
    "requests": int,
    "tokens": int,
    "usd": float,
    "seconds": float,
}
FINDING_SCHEMA: dict[str, Any] = {
    **_COMMON_COLUMNS,
    "id": str,
    "path": str,
    "start": int,
    "end": int,
    "side": str,
    "message": str,
    "rule": str,
    **INPUT_SCHEMA,
    "reviewers": list[str],
    "tier": str,
    "disposition": str,
    "veto": bool,
    "kept": bool,
    "defects": list[int],
    "fit": float,
    "right": bool,
    "label": str,
}
IS_FINISHED = pl.col("status") != "unfinished"
"""Selects the reviews that the budget did not stop."""
IMPORTED_FINDINGS_POLICY = Policy(orientation="recall-first")
"""The policy for imported findings: they have no verdict, and all of them are kept."""


def score_reviews(
    cases: Sequence[Case],
    reviews: Sequence[CaseResult],
    labels: Iterable[Label],
    scorer: MatchScorer = score_word_overlap,
) -> tuple[list[Case], pl.DataFrame, pl.DataFrame]:
    """Return the cases with the defects that labels add, the review frame and the finding frame."""
    reviews_by_case: dict[str, list[CaseResult]] = {case.id: [] for case in cases}
    for review in reviews:
        reviews_by_case[review.case].append(review)
    labels_by_case: dict[str, list[Label]] = {}
    labels_from_other_runs: dict[str | None, Label] = {}
    for label in get_latest_labels(labels):
        labels_by_case.setdefault(label.case, []).append(label)
        # The label is from another run on the same lines.
        if label.finding and label.case not in reviews_by_case:
            labels_from_other_runs[label.finding] = label
    labelled, review_rows, finding_rows = [], [], []
    for case in cases:
        ids = dict.fromkeys(row["id"] for review in reviews_by_case[case.id] for row in review.rows)
        case_labels = [
            *(labels_from_other_runs[id] for id in ids if id in labels_from_other_runs),
            *labels_by_case.get(case.id, ()),
        ]
        labels_by_finding = {label.finding: label for label in case_labels if label.finding}
        missed = [_label_to_defect(label) for label in case_labels if label.label == "missed"]
        defects, defect_by_finding = _assign_defects_to_correct_findings(
            [*case.defects, *missed], labels_by_finding, reviews_by_case[case.id], scorer
        )
        labelled.append(case.model_copy(update={"defects": tuple(defects)}))
        for review in reviews_by_case[case.id]:
            review_fields = {name: getattr(review, name) for name in REVIEW_KEY} | {
                "group": case.group,
                "domain": case.domain,
            }
            review_rows.append(review_fields | review.cost | {"known": len(defects), "status": review.status})
            finding_rows += [
                review_fields | row
                for row in _score_review_findings(
                    review, labelled[-1], labels_by_finding, defect_by_finding, scorer
                )
            ]
    findings = _rows_to_frame(finding_rows, FINDING_SCHEMA)
    default_disposition = IMPORTED_FINDINGS_POLICY.build_decision_columns()[0]
    findings = findings.with_columns(
        pl.col("disposition").fill_null(default_disposition), pl.col("veto").fill_null(False)
    )
    return (
        labelled,
        _rows_to_frame(review_rows, REVIEW_SCHEMA),
        findings.with_columns(kept=pl.col("disposition") == "kept"),
    )


def _rows_to_frame(rows: Sequence[Mapping[str, Any]], schema: dict[str, Any]) -> pl.DataFrame:
    return pl.DataFrame({name: [row.get(name) for row in rows] for name in schema}, schema=schema)


def _label_to_defect(label: Label) -> Defect:
    location = label.model_dump(include={"path", "start", "end", "side", "severity"})
    return Defect(**location, description=label.description or "A finding that was labelled right.")


def _assign_defects_to_correct_findings(
    defects: list[Defect],
    labels_by_finding: Mapping[str, Label],
    reviews: Sequence[CaseResult],
    scorer: MatchScorer,
) -> tuple[list[Defect], dict[str, int]]:
    """Assign each finding labelled `right` to a known defect if possible, and otherwise to a new one."""
    correct_labels = {id: label for id, label in labels_by_finding.items() if label.label == "right"}
    defect_by_finding: dict[str, int] = {}
    for review in reviews if correct_labels else ():
        matches = match_findings_to_defects(review.spans, defects, scorer)
        detected = {matched.defect for matched in matches}
        for row, span, matched in zip(review.rows, review.spans, matches, strict=True):
            if row["id"] not in correct_labels or row["id"] in defect_by_finding:
                continue
            # A correct finding at an otherwise undetected defect reports that defect in different words.
            undetected_at_location = (
                i
                for i, d in enumerate(defects)
                if i not in detected and d.path and is_at_defect_location(span, d)
            )
            index = next(iter(row.get("defects") or ()), matched.defect)
            index = next(undetected_at_location, None) if index is None else index
            if index is None:
                index = len(defects)
                defects.append(
                    Defect(**dict(zip(("path", "start", "end", "side", "description"), span, strict=True)))
                )
            defect_by_finding[row["id"]] = index
            detected.add(index)
    # A labelled finding that is in none of these reviews still adds its defect.
    for id, label in correct_labels.items():
        if id not in defect_by_finding and label.description:
            span = FindingSpan(label.path, label.start, label.end, label.side, label.description)
            if match_findings_to_defects([span], defects, scorer)[0].defect is None:
                defects.append(_label_to_defect(label))
    return defects, defect_by_finding


def _score_review_findings(
    review: CaseResult,
    case: Case,
    labels_by_finding: Mapping[str, Label],
    defect_by_finding: Mapping[str, int],
    scorer: MatchScorer,
) -> list[dict[str, Any]]:
    """Return a review's rows, each with its matched defects and whether it is correct."""
    label_values = {
        row["id"]: labels_by_finding[row["id"]].label for row in review.rows if row["id"] in labels_by_finding
    }
    unmatched_spans = {
        position: span
        for position, (row, span) in enumerate(zip(review.rows, review.spans, strict=True))
        if row.get("defects") is None and label_values.get(row["id"]) not in ("right", "wrong")
    }
    matches = dict(
        zip(
            unmatched_spans,
            match_findings_to_defects(list(unmatched_spans.values()), case.defects, scorer),
            strict=True,
        )
    )
    rows = []
    for position, row in enumerate(review.rows):
        label = label_values.get(row["id"])
        index, fit = matches.get(position, (defect_by_finding.get(row["id"]), None))
        defects = [] if label == "wrong" else list(row.get("defects") or ([] if index is None else [index]))
        is_judged = label == "wrong" or (case.exhaustive and row.get("counted", True))
        is_correct = True if defects else False if is_judged else None
        rows.append(row | {"defects": defects, "fit": fit, "right": is_correct, "label": label})
    return rows
