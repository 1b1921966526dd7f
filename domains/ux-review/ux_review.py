"""The ux-review pack: reviews the steps and branches of a user flow, and finds missing branch kinds."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal, Self, get_args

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
from anvil.packs.graphs import FOLLOW, Graph, GraphInput, Ids, Node, absence
from anvil.packs.tables import Table, unique

Kind = Literal["normal", "error", "interrupt", "back", "empty", "first-use"]

KINDS: tuple[Kind, ...] = get_args(Kind)
SYNONYMS = {
    **dict.fromkeys(("happy", "happy-path", "main", "success"), "normal"),
    **dict.fromkeys(("failure", "exception"), "error"),
    **dict.fromkeys(("interrupted", "interruption", "resume"), "interrupt"),
    **dict.fromkeys(("rollback", "fallback", "undo", "go-back"), "back"),
    **dict.fromkeys(("empty-state", "zero-state"), "empty"),
    **dict.fromkeys(("firstuse", "first-run", "firstrun", "first-time", "onboarding"), "first-use"),
}


class Step(Node):
    type: str | None = None
    text: str | None = None
    """The text on the step's screen."""
    next: Ids = []
    on_error: Ids = []
    node_id: str | None = None


class Flow(Node):
    id: str = "flow"
    steps: Annotated[list[Step], unique("id")] = []

    @cached_property
    def gone(self) -> bool:
        return super().gone or (bool(self.steps) and all(step.gone for step in self.steps))


class Branch(Node):
    kind: str | None = None
    steps: Ids = []


class Frame(Node):
    """A node of the prototype."""

    type: str | None = None
    screen: str | None = None
    text: str | None = None


class Prototype(Shape):
    nodes: Annotated[list[Frame], unique("id")] = []


class FlowSpec(GraphInput):
    flow: Flow = Flow()
    branches: Annotated[list[Branch], unique("id")] = []
    prototype: Prototype | None = None

    @cached_property
    def steps_by_id(self) -> Table[Step]:
        return Table("step", self.flow.steps)

    @cached_property
    def active_steps(self) -> list[Step]:
        return [step for step in self.flow.steps if not step.gone]

    @cached_property
    def declared_transitions(self) -> Graph:
        """Every transition from an active step, including those whose target is missing."""
        return Graph(
            (step.id, target_id) for step in self.active_steps for target_id in (*step.next, *step.on_error)
        )

    @cached_property
    def graph(self) -> Graph:
        return Graph(
            edge for edge in self.declared_transitions.edges if not absence(self.steps_by_id, edge[1])
        )

    @cached_property
    def branch_step_graph(self) -> Graph:
        """Edges from each active branch to its steps."""
        return Graph(
            (branch.id, step) for branch in self.branches if not branch.gone for step in branch.steps
        )

    @cached_property
    def reachable_step_ids(self) -> set[str]:
        """The steps reachable from the first step or from any step that a branch lists."""
        return self.graph.reached(
            [*(step.id for step in self.active_steps[:1]), *(s for _, s in self.branch_step_graph.edges)]
        )

    @cached_property
    def missing_kinds(self) -> list[Kind]:
        declared = {to_kebab_case(branch.kind or "") for branch in self.branches if not branch.gone}
        return [kind for kind in KINDS if kind not in {SYNONYMS.get(name, name) for name in declared}]

    def path_of(self, node: str) -> str:
        return f"step/{node}"

    def describe_step(self, id: str) -> str:
        return f"{id}, which {reason}" if (reason := absence(self.steps_by_id, id)) else id


def list_flow_candidates(data: FlowSpec) -> Enumeration:
    if not (data.flow.steps or data.branches or (data.prototype and data.prototype.nodes)):
        return Enumeration([])
    candidates = [
        *_iter_flow_candidates(data),
        *_iter_step_candidates(data),
        *_iter_branch_candidates(data),
        *_iter_frame_candidates(data),
    ]
    if data.flow.gone:
        return Enumeration([replace(candidate, deleted=True) for candidate in candidates])
    return Enumeration(candidates)


