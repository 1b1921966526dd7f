"""A widget for labelling findings. Each label is stored before the next finding is displayed."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import ipywidgets as widgets

from anvil.api.reanchoring import create_plan_from_run
from anvil.datasets.from_labels import load_stored_labels
from anvil.engine.errors import AnvilError, InputError, validate_input
from anvil.engine.records import SEVERITIES, Finding, SourceLine
from anvil.engine.run import Run
from anvil.engine.text import format_count
from anvil.filesystem import PathLike
from anvil.pipeline.options import SettingsOptions
from anvil.pipeline.setup import open_settings, open_store
from anvil.reporting.cards import render_finding_card, render_source
from anvil.reporting.html import note, stack
from anvil.store.labels import Label, LabelStore, LabelValue, get_case_id
from anvil.store.store import Store, resolve_store_directory

__all__ = ["Labeller", "label"]

Item = tuple[str, Run, Finding | None]
"""A case id, a run, and one of its findings. With None as the finding, only a missed defect can be added."""

_LABEL_VALUES: tuple[LabelValue, ...] = ("right", "wrong", "unsure")
_MAX_SOURCE_LINES = 400


def label(*runs: Run | str, repo: PathLike | None = None, **settings: Unpack[SettingsOptions]) -> Labeller:
    """Create a widget for labelling findings, including dropped ones.

    A finding that several runs of one input share is displayed once. An input without findings is also
    displayed, so that a missed defect can be added.

    Args:
        *runs: Runs or run ids. The default is every stored run that did not fail, newest first.
        repo: The repository whose store holds the runs and labels. The default is the current directory.
        **settings: Settings that locate the store: `store` and `config`.

    Returns:
        The widget. Jupyter displays it as the last expression of a cell.

    Raises:
        InputError: An argument is not a run or a stored run's id, or the store has no runs.

    Example:
        >>> import anvil
        >>> run = anvil.review(input={"diff": ""}, model="checks")
        >>> widget = anvil.label(run)
    """
    if invalid := [run for run in runs if not isinstance(run, Run | str)]:
        kind = type(invalid[0]).__name__
        raise InputError(f"label: expected runs or run ids, got a {kind}. For a list, write label(*runs).")
    with open_store(repo, open_settings(repo, **settings)) as store:
        requested = runs or [row["id"] for row in store.list_runs() if row["status"] != "failed"]
        if not requested:
            raise InputError(
                f"The store in {store.directory} has no review to label. Run `anvil review` first."
            )
        loaded_runs = [store.load_run(run) if isinstance(run, str) else run for run in requested]
    cases = [(get_case_id(run), run) for run in loaded_runs]
    with_findings = {case for case, run in cases if run.findings}
    items: dict[tuple[str, str], Item] = {}
    for case, run in cases:
        for finding in run.findings:
            items.setdefault((case, finding.id), (case, run, finding))
        if case not in with_findings:
            items.setdefault((case, ""), (case, run, None))
    return Labeller(list(items.values()), repo, **settings)


class Labeller:
    """Buttons to label each item right, wrong or unsure, a form for missed defects, and undo.

    It opens at the first unlabelled item. Verdicts are hidden by default, because labels influenced by the
    verifier cannot measure it.
    """

    def __init__(
        self, items: Sequence[Item], repo: PathLike | None = None, **settings: Unpack[SettingsOptions]
    ) -> None:
        self.items = items
        resolved_settings = open_settings(repo, **settings)
        self._store_directory = resolve_store_directory(Path(repo or "."), resolved_settings.store).absolute()
        self._keys = [(case, finding.id if finding else "") for case, _, finding in items]
        saved = load_stored_labels(resolved_settings.model_copy(update={"store": self._store_directory}))
        stored_values = {(entry.case, entry.finding): entry.label for entry in saved if entry.finding}
        self._labels = {key: stored_values[key] for key in self._keys if key in stored_values}
        self._finding_count = len({key for key in self._keys if key[1]})
        self._undo_stack: list[tuple[int, int, LabelValue | None]] = []
        self.position = self._find_next_unlabelled(0) or 0

        self.buttons: dict[str, Any] = {
            value: self._create_button(value.capitalize(), partial(self.label_current_finding, value))
            for value in _LABEL_VALUES
        }
        self.buttons |= {
            "previous": self._create_button("Previous", lambda: self.show_item(self.position - 1)),
            "next": self._create_button("Next", lambda: self.show_item(self.position + 1)),
            "undo": self._create_button("Undo", self.undo_last_label),
        }
        self.verdicts = widgets.Checkbox(
            description="Show the verdict", indent=False, layout={"width": "auto"}
        )
        self.verdicts.observe(lambda _: self.show_item(self.position), "value")
        self.page, self.status = widgets.HTML(), widgets.HTML()
        self.form = _MissedDefectForm(
            self._create_button(
                "Save the missed defect", lambda: self.add_missed_defect(**self.form.read_defect_fields())
            )
        )
        self.accordion = widgets.Accordion([self.form.widget], titles=["Add a defect that was missed"])
        self.accordion.observe(lambda _: self.show_item(self.position), "selected_index")
        controls = widgets.HBox([*self.buttons.values(), self.verdicts], layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([controls, self.status, self.page, self.accordion])
        if items:
            self.show_item(self.position)
        else:
            self.widget = widgets.HTML(note("There is nothing to label.").html)

    def show_item(self, position: int, message: str = "") -> None:
        """Display the item at `position`."""
        self.position = position = min(max(position, 0), len(self.items) - 1)
        case, run, finding = self.items[position]
        value = self._labels.get(self._keys[position])
        for name in _LABEL_VALUES:
            self.buttons[name].disabled = finding is None
            self.buttons[name].button_style = "primary" if name == value else ""
        self.buttons["previous"].disabled = position == 0
        self.buttons["next"].disabled = position == len(self.items) - 1
        self.buttons["undo"].disabled = not self._undo_stack
        counts = Counter(self._labels.values())
        count_text = ", ".join(f"{counts[name]:,} {name}" for name in _LABEL_VALUES)
        self.status.value = note(
            f"{len(self._labels):,} of {self._finding_count:,} labelled: {count_text}. {message}"
        ).html
        view = (
            render_finding_card(finding, value or "", blind=not self.verdicts.value)
            if finding
            else note("It has no finding. If it has a defect, add that below.")
        )
        self.page.value = stack(note(f"{position + 1:,} of {len(self.items):,}, in {run.target}"), view).html
        if self.accordion.selected_index is not None:
            self.form.show_case(case, run, finding.path if finding else None)

    def label_current_finding(self, value: LabelValue) -> None:
        """Save a label for the displayed finding, and move to the next unlabelled one."""
        case, _, finding = self.items[self.position]
        if finding is not None:
            self._save_label(Label.from_finding(finding, case, value))
            self._labels[self._keys[self.position]] = value
            following = self._find_next_unlabelled(self.position + 1)
            self.show_item(self.position if following is None else following, f"Saved as {value}.")

    def add_missed_defect(self, **defect: Any) -> None:
        """Save a missed defect for this case, from its `description`, `path`, `start` and `end`."""
        case = self.items[self.position][0]
        self._save_label(
            validate_input(Label, {"case": case, "label": "missed", **defect}, "The missed defect")
        )
        self.form.description.value = ""
        self.show_item(self.position, "Saved the missed defect.")

    def undo_last_label(self) -> None:
        """Undo this widget's latest label, leaving any that another notebook has saved since."""
        if not self._undo_stack:
            return
        number, position, before = self._undo_stack[-1]
        with Store(self._store_directory) as store:
            undone = LabelStore(store).undo_label(number)
        self._undo_stack.pop()
        if before is None:
            self._labels.pop(self._keys[position], None)
        else:
            self._labels[self._keys[position]] = before
        self.show_item(position, f"Took back '{undone.label}'." if undone else "")

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.widget._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Labeller of {format_count(self._finding_count, 'finding')}>"

    def _save_label(self, entry: Label) -> None:
        with Store(self._store_directory) as store:
            number = LabelStore(store).add_label(entry)
        self._undo_stack.append((number, self.position, self._labels.get(self._keys[self.position])))

    def _find_next_unlabelled(self, start: int) -> int | None:
        positions = (index % len(self._keys) for index in range(start, start + len(self._keys)))
        return next((i for i in positions if self._keys[i][1] and self._keys[i] not in self._labels), None)

    def _create_button(self, text: str, action: Callable[[], None]) -> Any:
        def handle_click(_: Any) -> None:
            try:
                action()
            # JupyterLab shows a callback's exception only in its log.
            except AnvilError as error:
                self.status.value = note(f"Not saved. {error}", "warning").html

        button = widgets.Button(description=text, layout={"width": "auto", "min_width": "6em"})
        button.on_click(handle_click)
        return button


