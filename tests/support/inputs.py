"""Functions that review and read inputs, for the tests of packs and readers."""

from pathlib import Path

import anvil
from anvil.pipeline.setup import open_plan


def write_input_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def get_rules_and_paths(domain, input, **options):
    """Run the `checks` reviewer, and return the sorted `(rule, path)` of its findings."""
    run = anvil.review(domain=domain, input=input, model="checks", **options)
    assert run.status == "complete"
    assert all(finding.disposition == "kept" for finding in run.findings)
    return sorted((finding.rule, finding.anchor.path) for finding in run.findings)


def build_plan(domain, input, **options):
    return open_plan(None, None, input, domain=domain, **options)


def read_payload(domain, input, **options):
    return build_plan(domain, input, **options).payload
