"""Showing what a loop with fewer reviewers or rounds would have missed."""

from collections.abc import Collection, Sequence
from typing import Any

import ipywidgets as widgets

from anvil.engine.text import format_count
from anvil.fix_loop.records import Loop
from anvil.reporting import loop_metrics as metrics
from anvil.reporting.html import View, note, stack, table


def render_missed_findings(loop: Loop, names: Collection[str], last_round: int) -> View:
    """List the detections that these reviewers did not make by `last_round`, with their cost."""
    detections = metrics.find_detections(loop)
    labels = {
        reviewer.name: f"{n} {metrics.format_lenses(reviewer)}" for n, reviewer in enumerate(loop.seats, 1)
    }
    missed = [
        c for c in detections if not any(number <= last_round and name in names for number, name in c.reports)
    ]
    tokens, total_tokens = (
        metrics.sum_reviewer_usage(loop, names, last_round).tokens,
        metrics.sum_reviewer_usage(loop, labels).tokens,
    )
    rows = [
        {
            "id": detection.item.id,
            "round": detection.first_round,
            "severity": detection.item.finding.severity,
            "finding": detection.item.finding.message,
            "caught by": sorted(
                labels[name] for number, name in detection.reports if number == detection.first_round
            ),
        }
        for detection in missed
    ]
    summary = (
        f"With {format_count(len(names), 'reviewer')} and {format_count(last_round, 'round')}: "
        f"{len(detections) - len(missed):,} of "
        f"{format_count(len(detections), 'catch', 'catches')}, "
        f"for {tokens:,} of {total_tokens:,} tokens of reviewing."
    )
    return stack(note(summary), table(rows, "Missed", limit=30) if rows else None)


def render_single_pass_misses(loop: Loop) -> View:
    """List the detections that the first reviewer alone misses in one round."""
    return render_missed_findings(loop, [loop.seats[0].name], 1)


def build_loop_subset_widget(loops: Sequence[Loop]) -> Any:
    """Build a widget that selects a loop, its reviewers and its last round, and lists the misses."""
    names = [
        (f"{loop.created:%Y-%m-%d %H:%M} {loop.place.name} ({loop.id[:8]})", n)
        for n, loop in enumerate(loops)
    ]
    loop_selector = widgets.Dropdown(
        options=names, value=len(loops) - 1, description="Loop", layout={"width": "36em"}
    )
    round_slider = widgets.IntSlider(min=1, description="Rounds")
    reviewer_boxes, output = widgets.HBox(layout={"flex_flow": "row wrap"}), widgets.HTML()

    def update_table(_: object = None) -> None:
        loop = loops[loop_selector.value]
        selected_names = [
            reviewer.name
            for reviewer, box in zip(loop.seats, reviewer_boxes.children, strict=True)
            if box.value
        ]
        output.value = render_missed_findings(loop, selected_names, round_slider.value).html

    def select_loop(_: object = None) -> None:
        loop = loops[loop_selector.value]
        boxes = [
            widgets.Checkbox(True, description=metrics.format_reviewer_label(loop, s), indent=False)
            for s in loop.seats
        ]
        for box in boxes:
            box.observe(update_table, "value")
        reviewer_boxes.children = boxes
        round_slider.max = round_slider.value = len(loop.rounds)
        update_table()

    loop_selector.observe(select_loop, "value")
    round_slider.observe(update_table, "value")
    select_loop()
    return widgets.VBox([widgets.HBox([loop_selector, round_slider]), reviewer_boxes, output])
