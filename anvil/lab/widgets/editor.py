"""A widget for editing a prompt or a rule, previewing the impact, and running the edit."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from anvil.engine.errors import AnvilError
from anvil.engine.rules import Rule
from anvil.lab.tuning.report import evaluate_working_cases
from anvil.lab.tuning.session import Tuning
from anvil.optimization.edits import serialize_rule
from anvil.packs.rule_loader import parse_rule
from anvil.reporting.html import note, render_conclusion, stack

__all__ = ["Editor"]

_PROMPTS = {"The reviewer's prompt": "review", "The verifier's prompt": "verify"}
_NEW_RULE_OPTION = "A new rule"
_BLANK_RULE = Rule(name="my-rule", match=("*",), text="Say what to look for, and when it does not apply.")


class Editor:
    """An editor of the session's candidate, which later cells use. Only the Run button calls a model."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self._loading = tuning, False
        self.part = widgets.Dropdown(layout={"width": "24em"})
        self.text = widgets.Textarea(rows=14, continuous_update=False, layout={"width": "99%"})
        self.output_directory = widgets.Text("tuned", layout={"width": "10em"})
        self.preview, self.result, self.progress = widgets.HTML(), widgets.HTML(), widgets.Output()
        actions = {
            "Preview": self._apply_text_edit,
            "Run": self._run_trial,
            "Remove this rule": self._remove_selected_rule,
            "Back to the baseline": self._reset_to_baseline,
            "Save to": self._save_candidate,
        }
        self.buttons = {name: widgets.Button(description=name, layout={"width": "auto"}) for name in actions}
        for name, action in actions.items():
            self.buttons[name].on_click(self._make_event_handler(action))
        self.buttons["Run"].button_style = "primary"
        self.part.observe(self._make_event_handler(self._load_selected_text), "value")
        self.text.observe(self._make_event_handler(self._apply_text_edit), "value")
        controls = widgets.HBox(
            [*self.buttons.values(), self.output_directory], layout={"flex_flow": "row wrap"}
        )
        self.widget = widgets.VBox([self.part, self.text, controls, self.preview, self.progress, self.result])
        self._make_event_handler(self._load_selected_text)(None)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.widget._repr_mimebundle_(**options) | {"text/plain": f"<Editor of {self.tuning.domain}>"}

    def _make_event_handler(self, action: Callable[[], None]) -> Callable[[Any], None]:
        """Wrap `action` in a handler that displays errors and ignores the events that it triggers itself."""

        def handle_event(_: Any) -> None:
            if self._loading:
                return
            self._loading = True
            try:
                action()
            except AnvilError as error:
                self.preview.value = note(str(error), "warning").html
            finally:
                self._loading = False

        return handle_event

    def _load_selected_text(self, part: str | None = None) -> None:
        """Display the current text of one prompt or rule of the candidate."""
        plan, part = self.tuning.plan_first_case(), part or self.part.value
        self.part.options = [*_PROMPTS, *plan.rules_by_name, _NEW_RULE_OPTION]
        self.part.value = part = part if part in self.part.options else self.part.options[0]
        if part in _PROMPTS:
            self.text.value = plan.prompts.templates[_PROMPTS[part]]
        else:
            self.text.value = serialize_rule(plan.rules_by_name.get(part, _BLANK_RULE))
        self._loaded_text = self.text.value
        self.buttons["Remove this rule"].disabled = part not in plan.rules_by_name
        self.preview.value = self.tuning.preview().view.html

    def _apply_text_edit(self) -> None:
        part, text = self.part.value, self.text.value
        if text != self._loaded_text:
            self.result.value = ""
            if part in _PROMPTS:
                overrides: dict[str, Any] = {f"{_PROMPTS[part]}_prompt": text}
                self.tuning.edit_candidate(**overrides)
            else:
                rule = parse_rule(text, "The rule")
                self.tuning.edit_rule(rule, None if part == _NEW_RULE_OPTION else part)
                part = rule.name
        self._load_selected_text(part)

    def _run_trial(self) -> None:
        self._apply_text_edit()
        self.result.value = note("Running…").html
        # This output widget captures the progress bar, but would also swallow an exception.
        with self.progress:
            try:
                outcome = evaluate_working_cases(self.tuning)
                summary = render_conclusion(outcome.trial.sentence) if outcome.trial else None
                self.result.value = stack(summary, outcome.view).html
            except AnvilError as error:
                self.result.value = note(str(error), "warning").html

    def _remove_selected_rule(self) -> None:
        self.tuning.remove_rule(self.part.value)
        self.result.value = ""
        self._load_selected_text()

    def _reset_to_baseline(self) -> None:
        self.tuning.candidate = self.tuning.baseline
        self.result.value = ""
        self._load_selected_text()

    def _save_candidate(self) -> None:
        self._apply_text_edit()
        file = self.tuning.save_candidate(self.output_directory.value)
        self.result.value = note(f"Saved. Review with it: anvil review --config {file.absolute()}").html
