"""Diffs in the formats that git and users produce, through `anvil.plan` and `anvil.anchor`."""

import json
import subprocess

import pytest

import anvil
from tests.support.repos import build_new_files_diff

BEFORE = "one = 1\ntwo = 2\nthree = 3\n"
AFTER = "one = 1\ntwo = 'changed'\nthree = 3\n"
CLAIM = {"path": "src/f.py", "quote": "two = 'changed'"}


def get_anchor_location(claim=CLAIM, **source):
    [anchor] = anvil.anchor(findings=[claim], **source)
    return anchor.path, anchor.side, anchor.start


def get_outcomes_by_path(**source):
    return {c.path: c.reason or c.outcome for c in anvil.review(**source).candidates}


@pytest.fixture
def changed_repo(repo):
    repo.commit({"src/f.py": BEFORE})
    repo.commit({"src/f.py": AFTER}, "Change two\n\n--- not a file\n+++ nor this\n- a list\n")
    return repo


@pytest.mark.parametrize(
    "command",
    [
        ("diff", "HEAD~"),
        ("diff", "--unified=0", "HEAD~"),
        ("diff", "--no-prefix", "HEAD~"),
        ("diff", "--src-prefix=before/x/", "--dst-prefix=after/y/", "HEAD~"),
        ("-c", "diff.mnemonicPrefix=true", "diff", "HEAD~"),
        ("diff", "--color=always", "HEAD~"),
        ("show",),
        ("format-patch", "-1", "--stdout"),
    ],
    ids=" ".join,
)
def test_each_git_diff_format_gives_correct_line_numbers(changed_repo, command):
    assert get_anchor_location(input=changed_repo.git(*command)) == ("src/f.py", "new", 2)


