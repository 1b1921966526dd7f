"""HTML views for notebooks and reports. Every value is escaped, and each view has a plain-text form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from anvil.engine.text import escape_control_characters, format_count

Format = str | Callable[[Any], str]

VEGA_LITE = "application/vnd.vegalite.v5+json"
"""The newest Vega-Lite MIME type that JupyterLab renders without an extension."""
SVG = "image/svg+xml"
INCOMPLETE_STATUSES = ("partial", "failed")

_TEMPLATES = Path(__file__).with_name("templates")
_ENVIRONMENT = Environment(
    loader=FileSystemLoader(_TEMPLATES),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
)
_ENVIRONMENT.filters["counted"] = format_count


@cache
def load_stylesheet() -> Markup:
    return Markup(f"<style>{(_TEMPLATES / 'views.css').read_text(encoding='utf-8')}</style>")


@dataclass(frozen=True, repr=False)
class View:
    """HTML with a plain-text form. End a cell with it, or assign its `html` to a widget."""

    body: Markup
    text: str

    @classmethod
    def from_template(cls, template: str, text: str, /, **context: Any) -> View:
        return cls(
            Markup(_ENVIRONMENT.get_template(f"{template}.html").render(context)),
            escape_control_characters(text),
        )

    @property
    def html(self) -> str:
        # MathJax would otherwise typeset any text between two dollar signs.
        return f'{load_stylesheet()}<div class="anvil mathjax_ignore tex2jax_ignore">{self.body}</div>'

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.text


def stack(*views: View | None) -> View:
    """Concatenate `views` vertically, skipping None."""
    present_views = [view for view in views if view is not None]
    return View(
        Markup().join(view.body for view in present_views),
        "\n".join(filter(None, (v.text for v in present_views))),
    )


def note(text: str, kind: str = "note") -> View:
    """Render `text` as a paragraph. `kind` is `note`, `warning` or `heading`."""
    return View(
        Markup('<p class="{}">{}</p>').format(kind, escape_control_characters(text)),
        escape_control_characters(text),
    )


def render_conclusion(text: str, status: str | None = None) -> View:
    """Render a conclusion, as a warning if `status` is partial or failed."""
    return note(text, "conclusion warning" if status in INCOMPLETE_STATUSES else "conclusion")


def render_definition_list(values: Mapping[str, str]) -> View:
    """Render short values in a row, each under its name."""
    item = Markup("<div><dt>{}</dt><dd>{}</dd></div>")
    items = Markup().join(
        item.format(name, escape_control_characters(value)) for name, value in values.items()
    )
    text = "\n".join(f"{name}: {value}" for name, value in values.items())
    return View(Markup("<dl>{}</dl>").format(items), escape_control_characters(text))


def render_preformatted(text: str, summary: str = "") -> View:
    """Render `text` preformatted. With a `summary`, it is collapsed under that title."""
    return View.from_template("verbatim", summary or text, content=text, summary=summary)


def render_collapsed(summary: str, view: View) -> View:
    """Render `view` collapsed under the title `summary`."""
    body = Markup("<details><summary>{}</summary>{}</details>").format(
        escape_control_characters(summary), view.body
    )
    return View(body, escape_control_characters(summary))


def to_row_dicts(data: Any, limit: int | None = None) -> list[dict[str, Any]]:
    """Return up to `limit` rows of a polars or pandas frame, or of a list of dictionaries."""
    if hasattr(data, "to_dicts"):
        return list(data[:limit].to_dicts())
    if hasattr(data, "iloc"):
        return list(data.iloc[:limit].to_dict("records"))
    return [dict(row) for row in islice(data, limit)]


def table(
    data: Any,
    caption: str = "",
    *,
    formats: Mapping[str, Format] | None = None,
    limit: int = 50,
    row_actions: Sequence[Markup] = (),
) -> View:
    """Render a frame or a list of dictionaries as a table, with a footer if it has more than `limit` rows.

    `formats` maps a column to a template such as `"{:.1%}"`, or to a function. `row_actions` has each
    row's buttons, for a last column that the plain text omits.
    """
    rows, formats = to_row_dicts(data, limit), formats or {}
    names = list(dict.fromkeys(name for row in rows for name in row))
    header = [str(name).replace("_", " ") for name in names]
    cells = [[_format_cell(row.get(name), formats.get(name)) for name in names] for row in rows]
    numeric = [any(type(row.get(name)) in (int, float) for row in rows) for name in names]
    footer = (
        f"and {format_count(len(data) - limit, 'more row')}" if len(data) > limit else "" if rows else "None."
    )
    text_rows = [[cell.replace("\n", "\\n") for cell in line] for line in (header, *cells)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in text_rows]
    text = "\n".join(filter(None, [caption, *lines, footer]))
    return View.from_template(
        "table",
        text,
        caption=caption,
        header=header,
        cells=cells,
        numeric=numeric,
        footer=footer,
        actions=row_actions if any(row_actions) else (),
    )


def _format_cell(value: Any, cell_format: Format | None) -> str:
    if value is None or (isinstance(value, float) and value != value):
        return "–"
    if cell_format is not None:
        return cell_format.format(value) if isinstance(cell_format, str) else cell_format(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"
    if isinstance(value, list | tuple):
        return ", ".join(_format_cell(item, None) for item in value)
    return str(value)
