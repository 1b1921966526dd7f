"""`anvil submit`."""

import json
from argparse import ArgumentParser, Namespace

from anvil.api import reviews as api
from anvil.cli import options, output
from anvil.engine.text import escape_control_characters
from anvil.pipeline.external_findings import SUBMITTED_REVIEWER


def add_arguments(parser: ArgumentParser) -> None:
    options.add_target_and_input_arguments(parser)
    parser.add_argument("--findings", metavar="FILE", required=True, help="a reviewer's reply, as JSON")
    parser.add_argument(
        "--reviewer",
        metavar="NAME",
        default=SUBMITTED_REVIEWER,
        help="the reviewer's name in the stored run (default: %(default)s)",
    )
    group = parser.add_argument_group("external verifier").add_mutually_exclusive_group()
    group.add_argument(
        "--verifier-prompt", action="store_true", help="print the verifier's prompt without storing a run"
    )
    group.add_argument("--verdicts", metavar="FILE", help="the verifier's reply to that prompt, as JSON")
    options.add_model_arguments(parser)
    options.add_policy_arguments(parser)
    output.add_output_arguments(parser)


def run_command(args: Namespace) -> int:
    api_options = {**options.get_api_options(args), "findings": args.findings}
    if not args.verifier_prompt:
        output.check_posting(args)
        return output.print_and_post(
            api.submit(**api_options, reviewer=args.reviewer, verdicts=args.verdicts), args
        )
    prompt = api.verifier_prompt(**api_options)
    if args.format == "json":
        print(json.dumps(prompt and prompt.model_dump(include={"system", "user"}), indent=2))
    elif prompt:
        print(escape_control_characters(prompt.text))
    else:
        output.print_to_stderr(
            "No finding is anchored, so there is nothing to verify. Submit without --verdicts."
        )
    return 0
