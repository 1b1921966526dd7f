"""`anvil loop`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from anvil.api.loops import loop
from anvil.cli import options, output
from anvil.engine.text import escape_control_characters
from anvil.fix_loop.arguments import PRESETS
from anvil.fix_loop.parameters import Parameters
from anvil.reporting.loop_summary import format_final_summary
from anvil.reporting.summary import format_caveats, format_unread_details

_COMMAND_OPTIONS = ("preset", "resume", "post", "push", "clarity", "history", "suppress")


def add_arguments(parser: ArgumentParser) -> None:
    # A single argument, so that an unquoted `review only` is rejected instead of ignored.
    parser.add_argument(
        "args", nargs="?", default="", metavar="ARGS", help='such as "2 rounds, focus: races, review only"'
    )
    group = parser.add_argument_group("loop", "Each of these is also `name: value` in ARGS. A flag wins.")
    for name, field in Parameters.model_fields.items():
        flag = "--" + name.replace("_", "-")
        if field.annotation is bool:
            group.add_argument(flag, action="store_true", default=None, help=field.description)
        else:
            group.add_argument(flag, metavar=name.rpartition("_")[2].upper(), help=field.description)
    group = parser.add_argument_group("running")
    group.add_argument("--preset", default="engine", metavar="NAME", help=f"one of {', '.join(PRESETS)}")
    group.add_argument("--no-resume", dest="resume", action="store_false", help="ignore an unfinished loop")
    options.add_input_arguments(parser)
    options.add_model_arguments(parser)
    options.add_policy_arguments(parser)
    output.add_output_arguments(parser)
    group = parser.add_argument_group("pull requests")
    group.add_argument("--push", action="store_true", help="with improve-pr, push the fixes")
    group.add_argument("--clarity", action=BooleanOptionalAction, help="let a model reword the report")
    group.add_argument("--no-history", dest="history", action="store_false", help="skip earlier feedback")
    group.add_argument("--suppress", metavar="ID", action="append", default=[], help="leave this finding out")


def run_command(args: Namespace) -> int:
    as_text = args.format == "text"
    print_message = (
        (lambda text: print(escape_control_characters(text), end="\n\n", flush=True))
        if as_text
        else output.print_to_stderr
    )
    keywords = options.get_api_options(args) | {
        name: getattr(args, name) for name in (*Parameters.model_fields, *_COMMAND_OPTIONS)
    }
    if args.clarity is None and args.format in ("markdown", "github"):
        keywords["clarity"] = True
    result = loop(args.args, progress=print_message, **keywords)
    if as_text:
        print_message(
            "\n".join(
                [format_final_summary(result.loop), *format_caveats(result), *format_unread_details(result)]
            )
        )
    else:
        output.print_result(result, args.format)
    for message in filter(None, [result.pushed and f"Pushed {result.pushed}.", result.posted]):
        output.print_to_stderr(message)
    if path := result.loop.parameters.report_path:
        (print if as_text else output.print_to_stderr)(path)
    return output.compute_exit_status(result, args, [item.finding for item in result.loop.unfixed])
