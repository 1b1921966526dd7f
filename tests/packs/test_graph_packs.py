"""The checks of the graph packs, on generated inputs with and without injected defects."""

import json
from itertools import pairwise

import pytest

import anvil
from anvil.engine.errors import InputError
from tests.support.graph_inputs import (
    BUILDERS,
    build_lineage_payload,
    build_task_payload,
    build_trace_payload,
    make_chain,
    make_random_dag,
)

PM, ARCH, DATA, TRACE, PLAN, UX = BUILDERS
CYCLIC = [PM, ARCH, DATA, TRACE, PLAN]


def get_check_findings(domain, payload, **settings):
    review = anvil.review(input=payload, domain=domain, model="checks", **settings)
    assert review.status == "complete"
    assert all(finding.disposition == "kept" for finding in review.findings)
    return review.findings


def get_reported_facts(domain, payload):
    return sorted(finding.anchor.locator["fact"] for finding in get_check_findings(domain, payload))


def update_last_record(records, **fields):
    records[-1].update(fields)


def get_last_table_columns(payload):
    return list(payload["schema"].values())[-1]["columns"]


def add_milestones(payload, *due_dates):
    task = payload["tasks"][-1]
    members = task["id"], task["dependsOn"][0]
    payload["milestones"] = [
        {"id": due, "due": due, "tasks": [id]} for due, id in zip(due_dates, members, strict=True)
    ]


def add_layered_modules(payload, *layers):
    payload["layers"] = list(layers)
    payload["modules"] += [{"id": "ui", "layer": "top", "dependsOn": ["db"]}, {"id": "db", "layer": "bottom"}]


def add_adrs(payload, *adrs):
    payload["adrs"] = [{"id": f"A{n}", "status": "Accepted", **adr} for n, adr in enumerate(adrs)]


def add_trace_node(payload, id, type, *links, **fields):
    payload["nodes"].append({"id": id, "type": type, **fields})
    payload["edges"] += [{"from": source, "to": target} for source, target in links]


def make_last_column_not_null(payload, sql):
    update_last_record(get_last_table_columns(payload), nullable=False)
    update_last_record(payload["nodes"], sql=sql)


def add_job_runs(payload, *statuses):
    """List the latest run first, in different time zones, so that only parsing the times orders them."""
    times = "2026-09-30T03:00:00Z", "2026-09-30T09:00:00+08:00"
    node = payload["nodes"][0]["id"]
    payload["runs"] = [{"nodeId": node, "status": s, "at": at} for s, at in zip(statuses, times, strict=True)]


