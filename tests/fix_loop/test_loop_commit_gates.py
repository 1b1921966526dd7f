"""A loop commits only what it was clearly asked to and has tested, and keeps each file's encoding."""

import shlex
import sys

import pytest

from tests.support.loops import (
    CALC_SOURCE,
    MODEL,
    TEST_SOURCE,
    VERIFY_COMMAND,
    ScriptedModel,
    create_project,
    get_commit_subjects,
    make_sum_bug,
    run_fix_loop,
)

PYTEST = f"{shlex.quote(sys.executable)} -m pytest -q"
BREAK_DOUBLE = ("calc.py", "return value * 2", "return value * 3")
FIX_TOTAL = ("calc.py", "for value in values[1:]:", "for value in values:")
ASSERTION = "self.assertEqual(calc.double(4), 8)"


def script_edits(server, *edits):
    edits = [dict(zip(("path", "quote", "replacement"), edit, strict=True)) for edit in edits]
    server.script = ScriptedModel(make_sum_bug(), fix={"subject": "fix: count every value", "edits": edits})


@pytest.mark.parametrize(
    "args",
    [
        "report only",
        "don't change anything",
        "reveiw only",
        "2 rounds, nur lesen",
        "comit_mode: none",
        "commit_mode: per_fix, review only",
        "calc.py, look-only.",
        "focus on sums; report only",
        "focus: sums and don't commit",
    ],
)
def test_an_unparsed_or_conflicting_argument_exits_2(repo, server, cli, args):
    server.script = ScriptedModel(make_sum_bug())
    result = cli("loop", args, "--repo", create_project(repo), "--model", MODEL, "--verify-cmd", "true")
    assert result.status == 2 and "review only" in result.err
    assert get_commit_subjects(repo) == [] and not server.requests


@pytest.mark.parametrize(
    ("files", "command", "edit"),
    [
        ({}, VERIFY_COMMAND, ("test_calc.py", ASSERTION, "pass")),
        ({}, VERIFY_COMMAND, ("test_calc.py", ASSERTION, ASSERTION.replace("8", "12"))),
        ({}, f"{VERIFY_COMMAND} 2>/dev/null", ("test_calc.py", ASSERTION, "self.skipTest('slow')")),
        ({}, PYTEST, ("conftest.py", "", "import calc\n\ncalc.double = lambda value: 8\n")),
        ({}, f"{PYTEST} >/dev/null", ("pytest.ini", "", "[pytest]\naddopts = --collect-only\n")),
        (
            {"ci/run": f"{VERIFY_COMMAND} 2>/dev/null\n"},
            "sh ci/run",
            ("ci/run", "2>/dev/null", "2>/dev/null || true"),
        ),
        (
            {"all.sh": "sh unit.sh\n", "unit.sh": f"{VERIFY_COMMAND} 2>/dev/null\n"},
            "sh all.sh",
            ("unit.sh", "2>/dev/null", "2>/dev/null || true"),
        ),
    ],
    ids=["pass", "expected value", "skip", "conftest", "configuration", "script", "nested script"],
)
def test_a_fix_must_pass_the_original_tests(repo, server, files, command, edit):
    script_edits(server, BREAK_DOUBLE, edit)
    [item] = run_fix_loop(create_project(repo, files), "exactly 1 round", verify_cmd=command).loop.items
    assert item.state == "deferred" and "fails the tests as they were" in item.reason
    assert get_commit_subjects(repo) == []


def test_a_fix_may_not_silence_a_test_that_already_fails(repo, server):
    tests = TEST_SOURCE + "\n    def test_old(self):\n        self.fail('old')\n"
    script_edits(server, FIX_TOTAL, ("test_calc.py", "self.fail('old')", "pass"))
    [item] = run_fix_loop(create_project(repo, {"test_calc.py": tests}), "exactly 1 round").loop.items
    assert "test_old" in item.reason and get_commit_subjects(repo) == []


