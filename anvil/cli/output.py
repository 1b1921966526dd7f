"""Printing a result, posting it if requested, and computing the exit status."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.records import SEVERITIES, Finding, is_severity_at_least
from anvil.engine.run import Run
from anvil.engine.text import escape_control_characters, escape_json_control_characters
from anvil.engine.unread import format_unread_count, format_unread_groups, format_unread_remedy
from anvil.reporting.result import Review
from anvil.sources.github import is_pull_request
lazy from anvil.api.publishing import post, to_github, to_markdown, to_sarif
lazy from anvil.publish.github_review import check_login
lazy from anvil.reporting.terminal import print_run

FORMATS = ("text", "json", "markdown", "sarif", "github")


def add_output_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--format", choices=FORMATS, default="text", help="github is the review's payload, which is not sent"
    )
    group.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        help="exit with 1 if a finding of this severity is kept, and otherwise with 3 if a file is unread",
    )
    group.add_argument("--post", action="store_true", help="post one review on the pull request")


def check_posting(args: Namespace) -> None:
    """Raise InputError, before any model call, if `--post` cannot succeed."""
    if not args.post:
        return
    if not is_pull_request(args.target or ""):
        raise InputError("--post needs a pull request as the TARGET: its URL, owner/name#42 or 'PR #42'.")
    check_login(args.target, args.repo)


def print_and_post(run: Review, args: Namespace) -> int:
    print_result(run, args.format)
    if args.post:
        print_to_stderr(post(run, repo=args.repo))
    return compute_exit_status(run, args)


def print_result(run: Review[Any], format: str) -> None:
    if format == "text":
        print_run(run)
    elif format == "json":
        print(escape_json_control_characters(run.to_json()))
    elif format == "markdown":
        print(to_markdown(run), end="")
    else:
        print(json.dumps(to_sarif(run) if format == "sarif" else to_github(run), indent=2))


def print_to_stderr(message: object) -> None:
    """Print `message` to standard error, so that standard output can be piped."""
    print(escape_control_characters(str(message)), file=sys.stderr)


def compute_exit_status(run: Run, args: Namespace, unfixed: Iterable[Finding] = ()) -> int:
    """Return the exit status.

    `unfixed` are a loop's findings that count for `--fail-on` without being kept.
    """
    if run.status != "complete":
        return 3
    if not args.fail_on:
        return 0
    if any(is_severity_at_least(finding.severity, args.fail_on) for finding in (*run.kept, *unfixed)):
        return 1
    if unread := run.unread:
        print_to_stderr(
            f"anvil: --fail-on {args.fail_on} cannot pass, because {format_unread_count(unread)}."
        )
        for line in (*format_unread_groups(unread), format_unread_remedy(unread)):
            print_to_stderr(line)
        return 3
    if "diff" in run.input and not run.candidates and not _is_exact_target(args.target):
        raise InputError(
            f"--fail-on {args.fail_on} cannot pass, because the change ({run.target}) is empty. Check the "
            "base or the --input. An empty commit, pull request, `staged` or `uncommitted` passes as TARGET."
        )
    return 0


def _is_exact_target(target: str | None) -> bool:
    """Whether `target` cannot be empty through a wrong base, or a failed command that feeds `--input`."""
    return target is not None and target != "branch" and ".." not in target
