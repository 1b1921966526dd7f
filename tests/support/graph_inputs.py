"""Defect-free inputs for the graph packs, built from `{node: [its dependencies]}`."""

from random import Random

KINDS = ("normal", "error", "interrupt", "back", "empty", "first-use")


def make_random_dag(seed, size=30):
    """Return a connected DAG with non-ASCII ids.

    The first node has no dependency, and the last no dependent.
    """
    random = Random(seed)
    ids = [f"{random.choice(['n', '节点', 'узел', 'é'])}-{n}" for n in random.sample(range(1000), size)]
    return {id: random.sample(ids[:n], min(n, random.randint(1, 3))) for n, id in enumerate(ids)}


def make_chain(size, closed=False):
    return {f"n{n}": [f"n{(n - 1) % size}"] if n or closed else [] for n in range(size)}


def build_task_payload(graph):
    task = {"owner": "p1", "status": "open", "estimateDays": 2}
    return {
        "tasks": [
            {"id": id, "title": f"Build {id} now", "dependsOn": [*dependencies], **task}
            for id, dependencies in graph.items()
        ]
    }


def build_module_payload(graph):
    return {
        "modules": [
            {"id": id, "path": f"src/{id}", "dependsOn": [*dependencies]}
            for id, dependencies in graph.items()
        ]
    }


def build_lineage_payload(graph):
    column = {"name": "金额", "type": "decimal(12,2)", "nullable": True}
    return {
        "nodes": [
            {
                "id": id,
                "inputs": [f"t.{other}" for other in dependencies],
                "outputs": [f"t.{id}"],
                "sql": "select 金额",
            }
            for id, dependencies in graph.items()
        ],
        "schema": {f"t.{id}": {"columns": [{**column}]} for id in graph},
    }


def build_trace_payload(graph):
    """Return requirements that refine one another, and one case that verifies the root requirements."""
    roots = [id for id, dependencies in graph.items() if not dependencies] or list(graph)[:1]
    return {
        "nodes": [*({"id": id, "type": "requirement"} for id in graph), {"id": "case", "type": "case"}],
        "edges": [
            *(
                {"from": id, "to": other, "kind": "refined-by"}
                for id, dependencies in graph.items()
                for other in dependencies
            ),
            *({"from": "case", "to": id, "kind": "verifies"} for id in roots),
        ],
    }


def build_roadmap_payload(graph):
    metric = {"name": "uses a week", "baseline": 0, "target": 10, "window": "30d"}
    return {
        "requirements": [{"id": f"r-{id}", "status": "confirmed"} for id in graph],
        "plans": [
            {"id": id, "serves": [f"r-{id}"], "deps": [*dependencies], "metric": {**metric}}
            for id, dependencies in graph.items()
        ],
    }


def build_flow_payload(graph):
    steps = {id: {"id": id, "next": []} for id in graph}
    for id, dependencies in graph.items():
        for other in dependencies:
            steps[other]["next"].append(id)
    return {
        "flow": {"id": "f", "steps": list(steps.values())},
        "branches": [{"id": kind, "kind": kind, "steps": list(graph)[:2]} for kind in KINDS],
    }


BUILDERS = {
    "project-management": build_task_payload,
    "architecture": build_module_payload,
    "data-engineering": build_lineage_payload,
    "requirement-alignment": build_trace_payload,
    "product-planning": build_roadmap_payload,
    "ux-review": build_flow_payload,
}
