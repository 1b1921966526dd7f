"""The comparisons behind the `tiers` notebook."""

import pytest

import anvil
from anvil.lab.charts.theme import render_static_chart
from anvil.lab.charts.tiers import plot_line_drift, plot_reviewer_outcomes, plot_transition_matrices
from anvil.lab.probing.tiers import tiers
from anvil.lab.widgets.tiers import (
    build_reviewer_browser,
    build_strategy_browser,
    render_reviewer_examples,
    render_strategy_examples,
)
from tests.support.packs import USER_PACK_ID, create_user_pack
from tests.support.repos import build_new_files_diff

SOURCE = """\
def total(items):
    subtotal = sum(item.price for item in items)
    check(subtotal)
    tax = subtotal * RATE
    check(subtotal)
    return "<b>" + subtotal + tax
"""
DIFF = build_new_files_diff({"cart.py": SOURCE})
FAILURES = {
    "several copies": {"quote": "check(subtotal)"},
    "changed spacing": {"quote": "tax = subtotal*RATE"},
    "lines left out": {"quote": "def total(items):\ntax = subtotal * RATE"},
    "partly reworded": {"quote": "def total(items):\nsubtotal = sum(prices)"},
    "reworded": {"quote": "<script>the tax is added twice"},
    "unknown path": {"path": "basket.py", "quote": "tax = 0"},
    "false locator": {"quote": "tax = subtotal * RATE", "locator": {"startLine": 1}},
}


def submit_claims(reviewer, claims):
    findings = [{"path": "cart.py", "severity": "low", "message": "Wrong.", **claim} for claim in claims]
    return anvil.submit(input=DIFF, findings=findings, reviewer=reviewer)


@pytest.fixture
def result():
    submit_claims("sloppy", FAILURES.values())
    submit_claims("drifting", [{"quote": "tax = subtotal * RATE", "line": line} for line in (4, 6, 1, 24)])
    return tiers(input=DIFF, runs="all")


def test_each_failure_reason_is_classified(result):
    assert [comparison.failure_reason for comparison in result.by_reviewer["sloppy"]] == list(FAILURES)


def test_drift_is_measured_for_each_reviewer(result):
    rows = result.reviewers.select("reviewer", "anchored", "hints_exact", "median_drift", "largest_drift")
    assert sorted(rows.rows()) == [("drifting", 1.0, 0.25, 3.0, 20), ("sloppy", 0.0, None, None, None)]
    assert "7 failed to anchor, and 3 of 4 line hints missed the quote" in result.sentence


def test_the_normalisers_anchor_what_the_default_refuses_and_miss_parts_of_lines(result):
    def get_claim_kinds(cell):
        return {
            comparison.labelled.kind
            for comparison in result.group_by_tier_pair("whitespace-only")[cell]
            if comparison.labelled
        }

    assert get_claim_kinds(("no-match", "recomputed-unique")) == {"joined words"}
    assert get_claim_kinds(("recomputed-unique", "no-match")) == {"part of a line", "line as shown"}
    assert (
        result.get_disagreement_counts("full")["false_anchors"]
        == 0
        < result.get_disagreement_counts("whitespace-only")["false_anchors"]
    )
    assert result.count_transitions("whitespace-only")["claims"].sum() == len(result.comparisons)


def test_modes_and_the_generic_fallback_disagree_about_locators():
    result = tiers(domain=USER_PACK_ID, packs=create_user_pack(), runs=[])
    assert all(
        comparison.claim.locator
        for comparison in result.group_by_tier_pair("M1")["declared-locator", "no-documents"]
    )
    assert (
        result.get_disagreement_counts("M2")["differ"] == result.get_disagreement_counts("M3")["differ"] == 0
    )
    assert {("no-match", "relocated-unique"), ("declared-locator", "no-excerpt")} < set(
        result.group_by_tier_pair("generic ladder")
    )
    assert "no reviewer's claim" in repr(plot_reviewer_outcomes(result))
    assert "There is no claim" in build_reviewer_browser(result).children[-1].value


def test_widgets_show_the_selected_claim_with_its_source(result):
    choices, group, position, card = build_reviewer_browser(result).children
    choices.children[0].value = "drifting"
    assert (group.value, position.max) == ("line hint is off (3)", 3)
    position.value = 3
    assert "cart.py, line 6" in card.value
    choices.children[0].value = "sloppy"
    group.value = "reworded (1)"
    assert "&lt;script&gt;the tax" in card.value
    assert "RATE" in card.value
    choices, group, position, card = build_strategy_browser(result, "normalisers").children
    choices.children[1].value = "M2"
    assert all(label.split()[0] == label.split()[2] for label in group.options)


def test_static_views_show_examples_and_chart_titles(result):
    assert "no-match → recomputed-unique" in render_strategy_examples(result, "normalisers").html
    assert "lines left out (1)" in render_reviewer_examples(result).html
    titles = [
        repr(render_static_chart(chart))
        for chart in (
            plot_transition_matrices(result, "ladder"),
            plot_reviewer_outcomes(result),
            plot_line_drift(result),
        )
    ]
    assert titles[1:] == [
        "Chart: sloppy loses most: 7 of 7 claims",
        "Chart: 3 of 4 line hints missed the quote",
    ]


def test_an_empty_store_is_not_a_clean_result():
    with pytest.raises(anvil.InputError, match="is empty"):
        tiers(input=DIFF, runs="all")


def test_the_default_compares_the_bundled_reviewers():
    result = tiers(domain="user-feedback")
    assert set(result.by_reviewer) == {"default", "bare", "exhaustive"}
    assert {comparison.context.pack.id for comparison in result.comparisons} == {"user-feedback"}
    assert (result.reviewers["at_least"] < result.reviewers["anchored"]).all()


def test_a_users_data_is_not_mixed_with_the_bundled():
    assert {comparison.input for comparison in tiers(input=DIFF).comparisons} == {"input"}
    for reviewer in ("one", "two"):
        submit_claims(reviewer, [{"quote": "subtotal * RATE"}])
    result = tiers(runs="all")
    assert len(result.comparisons) == len(tiers(input=DIFF).comparisons) + 2
    assert [
        result.get_disagreement_counts(strategy)["findings_lost"] for strategy in ("M1", "whitespace-only")
    ] == [0, 2]


def test_a_stored_anchor_outside_the_diff_is_no_failure(repo):
    repo.commit({"cart.py": SOURCE + "\n" * 9})
    repo.commit({"cart.py": SOURCE + "\n" * 9 + "RATE = compute_rate()\n"})
    finding = {"path": "cart.py", "quote": "tax = subtotal * RATE", "line": 4, "message": "Wrong."}
    anvil.submit("HEAD", repo=repo, findings=[{**finding, "severity": "low"}], reviewer="reader")
    (comparison,) = tiers(repo=repo, runs="latest").by_reviewer["reader"]
    assert (comparison.failure_reason, comparison.anchors["full"].start) == (None, 4)
