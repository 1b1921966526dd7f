"""The `checks` reviewer, which reports the findings that a pack can compute without a model."""

from collections.abc import Iterator, Sequence

from anvil.engine.records import Remark
from anvil.engine.rules import Rule, compile_linear_regex
from anvil.packs.anchoring import iter_true_anchors
from anvil.packs.context import Subject


def run_checks(subject: Subject, rules: Sequence[Rule]) -> list[Remark]:
    """Return the findings of the pack's locators, its `checks` function and each rule's `pattern`.

    A check is skipped if its rule is not in `rules`.
    """
    rules_by_name = {rule.name: rule for rule in rules}
    findings = [
        Remark(
            path=anchor.path,
            locator=anchor.locator,
            message=anchor.fact,
            severity=rule.severity,
            rule=rule.name,
        )
        for locator_type in subject.pack.locators
        if (rule := rules_by_name.get(locator_type.rule or ""))
        for anchor in iter_true_anchors(locator_type, subject)
    ]
    if subject.pack.checks:
        findings += [r for r in subject.pack.checks(subject) if r.rule is None or r.rule in rules_by_name]
    return findings + [
        finding for rule in rules if rule.pattern for finding in _find_pattern_matches(rule, subject)
    ]


def _find_pattern_matches(rule: Rule, subject: Subject) -> Iterator[Remark]:
    search_line, search_document = (
        compile_linear_regex(rule.pattern).search,
        compile_linear_regex(f"(?m){rule.pattern}").search,
    )
    for document in subject.documents.values():
        if not (rule.applies_to(document.path) and search_document(document.text)):
            continue
        for row in document.rows:
            if (row.mark == "+" or not document.is_diff) and row.text.strip() and search_line(row.text):
                yield Remark(
                    path=document.path,
                    quote=row.text,
                    line=row.new,
                    side="new",
                    severity=rule.severity,
                    message=rule.message or " ".join(rule.text.split()),
                    rule=rule.name,
                )
