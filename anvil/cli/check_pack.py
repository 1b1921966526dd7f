"""`anvil check-pack`."""

import json
from argparse import ArgumentParser, Namespace

from anvil.probing.conformance.suite import check_pack


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the pack's directory")
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="the output format (default: %(default)s)"
    )


def run_command(args: Namespace) -> int:
    report = check_pack(args.directory)
    as_json = {"passed": report.passed, **report.model_dump()}
    print(json.dumps(as_json, indent=2) if args.format == "json" else report)
    return 0 if report.passed else 3
