"""`anvil transcript`."""

from argparse import ArgumentParser, Namespace

from anvil.cli import options
lazy from anvil.api.transcripts import transcript


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", nargs="?", default="latest", help="a run's or loop's id, a prefix, or latest"
    )
    parser.add_argument("--finding", metavar="ID", help="print only the calls that concern this finding")
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="the output format (default: text)"
    )
    parser.add_argument("--repo", metavar="DIR", help="the repository whose store is read (default: .)")
    parser.add_argument("--store", metavar="DIR", help="the directory that stores runs (default: .anvil)")
    options.add_settings_arguments(parser)


def run_command(args: Namespace) -> int:
    result = transcript(args.run, finding=args.finding, **options.get_api_options(args))
    print(result.to_json() if args.format == "json" else result.to_text())
    return 0