# (domain, expected facts, a mutation that causes them, a similar mutation that causes none)
DEFECT_CASES = [
    (
        PM,
        ["orphan"],
        lambda p: p["tasks"].append({"id": "x"}),
        lambda p: p["tasks"].append({"id": "x", "status": "Done"}),
    ),
    (
        PM,
        ["unknown-target"],
        lambda p: p["tasks"][-1]["dependsOn"].append("x"),
        lambda p: update_last_record(p["tasks"], archived=True),
    ),
    (
        PM,
        ["done-early"],
        lambda p: p["tasks"][1].update(status="Done"),
        lambda p: p["tasks"][0].update(status="Done"),
    ),
    (
        PM,
        ["unowned"],
        lambda p: update_last_record(p["tasks"], owner=None, status="In Progress"),
        lambda p: update_last_record(p["tasks"], owner=None),
    ),
    (
        PM,
        ["due-early"],
        lambda p: add_milestones(p, "2026-01-01", "2026-02-01"),
        lambda p: add_milestones(p, "2026-02-01", "2026-01-01"),
    ),
    (
        PM,
        ["unknown-member"],
        lambda p: p.update(milestones=[{"id": "m", "tasks": ["x"]}]),
        lambda p: p.update(milestones=[{"id": "m", "tasks": ["x"], "archived": True}]),
    ),
    (
        PM,
        ["unmitigated"],
        lambda p: p.update(risks=[{"id": "r"}]),
        lambda p: p.update(risks=[{"id": "r", "status": "accepted"}]),
    ),
    (
        ARCH,
        ["inversion"],
        lambda p: add_layered_modules(p, "bottom", "top"),
        lambda p: add_layered_modules(p, "top", "bottom"),
    ),
    (
        ARCH,
        ["dangling"],
        lambda p: p["modules"][-1]["dependsOn"].append("x"),
        lambda p: update_last_record(p["modules"], removed=True),
    ),
    (
        ARCH,
        ["stale-adr"],
        lambda p: add_adrs(p, {"affects": ["x"]}),
        lambda p: add_adrs(p, {"affects": ["x"], "status": "rejected"}),
    ),
    (
        ARCH,
        ["succession"],
        lambda p: add_adrs(p, {}, {"supersedes": "A0"}),
        lambda p: add_adrs(p, {}, {"supersedes": "A0", "status": "proposed"}),
    ),
    (
        DATA,
        ["narrowing"],
        lambda p: update_last_record(get_last_table_columns(p), type="decimal(12,4)"),
        lambda p: update_last_record(get_last_table_columns(p), type="NUMERIC(14, 4)"),
    ),
    (
        DATA,
        ["unguarded-null"],
        lambda p: make_last_column_not_null(p, "select coalesce(x, 0), 金额"),
        lambda p: make_last_column_not_null(p, "select COALESCE(t.金额, 0)"),
    ),
    (
        DATA,
        ["dangling"],
        lambda p: p["nodes"][-1]["inputs"].append("x"),
        lambda p: p["nodes"][-1]["outputs"].append("x"),
    ),
    (
        DATA,
        ["failed-run"],
        lambda p: add_job_runs(p, "failed", "ok"),
        lambda p: add_job_runs(p, "ok", "failed"),
    ),
    (
        TRACE,
        ["gap"],
        lambda p: add_trace_node(p, "x", "requirement"),
        lambda p: add_trace_node(p, "x", "requirement", ("x", "case")),
    ),
    (
        TRACE,
        ["gap"],
        lambda p: add_trace_node(p, "x", "implementation"),
        lambda p: add_trace_node(p, "x", "implementation", ("x", p["nodes"][0]["id"])),
    ),
    (
        TRACE,
        ["dangling"],
        lambda p: add_trace_node(p, "x", "plan", ("x", "case"), deleted=True),
        lambda p: add_trace_node(p, "x", "plan", deleted=True),
    ),
    (
        PLAN,
        ["orphan-plan", "orphan-requirement"],
        lambda p: update_last_record(p["plans"], serves=[]),
        lambda p: p["plans"].append({"id": "x", "status": "cancelled"}),
    ),
    (
        PLAN,
        ["dangling", "orphan-plan"],
        lambda p: update_last_record(p["requirements"], status="Draft"),
        lambda p: p["requirements"].append({"id": "x", "status": "draft"}),
    ),
    (
        PLAN,
        ["incomplete-metric"],
        lambda p: p["plans"][-1]["metric"].pop("baseline"),
        lambda p: p["plans"][-1]["metric"].update(baseline="12%"),
    ),
    (
        UX,
        ["undeclared-target"],
        lambda p: update_last_record(p["flow"]["steps"], onError="x"),
        lambda p: update_last_record(p["flow"]["steps"], onError=p["flow"]["steps"][0]["id"]),
    ),
    (
        UX,
        ["undeclared-step"],
        lambda p: p["branches"][0]["steps"].append("x"),
        lambda p: update_last_record(p["branches"], steps=[]),
    ),
    (
        UX,
        ["missing-kind"],
        lambda p: p["branches"].pop(),
        lambda p: update_last_record(p["branches"], kind="First Run"),
    ),
    (
        UX,
        ["unreachable"],
        lambda p: p["flow"]["steps"].append({"id": "x"}),
        lambda p: p["flow"]["steps"].append({"id": "x", "archived": True}),
    ),
]


@pytest.mark.parametrize(
    ("domain", "expected_facts", "inject_defect", "inject_harmless_change"),
    DEFECT_CASES,
    ids=[f"{r[0]}-{r[1][0]}" for r in DEFECT_CASES],
)
def test_injected_defect_is_reported_and_harmless_change_is_not(
    domain, expected_facts, inject_defect, inject_harmless_change
):
    for seed in range(2):
        defective, clean = (BUILDERS[domain](make_random_dag(seed)) for _ in range(2))
        inject_defect(defective)
        inject_harmless_change(clean)
        assert get_reported_facts(domain, defective) == expected_facts
        assert get_reported_facts(domain, clean) == []


@pytest.mark.parametrize("domain", CYCLIC)
@pytest.mark.parametrize("seed", range(3))
def test_cycle_is_reported_once_with_a_valid_path(domain, seed):
    graph = make_random_dag(seed)
    assert get_reported_facts(domain, BUILDERS[domain](graph)) == []
    start, *_, end = graph
    graph[start] = [end]
    (finding,) = get_check_findings(domain, BUILDERS[domain](graph))
    cycle = finding.anchor.locator["cycle"]
    assert cycle[0] == cycle[-1]
    assert all(target in graph[source] for source, target in pairwise(cycle))
    assert " → ".join(cycle) in finding.message


