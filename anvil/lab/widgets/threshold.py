"""A widget with sliders for a calibration's goal. Moving a slider looks up counts without refitting."""

from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from anvil.engine.errors import AnvilError
from anvil.evaluation.calibration import CalibrationResult
from anvil.filesystem import PathLike
from anvil.lab.charts.calibration import (
    build_precision_recall_line,
    render_outcome_table,
    render_usage_instructions,
)
from anvil.lab.charts.theme import ORANGE, render_static_chart
from anvil.reporting.html import View, note, stack

__all__ = ["ThresholdWidget"]

_WIDTH, _HEIGHT, _LEFT, _TOP = 520, 300, 60, 12
_MARKER_TEMPLATE = Markup(
    '<div style="position:relative;width:{}px">{}<span style="position:absolute;left:{:.0f}px;top:{:.0f}px;'
    'width:16px;height:16px;margin:-8px;border-radius:50%;background:{}"></span></div>'
)


class ThresholdWidget:
    """Select a goal, view it on the held-out curve, and save the calibration to `path`."""

    def __init__(self, fitted: CalibrationResult, path: PathLike | None = None) -> None:
        self.fitted, self._path = fitted, path
        if not fitted.folds:
            self.widget = widgets.HTML(note(fitted.sentence, "warning").html)
            return
        goal, style_options = (
            fitted.goal,
            {"style": {"description_width": "8em"}, "layout": {"width": "32em"}},
        )
        fraction_options = {"min": 0.01, "max": 0.99, "step": 0.01, "readout_format": ".0%", **style_options}
        self.sliders = {
            "cost_ratio": widgets.FloatLogSlider(
                goal.cost_ratio or 1, min=-2, max=2, step=0.05, description="Cost ratio", **style_options
            ),
            "target_precision": widgets.FloatSlider(
                goal.target_precision or 0.8, description="Precision", **fraction_options
            ),
            "target_recall": widgets.FloatSlider(
                goal.target_recall or 0.8, description="Recall", **fraction_options
            ),
        }
        names = ("a cost of a miss, in false alarms", "a precision", "a recall")
        self.goal = widgets.Dropdown(
            options=dict(zip(names, self.sliders, strict=True)),
            value=next(iter(goal.model_dump(exclude_none=True)), "cost_ratio"),
            description="Aim at",
            **style_options,
        )
        self.page, self.save_status = widgets.HTML(), widgets.HTML()
        self.save_button = widgets.Button(description="Save this calibration", layout={"width": "14em"})
        self.save_button.on_click(self._save_calibration)
        # Render the curve once, with fixed margins, so that the marker can be overlaid on it.
        padding = {"left": _LEFT, "top": _TOP, "right": 20, "bottom": 44}
        self._curve = render_static_chart(
            build_precision_recall_line(fitted, _WIDTH, _HEIGHT).properties(autosize="none", padding=padding)
        )
        for control in (self.goal, *self.sliders.values()):
            control.observe(self._on_goal_change, "value")
        self.widget = widgets.VBox(
            [self.goal, *self.sliders.values(), self.page, self.save_button, self.save_status]
        )
        self._refresh_display()

    def _on_goal_change(self, _: Any) -> None:
        self.fitted = self.fitted.with_goal(
            **{self.goal.value: float(f"{self.sliders[self.goal.value].value:.3g}")}
        )
        self._refresh_display()

    def _refresh_display(self) -> None:
        for name, slider in self.sliders.items():
            slider.layout.display = None if name == self.goal.value else "none"
        curve, rates = self._curve, self.fitted.held_out
        if rates["precision"] is not None:
            x, y = _LEFT + _WIDTH * (rates["recall"] or 0), _TOP + _HEIGHT * (1 - rates["precision"])
            curve = View(_MARKER_TEMPLATE.format(_LEFT + _WIDTH + 20, curve.body, x, y, ORANGE), curve.text)
        self.page.value = stack(curve, note(self.fitted.sentence), render_outcome_table(self.fitted)).html
        self.save_status.value = ""

    def _save_calibration(self, _: Any) -> None:
        try:
            self.save_status.value = stack(
                *render_usage_instructions(self.fitted, self.fitted.save(self._path))
            ).html
        # JupyterLab shows a callback's exception only in its log.
        except AnvilError as error:
            self.save_status.value = note(f"Not saved. {error}", "warning").html

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.widget._repr_mimebundle_(**options) | {"text/plain": self.fitted.sentence}
