"""What the `loop` notebook computes, on loops whose answers are known."""

import subprocess
import sys

import pytest

import anvil
from anvil.lab.charts.loop import plot_contributions, plot_cost_curves, plot_findings_by_round
from anvil.lab.loops import example_project, select_loops
from anvil.lab.widgets.loop import build_loop_subset_widget
from anvil.reporting import loop_frames as frames
from anvil.reporting import loop_metrics as metrics
from tests.support.loops import MODEL, VERIFY_COMMAND, create_project, run_fix_loop
from tests.support.model_server import ErrorReply, build_verdicts
from tests.support.repos import build_new_files_diff

MESSAGES = ["Overflow.", "Leak.", "Race.", "Crash.", "Hang.", "Typo."]


def run_scripted_loop(server, script, args="", name="a.py", **options):
    """Run a read-only loop in which model `m` reports the defects with indices `script[m][round]`."""
    turns = {model: iter(each) for model, each in script.items()}

    def build_reply(request):
        if request.is_verifier:
            return build_verdicts(request)
        defects = [(f"value_{n} = {n}", MESSAGES[n]) for n in next(turns[request.model])]
        return {
            "findings": [{"path": name, "quote": q, "severity": "high", "message": m} for q, m in defects]
        }

    server.script = build_reply
    change = build_new_files_diff({name: "".join(f"value_{n} = {n}\n" for n in range(len(MESSAGES)))})
    models, count = [f"openai-chat:{model}" for model in script], len(next(iter(script.values())))
    return anvil.loop(args, input=change, model=models, agents=len(models), rounds=count, **options)


@pytest.fixture
def three_reviewer_run(server):
    return run_scripted_loop(server, {"a": [[0, 1], [0]], "b": [[0], [1, 3]], "c": [[0, 2], []]})


def test_example_loop_fixes_its_project(tmp_path):
    model = example_project(repo := tmp_path / "lending")
    run = anvil.loop("4 agents", preset="engine", repo=repo, model=model, verify_cmd=VERIFY_COMMAND)
    assert (run.status, run.loop.ending, len(run.loop.applied)) == ("complete", "converged", 5)
    transitions = run.frame("rounds").select("opened", "reopened", "fixed", "standing").rows()
    assert transitions == [(7, 0, 7, 0), (0, 1, 1, 0), (0, 0, 0, 0)]
    assert sum(run.frame("rounds")["requests"]) == run.worth.requests
    # A finding's recurrence is a separate detection, credited to the reviewers that reported it again.
    assert metrics.compute_contributions(run.loop).select("catches", "alone").rows() == [
        (6, 2),
        (4, 1),
        (1, 1),
        (1, 0),
    ]
    round_trip = (
        "import datetime as d, loans, shelf; x = [loans.Loan('m', 'A, B', d.date.min)]; shelf.save('f', x)"
    )
    subprocess.run(
        [sys.executable, "-S", "-c", f"{round_trip}; assert shelf.load('f') == x"], cwd=repo, check=True
    )
    with pytest.raises(anvil.InputError, match="exists already"):
        example_project(repo)


def test_unique_detections_and_marginal_gains(three_reviewer_run):
    loop = three_reviewer_run.loop
    assert metrics.compute_contributions(loop).select("catches", "alone").rows() == [(2, 0), (3, 1), (2, 1)]
    assert [row["catches"] for row in metrics.compute_round_curve(loop)] == [3, 4]
    ensembles = [(row["worst"], row["catches"], row["best"]) for row in metrics.compute_ensemble_curve(loop)]
    assert ensembles == [(2, pytest.approx(7 / 3), 3), (3, pytest.approx(10 / 3), 4), (4, 4, 4)]
    steps = metrics.compute_marginal_gains([loop])
    assert steps["catches"].to_list() == pytest.approx([3, 1, 7 / 3, 1, 2 / 3])
    assert (
        steps["tokens"][:2].sum() == frames.get_cost_values(three_reviewer_run.worth)["tokens"]
        and steps["low"].null_count() == 5
    )
    assert "not enough data" in metrics.format_conclusion([loop])


