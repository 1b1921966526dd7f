"""The architecture pack: reviews module dependencies against layers and decision records (ADRs)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from anvil.engine.gate import DEFAULT_PATHS
from anvil.engine.text import format_fields, to_kebab_case
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Document,
    Enumeration,
    Fact,
    Locator,
    Mismatch,
    Pack,
    Passage,
    Shape,
    anchor_claim,
)
from anvil.packs.graphs import FOLLOW, TEST_PATHS, CycleLocator, Graph, GraphInput, Ids, Node, absence
from anvil.packs.tables import Table, unique

ACCEPTED_STATUSES = ("accepted", "approved", "adopted", "active")


class Import(Shape):
    """The line of a module's file that makes one of its dependencies."""

    target: str
    line: int = Field(ge=1)
    text: str
    deferred: Literal["inside a function", "for type checking", "when run as a script"] | None = None

    @property
    def passage(self) -> Passage:
        return Passage([self.text], self.line, self.line)


class Module(Node):
    path: str | None = None
    layer: str | None = None
    depends_on: Ids = []
    imports: list[Import] = []

    @cached_property
    def imports_by_target(self) -> dict[str, Import]:
        return {import_line.target: import_line for import_line in self.imports}

    @cached_property
    def dependency_ids(self) -> dict[str, None]:
        return dict.fromkeys([*self.depends_on, *self.imports_by_target])

    def get_import_line_range(self, target: str) -> tuple[int, int] | None:
        return (
            (import_line.line, import_line.line)
            if (import_line := self.imports_by_target.get(target))
            else None
        )

    def get_deferral_reason(self, target: str) -> str | None:
        return import_line.deferred if (import_line := self.imports_by_target.get(target)) else None


class Adr(Node):
    path: str | None = None
    context: str | None = None
    decision: str | None = None
    consequences: str | None = None
    text: str | None = None
    """The full text of the file, as an alternative to the three fields above."""
    affects: Ids = []
    supersedes: Ids = []
    superseded_by: Ids = []

    @property
    def document_path(self) -> str:
        return self.path or f"adr/{self.id}"


class System(GraphInput):
    modules: Annotated[list[Module], unique("id")] = []
    adrs: Annotated[list[Adr], unique("id")] = []
    layers: list[str] = []
    """Layer names, highest first. A module may depend on its own layer and on lower ones."""

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        if len(self.depth_by_layer) < len(self.layers):
            raise ValueError("layers: a layer is listed twice. List each once, from the top down")
        for index, module in enumerate(self.modules):
            if self.layers and module.layer and module.layer not in self.depth_by_layer:
                raise ValueError(f"modules[{index}].layer: {module.layer!r} is not in `layers`. Add it there")
        return self

    @cached_property
    def modules_by_id(self) -> Table[Module]:
        return Table("module", self.modules)

    @cached_property
    def adrs_by_id(self) -> Table[Adr]:
        return Table("ADR", self.adrs)

    @cached_property
    def depth_by_layer(self) -> dict[str, int]:
        return {layer: depth for depth, layer in enumerate(self.layers)}

    @cached_property
    def graph(self) -> Graph:
        """The load-time dependencies.

        A deferred import does not run at load time, so it cannot form a cycle.
        """
        return Graph(
            (module.id, target)
            for module in self.modules
            for target in module.dependency_ids
            if not (module.gone or module.get_deferral_reason(target) or absence(self.modules_by_id, target))
        )

    @cached_property
    def adr_module_graph(self) -> Graph:
        return Graph((adr.id, module) for adr in self.adrs for module in adr.affects)

    @cached_property
    def supersession_graph(self) -> Graph:
        """Edges from each ADR to the ADRs that supersede it, declared on either side."""
        live = [adr for adr in self.adrs if not adr.gone]
        forwards = [(adr.id, successor_id) for adr in live for successor_id in adr.superseded_by]
        return Graph([*forwards, *((old, adr.id) for adr in live for old in adr.supersedes)])

    def get_layer(self, module: Module) -> str | None:
        """Return the module's explicit layer, or the layer named after it or its nearest parent package."""
        name = module.id
        while name and name not in self.depth_by_layer:
            name = name.rpartition(".")[0]
        return module.layer or name or None

    def path_of(self, node: str) -> str:
        return (module.path if (module := self.modules_by_id.get(node)) else None) or f"module/{node}"


def list_modules_and_adrs(data: System) -> Enumeration:
    candidates = [candidate for module in data.modules for candidate in _iter_module_candidates(module, data)]
    candidates += [candidate for adr in data.adrs for candidate in _iter_adr_candidates(adr, data)]
    documents = [
        Document.of_text(adr.document_path, adr.text, numbered=True) for adr in data.adrs if adr.text
    ]
    for module in data.modules:
        if by_line := {import_line.line: import_line.passage for import_line in module.imports}:
            documents.append(Document(data.path_of(module.id), tuple(by_line[n] for n in sorted(by_line))))
    return Enumeration(candidates, documents)