def _iter_flow_candidates(data: FlowSpec) -> Iterator[Candidate]:
    flow, path = data.flow, f"flow/{data.flow.id}"
    yield flow.candidate(
        path,
        path,
        flow.title or flow.id,
        flow.description,
        format_fields(first_step=data.active_steps[0].id if data.active_steps else None),
        format_fields(missing_kinds_of_branch=", ".join(data.missing_kinds)),
        part={"flow": flow, "branches": data.branches, "prototype": data.prototype},
    )


def _iter_step_candidates(data: FlowSpec) -> Iterator[Candidate]:
    for step in data.flow.steps:
        path = data.path_of(step.id)
        yield step.candidate(
            path,
            path,
            step.title or step.id,
            format_fields(type=step.type, prototype_node=step.node_id),
            step.description,
            step.text,
            locator=StepExists(step_id=step.id).as_json(),
        )
        transitions = [("next", target_id) for target_id in step.next] + [
            ("on error", target_id) for target_id in step.on_error
        ]
        for trigger, target_id in dict.fromkeys(transitions):
            yield step.candidate(
                f"{trigger}/{step.id}->{target_id}",
                path,
                f"{trigger}: {data.describe_step(target_id)}",
                locator=Transition(step_id=step.id, target_id=target_id).as_json(),
                binary=step.binary and not absence(data.steps_by_id, target_id),
            )
        for branch in data.branch_step_graph.sources(step.id):
            locator = OnBranch(step_id=step.id, branch_id=branch).as_json()
            yield step.candidate(f"on/{branch}/{step.id}", path, f"on the branch {branch}", locator=locator)


def _iter_branch_candidates(data: FlowSpec) -> Iterator[Candidate]:
    for branch in data.branches:
        path = f"branch/{branch.id}"
        yield branch.candidate(
            path,
            path,
            branch.title,
            format_fields(
                kind=branch.kind, steps=" → ".join(map(data.describe_step, branch.steps)) or "none"
            ),
            branch.description,
        )


def _iter_frame_candidates(data: FlowSpec) -> Iterator[Candidate]:
    for frame in data.prototype.nodes if data.prototype else ():
        path = f"prototype/{frame.id}"
        yield frame.candidate(
            path,
            path,
            frame.title or frame.id,
            format_fields(type=frame.type, screen=frame.screen),
            frame.description,
            frame.text,
            binary=frame.binary or (to_kebab_case(frame.type or "") == "image" and not frame.text),
        )


class StepExists(Locator[FlowSpec]):
    fact = "step"
    prompt_description = "The step exists."
    step_id: str

    def recompute(self, data: FlowSpec) -> Fact:
        step = data.steps_by_id[self.step_id]
        predecessors, successors = (
            join_eliding_middle(ids) or "nothing" for ids in (data.graph.sources(step.id), step.next)
        )
        error_targets = join_eliding_middle(step.on_error) or "nothing"
        return Fact(
            data.path_of(step.id),
            f"{step.id} follows {predecessors}, and leads to {successors}; on error to {error_targets}.",
        )

    @classmethod
    def suspects(cls, data: FlowSpec) -> Iterator[Self]:
        return (cls(step_id=step.id) for step in data.active_steps)


class UnreachableStep(StepExists):
    fact, rule = "unreachable", "unreachable-step"
    prompt_description = "No branch lists the step, and no transitions lead to it."

    def recompute(self, data: FlowSpec) -> Fact:
        step = data.steps_by_id[self.step_id]
        if step.id in data.reachable_step_ids:
            raise Mismatch(f"{step.id} can be reached")
        return Fact(
            data.path_of(step.id), f"{step.id} is on no branch, and no way through the flow leads to it."
        )


