"""Each kind of defect in a pack produces the matching diagnosis."""

from dataclasses import replace

import pytest

import anvil
from anvil.probing import inputs
from tests.support.packs import USER_PACK_ID, create_user_pack, make_anchorer_source, replace_in_file

EXPORTS_ITSELF = """
import json
def with_export(data):
    export = Candidate(id="export", path="export.json", text=json.dumps(data.payload()))
    return Enumeration([*list_items(data).candidates, export])
pack = replace(pack, source=with_export)
"""
TRUSTS_THE_LOCATOR = make_anchorer_source(
    "if claim.locator and claim.path in subject.documents:",
    "    return Anchor(status='anchored', tier='declared-locator', path=claim.path, locator=claim.locator)",
    "return anchor_claim(claim, subject)",
)


def build_anchorer_without(*field_names):
    return make_anchorer_source(
        f"return anchor_claim(claim, replace(subject, **dict.fromkeys({field_names})))"
    )


def probe_test_pack(directory, **options):
    result = anvil.probe(domain=USER_PACK_ID, packs=directory, **options)
    return result.diagnoses[USER_PACK_ID], [row.anchored for row in result]


@pytest.mark.parametrize(
    ("code", "diagnosis", "anchored"),
    [
        ("", "no gap", [3, 5, 5, 5]),
        (EXPORTS_ITSELF + build_anchorer_without("convention", "candidates", "input"), "a", [3, 3, 3, 3]),
        (
            make_anchorer_source(
                "if claim.locator: return anchor_claim(claim, subject)",
                "return Anchor.refused('no-documents', 'no text was handed over')",
            ),
            "a",
            [0, 2, 2, 2],
        ),
        (build_anchorer_without("convention", "candidates", "input"), "b", [3, 3, 3, 3]),
        (build_anchorer_without("convention", "candidates"), "b", [3, 3, 3, 5]),
        (build_anchorer_without("candidates", "input"), "d", [3, 5, 3, 3]),
        (build_anchorer_without("candidates"), "d", [3, 5, 3, 5]),
        ("from anvil.packs import derived_path", "failed to load", [0, 0, 0, 0]),
        ("pack = replace(pack, source=lambda data: 1 / 0)", "failed to load", [0, 0, 0, 0]),
        (TRUSTS_THE_LOCATOR, "false anchors", [5, 5, 5, 5]),
        (
            make_anchorer_source("return anchor_without_pack(claim, subject.corpus)"),
            "false anchors",
            [4, 4, 4, 4],
        ),
        ("Unowned.recompute = lambda self, data: data.by_id['']", "wrong refusals", [3, 3, 3, 3]),
    ],
)
def test_pack_defect_produces_matching_diagnosis(code, diagnosis, anchored):
    assert probe_test_pack(create_user_pack(code)) == (diagnosis, anchored)


def test_engine_that_omits_candidates_is_diagnosed_as_c(monkeypatch):
    directory = create_user_pack(build_anchorer_without("input"))
    assert probe_test_pack(directory) == ("no gap", [3, 5, 5, 5])
    make_plan = inputs.make_plan

    def make_plan_without_candidates(*arguments):
        plan = make_plan(*arguments)
        return replace(plan, subject=replace(plan.subject, candidates=None))

    monkeypatch.setattr(inputs, "make_plan", make_plan_without_candidates)
    assert probe_test_pack(directory) == ("c", [3, 5, 5, 3])


def test_unreportable_fact_is_a_gap_without_a_fixture():
    directory = create_user_pack()
    replace_in_file(directory / "work_items.py", "Fact(item.path,", "Fact(item.id,")
    result = anvil.probe(input=ITEMS, domain=USER_PACK_ID, packs=directory)
    assert result.diagnoses == {USER_PACK_ID: "wrong refusals"}
    assert "is not among the admitted documents" in repr(result)


def test_probe_without_claims_does_not_pass():
    result = anvil.probe(input="")
    assert (result.diagnoses, result.passed) == ({"code-review": "no claims"}, False)


ITEMS = {
    "items": [{"id": f"任务-{n}", "text": f"Move {n + 20} files to shelf number {n}."} for n in range(9)]
}
EDGES = """
class Link(Shape):
    source: str
    target: str
class Graph(Items):
    links: list[Link] = []
class Edge(Locator[Graph]):
    '''One item waits for another.'''
    fact = "edge"
    source: str
    target: str
    weight: int | None = None
    def recompute(self, data):
        if not any(%s for link in data.links):
            raise Mismatch("no such edge")
        return Fact(f"item/{self.source}", "It waits.", %s, related=(f"item/{self.target}",))
    @classmethod
    def suspects(cls, data):
        return [cls(source=link.source, target=link.target) for link in data.links]
def with_links(data):
    return Enumeration([replace(c, part=dict(data)) for c in list_items(data).candidates])
pack = replace(pack, input=Graph, locators=[Edge], source=with_links)
"""
DIRECTED = "(link.source, link.target) == (self.source, self.target)"
UNDIRECTED = "{link.source, link.target} == {self.source, self.target}"

ANY_TARGET = "link.source == self.source and self.target in [other.target for other in data.links]"


def find_false_anchor_kinds(directory, payload):
    claims = anvil.probe(input=payload, domain=USER_PACK_ID, packs=directory).claims()
    return set(claims.filter(outcome="false anchor")["kind"])


@pytest.mark.parametrize(
    ("code", "kinds"),
    [
        ("", set()),
        (TRUSTS_THE_LOCATOR, {"wrong id", "another speaker or source"}),
        (
            make_anchorer_source(
                "return anchor_claim(claim, replace(subject, pack=replace(pack, relocates=True)))"
            ),
            {"another speaker or source"},
        ),
        (
            make_anchorer_source(
                "corpus = type(subject.corpus)(subject.documents.values(), 'whitespace-only')",
                "return anchor_claim(claim, replace(subject, corpus=corpus))",
            ),
            {"joined words"},
        ),
        (
            make_anchorer_source(
                "text = subject.documents[claim.path].text",
                "close = claim.quote and len(set(claim.quote.split()) - set(text.split())) < 2",
                "return anchor_claim(claim.model_copy(update={'quote': text}) if close else claim, subject)",
            ),
            {"changed token", "joined words"},
        ),
    ],
)
def test_derived_claims_detect_a_permissive_anchorer(code, kinds):
    assert find_false_anchor_kinds(create_user_pack(code), ITEMS) == kinds


@pytest.mark.parametrize(
    ("code", "kinds"),
    [
        (EDGES % (DIRECTED, "{'weight': 1}"), set()),
        (EDGES % (UNDIRECTED, "{'weight': 1}"), {"reversed edge"}),
        (EDGES % (ANY_TARGET, "{'weight': 1}"), {"absent edge"}),
        (EDGES % (DIRECTED, "{'weight': self.weight or 1}"), {"wrong detail"}),
    ],
)
def test_a_changed_edge_is_false_only_if_the_input_lacks_it(code, kinds):
    links = [{"source": f"任务-{a}", "target": f"任务-{b}"} for a, b in [(0, 1), (1, 0), (2, 3)]]
    assert find_false_anchor_kinds(create_user_pack(code), {**ITEMS, "links": links}) == kinds
