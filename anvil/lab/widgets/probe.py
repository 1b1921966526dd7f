"""A widget that lists the claims in one cell of the probe's heat map."""

from typing import Any

import ipywidgets as widgets

from anvil.engine.text import format_count
from anvil.probing.result import ProbeResult
from anvil.probing.trials import MODES, Trial
from anvil.reporting.html import table

_ANY = "any"
_PAGE_SIZE = 10


def build_trial_browser(result: ProbeResult) -> Any:
    """Build a widget that lists claims by domain, mode and kind, with failures first."""
    by_domain: dict[str, list[Trial]] = {name: [] for name in result.diagnoses}
    for trial in result.trials:
        by_domain[trial.domain].append(trial)
    failures = ((trial.domain, trial.failing_mode) for trial in result.trials if trial.failing_mode)
    initial_domain, initial_mode = next(failures, (next(iter(by_domain)), "full"))
    kinds = [_ANY, *sorted({trial.labelled.kind for trial in result.trials})]
    domain = widgets.Dropdown(options=list(by_domain), value=initial_domain, description="Domain")
    mode = widgets.Dropdown(options=MODES, value=initial_mode, description="Mode", layout={"width": "14em"})
    kind = widgets.Dropdown(options=kinds, description="Kind")
    page = widgets.IntSlider(value=1, min=1, max=1, description="Page")
    output = widgets.HTML()

    def update_table(_: object = None) -> None:
        selected = [trial for trial in by_domain[domain.value] if kind.value in (_ANY, trial.labelled.kind)]
        selected.sort(key=lambda trial: not trial.fails_in_mode(mode.value))
        page.max = max(1, -(-len(selected) // _PAGE_SIZE))
        rows = [
            trial.to_table_row(mode.value) for trial in selected[(page.value - 1) * _PAGE_SIZE :][:_PAGE_SIZE]
        ]
        output.value = table(rows, format_count(len(selected), "claim")).html

    for control in (domain, mode, kind, page):
        control.observe(update_table, "value")
    update_table()
    return widgets.VBox([widgets.HBox([domain, mode, kind]), page, output])