def _describe_module(data: System, id: str) -> str:
    if reason := absence(data.modules_by_id, id):
        return f"{id}, which {reason}"
    layer = data.get_layer(data.modules_by_id[id])
    return (
        f"{id} (layer {data.depth_by_layer[layer] + 1} from the top: {layer})"
        if layer and data.layers
        else id
    )


def _describe_dependency(data: System, module: Module, target: str) -> str:
    deferred = module.get_deferral_reason(target)
    return f"{module.id} depends on {_describe_module(data, target)}" + (f", {deferred}" if deferred else "")


def _iter_module_candidates(module: Module, data: System) -> Iterator[Candidate]:
    """Yield the module and each of its dependencies.

    If it has `imports`, only those source lines are quotable, and the rest goes in the title.
    """
    path = data.path_of(module.id)
    name = _describe_module(data, module.id) if data.layers and not module.gone else module.id
    summary = format_fields(
        module=name, layer=None if data.layers else module.layer, about=module.description
    )
    yield module.candidate(
        f"module/{module.id}",
        path,
        "" if module.imports else summary,
        title=summary if module.imports else "",
        locator=ModuleExists(module_id=module.id).as_json(),
        part={"modules": [module], "layers": data.layers},
    )
    for target in module.dependency_ids:
        edge, import_line = _describe_dependency(data, module, target), module.imports_by_target.get(target)
        yield module.candidate(
            f"edge/{module.id}->{target}",
            path,
            import_line.passage.render() if import_line else "" if module.imports else edge,
            title=edge if module.imports else "",
            locator=Edge(module_id=module.id, target_id=target).as_json(),
            binary=module.binary and not absence(data.modules_by_id, target),
        )


def _iter_adr_candidates(adr: Adr, data: System) -> Iterator[Candidate]:
    heading = format_fields(
        id=adr.id,
        status=adr.status,
        supersedes=", ".join(adr.supersedes),
        superseded_by=", ".join(adr.superseded_by),
    )
    fields = [adr.title, heading, adr.description, adr.context, adr.decision, adr.consequences]
    yield adr.candidate(
        f"adr/{adr.id}",
        adr.document_path,
        *([Passage(adr.text.split("\n")).render()] if adr.text else fields),
        title=heading if adr.text else "",
        locator=AdrStatus(adr_id=adr.id).as_json(),
        part={"adrs": [adr], "layers": data.layers},
    )
    for module in data.adr_module_graph.targets(adr.id):
        affects = f"{adr.id} affects {_describe_module(data, module)}"
        yield adr.candidate(
            f"affects/{adr.id}->{module}",
            adr.document_path,
            "" if adr.text else affects,
            title=affects if adr.text else "",
            locator=AdrStatus(adr_id=adr.id, module_id=module).as_json(),
        )


class ModuleExists(Locator[System]):
    fact = "module"
    prompt_description = "The module exists."
    module_id: str

    def recompute(self, data: System) -> Fact:
        module = data.modules_by_id[self.module_id]
        dependent_count = len(data.graph.sources(module.id))
        counts = format_fields(dependencies=len(module.dependency_ids), modules_that_load_it=dependent_count)
        return Fact(data.path_of(module.id), f"{_describe_module(data, module.id)} is a module ({counts}).")

    @classmethod
    def suspects(cls, data: System) -> Iterator[Self]:
        return (cls(module_id=module.id) for module in data.modules if not module.gone)


class Edge(Locator[System]):
    fact = "edge"
    prompt_description = "The module depends directly on the target."
    module_id: str
    target_id: str

    def recompute(self, data: System) -> Fact:
        module, target_paths = data.modules_by_id[self.module_id], (data.path_of(self.target_id),)
        if module.gone or self.target_id not in module.dependency_ids:
            raise Mismatch(f"{module.id} does not depend on {self.target_id}")
        statement = self.check_and_describe(module, data)
        return Fact(
            data.path_of(module.id),
            statement,
            related=target_paths,
            lines=module.get_import_line_range(self.target_id),
        )

    def check_and_describe(self, module: Module, data: System) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        return f"{_describe_dependency(data, module, self.target_id)}."

    @classmethod
    def suspects(cls, data: System) -> Iterator[Self]:
        return (cls(module_id=m.id, target_id=target) for m in data.modules for target in m.dependency_ids)


