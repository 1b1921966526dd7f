import pytest

import anvil
from anvil.datasets.from_labels import load_stored_labels
from anvil.engine.settings import Settings
from anvil.lab.widgets.labelling import Labeller
from tests.support.repos import build_new_files_diff
from tests.support.reviews import DIFF, run_scripted_review


def load_saved_labels():
    return [(label.finding, label.label) for label in load_stored_labels(Settings())]


@pytest.fixture
def run(server):
    return run_scripted_review(server)


def test_each_label_is_stored_immediately_and_new_widget_resumes(run):
    widget = anvil.label(run)
    for number, word in enumerate(("right", "wrong", "unsure")):
        widget.buttons[word].click()
        assert load_saved_labels()[number:] == [(run.findings[number].id, word)]
    reopened = anvil.label(run)
    assert reopened.position == 3
    assert "3 of 5 labelled: 1 right, 1 wrong, 1 unsure" in reopened.status.value


def test_undo_restores_previous_label_and_keeps_other_widgets_labels(run):
    mine, other = anvil.label(run), anvil.label(run)
    for button in ("right", "previous", "wrong"):
        mine.buttons[button].click()
    other.show_item(4)
    other.buttons["unsure"].click()
    mine.buttons["undo"].click()
    assert load_saved_labels() == [(run.findings[0].id, "right"), (run.findings[4].id, "unsure")]
    assert (mine.position, mine.buttons["right"].button_style) == (0, "primary")
    mine.buttons["undo"].click()
    assert load_saved_labels() == [(run.findings[4].id, "unsure")]
    assert mine.buttons["undo"].disabled


def test_verdict_is_hidden_by_default(run):
    widget = Labeller([("case", run, next(f for f in run.findings if f.verdict == "refuted"))])
    assert "log" in widget.page.value and "Traced." not in widget.page.value
    widget.verdicts.value = True
    assert "Traced." in widget.page.value


def test_a_missed_defect_is_checked_saved_and_counted_as_a_miss():
    widget = anvil.label(anvil.review(input=build_new_files_diff({"a.py": "x = 1\ny = x / 0\n"})))
    widget.accordion.selected_index = 0
    for lines, description, hint in (
        ("2", " ", "say what"),
        ("90", "Zero.", "Lines:"),
        ("2-1", "Zero.", "Lines:"),
    ):
        widget.form.lines.value, widget.form.description.value = lines, description
        widget.form.save_button.click()
        assert hint in widget.status.value and not load_saved_labels()
    widget.form.lines.value = "2"
    widget.form.save_button.click()
    (label,) = load_stored_labels(Settings())
    assert (label.label, label.path, label.start, label.end) == ("missed", "a.py", 2, 2)
    assert anvil.experiment("labels").totals()["fn"].to_list() == [1]


def test_default_lists_each_stored_finding_once_newest_first(server):
    with pytest.raises(anvil.InputError, match="no review to label"):
        anvil.label()
    first = run_scripted_review(server)
    clean = anvil.review(input=build_new_files_diff({"a.py": "x = 1\n"}))
    again = run_scripted_review(server, orientation="recall-first")
    anvil.review(input=DIFF)
    widget = anvil.label()
    displayed = [(run.id, finding and finding.id) for _, run, finding in widget.items]
    assert displayed == [*((again.id, finding.id) for finding in first.findings), (clean.id, None)]
    widget.buttons["right"].click()
    assert anvil.label(first.id).position == 1
    with pytest.raises(anvil.InputError, match=r"label\(\*runs\)"):
        anvil.label([first, clean])