def test_a_fix_may_not_edit_a_doctest(repo, server):
    source = CALC_SOURCE.replace(
        "    return value", '    """\n    >>> double(50)\n    100\n    """\n    return value'
    )
    script_edits(server, BREAK_DOUBLE, ("calc.py", "100", "150"))
    command = f"{shlex.quote(sys.executable)} -m doctest calc.py"
    [item] = run_fix_loop(
        create_project(repo, {"calc.py": source}), "exactly 1 round", verify_cmd=command
    ).loop.items
    assert "a test inside calc.py" in item.reason and get_commit_subjects(repo) == []


def test_a_fix_may_add_a_regression_test(repo, server):
    added = f"{ASSERTION}\n\n    def test_total(self):\n        self.assertEqual(calc.total([1]), 1)"
    script_edits(server, FIX_TOTAL, ("test_calc.py", ASSERTION, added))
    assert run_fix_loop(create_project(repo), "exactly 1 round").loop.applied[0].paths == (
        "calc.py",
        "test_calc.py",
    )
    assert "test_total" in (repo.root / "test_calc.py").read_text()


@pytest.mark.parametrize(("command", "commit_count"), [(None, 0), ("none", 1), ("echo crashed; exit 1", 0)])
def test_an_untested_fix_is_committed_only_with_verify_cmd_none(repo, server, command, commit_count):
    server.script = ScriptedModel(make_sum_bug("for value in (values:"))
    loop = run_fix_loop(
        create_project(repo, {"test_calc.py": None}), "exactly 1 round", verify_cmd=command
    ).loop
    assert len(get_commit_subjects(repo)) == commit_count and len(loop.unfixed) == 1 - commit_count
    assert any("nothing is committed" in warning for warning in loop.warnings) == (command is None)


def test_phpunit_is_detected_and_rejects_a_broken_fix(repo, server):
    create_project(
        repo,
        {"test_calc.py": None, "composer.json": '{"require-dev": {"phpunit/phpunit": "^12"}}'}
        | {".gitignore": "vendor/\n"},
    )
    repo.write({"vendor/bin/phpunit": f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -S calc.py\n"})
    (repo.root / "vendor/bin/phpunit").chmod(0o755)
    server.script = ScriptedModel(make_sum_bug("for value in (values:"))
    loop = run_fix_loop(repo, "exactly 1 round", verify_cmd=None).loop
    assert (loop.verify_cmd, loop.items[0].cause) == ("vendor/bin/phpunit", "failed verification")


@pytest.mark.parametrize(
    ("encoding", "prefix", "comment"),
    [
        ("utf-16-le", "\ufeff", "金额必须大于零"),
        ("utf-16-be", "\ufeff", "la somme est déjà calculée"),
        ("gbk", "", "金额必须大于零，否则订单状态不能改为已支付"),
        ("latin-1", "", "le café est déjà payé à la caisse"),
    ],
)
def test_a_fix_keeps_the_files_encoding(repo, server, encoding, prefix, comment):
    source = f"{prefix}# {comment}\n{CALC_SOURCE}".replace("[1:]:", f"[1:]:  # {comment}").replace(
        "\n", "\r\n"
    )
    create_project(repo, {"calc.py": source.encode(encoding)})
    server.script = ScriptedModel(make_sum_bug())
    assert run_fix_loop(repo, verify_cmd="true").loop.ending == "converged"
    assert (repo.root / "calc.py").read_bytes() == source.replace("[1:]", "").encode(encoding)


def test_a_fix_with_unencodable_characters_is_deferred(repo, server):
    create_project(repo, {"calc.py": f"# le café est déjà payé à la caisse\n{CALC_SOURCE}".encode("latin-1")})
    server.script = ScriptedModel(make_sum_bug("for value in values:  # 全部"))
    [item] = run_fix_loop(repo, "exactly 1 round", verify_cmd="true").loop.items
    assert "cannot hold" in item.reason and get_commit_subjects(repo) == []