class _MissedDefectForm:
    """A form for a missed defect, displayed with the reviewed text."""

    def __init__(self, save_button: Any) -> None:
        self.save_button, self._case = save_button, ""
        self._documents: dict[str, Any] = {}
        self.path = widgets.Dropdown(description="In", layout={"width": "50%"})
        self.lines = widgets.Text(description="Lines", placeholder="12, or 12-15; none for all of it")
        self.description = widgets.Textarea(
            description="Defect", placeholder="What is wrong?", layout={"width": "50%"}
        )
        self.severity = widgets.Dropdown(description="Severity", options=SEVERITIES, value="medium")
        self.text = widgets.HTML(layout={"max_height": "22em", "overflow": "auto"})
        self.path.observe(lambda _: self._show_text(), "value")
        rows = [widgets.HBox([self.path, self.lines]), widgets.HBox([self.description, self.severity])]
        self.widget = widgets.VBox([*rows, widgets.HBox([save_button]), self.text])

    def show_case(self, case: str, run: Run, path: str | None) -> None:
        if case != self._case:
            self._case, self._documents = case, dict(create_plan_from_run(run).subject.documents)
            self.path.options = list(self._documents)
            self.path.value = path if path in self._documents else next(iter(self._documents), None)
            self._show_text()

    def read_defect_fields(self) -> dict[str, Any]:
        defect = {
            "path": self.path.value,
            "description": self.description.value,
            "severity": self.severity.value,
        }
        if not (line_text := self.lines.value.strip()):
            return defect
        match = re.fullmatch(r"(\d{1,9})(?:\s*[-–]\s*(\d{1,9}))?", line_text)
        start, end = (int(match[1]), int(match[2] or match[1])) if match else (0, -1)
        document = self._documents.get(self.path.value)
        for side in ("new", "old"):
            if start and document and document.get_excerpt(side, start, end, 0):
                return defect | {"start": start, "end": end, "side": side}
        raise InputError("Lines: give a number from the text below, or a range such as 12-15.")

    def _show_text(self) -> None:
        if document := self._documents.get(self.path.value):
            lines = [
                SourceLine(number=r.display_number, mark=r.mark, text=r.text, quoted=False)
                for r in document.rows
            ]
            self.text.value = render_source(lines, document.path, _MAX_SOURCE_LINES).html
