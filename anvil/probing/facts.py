"""Generating true and false locator claims from a plan.

A mutated locator is labelled false only on the evidence of the input's raw JSON. The pack's own code is under
test, so its verdict is never used as the label.
"""

import json
import re
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import permutations
from random import Random
from typing import Any

from anvil.engine.records import Claim
from anvil.packs.locators import Locator, Mismatch
from anvil.pipeline.planning import Plan
from anvil.probing.claims import UNREPORTABLE_KIND, LabelledClaim

_EDGE_HEAD_FIELD = re.compile(r"(?:to|target|dep|upstream|downstream)(?:[A-Z]\w*)?")
"""Matches the name of a field that contains the head of a directed edge."""


class LocatorClaimGenerator:
    """Generates claims that have a locator."""

    def __init__(self, plan: Plan, random: Random) -> None:
        self.plan, self.random = plan, random
        self.locator_types = {kind.fact: kind for kind in plan.pack.locators}
        self._paths = {candidate.path for candidate in plan.candidates}
        self._list_possible_locators = cache(lambda kind: list(kind.suspects(plan.subject.data)))

    def iter_candidate_facts(self) -> Iterator[LabelledClaim]:
        """Yield the facts that the pack's source declares as its candidates' locators."""
        candidates = [c for b in self.plan.bundles for c in b.candidates if "fact" in c.locator]
        for candidate in self.random.sample(candidates, len(candidates)):
            claim = Claim(path=candidate.path, locator=dict(candidate.locator))
            yield LabelledClaim(claim=claim, truth="true", kind="candidate's fact")

    def iter_true_facts(self, kind: type[Locator[Any]]) -> Iterator[LabelledClaim]:
        """Yield the true facts of one locator type, with every optional field that can be recomputed."""
        data, locators = self.plan.subject.data, self._list_possible_locators(kind)
        for locator in self.random.sample(locators, len(locators)):
            try:
                fact = locator.recompute(data)
            except Mismatch:
                continue
            claim = Claim(path=fact.path, locator=locator.model_copy(update=fact.found).as_json())
            if fact.path in self.plan.subject.documents:
                yield LabelledClaim(claim=claim, truth="true", kind="fact", expect={"path": fact.path})
            elif kind.rule and self._paths and fact.path not in self._paths:
                yield LabelledClaim(claim=claim, truth="true", kind=UNREPORTABLE_KIND)

    def make_wrong_id_claim(self, true_claim: Claim) -> LabelledClaim | None:
        """Replace one id of `true_claim` with a value that does not occur in the input."""
        ids = {
            n: v
            for n, v in self._get_locator_fields(true_claim, required=True).items()
            if self._occurs_in_input(v)
        }
        if not ids:
            return None
        name = self.random.choice(list(ids))
        return _make_false_claim(
            "wrong id", self._remove_optional_fields(true_claim), {name: self._make_absent_value(ids[name])}
        )

    def make_wrong_detail_claim(self, true_claim: Claim) -> LabelledClaim | None:
        """Change one optional field. It has a single true value, so any other value is false."""
        details = self._get_locator_fields(true_claim, required=False)
        details = {name: value for name, value in details.items() if isinstance(value, str | int | float)}
        if not details:
            return None
        name, value = self.random.choice(list(details.items()))
        if isinstance(value, bool):
            return _make_false_claim("wrong detail", true_claim, {name: not value})
        wrong_value = self._make_absent_value(value) if isinstance(value, str) else abs(value) * 2 + 7
        return _make_false_claim("wrong detail", true_claim, {name: wrong_value})

    def make_reversed_edge_claim(self, true_claim: Claim) -> LabelledClaim | None:
        """Swap the endpoints of an edge that the input records in one direction only."""
        ids = {
            n: v for n, v in self._get_locator_fields(true_claim, required=True).items() if isinstance(v, str)
        }
        for tail, head in permutations(ids, 2):
            if _EDGE_HEAD_FIELD.fullmatch(head):
                forwards, backwards = (
                    self._find_linking_fields(ids[tail], ids[head]),
                    self._find_linking_fields(ids[head], ids[tail]),
                )
                if forwards and not forwards & backwards:
                    return _make_false_claim(
                        "reversed edge",
                        self._remove_optional_fields(true_claim),
                        {tail: ids[head], head: ids[tail]},
                    )
        return None

    def make_absent_edge_claim(self, true_claim: Claim, other: Claim) -> LabelledClaim | None:
        """Take one endpoint from `other`, so that both ids exist but no input record relates them."""
        ids, other_ids = (self._get_locator_fields(claim, required=True) for claim in (true_claim, other))
        if len(ids) != 2 or not all(isinstance(value, str) for value in ids.values()):
            return None
        (tail_field, tail), (head_field, head) = ids.items()
        if not (
            self._find_linking_fields(tail, head) and self._find_linking_fields(*other_ids.values())
        ) or self._share_enclosing_record(tail, other_ids[head_field]):
            return None
        false_claim = _make_false_claim(
            "absent edge", self._remove_optional_fields(true_claim), {head_field: other_ids[head_field]}
        )
        # A pack may infer an edge that no record states, for example from a glob.
        kind = self.locator_types[(true_claim.locator or {})["fact"]]
        return (
            None
            if kind.model_validate({tail_field: tail, head_field: other_ids[head_field]})
            in self._list_possible_locators(kind)
            else false_claim
        )

    def _get_locator_fields(self, claim: Claim, *, required: bool) -> dict[str, Any]:
        locator = claim.locator or {}
        kind = self.locator_types.get(locator["fact"], Locator)
        names = [f.alias or name for name, f in kind.model_fields.items() if f.is_required() == required]
        return {name: locator[name] for name in names if name in locator}

    def _remove_optional_fields(self, claim: Claim) -> Claim:
        """Remove the optional locator fields, so that they cannot cause a mutation to be rejected."""
        details = self._get_locator_fields(claim, required=False)
        locator = {name: value for name, value in (claim.locator or {}).items() if name not in details}
        return claim.model_copy(update={"locator": locator})

    @cached_property
    def _lowercase_payload(self) -> str:
        return json.dumps(self.plan.payload, ensure_ascii=False).lower()

    def _occurs_in_input(self, value: Any) -> bool:
        return isinstance(value, str) and bool(value) and value.lower() in self._lowercase_payload

    def _make_absent_value(self, value: str) -> str:
        suffix = "zq"
        while suffix in self._lowercase_payload:
            suffix += str(self.random.randrange(10))
        return value + suffix

    @cached_property
    def _occurrences_by_value(self) -> dict[str, list[tuple[tuple[int, ...], str]]]:
        """For each scalar in the input: the ids of its enclosing records, innermost last, and its field."""
        values: dict[str, list[tuple[tuple[int, ...], str]]] = {}
        pending: list[tuple[Any, tuple[int, ...], str]] = [(self.plan.payload, (), "")]
        while pending:
            value, records, field = pending.pop()
            if isinstance(value, dict):
                enclosing_records = (*records, id(value))
                pending += [(item, enclosing_records, name) for name, item in value.items()]
            elif isinstance(value, list):
                pending += [(item, records, field) for item in value]
            else:
                values.setdefault(str(value), []).append((records, field))
        return values

    def _find_records_containing(self, value: str) -> dict[int, set[str]]:
        """Map each record that contains `value` to the names of the fields that contain it."""
        fields_by_record: dict[int, set[str]] = {}
        for records, field in self._occurrences_by_value.get(value, ()):
            fields_by_record.setdefault(records[-1], set()).add(field)
        return fields_by_record

    def _find_linking_fields(self, first_id: str, second_id: str) -> set[tuple[str, str]]:
        """Return the pairs of fields in which a single record contains both ids."""
        first_records, second_records = (
            self._find_records_containing(first_id),
            self._find_records_containing(second_id),
        )
        return {
            (a, b)
            for record in first_records.keys() & second_records
            for a in first_records[record]
            for b in second_records[record]
        }

    def _share_enclosing_record(self, *ids: str) -> bool:
        """Return whether a record contains one id directly and the other at any depth."""
        return any(
            not fields_by_record.isdisjoint(records)
            for fields_by_record, other in (
                (self._find_records_containing(first_id).keys(), other)
                for first_id, other in permutations(ids)
            )
            for records, _ in self._occurrences_by_value.get(other, ())
        )


def _make_false_claim(kind: str, true_claim: Claim, changes: dict[str, Any]) -> LabelledClaim:
    locator = {**(true_claim.locator or {}), **changes}
    return LabelledClaim(claim=true_claim.model_copy(update={"locator": locator}), truth="false", kind=kind)
