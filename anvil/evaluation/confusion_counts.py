"""Counting true positives, false positives and false negatives under one policy or many.

A true positive is a defect that a kept finding matches. A false positive is a kept finding that is wrong or
duplicates another in the same review. An unjudged finding is neither.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from anvil.engine.policy import Policy
from anvil.evaluation.scoring import REVIEW_KEY

COUNT_COLUMNS = ("tp", "fp", "fn")
_POLICY_BATCH_SIZE = 64


def build_rate_expressions() -> list[pl.Expr]:
    """Build expressions for precision, recall and F1 from `tp`, `fp` and `fn`. 0/0 is null."""
    tp, fp, fn = map(pl.col, COUNT_COLUMNS)
    ratios = {"precision": tp / (tp + fp), "recall": tp / (tp + fn), "f1": 2 * tp / (2 * tp + fp + fn)}
    return [ratio.fill_nan(None).alias(name) for name, ratio in ratios.items()]


def build_is_duplicate_expression() -> pl.Expr:
    """Build an expression for whether a previous row of the same review matches the same defect."""
    first = pl.col("defects").list.first()
    return first.is_not_null() & ~pl.struct(*REVIEW_KEY, first).is_first_distinct()


def add_confusion_counts(reviews: pl.DataFrame, findings: pl.DataFrame) -> pl.DataFrame:
    """Add to each review the `tp`, `fp` and `fn` of its kept findings."""
    kept = findings.lazy().filter("kept", pl.col("right").is_not_null()).select(*REVIEW_KEY, "defects")
    first = pl.col("defects").list.first()
    false_positives = kept.group_by(REVIEW_KEY).agg(fp=pl.len() - first.drop_nulls().n_unique())
    true_positives = (
        kept.filter(first.is_not_null())
        .explode("defects")
        .group_by(REVIEW_KEY)
        .agg(tp=pl.n_unique("defects"))
    )
    with_counts = reviews.lazy()
    for part in (true_positives, false_positives):
        with_counts = with_counts.join(part, on=REVIEW_KEY, how="left", maintain_order="left")
    with_counts = with_counts.with_columns(pl.col("tp", "fp").fill_null(0).cast(pl.Int64))
    return with_counts.with_columns(fn=pl.col("known") - pl.col("tp")).collect()


def pool_counts(counts: pl.DataFrame, *by: str) -> pl.DataFrame:
    """Sum the counts for each value of the columns `by`, and add their rates."""
    sums = pl.col(*COUNT_COLUMNS).sum()
    return (counts.group_by(by, maintain_order=True).agg(sums) if by else counts.select(sums)).with_columns(
        build_rate_expressions()
    )


def sweep_policies(reviews: pl.DataFrame, findings: pl.DataFrame, policies: Sequence[Policy]) -> pl.DataFrame:
    """Compute the pooled counts and rates of each policy, in order.

    A policy is evaluated once per distinct combination of the columns that it reads, not once per finding.
    """
    keeps = [policy.build_kept_expression().alias(str(index)) for index, policy in enumerate(policies)]
    columns = sorted({name for keep in keeps for name in keep.meta.root_names()})
    judged = (
        findings.lazy()
        .filter(pl.col("right").is_not_null())
        .select(*REVIEW_KEY, "defects", *columns)
        .collect()
    )
    kinds = judged.with_row_index("row").group_by(columns).agg("row")
    sizes = kinds["row"].list.len().to_numpy().astype(np.int64)
    kind = np.empty(len(judged), np.int64)
    kind[kinds["row"].explode().to_numpy()] = np.repeat(np.arange(len(kinds)), sizes)
    correct = judged.select(*REVIEW_KEY, "defects", kind=pl.Series(kind)).filter(
        pl.col("defects").list.len() > 0
    )
    primary_index = detection_index = _DetectionIndex(correct.with_columns(pl.col("defects").list.first()))
    if (correct["defects"].list.len() > 1).any():
        detection_index = _DetectionIndex(correct.explode("defects"))
    tp, fp = [], []
    for start in range(0, len(keeps), _POLICY_BATCH_SIZE):
        kept = kinds.with_columns(batch := keeps[start : start + _POLICY_BATCH_SIZE])[
            :, -len(batch) :
        ].to_numpy()
        true_positives = detection_index.count_detected_defects(kept)
        tp += true_positives.tolist()
        fp += (
            sizes @ kept
            - (
                true_positives
                if primary_index is detection_index
                else primary_index.count_detected_defects(kept)
            )
        ).tolist()
    counts = pl.DataFrame({"tp": tp, "fp": fp}, schema={"tp": pl.Int64, "fp": pl.Int64})
    return counts.with_columns(fn=reviews["known"].sum() - pl.col("tp")).with_columns(
        build_rate_expressions()
    )


class _DetectionIndex:
    """For each defect of each review, the kinds of finding that match it."""

    def __init__(self, rows: pl.DataFrame) -> None:
        kinds = rows.group_by(*REVIEW_KEY, "defects").agg("kind")["kind"]
        self.kinds = kinds.explode().drop_nulls().to_numpy()
        sizes = kinds.list.len().to_numpy().astype(np.int64)
        self.starts = np.cumsum(sizes) - sizes

    def count_detected_defects(self, kept: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Count the defects that each of up to 64 policies detects. Each policy is one bit of a uint64."""
        bits = np.uint64(1) << np.arange(kept.shape[1], dtype=np.uint64)
        bitmasks = np.bitwise_or.reduceat((kept * bits).sum(axis=1)[self.kinds], self.starts)
        distinct, frequencies = np.unique(bitmasks, return_counts=True)
        return np.array([frequencies[distinct & bit > 0].sum() for bit in bits], np.int64)
