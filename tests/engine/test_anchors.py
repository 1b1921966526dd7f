"""The matcher and its tiers, through `anvil.anchor`."""

import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anvil
from tests.support.repos import build_new_files_diff

DIFF = """\
diff --git a/old/app.py b/app.py
rename from old/app.py
rename to app.py
--- a/old/app.py
+++ b/app.py
@@ -10,7 +10,13 @@ def total(items):
     count = len(items)
-    limit = fetch_limit(user)
+    limit = -1 + offset
+
+    if count != limit:
+        return None
+    label = "a b"
+    rate = base * 1.5
     for item in items:
         if item.skip:
             return None
+    合计 = 计算总额并四舍五入(items)
     ...
     return count
@@ -40,2 +46,2 @@
-    close(handle)
+    release(handle)
     log.info("done")
""" + build_new_files_diff(
    {
        "theme.css": ":root {\n  --focus-ring: blue;\n}\n",
        "list.yml": "- item\n- other_item\nshared_line = 1\n",
    }
    | {"third.py": "shared_line = 1\nonly_here(value)\n", "tight.py": "def stub():\n    ...\n"}
)


def anchor_quote(quote, path="app.py", diff=DIFF, **claim_fields):
    return anvil.anchor(input=diff, findings=[{"path": path, "quote": quote, **claim_fields}])[0]


@pytest.mark.parametrize(
    ("quote", "lines"),
    [
        ("count = len(items)", (10, 10)),
        ("\t\tlimit = -1 + offset  \r\n", (11, 11)),
        ("limit = -1 + offset\nif count != limit:", (11, 13)),
        ("count != limit", (13, 13)),
        ("-1 + offset\n\n\n  if count", (11, 13)),
        ("if count != limit:\n...\nrate = base * 1.5", (13, 16)),
        ("if count != limit:\n    # ...\n  for item in items:", (13, 17)),
        ("if count != limit: … for item in", (13, 17)),
        ("+    rate = base * 1.5", (16, 16)),
        ("16 +    rate = base * 1.5\n17      for item in items:", (16, 17)),
        ("16: rate = base * 1.5", (16, 16)),
        ("13 +    if count != limit:\n...\n16 +    rate = base * 1.5", (13, 16)),
        ("-    close(handle)\n+    release(handle)", (46, 46)),
        ("四舍五入", (20, 20)),
        ("...\nreturn count", (21, 22)),
    ],
)
def test_each_quoting_style_anchors_at_the_expected_lines(quote, lines):
    anchor = anchor_quote(quote)
    assert (anchor.tier, anchor.side, anchor.start, anchor.end) == ("recomputed-unique", "new", *lines)


@pytest.mark.parametrize(
    "quote",
    [
        'label = "ab"',
        'label = "a  b"',
        "limit = 1 + offset",
        "1 + offset",
        "rate = base * 1",
        "if count == limit:",
        "= limit:\nreturn None",
        "ount = len(items)",
        "COUNT = len(items)",
        "offset",
        "-    rate = base * 1.5",
        "+    count = len(items)",
        "99 +    rate = base * 1.5",
        "rate = base * 1.5\n...\nif count != limit:",
        "count = len(items)\nif count != limit:",
        "return count\nrelease(handle)",
        "return count\n...\nrelease(handle)",
        "if count != limit:\n...\nreturn total",
    ],
)
def test_an_altered_quote_does_not_anchor(quote):
    assert anchor_quote(quote).tier == "no-match"


def test_an_ellipsis_skips_a_limited_number_of_lines():
    text = "\n".join(["begin_work()", *(f"step({n})" for n in range(60)), "finish_work()"])
    diff = build_new_files_diff({"app.py": text})
    assert anchor_quote("begin_work()\n...\nstep(30)", diff=diff).end == 32
    assert anchor_quote("begin_work()\n...\nfinish_work()", diff=diff).tier == "no-match"


def test_a_line_that_begins_like_a_diff_marker_matches_as_written():
    assert anchor_quote("--focus-ring: blue;", "theme.css").start == 2
    assert anchor_quote("+  --focus-ring: blue;", "theme.css").start == 2
    assert anchor_quote("- item", "list.yml").start == 1
    assert (
        anchor_quote("7  - item", "a.yml", "--- a/a.yml\n+++ b/a.yml\n@@ -7 +7,2 @@\n - item\n+- new\n").start
        == 7
    )
    assert not anchor_quote("-focus-ring: blue;", "theme.css").anchored


def test_only_a_correct_line_hint_selects_among_occurrences():
    assert (anchor_quote("return None", line=19).tier, anchor_quote("return None", line=19).start) == (
        "declared-locator",
        19,
    )
    for hint in (None, 15, 400):
        anchor = anchor_quote("return None", line=hint)
        assert (anchor.tier, anchor.ambiguous_in) == ("relocation-ambiguous", ("app.py:14", "app.py:19"))


def test_a_unique_quote_ignores_a_wrong_hint_and_records_the_drift():
    anchor = anchor_quote("rate = base * 1.5", line=19)
    assert (anchor.start, anchor.drift, anchor.changed) == (16, 3, True)
    assert anchor_quote("for item in items:").changed is False


