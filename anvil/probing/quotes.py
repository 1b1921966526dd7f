"""Generating true and false quote claims from a plan.

They are labelled by substring search, never by the matcher that they test.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

from anvil.engine.documents import Document, Row
from anvil.engine.records import Claim
from anvil.pipeline.planning import Plan
from anvil.probing.claims import LabelledClaim, Truth

_MAX_QUOTE_LENGTH = 2_000
_LINE_PREFIX = re.compile(r"^\d*[:|]?\s*[-+]?")
"""A prefix that a matcher may interpret as a line number and a diff marker."""
_OPERATOR_MUTATIONS = {
    "==": "!=",
    "!=": "==",
    "<=": "<",
    ">=": ">",
    "<": "<=",
    ">": ">=",
    "+": "-",
    "and": "or",
}

ClaimFactory = Callable[[Document, Row], LabelledClaim | None]


def _is_distinctive(text: str) -> bool:
    """Return whether `text` is long enough to identify a line and has no ellipsis, which is a wildcard."""
    return (
        len(text) <= _MAX_QUOTE_LENGTH
        and sum(map(str.isalnum, text)) >= 8
        and not re.search(r"\.\.\.|…", text)
    )


def _strip_line_prefix(quote: str) -> str:
    return _LINE_PREFIX.sub("", quote.strip()).strip()


class QuoteClaimGenerator:
    """Generates claims that have a quote. A `make_` method returns None if the line is unsuitable."""

    def __init__(self, plan: Plan, random: Random, max_lines: int) -> None:
        self.plan, self.random = plan, random
        self.documents = list(plan.subject.documents.values())
        lines = [(document, row) for document in self.documents for row in document.rows]
        random.shuffle(lines)
        self.lines = list(
            islice((line for line in lines if _is_distinctive(_strip_line_prefix(line[1].text))), max_lines)
        )

    @cached_property
    def all_text(self) -> str:
        return "\n".join(document.text for document in self.documents)

    @property
    def claim_factories(self) -> list[ClaimFactory]:
        return [
            *(
                self.make_verbatim_claim,
                self.make_partial_line_claim,
                self.make_wrong_line_hint_claim,
                self.make_outside_diff_claim,
            ),
            *(
                self.make_wrong_path_claim,
                self.make_repeated_line_claim,
                self.make_changed_token_claim,
                self.make_joined_words_claim,
            ),
        ]

    def make_verbatim_claim(self, document: Document, row: Row) -> LabelledClaim | None:
        if document.numbered:
            return _make_true_claim(
                "quote", document, row, line=row.display_number, side="old" if row.mark == "-" else "new"
            )
        return (
            _make_true_claim("quote", document, row)
            if _occurs_at_most_once(row.text, document.text)
            else None
        )

    def make_partial_line_claim(self, document: Document, row: Row) -> LabelledClaim | None:
        part = row.text.strip().partition(" ")[2].strip()
        usable = _is_distinctive(part) and _occurs_at_most_once(part, document.text)
        return _make_true_claim("part of a line", document, row, quote=part) if usable else None

    def make_wrong_line_hint_claim(self, document: Document, row: Row) -> LabelledClaim | None:
        hint = row.display_number + self.random.randint(1, 12)
        if not (document.numbered and _occurs_at_most_once(row.text, document.text)):
            return None
        # In a repository, a hint that points to an identical line outside the diff is correct.
        if any(
            _strip_line_prefix(row.text) in line.text for line in document.get_excerpt("new", hint, hint, 0)
        ):
            return None
        return _make_true_claim("quote, line hint off", document, row, line=hint)

    def make_outside_diff_claim(self, document: Document, _: Row) -> LabelledClaim | None:
        """Quote a line of a changed file that only an evidence tool shows."""
        if not (document.full_document and document.full_document.rows):
            return None
        row = self.random.choice(document.full_document.rows)
        usable = _is_distinctive(_strip_line_prefix(row.text)) and not document.contains_line(row.new)
        return _make_true_claim("quote outside the diff", document, row, line=row.new) if usable else None

    def make_wrong_path_claim(self, document: Document, row: Row) -> LabelledClaim | None:
        """Quote a line under another path. That is true in a pack that relocates quotes, and else false."""
        other = self.random.choice(self.documents)
        if _strip_line_prefix(row.text) in other.text:
            return None
        if not self.plan.pack.relocates:
            return _make_negative_claim("another speaker or source", path=other.path, quote=row.text)
        return (
            _make_true_claim("quote, path off", document, row, path=other.path)
            if _occurs_at_most_once(row.text, self.all_text)
            else None
        )

    def make_repeated_line_claim(self, document: Document, row: Row) -> LabelledClaim | None:
        if row.mark == "-" or document.text.count(row.text) < 2:
            return None
        copies = {r.new for r in document.rows if r.text == row.text and r.mark != "-"}
        return (
            _make_negative_claim("repeated line", "ambiguous", path=document.path, quote=row.text)
            if copies - {row.new}
            else None
        )

    def make_changed_token_claim(self, document: Document, row: Row) -> LabelledClaim | None:
        token = self.random.choice(list(re.finditer(r"[=!<>]=|[<>+]|\d+|[^\W\d]+", row.text)))
        old = token[0]
        new = _OPERATOR_MUTATIONS.get(old) or (
            f"{old}0" if old.isdigit() else old[:-1] + "xz"[old[-1] == "x"]
        )
        return self._make_edited_quote_claim("changed token", document, row, token.span(), new)

    def make_joined_words_claim(self, document: Document, row: Row) -> LabelledClaim | None:
        space = re.search(r"(?<=\w) (?=\w)", row.text)
        return (
            self._make_edited_quote_claim("joined words", document, row, space.span(), "") if space else None
        )

    def _make_edited_quote_claim(
        self, kind: str, document: Document, row: Row, span: tuple[int, int], replacement: str
    ) -> LabelledClaim | None:
        quote = row.text[: span[0]] + replacement + row.text[span[1] :]
        if _strip_line_prefix(quote) in self.all_text:
            return None
        return _make_negative_claim(
            kind, path=document.path, quote=quote, line=row.display_number if document.numbered else None
        )

    def iter_prompt_line_claims(self) -> Iterator[LabelledClaim | None]:
        """Quote lines as the prompt shows them, where that differs from the document's text."""
        prompt_lines = [
            (c.path, line) for b in self.plan.bundles for c in b.candidates for line in c.text.split("\n")
        ]
        self.random.shuffle(prompt_lines)
        for path, line in prompt_lines:
            text = self.plan.subject.documents[path].text
            usable = (
                _is_distinctive(_strip_line_prefix(line))
                and line.strip() not in text
                and _occurs_at_most_once(line, text)
            )
            claim = Claim(path=path, quote=line)
            yield (
                LabelledClaim(claim=claim, truth="true", kind="line as shown", expect={"path": path})
                if usable
                else None
            )

    def iter_excluded_text_claims(self) -> Iterator[LabelledClaim | None]:
        """Quote lines of the candidates that the gate excluded."""
        for candidate in self.plan.candidates:
            if candidate.id in self.plan.excluded:
                line = max(candidate.text.split("\n"), key=len)
                is_only_in_excluded = (
                    _is_distinctive(_strip_line_prefix(line))
                    and _strip_line_prefix(line) not in self.all_text
                )
                yield (
                    _make_negative_claim("excluded text", path=candidate.path, quote=line)
                    if is_only_in_excluded
                    else None
                )

    def make_misattributed_quote_claim(self, true_claim: Claim) -> LabelledClaim | None:
        """Combine a true locator with a quote that occurs only in another document."""
        text = self.plan.subject.documents[true_claim.path].text
        for _, row in self.random.sample(self.lines, min(len(self.lines), 5)):
            if _strip_line_prefix(row.text) not in text:
                return _make_negative_claim(
                    "another speaker or source",
                    path=true_claim.path,
                    locator=true_claim.locator,
                    quote=row.text,
                )
        return None


def _occurs_at_most_once(quote: str, text: str) -> bool:
    first = text.find(core := _strip_line_prefix(quote))
    return text.find(core, first + 1) < 0


def _make_true_claim(kind: str, document: Document, row: Row, **claim_fields: Any) -> LabelledClaim:
    expect: dict[str, Any] = {"path": document.path}
    if document.numbered:
        expect |= {"start": row.display_number, "side": "old" if row.mark == "-" else "new"}
    claim = Claim.model_validate({"path": document.path, "quote": row.text.strip(), **claim_fields})
    return LabelledClaim(claim=claim, truth="true", kind=kind, expect=expect)


def _make_negative_claim(kind: str, truth: Truth = "false", **claim_fields: Any) -> LabelledClaim:
    return LabelledClaim(claim=Claim.model_validate(claim_fields), truth=truth, kind=kind)
