"""`anvil lab`."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anvil.engine.text import escape_control_characters, format_count
from anvil.lab.jupyter.copies import DEFAULT_DIRECTORY, sync_notebooks
from anvil.lab.jupyter.server import build_lab_command


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dir",
        type=Path,
        default=DEFAULT_DIRECTORY,
        help="the directory for your copies of the notebooks (default: %(default)s)",
    )
    parser.add_argument(
        "--copy-only", action="store_true", help="copy the notebooks without starting JupyterLab"
    )
    parser.add_argument("--no-browser", action="store_true", help="print the URL without opening a browser")
    parser.add_argument("--port", type=int, help="the server's port (default: the first free port from 8888)")
    parser.add_argument("options", nargs="*", metavar="-- OPTION", help="additional options for JupyterLab")


def run_command(args: Namespace) -> int:
    result = sync_notebooks(args.dir)
    messages = [f"Updated {path}, which was outdated and had no edits." for path in result.replaced]
    messages += [
        f"Kept {path}, which has your edits. The new version is {new_path}."
        for path, new_path in result.new_versions.items()
    ]
    if result.created or not messages:
        messages.append(f"Copied {format_count(len(result.created), 'notebook')} to {args.dir}.")
    for message in messages:
        print(escape_control_characters(message), flush=True)
    if args.copy_only:
        return 0
    options = ["--no-browser"] * args.no_browser + [f"--port={args.port}"] * (args.port is not None)
    command = build_lab_command(args.dir, [*options, *args.options])
    # Replace this process, so that JupyterLab receives signals and can stop its kernels.
    return os.execv(command[0], command)
