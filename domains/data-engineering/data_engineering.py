"""The data-engineering pack: reviews jobs, the tables that they read and write, and column conversions."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field

from anvil.engine.text import format_fields, join_eliding_middle
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    EvidenceError,
    EvidenceTool,
    Fact,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Subject,
    anchor_claim,
)
from anvil.packs.graphs import FOLLOW, TEST_PATHS, CycleLocator, Graph, GraphInput, Ids, Node
from anvil.packs.notations.sql_types import SqlType
from anvil.packs.tables import Table, unique

MAX_LISTED_COLUMNS = 40
FAILED_STATUSES = ("failed", "fail", "failure", "error")


class Column(Shape):
    name: str
    type: str | None = None
    nullable: bool | None = None

    def __str__(self) -> str:
        nullability = {True: "nullable", False: "not null", None: None}[self.nullable]
        return " ".join(filter(None, [self.name, self.type, nullability]))

    def differs_from(self, other: Column) -> bool:
        retyped = (
            self.type and other.type and SqlType.from_string(self.type) != SqlType.from_string(other.type)
        )
        return bool(retyped) or {self.nullable, other.nullable} == {True, False}

    def describe_conversion_loss(self, other: Column) -> str | None:
        return (
            self.type
            and other.type
            and SqlType.from_string(self.type).describe_conversion_loss(SqlType.from_string(other.type))
        )


class Schema(Shape):
    columns: Annotated[list[Column], unique("name")] = []
    deleted: bool = Field(default=False, validation_alias=AliasChoices("deleted", "dropped"))
    binary: bool = False

    @cached_property
    def columns_by_name(self) -> dict[str, Column]:
        """The columns by lower-case name, because SQL identifiers are case-insensitive."""
        return {column.name.lower(): column for column in self.columns}


class Job(Node):
    type: str | None = None
    inputs: Ids = []
    outputs: Ids = []
    path: str | None = None
    sql: str | None = None

    @cached_property
    def table_accesses(self) -> dict[tuple[str, Literal["reads", "writes"]], None]:
        return {(t, "reads"): None for t in self.inputs} | {(t, "writes"): None for t in self.outputs}

    def handles_null(self, column: str) -> bool:
        """Return whether the SQL defaults, tests or compares `column`, any of which may exclude nulls."""
        name = rf"\b{re.escape(column)}\b[\"`\]]?"
        guard = (
            rf"\b(?:coalesce|ifnull|isnull|nvl|using)\s*\([^)]{{0,200}}{name}|{name}\s*(?:is\b|in\b|[=<>!])"
        )
        return bool(re.search(rf"{guard}|=\s*[\w.]{{0,80}}{name}", self.sql or "", re.IGNORECASE))


class Run(Shape):
    node_id: str
    status: str
    at: datetime | None = None

    @property
    def timestamp(self) -> datetime:
        at = self.at or datetime.min
        return at if at.tzinfo else at.replace(tzinfo=UTC)


class Lineage(GraphInput):
    nodes: Annotated[list[Job], unique("id")] = []
    tables: dict[str, Schema] = Field(default={}, alias="schema")
    runs: list[Run] = []

    @cached_property
    def jobs_by_id(self) -> Table[Job]:
        return Table("node", self.nodes)

    @cached_property
    def write_graph(self) -> Graph:
        return Graph((job.id, table) for job in self.nodes if not job.gone for table in job.outputs)

    @cached_property
    def graph(self) -> Graph:
        """Edges from each job to the jobs whose output it reads. An incremental job has no edge to itself."""
        reads = [(job, table) for job in self.nodes if not job.gone for table in job.inputs]
        return Graph(
            (job.id, writer)
            for job, table in reads
            if (table, "writes") not in job.table_accesses
            for writer in self.write_graph.sources(table)
        )

    @cached_property
    def latest_run_by_job(self) -> dict[str, Run]:
        return {run.node_id: run for run in sorted(self.runs, key=lambda run: run.timestamp)}

    @cached_property
    def input_columns_by_job(self) -> dict[str, dict[str, list[tuple[str, Column]]]]:
        """For each job id, its input `(table, column)` pairs by column name."""
        origins: dict[str, dict[str, list[tuple[str, Column]]]] = {job.id: {} for job in self.nodes}
        for job in self.nodes:
            for table, direction in job.table_accesses:
                for name, column in self.get_columns(table).items() if direction == "reads" else ():
                    origins[job.id].setdefault(name, []).append((table, column))
        return origins

    def get_columns(self, table: str) -> dict[str, Column]:
        schema = self.tables.get(table)
        return schema.columns_by_name if schema and not (schema.deleted or schema.binary) else {}

    def get_missing_table_reason(self, table: str, direction: str) -> str | None:
        """Return why `table` is unavailable, or None.

        If the input has no schema, any table may be an external source.
        """
        if schema := self.tables.get(table):
            return "has been deleted" if schema.deleted else None
        is_unknown = direction == "reads" and self.tables and not self.write_graph.sources(table)
        return "is neither declared nor written by any job" if is_unknown else None

    def path_of(self, node: str) -> str:
        return (job.path if (job := self.jobs_by_id.get(node)) else None) or f"node/{node}"


def list_lineage(data: Lineage) -> Enumeration:
    return Enumeration([candidate for job in data.nodes for candidate in _iter_job_candidates(job, data)])


def _iter_job_candidates(job: Job, data: Lineage) -> Iterator[Candidate]:
    path, run = data.path_of(job.id), data.latest_run_by_job.get(job.id)
    summary = format_fields(node=job.id, type=job.type, latest_run=run and run.status)
    yield job.candidate(
        f"node/{job.id}",
        path,
        job.sql,  # First, so that line numbers match the SQL file.
        job.description,
        None if job.sql else summary,
        title=summary if job.sql else "",
        part={"nodes": [job], "schema": data.tables, "runs": data.runs},
    )
    for table, direction in job.table_accesses:
        reason, columns = (
            data.get_missing_table_reason(table, direction),
            list(data.get_columns(table).values()),
        )
        overflow = ["and more"] if len(columns) > MAX_LISTED_COLUMNS else []
        column_list = ", ".join([*map(str, columns[:MAX_LISTED_COLUMNS]), *overflow])
        yield job.candidate(
            f"edge/{job.id}/{direction}/{table}",
            path,
            f"{job.id} {direction} {table}"
            + (f", which {reason}" if reason else f" ({column_list})" if column_list else ""),
            locator=Edge(node_id=job.id, table=table, direction=direction).as_json(),
            binary=not reason and (job.binary or (table in data.tables and data.tables[table].binary)),
        )
    for change in ColumnChange.iter_for_job(job, data):
        yield job.candidate(
            f"column/{job.id}/{change.table}/{change.column}",
            path,
            change.recompute(data).statement,
            locator=change.as_json(),
        )


def list_table_columns(subject: Subject, table: str) -> Iterator[str]:
    data: Lineage = subject.data
    users = [
        f"{job.id} {direction} it, in {data.path_of(job.id)}"
        for job in data.nodes
        for direction in ("writes", "reads")
        if (table, direction) in job.table_accesses
        and not job.gone
        and data.path_of(job.id) in subject.documents
    ]
    if not users:
        raise EvidenceError(f"No job under review uses {table}.")
    yield from (*map(str, data.get_columns(table).values()), *users)


COLUMNS_TOOL = EvidenceTool(
    list_table_columns,
    name="columns",
    description="List a table's declared columns, and the jobs that read or write it.",
    max_items=300,
)


class Edge(Locator[Lineage]):
    fact = "edge"
    prompt_description = "The node reads or writes the table."
    node_id: str
    table: str
    direction: Literal["reads", "writes"] | None = None

    def recompute(self, data: Lineage) -> Fact:
        job = data.jobs_by_id[self.node_id]
        directions = [self.direction] if self.direction else ["reads", "writes"]
        direction = next(
            (direction for direction in directions if (self.table, direction) in job.table_accesses), None
        )
        if direction is None or job.gone:
            raise Mismatch(f"{job.id} never {' or '.join(directions)} {self.table}")
        return Fact(
            data.path_of(job.id), self.check_and_describe(direction, data), found={"direction": direction}
        )

    def check_and_describe(self, direction: str, data: Lineage) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        return f"{self.node_id} {direction} {self.table}."

    @classmethod
    def suspects(cls, data: Lineage) -> Iterator[Self]:
        for job in data.nodes:
            tables = () if job.gone else dict.fromkeys(table for table, _ in job.table_accesses)
            yield from (cls(node_id=job.id, table=table) for table in tables)


class DanglingTable(Edge):
    fact, rule = "dangling", "dangling-table"
    prompt_description = "The node uses a deleted table, or reads one that nothing declares or writes."

    def check_and_describe(self, direction: str, data: Lineage) -> str:
        if not (reason := data.get_missing_table_reason(self.table, direction)):
            raise Mismatch(f"{self.table} is not known to be missing")
        return f"{self.node_id} {direction} {self.table}, which {reason}."


class ColumnLocator(Locator[Lineage]):
    node_id: str
    table: str
    column: str

    def get_column(self, data: Lineage) -> Column:
        Edge(node_id=self.node_id, table=self.table).recompute(data)
        if (column := data.get_columns(self.table).get(self.column.lower())) is None:
            raise Mismatch(f"the schema declares no column {self.column} in {self.table}")
        return column


class ColumnExists(ColumnLocator):
    fact = "column"
    prompt_description = "The column is declared in a table that the node uses."
    type: str | None = None
    nullable: bool | None = None

    def recompute(self, data: Lineage) -> Fact:
        column = self.get_column(data)
        recomputed: dict[str, Any] = {"type": column.type, "nullable": column.nullable}
        if self.type and column.type and SqlType.from_string(self.type) == SqlType.from_string(column.type):
            recomputed["type"] = self.type
        return Fact(data.path_of(self.node_id), f"{self.table} declares {column}.", found=recomputed)

    @classmethod
    def suspects(cls, data: Lineage) -> Iterator[Self]:
        for edge in Edge.suspects(data):
            for column in data.get_columns(edge.table).values():
                yield cls(node_id=edge.node_id, table=edge.table, column=column.name)


class ColumnChange(ColumnLocator):
    fact = "change"
    prompt_description = (
        "The node writes the column to `table` with another type or nullability than it reads it with."
    )

    def recompute(self, data: Lineage) -> Fact:
        job, output_column = data.jobs_by_id[self.node_id], self.get_column(data)
        if (self.table, "writes") not in job.table_accesses:
            raise Mismatch(f"{job.id} does not write {self.table}")
        origins = [
            o for o in data.input_columns_by_job[job.id].get(self.column.lower(), ()) if o[0] != self.table
        ]
        # Any input column of this name may be the source, so the condition must hold for all of them.
        if not origins or not all(
            self.condition_holds(input_column, output_column, job) for _, input_column in origins
        ):
            raise Mismatch(f"what {job.id} reads and writes of {self.column} shows no {self.fact}")
        before = join_eliding_middle([f"{table}.{input_column}" for table, input_column in origins])
        outcome = self.describe_consequence(origins[0][1], output_column)
        return Fact(
            data.path_of(job.id), f"{job.id} turns {before} into {self.table}.{output_column}{outcome}."
        )

    def condition_holds(self, input_column: Column, output_column: Column, job: Job) -> bool:
        return input_column.differs_from(output_column)

    def describe_consequence(self, input_column: Column, output_column: Column) -> str:
        return ""

    @classmethod
    def iter_for_job(cls, job: Job, data: Lineage) -> Iterator[Self]:
        """Yield a locator for each column whose type or nullability `job` changes."""
        for table in dict.fromkeys(job.outputs):
            for name, output_column in data.get_columns(table).items():
                origins = [
                    input_column
                    for source, input_column in data.input_columns_by_job[job.id].get(name, ())
                    if source != table
                ]
                if origins and all(input_column.differs_from(output_column) for input_column in origins):
                    yield cls(node_id=job.id, table=table, column=output_column.name)

    @classmethod
    def suspects(cls, data: Lineage) -> Iterator[Self]:
        return (change for job in data.nodes if not job.gone for change in cls.iter_for_job(job, data))


class NarrowingConversion(ColumnChange):
    fact, rule = "narrowing", "narrowing-type"
    prompt_description = "A change to a type that cannot hold every value that was read."

    def condition_holds(self, input_column: Column, output_column: Column, job: Job) -> bool:
        return bool(input_column.describe_conversion_loss(output_column))

    def describe_consequence(self, input_column: Column, output_column: Column) -> str:
        return f", so a value can lose {input_column.describe_conversion_loss(output_column)}"


class UnguardedNull(ColumnChange):
    fact, rule = "unguarded-null", "null-into-required"
    prompt_description = "A change from nullable to not null, with no guard in the SQL."

    def condition_holds(self, input_column: Column, output_column: Column, job: Job) -> bool:
        return (
            bool(input_column.nullable)
            and output_column.nullable is False
            and not job.handles_null(input_column.name)
        )

    def describe_consequence(self, input_column: Column, output_column: Column) -> str:
        return ", and no default or filter for its nulls is shown"


class Cycle(CycleLocator):
    rule, relation = "lineage-cycle", "reads the output of"
    prompt_description = (
        "The node reads the output of `upstreamId`, which leads back to it; `cycle` lists the nodes."
    )
    source: str = Field(alias="nodeId")
    target: str = Field(alias="upstreamId")


class FailedRun(Locator[Lineage]):
    fact, rule = "failed-run", "failed-run"
    prompt_description = "The node's latest run failed."
    node_id: str

    def recompute(self, data: Lineage) -> Fact:
        job, run = data.jobs_by_id[self.node_id], data.latest_run_by_job.get(self.node_id)
        if job.gone or run is None or run.status.lower() not in FAILED_STATUSES:
            raise Mismatch(f"no failure is the latest run of {job.id}")
        when = f" at {run.at.isoformat()}" if run.at else ""
        readers = join_eliding_middle(data.graph.sources(job.id)) or "no job"
        return Fact(data.path_of(job.id), f"The latest run of {job.id} failed{when}. It feeds {readers}.")

    @classmethod
    def suspects(cls, data: Lineage) -> Iterator[Self]:
        return (cls(node_id=node) for node in data.latest_run_by_job)


pack = Pack(
    id="data-engineering",
    title="Data engineering",
    orientation="recall-first",
    format="lineage-and-schema",
    input=Lineage,
    convention="lineage/lineage.json",
    source=list_lineage,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, FOLLOW, COLUMNS_TOOL],
    locators=[
        Edge,
        ColumnExists,
        ColumnChange,
        NarrowingConversion,
        UnguardedNull,
        DanglingTable,
        Cycle,
        FailedRun,
    ],
    default_paths=(*TEST_PATHS, "dbt_packages/"),
)
