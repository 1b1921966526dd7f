"""The requirement-alignment pack: checks traceability from feedback and requirements to test cases."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Literal, Self, get_args

from pydantic import Field

from anvil.engine.records import CaseInsensitive
from anvil.engine.text import format_fields, join_eliding_middle, to_kebab_case
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    Fact,
    Locator,
    Mismatch,
    Pack,
    Shape,
    anchor_claim,
)
from anvil.packs.graphs import FOLLOW, CycleLocator, Graph, GraphInput, Node, absence
from anvil.packs.tables import Table, unique

Stage = Literal["feedback", "requirement", "plan", "design", "implementation", "case"]
Side = Literal["upstream", "downstream"]

STAGES: tuple[Stage, ...] = get_args(Stage)
SIDES: tuple[Side, ...] = get_args(Side)
NON_TRACE_KINDS = (
    "relates-to",
    "related-to",
    "related",
    "conflicts-with",
    "duplicates",
    "duplicate-of",
    "see-also",
)
"""Link kinds that relate two nodes without tracing one to the other."""


class Artifact(Node):
    type: Annotated[Stage | None, CaseInsensitive] = None
    ref: str | None = None


class Link(Shape):
    source: str = Field(alias="from", min_length=1)
    target: str = Field(alias="to", min_length=1)
    kind: str | None = None
    deleted: bool = False


class Trace(GraphInput):
    nodes: Annotated[list[Artifact], unique("id")] = []
    edges: list[Link] = []

    @cached_property
    def nodes_by_id(self) -> Table[Artifact]:
        return Table("node", self.nodes)

    @cached_property
    def link_kinds(self) -> dict[tuple[str, str], list[str]]:
        """The kinds of the links that are not deleted, by `(from, to)`."""
        kinds: dict[tuple[str, str], dict[str, None]] = {}
        for link in self.edges:
            if not link.deleted:
                kinds.setdefault((link.source, link.target), {})[link.kind or "traces-to"] = None
        return {endpoints: list(names) for endpoints, names in kinds.items()}

    @cached_property
    def graph(self) -> Graph:
        """The trace links, oriented from earlier to later stages.

        Tools write `covered-by` and `verifies` in opposite directions.
        """
        return Graph(
            self._orient_downstream(*endpoints)
            for endpoints, kinds in self.link_kinds.items()
            if not any(absence(self.nodes_by_id, end) for end in endpoints)
            and any(to_kebab_case(kind) not in NON_TRACE_KINDS for kind in kinds)
        )

    def _orient_downstream(self, source: str, target: str) -> tuple[str, str]:
        source_stage, target_stage = self.nodes_by_id[source].type, self.nodes_by_id[target].type
        is_reversed = (
            source_stage and target_stage and STAGES.index(source_stage) > STAGES.index(target_stage)
        )
        return (target, source) if is_reversed else (source, target)

    @cached_property
    def tested_node_ids(self) -> set[str]:
        return self.graph.reversed.reached(n.id for n in self.nodes if n.type == "case" and not n.gone)

    @cached_property
    def implemented_node_ids(self) -> set[str]:
        """The nodes that link directly to an implementation or a case."""
        return {a for a, b in self.graph.edges if self.nodes_by_id[b].type in ("implementation", "case")}

    def get_neighbors(self, id: str, side: Side) -> Sequence[str]:
        return self.graph.sources(id) if side == "upstream" else self.graph.targets(id)

    def get_owning_endpoint(self, source: str, target: str) -> str:
        """Return the endpoint whose path the link is listed under.

        An existing node is preferred, so that the gate does not exclude a broken link.
        """
        return (
            target if absence(self.nodes_by_id, source) and not absence(self.nodes_by_id, target) else source
        )

    def path_of(self, node: str) -> str:
        return f"{(artifact.type if (artifact := self.nodes_by_id.get(node)) else None) or 'node'}/{node}"

    def describe_link(self, source: str, target: str) -> str:
        kinds = ", ".join(self.link_kinds.get((source, target), ()))
        broken = [
            f"; {end} {reason}"
            for end in dict.fromkeys((source, target))
            if (reason := absence(self.nodes_by_id, end))
        ]
        return f"{source} {kinds or 'no longer traces to'} {target}{''.join(broken)}"


def list_nodes_and_links(data: Trace) -> Enumeration:
    return Enumeration([*_iter_node_candidates(data), *_iter_link_candidates(data)])


def _iter_node_candidates(data: Trace) -> Iterator[Candidate]:
    for node in data.nodes:
        path = data.path_of(node.id)
        yield node.candidate(
            f"node/{node.id}",
            path,
            node.title or node.id,
            format_fields(status=node.status, ref=node.ref),
            node.description,
            locator=NodeExists(from_id=node.id).as_json(),
            part={"nodes": [node]},
        )
        for side in SIDES:
            # A case is the last stage and feedback is the first, so those sides are never missing.
            is_terminal = (node.type, side) in (("case", "downstream"), ("feedback", "upstream"))
            if not (is_terminal or node.gone or data.get_neighbors(node.id, side)):
                locator = MissingSide(from_id=node.id, side=side).as_json()
                yield node.candidate(
                    f"{side}/{node.id}", path, f"{node.id} has nothing {side}", locator=locator
                )


def _iter_link_candidates(data: Trace) -> Iterator[Candidate]:
    for endpoints in dict.fromkeys((link.source, link.target) for link in data.edges):
        owner, broken = (
            data.get_owning_endpoint(*endpoints),
            any(absence(data.nodes_by_id, end) for end in endpoints),
        )
        node = data.nodes_by_id.get(owner)
        yield Candidate(
            "edge/" + "->".join(endpoints),
            data.path_of(owner),
            data.describe_link(*endpoints),
            locator=Edge(from_id=endpoints[0], to_id=endpoints[1]).as_json(),
            binary=bool(node and node.binary and not broken),
            deleted=endpoints not in data.link_kinds or bool(node and node.gone),
            size=None if broken or node is None else node.bytes,
            part={"edges": data.edges},
        )


class NodeExists(Locator[Trace]):
    fact = "node"
    prompt_description = "The node exists."
    from_id: str

    def recompute(self, data: Trace) -> Fact:
        node = data.nodes_by_id[self.from_id]
        if node.gone:
            raise Mismatch(f"{node.id} has been removed")
        return Fact(data.path_of(node.id), self.check_and_describe(node, data))

    def check_and_describe(self, node: Artifact, data: Trace) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        sides = {side: join_eliding_middle(data.get_neighbors(node.id, side)) or "nothing" for side in SIDES}
        return f"{node.id} has {sides['upstream']} upstream, and {sides['downstream']} downstream."

    @classmethod
    def suspects(cls, data: Trace) -> Iterator[Self]:
        return (cls(from_id=node.id) for node in data.nodes)


class UntestedRequirement(NodeExists):
    fact, rule = "untested", "untested-requirement"
    prompt_description = "The requirement leads on, but no chain of links from it reaches a case."

    def check_and_describe(self, node: Artifact, data: Trace) -> str:
        downstream_ids = data.get_neighbors(node.id, "downstream")
        if node.type != "requirement" or node.id in data.tested_node_ids or not downstream_ids:
            raise Mismatch(f"{node.id} is no requirement, reaches a case, or has nothing downstream")
        return (
            f"{node.id} leads to {join_eliding_middle(downstream_ids)}, "
            "but no chain of links from it reaches a test case."
        )

    @classmethod
    def suspects(cls, data: Trace) -> Iterator[Self]:
        """Yield nothing if the trace has no case, because it then does not record testing."""
        return super().suspects(data) if any(node.type == "case" for node in data.nodes) else iter(())


class MissingSide(Locator[Trace]):
    fact = "missing-side"
    prompt_description = "The node has no live link on that side."
    from_id: str
    side: Side

    def recompute(self, data: Trace) -> Fact:
        node = data.nodes_by_id[self.from_id]
        if node.gone or data.get_neighbors(node.id, self.side):
            raise Mismatch(f"{node.id} has been removed, or has a link {self.side}")
        return Fact(data.path_of(node.id), f"The {node.type or 'node'} {node.id} has nothing {self.side}.")

    @classmethod
    def suspects(cls, data: Trace) -> Iterator[Self]:
        return (cls(from_id=node.id, side=side) for node in data.nodes for side in SIDES)


class TraceGap(MissingSide):
    fact, rule = "gap", "trace-gap"
    prompt_description = "A missing side that the node's type needs."

    def recompute(self, data: Trace) -> Fact:
        node = data.nodes_by_id[self.from_id]
        if self.side == "upstream":
            is_required = node.type in ("plan", "design", "implementation", "case")
        elif node.type in ("plan", "design"):  # Some teams link code and tests to the requirement alone.
            is_required = data.implemented_node_ids.isdisjoint(data.graph.sources(node.id))
        else:
            is_required = node.type in ("feedback", "requirement")
        if not is_required:
            raise Mismatch(f"{node.id} needs no link {self.side}")
        return super().recompute(data)


class Edge(Locator[Trace]):
    fact = "edge"
    prompt_description = "There is a link from `fromId` to `toId`, of that kind."
    from_id: str
    to_id: str
    kind: str | None = None

    def recompute(self, data: Trace) -> Fact:
        endpoints = self.from_id, self.to_id
        if not (kinds := data.link_kinds.get(endpoints)):
            raise Mismatch(f"there is no link from {self.from_id} to {self.to_id}")
        owner_path, paths = (
            data.path_of(data.get_owning_endpoint(*endpoints)),
            tuple(map(data.path_of, endpoints)),
        )
        return Fact(
            owner_path,
            f"{data.describe_link(*endpoints)}.",
            found={"kind": self.kind if self.kind in kinds else kinds[0]},
            related=paths,
            beside=tuple(path for path in paths if path != owner_path),
        )

    @classmethod
    def suspects(cls, data: Trace) -> Iterator[Self]:
        return (cls(from_id=source, to_id=target) for source, target in data.link_kinds)


class DanglingLink(Edge):
    fact, rule = "dangling", "dangling-link"
    prompt_description = "An end of the link is undeclared or deleted."

    def recompute(self, data: Trace) -> Fact:
        if not (absence(data.nodes_by_id, self.from_id) or absence(data.nodes_by_id, self.to_id)):
            raise Mismatch("both ends are live nodes")
        return super().recompute(data)


class Cycle(CycleLocator):
    rule, relation = "circular-trace", "traces to"
    prompt_description = "The link lies on a cycle among nodes of one type; `cycle` lists them."
    source: str = Field(alias="fromId")
    target: str = Field(alias="toId")


pack = Pack(
    id="requirement-alignment",
    title="Requirement alignment",
    orientation="recall-first",
    format="trace-graph",
    input=Trace,
    convention="trace/graph.json",
    source=list_nodes_and_links,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, FOLLOW],
    locators=[NodeExists, Edge, MissingSide, TraceGap, UntestedRequirement, DanglingLink, Cycle],
    default_paths=(),
)
