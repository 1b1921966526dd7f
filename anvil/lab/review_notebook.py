"""The data, chart and tables of the `review` notebook."""

import os
from typing import Any, Unpack, get_args

from anvil.api.reviews import load_run, review
from anvil.engine.errors import InputError
from anvil.engine.policy import Policy
from anvil.engine.records import SEVERITIES, Orientation, Severity
from anvil.engine.run import Run
from anvil.engine.specs import CHECKS, REPLAY
from anvil.filesystem import PathLike, get_bundled_directory
from anvil.lab.charts.funnel import plot_funnel
from anvil.models.replay import describe_recording_sources
from anvil.packs.loader import load_pack
from anvil.pipeline.executor import NO_MODEL_NOTE
from anvil.pipeline.options import InputSource, ReviewOptions
from anvil.reporting import summary
from anvil.reporting.html import View, table
from anvil.reporting.pages import (
    render_calls,
    render_findings,
    render_losses,
    render_overview,
    render_unreviewed_paths,
)
from anvil.reporting.result import Review
from anvil.sources.files import STDIN

__all__ = [
    "build_report_data",
    "format_conclusion",
    "load_or_run_review",
    "plot_funnel",
    "render_calls",
    "render_findings",
    "render_losses",
    "render_overview",
    "render_policy_comparison",
    "render_unreviewed_paths",
]


def load_or_run_review(
    run: str | None = None,
    target: str | None = None,
    *,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    **settings: Unpack[ReviewOptions],
) -> Review:
    """Load the stored `run`, review the given input, or, with neither, review a bundled example.

    `settings` are those of `anvil.review`. A stored run accepts only `repo` and the policy settings, and
    raises InputError for any other.
    """
    arguments = {"repo": repo, "input": input, **settings}
    options: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    if options.get("input") == STDIN:
        raise InputError("input: a notebook has no standard input. Save it to a file, and give the path.")
    if run is not None:
        changes = {name: options.pop(name) for name in Policy.model_fields if name in options}
        if extra := sorted(options.keys() - {"repo"}) + ["target"] * (target is not None):
            raise InputError(f"run: a stored run is not reviewed again, so leave out {', '.join(extra)}.")
        stored = load_run(run, **options)
        return stored.decide(**changes) if changes else stored
    if target is None and not options.keys() & {"repo", "input"}:
        return _review_example(options)
    return review(target, **options)


def _review_example(options: dict[str, Any]) -> Review:
    """Review the bundled change with its recorded replies, or another domain's fixture with `checks`."""
    fixtures, domain = get_bundled_directory("fixtures"), options.get("domain", "code-review")
    notes = ["This is a bundled example. To review your own, set the parameter repo, target or input."]
    if domain == "code-review":
        path, replies = fixtures / "demo" / "change.diff", fixtures / "demo" / "replies.jsonl"
        if "model" not in options:
            options = {"model": f"{REPLAY}{replies}", "verifier": f"{REPLAY}{replies}"} | options
            notes += describe_recording_sources([options["model"]])
    else:
        path, options = fixtures / load_pack(domain).id / "happy-path.json", {"model": CHECKS} | options
    # The current project's settings must not apply to the example.
    run = review(input=path, config=os.devnull, **options)
    return run.model_copy(
        update={"target": path.relative_to(fixtures).as_posix(), "notes": (*notes, *run.notes)}
    )


def format_conclusion(run: Run) -> str:
    """Summarise the run and its most severe kept finding."""
    sentences = [summary.format_headline(run)]
    if run.kept:
        most_severe = run.kept[0]
        sentences.append(f"The highest severity is {most_severe.severity}, at {most_severe.anchor.location}.")
    return " ".join(sentences + [NO_MODEL_NOTE] * (NO_MODEL_NOTE in run.notes))


def build_report_data(run: Run) -> dict[str, Any]:
    """Return the content of review.json: the output of `anvil review --format json`, and the funnel."""
    return run.model_dump(mode="json", exclude={"input"}) | {"funnel": summary.compute_funnel(run)}


def render_policy_comparison(run: Review) -> View:
    """Tabulate how many findings each orientation keeps at each minimum severity."""
    findings = run.frame()

    def count_kept(orientation: Orientation, min_severity: Severity) -> int:
        return int(
            findings.select(
                Policy(orientation=orientation, min_severity=min_severity).build_kept_expression()
            )
            .to_series()
            .sum()
        )

    rows = [
        {
            "orientation": orientation,
            **{min_severity: count_kept(orientation, min_severity) for min_severity in reversed(SEVERITIES)},
        }
        for orientation in get_args(Orientation)
    ]
    return table(rows, "Findings kept, by minimum severity")
