"""Rendering an executed notebook as an HTML page that needs no network, and the index of these pages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from anvil.reporting.html import (
    INCOMPLETE_STATUSES,
    SVG,
    VEGA_LITE,
    load_stylesheet,
    render_conclusion,
    render_preformatted,
)

FORMAT = "anvil-report/1"
"""A marker in every file that a report writes, which distinguishes it from the user's files."""

_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_MARKDOWN = MarkdownIt("js-default")


def get_first_heading(notebook: Mapping[str, Any]) -> str:
    """Return the text of the notebook's first level-1 heading, or an empty string."""
    cells = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "markdown")
    return next((match[1] for text in cells if (match := re.search(r"(?m)^# (.+)", text))), "")


def extract_report_data(notebook: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data that the notebook passed to `conclude`."""
    outputs = (output for cell in notebook["cells"] for output in cell.get("outputs", ()))
    return {k: v for output in outputs for k, v in output.get("metadata", {}).get("anvil", {}).items()}


def render_report_page(
    notebook: Mapping[str, Any], result: Mapping[str, Any], parameters: Mapping[str, Any]
) -> str:
    """Render the question, the conclusion, the parameters, and then the prose and the outputs."""
    charts: dict[str, Any] = {}
    blocks = list(_iter_page_blocks(notebook, charts))
    return _ENVIRONMENT.get_template("report.html").render(
        format=FORMAT,
        styles=load_stylesheet(),
        metadata=result["notebook"],
        conclusion=_render_conclusion(result),
        parameters=parameters,
        blocks=blocks,
        charts=charts,
        vega=_get_vega_script() if charts else None,
    )


def render_index_page(reports: Mapping[str, Mapping[str, Any]]) -> str:
    """Render a section for each question, with an entry for each of its reports."""
    sections: dict[str, dict[str, Mapping[str, Any]]] = {}
    for name, result in reports.items():
        sections.setdefault(result["notebook"]["question"], {})[name] = result
    template = _ENVIRONMENT.get_template("index.html")
    return template.render(
        format=FORMAT, styles=load_stylesheet(), sections=sections, unfinished=INCOMPLETE_STATUSES
    )


def _render_conclusion(result: Mapping[str, Any]) -> Markup:
    return (
        render_conclusion(result["conclusion"], result.get("status")).body
        if "conclusion" in result
        else Markup()
    )


def _iter_page_blocks(notebook: Mapping[str, Any], charts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    title = f"# {get_first_heading(notebook)}"
    for cell in notebook["cells"]:
        text = "".join(cell["source"])
        # The question and the conclusion are at the top of the page already.
        if cell["cell_type"] == "markdown" and text.strip() != "## Conclusion":
            yield "prose", Markup(_MARKDOWN.render(re.sub(rf"(?m)^{re.escape(title)}$", "", text)))
        elif cell["cell_type"] == "code":
            yield "input", text
            for number, output in enumerate(cell["outputs"]):
                if html := _render_cell_output(output, f"chart-{cell['execution_count']}-{number}", charts):
                    yield "output", html


def _render_cell_output(output: Mapping[str, Any], id: str, charts: dict[str, Any]) -> Markup | None:
    """Render the richest representation that works offline. Return None for a widget."""
    data = output.get("data", {})
    if "application/vnd.jupyter.widget-view+json" in data or "anvil" in output.get("metadata", {}):
        return None
    if SVG in data:
        # A static SVG has no tooltips or selections, so such a chart is rendered again in the browser.
        if _is_interactive(data.get(VEGA_LITE, {})):
            charts[id] = data[VEGA_LITE]
        figure = Markup('<figure class="chart" id="{}"{}>{}</figure>')
        return figure.format(id, " data-redraw" * (id in charts), Markup("".join(data[SVG])))
    if "text/html" in data:
        return Markup("".join(data["text/html"]).replace(load_stylesheet(), ""))
    if "image/png" in data:
        return Markup('<img alt="" src="data:image/png;base64,{}">').format("".join(data["image/png"]))
    if "text/markdown" in data:
        return Markup(_MARKDOWN.render("".join(data["text/markdown"])))
    text = "".join(data.get("text/plain") or output.get("text", ""))
    return (
        Markup('<div class="anvil">{}</div>').format(render_preformatted(text).body) if text.strip() else None
    )


def _is_interactive(spec: Mapping[str, Any]) -> bool:
    nodes: list[Any] = [spec]
    for node in nodes:
        if isinstance(node, Mapping):
            if node.get("params") or node.get("tooltip"):
                return True
            nodes += [value for key, value in node.items() if key not in ("data", "datasets")]
        elif isinstance(node, Sequence) and not isinstance(node, str):
            nodes += node
    return False


@cache
def _get_vega_script() -> Markup:
    import vl_convert

    return Markup(
        re.sub(
            r"(?i)<(/script|!--)", r"\\x3c\1", vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
        )
    )