def test_diff_u_of_two_directories(tmp_path):
    for directory, text in (("old", BEFORE), ("new", AFTER)):
        (tmp_path / directory / "src").mkdir(parents=True)
        (tmp_path / directory / "src/f.py").write_text(text)
    (tmp_path / "old/gone.py").write_text("x = 1\n")
    diff = subprocess.run(["diff", "-ruN", "old", "new"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert get_anchor_location(input=diff) == ("src/f.py", "new", 2)
    assert get_outcomes_by_path(input=diff) == {"gone.py": "deleted", "src/f.py": "reviewed"}


def test_a_diff_parses_with_omitted_counts_no_final_newline_and_a_leading_blank_line():
    note = "\\ No newline at end of file"
    diff = f"\n--- a/src/f.py\n+++ b/src/f.py\n@@ -7 +7 @@\n-two = 2\n{note}\n+two = 'changed'\n{note}"
    assert get_anchor_location(input=diff) == ("src/f.py", "new", 7)
    assert get_anchor_location({**CLAIM, "quote": "two = 2"}, input=diff) == ("src/f.py", "old", 7)


def test_a_diff_copied_from_a_terminal_has_no_padding_in_its_paths():
    diff = "--- a/src/f.py  \n+++ b/src/f.py  \n@@ -7 +7 @@  \n-two = 2  \n+two = 'changed'  \n"
    assert get_anchor_location(input=diff) == ("src/f.py", "new", 7)


def test_a_file_that_begins_with_a_blank_line(repo):
    repo.commit({"src/f.py": "\n" + BEFORE})
    repo.commit({"src/f.py": "\n" + AFTER})
    stripped = "\n".join(line.rstrip() for line in repo.git("show").split("\n"))
    assert (
        get_anchor_location(target="HEAD", repo=repo)
        == get_anchor_location(input=stripped)
        == ("src/f.py", "new", 3)
    )


def test_lines_that_look_like_headers_stay_in_their_hunk(repo):
    repo.commit({"a.sql": "-- old note\nselect 1;\n"})
    repo.commit({"a.sql": "++ new note\n@@ -1 +1 @@\nselect 1;\n"})
    assert get_anchor_location({"path": "a.sql", "quote": "-- old note"}, target="HEAD", repo=repo) == (
        "a.sql",
        "old",
        1,
    )
    assert get_anchor_location({"path": "a.sql", "quote": "select 1;"}, target="HEAD", repo=repo) == (
        "a.sql",
        "new",
        3,
    )


@pytest.mark.parametrize(
    "name", ["ta\tb.py", 'qu"ote.py', "back\\slash.py", "sp ace.py", "dir b/f.py", "b/a/x.py", "数据/é.py"]
)
def test_a_path_with_special_characters_is_exact_under_any_git_config(repo, name):
    repo.commit({name: BEFORE, "moved.py": "a long enough line\n" * 9})
    repo.commit({name: AFTER, "moved.py": None, f"{name} 2": "a long enough line\n" * 9, f"{name} 3": ""})
    expected = {name: "reviewed", f"{name} 2": "reviewed", f"{name} 3": "reviewed"}
    assert get_outcomes_by_path(input=repo.git("show", "--no-prefix")) == expected
    assert get_outcomes_by_path(input=repo.git("-c", "core.quotePath=false", "show")) == expected
    for key, value in {"diff.noprefix": "true", "diff.external": "false", "color.ui": "always"}.items():
        repo.git("config", key, value)
    assert get_outcomes_by_path(target="HEAD", repo=repo) == expected
    assert get_anchor_location({**CLAIM, "path": name}, target="HEAD", repo=repo) == (name, "new", 2)
    assert get_outcomes_by_path(target=name, repo=repo) == {name: "reviewed"}


def test_a_patch_saved_with_crlf_and_a_bom_plans_like_the_clean_one(changed_repo, tmp_path):
    clean = changed_repo.git("show")
    (tmp_path / "saved.patch").write_bytes(b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode())
    saved_plan, clean_plan = anvil.plan(input=tmp_path / "saved.patch"), anvil.plan(input=clean)
    assert saved_plan.build_review_prompt(saved_plan.bundles[0]) == clean_plan.build_review_prompt(
        clean_plan.bundles[0]
    )


@pytest.mark.parametrize("separator", ["\f", "\r", "\u2028", "\x85"])
def test_only_a_line_feed_ends_a_line(tmp_path, separator):
    patch = tmp_path / "odd.patch"
    patch.write_bytes(build_new_files_diff({"src/f.py": f"a{separator}b = 1\ntwo = 'changed'\n"}).encode())
    assert get_anchor_location(input=patch) == ("src/f.py", "new", 2)
    assert get_anchor_location({**CLAIM, "quote": f"a{separator}b = 1"}, input=patch) == (
        "src/f.py",
        "new",
        1,
    )


def test_every_kind_of_file_is_listed_with_an_outcome(repo):
    body = "".join(f"line {n}\n" for n in range(20))
    first = repo.commit(
        {"run.sh": "true\n", "old.py": body, "source.py": body + "x\n" * 30, "gone.py": "y\n"}
    )
    (repo.root / "run.sh").chmod(0o755)
    repo.write({"logo.png": b"\x89PNG\0\1", "empty.py": "", "old.py": None, "new.py": body, "gone.py": None})
    repo.write({"copy.py": body + "x\n" * 30, "latin.py": b"caf\xe9 = 1\n"})
    repo.git("add", "-A")
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{first},lib")
    repo.git("commit", "-qm", "many kinds")
    reviewed = dict.fromkeys(["run.sh", "empty.py", "new.py", "copy.py", "lib", "latin.py"], "reviewed")
    expected = reviewed | {"logo.png": "binary", "gone.py": "deleted"}
    assert get_outcomes_by_path(target="HEAD", repo=repo) == expected
    assert get_outcomes_by_path(
        input=repo.git("show", "--binary", "--find-copies-harder", "--", ":!latin.py")
    ) == {path: outcome for path, outcome in expected.items() if path != "latin.py"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Dear reviewer,\nplease look.\n", "not a unified diff"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a unified diff"),
        (build_new_files_diff({"a.py": "x\n"}).replace("\n", "\r").encode(), "lone CR"),
        (b"--- a/f\n+++ b/f\n@@ -1,3 +1,4 @@\n one\n+two\n", "line 3"),
        (b"--- a/f\n+++ b/f\n@@ -1 +1 @@\n-one\n+two\n+three\n", "line 3"),
        (b"diff --git a/f b/f\n--- a/f\n+++ b/f\n", "line 4"),
        (b"@@ -1 +1 @@\n-a\n+b\n", "before any file"),
        (b"diff --cc f\n@@@ -1 -1 +1 @@@\n", "combined diff"),
        (b'{"dif": ""}', "diff: this field is required"),
    ],
)
def test_an_invalid_diff_is_an_error_that_names_the_file(cli, tmp_path, content, cause):
    (tmp_path / "bad.patch").write_bytes(content)
    result = cli("review", "--input", tmp_path / "bad.patch")
    assert (result.status, result.out) == (2, "")
    assert "bad.patch" in result.err and cause in result.err


