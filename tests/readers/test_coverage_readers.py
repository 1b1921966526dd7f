"""tech-test on the reports that coverage.py writes, and on the forms that other tools give them."""

import json
import subprocess
import sys

import pytest

import anvil
from anvil.engine.errors import InputError
from tests.support.spec_inputs import get_check_findings

pytestmark = pytest.mark.xdist_group("coverage-reports")

PROGRAM = """\
def größe(x):
    if x > 1:
        x -= 1
    return x


def unused():
    a = 1
    return a


größe(2)
"""


@pytest.fixture(scope="module")
def project_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "src").mkdir()
    (root / "src/sizes.py").write_text(PROGRAM, encoding="utf-8")
    for command in (["run", "--branch", "--source=src", "src/sizes.py"], ["lcov"], ["xml"], ["json"]):
        subprocess.run(
            [sys.executable, "-m", "coverage", *command], cwd=root, check=True, capture_output=True
        )
    return root


def get_gap_locations_and_messages(report, repo):
    return sorted((f.anchor.location, f.message) for f in get_check_findings("tech-test", report, repo=repo))


@pytest.mark.parametrize("name", ["coverage.lcov", "coverage.xml", "coverage.json"])
@pytest.mark.parametrize("is_from_another_machine", [False, True])
def test_each_format_gives_the_same_gaps(project_root, tmp_path, name, is_from_another_machine):
    report = project_root / name
    if is_from_another_machine:  # As it comes from a Windows runner.
        text = (
            report.read_text(encoding="utf-8")
            .replace(str(project_root), "D:/a/app")
            .replace("src/s", "D:/a/app/src/s")
        )
        report = tmp_path / name
        report.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert get_gap_locations_and_messages(report, project_root) == [
        ("src/sizes.py:2", "Branch 1 of line 2 (jump to line 4) is never taken."),
        ("src/sizes.py:8-9", "No test runs lines 8-9."),
    ]
    assert "def größe(x):" in anvil.plan(input=report, repo=project_root, domain="tech-test").bundles[0].text


def test_reports_are_summed_and_merged_with_cases(project_root, tmp_path):
    first_report, second_report = tmp_path / "one.info", tmp_path / "two.info"
    first_report.write_text(
        "SF:src/sizes.py\nDA:2,1\nDA:8,0\nDA:9,0\nBRDA:2,0,0,1\nBRDA:2,0,1,-\nend_of_record\n"
    )
    second_report.write_text(
        "SF:src\\sizes.py\nDA:8,1e+3,x\nBRDA:2,0,0,0\nBRDA:2,0,1,2\nBRDA:2,e0,2,0\nend_of_record\n"
    )
    cases = {"cases": [{"id": "t-1", "file": "test_a.py", "assertions": []}]}
    assert [
        location
        for location, _ in get_gap_locations_and_messages([first_report, second_report, cases], project_root)
    ] == ["src/sizes.py:9", "test_a.py"]


def test_stale_report_adds_a_note(project_root, tmp_path):
    (tmp_path / "old.info").write_text("SF:src/sizes.py\nDA:99,0\nend_of_record\n")
    [note] = anvil.plan(input=tmp_path / "old.info", repo=project_root, domain="tech-test").notes
    assert "past the end of src/sizes.py" in note


def test_type_checking_blocks_and_system_headers_are_not_gaps(tmp_path):
    (tmp_path / "a.py").write_text(
        "if t.TYPE_CHECKING:\n    import ssl\n\n    import os\nelse:\n    ssl = 0\n"
    )
    (tmp_path / "a.info").write_text(
        "SF:a.py\nDA:1,1\nDA:2,0\nDA:4,0\nDA:6,0\nBRDA:1,0,0,0\nend_of_record\n"
        "SF:/usr/include/c++/12/vector\nDA:9,0\nend_of_record\n"
    )
    assert get_gap_locations_and_messages(tmp_path / "a.info", tmp_path) == [
        ("a.py:6", "No test runs line 6.")
    ]
    assert not anvil.plan(input=tmp_path / "a.info", repo=tmp_path, domain="tech-test").notes


def test_only_non_secret_repository_files_are_read(tmp_path):
    root = tmp_path / "app"
    (root / "node_modules").mkdir(parents=True)
    for file in (tmp_path / "outside.py", root / ".env", root / "node_modules/x.js"):
        file.write_text("not for the reviewer\n")
    (root / "link.py").symlink_to(tmp_path / "outside.py")
    (root / "own.py").write_text("print('own')\n")
    names = [
        "../outside.py",
        tmp_path / "outside.py",
        ".env",
        "link.py",
        "node_modules/x.js",
        "own.py",
        "/lib/other/own.py",
    ]
    (root / "lcov.info").write_text("".join(f"SF:{name}\nDA:1,0\nend_of_record\n" for name in names))
    payload = anvil.plan(input=root / "lcov.info", repo=root, domain="tech-test").payload
    assert list(payload["source"]) == ["own.py"]
    assert "/lib/other/own.py" in payload["coverage"]["files"]
    assert "not for the reviewer" not in json.dumps(payload)


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.info", "SF:a.py\nDA:1,0\n", "truncated"),
        ("a.info", "SF:a.py\nDA:one\nend_of_record\n", "line 2"),
        ("a.info", "SF:a.py\nend_of_record\n", "measures no line"),
        ("a.info", "hello\n", "LCOV"),
        ("a.xml", "<report><package/></report>", "Cobertura"),
        ("a.xml", "<coverage><packages>", "not XML"),
        ("a.xml", '<!DOCTYPE c [<!ENTITY e "x">]><coverage>&e;</coverage>', "safely"),
        ("a.json", '{"files": {"a.py": {}}}', "executed_lines"),
        ("coverage-final.json", '{"/app/a.js": {"statementMap": {}}}', "LCOV"),
        (".coverage", "SQLite format 3", "coverage json"),
    ],
)
def test_invalid_report_error_names_the_cause(tmp_path, name, text, expected_message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=expected_message):
        anvil.plan(input=tmp_path / name, domain="tech-test")
