"""`anvil plan`, `anchor` and `domains`."""

import json
from pathlib import Path

import pytest

import anvil
from tests.support.repos import build_new_files_diff
from tests.support.reviews import DIFF, FINDINGS, MODEL, run_scripted_review


@pytest.fixture(autouse=True)
def change(isolated):
    Path("change.diff").write_text(DIFF)


def test_plan_shows_exact_prompts_without_sending_requests(cli, server):
    planned = cli("plan", "--input", "change.diff", "--model", MODEL, "--format", "json").json
    assert not server.requests and not Path(".anvil").exists()
    outcomes = {c["path"]: (c["outcome"], c["reason"], bool(c["text"])) for c in planned["candidates"]}
    assert outcomes == {
        "pay.py": ("admitted", "", True),
        "package-lock.json": ("excluded", "default-path", False),
    }
    assert planned["estimate"]["requests"] == run_scripted_review(server).usage.requests
    review, verify = server.requests
    assert review.system.startswith(planned["prompts"][0]["system"])
    assert review.user == planned["prompts"][0]["user"]
    assert verify.system.startswith(planned["verifier_prompt"])
    applied_rules = [rule["name"] for rule in planned["rules"] if rule["bundles"]]
    assert applied_rules == planned["bundles"][0]["rules"] != []


def test_plan_text_output(cli):
    out = cli("plan", "--input", "change.diff", "--model", "anthropic:claude-sonnet-5-5").out
    assert "Paths: pay.py" in out and "include it): package-lock.json" in out
    assert "2 requests" in out and "$0.0" in out and "total / count" not in out
    with_prompts = cli("plan", "--input", "change.diff", "--show-prompts").out
    assert "total / count" in with_prompts and "\x1b" not in with_prompts


def test_plan_frames_list_skipped_paths_and_paths_without_rule():
    planned = anvil.plan(
        input=build_new_files_diff({"a.py": "a\n", "b.py": "b\n"}), max_candidates=1, without_rules="*"
    )
    assert planned.frame()["outcome"].to_list() == ["admitted", "skipped"]
    assert planned.outline.paths_without_rule == ("a.py",)
    assert [len(planned.frame(name)) for name in ("bundles", "rules", "prompts")] == [1, 0, 1]
    assert "1 of 2 candidates admitted" in repr(planned)


def test_anchor_returns_one_anchor_per_finding_in_order(cli):
    Path("findings.json").write_text(json.dumps({"findings": [{"quote": 3}, *FINDINGS]}))
    command = ("anchor", "--input", "change.diff", "--findings", "findings.json")
    starts = [None, 2, 2, 3, 4, 6, None]
    assert [anchor["start"] for anchor in cli(*command).json] == starts
    assert anvil.anchor(input=DIFF, findings="findings.json").frame()["start"].to_list() == starts
    assert cli(*command, "--format", "text").out.split("\n")[4].split() == [
        "4",
        "recomputed-unique",
        "pay.py:3",
    ]


def test_domains_lists_a_broken_pack_with_its_reason(cli):
    Path("packs/broken").mkdir(parents=True)
    Path("packs/broken/broken.py").write_text("1 / 0\n")
    listed = {pack["id"]: pack for pack in cli("domains", "--packs", "packs", "--format", "json").json}
    assert "ZeroDivisionError" in listed["broken"]["error"]
    assert listed["code-review"]["orientation"] == "precision-first"
    assert listed["code-review"]["rules"] == len(anvil.plan(input="").rules)
    assert "The pack broken failed to load" in cli("domains", "--packs", "packs").out
    assert anvil.domains().frame()["id"].to_list() == [id for id in listed if id != "broken"]
