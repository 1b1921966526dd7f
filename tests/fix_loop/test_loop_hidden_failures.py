"""Neither isolation, an edited helper nor an instruction in `focus` lets an unwanted fix be committed."""

import pytest

from anvil import InputError
from anvil.fix_loop.arguments import parse_arguments
from tests.fix_loop.test_loop_commit_gates import ASSERTION, BREAK_DOUBLE, FIX_TOTAL, script_edits
from tests.support.loops import (
    CALC_SOURCE,
    MODEL,
    TEST_SOURCE,
    create_project,
    get_commit_subjects,
    run_fix_loop,
)

SECRET = "postgres://bob:xK9mP2vL8q@localhost/app"


def build_tests(*statements):
    """Return a test module in which `test_double` runs `statements`, and a second test always passes."""
    source = TEST_SOURCE.replace(ASSERTION, "\n        ".join(statements))
    return {"test_calc.py": f"import os\n{source}\n    def test_zero(self):\n        calc.double(0)\n"}


def run_one_round(repo, server, *edits, **options):
    script_edits(server, *edits)
    [item] = run_fix_loop(repo, "exactly 1 round", **options).loop.items
    assert len(get_commit_subjects(repo)) == (item.state == "fixed")
    return item


@pytest.mark.parametrize(
    ("name", "value", "statement", "reason"),
    [
        ("APP_MODE", "test", "os.environ['APP_MODE']", "test_double"),
        ("RUN_DB", "1", "os.getenv('RUN_DB') == '1' or self.skipTest('off')", "test_double"),
        ("DATABASE_URL", SECRET, "os.environ['DATABASE_URL']", "verify_env"),
        ("STORE", SECRET, "os.getenv('STORE') or self.skipTest('off')", "verify_env"),
        ("DB_PW", "swordfish", "self.assertTrue(os.getenv('db_pw'.upper()))", "verify_env"),
    ],
)
def test_a_variable_does_not_hide_a_regression(repo, server, monkeypatch, name, value, statement, reason):
    monkeypatch.setenv(name, value)
    create_project(repo, build_tests(statement, ASSERTION))
    item = run_one_round(repo, server, FIX_TOTAL, BREAK_DOUBLE)
    assert item.state == "deferred" and reason in item.reason
    assert (name in item.reason) == (reason == "verify_env")


@pytest.mark.parametrize(
    ("name", "value", "verify_env"),
    [("DJANGO_SETTINGS_MODULE", "site2.ci", None), ("APP_CONFIG", "shop.ci", None), ("DB", SECRET, "DB")],
)
def test_a_variable_that_is_read_on_import_is_passed(repo, server, monkeypatch, name, value, verify_env):
    monkeypatch.setenv(name, value)
    create_project(repo, {"test_calc.py": f"import os\nos.environ[{name!r}]\n{TEST_SOURCE}"})
    assert run_one_round(repo, server, FIX_TOTAL, verify_env=verify_env).state == "fixed"


@pytest.mark.parametrize(
    ("path", "statement", "reason"),
    [
        ("data/n.txt", "open('data/n.txt').close()", "test_double"),
        ("corpus/a/n.txt", "os.path.exists('corp' + 'us/a') or self.skipTest('off')", "test_double"),
        ("build/n.txt", "open('build/n.txt').close()", "does not copy"),
        ("data/id_rsa", "os.path.exists('data/id_rsa') or self.skipTest('off')", "does not copy"),
        (".env", "os.getenv('SHOP_URL') or self.skipTest('off')", "verify_env"),
    ],
)
def test_an_ignored_file_does_not_hide_a_regression(repo, server, path, statement, reason):
    create_project(repo, {".gitignore": "data/\ncorpus/\nbuild/\n.env\n"} | build_tests(statement, ASSERTION))
    repo.write({path: "SHOP_URL=4\n"})
    item = run_one_round(repo, server, FIX_TOTAL, BREAK_DOUBLE)
    assert item.state == "deferred" and reason in item.reason


