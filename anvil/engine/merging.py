"""Merges the reviewers' raw findings into findings, and assigns each a fingerprint."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import sqrt
from statistics import fmean

from anvil.engine.documents import Document
from anvil.engine.matcher import Quote
from anvil.engine.records import SEVERITIES, Anchor, Finding, RawFinding, SourceLine, Verdict, hash_json

SIMILARITY_THRESHOLD = 0.4
"""The minimum similarity at which two messages about one location count as duplicates."""

_TERM = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]+|[A-Z]?[a-z]+|[^\W_]+")
_EXCEPTION_NAME = re.compile(r"\b[A-Z]\w*(?:Error|Exception)\b")
_STOP_WORDS = frozenset(
    re.split(
        r"\s",
        "a an the is are was be been it its this that these of to in on at by for from with as and or but so "
        "if when which will would can could may should has have does do than then into here there s t",
    )
)


@lru_cache(maxsize=1 << 16)
def extract_terms(message: str) -> frozenset[str]:
    """Return the word stems of `message`. Scripts without spaces yield character bigrams."""
    stems: set[str] = set()
    for word in _TERM.findall(message):
        if "\u3040" <= word[0] <= "\u9fff":
            stems.update(word[i : i + 2] for i in range(max(len(word) - 1, 1)))
        elif (word := word.lower()) not in _STOP_WORDS:
            stems.add(re.sub(r"(?<=...)(?:ing|ed|es|e|s)$", "", word)[:6])
    return frozenset(stems)


def compute_message_similarity(first: str, second: str) -> float:
    """Return the cosine similarity of the terms of two messages, from 0 to 1."""
    first_terms, second_terms = extract_terms(first), extract_terms(second)
    if not (first_terms and second_terms):
        return float(first == second)
    return len(first_terms & second_terms) / sqrt(len(first_terms) * len(second_terms))


def anchors_overlap(first: Anchor, second: Anchor) -> bool:
    """Whether two anchors refer to the same fact, or share a line."""
    if not (first.anchored and second.anchored) or first.path != second.path:
        return False
    if first.locator and second.locator:
        return first.locator == second.locator
    if first.start is None or first.end is None or second.start is None or second.end is None:
        return True  # A fact without lines covers its entire document.
    return first.side == second.side and first.start <= second.end and second.start <= first.end


def get_anchor_excerpt(
    anchor: Anchor, documents: Mapping[str, Document], context: int
) -> tuple[SourceLine, ...]:
    """Return the source lines around `anchor`. A fact without lines gets the start of its document."""
    document = documents.get(anchor.path or "")
    if document is None:
        return ()
    if anchor.start is not None and anchor.end is not None:
        return document.get_excerpt(anchor.side or "new", anchor.start, anchor.end, context)
    return tuple(
        SourceLine(number=row.display_number, mark=row.mark, text=row.text, quoted=False)
        for row in document.rows[: 2 * context]
    )


def merge_findings(
    raw_findings: Sequence[RawFinding], reviewer_count: int, documents: Mapping[str, Document]
) -> list[Finding]:
    """Merge duplicates into undecided findings, most severe first. The input order has no effect."""
    clusters: list[list[int]] = []
    clusters_by_bucket: dict[tuple[str | None, str | int], list[list[int]]] = {}
    sort_keys = [_get_sort_key(raw_finding) for raw_finding in raw_findings]
    # Confirmed claims come first, so that no other claim's message replaces theirs.
    for index in sorted(
        range(len(raw_findings)), key=lambda i: (raw_findings[i].verdict != "confirmed", sort_keys[i])
    ):
        raw_finding = raw_findings[index]
        buckets = _get_bucket_keys(raw_finding.anchor)
        # A fact without lines can duplicate a quote anywhere in its document.
        path, has_lines = raw_finding.anchor.path, raw_finding.anchor.start is not None
        search_buckets = [*buckets, (path, "facts" if has_lines else "quotes")]
        buckets.append((path, "quotes" if has_lines else "facts"))
        nearby_clusters = (
            cluster for bucket in search_buckets for cluster in clusters_by_bucket.get(bucket, ())
        )
        # Compare only with a cluster's representative, so that similarity is not applied transitively.
        if cluster := next(
            (cluster for cluster in nearby_clusters if _is_duplicate(raw_findings[cluster[0]], raw_finding)),
            None,
        ):
            cluster.append(index)
        else:
            clusters.append([index])
            for bucket in buckets:
                clusters_by_bucket.setdefault(bucket, []).append(clusters[-1])
    fingerprint_counts: Counter[str] = Counter()
    findings = []
    for cluster in sorted(clusters, key=lambda cluster: sort_keys[cluster[0]]):
        representative = raw_findings[cluster[0]]
        content_hash = compute_fingerprint(representative)
        fingerprint_counts[content_hash] += 1
        finding_id = (
            content_hash
            if fingerprint_counts[content_hash] == 1
            else f"{content_hash}-{fingerprint_counts[content_hash]}"
        )
        findings.append(
            _build_merged_finding(
                finding_id, cluster, [raw_findings[index] for index in cluster], reviewer_count, documents
            )
        )
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def compute_fingerprint(raw_finding: RawFinding) -> str:
    """Return a hash of a finding's path, quote, locator and message. It is independent of line numbers."""
    locator = {k: v for k, v in (raw_finding.anchor.locator or {}).items() if not k.lower().endswith("line")}
    remark = raw_finding.remark
    quote = Quote(remark.quote or "").normalized_text
    return hash_json(
        raw_finding.anchor.path or remark.path, quote, locator, remark.message.split(), length=12
    )


