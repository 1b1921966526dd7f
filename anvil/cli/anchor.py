"""`anvil anchor`."""

from argparse import ArgumentParser, Namespace

from pydantic_core import to_json

from anvil.api.reviews import anchor
from anvil.cli import options
from anvil.engine.text import escape_json_control_characters
lazy from anvil.reporting.html import table


def add_arguments(parser: ArgumentParser) -> None:
    options.add_target_and_input_arguments(parser)
    parser.add_argument("--findings", metavar="FILE", required=True, help="a reviewer's reply, as JSON")
    parser.add_argument(
        "--format", choices=("json", "text"), default="json", help="the output format (default: %(default)s)"
    )


def run_command(args: Namespace) -> int:
    anchors = anchor(**options.get_api_options(args), findings=args.findings)
    if args.format == "json":
        print(escape_json_control_characters(to_json(anchors, indent=2).decode()))
        return 0
    rows = [
        {"finding": number, "tier": a.tier, "place": a.location or None, "detail": a.fact or a.detail}
        for number, a in enumerate(anchors, 1)
    ]
    print(table(rows, limit=len(rows)).text)
    return 0
