"""The sections of the `tune` notebook. An edit that cannot be run is reported, not raised."""

from dataclasses import dataclass
from typing import Any

from anvil.engine.errors import InputError
from anvil.lab.charts.theme import render_static_chart
from anvil.lab.charts.tuning import plot_paired_differences
from anvil.lab.tuning.session import Tuning
from anvil.models.replay import describe_recording_sources
from anvil.optimization.candidates import TrialNotRunError
from anvil.optimization.trials import Trial
from anvil.reporting.html import View, note, render_definition_list, stack

__all__ = [
    "Outcome",
    "build_summary",
    "evaluate_held_out_cases",
    "evaluate_working_cases",
    "format_conclusion",
    "render_overview",
]


@dataclass(frozen=True, repr=False)
class Outcome:
    """A trial, or the reason why it was not run."""

    trial: Trial | None
    reason: str = ""

    @property
    def view(self) -> View:
        if self.trial is None:
            return note(self.reason, "warning")
        chart = render_static_chart(plot_paired_differences(self.trial))
        return stack(chart, self.trial.render_metrics_table(), self.trial.render_finding_changes())

    def _repr_html_(self) -> str:
        return self.view.html

    def __repr__(self) -> str:
        return self.view.text


def render_overview(tuning: Tuning) -> View:
    """Render the data set, the baseline and the candidate."""
    variants = {"Baseline": tuning.baseline, "Candidate": tuning.candidate}
    definitions = {
        "Data": tuning.working.name,
        "Pack": tuning.domain,
        "Cases": f"{len(tuning.working):,}, and {len(tuning.held_out):,} held out",
        **{role: f"{v.name}: {v.description}" if v.description else v.name for role, v in variants.items()},
    }
    models = (
        model for variant in variants.values() for model in tuning.plan_first_case(variant).settings.models
    )
    return stack(
        render_definition_list(definitions),
        *map(note, [*tuning.working.notes, *describe_recording_sources(models)]),
    )


def evaluate_working_cases(tuning: Tuning) -> Outcome:
    """Run the candidate and the baseline on the working cases."""
    try:
        return Outcome(tuning.run())
    except TrialNotRunError as error:
        return Outcome(None, str(error))


def evaluate_held_out_cases(tuning: Tuning, final: bool | str | None) -> Outcome:
    """Run the held-out evaluation if `final` is True or "again". None runs only the bundled example."""
    if final not in (True, False, None, "again"):
        raise InputError(f'final: expected True, False or "again", got {final!r}.')
    if not (tuning.is_example if final is None else final):
        return Outcome(None, "The held-out cases are still unseen. Set final = True once you have chosen.")
    try:
        return Outcome(tuning.run_held_out(allow_reuse=final == "again"))
    except TrialNotRunError as error:
        return Outcome(None, str(error))


def format_conclusion(tuning: Tuning, working: Outcome, held_out: Outcome) -> str:
    """Summarize both outcomes as text."""
    if working.trial is None:
        return f"{tuning.preview().sentence} {working.reason}"
    final = f"On the held-out cases, {held_out.trial.f1_summary}." if held_out.trial else held_out.reason
    return f"On the working cases, {working.trial.sentence} {final}"


def build_summary(tuning: Tuning, working: Outcome, held_out: Outcome) -> dict[str, Any]:
    """Build the contents of tune.json."""
    trials = [outcome.trial for outcome in (working, held_out) if outcome.trial]
    complete = all(set(trial.results.reviews["status"]) == {"complete"} for trial in trials)
    return {
        "status": "complete" if complete else "partial",
        "domain": tuning.domain,
        "baseline": tuning.baseline.name,
        "candidate": tuning.candidate.name,
        "edit": tuning.preview().to_dict(),
        "working": working.trial and working.trial.to_dict(),
        "held_out": held_out.trial and held_out.trial.to_dict(),
    }
