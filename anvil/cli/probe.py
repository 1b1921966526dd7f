"""`anvil probe`."""

import sys
from argparse import ArgumentParser, Namespace

from anvil.cli import options
from anvil.engine.text import escape_control_characters, escape_json_control_characters
from anvil.lab.probing.probe import probe
from anvil.probing.claim_generation import PER_KIND


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "With no input it probes the fixtures of every pack, or of each --domain. "
        "The exit status is 3 if a pack has a gap or, with --baseline, if there is a regression."
    )
    parser.conflict_handler = "resolve"  # Other commands take one --domain, and this takes several.
    options.add_target_and_input_arguments(parser)
    group = parser.add_argument_group("claims")
    group.add_argument("--domain", metavar="ID", action="append", help="a pack to probe; repeatable")
    group.add_argument("--dataset", metavar="PATH", help="probe every input of a data set")
    group.add_argument("--derive", action="store_true", help="derive claims from the fixtures' inputs too")
    group.add_argument(
        "--per-kind",
        metavar="N",
        type=int,
        default=PER_KIND,
        help="the number of derived claims per kind (default: %(default)s)",
    )
    group.add_argument(
        "--seed", metavar="N", type=int, default=0, help="the seed for sampling derived claims"
    )
    group = parser.add_argument_group("output")
    group.add_argument(
        "--format", choices=("text", "json"), default="text", help="the output format (default: %(default)s)"
    )
    group.add_argument("--baseline", metavar="FILE", help="a previous result to compare with")
    group.add_argument("--save", metavar="FILE", help="write the result as JSON, for use with --baseline")


def run_command(args: Namespace) -> int:
    probe_options = {
        name: getattr(args, name) for name in ("dataset", "derive", "per_kind", "seed", "baseline")
    }
    result = probe(**options.get_api_options(args), **probe_options)
    if args.format == "json":
        print(escape_json_control_characters(result.to_json()))
        for regression in result.regressions or ():
            print(escape_control_characters(f"Regression: {regression}"), file=sys.stderr)
    else:
        print(result)
    if args.save:
        result.save(args.save)
    return 0 if result.passed else 3
