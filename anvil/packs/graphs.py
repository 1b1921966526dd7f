"""Building blocks for packs whose input is a directed graph: nodes, cycles and the `follow` tool.

Edge text and fact statements contain only ids and statuses. A node's free text appears only under its own
path, so that the gate can exclude it.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BeforeValidator, Field
lazy import rustworkx

from anvil.engine.documents import Candidate
from anvil.engine.text import join_eliding_middle, to_kebab_case
from anvil.packs.context import Subject
from anvil.packs.contract import Input, Shape
from anvil.packs.evidence import EvidenceError, EvidenceTool
from anvil.packs.locators import Fact, Locator, Mismatch

TEST_PATHS = ("test", "tests")
"""Globs that match a test directory at any depth."""

Ids = Annotated[list[str], BeforeValidator(lambda ids: [ids] if ids and isinstance(ids, str) else ids or [])]
"""A field type for a list of ids. It also accepts a single id, or null for none."""


def _build_adjacency_lists(edges: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    neighbors: dict[str, list[str]] = {}
    for source, target in edges:
        neighbors.setdefault(source, []).append(target)
    return neighbors


class Graph:
    """A directed graph of string ids. Results depend only on the edges and their order.

    Args:
        edges: `(source, target)` pairs. Duplicates are ignored.
    """

    def __init__(self, edges: Iterable[tuple[str, str]]) -> None:
        self.edges = dict.fromkeys(edges)

    def targets(self, node: str) -> Sequence[str]:
        """Return the direct successors of `node`."""
        return self._targets.get(node, ())

    def sources(self, node: str) -> Sequence[str]:
        """Return the direct predecessors of `node`."""
        return self._sources.get(node, ())

    def walk(self, start: str) -> dict[str, str]:
        """Map each other node reachable from `start` to its predecessor, in breadth-first order."""
        predecessors: dict[str, str] = {}
        if start in self._node_indices:
            for node, targets in rustworkx.bfs_successors(self._rustworkx_graph, self._node_indices[start]):
                predecessors.update({target: node for target in targets if target not in predecessors})
        predecessors.pop(start, None)
        return predecessors

    def reached(self, starts: Iterable[str]) -> set[str]:
        """Return `starts` and every node reachable from them."""
        root = ""  # Node ids are never empty.
        return set(Graph([*((root, start) for start in starts), *self.edges]).walk(root))

    def cycle_through(self, source: str, target: str) -> list[str] | None:
        """Return a shortest cycle through the edge, starting and ending at `source`, or None."""
        if (source, target) not in self._cyclic_subgraph.edges:
            return None
        predecessors, reversed_path = self._cyclic_subgraph.walk(target), [source]
        while reversed_path[-1] != target:
            reversed_path.append(predecessors[reversed_path[-1]])
        return [source, *reversed(reversed_path)]

    @cached_property
    def tangles(self) -> list[list[tuple[str, str]]]:
        """The sorted edges of each strongly connected component that contains a cycle."""
        components = rustworkx.strongly_connected_components(self._rustworkx_graph)
        component = {self._rustworkx_graph[node]: n for n, nodes in enumerate(components) for node in nodes}
        edges_by_component: dict[int, list[tuple[str, str]]] = {}
        for source, target in sorted(edge for edge in self.edges if component[edge[0]] == component[edge[1]]):
            edges_by_component.setdefault(component[source], []).append((source, target))
        return list(edges_by_component.values())

    @cached_property
    def reversed(self) -> Graph:
        """The graph with every edge reversed."""
        return Graph((target, source) for source, target in self.edges)

    @cached_property
    def _targets(self) -> dict[str, list[str]]:
        return _build_adjacency_lists(self.edges)

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        return _build_adjacency_lists((target, source) for source, target in self.edges)

    @cached_property
    def _cyclic_subgraph(self) -> Graph:
        """The edges that lie on cycles, so that a cycle search stays within one component."""
        return Graph(edge for component_edges in self.tangles for edge in component_edges)

    @cached_property
    def _node_indices(self) -> dict[str, int]:
        nodes = dict.fromkeys(edge[end] for end in (0, 1) for edge in self.edges)
        return {node: index for index, node in enumerate(nodes)}

    @cached_property
    def _rustworkx_graph(self) -> rustworkx.PyDiGraph[str, None]:
        graph: rustworkx.PyDiGraph[str, None] = rustworkx.PyDiGraph()
        graph.add_nodes_from(list(self._node_indices))
        graph.add_edges_from_no_data([(self._node_indices[a], self._node_indices[b]) for a, b in self.edges])
        return graph


class Node(Shape):
    """A record with an id, and the flags that the gate uses to exclude it."""

    id: str = Field(min_length=1)
    title: str | None = Field(default=None, validation_alias=AliasChoices("title", "name"))
    description: str | None = None
    status: str | None = None
    deleted: bool = Field(default=False, validation_alias=AliasChoices("deleted", "archived", "removed"))
    binary: bool = Field(
        default=False,
        validation_alias=AliasChoices("binary", "attachmentOnly", "imageOnly", "generated", "opaque"),
    )
    bytes: int | None = None
    """The original size in bytes, if the input contains only a summary."""

    @property
    def state(self) -> str:
        """The status in lower case with hyphens, or an empty string."""
        return to_kebab_case(self.status or "")

    @property
    def gone(self) -> bool:
        """Whether the node is deleted, by its flag or by its status."""
        return self.deleted or self.state in ("archived", "deleted", "removed", "withdrawn")

    def candidate(self, id: str, path: str, *lines: str | None, **fields: Any) -> Candidate:
        """Build a candidate that inherits the node's `binary`, `deleted` and size.

        Args:
            id: The candidate's id.
            path: The candidate's path.
            *lines: The lines of its text. None and empty strings are skipped.
            **fields: Other `Candidate` fields, which override the inherited ones.

        Returns:
            The candidate.
        """
        gate = {"binary": self.binary, "deleted": self.gone, "size": self.bytes}
        return Candidate(id, path, "\n".join(filter(None, lines)), **{**gate, **fields})


def absence(nodes: Mapping[str, Node], id: str) -> str | None:
    """Explain why a link to a node is dangling.

    Args:
        nodes: The nodes by id.
        id: The link's target.

    Returns:
        `"is not declared"`, `"has been removed"`, or None if the link is valid.
    """
    if id not in nodes:
        return "is not declared"
    return "has been removed" if nodes[id].gone else None


class GraphInput(Input):
    """The base class of an input whose nodes depend on one another. Override `graph` and `path_of`."""

    @property
    def graph(self) -> Graph:
        """The edges between nodes that are not deleted. `CycleLocator` and `FOLLOW` use it."""
        raise NotImplementedError

    def path_of(self, node: str) -> str:
        """Return the candidate path of the node whose id is `node`."""
        raise NotImplementedError


class CycleLocator(Locator[Any]):
    """A cycle through one edge of a `GraphInput`. Subclasses give `source` and `target` JSON aliases."""

    fact = "cycle"
    relation: ClassVar[str] = "depends on"
    """The meaning of an edge, as a verb phrase for the fact's statement."""

    source: str
    target: str
    cycle: list[str] | None = None

    def recompute(self, data: GraphInput) -> Fact:
        graph, claimed = data.graph, self.cycle
        cycle = graph.cycle_through(self.source, self.target)
        if cycle is None:
            raise Mismatch(f"no cycle runs through an edge from {self.source} to {self.target}")
        if claimed:  # Accept any real cycle through the edge, in any rotation, closed or not.
            cycle = claimed if len(claimed) > 1 and claimed[0] == claimed[-1] else [*claimed, claimed[0]]
            edges = dict.fromkeys(pairwise(cycle))
            if (self.source, self.target) not in edges or not edges.keys() <= graph.edges.keys():
                raise Mismatch(f"{join_eliding_middle(cycle, ' → ')} is no cycle through that edge")
        return Fact(
            data.path_of(self.source),
            f"A cycle, in which each {self.relation} the next: {join_eliding_middle(cycle, ' → ')}.",
            found={"cycle": claimed or cycle},
            related=tuple(map(data.path_of, cycle)),
        )

    @classmethod
    def suspects(cls, data: GraphInput) -> Iterator[Self]:
        return (cls(source=source, target=target) for (source, target), *_ in data.graph.tangles)

    @classmethod
    def suspects_among(cls, data: GraphInput, admitted: Container[str]) -> Iterator[Self]:
        """Yield one edge per strongly connected component, which may have exponentially many cycles."""
        for component_edges in data.graph.tangles:
            locators = (cls(source=a, target=b) for a, b in component_edges if data.path_of(a) in admitted)
            yield from islice(locators, 1)


def follow(subject: Subject, id: str, backwards: bool = False) -> Iterator[str]:
    """Yield the admitted edges that are reachable from `id`. `FOLLOW` offers this function to a model."""
    data: GraphInput = subject.data
    graph = data.graph.reversed if backwards else data.graph
    if not (graph.targets(id) or graph.sources(id)) or data.path_of(id) not in subject.documents:
        raise EvidenceError(f"{id} has no edges, is absent or may not be read.")
    for node in [id, *graph.walk(id)]:
        for other in graph.targets(node):
            source, target = (other, node) if backwards else (node, other)
            if all(data.path_of(end) in subject.documents for end in (source, target)):
                yield f"{source} → {target}"


FOLLOW = EvidenceTool(
    follow,
    name="follow",
    description=(
        "List the edges that lead on from an id, nearest first, or with `backwards` those that lead to it."
    ),
)
