"""Clustering several reviewers' findings on a case into topics, without using labels."""

from collections import Counter
from math import log

import numpy as np
import polars as pl

from anvil.engine.merging import extract_terms
from anvil.evaluation.matching import LINE_TOLERANCE
from anvil.evaluation.results import Results
from anvil.evaluation.scoring import IS_FINISHED
from anvil.evaluation.statistics import FloatArray

PANEL_NAME = "the panel"
MIN_SIMILARITY_AT_LOCATION, MIN_SIMILARITY_WITHOUT_LOCATION = 0.15, 0.25
"""The minimum similarity within a topic: at the same location, and when either location is missing."""

_FULL_SUPPORT_SIMILARITY = 2 * MIN_SIMILARITY_WITHOUT_LOCATION
_INPUT_COLUMNS = ("case", "repeat", "reviewer", "message", "path", "start", "end", "kept")


def assign_topics(findings: pl.DataFrame) -> pl.DataFrame:
    """Add the columns `support` and `topic`, the row index of the topic's representative finding.

    Support is the number of reviewers with a similar finding, weighted by similarity. Terms are weighted by
    inverse frequency, because all comments on a pull request mention the same few names.
    """
    rows = (
        findings.select(_INPUT_COLUMNS).with_row_index("row").sort("message", "reviewer", maintain_order=True)
    )
    term_counts = Counter(term for message in set(rows["message"]) for term in extract_terms(message))
    term_weights = {term: log(1 + len(rows) / frequency) for term, frequency in term_counts.items()}
    topic, support = np.zeros(len(rows), np.int64), np.zeros(len(rows))
    # If every finding has a path, only findings on the same path need to be compared.
    has_missing_path = pl.col("path").is_null().any().over("case", "repeat")
    rows = rows.with_columns(block=pl.when(~has_missing_path).then("path"))
    for columns in (
        rows.group_by("case", "repeat", "block").agg("row", *_INPUT_COLUMNS[2:]).iter_rows(named=True)
    ):
        representatives, support[columns["row"]] = _select_representatives(columns, term_weights)
        topic[columns["row"]] = np.array(columns["row"])[representatives]
    return findings.with_columns(topic=topic, support=support)


def _compute_similarity_matrix(
    columns: dict[str, list[object]], term_weights: dict[str, float]
) -> FloatArray:
    """Return pairwise cosine similarities, with 0 for pairs below the minimum or at different locations."""
    message_terms = [sorted(extract_terms(str(message))) for message in columns["message"]]
    index = {
        term: n
        for n, term in enumerate(dict.fromkeys(term for row_terms in message_terms for term in row_terms))
    }
    vectors = np.zeros((len(message_terms), len(index)))
    for row, row_terms in enumerate(message_terms):
        vectors[row, [index[term] for term in row_terms]] = [term_weights[term] for term in row_terms]
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    cosine = (vectors @ vectors.T).round(9)
    paths = np.array([path or "" for path in columns["path"]])
    start = np.array(columns["start"], float)
    end = np.fmax(start, np.array(columns["end"], float))
    both_have_path = np.outer(paths != "", paths != "")
    locations_differ = (
        (paths[:, None] != paths)
        | (start[:, None] > end + LINE_TOLERANCE)
        | (start > end[:, None] + LINE_TOLERANCE)
    )
    return np.where(
        np.where(
            both_have_path,
            ~locations_differ & (cosine >= MIN_SIMILARITY_AT_LOCATION),
            cosine >= MIN_SIMILARITY_WITHOUT_LOCATION,
        ),
        cosine,
        0.0,
    )


def _select_representatives(
    columns: dict[str, list[object]], term_weights: dict[str, float]
) -> tuple[list[int], FloatArray]:
    if len(columns["row"]) == 1:
        return [0], np.ones(1)
    similarities = _compute_similarity_matrix(columns, term_weights)
    np.fill_diagonal(similarities, 1.0)
    reviewers = np.array(columns["reviewer"])
    support_weights = np.minimum(similarities / _FULL_SUPPORT_SIMILARITY, 1)
    support = np.sum(
        [support_weights[:, reviewers == name].max(axis=1) for name in np.unique(reviewers)], axis=0
    )
    # Penalize findings whose reviewer split the topic over several: each covers only part of it.
    fragment_counts = ((similarities > 0) & (reviewers[:, None] == reviewers)).sum(axis=1)
    representatives = np.full(len(similarities), -1)
    for representative in np.lexsort(
        (-np.round(support / np.sqrt(fragment_counts), 9), ~np.array(columns["kept"], bool))
    ):
        if representatives[representative] < 0:
            representatives[(representatives < 0) & (similarities[representative] > 0)] = representative
    return [int(representative) for representative in representatives], support.round(9)


def pool_panel_findings(results: Results, members: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the reviews and findings of a panel of `members`, on the cases that all of them finished.

    The panel has one finding per topic, which is correct only if that finding is. Counting a topic as correct
    when any of its findings is would leak the labels.
    """
    is_member = pl.col("reviewer").is_in(members)
    finished = results.reviews.filter(is_member, IS_FINISHED)
    reviews = (
        finished.filter(pl.len().over("case", "repeat") == len(members))
        .unique(["case", "repeat"], maintain_order=True)
        .select("case", "repeat", "group", "domain", "known", reviewer=pl.lit(PANEL_NAME))
    )
    member_findings = results.findings.filter(is_member, "anchored").join(
        reviews, on=["case", "repeat"], how="semi", maintain_order="left"
    )
    clustered = assign_topics(member_findings).with_row_index("row")
    if results.dataset.has_single_attribution:
        # The publisher already merged duplicates, so each remaining finding is its own topic.
        clustered = clustered.with_columns(topic=pl.col("row"))
    reporters = clustered.group_by("topic").agg(reviewers=pl.col("reviewer").unique().sort())
    representatives = clustered.filter(pl.col("row") == pl.col("topic")).drop("reviewers")
    exhaustive = ~pl.col("case").is_in(results.non_exhaustive_cases)
    return reviews, representatives.join(reporters, on="topic", maintain_order="left").with_columns(
        author=pl.col("reviewer"),
        reviewer=pl.lit(PANEL_NAME),
        agreement=pl.col("support") / len(members),
        # A comment that the publisher does not count is a false positive when a panel selects it.
        right=pl.col("right").fill_null(pl.when(exhaustive).then(False)),
    ).drop("row", "topic", "support")
