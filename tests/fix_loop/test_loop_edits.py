"""Edits, the dependency gate, and the detection of new test failures."""

import pytest

from anvil.engine.masking import MASK
from anvil.engine.replies import MalformedReplyError
from anvil.fix_loop.edits import EditableFile, Fix, apply_fix
from anvil.fix_loop.fix_limits import find_imported_packages, find_required_packages, get_max_added_lines
from anvil.fix_loop.verification import VerificationResult, detect_test_command
from anvil.sources.git import Repository
from anvil.sources.snapshot import GitTree

TEXT = f'def f(a):\n    if a:\n        return a - 1\n    log(a)\n    log(a)\nkey = "{MASK}"  # sent as is\n'
REAL = TEXT.replace(MASK, "hidden")


def apply_edits(*edits, **files):
    fix = Fix(
        edits=[dict(zip(("quote", "replacement", "line"), e, strict=False), path="f.py") for e in edits],
        files=files,
    )
    return apply_fix(fix, lambda path: EditableFile(REAL.encode(), TEXT))


@pytest.mark.parametrize(
    ("edit_fields", "old", "new"),
    [
        (("return a - 1", "return a + 1"), "a - 1", "a + 1"),
        (("        return a - 1\n", "        return 0"), "a - 1", "0"),
        (("return a - 1", "        return 0"), "a - 1", "0"),
        (("  return a - 1", "  b = a\n  return b"), "return a - 1", "b = a\n        return b"),
        (
            ("if a:\n    return a - 1", "if not a:\n    return 1"),
            "a:\n        return a - 1",
            "not a:\n        return 1",
        ),
        (("def f(a)", "def f(a=0)"), "f(a)", "f(a=0)"),
        (("log(a)", "", 5), "    log(a)\nkey", "key"),
    ],
)
def test_an_edit_replaces_its_quote(edit_fields, old, new):
    assert apply_edits(edit_fields) == {"f.py": REAL.replace(old, new).encode()}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("return a-1", "x")], "not verbatim"),
        ([("log(a)", "x")], "2 places"),
        ([("def f(a):\n...\nreturn a - 1", "x")], "skips text"),
        ([("", "x")], "blank"),
        ([("if a:\nreturn a - 1", "x"), ("return a - 1", "y")], "overlap"),
        ([(f'key = "{MASK}"', "key = None")], "touches or holds"),
        ([("# sent as is", "# never sent")], "touches or holds"),
        ([("return a - 1", f'return "{MASK}"')], "touches or holds"),
    ],
)
def test_an_invalid_edit_is_rejected(edits, message):
    with pytest.raises(MalformedReplyError, match=message):
        apply_edits(*edits)


def test_an_agents_edited_file_preserves_the_masked_secret():
    assert apply_edits(**{"f.py": f"import os\n{TEXT}end\n"}) == {"f.py": f"import os\n{REAL}end\n".encode()}
    for text in (None, TEXT.replace("key", "name")):
        with pytest.raises(MalformedReplyError, match="touches or holds"):
            apply_edits(**{"f.py": text})


def test_a_file_may_grow_by_half_or_200_lines():
    assert [get_max_added_lines(lines) for lines in (0, 400, 1000)] == [200, 200, 500]


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        (
            "a.py",
            "import os, yaml as y\nfrom . import b\nif x:\n    from attr.setters import c\n",
            "yaml attr",
        ),
        (
            "a.ts",
            "import a from '@x/y/z'\nconst b = require(\"left\"), c = require('./c'), d = require('fs')",
            "@x/y left",
        ),
        ("a.go", 'import (\n\t"fmt"\n\te "example.org/x/errs/v2"\n)', "example.org/x/errs"),
        ("a.rs", "use std::io;\nuse serde::Serialize;", "serde"),
        (
            "pyproject.toml",
            '[project]\nname = "p"\nrequires-python = ">=3"\ndependencies = ["a>=1", "b[c]"]',
            "a b",
        ),
        ("Cargo.toml", '[dependencies]\nserde = { version = "1" }', "serde"),
        ("package.json", '{"version": "1", "devDependencies": {"jest": "^29"}}', "jest"),
        ("requirements-dev.txt", "# tools\nruff==1.0\nmypy>1", "ruff mypy"),
        ("notes.md", "import this", ""),
    ],
)
def test_imported_and_required_packages_are_found(path, text, expected):
    assert find_imported_packages(path, text) | find_required_packages(path, text) == set(expected.split())


