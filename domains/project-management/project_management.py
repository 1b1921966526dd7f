"""The project-management pack: checks tasks, dependencies, milestones and risks for consistency."""

from collections.abc import Iterator
from datetime import date
from functools import cached_property
from typing import Annotated, Self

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
    anchor_claim,
)
from anvil.packs.graphs import FOLLOW, CycleLocator, Graph, GraphInput, Ids, Node, absence
from anvil.packs.notations.statuses import DONE, DROPPED, OPEN, STARTED
from anvil.packs.tables import Table, unique


class Item(Node):
    @property
    def is_closed(self) -> bool:
        return self.gone or self.state in DONE or self.state in DROPPED


class Task(Item):
    owner: str | None = None
    estimate_days: float | None = None
    depends_on: Ids = []


class Milestone(Item):
    due: str | None = None
    tasks: Ids = []

    @cached_property
    def due_date(self) -> date | None:
        """The due date, or None if `due` is not an ISO date (for example `Q3`)."""
        try:
            return date.fromisoformat((self.due or "")[:10])
        except ValueError:
            return None


class Risk(Item):
    trigger: str | None = None
    impact: str | None = None
    mitigation: str | None = None


class Project(GraphInput):
    tasks: Annotated[list[Task], unique("id")] = []
    milestones: Annotated[list[Milestone], unique("id")] = []
    risks: Annotated[list[Risk], unique("id")] = []

    @cached_property
    def tasks_by_id(self) -> Table[Task]:
        return Table("task", self.tasks)

    @cached_property
    def milestones_by_id(self) -> Table[Milestone]:
        return Table("milestone", self.milestones)

    @cached_property
    def risks_by_id(self) -> Table[Risk]:
        return Table("risk", self.risks)

    @cached_property
    def declared_dependencies(self) -> Graph:
        """Every dependency of a task that is not deleted, including those whose target is missing."""
        return Graph(
            (task.id, target_id) for task in self.tasks if not task.gone for target_id in task.depends_on
        )

    @cached_property
    def graph(self) -> Graph:
        return Graph(
            edge for edge in self.declared_dependencies.edges if not absence(self.tasks_by_id, edge[1])
        )

    @cached_property
    def milestone_task_graph(self) -> Graph:
        """Edges from each milestone that is not deleted to its tasks."""
        return Graph((m.id, task) for m in self.milestones if not m.gone for task in m.tasks)

    @cached_property
    def deadlines_by_task(self) -> dict[str, tuple[date, str]]:
        """The due date and id of each task's earliest milestone."""
        dated = sorted((m.due_date, m.id) for m in self.milestones if m.due_date)
        return {task: due for due in reversed(dated) for task in self.milestone_task_graph.targets(due[1])}

    def path_of(self, node: str) -> str:
        return f"task/{node}"


def list_project_items(data: Project) -> Enumeration:
    return Enumeration(
        [*_iter_task_candidates(data), *_iter_milestone_candidates(data), *_iter_risk_candidates(data)]
    )


def _describe_task(data: Project, id: str) -> str:
    if reason := absence(data.tasks_by_id, id):
        return f"{id}, which {reason}"
    return f"{id} ({status})" if (status := data.tasks_by_id[id].status) else id


def _iter_task_candidates(data: Project) -> Iterator[Candidate]:
    for task in data.tasks:
        path = data.path_of(task.id)
        yield task.candidate(
            path,
            path,
            task.title or task.id,
            format_fields(status=task.status, owner=task.owner, estimate_days=task.estimate_days),
            task.description,
            format_fields(
                milestone=join_eliding_middle(data.milestone_task_graph.sources(task.id)),
                needed_by=join_eliding_middle(data.graph.sources(task.id)),
            ),
            locator=TaskExists(task_id=task.id).as_json(),
            part={"tasks": [task]},
        )
        for target_id in data.declared_dependencies.targets(task.id):
            yield task.candidate(
                f"edge/{task.id}->{target_id}",
                path,
                f"{task.id} depends on {_describe_task(data, target_id)}",
                locator=Edge(source=task.id, target=target_id).as_json(),
                binary=task.binary and not absence(data.tasks_by_id, target_id),
            )


