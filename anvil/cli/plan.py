"""`anvil plan`."""

from argparse import ArgumentParser, Namespace

from anvil.api.reviews import plan
from anvil.cli import options
from anvil.engine.text import escape_json_control_characters
lazy from anvil.reporting.terminal import print_plan


def add_arguments(parser: ArgumentParser) -> None:
    options.add_target_and_input_arguments(parser)
    options.add_model_arguments(parser)
    options.add_policy_arguments(parser)
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="the output format (default: %(default)s)"
    )
    parser.add_argument(
        "--show-prompts",
        action="store_true",
        help="print each rendered prompt (JSON output always includes them)",
    )


def run_command(args: Namespace) -> int:
    review_plan = plan(**options.get_api_options(args))
    if args.format == "json":
        print(escape_json_control_characters(review_plan.to_json()))
    else:
        print_plan(review_plan.outline, prompts=args.show_prompts)
    return 0
