"""The chart theme, and a renderer that needs no network."""

import re
from typing import Any

import altair as alt
import vl_convert
from markupsafe import Markup

from anvil.engine.records import hash_json
from anvil.reporting.html import SVG, VEGA_LITE, View

# Okabe and Ito's colours, which remain distinguishable under each kind of colour blindness.
BLUE, ORANGE, GREEN, RED, SKY, PURPLE, YELLOW, GREY = PALETTE = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#56b4e9",
    "#cc79a7",
    "#f0e442",
    "#8c8c8c",
)

# JupyterLab's dark theme makes text without an explicit colour white, but keeps the chart's background.
_TEXT_COLOUR = "#222"
_TEXT_STYLE = {
    "labelColor": _TEXT_COLOUR,
    "titleColor": _TEXT_COLOUR,
    "labelFontSize": 12,
    "titleFontSize": 12,
    "titleFontWeight": "normal",
    "labelLimit": 320,
}
_THEME: Any = {
    "background": "white",
    "padding": 10,
    "config": {
        "font": "Helvetica, Arial, sans-serif",
        "view": {"continuousWidth": 520, "continuousHeight": 280, "stroke": None},
        "title": {
            "color": _TEXT_COLOUR,
            "anchor": "start",
            "fontSize": 14,
            "subtitleColor": "#555",
            "offset": 12,
        },
        "axis": {**_TEXT_STYLE, "gridColor": "#ececec", "domainColor": "#bbb", "tickColor": "#bbb"},
        "legend": _TEXT_STYLE,
        "header": _TEXT_STYLE,
        "mark": {"color": BLUE},
        "text": {"color": _TEXT_COLOUR, "fontSize": 12},
        "range": {"category": list(PALETTE), "heatmap": {"scheme": "blues"}, "ramp": {"scheme": "blues"}},
    },
}


def enable_theme() -> None:
    """Register and enable anvil's Altair theme and renderer."""
    alt.theme.register("anvil", enable=True)(lambda: _THEME)
    alt.renderers.register("anvil", _render_mime_bundle)
    alt.renderers.enable("anvil")


def render_static_chart(chart: Any) -> View:
    """Render a chart as a static SVG, for use in a widget or a stack of views."""
    spec = chart.to_dict(validate=False)
    return View(Markup(_render_svg(spec)), _describe_chart(spec))


def _render_mime_bundle(spec: dict[str, Any], **_: Any) -> dict[str, Any]:
    """Return the specification for JupyterLab, and an SVG for front ends that cannot render it."""
    return {VEGA_LITE: spec, SVG: _render_svg(spec), "text/plain": _describe_chart(spec)}


def _render_svg(spec: dict[str, Any]) -> str:
    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    # Each SVG numbers its clips and gradients from zero, and several share a page.
    return re.sub(r'(id="|url\(#)(?=clip|gradient)', rf"\g<1>{hash_json(svg, length=8)}-", svg)


def _describe_chart(spec: dict[str, Any]) -> str:
    title = spec.get("title", "")
    text = title.get("text", "") if isinstance(title, dict) else title
    return "Chart: " + (text if isinstance(text, str) else " ".join(text))