class OnBranch(Locator[FlowSpec]):
    fact = "on-branch"
    prompt_description = "The step is on the branch, and is drawn by that prototype node."
    step_id: str
    branch_id: str
    node_id: str | None = None

    def recompute(self, data: FlowSpec) -> Fact:
        step = data.steps_by_id[self.step_id]
        if (self.branch_id, step.id) not in data.branch_step_graph.edges:
            raise Mismatch(f"{step.id} is not on a branch {self.branch_id}")
        branch = (f"branch/{self.branch_id}",)
        statement = f"{step.id} is on the branch {self.branch_id}."
        return Fact(
            data.path_of(step.id), statement, {"node_id": step.node_id}, related=branch, beside=branch
        )

    @classmethod
    def suspects(cls, data: FlowSpec) -> Iterator[Self]:
        return (cls(step_id=step, branch_id=branch) for branch, step in data.branch_step_graph.edges)


class Transition(Locator[FlowSpec]):
    fact = "transition"
    prompt_description = "The step leads to the target, next or on error."
    step_id: str
    target_id: str

    def recompute(self, data: FlowSpec) -> Fact:
        if (self.step_id, self.target_id) not in data.declared_transitions.edges:
            raise Mismatch(f"{self.step_id} does not lead to {self.target_id}")
        statement, target_paths = (
            f"{self.step_id} leads to {data.describe_step(self.target_id)}.",
            (data.path_of(self.target_id),),
        )
        return Fact(data.path_of(self.step_id), statement, related=target_paths, beside=target_paths)

    @classmethod
    def suspects(cls, data: FlowSpec) -> Iterator[Self]:
        return (cls(step_id=step, target_id=target_id) for step, target_id in data.declared_transitions.edges)


class UndeclaredTarget(Transition):
    fact, rule = "undeclared-target", "undeclared-target"
    prompt_description = "The step leads to a target that is undeclared or archived."

    def recompute(self, data: FlowSpec) -> Fact:
        if not absence(data.steps_by_id, self.target_id):
            raise Mismatch(f"{self.target_id} is a live step")
        return super().recompute(data)


class UndeclaredStep(Locator[FlowSpec]):
    fact, rule = "undeclared-step", "undeclared-target"
    prompt_description = "The branch lists a step that is undeclared or archived."
    branch_id: str
    step_id: str

    def recompute(self, data: FlowSpec) -> Fact:
        if (self.branch_id, self.step_id) not in data.branch_step_graph.edges or not absence(
            data.steps_by_id, self.step_id
        ):
            raise Mismatch(f"{self.branch_id} lists no missing step {self.step_id}")
        return Fact(
            f"branch/{self.branch_id}",
            f"The branch {self.branch_id} lists {data.describe_step(self.step_id)}.",
        )

    @classmethod
    def suspects(cls, data: FlowSpec) -> Iterator[Self]:
        return (cls(branch_id=branch, step_id=step) for branch, step in data.branch_step_graph.edges)


class MissingBranchKind(Locator[FlowSpec]):
    fact, rule = "missing-kind", "missing-branch-kind"
    prompt_description = (
        "The flow has no branch of that kind: normal, error, interrupt, back, empty or first-use."
    )
    kind: Kind

    def recompute(self, data: FlowSpec) -> Fact:
        if self.kind not in data.missing_kinds:
            raise Mismatch(f"the flow has a branch of the kind {self.kind}")
        return Fact(f"flow/{data.flow.id}", f"The flow declares no {self.kind} branch.")

    @classmethod
    def suspects(cls, data: FlowSpec) -> Iterator[Self]:
        return (cls(kind=kind) for kind in data.missing_kinds)


pack = Pack(
    id="ux-review",
    title="UX review",
    orientation="precision-first",
    format="flow-spec",
    input=FlowSpec,
    convention="ux/flow.json",
    source=list_flow_candidates,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, FOLLOW],
    locators=[
        StepExists,
        OnBranch,
        Transition,
        UndeclaredTarget,
        UndeclaredStep,
        UnreachableStep,
        MissingBranchKind,
    ],
    default_paths=(),
)
