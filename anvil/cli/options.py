"""The flags that several commands share, and their conversion to keyword arguments."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any, get_args

from anvil.engine.records import SEVERITIES, Orientation
from anvil.engine.settings import Settings
from anvil.engine.unread import AllowedReason


def _parse_column_mapping(text: str) -> tuple[str, str]:
    field, equals, header = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"write {text!r} as FIELD=HEADER")
    return field, header


def add_settings_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    group.add_argument(
        "--config", metavar="FILE", help="a trusted settings file to read instead of the project's anvil.toml"
    )
    group.add_argument(
        "--packs",
        metavar="DIR",
        action="append",
        help="a pack's directory, or a directory of packs; repeatable",
    )


def add_target_and_input_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="TARGET",
        help="a commit, range, path or pull request, or branch, staged or uncommitted (default: detected)",
    )
    add_input_arguments(parser)


def add_input_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    group.add_argument("--repo", metavar="DIR", help="the git repository (default: .)")
    group.add_argument(
        "--input",
        metavar="FILE",
        action="append",
        help="a diff, or a domain's input file or directory; - is standard input; repeatable",
    )
    group.add_argument(
        "--column",
        metavar="FIELD=HEADER",
        action="append",
        type=_parse_column_mapping,
        dest="columns",
        help="read FIELD from the table column HEADER; repeatable",
    )
    group.add_argument("--domain", metavar="ID", help="the domain pack (default: code-review)")
    group.add_argument(
        "--exclude", metavar="GLOB", action="append", help="exclude matching paths; repeatable"
    )
    group.add_argument(
        "--include",
        metavar="GLOB",
        action="append",
        help="review matching paths that are excluded by default; repeatable",
    )
    group.add_argument(
        "--rules",
        metavar="DIR",
        action="append",
        help="a directory of rules that extend the pack's, or replace them by name; repeatable",
    )
    group.add_argument(
        "--prompts", metavar="DIR", help="a directory of prompt templates that replace the pack's"
    )
    group.add_argument(
        "--max-candidates", metavar="N", type=int, help="review at most N candidates and skip the rest"
    )
    add_settings_arguments(parser)


def add_model_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("models")
    group.add_argument(
        "--model",
        metavar="SPEC",
        action="append",
        help="a reviewer model or config name; repeatable (default: checks)",
    )
    group.add_argument(
        "--verifier", metavar="SPEC", help="the verifier model, or none (default: the first model)"
    )
    group.add_argument(
        "--concurrency", metavar="N", type=int, help="the maximum number of concurrent requests (default: 16)"
    )
    group.add_argument("--max-requests", metavar="N", type=int, help="the maximum number of model requests")
    group.add_argument("--max-tokens", metavar="N", type=int, help="the maximum number of tokens")
    group.add_argument("--max-usd", metavar="USD", type=float, help="the maximum cost in US dollars")
    group.add_argument(
        "--store", metavar="DIR", help="the directory that stores runs and replies (default: .anvil)"
    )


def add_policy_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("policy")
    group.add_argument(
        "--orientation",
        choices=get_args(Orientation),
        help="precision-first defers unconfirmed findings, recall-first keeps them (default: the pack's)",
    )
    group.add_argument("--min-severity", choices=SEVERITIES, help="drop findings below this severity")
    group.add_argument(
        "--allow-unread",
        metavar="REASON",
        action="append",
        choices=get_args(AllowedReason),
        help="accept files that are unread for this reason: %(choices)s",
    )
    group.add_argument(
        "--calibration", metavar="FILE", help="a calibration file saved by the calibrate notebook"
    )


def get_api_options(args: Namespace) -> dict[str, Any]:
    """Convert the shared flags that are set to keyword arguments of the Python API."""
    values = {name: value for name, value in vars(args).items() if value is not None}
    if "columns" in values:
        values["columns"] = dict(values["columns"])
    if len(values.get("input", ())) == 1:
        values["input"] = values["input"][0]
    names = {"target", "repo", "input", "config", "model", *Settings.model_fields}
    budget = {
        name: values[f"max_{name}"] for name in ("requests", "tokens", "usd") if f"max_{name}" in values
    }
    return {name: values[name] for name in names & values.keys()} | ({"budget": budget} if budget else {})
