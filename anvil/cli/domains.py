"""`anvil domains`."""

import json
from argparse import ArgumentParser, Namespace

from anvil.api.listings import domains
from anvil.cli import options
from anvil.engine.text import escape_control_characters
from anvil.reporting.html import table


def add_arguments(parser: ArgumentParser) -> None:
    options.add_settings_arguments(parser)
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="the output format (default: %(default)s)"
    )


def run_command(args: Namespace) -> int:
    packs = domains(**options.get_api_options(args))
    if args.format == "json":
        print(json.dumps(packs, indent=2))
        return 0
    rows = [{name: pack[name] for name in ("id", "orientation", "rules", "format")} for pack in packs]
    print(table(rows, limit=len(rows)).text)
    for error in filter(None, (pack["error"] for pack in packs)):
        print(f"\n{escape_control_characters(error)}")
    return 0
