"""Defect-free generated inputs for the packs that check something against a specification."""

import random

import anvil

WORDS = ("order", "queue", "größe", "订单", "índice", "ledger", "кэш")


def get_check_findings(domain, input, **options):
    run = anvil.review(input=input, domain=domain, model="checks", **options)
    assert run.status == "complete"
    assert all(finding.disposition == "kept" for finding in run.findings)
    return run.findings


def get_violated_rules(domain, input, **options):
    return sorted(finding.rule for finding in get_check_findings(domain, input, **options))


def generate_names(seed, size):
    rng = random.Random(seed)
    return [f"{rng.choice(WORDS)}{number}" for number in range(size)]


def build_docs_payload(seed, size=6):
    names = generate_names(seed, size)
    sections = [
        {
            "anchor": name,
            "text": f"`{name}(path, retries={n}) -> str`\n\n```python\n{name}('a, b', retries=1)\n```\n\n"
            f"See [the last](#{names[n - 1]}).",
        }
        for n, name in enumerate(names)
    ]
    api = [{"name": name, "signature": f"{name}(path, retries={n}) -> str"} for n, name in enumerate(names)]
    return {"documents": [{"path": "docs/手册.md", "sections": sections}], "api": api}


def build_experiments_payload(seed, size=6):
    names = generate_names(seed, size)
    return {
        "experiments": [
            {
                "id": name,
                "dataset": {"train": "t", "valid": "v", "test": "e", "splitsHash": "h"},
                "metrics": [
                    {"name": "bleu", "value": n + 0.5, "ci": [n + 0.25, n + 0.75]},
                    {"name": "val_loss", "value": size - n, "ci": [size - n - 0.25, size - n + 0.25]},
                ],
                **({"baseline": {"id": names[n - 1]}} if n else {}),
            }
            for n, name in enumerate(names)
        ]
    }


def build_coverage_payload(seed, size=6):
    names = generate_names(seed, size)
    numbers = [str(number) for number in range(1, size + 1)]
    weak, strong = {"kind": "nonnull", "target": "result"}, {"kind": "equal", "target": "result.total"}
    return {
        "cases": [
            {"id": name, "file": "tests/test_订单.py", "assertions": [{**weak}, {**strong}]} for name in names
        ],
        "coverage": {
            "files": {
                "src/订单.py": {"lines": dict.fromkeys(numbers, 2), "branches": {n: [1, 1] for n in numbers}}
            }
        },
        "source": {"src/订单.py": {"lines": [f"if {name}: record({name})" for name in names]}},
    }


def build_operator_payload(seed, size=6):
    names = generate_names(seed, size)
    axes = {"backends": ["cpu", "昇腾"], "dtypes": ["fp16"], "shapeBranches": ["single"]}
    return {
        "operators": [{"name": name, "signature": f"{name}(Tensor)", **axes} for name in names],
        "tests": [
            {
                "operator": name,
                "backend": backend,
                "dtype": "fp16",
                "shape": "single",
                "tolerance": {"atol": 1e-3},
            }
            for name in names
            for backend in axes["backends"]
        ],
    }


def build_design_payload(seed, size=6):
    """A chain of aliases, and a chain of nested layers that use them."""
    names = generate_names(seed, size)
    aliases = {
        name: {"value": f"{{color.{names[n - 1]}}}" if n else "#1a2b3c"} for n, name in enumerate(names)
    }
    page = {"id": "page", "props": {"width": "960px"}, "tokenRefs": {"background": "color/paper"}}
    layers = [
        {
            "id": name,
            "type": "text",
            "parent": names[n - 1] if n else "page",
            "props": {"margin": "0 auto"},
            "tokenRefs": {"color": f"color/{name}", "padding": "spacing/m"},
        }
        for n, name in enumerate(names)
    ]
    spacing = {"s": {"value": "8px"}, "m": {"value": "1rem"}}
    return {
        "tokens": {"color": {"paper": {"value": "white"}, **aliases}, "spacing": spacing},
        "layers": [page, *layers],
    }
