"""Users' scripts are checked by `mypy --strict` against the installed wheel."""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anvil

pytestmark = pytest.mark.xdist_group("wheel")

SCRIPTS = {path.stem: path.read_text() for path in (Path(__file__).parent / "user_scripts").glob("*.py")}
# No public type comes from these large libraries. Skipping one can only add `Any`, which fails a test.
MYPY_CONFIG = """
[mypy]
strict = True
[mypy-anthropic.*,openai.*,pydantic_ai.*,githubkit.*,githubkit_schemas.*,mcp.*,IPython.*,rich.*]
follow_imports = skip
"""


def list_public_calls(source, name_pattern="[a-z_]+"):
    """Return the function name and the line number of each `anvil.NAME(...)` call."""
    return [
        (node.func.attr, node.lineno)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and re.fullmatch(rf"anvil\.{name_pattern}", ast.unparse(node.func))
    ]


def list_assigned_names(source):
    """Return the variables that `source` assigns at module level."""
    assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    return [ast.unparse(node.targets[0]) for node in assignments]


@pytest.fixture(scope="module")
def diagnostics(wheel_site, tmp_path_factory):
    """mypy's messages by script name, from one run in a directory outside the checkout."""
    directory = tmp_path_factory.mktemp("scripts")
    reveals = "".join(f"reveal_type({name})\n" for name in list_assigned_names(SCRIPTS["valid_calls"]))
    for name, source in (SCRIPTS | {"valid_calls": SCRIPTS["valid_calls"] + reveals}).items():
        (directory / f"{name}.py").write_text(source)
    (directory / "mypy.ini").write_text(MYPY_CONFIG)
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--output=json", "--verbose", f"--cache-dir={os.devnull}", "."],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(wheel_site)},
        capture_output=True,
        text=True,
    )
    assert str(wheel_site / "anvil" / "__init__.py") in process.stderr, process.stderr[-2000:]
    messages = [json.loads(line) for line in process.stdout.splitlines()]
    return {name: [message for message in messages if Path(message["file"]).stem == name] for name in SCRIPTS}


@pytest.mark.parametrize("script_name", sorted(SCRIPTS))
def test_script_calls_every_public_function(script_name):
    expected = {name for name in anvil.__all__ if inspect.isfunction(getattr(anvil, name))}
    assert {name for name, _ in list_public_calls(SCRIPTS[script_name])} == expected


def test_valid_calls_pass_strict_mode(diagnostics):
    assert [message for message in diagnostics["valid_calls"] if message["severity"] == "error"] == []


def test_no_result_is_any(diagnostics):
    types = [
        match[1]
        for message in diagnostics["valid_calls"]
        if (match := re.match(r'Revealed type is "(.*)"', message["message"]))
    ]
    types_by_name = dict(zip(list_assigned_names(SCRIPTS["valid_calls"]), types, strict=True))
    untyped = {name: text for name, text in types_by_name.items() if re.search(r"\bAny\b", text)}
    # These two are JSON documents in formats that others define.
    assert untyped.items() <= dict.fromkeys(("sarif_log", "github_payload"), "dict[str, Any]").items()


def test_each_misspelt_option_is_an_error(diagnostics):
    error_lines = {
        message["line"]
        for message in diagnostics["misspelt_options"]
        if message["severity"] == "error" and message["code"] in ("call-arg", "call-overload")
    }
    calls = list_public_calls(SCRIPTS["misspelt_options"], r"\w+")
    assert [name for name, line in calls if line not in error_lines] == []
