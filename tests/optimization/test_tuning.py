import re
from pathlib import Path

import pytest

import anvil
from anvil.lab.tuning import report as tuning_report
from anvil.lab.tuning.session import Tuning
from anvil.lab.widgets.editor import Editor
from tests.support.benchmarks import make_case as mean_case
from tests.support.benchmarks import make_false_positive, make_true_positive
from tests.support.model_server import ErrorReply, build_verdicts, make_reviewer_script
from tests.support.repos import build_new_files_diff

MODEL = "openai-chat:scripted"
SQL = anvil.Rule(name="sql-nulls", match=("*.sql",), text="Comparing with NULL by = is never true.")


def make_overflow_case(number):
    path = f"query{number}.sql" if number % 2 else f"module{number}.py"
    defect = {"path": path, "start": 1, "end": 1, "description": "The total overflows."}
    diff = build_new_files_diff({path: f"broken_total({number})\nharmless_call({number})\n"})
    return {"id": f"case-{number}", "input": {"diff": diff}, "defects": [defect]}


def respond_to_request(request):
    """Report the defect in Python always and in SQL only with its rule. `cost` adds a false positive."""
    if request.is_verifier:
        return build_verdicts(request)
    path = re.search(r"## (\S+)", request.user)[1]
    reports = []
    if path.endswith(".py") or "- sql-nulls:" in request.system:
        reports.append(("broken_total", "The total overflows.", "boundaries"))
    if path.endswith(".py") and "- cost:" in request.system:
        reports.append(("harmless_call", "Slow.", "cost"))
    quoted = [
        (re.search(rf"{word}\(\d+\)", request.user)[0], message, rule) for word, message, rule in reports
    ]
    return {
        "findings": [
            {"path": path, "quote": q, "severity": "low", "message": m, "rule": r} for q, m, r in quoted
        ]
    }


@pytest.fixture
def data(server):
    server.script = respond_to_request
    return anvil.Dataset([make_overflow_case(number) for number in range(24)])


@pytest.fixture
def tuning(data):
    return Tuning(data, model=MODEL)


def get_case_ids_by_parity(tuning, odd):
    return {c.id for c in tuning.working.cases if int(c.id.removeprefix("case-")) % 2 == odd}


def test_rule_edit_requests_exactly_the_previewed_bundles(tuning, server):
    with pytest.raises(anvil.InputError, match="still the baseline"):
        tuning.run_held_out()
    tuning.measure_rules()
    server.requests.clear()
    tuning.edit_rule(SQL)
    preview = tuning.preview()
    assert not server.requests
    assert {case for case, _ in preview.affected_bundles} == get_case_ids_by_parity(tuning, odd=True)
    assert [line for line in preview.prompt_diff if line[0] in "+-"] == [f"+- sql-nulls: {SQL.text}"]
    trial = tuning.run()
    assert len(server.requests) == preview.cost.requests == 2 * len(preview.affected_bundles)
    assert preview.prompt in [
        f"{request.system[: preview.prompt.index(SQL.text) + len(SQL.text)]}\n\n{request.user}"
        for request in server.requests
    ]
    assert {(c.direction, c.is_correct, c.case) for c in trial.changes} == {
        ("gained", True, id) for id in get_case_ids_by_parity(tuning, True)
    }
    assert "is better than" in trial.sentence


def test_a_verifier_edit_costs_only_verification(tuning, server):
    tuning.edit_candidate(verify_prompt="Doubt each claim, and check it against the excerpt.")
    preview = tuning.preview()
    assert (preview.affected_bundles, preview.cost.requests) == ([], len(tuning.working))
    assert preview.prompt.startswith("Doubt each claim")


def test_each_rule_has_its_count_precision_tokens_and_effect(tuning):
    python = len(get_case_ids_by_parity(tuning, odd=False))
    rule_impact = {row["rule"]: row for row in tuning.measure_rules().to_dicts()}
    assert (rule_impact["boundaries"]["raised"], rule_impact["boundaries"]["precision"]) == (python, 1)
    assert (rule_impact["cost"]["raised"], rule_impact["cost"]["precision"]) == (python, 0)
    assert rule_impact["boundaries"]["f1_without"] < 0 < rule_impact["cost"]["f1_without"]
    assert rule_impact["python"]["raised"] == 0 < rule_impact["python"]["tokens"]
    tuning.remove_rule("cost")
    trial = tuning.run()
    assert trial.paired_differences["difference"][-1] == pytest.approx(rule_impact["cost"]["f1_without"])
    assert {(change.direction, change.is_correct) for change in trial.changes} == {("lost", False)}


def test_ablation_detects_defect_found_without_its_rule(data):
    pack_rules = {rule.name for rule in anvil.plan(input="").rules}
    lean = anvil.Variant("lean", without_rules=sorted(pack_rules - {"boundaries", "cost"}))
    tuning = Tuning(anvil.Dataset(data.cases[:10], variants={"lean": lean}), model=MODEL)
    rule_impact = dict(tuning.measure_rules(ablate=True).select("rule", "f1_without").rows())
    assert rule_impact["boundaries"] == 0 < rule_impact["cost"]