def test_two_reviewers_who_share_a_lens_count_as_one_by_lens(server):
    loop = run_scripted_loop(server, {"a": [[0]], "b": [[]], "c": [[]], "d": [[]], "e": [[0]]}).loop
    assert metrics.compute_contributions(loop)["alone"].sum() == 0
    assert metrics.compute_contributions(loop, "lens").filter(alone=1)["lens"].to_list() == ["correctness"]
    assert "lens" in metrics.render_contribution_tables(loop).text


def test_loops_are_pooled_with_an_interval_and_a_rerun_counts_once(repo, server):
    run_fix_loop(create_project(repo), store=".anvil")
    for number, late in enumerate([[], [1], [1], [1, 2], [1]]):
        run_scripted_loop(server, {"a": [[0], late]}, name=f"m{number}.py")
    run_scripted_loop(server, {"a": [[0], []]}, name="m0.py")
    loops = select_loops("all")
    assert len(loops.loops) == 5 and "Left out: 2 loops" in loops.render_overview().text
    row = metrics.compute_marginal_gains(loops.loops).filter(step="1 to 2 rounds").row(0, named=True)
    # The gains are 0, 1, 1, 2 and 1, whose standard error is 0.316. t at 4 degrees of freedom is 2.776.
    assert (row["low"], row["catches"], row["high"]) == pytest.approx((0.122, 1, 1.878), abs=0.001)
    assert (
        "(95% interval 0.12 to 1.9)" in (conclusion := metrics.format_conclusion(loops.loops))
        and "not enough" not in conclusion
    )


def test_the_widget_lists_what_a_smaller_loop_misses(three_reviewer_run):
    choices, reviewers, output = build_loop_subset_widget([three_reviewer_run.loop]).children
    assert "4 of 4 catches" in output.value
    reviewers.children[2].value = False
    assert "3 of 4 catches" in output.value and "Race." in output.value
    choices.children[1].value = 1
    assert "2 of 4 catches" in output.value and "Crash." in output.value


def test_a_loop_comes_from_the_store_a_file_or_a_new_run(three_reviewer_run, repo, server, tmp_path):
    (saved := tmp_path / "loop.json").write_text(three_reviewer_run.to_json())
    assert (
        select_loops(three_reviewer_run.id[:8]).loops
        == select_loops(saved).loops
        == select_loops([saved, "latest"]).loops
        == [three_reviewer_run.loop]
    )
    server.script = lambda request: {"findings": []}
    clean = select_loops(repo=create_project(repo), model=MODEL, args="2 rounds").latest
    assert not clean.parameters.applies_fixes and "0 findings held" in metrics.format_conclusion([clean])
    assert [chart(clean).to_dict()["title"] for chart in (plot_findings_by_round, plot_contributions)] == [
        "No finding was opened; none stood at the end",
        "0 of 0 catches came from one reviewer alone",
    ]
    assert plot_cost_curves(clean).to_dict()["hconcat"][0]["title"]["text"] == "No round caught anything"


def test_invalid_loop_selection_is_rejected(repo, server, tmp_path):
    (other := tmp_path / "review.json").write_text("{}")
    server.script = lambda request: ErrorReply(400)
    for message, arguments in {
        "has no loop": {"repo": create_project(repo)},
        "not a loop": {"run": other},
        "not run again": {"run": "latest", "model": MODEL},
        "pinned": {"repo": repo, "model": MODEL, "args": "commit_mode: per_fix"},
        "name one": {"repo": repo, "target": "HEAD"},
        "Every reviewer failed": {"repo": repo, "model": MODEL},
        "no stored loops match": {"repo": repo, "run": "zz"},
    }.items():
        with pytest.raises(anvil.InputError, match=message):
            select_loops(**arguments)
