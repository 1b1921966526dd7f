"""Reads lineage from a dbt manifest, and from the catalog and run results of a `target` directory."""

from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from anvil.engine.errors import InputError, validate_input
from anvil.engine.records import CaseInsensitive
from anvil.sources.files import read_record
from anvil.sources.input_source import InputSource

ACCEPTED_INPUTS = "dbt's manifest.json or the target directory that contains it"

_JOB_RESOURCE_TYPES = ("model", "seed", "snapshot")
_MODEL_RUNNING_COMMANDS = ("run", "build", "seed", "snapshot", "retry")


class _Constraint(BaseModel):
    type: str
    columns: list[str] = []

    @property
    def forbids_null(self) -> bool:
        return self.type in ("not_null", "primary_key")


class _Column(BaseModel):
    name: str
    type: str | None = Field(default=None, validation_alias=AliasChoices("data_type", "type"))
    constraints: list[_Constraint] = []


class _Relation(BaseModel):
    columns: dict[str, _Column] = {}


class _Node(_Relation):
    resource_type: Annotated[str, CaseInsensitive]
    package_name: str
    original_file_path: str
    description: str | None = None
    code: str | None = Field(default=None, validation_alias=AliasChoices("raw_code", "raw_sql"))
    parents: list[str] = Field(default=[], validation_alias=AliasPath("depends_on", "nodes"))
    materialized: str | None = Field(default=None, validation_alias=AliasPath("config", "materialized"))
    constraints: list[_Constraint] = []
    test: str | None = Field(default=None, validation_alias=AliasPath("test_metadata", "name"))
    where: str | None = Field(default=None, validation_alias=AliasPath("config", "where"))
    column_name: str | None = None


class _Manifest(BaseModel):
    project: str | None = Field(default=None, validation_alias=AliasPath("metadata", "project_name"))
    nodes: dict[str, _Node]
    sources: dict[str, _Node] = {}


class _Catalog(BaseModel):
    nodes: dict[str, _Relation] = {}
    sources: dict[str, _Relation] = {}


class _Result(BaseModel):
    unique_id: str
    status: str


class _Results(BaseModel):
    command: str | None = Field(default=None, validation_alias=AliasPath("args", "which"))
    at: str | None = Field(default=None, validation_alias=AliasPath("metadata", "generated_at"))
    results: list[_Result]


def read_payload(source: InputSource) -> dict[str, Any] | None:
    directory = source.path
    if directory is None or not directory.is_dir():
        if (artifact := _get_artifact_type(source.json)) == "manifest":
            return _build_lineage(validate_input(_Manifest, source.json, source.name), _Catalog())
        if artifact:
            raise InputError(f"{source.name}: this is dbt's {artifact}. Give {ACCEPTED_INPUTS}.")
        return None
    directory = directory / "target" if (directory / "dbt_project.yml").is_file() else directory
    manifest, catalog, results = (
        directory / f"{name}.json" for name in ("manifest", "catalog", "run_results")
    )
    if not manifest.is_file():
        raise InputError(f"{manifest}: no such file. Run `dbt parse` to write it.")
    payload = _build_lineage(
        read_record(_Manifest, manifest),
        read_record(_Catalog, catalog) if catalog.is_file() else _Catalog(),
    )
    if results.is_file():
        run_results = read_record(_Results, results)
        if run_results.command in _MODEL_RUNNING_COMMANDS:
            jobs = {job["id"] for job in payload["nodes"]}
            payload["runs"] = [
                {"nodeId": r.unique_id, "status": r.status, "at": run_results.at}
                for r in run_results.results
                if r.unique_id in jobs
            ]
        else:  # `dbt docs generate` reports success for a model that only compiles.
            source.notes.append(f"{results} is left out: the command that wrote it ran no model.")
    return payload


def _get_artifact_type(data: Any) -> str | None:
    """Return `manifest` for the schema https://schemas.getdbt.com/dbt/manifest/v12.json, and so on."""
    match data:
        case {"metadata": {"dbt_schema_version": str(url)}}:
            return url.rpartition("/")[0].rpartition("/")[2]
    return None


def _get_table_name(unique_id: str) -> str:
    """Return `shop.orders` for `model.shop.orders`, regardless of its name in the warehouse."""
    return unique_id.partition(".")[2]


def _build_lineage(manifest: _Manifest, catalog: _Catalog) -> dict[str, Any]:
    jobs = {
        id: node for id, node in sorted(manifest.nodes.items()) if node.resource_type in _JOB_RESOURCE_TYPES
    }
    not_null_columns = {
        (parent, test.column_name.strip('"`').lower())
        for test in manifest.nodes.values()
        if test.test == "not_null" and test.column_name and not test.where
        for parent in test.parents
    }
    catalog_relations, empty_relation = catalog.nodes | catalog.sources, _Relation()
    return {
        "nodes": [_build_job(id, node, manifest.project) for id, node in jobs.items()],
        "schema": {
            _get_table_name(id): {
                "columns": _build_columns(
                    id, node, catalog_relations.get(id, empty_relation), not_null_columns
                )
            }
            for id, node in (jobs | manifest.sources).items()
        },
    }


def _build_job(id: str, node: _Node, project: str | None) -> dict[str, Any]:
    package = "" if project in (None, node.package_name) else f"dbt_packages/{node.package_name}/"
    return {
        "id": id,
        "type": node.materialized,
        "path": package + node.original_file_path.replace("\\", "/"),
        "inputs": [_get_table_name(parent) for parent in node.parents],
        "outputs": [_get_table_name(id)],
        "sql": node.code,
        "description": node.description,
    }


def _build_columns(
    id: str, node: _Node, catalog_relation: _Relation, not_null_columns: set[tuple[str, str]]
) -> list[dict[str, Any]]:
    """Merge a node's columns.

    Catalog types override documented ones, and dbt never marks a column nullable.
    """
    required = {
        name.lower()
        for constraint in node.constraints
        if constraint.forbids_null
        for name in constraint.columns
    }
    required |= {c.name.lower() for c in node.columns.values() if any(r.forbids_null for r in c.constraints)}
    columns = {
        column.name.lower(): column for column in (*node.columns.values(), *catalog_relation.columns.values())
    }
    return [
        {
            "name": column.name,
            "type": column.type,
            "nullable": False if name in required or (id, name) in not_null_columns else None,
        }
        for name, column in columns.items()
    ]
