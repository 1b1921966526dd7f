"""`anvil review`."""

from argparse import ArgumentParser, Namespace

from anvil.api.reviews import review
from anvil.cli import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_target_and_input_arguments(parser)
    options.add_model_arguments(parser)
    options.add_policy_arguments(parser)
    output.add_output_arguments(parser)
    parser.add_argument(
        "--repeat",
        metavar="N",
        type=int,
        default=0,
        help="the sample number; each is requested and cached separately (default: 0)",
    )
    parser.add_argument(
        "--record", metavar="FILE", help="write the replies to FILE, for the model replay:FILE"
    )


def run_command(args: Namespace) -> int:
    output.check_posting(args)
    return output.print_and_post(
        review(**options.get_api_options(args), repeat=args.repeat, record=args.record), args
    )
