"""The argument parser from which the command reference is generated."""

import subprocess
import sys

import pytest

from anvil.cli.main import COMMANDS, build_parser


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_has_help_text(command):
    [subparsers] = [action for action in build_parser()._actions if action.dest == "command"]
    parser = subparsers.choices[command]
    assert len(parser._actions) > 1 and parser.format_help()
    assert [action.dest for action in parser._actions if not action.help] == []


def test_help_imports_no_command():
    command = [sys.executable, "-X", "importtime", "-m", "anvil", "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert {name for name in modules if name.startswith("anvil.")} == {"anvil.cli", "anvil.cli.main"}
