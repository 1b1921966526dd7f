"""The shared anchorers, which recompute a claim's locator and match its quote."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from anvil.engine.anchor_resolution import anchor_quote
from anvil.engine.errors import format_validation_error, suggest_name
from anvil.engine.records import Anchor, Claim
from anvil.packs.context import Subject
from anvil.packs.locators import Fact, Locator, Mismatch


def anchor_claim(claim: Claim, subject: Subject) -> Anchor:
    """Anchor a claim by its locator, its quote or both. This is the usual value of `Pack.anchorer`.

    The locator is recomputed from the input. If the claim also has a quote, the quote must occur in the
    cited document, and must overlap the fact's lines if it has any.

    Args:
        claim: The path, and the quote or locator, that a reviewer gave.
        subject: The input and documents under review.

    Returns:
        The anchor. A false claim gives a refused anchor, whose `tier` names the reason.
    """
    if not claim.locator:
        return anchor_quote(claim, subject.corpus, relocate=subject.pack.relocates)
    try:
        locator = _parse_locator(claim.locator, subject)
        if subject.data is None:
            raise Mismatch("the materials hold no structure to recompute a locator from", "no-documents")
        fact = locator.recompute(subject.data)
        anchor = anchor_fact(locator, fact, subject)
    except Mismatch as mismatch:
        return Anchor.refused(mismatch.tier, str(mismatch), mismatch.ambiguous_in)
    document = subject.corpus.get_document(claim.path)
    cited_path = document.path if document else claim.path
    if cited_path != fact.path and cited_path not in fact.related:
        return Anchor.refused("locator-mismatch", f"that fact belongs to {fact.path}, not to {claim.path}")
    if not (claim.quote or "").strip():
        return anchor
    quoted = anchor_quote(
        claim.model_copy(update={"path": cited_path, "side": claim.side or fact.side}),
        subject.corpus,
        within=fact.lines if cited_path == fact.path else None,
    )
    # The locator already identifies the location, so an ambiguous quote is acceptable.
    return anchor if quoted.anchored or quoted.tier == "relocation-ambiguous" else quoted


def make_attributing_anchorer(
    get_record_locator: Callable[[Any, str], Locator[Any]],
) -> Callable[[Claim, Subject], Anchor]:
    """Return an anchorer for packs in which each path is one speaker's or source's statement.

    It extends `anchor_claim`. A quote without a locator gets the fact of `get_record_locator(data, path)`,
    so that the verifier and the report always show the attribution. A locator may contain its own `quote`,
    which must also match.
    """

    def anchor_with_attribution(claim: Claim, subject: Subject) -> Anchor:
        locator = dict(claim.locator or {})
        locator_quote = locator.pop("quote", None)
        quotes = [claim.quote] if not locator_quote else [str(locator_quote), *filter(None, [claim.quote])]
        for quote in quotes:
            anchor = anchor_claim(
                claim.model_copy(update={"locator": locator or None, "quote": quote}), subject
            )
            if not anchor.anchored:
                return anchor
        if anchor.path and anchor.fact is None and subject.data is not None:
            with suppress(Mismatch):
                record = get_record_locator(subject.data, anchor.path)
                record_anchor = anchor_fact(record, record.recompute(subject.data), subject)
                return anchor.model_copy(update={"fact": record_anchor.fact})
        return anchor

    return anchor_with_attribution


def anchor_fact(locator: Locator[Any], fact: Fact, subject: Subject) -> Anchor:
    """Return the anchor of a recomputed fact. Raise `Mismatch` if `locator` contradicts `fact.found`."""
    document = subject.documents.get(fact.path)
    if document is None:
        raise Mismatch(f"{fact.path} is not among the admitted documents", "no-documents")
    for name, actual in fact.found.items():
        claimed = getattr(locator, name)
        if claimed is not None and claimed != actual:
            raise Mismatch(f"{type(locator).model_fields[name].alias} is {actual!r}, not {claimed!r}")
    start, end = fact.lines or (None, None)
    changed = None
    if fact.lines and document.is_diff:
        changed = any(
            line.quoted and line.mark != " " for line in document.get_excerpt(fact.side, *fact.lines, 0)
        )
    context_documents = [
        other for path in fact.beside if (other := subject.documents.get(path)) and other.rows
    ]
    return Anchor(
        status="anchored",
        tier="declared-locator",
        path=fact.path,
        side=fact.side if fact.lines else None,
        start=start,
        end=end,
        changed=changed,
        locator=locator.model_copy(update=fact.found).as_json(),
        fact=" ".join(
            [fact.statement, *(f"{d.path} reads: {d.rows[0].text[:300]}" for d in context_documents)]
        ),
    )


def iter_true_anchors(locator_type: type[Locator[Any]], subject: Subject) -> Iterator[Anchor]:
    """Yield an anchor for every fact of `locator_type` that holds in the admitted input."""
    for locator in locator_type.suspects_among(subject.data, subject.documents):
        try:
            yield anchor_fact(locator, locator.recompute(subject.data), subject)
        except Mismatch:
            continue


def _parse_locator(claimed: dict[str, Any], subject: Subject) -> Locator[Any]:
    locator_types = {locator_type.fact: locator_type for locator_type in subject.pack.locators}
    # Strict JSON schemas make a model send every field of every kind, with null for the unused ones.
    fields = {name: value for name, value in claimed.items() if value is not None}
    name = str(fields.pop("fact", next(iter(locator_types)) if len(locator_types) == 1 else ""))
    if name not in locator_types:
        problem = (
            f"{subject.pack.id} has no fact {name!r}" if name else 'the locator does not name its "fact"'
        )
        raise Mismatch(f"{problem}. {suggest_name(name, locator_types)}".strip(), "kind-mismatch")
    try:
        return locator_types[name].model_validate(fields)
    except ValidationError as error:
        raise Mismatch(f"not a {name} locator: {format_validation_error(error)}") from None