def _get_bucket_keys(anchor: Anchor) -> list[tuple[str | None, str | int]]:
    """Return index keys, of which two mergeable anchors share at least one. They avoid quadratic time."""
    buckets: list[str | int] = [hash_json(anchor.locator)] if anchor.locator else []
    if anchor.start is not None and anchor.end is not None:
        buckets += range(anchor.start // 8, anchor.end // 8 + 1)
    return [(anchor.path, bucket) for bucket in buckets]


def _get_sort_key(raw_finding: RawFinding) -> tuple[int, str, int, str, str]:
    remark, anchor = raw_finding.remark, raw_finding.anchor
    severity = SEVERITIES.index(remark.severity)
    return severity, anchor.path or remark.path, anchor.start or 0, remark.message, raw_finding.reviewer


def _is_duplicate(representative: RawFinding, raw_finding: RawFinding) -> bool:
    first, second = representative.remark, raw_finding.remark
    if (representative.verdict == "refuted") != (raw_finding.verdict == "refuted"):
        # A refutation applies to one claim, and not to another that shares some of its terms.
        return anchors_overlap(representative.anchor, raw_finding.anchor) and extract_terms(
            first.message
        ) == extract_terms(second.message)
    # Two findings of one reviewer on one line are usually distinct, so they need a higher similarity.
    threshold = (
        2 * SIMILARITY_THRESHOLD if representative.reviewer == raw_finding.reviewer else SIMILARITY_THRESHOLD
    )
    if first.rule and first.rule == second.rule:
        threshold /= 2
    return (
        anchors_overlap(representative.anchor, raw_finding.anchor)
        and compute_message_similarity(first.message, second.message) >= threshold
        and not _mention_different_exceptions(first.message, second.message)
    )


def _mention_different_exceptions(first: str, second: str) -> bool:
    first_names, second_names = set(_EXCEPTION_NAME.findall(first)), set(_EXCEPTION_NAME.findall(second))
    return bool(first_names and second_names) and first_names.isdisjoint(second_names)


def _merge_verdicts(members: Sequence[RawFinding]) -> Verdict:
    verdicts = {member.verdict for member in members}
    order: tuple[Verdict, ...] = ("confirmed", "refuted", "unclear", "not-verified")
    return next(verdict for verdict in order if verdict in verdicts)


def _mean_ignoring_none(values: Sequence[float | None]) -> float | None:
    present_values = [value for value in values if value is not None]
    return fmean(present_values) if present_values else None


def _build_merged_finding(
    finding_id: str,
    cluster: list[int],
    members: list[RawFinding],
    reviewer_count: int,
    documents: Mapping[str, Document],
) -> Finding:
    representative, verdict = members[0], _merge_verdicts(members)
    deciding = [member for member in members if member.verdict == verdict]
    severities = [m.remark.severity for m in members if m.verdict != "refuted" or verdict == "refuted"]
    reporters = tuple(sorted({member.reviewer for member in members}))
    return Finding(
        id=finding_id,
        path=representative.anchor.path or representative.remark.path,
        message=representative.remark.message,
        severity=min(severities, key=SEVERITIES.index),
        quote=representative.remark.quote,
        rule=next((member.remark.rule for member in members if member.remark.rule), None),
        fix=next((member.remark.fix for member in members if member.remark.fix), None),
        reviewers=reporters,
        anchor=representative.anchor,
        verdict=verdict,
        verdict_reason=deciding[0].verdict_reason,
        confidence=_mean_ignoring_none([member.remark.confidence for member in members]),
        verdict_confidence=_mean_ignoring_none([member.verdict_confidence for member in deciding]),
        agreement=len(reporters) / reviewer_count,
        protected=next((member.protected for member in members if member.protected), None),
        disposition="deferred",
        reason="not decided",
        excerpt=get_anchor_excerpt(representative.anchor, documents, context=3),
        raised=tuple(cluster),
    )