def test_a_deleted_line_has_its_old_number():
    for quote in ("close(handle)", "-    close(handle)", "40 -    close(handle)"):
        anchor = anchor_quote(quote)
        assert (anchor.side, anchor.start, anchor.changed) == ("old", 40, True)


def test_a_quote_relocates_only_if_exactly_one_file_contains_it():
    moved = anchor_quote("only_here(value)")
    assert (moved.tier, moved.path, moved.start) == ("relocated-unique", "third.py", 2)
    assert anchor_quote("shared_line = 1", line=1).ambiguous_in == ("list.yml:3", "third.py:1")
    assert anchor_quote("count = len(items)", "old/app.py").path == "app.py"


def test_an_excluded_file_anchors_nothing():
    claim = {"path": "third.py", "quote": "only_here(value)"}
    assert not anvil.anchor(input=DIFF, findings=[claim], exclude="third.py")[0].anchored


def test_each_refusal_has_its_tier_and_a_malformed_finding_keeps_its_index():
    claims = [{"path": "app.py"}, {"path": "app.py", "quote": " \n"}, {"quote": 3}]
    claims += [{"path": "app.py", "locator": {"fact": "cycle"}}, {"path": "app.py", "quote": "return count"}]
    tiers = [anchor.tier for anchor in anvil.anchor(input=DIFF, findings=claims)]
    assert tiers == ["no-excerpt", "empty-excerpt", "no-excerpt", "kind-mismatch", "recomputed-unique"]
    assert anchor_quote("return count", diff="").tier == "no-documents"


WORDS = ["x", "total", "-1", "1", "+", "-", "--a", "...", "(", ")", "return", "值", "#", "12", '"a b"', "="]
line_strategy = st.builds(
    lambda indent, words: " " * indent + " ".join(words),
    st.sampled_from([0, 2, 4]),
    st.lists(st.sampled_from(WORDS), max_size=4),
)
file_strategy = st.lists(line_strategy, min_size=1, max_size=25)


def make_diff_with_lines(before, after):
    """Return a diff, and each of its lines as (side, number, text), computed independently of anvil."""
    diff = "\n".join(difflib.unified_diff(before, after, "a/f.txt", "b/f.txt", lineterm="", n=100)) + "\n"
    diff_lines = [("new", number, text) for number, text in enumerate(after, 1)]
    for kind, start, end, _, _ in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind in ("replace", "delete"):
            diff_lines += [("old", index + 1, before[index]) for index in range(start, end)]
    return diff, [line for line in diff_lines if line[2].strip() and before != after]


@given(file_strategy, file_strategy)
def test_a_verbatim_line_with_a_correct_hint_anchors_at_that_line(before, after):
    diff, diff_lines = make_diff_with_lines(before, after)
    claims = [
        {"path": "f.txt", "quote": text, "line": number, "side": side} for side, number, text in diff_lines
    ]
    anchors = anvil.anchor(input=diff, findings=claims)
    assert [(a.side, a.start) for a in anchors] == [(side, number) for side, number, _ in diff_lines]


@given(file_strategy, file_strategy, st.integers(1, 3))
def test_a_reindented_quote_without_a_hint_is_correct_or_ambiguous(before, after, length):
    diff, diff_lines = make_diff_with_lines(before, after)
    new = [line for line in diff_lines if line[0] == "new"]
    runs = [new[start : start + length] for start in range(len(new))]
    claims = [{"path": "f.txt", "quote": "\n".join(f"\t{text.strip()}" for *_, text in run)} for run in runs]
    for run, anchor in zip(runs, anvil.anchor(input=diff, findings=claims), strict=True):
        if anchor.anchored:
            assert (anchor.start, anchor.end) == (run[0][1], run[-1][1])
        else:
            assert f"f.txt:{run[0][1]}" in anchor.ambiguous_in


@given(file_strategy, file_strategy, st.integers(0, 40))
def test_a_quote_with_an_inserted_character_never_anchors(before, after, position):
    diff, diff_lines = make_diff_with_lines(before, after)
    claims = [
        {"path": "f.txt", "quote": text[:position] + "q" + text[position:], "line": number, "side": side}
        for side, number, text in diff_lines
    ]
    assert not any(anchor.anchored for anchor in anvil.anchor(input=diff, findings=claims))


def test_a_correct_hint_outside_the_diff_overrides_a_duplicate_line_inside(repo):
    filler = "".join(f"step({n})\n" for n in range(30))
    repo.commit({"app.py": f"close(handle)\n{filler}"})
    repo.commit({"app.py": f"close(handle)\n{filler}close(handle)\n"})
    claim = {"path": "app.py", "quote": "close(handle)", "severity": "low", "message": "Twice."}
    claims = [claim | {"line": 1}, claim | {"line": 2}, claim, claim | {"quote": "step(3)", "line": 9}]
    anchors = anvil.anchor("HEAD", repo=repo, findings=claims)
    assert [(a.start, a.changed) for a in anchors] == [(1, False), (32, True), (32, True), (None, None)]
    [finding] = anvil.submit("HEAD", repo=repo, findings=claims[:1]).findings
    assert [line.text for line in finding.excerpt[:2]] == ["close(handle)", "step(0)"]