def test_baseline_name_is_not_parsed_as_an_ablation(data):
    variants = {"without cost": anvil.Variant("without cost")}
    impact = Tuning(anvil.Dataset(data.cases, variants=variants), model=MODEL).measure_rules()
    assert not impact["measured"].any() and impact.filter(rule="cost")["f1_without"][0] > 0


def test_held_out_cases_are_isolated_and_evaluate_one_candidate(tuning, data, server):
    def get_requested_case_ids():
        return {f"case-{n}" for request in server.requests for n in re.findall(r"total\((\d+)", request.user)}

    tuning.edit_rule(SQL)
    tuning.run(), tuning.measure_rules(), tuning_report.evaluate_held_out_cases(tuning, None)
    assert get_requested_case_ids() == {case.id for case in tuning.working.cases}
    first = tuning.run_held_out()
    assert set(first.results.cases) == {case.id for case in data.cases} - {c.id for c in tuning.working.cases}
    assert tuning.run_held_out().sentence == first.sentence
    for seed in (0, 1):
        with pytest.raises(anvil.InputError, match="already judged"):
            Tuning(data, model=MODEL, without_rules="cost", seed=seed).run_held_out()
    assert (
        "after 1 earlier look"
        in Tuning(data, model=MODEL, without_rules="cost").run_held_out(allow_reuse=True).sentence
    )


def test_failed_reviews_give_no_verdict(tuning, server):
    server.script = lambda request: (
        ErrorReply(400) if "sql-nulls" in request.system else respond_to_request(request)
    )
    tuning.edit_rule(SQL)
    assert "reviews failed" in tuning.run().sentence
    server.script = respond_to_request
    assert "is better" in tuning.run().sentence


def test_verifier_outage_is_not_reported_as_regression(tuning, server):
    tuning.edit_candidate(verify_prompt="Doubt each claim.")
    server.script = lambda request: (
        ErrorReply(400) if "Doubt each" in request.system else respond_to_request(request)
    )
    trial = tuning.run()
    assert trial.paired_differences["difference"][-1] < 0 and trial.paired_differences["differs"][-1]
    assert "cannot be told apart" in trial.sentence and "is worse" not in trial.sentence


def test_a_preview_marks_the_words_that_changed(tuning):
    rule = tuning.plan_first_case().rules_by_name["python"]
    tuning.edit_rule(rule.model_copy(update={"text": f"{rule.text} Mind <b>walruses."}))
    assert re.findall("<b>(.+?)</b>", tuning.preview().view.body.replace("<b></b>", "")) == [
        "Mind &lt;b&gt;walruses. "
    ]


@pytest.mark.parametrize("name", ["held_out", "seed", "repeats", "budget"])
def test_non_numeric_parameter_is_named_in_error(name):
    with pytest.raises(anvil.InputError, match=name):
        Tuning(**{name: "some"})


def test_edit_without_model_is_previewed_but_not_run():
    tuning = Tuning(without_rules="python")
    preview = tuning.preview()
    assert 0 < len(preview.affected_bundles) < preview.bundle_count and preview.cost.usd > 0
    assert "Set the parameter model" in tuning_report.evaluate_working_cases(tuning).reason


def test_editor_validates_runs_and_saves_usable_config(tuning):
    editor = Editor(tuning)
    assert "touches none" in editor.preview.value
    editor.text.value = "Review {{ nonsense }}."
    assert "nonsense" in editor.preview.value and tuning.candidate is tuning.baseline
    editor.text.value = "Review this {{ title }} with care."
    editor.part.value = "cost"
    editor.buttons["Remove this rule"].click()
    editor.part.value = "A new rule"
    editor.text.value = f'---\nname: sql-nulls\nmatch: "*.sql"\n---\n{SQL.text}'
    assert editor.part.value == "sql-nulls"
    editor.buttons["Run"].click()
    assert "Defects gained" in editor.result.value and "False alarms removed" in editor.result.value
    editor.buttons["Save to"].click()
    saved, plan = (
        anvil.plan(input=make_overflow_case(1)["input"], config="tuned/anvil.toml"),
        tuning.plan_first_case(),
    )
    assert (saved.prompts.hash, saved.rules) == (plan.prompts.hash, plan.rules)
    Path("tuned/prompts/review.md").write_text("Mine.")
    editor.buttons["Save to"].click()
    assert "nothing is overwritten" in editor.preview.value
    assert Path("tuned/prompts/review.md").read_text() == "Mine."


def test_listed_false_positives_equal_counted_ones(server):
    again = make_true_positive(
        0, quote="    pass\n    return total / len(values)", message="An empty list: zero division."
    )
    other = make_false_positive(0, message="Floats lose precision in a long sum.")

    def by_prompt(request):
        more = [again, other] if "Say it all." in request.system else []
        return make_reviewer_script(make_true_positive(0), make_false_positive(0), *more)(request)

    server.script = by_prompt
    tuning = Tuning(anvil.Dataset([mean_case(0, id=str(n)) for n in range(4)]), model=MODEL)
    tuning.edit_candidate(review_prompt="Say it all.")
    trial = tuning.run()
    before, after = (
        trial.results.select(name).totals()["fp"][0] for name in (trial.baseline, trial.candidate)
    )
    assert trial.results.findings["right"].sum() == 3 * len(tuning.working)
    assert [(c.direction, c.is_correct) for c in trial.changes] == [("gained", False)] * (after - before)
    assert after - before == 2 * len(tuning.working)
