"""The functions that make a notebook work as a report: `from anvil.lab import notebook as nb`.

A notebook starts with the question that it answers. Its first code cell is tagged `parameters` and has one
`name: type = literal` on each line. The next cell calls `nb.start()`, and a later one ends with
`nb.conclude(...)`. Widgets go through `nb.interactive`. `note`, `stack` and `table` build views, which
display as HTML in a notebook and as text elsewhere.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from IPython.core.getipython import get_ipython
from pydantic_core import to_json

from anvil.lab.charts import theme
from anvil.lab.jupyter.parameters import parse_parameters, reject_secrets, reject_unknown_names
from anvil.reporting.frontend import is_live
from anvil.reporting.html import View, note, render_conclusion, stack, table, to_row_dicts

__all__ = ["View", "conclude", "interactive", "is_live", "note", "stack", "start", "table"]

_INJECTED_CELL_HEADER = "# Parameters\n"
"""The first line of the cell that papermill inserts after the `parameters` cell."""


def start() -> None:
    """Enable offline charts, and validate the parameters that papermill injected.

    Raises:
        InputError: A parameter is not declared, has the wrong type, or looks like an API key.

    Example:
        >>> from anvil.lab import notebook as nb
        >>> nb.start()
    """
    theme.enable_theme()
    shell = get_ipython()
    cells = shell.user_ns["In"][1:-1] if shell and not is_live() else []
    for previous_cell, cell in pairwise(cells):
        if cell.startswith(_INJECTED_CELL_HEADER):
            declared = parse_parameters(previous_cell)
            arguments = {name: parameter.value for name, parameter in parse_parameters(cell).items()}
            reject_secrets(arguments, " papermill has already written it to its output: delete that file.")
            reject_unknown_names(arguments, declared, "This notebook")
            for name, value in arguments.items():
                # papermill has already turned 1.10 into 1.1, so the original text cannot be recovered.
                hint = f" Pass text to papermill with `-r {name} VALUE`, not -p, or use `anvil report`."
                declared[name].check_type(value, hint if str in declared[name].types else "")


def interactive(widget: Callable[[], object], static: object = None) -> object:
    """Show a widget in an interactive session, and a static replacement in a report.

    Args:
        widget: A function that builds the widget. It is called only in an interactive session.
        static: The value to show elsewhere, or a function that returns it.

    Returns:
        The widget or the static value, for the cell to display.

    Example:
        >>> import ipywidgets
        >>> from anvil.lab import notebook as nb
        >>> nb.interactive(ipywidgets.IntSlider, "threshold = 3")
        'threshold = 3'
    """
    if is_live():
        return widget()
    return static() if callable(static) else static


@dataclass(frozen=True)
class Conclusion:
    """A notebook's answer. `anvil report` reads its data from the output's metadata."""

    sentence: str
    data: dict[str, Any]

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        view = render_conclusion(self.sentence, self.data.get("status"))
        # An interactive session does not need the data, which can be megabytes.
        result = {"conclusion": self.sentence, **({} if is_live() else self.data)}
        return {"text/html": view.html, "text/plain": view.text}, {"anvil": result}


def conclude(sentence: str, /, **data: object) -> Conclusion:
    """State the notebook's conclusion, and supply the content of NAME.json. End a cell with this call.

    Args:
        sentence: The conclusion. NAME.json stores it as `conclusion`.
        **data: Further keys of NAME.json. Frames become lists of rows, records become objects, and NaN
            becomes null. If `status` is "partial" or "failed", the sentence is shown as a warning and
            `anvil report` exits with 3.

    Returns:
        An object that displays the sentence.

    Raises:
        ValueError: A value in `data` cannot be converted to JSON.

    Example:
        >>> from anvil.lab import notebook as nb
        >>> nb.conclude("Recall is 0.8.", recall=0.8).data
        {'recall': 0.8}
    """
    return Conclusion(sentence, json.loads(to_json(data, inf_nan_mode="null", fallback=_to_json_value)))


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else to_row_dicts(value)
