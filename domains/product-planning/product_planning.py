"""The product-planning pack: checks that each plan serves a confirmed requirement and has a metric."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field

from anvil.engine.text import format_fields, join_eliding_middle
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
from anvil.packs.graphs import FOLLOW, CycleLocator, Graph, GraphInput, Ids, Node, absence
from anvil.packs.notations.statuses import DONE, DROPPED, Statuses
from anvil.packs.tables import Table, unique

UNCONFIRMED_STATUSES = DROPPED | Statuses.from_names(
    "unconfirmed draft proposed candidate idea pending deferred hypothesis"
)


class Requirement(Node):
    priority: str | None = None
    source_quote_id: str | None = None

    @property
    def gone(self) -> bool:
        """Whether it is deleted or unconfirmed.

        Trackers have many statuses, so any unlisted one, such as `To Do`, counts as confirmed.
        """
        return super().gone or self.state in UNCONFIRMED_STATUSES


class Metric(Shape):
    name: str | None = None
    baseline: float | str | None = None
    target: float | str | None = None
    window: str | None = None

    @property
    def missing_fields(self) -> list[str]:
        return [name for name, value in self if value is None or not str(value).strip()]


class Plan(Node):
    owner: str | None = None
    serves: Ids = []
    metric: Metric | None = None
    metric_known: bool = True
    """False if the source, such as a tracker export, has no field for a metric."""
    deps: Ids = []
    """The ids of other plans, or free text for any other dependency."""
    risks: list[str | dict[str, Any]] = []

    @property
    def gone(self) -> bool:
        return super().gone or self.state in DROPPED


class Roadmap(GraphInput):
    requirements: Annotated[list[Requirement], unique("id")] = []
    plans: Annotated[list[Plan], unique("id")] = []

    @cached_property
    def requirements_by_id(self) -> Table[Requirement]:
        return Table("requirement", self.requirements)

    @cached_property
    def plans_by_id(self) -> Table[Plan]:
        return Table("plan", self.plans)

    @cached_property
    def plan_requirement_graph(self) -> Graph:
        """Edges from each active plan to the requirement ids in its `serves`."""
        return Graph((plan.id, id) for plan in self.plans if not plan.gone for id in plan.serves)

    @cached_property
    def graph(self) -> Graph:
        active_plans = [plan for plan in self.plans if not plan.gone]
        return Graph(
            (plan.id, id) for plan in active_plans for id in plan.deps if not absence(self.plans_by_id, id)
        )

    def path_of(self, node: str) -> str:
        return f"plan/{node}"

    def describe_link(self, plan_id: str, requirement_id: str) -> str:
        requirement, reason = (
            self.requirements_by_id.get(requirement_id),
            absence(self.requirements_by_id, requirement_id),
        )
        if requirement and requirement.state in UNCONFIRMED_STATUSES:
            reason = f"is not confirmed ({requirement.status})"
        return f"{plan_id} serves {requirement_id}" + (f", which {reason}" if reason else "")


def list_requirements_and_plans(data: Roadmap) -> Enumeration:
    return Enumeration([*_iter_requirement_candidates(data), *_iter_plan_candidates(data)])


def _iter_requirement_candidates(data: Roadmap) -> Iterator[Candidate]:
    for requirement in data.requirements:
        path = f"requirement/{requirement.id}"
        yield requirement.candidate(
            path,
            path,
            requirement.title or requirement.id,
            format_fields(
                status=requirement.status, priority=requirement.priority, source=requirement.source_quote_id
            ),
            requirement.description,
            f"{requirement.id} is served by "
            f"{join_eliding_middle(data.plan_requirement_graph.sources(requirement.id)) or 'no plan'}",
            locator=RequirementExists(requirement_id=requirement.id).as_json(),
            part={"requirements": [requirement]},
        )


def _iter_plan_candidates(data: Roadmap) -> Iterator[Candidate]:
    for plan in data.plans:
        path, risks = (
            data.path_of(plan.id),
            [r if isinstance(r, str) else format_fields(**r) for r in plan.risks],
        )
        yield plan.candidate(
            path,
            path,
            plan.title or plan.id,
            format_fields(status=plan.status, owner=plan.owner, depends_on=", ".join(plan.deps)),
            plan.description,
            f"metric: {format_fields(**dict(plan.metric or Metric())) or 'none'}"
            if plan.metric_known
            else None,
            *(f"risk: {risk}" for risk in risks),
            None if plan.serves else f"{plan.id} serves no requirement",
            locator=PlanExists(plan_id=plan.id).as_json(),
            part={"plans": [plan]},
        )
        for id in data.plan_requirement_graph.targets(plan.id):
            yield plan.candidate(
                f"edge/{plan.id}->{id}",
                path,
                data.describe_link(plan.id, id),
                locator=Edge(plan_id=plan.id, requirement_id=id).as_json(),
                binary=plan.binary and not absence(data.requirements_by_id, id),
            )


class PlanExists(Locator[Roadmap]):
    fact = "plan"
    prompt_description = "The plan exists."
    plan_id: str

    def recompute(self, data: Roadmap) -> Fact:
        plan = data.plans_by_id[self.plan_id]
        return Fact(
            data.path_of(plan.id), f"{plan.id} serves {join_eliding_middle(plan.serves) or 'no requirement'}."
        )

    @classmethod
    def suspects(cls, data: Roadmap) -> Iterator[Self]:
        return (cls(plan_id=plan.id) for plan in data.plans)


class OrphanPlan(PlanExists):
    fact, rule = "orphan-plan", "orphan-plan"
    prompt_description = "The plan serves no confirmed requirement."

    def recompute(self, data: Roadmap) -> Fact:
        plan = data.plans_by_id[self.plan_id]
        if not all(absence(data.requirements_by_id, id) for id in plan.serves):
            raise Mismatch(f"{plan.id} serves a confirmed requirement")
        return Fact(data.path_of(plan.id), f"{plan.id} serves no confirmed requirement.")


class IncompleteMetric(PlanExists):
    fact, rule = "incomplete-metric", "incomplete-metric"
    prompt_description = "The plan's metric lacks a name, baseline, target or window; `missing` lists which."
    missing: list[str] | None = None

    def recompute(self, data: Roadmap) -> Fact:
        plan = data.plans_by_id[self.plan_id]
        if not plan.metric_known:
            raise Mismatch(f"the input does not say whether {plan.id} has a metric")
        if not (missing := (plan.metric or Metric()).missing_fields):
            raise Mismatch(f"the metric of {plan.id} is complete")
        statement = f"The metric of {plan.id} has no {' and no '.join(missing)}."
        return Fact(
            data.path_of(plan.id),
            statement if plan.metric else f"{plan.id} has no metric.",
            found={
                "missing": self.missing if self.missing and set(self.missing) <= set(missing) else missing
            },
        )


class RequirementExists(Locator[Roadmap]):
    fact = "requirement"
    prompt_description = "The requirement exists."
    requirement_id: str

    def recompute(self, data: Roadmap) -> Fact:
        requirement = data.requirements_by_id[self.requirement_id]
        plans = join_eliding_middle(data.plan_requirement_graph.sources(requirement.id)) or "no plan"
        return Fact(f"requirement/{requirement.id}", f"{requirement.id} is served by {plans}.")

    @classmethod
    def suspects(cls, data: Roadmap) -> Iterator[Self]:
        return (cls(requirement_id=requirement.id) for requirement in data.requirements)


class OrphanRequirement(RequirementExists):
    fact, rule = "orphan-requirement", "orphan-requirement"
    prompt_description = "No live plan serves the requirement, which is confirmed and not yet delivered."

    def recompute(self, data: Roadmap) -> Fact:
        requirement = data.requirements_by_id[self.requirement_id]
        if data.plan_requirement_graph.sources(requirement.id) or requirement.state in DONE:
            raise Mismatch(f"{requirement.id} has a plan, or is delivered")
        return super().recompute(data)


class Edge(Locator[Roadmap]):
    fact = "edge"
    prompt_description = "The plan says that it serves the requirement."
    plan_id: str
    requirement_id: str

    def recompute(self, data: Roadmap) -> Fact:
        ends, target_paths = (self.plan_id, self.requirement_id), (f"requirement/{self.requirement_id}",)
        if ends not in data.plan_requirement_graph.edges:
            raise Mismatch(f"{self.plan_id} does not serve {self.requirement_id}")
        return Fact(
            data.path_of(self.plan_id),
            f"{data.describe_link(*ends)}.",
            related=target_paths,
            beside=target_paths,
        )

    @classmethod
    def suspects(cls, data: Roadmap) -> Iterator[Self]:
        return (cls(plan_id=plan, requirement_id=id) for plan, id in data.plan_requirement_graph.edges)


class UnconfirmedRequirement(Edge):
    fact, rule = "dangling", "unconfirmed-requirement"
    prompt_description = "The plan serves a requirement that is undeclared, unconfirmed or removed."

    def recompute(self, data: Roadmap) -> Fact:
        if not absence(data.requirements_by_id, self.requirement_id):
            raise Mismatch(f"{self.requirement_id} is confirmed")
        return super().recompute(data)


class Cycle(CycleLocator):
    rule = "circular-plans"
    prompt_description = (
        "The plan depends on the plan `depId`, which leads back to it; `cycle` lists the plans."
    )
    source: str = Field(alias="planId")
    target: str = Field(alias="depId")


pack = Pack(
    id="product-planning",
    title="Product planning",
    orientation="precision-first",
    format="requirement-registry-and-plan",
    input=Roadmap,
    convention="planning/roadmap.json",
    source=list_requirements_and_plans,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, FOLLOW],
    locators=[
        *(PlanExists, RequirementExists, Edge, OrphanPlan),
        *(OrphanRequirement, UnconfirmedRequirement, IncompleteMetric, Cycle),
    ],
    default_paths=(),
)