def _iter_milestone_candidates(data: Project) -> Iterator[Candidate]:
    for milestone in data.milestones:
        path = f"milestone/{milestone.id}"
        yield milestone.candidate(
            path,
            path,
            milestone.title or milestone.id,
            format_fields(due=milestone.due, status=milestone.status),
            milestone.description,
            *(
                f"includes {_describe_task(data, task)}"
                for task in data.milestone_task_graph.targets(milestone.id)
            ),
            part={"milestones": [milestone]},
        )


def _iter_risk_candidates(data: Project) -> Iterator[Candidate]:
    for risk in data.risks:
        path = f"risk/{risk.id}"
        yield risk.candidate(
            path,
            path,
            risk.title or risk.id,
            risk.description,
            format_fields(status=risk.status, trigger=risk.trigger, impact=risk.impact),
            format_fields(mitigation=risk.mitigation),
            part={"risks": [risk]},
        )


class TaskExists(Locator[Project]):
    fact = "task"
    prompt_description = "The task exists."
    task_id: str

    def recompute(self, data: Project) -> Fact:
        task = data.tasks_by_id[self.task_id]
        return Fact(data.path_of(task.id), self.check_and_describe(task, data))

    def check_and_describe(self, task: Task, data: Project) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        dependencies = join_eliding_middle(data.declared_dependencies.targets(task.id)) or "nothing"
        dependents = join_eliding_middle(data.graph.sources(task.id)) or "nothing"
        return f"{task.id} depends on {dependencies}, and is needed by {dependents}."

    @classmethod
    def suspects(cls, data: Project) -> Iterator[Self]:
        return (cls(task_id=task.id) for task in data.tasks)


class OrphanTask(TaskExists):
    fact, rule = "orphan", "orphan-task"
    prompt_description = "The task is unfinished, and has no dependency, dependent or milestone."

    def check_and_describe(self, task: Task, data: Project) -> str:
        linked = task.depends_on or data.graph.sources(task.id) or data.milestone_task_graph.sources(task.id)
        if linked or task.is_closed:
            raise Mismatch(f"{task.id} is {'linked' if linked else 'finished'}")
        return f"{task.id} is unfinished, depends on nothing, is needed by nothing and is in no milestone."

    @classmethod
    def suspects(cls, data: Project) -> Iterator[Self]:
        """Yield nothing if no task is linked, because every task of a flat backlog would be an orphan."""
        return (
            super().suspects(data)
            if data.declared_dependencies.edges or data.milestone_task_graph.edges
            else iter(())
        )


class UnownedTask(TaskExists):
    fact, rule = "unowned", "unowned-work"
    prompt_description = "The task is in progress and has no owner."

    def check_and_describe(self, task: Task, data: Project) -> str:
        if task.owner or task.state not in STARTED:
            raise Mismatch(f"{task.id} has an owner, or is not in progress")
        return f"{task.id} is {task.status} and has no owner."

    @classmethod
    def suspects(cls, data: Project) -> Iterator[Self]:
        return super().suspects(data) if any(task.owner for task in data.tasks) else iter(())


class Edge(Locator[Project]):
    fact = "edge"
    prompt_description = "Task `from` depends on task `to`."
    source: str = Field(alias="from")
    target: str = Field(alias="to")

    def recompute(self, data: Project) -> Fact:
        if (self.source, self.target) not in data.declared_dependencies.edges:
            raise Mismatch(f"{self.source} does not depend on {self.target}")
        target_path = data.path_of(self.target)
        return Fact(
            data.path_of(self.source),
            self.check_and_describe(data),
            related=(target_path,),
            beside=(target_path,),
        )

    def check_and_describe(self, data: Project) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        return f"{self.source} depends on {_describe_task(data, self.target)}."

    @classmethod
    def suspects(cls, data: Project) -> Iterator[Self]:
        return (cls(source=source, target=target) for source, target in data.declared_dependencies.edges)


class UnknownTarget(Edge):
    fact, rule = "unknown-target", "unknown-target"
    prompt_description = "`from` depends on `to`, which is undeclared or archived."

    def check_and_describe(self, data: Project) -> str:
        if not absence(data.tasks_by_id, self.target):
            raise Mismatch(f"{self.target} is a live task")
        if (target := data.tasks_by_id.get(self.target)) and (
            data.tasks_by_id[self.source].is_closed or target.state in DONE
        ):
            raise Mismatch(f"{target.id} was archived when its work was over")
        return super().check_and_describe(data)


