"""ui-visual on files in the W3C Design Tokens format."""

import json

import pytest

import anvil
from anvil.engine.errors import InputError
from tests.support.spec_inputs import get_check_findings, get_violated_rules

TOKENS = {
    "$description": "The light theme",
    "color": {
        "$type": "color",
        "blue": {"$value": {"colorSpace": "srgb", "components": [0, 0.4, 0.8], "hex": "#0066cc"}},
        "wash": {"$value": {"colorSpace": "hsl", "components": ["none", 0, 100], "alpha": 0.5}},
        "primary": {"$value": "{color.blue}"},
        "on-primary": {"$value": "#fff"},
        "链接": {"$root": {"$ref": "#/color/blue/$value"}},
    },
    "space": {"$type": "dimension", "m": {"$value": {"value": 1, "unit": "rem"}}},
    "old": {
        "$extends": "{space}",
        "$deprecated": "Use space.",
        "l": {"$value": {"value": {"$ref": "#/space/m/$value/value"}, "unit": "px"}},
    },
    "rule": {"$type": "border", "$value": {"color": "{color.blue}", "width": "1px"}},
}


def test_groups_types_aliases_and_values_are_parsed(tmp_path):
    file = tmp_path / "light.tokens"
    file.write_text(json.dumps(TOKENS, indent=1), encoding="utf-8-sig", newline="\r\n")
    plan = anvil.plan(input=file, domain="ui-visual")
    assert [candidate.text for candidate in plan.candidates] == [
        "color/blue: #0066cc",
        "color/wash: hsl(none 0% 100% / 0.5)",
        "color/primary: {color.blue} (resolves to: #0066cc)",
        "color/on-primary: #fff",
        "color/链接/$root: {color.blue} (resolves to: #0066cc)",
        "space/m: 1rem",
        "old/m: 1rem (deprecated: yes)",
        "old/l: 1px (deprecated: yes)",
        "rule: color: {color.blue}; width: 1px",
    ]
    assert plan.payload["tokens"]["old"]["l"]["type"] == "dimension"
    assert get_violated_rules("ui-visual", file) == []


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("on-primary", "#36c", "goes on color/primary"),
        ("primary", "{color.bleu}", "color.bleu"),
        ("primary", "{space.m}", "is a dimension"),
        ("blue", "{color.primary}", "loop"),
        ("blue", "#06cg", "not a colour"),
    ],
)
def test_token_file_without_layers_is_checked(name, value, expected_message):
    (finding,) = get_check_findings(
        "ui-visual", TOKENS | {"color": TOKENS["color"] | {name: {"$value": value}}}
    )
    assert expected_message in finding.message


def test_token_files_are_merged_with_layers():
    semantic = {"text": {"link": {"$value": "{color.primary}"}}}
    layers = {"layers": [{"id": "L1", "type": "text", "props": {"color": "#06C"}}]}
    (finding,) = get_check_findings("ui-visual", [TOKENS, semantic, layers])
    assert finding.anchor.locator["tokenName"] == "text/link"


def test_directory_is_merged_and_last_value_wins(tmp_path):
    theme = {"color": {"on-primary": {"$value": "#36c"}}}
    for name, content in (("base.tokens", TOKENS), ("theme.json", theme), ("package.json", {"name": "x"})):
        (tmp_path / name).write_text(json.dumps(content))
    assert (
        get_violated_rules("ui-visual", tmp_path)
        == get_violated_rules("ui-visual", [TOKENS, theme])
        == ["low-contrast"]
    )
    assert "color/on-primary" in anvil.plan(input=tmp_path, domain="ui-visual").notes[0]


def test_style_dictionary_metadata_is_ignored():
    built = {"$value": "#06c", "path": ["link"], "original": {"$value": "{base.blue}"}}
    sizes = {"m": {"$type": "dimension", "$value": "1rem"}, "body": {"$type": "fontSize", "$value": "{m}"}}
    assert get_violated_rules("ui-visual", {"link": built, **sizes}) == []


@pytest.mark.parametrize(
    ("tokens", "expected_message"),
    [
        ({"a": {"$extends": "{b}"}, "b": {"$extends": "{a}"}}, "loop"),
        ({"a": {"b": {"$extends": "{a}"}}}, "loop"),
        ({"a": {"$value": {"x": {"$ref": "#/a/$value/x"}}}}, "loop"),
        ({"a": {"$value": {"$ref": "#/b/$value"}}}, "does not exist"),
        ({"a": {"value": "#fff"}}, r"each with a \$value"),
    ],
)
def test_invalid_token_file_error_names_the_cause(tokens, expected_message):
    with pytest.raises(InputError, match=expected_message):
        anvil.plan(input=tokens, domain="ui-visual")
