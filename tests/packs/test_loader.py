"""Loading packs from the built-in directory, user directories and entry points."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anvil
from anvil.packs import EvidenceTool
from tests.support.packs import USER_PACK_ID, create_user_pack, replace_in_file
from tests.support.samples import DIFF

ITEMS = {"items": [{"id": "任务-1", "text": "Écrire le rapport."}]}


def test_packs_option_accepts_pack_directory_or_its_parent():
    directory = create_user_pack()
    for pack_path in (directory, directory.parent, USER_PACK_ID):
        run = anvil.review(input=ITEMS, domain=USER_PACK_ID, packs=pack_path)
        assert [finding.path for finding in run.kept] == ["item/任务-1"]


def test_edited_pack_is_reloaded_without_a_restart():
    directory = create_user_pack()
    assert anvil.review(input=ITEMS, domain=USER_PACK_ID, packs=directory).kept[0].severity == "medium"
    replace_in_file(directory / "rules/needs-owner.md", "medium", "high")
    replace_in_file(directory / "work_items.py", 'has no owner.")', "is nobody's.\")")
    (finding,) = anvil.review(input=ITEMS, domain=USER_PACK_ID, packs=directory).kept
    assert (finding.severity, finding.message) == ("high", "The item 任务-1 is nobody's.")


def test_an_installed_pack_is_found_by_its_entry_point(tmp_path):
    site = tmp_path / "site"
    shutil.copytree(create_user_pack(), site / "acme_packs")
    (site / "acme_packs/__init__.py").touch()
    (info := site / "acme_packs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-packs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[anvil.packs]\n{USER_PACK_ID} = acme_packs.work_items\nlost = acme_packs.gone\n"
    )
    argv = [sys.executable, "-m", "anvil", "probe", "--domain", f"{USER_PACK_ID},lost", "--format", "json"]
    result = subprocess.run(argv, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True)
    rows = {row["domain"]: row for row in json.loads(result.stdout) if row["mode"] == "full"}
    assert (rows[USER_PACK_ID]["anchored"], rows[USER_PACK_ID]["diagnosis"]) == (5, "no gap")
    assert "No module named 'acme_packs.gone'" in rows["lost"]["error"]


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("from anvil.packs import derived_path", "ImportError"),
        ("def (:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("del pack", "must define `pack"),
        ("pack = replace(pack, id='other')", "id: 'other'"),
        ("pack = replace(pack, orientation='both')", "orientation"),
        ("pack = replace(pack, input=dict)", "input: give a subclass"),
        ("pack = replace(pack, source=None)", "source: give a function"),
        ("pack = replace(pack, anchorer=None)", "anchorer: give a function"),
        ("pack = replace(pack, tools=[READ, READ])", "a unique name"),
        ("pack = replace(pack, tools=[replace(READ, max_calls=0)])", "limits above zero"),
        ("pack = replace(pack, prompts={'review': 'Look.'})", "prompts/verify.md"),
        ("pack = replace(pack, prompts={'review': 'Look.', 'verify': 'Look.'})", "not independent"),
        ("del Unowned.fact", "each needs a unique `fact`"),
        ("1 / 0", "ZeroDivisionError: division by zero (work_items.py, line "),
        ("Unowned.rule = 'absent'", "rules/absent.md"),
    ],
)
def test_invalid_pack_is_rejected_and_listed_with_its_error(cli, code, expected_message):
    directory = create_user_pack(code)
    result = cli(
        "review",
        "--packs",
        directory,
        "--domain",
        USER_PACK_ID,
        "--input",
        directory / "fixtures/happy-path.json",
    )
    assert (result.status, result.out) == (2, "")
    assert f"The pack {USER_PACK_ID} failed to load" in result.err
    assert expected_message in result.err
    errors = {row["id"]: row["error"] for row in anvil.domains(packs=directory) if row["error"]}
    assert list(errors) == [USER_PACK_ID]


@pytest.mark.parametrize("part", ["rules", "prompts"])
def test_missing_rules_or_prompts_directory_raises_input_error(part):
    directory = create_user_pack()
    shutil.rmtree(directory / part)
    with pytest.raises(anvil.InputError, match=part):
        anvil.plan(input=ITEMS, domain=USER_PACK_ID, packs=directory)


def test_invalid_user_pack_does_not_fall_back_to_built_in_pack():
    directory = anvil.new_pack("code-review")
    Path(directory / "code_review.py").write_text("1 / 0")
    with pytest.raises(anvil.InputError, match="code-review failed to load: ZeroDivisionError"):
        anvil.review(input=DIFF, packs=directory)


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [("", "From the docstring."), ('prompt_description = "From the attribute."', "From the attribute.")],
)
def test_locator_description_is_the_attribute_or_else_the_docstring(attribute, expected):
    code = f'''
class Parent(Unowned):
    """From the docstring.

    Developer notes.
    """
    fact = "parent"
    {attribute}

class Child(Parent):
    """From the subclass."""
    fact = "child"

pack = replace(pack, locators=[Parent, Child])
'''
    plan = anvil.plan(input=ITEMS, domain=USER_PACK_ID, packs=create_user_pack(code))
    prompt = plan.build_review_prompt(plan.bundles[0]).system
    assert re.findall(r"(?:parent|child)\(.*\): (.*)", prompt) == [expected, "From the subclass."]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, ("list_owners", "List the owners.")), ({"name": "who", "description": "Who."}, ("who", "Who."))],
)
def test_tool_name_and_description_default_to_those_of_the_function(options, expected):
    def list_owners(subject):
        """List the owners.

        Developer notes.
        """

    tool = EvidenceTool(list_owners, **options)
    assert (tool.name, tool.description) == expected
