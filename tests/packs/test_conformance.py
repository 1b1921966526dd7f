"""Every built-in pack passes the conformance suite, and the suite detects each documented violation."""

import re
from pathlib import Path

import pytest

import anvil
from anvil.filesystem import get_bundled_directory
from anvil.packs.loader import load_pack
from tests.support.packs import DOMAINS, USER_PACK_ID, create_user_pack, make_anchorer_source, replace_in_file


def read_docs_page(name):
    return (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text()


def test_there_are_19_packs_each_with_a_special_fixture():
    assert len(DOMAINS) == 19
    assert [d for d in DOMAINS if len(list((get_bundled_directory("fixtures") / d).glob("*.json"))) < 4] == []


def test_docs_list_each_packs_orientation_and_format():
    table = re.findall(
        r"(?m)^\| \[(.+?)\]\(domains/\1\.md\) \|.+\| (.+) \| `(.+)` \|$", read_docs_page("packs")
    )
    assert sorted(table) == [(row["id"], row["orientation"], row["format"]) for row in anvil.domains()]


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_packs_page_names_its_facts_and_checks(domain):
    pack, text = load_pack(domain), read_docs_page(f"domains/{domain}")
    names = [f"`{kind.fact}" for kind in pack.locators] + [kind.rule or "" for kind in pack.locators]
    names += [rule.name for rule in pack.rules if rule.pattern]
    assert [name for name in [pack.format, *names] if name not in text] == []


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_built_in_pack_conforms(domain):
    report = anvil.check_pack(get_bundled_directory("domains") / domain)
    assert report.passed, str(report)


def test_a_new_pack_lacks_only_its_rules(cli, tmp_path):
    assert cli("new-pack", USER_PACK_ID).status == 0
    result = cli("check-pack", USER_PACK_ID, "--format", "json")
    failed = [check for check in result.json["checks"] if check["faults"]]
    assert (result.status, [check["name"] for check in failed]) == (3, ["rules"])
    assert failed[0]["faults"] == ["it has 1 rule; a finished pack has at least 20"]
    assert [path.name for path in (tmp_path / "cwd").iterdir()] == [USER_PACK_ID]


def test_new_pack_with_enough_rules_passes_and_reviews(cli):
    directory = create_user_pack(rules=19)
    assert cli("check-pack", directory).status == 0
    run = anvil.review(input=directory / "fixtures/happy-path.json", domain=USER_PACK_ID, packs=directory)
    assert [finding.message for finding in run.kept] == ["The item W-2 has no owner."]


def test_new_pack_overwrites_nothing_and_refuses_a_bad_id(cli):
    module = create_user_pack() / "work_items.py"
    module.write_text("mine")
    assert cli("new-pack", USER_PACK_ID).status == 2
    assert module.read_text() == "mine"
    assert [cli("new-pack", id).status for id in ("../up", "Upper", "a_b", "")] == [2] * 4
    assert cli("check-pack", "nowhere").status == 2


def build_tool_code(*body, limits=""):
    lines = "".join(f"    {line}\n" for line in ('"""Look."""', *body))
    return f"def look(subject, id: str):\n{lines}pack = replace(pack, tools=[EvidenceTool(look{limits})])\n"


def build_source_code(change):
    listing = f"Enumeration([replace(c, {change}) for c in list_items(data).candidates])"
    return (
        f"import itertools\nticks = itertools.count()\npack = replace(pack, source=lambda data: {listing})\n"
    )


@pytest.mark.parametrize(
    ("code", "check", "expected_message"),
    [
        ("import no_such_module", "loads", "no_such_module"),
        (build_source_code("title=str(next(ticks))"), "P0 input", "not deterministic"),
        (build_source_code("title=1 / 0"), "P0 input", "by zero (work_items.py, line "),
        (build_source_code("deleted=False"), "P0-P1 candidates and gate", "admitted: expected 0, got 1"),
        (build_source_code("part={}"), "P5 feeding modes", "M3, missed"),
        ("Unowned.suspects = classmethod(lambda cls, data: ())", "P4 checks", "expected ['needs-owner']"),
        (
            build_tool_code("return [i.text for i in subject.data.items]"),
            "P4 evidence tools",
            "reveals the excluded",
        ),
        (build_tool_code("return [subject.documents[id].text]"), "P4 evidence tools", "KeyError"),
        (build_tool_code("return []", limits=", max_items=10**6"), "tool limits", "max_items"),
        (
            make_anchorer_source("return anchor_without_pack(claim, subject.corpus)"),
            "P5 anchors",
            "via is 'generic-ladder'",
        ),
        (
            make_anchorer_source("return Anchor.refused('no-match', '')"),
            "P4-P7 review",
            "ends as deferred, not kept",
        ),
        (
            make_anchorer_source("return anchor_claim(claim, replace(subject, convention=None))"),
            "P5 feeding modes",
            "M2, missed",
        ),
    ],
)
def test_a_broken_pack_fails(code, check, expected_message):
    report = anvil.check_pack(create_user_pack(code, rules=19))
    assert not report
    assert any(
        expected_message in violation for c in report.failures if c.name == check for violation in c.faults
    ), str(report)


@pytest.mark.parametrize(
    ("file", "old", "new", "expected_message"),
    [
        ("rules/rule-1.md", "needs-expert-review: true", "", "rule-1: add `needs-expert-review: true`"),
        ("rules/rule-1.md", "fault 1", "fault 0", "rule-1: its text duplicates rule-0"),
        ("fixtures/empty.json", '"name": "empty"', '"name": "other"', "empty.json"),
        ("fixtures/empty.json", '"admitted"', '"admited"', "expect.admited: unknown key"),
        ("fixtures/empty.json", '"admitted": 0', '"throws": "items"', "should be refused"),
        ("fixtures/happy-path.json", '"tier"', '"teir"', "Did you mean 'tier'?"),
        ("fixtures/happy-path.json", '"ambiguous"', '"negative"', "0 ambiguous claims"),
        ("prompts/verify.md", "You check", "{{ rules }}", "verify.md"),
    ],
)
def test_a_broken_file_is_named(file, old, new, expected_message):
    directory = create_user_pack(rules=19)
    replace_in_file(directory / file, old, new)
    assert expected_message in str(anvil.check_pack(directory))