class LayerInversion(Edge):
    fact, rule = "inversion", "layer-inversion"
    prompt_description = "The module depends on a target in a higher layer."

    def check_and_describe(self, module: Module, data: System) -> str:
        source_layer, target_layer = (
            data.get_layer(end) for end in (module, data.modules_by_id[self.target_id])
        )
        if not (
            source_layer
            and target_layer
            and data.layers
            and data.depth_by_layer[target_layer] < data.depth_by_layer[source_layer]
        ):
            raise Mismatch(f"{self.target_id} is in no layer above that of {module.id}")
        return (
            f"{module.id} is in the layer {source_layer}, "
            f"but depends on {self.target_id} in the higher layer {target_layer}."
        )


class DanglingDependency(Edge):
    fact, rule = "dangling", "dangling-dependency"
    prompt_description = "The module depends on a target that is undeclared or removed."

    def check_and_describe(self, module: Module, data: System) -> str:
        if not absence(data.modules_by_id, self.target_id):
            raise Mismatch(f"{self.target_id} is a live module")
        return super().check_and_describe(module, data)


class Cycle(CycleLocator):
    rule = "dependency-cycle"
    prompt_description = (
        "The edge lies on a cycle of dependencies that are not deferred; `cycle` lists its modules."
    )
    source: str = Field(alias="moduleId")
    target: str = Field(alias="targetId")

    def recompute(self, data: GraphInput) -> Fact:
        assert isinstance(data, System)
        return replace(
            super().recompute(data), lines=data.modules_by_id[self.source].get_import_line_range(self.target)
        )


class AdrStatus(Locator[System]):
    fact = "adr"
    prompt_description = "The ADR exists, with that status, and affects that module."
    adr_id: str
    module_id: str | None = None
    status: str | None = None

    def recompute(self, data: System) -> Fact:
        adr, module = data.adrs_by_id[self.adr_id], self.module_id
        if module is not None and (adr.id, module) not in data.adr_module_graph.edges:
            raise Mismatch(f"{adr.id} does not affect {module}")
        status = self.status if self.status and to_kebab_case(self.status) == adr.state else adr.status
        affects = f", and affects {_describe_module(data, module)}" if module else ""
        return Fact(
            adr.document_path,
            f"{adr.id} is {adr.status or 'without a status'}{affects}.",
            found={"status": status},
            related=(data.path_of(module),) if module else (),
        )

    @classmethod
    def suspects(cls, data: System) -> Iterator[Self]:
        return (cls(adr_id=adr.id) for adr in data.adrs)


class StaleAdr(Locator[System]):
    fact, rule = "stale-adr", "stale-decision"
    prompt_description = "The ADR is accepted, but affects a module that is undeclared or removed."
    adr_id: str
    module_id: str

    def recompute(self, data: System) -> Fact:
        fact = AdrStatus(adr_id=self.adr_id, module_id=self.module_id).recompute(data)
        is_accepted = data.adrs_by_id[self.adr_id].state in ACCEPTED_STATUSES
        if not (is_accepted and data.modules and absence(data.modules_by_id, self.module_id)):
            raise Mismatch(f"{self.adr_id} is not accepted, or {self.module_id} is not known to be missing")
        return Fact(fact.path, fact.statement)

    @classmethod
    def suspects(cls, data: System) -> Iterator[Self]:
        return (cls(adr_id=adr, module_id=module) for adr, module in data.adr_module_graph.edges)


class BrokenSupersession(Locator[System]):
    fact, rule = "succession", "broken-succession"
    prompt_description = (
        "The ADR is superseded by one that does not exist, or is still accepted although it was superseded."
    )
    adr_id: str

    def recompute(self, data: System) -> Fact:
        adr = data.adrs_by_id[self.adr_id]
        for successor_id in data.supersession_graph.targets(adr.id):
            if reason := absence(data.adrs_by_id, successor_id):
                return Fact(adr.document_path, f"{adr.id} is superseded by {successor_id}, which {reason}.")
            if adr.state in ACCEPTED_STATUSES and data.adrs_by_id[successor_id].state in ACCEPTED_STATUSES:
                return Fact(
                    adr.document_path,
                    f"{adr.id} is still {adr.status}, although {successor_id} supersedes it.",
                )
        raise Mismatch(f"the status of {adr.id} agrees with its successors")

    @classmethod
    def suspects(cls, data: System) -> Iterator[Self]:
        return (cls(adr_id=adr.id) for adr in data.adrs)


pack = Pack(
    id="architecture",
    title="Architecture",
    orientation="precision-first",
    format="module-graph-and-adr",
    input=System,
    convention="architecture/modules.json",
    source=list_modules_and_adrs,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, FOLLOW],
    locators=[
        ModuleExists,
        Edge,
        Cycle,
        LayerInversion,
        DanglingDependency,
        AdrStatus,
        StaleAdr,
        BrokenSupersession,
    ],
    default_paths=(*DEFAULT_PATHS, *TEST_PATHS),
)
