"""The `anvil` command. Each command is a module with `add_arguments(parser)` and `run_command(args)`.

Only the selected command is imported, so `anvil --help` starts quickly.
"""

import argparse
import gc
import io
import os
import sys
from collections.abc import Container, Sequence
from importlib import import_module
from types import ModuleType
lazy from importlib.metadata import version

lazy from anvil.engine.errors import AnvilError, InputError
lazy from anvil.engine.text import escape_control_characters

COMMANDS = frozendict(
    {
        "review": "review a commit, a range, a path, a pull request or a document",
        "plan": "show the candidates, bundles, prompts and estimated cost of a review",
        "anchor": "recompute where each finding in a file points",
        "submit": "anchor, verify, decide and store an external reviewer's findings",
        "loop": "review and fix in rounds",
        "transcript": "print the model calls of a stored run or loop",
        "domains": "list the domain packs",
        "probe": "measure how many true and false claims each pack anchors",
        "check-pack": "run the conformance suite on a pack's directory",
        "new-pack": "create a new pack from a template",
        "record": "record a model's replies on a data set, for replay without an API key",
        "call-tools": "call the evidence tools for a request that `record --export` wrote",
        "report": "run notebooks and write them as self-contained HTML",
        "lab": "open JupyterLab on your own copy of the notebooks",
        "mcp": "serve the engine to an agent over MCP",
    }
)


def _import_command(name: str) -> ModuleType:
    return import_module(f"anvil.cli.{name.replace('-', '_')}")


def build_parser(configured_commands: Container[str] = COMMANDS) -> argparse.ArgumentParser:
    """Build the argument parser of `anvil`, by default with the arguments of every command.

    Args:
        configured_commands: The commands to import and configure. The others have only their summary.
    """
    parser = argparse.ArgumentParser(
        prog="anvil", description="Review with LLMs, recompute where findings point, measure the reviewers."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name in configured_commands:
            _import_command(name).add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    The status is 0 for complete, 1 for `--fail-on`, 2 for invalid input, and 3 for partial, failed or unread.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser(arguments[:1])
    args = parser.parse_args(arguments)
    if args.version:
        print(f"anvil {version('anvil-review')}")
        return 0
    if args.command is None:
        parser.error("give a command")
    try:
        status: int = _import_command(args.command).run_command(args)
        sys.stdout.flush()
    except AnvilError as error:
        print(f"anvil: {escape_control_characters(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3
    except KeyboardInterrupt:
        print(
            "anvil: interrupted. Replies that were paid for are kept; run it again to finish.",
            file=sys.stderr,
        )
        return 130
    except BrokenPipeError:
        # A reader such as `head` closed the pipe. Redirect stdout, or the final flush raises again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # Uncaught, it would exit with 1, the status of `--fail-on`.
        print(f"anvil: {escape_control_characters(str(error))}", file=sys.stderr)
        return 3
    return status


def console() -> int:
    """Configure the process's output encoding and garbage collector, then run `main`.

    Most objects are modules and records that live until exit. Tracing them on allocation and again at
    exit takes a third of a short review's time.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.set_threshold(200_000, 30, 30)
    try:
        return main()
    finally:
        gc.freeze()
