"""`anvil record`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from anvil.cli import options
from anvil.engine.errors import InputError
from anvil.engine.text import escape_control_characters, format_count
lazy from anvil.datasets.dataset import load_dataset
lazy from anvil.evaluation.recording import Recorder, export_unanswered_requests


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="bundled, or the path of a data set")
    parser.add_argument(
        "--variant", metavar="NAME", action="append", help="a variant to record; repeatable (default: all)"
    )
    parser.add_argument(
        "--repeats", metavar="N", type=int, default=1, help="the number of samples per request (default: 1)"
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="write to DIR/recordings instead of the data set"
    )
    parser.add_argument(
        "--producer", metavar="NAME", help="the recorded source of the replies (default: the model)"
    )
    group = parser.add_argument_group("file exchange, for a model without an API")
    group.add_argument(
        "--export", metavar="DIR", type=Path, help="write one variant's unanswered requests to DIR"
    )
    group.add_argument("--import", metavar="DIR", type=Path, dest="replies", help="import DIR/replies/ID.txt")
    group.add_argument("--prune", action="store_true", help="delete replies that no request uses")
    options.add_model_arguments(parser)
    options.add_settings_arguments(parser)


def run_command(args: Namespace) -> int:
    settings = options.get_api_options(args)
    models = settings.pop("model", [])
    if len(models) + bool(args.export or args.replies or args.prune) != 1:
        raise InputError("Give one --model, or else --export or --import.")
    if args.replies and not args.producer:
        raise InputError("--import needs --producer, the name of what wrote the replies.")
    recorder = Recorder(load_dataset(args.dataset), args.variant or (), args.repeats, args.out, settings)
    if models:
        progress = recorder.record_from_model(models[0], args.producer)
    else:
        progress = recorder.import_reply_files(args.replies, args.producer or "", prune=args.prune)
    exported = export_unanswered_requests(progress, args.export) if args.export else None
    for status in progress:
        summary = (
            f"{status.variant}: {format_count(status.reply_count, 'reply', 'replies')} in {status.file} "
            f"({status.added_count} new)"
        )
        print(
            escape_control_characters(
                f"{summary}; {len(status.unanswered)} unanswered. {status.cause}".rstrip()
            )
        )
    if exported and exported.unanswered:
        requests = format_count(len(exported.unanswered), "request")
        print(escape_control_characters(f"Exported {requests} of {exported.variant} to {args.export}."))
    return 3 if models and any(status.unanswered for status in progress) else 0