OLD = "FAILED t.py::a - assert 1\n1 failed, 3 passed in 0.1s"
GO = "--- FAIL: TestA\nFAIL\nFAIL\tx/a\t0.002s\nok  \tx/b\t0.001s\n"


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        ((1, OLD), (0, "4 passed"), []),
        ((0, "4 passed"), (0, "3 passed, 1 skipped"), ["fewer tests pass"]),
        ((0, "Ran 4 tests\n\nOK"), (0, "Ran 4 tests\n\nOK (skipped=1)"), ["fewer tests pass"]),
        ((1, "Ran 4 tests\n\nFAILED (errors=2)"), (0, "Ran 3 tests\n\nOK"), []),
        ((1, "    1) parses\n  9 passing"), (1, "    1) binds\n    2) parses\n  8 passing"), ["binds"]),
        ((1, OLD), (1, OLD.replace("assert 1", "assert 2")), []),
        ((1, OLD), (1, OLD.replace("::a", "::b")), ["t.py::b"]),
        ((1, OLD), (1, OLD.replace("3 passed", "1 passed")), ["fewer tests pass"]),
        ((1, OLD), (2, "crashed"), ["exit status 2"]),
        ((1, "--- FAIL: TestA (0.1s)"), (1, "--- FAIL: TestA (0.2s)\n--- FAIL: TestB (0s)"), ["TestB"]),
        ((1, GO), (1, GO.replace("0.002s", "0.013s")), []),
        ((1, GO), (1, GO + "FAIL\tx/c [build failed]"), ["x/c [build failed]"]),
        ((1, GO), (1, GO + "--- FAIL: TestA\nFAIL\tx/c\t0.002s"), ["x/c"]),
        ((1, "a.c:3: error x\ntook 1.2s"), (1, "a.c:4: error x\ntook 1.5s"), []),
        ((1, "a.c:3: error x"), (1, "a.c:3: error x\na.c:9: error y"), ["a.c:: error y"]),
        (
            (0, "OK (4 tests, 9 assertions)"),
            (0, "Tests: 4, Assertions: 8, Skipped: 1."),
            ["fewer tests pass"],
        ),
        ((0, "Tests: 4, Assertions: 8, Skipped: 1."), (0, "OK (3 tests, 8 assertions)"), []),
        ((1, "1) A::testB"), (1, "1) A::testA\n2) A::testB"), ["A::testA"]),
        ((0, "5 examples, 0 failures"), (0, "5 examples, 0 failures, 1 pending"), ["fewer tests pass"]),
        (
            (0, "[INFO] Tests run: 3, Skipped: 0"),
            (0, "[INFO] Tests run: 3, Skipped: 2"),
            ["fewer tests pass"],
        ),
        ((0, ""), (None, ""), ["the command ran out of time"]),
    ],
)
def test_new_failures_are_found_relative_to_the_baseline(before, after, new):
    assert VerificationResult(*after).find_new_failures(VerificationResult(*before)) == new


@pytest.mark.parametrize(
    ("output", "has_startup_error"),
    [
        (
            "E   ModuleNotFoundError: No module named 'x'\n!!! Interrupted: 1 error during collection !!!",
            True,
        ),
        ("Error: Cannot find module 'supertest'", True),
        ("FAIL\tx/y [build failed]", True),
        ("ok  \tx/a\nFAIL\tx/y [build failed]", False),
        ("E   ImportError: optional\n1 failed, 3 passed", False),
        ("check.sh: line 3 is too long", False),
    ],
)
def test_startup_errors_are_distinguished_from_test_failures(output, has_startup_error):
    assert bool(VerificationResult(1, output).startup_error) == has_startup_error


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"package.json": '{"scripts": {"test": "jest"}}'}, "npm test"),
        ({"package.json": r'{"scripts": {"test": "echo \"Error: no test specified\" && exit 1"}}'}, None),
        ({"composer.json": '{"require-dev": {"phpunit/phpunit": "^12"}}'}, "vendor/bin/phpunit"),
        ({"composer.json": '{"scripts": {"test": "pest"}}'}, "composer test"),
        ({"phpunit.xml.dist": "<phpunit/>"}, "phpunit"),
        ({"Gemfile": "gem 'rspec-rails'"}, "bundle exec rspec"),
        ({"pom.xml": "<project/>"}, "mvn --batch-mode test"),
        ({"gradlew": "", "build.gradle.kts": ""}, "./gradlew test --continue"),
        ({"App.sln": ""}, "dotnet test"),
        ({"mix.exs": ""}, "mix test"),
        ({"package.json": '{"scripts": {"test": "x"}}', "bun.lock": ""}, "bun run test"),
        ({"Makefile": "test:\n\ttrue".encode("utf-16")}, "make test"),
        ({"docs/pom.xml": "<project/>"}, None),
        ({"go.mod": "module x"}, "go test ./..."),
        ({"Makefile": "test:\n\ttrue"}, "make test"),
    ],
)
def test_the_command_is_detected(repo, files, command):
    assert detect_test_command(repo.root, GitTree(Repository(repo.root), repo.commit(files))) == command
