"""`anvil new-pack`."""

import shlex
from argparse import ArgumentParser, Namespace

from anvil.packs.loader import MIN_RULES
from anvil.probing.conformance.scaffold import new_pack


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", help="the pack's id and directory name, in lower case with hyphens"
    )
    parser.add_argument("--out", metavar="DIR", default=".", help="the parent directory (default: .)")


def run_command(args: Namespace) -> int:
    directory = shlex.quote(str(new_pack(args.id, args.out)))
    print(
        f"Wrote {directory}. Adapt it, give it {MIN_RULES} rules, and run:\n"
        f"  anvil review --packs {directory} --domain {args.id} "
        f"--input {directory}/fixtures/happy-path.json\n"
        f"  anvil check-pack {directory}"
    )
    return 0
