"""The probe's heat map."""

from typing import Any

import altair as alt

from anvil.lab.charts.theme import ORANGE
from anvil.probing.diagnosis import ProbeRow
from anvil.probing.result import ProbeResult
from anvil.probing.trials import MODES, REQUIRED_MODES


def _format_cell_label(row: ProbeRow) -> str:
    anchored = f"{row.anchored:,}/{row.positives:,}" if row.positives else "–"
    return anchored + (f", {row.false_anchors:,} false" if row.false_anchors else "")


def plot_probe_heat_map(result: ProbeResult) -> Any:
    """Plot the share of true claims that each domain anchors in each mode. A gap is orange."""
    cells = [
        {
            **row.model_dump(include={"mode", "negatives", "false_anchors", "diagnosis"}),
            "domain": row.domain if row.diagnosis == "no gap" else f"{row.domain} ({row.diagnosis})",
            "share": row.anchored_share,
            "label": _format_cell_label(row),
            "short": row.false_anchors > 0 or (row.mode in REQUIRED_MODES and row.anchored_share < 1),
        }
        for row in result
    ]
    grid = alt.Chart({"values": cells}).encode(
        alt.X("mode:N", sort=list(MODES), title="What the anchorer is handed").axis(
            orient="top", labelAngle=0
        ),
        alt.Y("domain:N", sort=None, title=None),
        tooltip=["domain:N", "mode:N", "label:N", "negatives:Q", "false_anchors:Q", "diagnosis:N"],
    )
    fill_colour = (
        alt.Color("share:Q", title=["True claims", "anchored"]).scale(domain=[0, 1]).legend(format="%")
    )
    tiles = grid.mark_rect(stroke="white", strokeWidth=2).encode(fill_colour)
    gap_tiles = grid.mark_rect(color=ORANGE, stroke="white", strokeWidth=2).transform_filter("datum.short")
    text_colour = (
        alt.when("datum.share > 0.55 && !datum.short").then(alt.value("white")).otherwise(alt.value("#222"))
    )
    title = alt.Title(
        result.headline,
        subtitle="M1: documents. M2: M1 and the convention document. M3: M1 and the candidates.",
    )
    layers = tiles + gap_tiles + grid.mark_text().encode(text="label:N", color=text_colour)
    return layers.properties(title=title, width=alt.Step(124), height=alt.Step(24))
