"""The probe on every pack, on a user's input, and as a regression check."""

import json
from pathlib import Path
from random import Random

import pytest

import anvil
from anvil.lab.widgets.probe import build_trial_browser
from tests.support.packs import (
    DOMAINS,
    USER_PACK_ID,
    create_user_pack,
    generate_payload,
    make_anchorer_source,
    replace_in_file,
)
from tests.support.samples import DIFF


def test_every_pack_anchors_every_true_claim_and_no_false_one(cli):
    result = cli("probe", "--format", "json")
    assert result.status == 0
    modes = ("M1", "M2", "M3", "full")
    assert [(row["domain"], row["mode"]) for row in result.json] == [(d, m) for d in DOMAINS for m in modes]
    for row in result.json:
        assert min(row["positives"], row["negatives"]) >= 5
        assert row["false_anchors"] == 0
        assert row["anchored"] == row["positives"] or row["mode"] == "M1"
        assert len(row["refusals"]) == row["positives"] + row["negatives"] - row["anchored"]
        assert all(refusal["reason"] for refusal in row["refusals"])
        assert {r["tier"] for r in row["refusals"] if r["truth"] == "true"} <= {"no-documents"}
    assert not Path(".anvil").exists()


@pytest.mark.parametrize("domain", DOMAINS)
def test_every_pack_passes_on_generated_inputs(domain):
    for seed in range(6):
        result = anvil.probe(input=generate_payload(domain, Random(seed)), domain=domain, seed=seed)
        assert result.passed, repr(result)


def test_a_commit_is_probed_with_the_users_gate(cli, repo):
    repo.commit({"README.md": "A first commit.\n"})
    repo.commit({"app.py": "total = price * quantity\n", "notes.txt": "Kept out of the review.\n"})
    assert cli("probe", "HEAD", "--repo", repo).status == 0
    claims = anvil.probe("HEAD", repo=repo, exclude="*.txt").claims().filter(mode="full")
    assert claims.filter(path="notes.txt").select("kind", "outcome").rows() == [("excluded text", "refused")]


def test_lines_outside_the_diff_anchor_although_they_repeat_those_inside(repo):
    same = "".join(f"def step_{n}():\n    self.accessed = True\n" for n in range(20))
    repo.commit({"app.py": "    self.accessed = True\n" * 12 + same})
    repo.commit({"app.py": same})
    for seed in range(5):
        result = anvil.probe("HEAD", repo=repo, seed=seed)
        assert result.passed, repr(result)
        assert result.kinds().filter(kind="quote outside the diff")["full"].item() > 0
    (anchor,) = anvil.anchor(
        "HEAD", repo=repo, findings=[{"path": "app.py", "quote": "self.accessed", "line": 10}]
    )
    assert (anchor.side, anchor.start) == ("new", 10)


def test_each_domain_that_is_named_is_probed(cli):
    result = cli("probe", "--domain", "ux-review", "--domain", "tech-doc, code-review", "--format", "json")
    assert [row["domain"] for row in result.json[::4]] == ["ux-review", "tech-doc", "code-review"]


def test_seed_determines_the_sample():
    payload = generate_payload("code-review", Random(0))
    one, same, other = (anvil.probe(input=payload, seed=seed, per_kind=3).trials for seed in (1, 1, 2))
    assert one == same != other


def test_secrets_are_masked_in_claims():
    key = "ghp_" + "a1B2" * 9
    result = anvil.probe(input=DIFF.replace("len(values)", f"count(values, '{key}')"))
    assert "[MASKED-" in str(result.claims()["quote"].to_list())
    assert key not in str(result.trials)


def test_a_regression_fails_and_a_known_gap_does_not(cli):
    directory = create_user_pack(make_anchorer_source("return anchor_claim(claim, subject)"))
    probe = ("probe", "--packs", directory, "--domain", USER_PACK_ID)
    assert cli(*probe, "--save", "good.json").status == 0
    replace_in_file(
        directory / "work_items.py", "(claim, subject)\n", "(claim, replace(subject, convention=None))\n"
    )
    result = cli(*probe, "--baseline", "good.json", "--save", "gap.json")
    assert result.status == 3
    assert f"Regression: {USER_PACK_ID} M2: 3 of 5 anchored, down from 5 of 5." in result.out
    assert [cli(*probe, *more).status for more in ((), ("--baseline", "gap.json"))] == [3, 0]
    replace_in_file(directory / "work_items.py", "def anchor(", "def anchor((")
    assert f"{USER_PACK_ID}: failed to load." in cli(*probe, "--baseline", "gap.json", "--format", "json").err


def test_fixed_claim_does_not_hide_a_newly_failing_claim():
    refuses = "if claim.quote == 'importer faster': return Anchor.refused('no-match', 'no')"
    directory = create_user_pack(make_anchorer_source(refuses, "return anchor_claim(claim, subject)"))
    before = anvil.probe(domain=USER_PACK_ID, packs=directory)
    replace_in_file(directory / "work_items.py", "'importer faster'", "'Restore it on the standby.'")
    after = anvil.probe(domain=USER_PACK_ID, packs=directory, baseline=before)
    assert after.frame().equals(before.frame())
    assert after.regressions == [f"{USER_PACK_ID} M2, M3, full: 1 claim went wrong that did not before."]


def test_removed_pack_is_a_regression():
    before = anvil.probe(packs=create_user_pack())
    assert anvil.probe(baseline=before).regressions == [f"{USER_PACK_ID}: it is no longer there."]
    assert anvil.probe(domain="code-review", baseline=before).passed
    assert anvil.probe(input=DIFF, baseline=before).passed


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--domain", "code-reveiw"), "Did you mean 'code-review'?"),
        (("--baseline", "absent.json"), "absent.json"),
        (("--baseline", "empty.json"), "not a probe's result"),
        (("--baseline", "odd.json"), "odd.json: row 1: mode"),
        (("--input", "odd.json", "--domain", "ux-review"), "odd.json"),
        (("--input", "odd.json", "--domain", "ux-review,tech-doc"), "one domain"),
        (("--per-kind", "0"), "per_kind"),
        (("--input", "a.diff", "--exclude", "[z-a].py"), "[z-a].py: bad character range"),
    ],
)
def test_invalid_input_is_named_in_the_error(cli, arguments, expected_message):
    Path("a.diff").write_text(DIFF)
    Path("empty.json").write_text("[]")
    Path("odd.json").write_text(json.dumps([{"domain": "code-review"}]))
    result = cli("probe", *arguments)
    assert (result.status, result.out) == (2, "")
    assert expected_message in result.err


def test_the_chart_and_the_widget_show_the_gap():
    directory = create_user_pack(make_anchorer_source("return Anchor.refused('no-match', '<b>never</b>')"))
    result = anvil.probe(domain=["code-review", USER_PACK_ID], packs=directory)
    assert f"{USER_PACK_ID} (wrong refusals)" in result.chart().to_json()
    assert 'item/W-2 "importer faster"' in repr(result.render_failures())
    controls, page, output = build_trial_browser(result).children
    assert ("&lt;b&gt;never" in output.value, page.max) == (True, 2)
    controls.children[0].value = "code-review"
    assert "never" not in output.value
    before, page.value = output.value, 2
    assert output.value != before
