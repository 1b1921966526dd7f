"""`anvil call-tools`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anvil.engine.text import escape_control_characters
from anvil.filesystem import require_text
lazy from anvil.models.exchange.directory import ExchangeDirectory
lazy from anvil.models.exchange.tool_turns import format_tool_turns, run_tool_turn


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = 'Standard input is {"tool_calls": [{"name": NAME, "arguments": {...}}, ...]}.'
    parser.add_argument("request", metavar="ID", help="the request whose file is requests/ID.txt")
    parser.add_argument(
        "--directory", metavar="DIR", type=Path, default=Path(), help="the export directory (default: .)"
    )
    parser.add_argument("--show", action="store_true", help="print the earlier turns, and call no tool")


def run_command(args: Namespace) -> int:
    directory = ExchangeDirectory(args.directory)
    if args.show:
        output = format_tool_turns(directory, args.request)
    else:
        output = run_tool_turn(directory, args.request, require_text(sys.stdin.buffer.read(), "stdin"))
    print(escape_control_characters(output))
    return 0
