"""The manual's links resolve on a forge, and its tables match the code. The site build checks the rest."""

import re
import tomllib
from typing import get_args

import pytest

from anvil.engine.records import RefusedTier, TrustedTier
from anvil.engine.run import Run
from anvil.engine.settings import Settings
from tests.docs.pages import (
    CODE_BLOCK_PATTERN,
    DOCS_DIRECTORY,
    PAGES,
    ROOT,
    extract_examples,
    get_relative_path,
)


def get_heading_slugs(page):
    headings = re.findall(r"(?m)^#+ (.*)", CODE_BLOCK_PATTERN.sub("", page.read_text()))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_resolve_to_a_file_and_heading():
    broken_links = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "", CODE_BLOCK_PATTERN.sub("", page.read_text()))
        for path, fragment in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (fragment and fragment not in get_heading_slugs(target)):
                broken_links.append(f"{get_relative_path(page)}: {path}#{fragment}")
    assert broken_links == []


def test_site_navigation_lists_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    expected = sorted(page.relative_to(DOCS_DIRECTORY).as_posix() for page in DOCS_DIRECTORY.rglob("*.md"))
    assert sorted(re.findall(r"[\w/-]+\.md", str(navigation))) == expected


@pytest.mark.parametrize(
    ("page_name", "expected_names"),
    [
        ("settings.md", Settings.model_fields),
        ("formats.md", Run.model_fields.keys() - {"input"}),
        ("concepts.md", [*get_args(TrustedTier), *get_args(RefusedTier)]),
    ],
)
def test_reference_tables_list_every_name(page_name, expected_names):
    markdown = (DOCS_DIRECTORY / page_name).read_text()
    assert [name for name in expected_names if f"`{name}`" not in markdown] == []


def test_example_settings_are_valid():
    examples = extract_examples((DOCS_DIRECTORY / "settings.md").read_text(), languages=["toml"])
    general, with_configs = (Settings.model_validate(tomllib.loads(example)) for _, example in examples)
    assert general.budget.usd == 2
    assert with_configs.model_configs


def test_contributing_lists_the_layers_in_contract_order():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [expected_layers] = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    assert re.findall(r"(?m)^\| `anvil\.(\w+)` \|", (ROOT / "CONTRIBUTING.md").read_text()) == expected_layers