@pytest.mark.parametrize(
    ("expected", "edit", "state"),
    [("9", FIX_TOTAL, "fixed"), ("os.urandom(8).hex()", FIX_TOTAL, "fixed"), ("9", BREAK_DOUBLE, "deferred")],
)
def test_a_pre_existing_failure_must_stay_the_same(repo, server, monkeypatch, expected, edit, state):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    create_project(repo, build_tests("os.getenv('SHOP_TOKEN')", ASSERTION.replace("8", expected)))
    assert run_one_round(repo, server, edit).state == state


@pytest.mark.parametrize(
    ("path", "text", "statement", "replacement"),
    [
        ("testing/same.py", "assert a == 8", "exec(open('testing/same.py').read(), {'a': a})", "pass"),
        ("expected/double.txt", "8", "self.assertEqual(a, int(open('expected/double.txt').read()))", "12"),
        ("answers.py", "RESULT = 8", "self.assertEqual(a, __import__('answers').RESULT)", "RESULT = 12"),
    ],
)
def test_an_edit_to_another_file_cannot_make_a_fix_pass(repo, server, path, text, statement, replacement):
    create_project(repo, {path: f"{text}\n"} | build_tests("a = calc.double(4)", statement))
    item = run_one_round(repo, server, BREAK_DOUBLE, (path, text, replacement))
    assert item.state == "deferred" and path in item.reason


def test_an_edit_to_the_findings_file_cannot_hide_a_regression_in_another(repo, server):
    helper = f"{CALC_SOURCE}\n\ndef check_price(price):\n    assert price == 8\n"
    tests = build_tests("calc.check_price(__import__('shop').PRICE)")
    create_project(repo, {"calc.py": helper, "shop.py": "PRICE = 8\n"} | tests)
    edits = [("calc.py", "assert price == 8", "pass"), ("shop.py", "PRICE = 8", "PRICE = 12")]
    item = run_one_round(repo, server, *edits)
    assert item.state == "deferred" and "fails the tests as they were" in item.reason


def test_a_fix_may_create_a_module_and_update_a_caller(repo, server):
    tests = build_tests("self.assertEqual(__import__('shop').PRICE, 8)")
    create_project(repo, {"shop.py": "import calc\nPRICE = calc.double(4)\n"} | tests)
    edits = [
        ("calc.py", "def double(value):", "from factors import FACTOR\n\ndef double(value, factor=FACTOR):"),
        ("factors.py", "", "FACTOR = 2\n"),
        ("shop.py", "PRICE = calc.double(4)", "PRICE = calc.double(4, factor=2)"),
    ]
    assert run_one_round(repo, server, *edits).state == "fixed"


@pytest.mark.parametrize(
    "args",
    [
        "focus on bugs don't commit",
        "focus on security without fixing",
        "focus on security without changing anything",
        "focus: bugs; do not touch the code",
        "focus on races but leave the code alone",
        "focus on bugs only report them",
        "only: report",
        "only: suggestions",
        "focus: bugs hands off",
        "focus: leaks and tell me",
        "focus on locks with the files untouched",
        "focus: zero edits",
        'focus: "races, no changes"',
        "focus: 不要修改代码",
    ],
)
def test_an_instruction_in_focus_exits_2(repo, server, cli, args):
    result = cli("loop", args, "--repo", repo, "--model", MODEL)
    assert result.status == 2 and "review only" in result.err and not server.requests


@pytest.mark.parametrize(
    "args",
    [
        "focus on error handling and SQL injection in the payment module",
        "focus: breaking changes",
        "focus on off-by-one errors in calc.py",
        "only: security",
        "focus on what happens if the cache is cold, commit_mode: per_fix",
    ],
)
def test_a_topic_or_a_confirmed_focus_applies_fixes(args):
    assert parse_arguments(args, "engine").parameters.applies_fixes


def test_a_prohibition_in_focus_conflicts_with_an_explicit_commit_mode():
    with pytest.raises(InputError, match="conflicts with commit_mode"):
        parse_arguments("", None, {"focus": "bugs, without fixing them", "commit_mode": "per_fix"})
