"""P5 for quotes: resolves the matcher's occurrences to one anchor with a tier, or to a refusal."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from anvil.engine.documents import Document
from anvil.engine.matcher import Occurrence, Quote, Strategy, find_occurrences
from anvil.engine.records import Anchor, Claim, Side, TrustedTier

_WORD = re.compile("[A-Za-z]+")


class Corpus:
    """The admitted documents of one input, and the strategy for matching quotes in them."""

    def __init__(self, documents: Iterable[Document], strategy: Strategy = "default") -> None:
        self.strategy = strategy
        self.documents: dict[str, Document] = {}
        for document in documents:
            if previous := self.documents.get(document.path):  # A patch series can repeat a path.
                document = replace(previous, passages=previous.passages + document.passages, views={})
            self.documents[document.path] = document

    @cached_property
    def _documents_by_old_path(self) -> dict[str, Document]:
        renamed: dict[str, list[Document]] = {}
        for document in self.documents.values():
            if document.old_path:
                renamed.setdefault(document.old_path, []).append(document)
        return {name: documents[0] for name, documents in renamed.items() if len(documents) == 1}

    @cached_property
    def _paths_by_word(self) -> dict[str, set[str]]:
        paths_by_word: dict[str, set[str]] = defaultdict(set)
        for path, document in self.documents.items():
            for word in set(_WORD.findall(document.text)):
                paths_by_word[word].add(path)
        return paths_by_word

    def prefilter_documents(self, quote: Quote) -> list[Document]:
        """Return the documents that contain every word of `quote`. No other document can match it."""
        words = _WORD.findall(quote.normalized_text) if self.strategy == "default" else []
        path_sets = sorted((self._paths_by_word.get(word, set()) for word in words), key=len)
        paths = sorted(set.intersection(*path_sets) if path_sets else self.documents)
        return [self.documents[path] for path in paths]

    def get_document(self, path: str) -> Document | None:
        """Return the document at `path`, with or without a diff prefix, or the one renamed from `path`."""
        names = [path, path[2:]] if path.startswith(("a/", "b/", "./")) else [path]
        return next(
            (
                index[name]
                for name in names
                for index in (self.documents, self._documents_by_old_path)
                if name in index
            ),
            None,
        )


def anchor_quote(
    claim: Claim, corpus: Corpus, *, relocate: bool = False, within: tuple[int, int] | None = None
) -> Anchor:
    """Anchor the quote of `claim` in the cited document or, with `relocate`, in exactly one other.

    `within` is a range of line numbers. If it is set, only occurrences that overlap it count.
    """
    if claim.quote is None:
        return Anchor.refused("no-excerpt", "the finding has neither a quote nor a locator")
    quote = Quote(claim.quote, corpus.strategy)
    if not quote.normalized_text:
        return Anchor.refused("empty-excerpt", "the quote is blank")
    if not corpus.documents:
        return Anchor.refused("no-documents", "no document was admitted")
    cited_document = corpus.get_document(claim.path)
    occurrences = _find_claimed_occurrences(quote, cited_document, claim) if cited_document else []
    hinted_occurrences = _filter_by_line_hint(
        [occurrence for occurrence in occurrences if occurrence.side == "new"], claim.line
    )
    if (
        cited_document
        and not within
        and not hinted_occurrences
        and (outside_diff := _find_occurrence_outside_diff(quote, cited_document, claim))
    ):
        return _resolve_anchor(cited_document, outside_diff, claim.line, "declared-locator")
    if within and occurrences:
        occurrences = [
            occurrence
            for occurrence in occurrences
            if occurrence.start <= within[1] and within[0] <= occurrence.end
        ]
        if not occurrences:
            return Anchor.refused("locator-mismatch", f"the quote is not in lines {within[0]}-{within[1]}")
    if cited_document and occurrences:
        return _resolve_anchor(
            cited_document,
            occurrences,
            claim.line,
            "recomputed-unique" if cited_document.numbered else "declared-document",
        )
    other_documents = (
        [document for document in corpus.prefilter_documents(quote) if document is not cited_document]
        if relocate
        else []
    )
    occurrences_by_document = {
        document: matches
        for document in other_documents
        if (matches := _find_claimed_occurrences(quote, document, claim))
    }
    if sum(map(len, occurrences_by_document.values())) > 1:
        # The line hint refers to another file, so it cannot select among these occurrences.
        return _refuse_as_ambiguous(
            [
                (document, occurrence)
                for document, matches in occurrences_by_document.items()
                for occurrence in matches
            ]
        )
    if occurrences_by_document:
        return _resolve_anchor(*occurrences_by_document.popitem(), claim.line, "relocated-unique")
    if cited_document is None:
        return Anchor.refused("no-match", f"{claim.path} is not among the admitted documents")
    return Anchor.refused(
        "no-match", f"the quote is not verbatim in what was reviewed of {cited_document.path}"
    )


def anchor_without_pack(claim: Claim, corpus: Corpus) -> Anchor:
    """Anchor `claim` as the baseline without a pack: ignore its locator, and search every document."""
    return anchor_quote(claim, corpus, relocate=True).model_copy(update={"via": "generic-ladder"})


def _find_claimed_occurrences(quote: Quote, document: Document, claim: Claim) -> list[Occurrence]:
    """Return the occurrences on the claimed side. On the other side, only changed lines count."""
    side: Side = claim.side or "new"
    occurrences = find_occurrences(quote, document, side)
    if occurrences and (claim.side or claim.line is None or _filter_by_line_hint(occurrences, claim.line)):
        return occurrences
    opposite = [
        occurrence
        for occurrence in find_occurrences(quote, document, "old" if side == "new" else "new")
        if occurrence.changed
    ]
    return occurrences + _filter_by_line_hint(opposite, claim.line) if occurrences else opposite


def _find_occurrence_outside_diff(quote: Quote, document: Document, claim: Claim) -> list[Occurrence]:
    """Return the occurrence at the hinted line, if that line is in the file but outside the diff.

    A reviewer with tools can quote such a line. An identical line in the diff would be the wrong anchor.
    """
    if claim.line is None or claim.side == "old" or not document.full_document:
        return []
    occurrences = _filter_by_line_hint(find_occurrences(quote, document.full_document, "new"), claim.line)
    return [
        occurrence
        for occurrence in occurrences[:1]
        if not (document.contains_line(occurrence.start) and document.contains_line(occurrence.end))
    ]


def _filter_by_line_hint(occurrences: list[Occurrence], line: int | None) -> list[Occurrence]:
    if line is None:
        return []
    return [c for c in occurrences if c.start == line] or [c for c in occurrences if c.start <= line <= c.end]


def _resolve_anchor(
    document: Document, occurrences: list[Occurrence], line: int | None, tier: TrustedTier
) -> Anchor:
    if len(occurrences) > 1:
        hinted_occurrences = _filter_by_line_hint(occurrences, line)
        if len(hinted_occurrences) != 1:
            return _refuse_as_ambiguous([(document, occurrence) for occurrence in occurrences])
        occurrences, tier = hinted_occurrences, "declared-locator"
    side, start, end, changed = occurrences[0]
    drift = None
    if line is not None and document.numbered:
        drift = line - min(max(line, start), end)
    return Anchor(
        status="anchored",
        tier=tier,
        path=document.path,
        side=side,
        start=start,
        end=end,
        changed=changed if document.is_diff else None,
        drift=drift,
    )


def _refuse_as_ambiguous(matches: list[tuple[Document, Occurrence]]) -> Anchor:
    locations = tuple(
        f"{d.path}:{occurrence.start}" + (" (old)" if occurrence.side == "old" else "")
        for d, occurrence in matches
    )
    return Anchor.refused("relocation-ambiguous", f"the quote stands in {len(locations)} places", locations)
