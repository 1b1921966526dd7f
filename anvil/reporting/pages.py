"""HTML views of runs and plans."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from anvil.engine.records import Disposition
from anvil.engine.run import Run
from anvil.engine.text import format_count, join_first_names
from anvil.reporting import summary
from anvil.reporting.cards import render_finding_cards
from anvil.reporting.html import (
    View,
    note,
    render_collapsed,
    render_conclusion,
    render_definition_list,
    render_preformatted,
    stack,
    table,
)
from anvil.reporting.plan_summary import PlanSummary
from anvil.reporting.transcript import open_call_viewer
from anvil.reporting.transcript_pages import CallViewer
lazy from anvil.fix_loop.records import Loop

_MAX_PROMPTS = 5
_MAX_NOTES = 10


def render_overview(run: Run) -> View:
    """Render the target, models, policy and cost, with the first error and the run's notes."""
    values = {
        "Input": run.target,
        "Pack": run.domain,
        "Reviewed by": summary.format_model_names(*run.reviewers),
        "Verified by": summary.format_model_names(run.provenance.verifier or "no model"),
        "Policy": "calibrated" if run.policy.calibration else run.policy.orientation,
        "Cost": summary.format_run_cost(run),
    }
    unreviewed_reasons = (c.reason for c in run.candidates if c.reason and c.outcome != "excluded")
    first_error = next(chain(unreviewed_reasons, summary.format_problems(run)), None)
    return stack(
        render_definition_list(values),
        note(f"The first thing that went wrong: {first_error}", "warning") if first_error else None,
        _render_notes(run.notes),
    )


def render_findings(run: Run, disposition: Disposition, limit: int = 50) -> View:
    """Render a card for each finding that has `disposition`, from which its model calls open."""
    viewer = open_call_viewer(run)
    return stack(_render_cards(run, disposition, viewer, limit), viewer.render_popovers())


def _render_cards(run: Run, disposition: Disposition, viewer: CallViewer, limit: int = 50) -> View:
    selected = [finding for finding in run.findings if finding.disposition == disposition]
    return render_finding_cards(selected, limit=limit, empty=f"No finding was {disposition}.", viewer=viewer)


def render_calls(result: Run | Loop, limit: int = 50) -> View:
    """Tabulate the model calls of a run or a loop, including those that found nothing or failed."""
    viewer = open_call_viewer(result)
    title = viewer.unavailable_reason or f"{format_count(len(viewer.calls), 'model call')}."
    return viewer.render_call_table(title, limit)


def render_losses(run: Run) -> View:
    """Tabulate what each stage of the funnel removed, by reason."""
    rows = [
        {"step": f"{stage.unit} {stage.name}", "lost": count, "reason": reason}
        for stage in summary.compute_funnel(run)
        for reason, count in stage.lost.items()
    ]
    return (
        render_collapsed("Every loss, as a table", table(rows))
        if rows
        else note("Nothing was lost on the way.")
    )


def render_unreviewed_paths(run: Run) -> View:
    """Render the run's problems and the paths that were not reviewed."""
    errors = _render_notes([*summary.format_unread_details(run), *summary.format_problems(run)], "warning")
    coverage_note = note("Every candidate was reviewed.") if run.candidates and not run.unread else None
    return stack(errors, _render_unreviewed_table(run.candidates) or coverage_note)


def render_run_page(run: Run) -> View:
    viewer = open_call_viewer(run)

    def render_collapsed_findings(disposition: Disposition) -> View | None:
        count = sum(finding.disposition == disposition for finding in run.findings)
        return (
            render_collapsed(f"{count:,} {disposition}", _render_cards(run, disposition, viewer))
            if count
            else None
        )

    kept = _render_cards(run, "kept", viewer) if run.kept else None
    headline = render_conclusion(summary.format_headline(run), "partial" if run.unread else run.status)
    return stack(
        headline,
        render_overview(run),
        kept,
        render_collapsed_findings("deferred"),
        render_collapsed_findings("dropped"),
        render_unreviewed_paths(run),
        viewer.render_collapsed_call_list(),
        viewer.render_popovers(),
    )


def render_plan_page(plan_summary: PlanSummary) -> View:
    bundles = [
        {
            "bundle": number,
            "candidates": len(bundle.candidates),
            "rules": len(bundle.rules),
            "characters": bundle.characters,
            "paths": join_first_names(bundle.paths, 8),
        }
        for number, bundle in enumerate(plan_summary.bundles, 1)
    ]
    paths_without_rule = join_first_names(plan_summary.paths_without_rule, 20)
    omitted_count = len(plan_summary.prompts) - _MAX_PROMPTS
    return stack(
        note(plan_summary.headline, "heading"),
        note(
            f"{plan_summary.target} · {plan_summary.domain}, {plan_summary.orientation}. "
            f"{plan_summary.estimate_text}"
        ),
        _render_notes(plan_summary.notes),
        table(bundles) if bundles else None,
        _render_unreviewed_table(plan_summary.candidates),
        note(f"No rule matches {paths_without_rule}.") if paths_without_rule else None,
        *(
            render_preformatted(f"{prompt.system}\n\n{prompt.user}", f"The prompt of bundle {number}")
            for number, prompt in enumerate(plan_summary.prompts[:_MAX_PROMPTS], 1)
        ),
        note(f'And {format_count(omitted_count, "more prompt")}, in frame("prompts").')
        if omitted_count > 0
        else None,
        render_preformatted(plan_summary.verifier_prompt, "The verifier's instructions"),
    )


def _render_notes(texts: Sequence[str], kind: str = "note") -> View:
    displayed = [note(text, kind) for text in texts[:_MAX_NOTES]]
    remaining = texts[_MAX_NOTES:]
    return stack(
        *displayed,
        render_preformatted("\n".join(remaining), f"And {len(remaining):,} more") if remaining else None,
    )


def _render_unreviewed_table(candidates: Iterable[Any]) -> View | None:
    rows = [
        {"outcome": outcome, "reason": reason, "paths": join_first_names(paths, 200)}
        for (outcome, reason), paths in summary.group_unreviewed_paths(candidates).items()
    ]
    return table(rows) if rows else None
