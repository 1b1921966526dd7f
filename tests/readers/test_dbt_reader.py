"""dbt's artifacts as the input of `data-engineering`, with the fields that dbt-core 1.10 writes."""

import json
from pathlib import Path

import pytest

import anvil

SOURCE, STAGE, FACTS = "source.shop.raw.orders", "model.shop.stage", "model.shop.facts"


def build_dbt_node(id, parents=(), amount=None, **fields):
    kind, package, *_, name = id.split(".")
    return {
        "resource_type": kind,
        "package_name": package,
        "original_file_path": f"models\\{name}.sql",
        "raw_code": "select amount\nfrom {{ ref('upstream') }}",
        "depends_on": {"macros": [], "nodes": list(parents)},
        "columns": {"amount": {"name": "amount", "data_type": amount, "constraints": []}},
        **fields,
    }


def write_artifact(name, artifact, **content):
    Path("target").mkdir(exist_ok=True)
    schema = f"https://schemas.getdbt.com/dbt/{artifact}/v1.json"
    metadata = {"dbt_schema_version": schema, "project_name": "shop", "generated_at": "2026-09-30T02:00:00Z"}
    Path("target", name).write_text(json.dumps({"metadata": metadata, **content}))


def write_manifest(amount):
    not_null = build_dbt_node(
        "test.shop.t", [FACTS], test_metadata={"name": "not_null"}, column_name="AMOUNT"
    )
    nodes = {
        STAGE: build_dbt_node(STAGE, [SOURCE], "numeric(12,2)"),
        FACTS: build_dbt_node(FACTS, [STAGE], amount),
    }
    others = {"test.shop.t": not_null, "model.vendor.x": build_dbt_node("model.vendor.x", [STAGE], "int")}
    write_artifact(
        "manifest.json", "manifest", nodes=nodes | others, sources={SOURCE: build_dbt_node(SOURCE)}
    )


def get_rules_and_paths(input):
    review = anvil.review(input=input, domain="data-engineering", model="checks")
    return [(finding.rule, finding.path) for finding in review.findings]


@pytest.mark.parametrize(("amount", "lossy"), [("integer", True), ("decimal(14,2)", False), (None, False)])
def test_documented_types_are_compared_only_within_the_project(amount, lossy):
    write_manifest(amount)
    assert get_rules_and_paths("target/manifest.json") == [("narrowing-type", "models/facts.sql")] * lossy


def test_catalog_types_override_documented_types():
    write_manifest("decimal(12,2)")
    write_artifact(
        "catalog.json",
        "catalog",
        nodes={FACTS: {"columns": {"AMOUNT": {"name": "AMOUNT", "type": "BIGINT"}}}},
    )
    assert get_rules_and_paths("target") == [("narrowing-type", "models/facts.sql")]
    assert get_rules_and_paths("target/manifest.json") == []


@pytest.mark.parametrize(("command", "failed"), [("build", True), ("generate", False)])
def test_run_results_count_if_the_command_ran_models(command, failed):
    write_manifest(None)
    write_artifact(
        "run_results.json",
        "run-results",
        args={"which": command},
        results=[{"unique_id": STAGE, "status": "error"}],
    )
    assert get_rules_and_paths("target") == [("failed-run", "models/stage.sql")] * failed


def test_claims_anchor_in_a_model():
    write_manifest(None)
    claim = {"path": "models/facts.sql", "severity": "low", "message": "Look here"}
    column = {"fact": "column", "nodeId": FACTS, "table": "shop.facts", "column": "amount", "nullable": False}
    claims = [{**claim, "quote": "from {{ ref('upstream') }}"}, {**claim, "locator": column}]
    quoted, located = anvil.anchor(findings=claims, input="target/manifest.json", domain="data-engineering")
    assert quoted.start == 2
    assert located.anchored


@pytest.mark.parametrize(
    ("input", "cause"),
    [
        ("target/catalog.json", "dbt's catalog"),
        ("target/bad.json", "nodes.m.resource_type"),
        ("target", "dbt parse"),
    ],
)
def test_input_that_is_not_a_valid_manifest_is_rejected(cli, input, cause):
    write_artifact("catalog.json", "catalog", nodes={})
    write_artifact("bad.json", "manifest", nodes={"m": {}})
    result = cli("review", "--domain", "data-engineering", "--input", input)
    assert result.status == 2
    assert cause in result.err


def test_resource_type_is_case_insensitive():
    nodes = {
        STAGE: build_dbt_node(STAGE, [], "bigint"),
        FACTS: build_dbt_node(FACTS, [STAGE], "int", resource_type="Model"),
    }
    write_artifact("manifest.json", "manifest", nodes=nodes)
    assert get_rules_and_paths("target") == [("narrowing-type", "models/facts.sql")]
