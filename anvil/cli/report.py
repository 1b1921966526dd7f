"""`anvil report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from anvil.engine.text import escape_control_characters
from anvil.lab.reports.jobs import NOTEBOOKS, CommandLineValue
from anvil.lab.reports.runner import DEFAULT_OUTPUT_DIRECTORY, run_reports
from anvil.reporting.html import INCOMPLETE_STATUSES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(NOTEBOOKS)}, or a notebook's path (default: all)",
    )
    parser.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="set a parameter in each notebook that has it; repeat a KEY for one report per VALUE",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        default=DEFAULT_OUTPUT_DIRECTORY,
        help=f"the output directory (default: {DEFAULT_OUTPUT_DIRECTORY})",
    )


def run_command(args: Namespace) -> int:
    grid: dict[str, list[CommandLineValue]] = {}
    for key, value in args.parameter:
        grid.setdefault(key, []).append(CommandLineValue(value))
    reports = run_reports(args.names, grid, args.out)
    for report in reports:
        print(escape_control_characters(f"{report.page}\n  {report.conclusion}"))
    print(escape_control_characters(f"Open {(args.out / 'index.html').absolute().as_uri()}"))
    return 3 if any(report.data.get("status") in INCOMPLETE_STATUSES for report in reports) else 0