def test_an_empty_diff_is_a_complete_and_empty_review():
    run = anvil.review(input="")
    assert (run.status, run.candidates, run.findings) == ("complete", (), ())
    assert "The input is empty." in run.notes


def test_a_long_hunk_is_split_without_truncation():
    lines = [f"value_{n} = compute({n})" for n in range(6000)]
    plan = anvil.plan(input=build_new_files_diff({"big.py": "\n".join(lines)}))
    prompt_lines = "\n".join(bundle.text for bundle in plan.bundles).split("\n")
    assert len(plan.bundles) > 1
    assert [line for line in prompt_lines if "compute" in line] == [
        f"{n} +{t}" for n, t in enumerate(lines, 1)
    ]


@pytest.mark.parametrize("indent", [1, 2, 4, None])
def test_a_notebook_shows_its_sources_at_the_lines_of_the_file(repo, indent):
    def make_notebook_json(word):
        source = [f"step_{n} = {n}\n" for n in range(12)] + [f'print("{word}")\n', "done = True"]
        output = {"output_type": "stream", "name": "stdout", "text": [f"PRINTED {word}\n"]}
        cell = {"cell_type": "code", "metadata": {"tags": [word]}, "outputs": [output], "source": source}
        return json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4}, indent=indent)

    repo.commit({"n.ipynb": make_notebook_json("before")})
    repo.commit({"n.ipynb": make_notebook_json("after")})
    line = next(n for n, text in enumerate(make_notebook_json("after").split("\n"), 1) if "print(" in text)
    plan = anvil.plan("HEAD", repo=repo)
    assert 'print("after")' in plan.bundles[0].text and "PRINTED" not in plan.bundles[0].text
    claim = {"path": "n.ipynb", "quote": 'print("after")'}
    assert get_anchor_location(claim, target="HEAD", repo=repo) == ("n.ipynb", "new", line)


VALID_DIFF = "--- a/a.py\n+++ b/a.py\n@@ -1 +1,2 @@\n x = 1\n+y = 2\n"


@pytest.mark.parametrize(
    "suffix",
    [
        "@@ -5,2 +",
        "@@ def f():\n-a\n+b\n",
        " more context\n+unseen = 1\n",
        "--- a/b.py\n+++ b/b.py\n-a\n+b\n",
        "diff --git a/b.py b/b.py\nindex 1234567..89abcde 100644\n--- a/b.py\n",
        f"@@ -9 +{'9' * 30} @@\n-a\n+b\n",
        'diff --git "a/\\xz" "b/\\xz"\nnew file mode 100644\n',
    ],
)
def test_malformed_text_after_a_valid_hunk_is_an_error(suffix):
    with pytest.raises(anvil.InputError, match=r"(?i)export (it|the diff) again"):
        anvil.plan(input=VALID_DIFF + suffix)


def test_an_epoch_timestamp_means_deleted_only_if_the_new_side_is_empty():
    names = "--- a/{0}\t1970-01-01 00:00:01 +0000\n+++ b/{0}\t1970-01-01 00:00:00 +0000\n"
    diff = names.format("edited") + "@@ -1 +1 @@\n-a\n+b\n" + names.format("gone") + "@@ -1 +0,0 @@\n-a\n"
    assert anvil.plan(input=diff).excluded == {"gone#1": "deleted"}