class DoneEarly(Edge):
    fact, rule = "done-early", "done-before-prerequisite"
    prompt_description = "`from` is done, but its prerequisite `to` is not."

    def check_and_describe(self, data: Project) -> str:
        task, prerequisite = data.tasks_by_id[self.source], data.tasks_by_id[self.target]
        # A custom status, such as `Deployed`, may mean done, so only known open statuses count.
        if task.state not in DONE or prerequisite.gone or prerequisite.state not in OPEN:
            raise Mismatch(f"{task.id} is not done, or {prerequisite.id} is not open")
        return (
            f"{task.id} is {task.status}, but depends on {prerequisite.id}, which is {prerequisite.status}."
        )


class DueEarly(Edge):
    fact, rule = "due-early", "milestone-inversion"
    prompt_description = "`from` is in an earlier milestone than its unfinished prerequisite `to`."

    def check_and_describe(self, data: Project) -> str:
        due, target_due = data.deadlines_by_task.get(self.source), data.deadlines_by_task.get(self.target)
        if not (due and target_due and due[0] < target_due[0]):
            raise Mismatch(f"{self.source} is not due before {self.target}")
        if data.tasks_by_id[self.source].is_closed or data.tasks_by_id[self.target].is_closed:
            raise Mismatch("one of the two is finished")
        return (
            f"{self.source} is due on {due[0]} ({due[1]}), but depends on {self.target}, "
            f"which is not due until {target_due[0]} ({target_due[1]})."
        )


class Cycle(CycleLocator):
    rule = "dependency-cycle"
    prompt_description = "The edge lies on a cycle of dependencies; `cycle` lists its tasks."
    source: str = Field(alias="from")
    target: str = Field(alias="to")


class UnknownMember(Locator[Project]):
    fact, rule = "unknown-member", "unknown-target"
    prompt_description = "The milestone includes a task that is undeclared or archived."
    milestone_id: str
    task_id: str

    def recompute(self, data: Project) -> Fact:
        milestone, reason = data.milestones_by_id[self.milestone_id], absence(data.tasks_by_id, self.task_id)
        if (milestone.id, self.task_id) not in data.milestone_task_graph.edges or not reason:
            raise Mismatch(f"{milestone.id} includes no missing task {self.task_id}")
        if (task := data.tasks_by_id.get(self.task_id)) and (milestone.is_closed or task.state in DONE):
            raise Mismatch(f"{task.id} was archived when its work was over")
        return Fact(f"milestone/{milestone.id}", f"{milestone.id} includes {self.task_id}, which {reason}.")

    @classmethod
    def suspects(cls, data: Project) -> Iterator[Self]:
        return (
            cls(milestone_id=milestone, task_id=task) for milestone, task in data.milestone_task_graph.edges
        )


class UnmitigatedRisk(Locator[Project]):
    fact, rule = "unmitigated", "unmitigated-risk"
    prompt_description = "The risk is open and has no mitigation."
    risk_id: str

    def recompute(self, data: Project) -> Fact:
        risk = data.risks_by_id[self.risk_id]
        if (risk.mitigation or "").strip() or risk.is_closed or risk.state == "accepted":
            raise Mismatch(f"{risk.id} is mitigated, accepted or closed")
        return Fact(f"risk/{risk.id}", f"{risk.id} is an open risk with no mitigation.")

    @classmethod
    def suspects(cls, data: Project) -> Iterator[Self]:
        return (cls(risk_id=risk.id) for risk in data.risks)


pack = Pack(
    id="project-management",
    title="Project management",
    orientation="precision-first",
    format="task-graph",
    input=Project,
    convention="project/tasks.json",
    source=list_project_items,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, FOLLOW],
    locators=[
        *(TaskExists, Edge, Cycle, OrphanTask, UnknownTarget),
        *(UnknownMember, DoneEarly, DueEarly, UnownedTask, UnmitigatedRisk),
    ],
    default_paths=(),
)