@pytest.mark.parametrize("domain", BUILDERS)
def test_cycle_of_ten_thousand_nodes_gives_one_short_finding(domain):
    findings = get_check_findings(domain, BUILDERS[domain](make_chain(10_000, closed=True)))
    assert [len(finding.anchor.locator["cycle"]) for finding in findings] == [10_001] * (domain != UX)
    assert all(len(finding.message) < 300 for finding in findings)


def test_separate_cycles_and_self_loop_are_separate_findings():
    graph = {"a": ["b"], "b": ["a", "c"], "c": ["d"], "d": ["c"], "e": ["e", "a"]}
    assert [
        "".join(f.anchor.locator["cycle"]) for f in get_check_findings(PM, build_task_payload(graph))
    ] == ["aba", "cdc", "ee"]


def test_excluding_one_task_of_a_cycle_does_not_hide_it():
    (finding,) = get_check_findings(PM, build_task_payload({"a": ["b"], "b": ["a"]}), exclude=["task/a"])
    assert finding.path == "task/b"


@pytest.mark.parametrize(
    ("cycle", "is_valid"),
    [("abca", True), ("abda", True), ("bda", True), ("abcda", False), ("aba", False), ("aea", False)],
)
def test_any_valid_cycle_through_the_edge_anchors(cycle, is_valid):
    payload = build_task_payload({"a": ["b", "e"], "b": ["c", "d"], "c": ["a"], "d": ["a"], "e": ["a"]})
    claim = {"path": "task/a", "locator": {"fact": "cycle", "from": "a", "to": "b", "cycle": list(cycle)}}
    (anchor,) = anvil.anchor(
        findings=[{**claim, "severity": "high", "message": "A cycle"}], input=payload, domain=PM
    )
    assert anchor.anchored is is_valid


def test_a_backlog_with_no_links_has_no_orphans():
    assert get_reported_facts(PM, build_task_payload({"a": [], "b": []})) == []


def test_incremental_job_is_not_reported_as_a_cycle():
    assert get_reported_facts(DATA, build_lineage_payload({"a": [], "b": ["a", "b"]})) == []


def test_implemented_requirement_without_test_case_is_reported():
    payload = build_trace_payload(make_chain(3))
    add_trace_node(payload, "需求", "requirement")
    add_trace_node(payload, "code", "implementation", ("需求", "code"))
    assert get_reported_facts(TRACE, payload) == ["untested"]
    payload["edges"] += [{"from": "code", "to": "case"}, {"from": "case", "to": "code"}]
    assert get_reported_facts(TRACE, payload) == []


@pytest.mark.parametrize(
    ("input_type", "output_type", "expected_loss"),
    [
        ("bigint", "INTEGER", "range"),
        ("decimal(12,2)", "bigint", "decimal places"),
        ("double precision", "int", "its fraction"),
        ("numeric(12,2)", "float", "precision"),
        ("character varying(80)", "varchar(40)", "length"),
        ("timestamp(6) with time zone", "timestamp", "its time zone"),
        ("int", "decimal(12,2)", None),
        ("varchar(40)", "text", None),
        ("varchar", "date", None),
    ],
)
def test_lossy_type_conversion_is_reported_with_its_loss(input_type, output_type, expected_loss):
    payload = build_lineage_payload(make_chain(2))
    for table, type in zip(payload["schema"].values(), (input_type, output_type), strict=True):
        update_last_record(table["columns"], type=type)
    assert [f.message.rpartition("can lose ")[2] for f in get_check_findings(DATA, payload)] == [
        f"{expected_loss}."
    ] * bool(expected_loss)


@pytest.mark.parametrize("domain", BUILDERS)
def test_generated_claims_anchor_and_their_mutations_do_not(domain, cli, tmp_path):
    (file := tmp_path / "input.json").write_text(json.dumps(BUILDERS[domain](make_random_dag(7, size=12))))
    result = cli("probe", "--domain", domain, "--input", file, "--format", "json")
    assert {row["mode"] for row in result.json if row["anchored"] == row["positives"] > 0} >= {
        "M2",
        "M3",
        "full",
    }
    assert all(row["negatives"] and not row["false_anchors"] for row in result.json)


def test_duplicate_id_raises_input_error():
    with pytest.raises(InputError, match=r"tasks.*same id"):
        get_check_findings(PM, {"tasks": [{"id": "a"}, {"id": "a"}]})


def test_undeclared_layer_raises_input_error():
    with pytest.raises(InputError, match=r"modules\[0\].layer"):
        get_check_findings(ARCH, {"layers": ["top"], "modules": [{"id": "a", "layer": "tpo"}]})
