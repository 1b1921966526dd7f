"""Text that is not UTF-8, on every route into a review."""

import subprocess

import pytest

import anvil
from tests.support.github_server import URL
from tests.support.model_server import ToolCallReply
from tests.support.repos import build_new_files_diff
from tests.support.tool_calls import run_tool_calls

SAMPLES = {
    "gbk": ("# 金额必须大于零，否则拒绝支付请求", "state = '已支付'", "state = '已取消'"),
    "shift_jis": ("# ユーザーの権限を確認してから表示する", "role = '管理者'", "role = '利用者'"),
    "cp1251": ("# Проверка прав пользователя", "role = 'гость'", "role = 'владелец'"),
    "latin-1": ("# menu", "name = 'café'", "name = 'cafè'"),
    "utf-8": ("# ünïcödé", "mark = '✓'", "mark = '✗'"),
    "utf-16-le": ("\ufeff# Größe", "Remove-Item $old", "Remove-Item $größe"),
    "utf-16-be": ("\ufeff# size", "Stop-Service a", "Stop-Service b"),
}


def encode_samples(version):
    return {f"{name}.txt": f"{lines[0]}\n{lines[version]}\n".encode(name) for name, lines in SAMPLES.items()}


def get_candidates(*target, **options):
    plan = anvil.plan(*target, **options)
    return {c.path: c for c in plan.candidates if c.id not in plan.excluded}


@pytest.fixture
def open_route(repo, tmp_path, serve_pull_request):
    """Returns a function that makes a change, and gives the arguments that review it by `route`."""

    def make_change(route, before, after):
        repo.commit(before)
        repo.git("switch", "-qc", "feature")
        repo.write(after)
        repo.git("add", "-A")
        if route in ("staged", "uncommitted", "."):
            return {"target": route, "repo": repo}
        repo.commit({})
        if route == "input":
            subprocess.run(["git", "show", f"--output={tmp_path}/saved.diff"], cwd=repo.root, check=True)
            return {"input": tmp_path / "saved.diff"}
        if route.startswith("pull"):
            serve_pull_request().max_files = 0 if route == "pull by file" else 300
            return {"target": URL}
        return {"target": route, "repo": repo}

    return make_change


@pytest.mark.parametrize("route", ["HEAD", "staged", "uncommitted", ".", "input", "pull", "pull by file"])
def test_each_file_of_a_change_is_read_in_its_own_encoding(open_route, route):
    candidates = get_candidates(**open_route(route, encode_samples(1), encode_samples(2)))
    for encoding, (comment, old_line, new_line) in SAMPLES.items():
        if route == "input" and encoding.startswith("utf-16"):
            assert f"{encoding}.txt" not in candidates  # git saved "Binary files differ".
            continue
        candidate = candidates[f"{encoding}.txt"]
        assert comment.removeprefix("\ufeff") in candidate.text and new_line in candidate.text
        assert (old_line in candidate.text) == (route != ".")
        assert "changed from" not in candidate.title


@pytest.mark.parametrize("route", ["HEAD", "."])
def test_text_that_starts_with_a_file_signature_is_read(open_route, route):
    files = {"gif.py": "GIF89a = 1\n", "old_gif.py": "GIF87a = 2\n", "pdf.txt": "%PDF-1.4 is a header\n"}
    candidates = get_candidates(**open_route(route, {"a.py": "a = 1\n"}, files))
    assert all(text.strip() in candidates[path].text for path, text in files.items())


@pytest.mark.parametrize("route", ["HEAD", "uncommitted", "pull"])
def test_tools_read_and_search_each_encoding(open_route, server, tmp_path, route):
    arguments = open_route(route, encode_samples(1), {"app.py": "x = 1\n"})
    for name, (comment, line, _) in SAMPLES.items():
        calls = [ToolCallReply("search", {"text": line}), ToolCallReply("read", {"path": f"{name}.txt"})]
        results = run_tool_calls(server, calls, **arguments, store=tmp_path / name)
        assert results == [f"{name}.txt:2: {line}", f"1 {comment.removeprefix('\ufeff')}\n2 {line}"]


TEXT = "# ユーザーの権限を確認してから表示する\nrole = 1\n"


@pytest.mark.parametrize("route", ["HEAD", "input", "pull"])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (TEXT.encode("cp932"), TEXT.encode(), "encoding changed from cp932 to utf-8"),
        (TEXT.encode("cp932"), TEXT.encode("euc_jp"), "encoding changed from cp932 to euc_jis_2004"),
        ("name = 'café'\n".encode(), b"name = 'caf\xe9'\n", "encoding changed from utf-8 to "),
        (b"#!/bin/sh\n", b"\xef\xbb\xbf#!/bin/sh\n", "encoding changed from utf-8 to utf-8 with BOM"),
        (b"#!/bin/sh\n", b"#!/bin/sh\r\n", "line endings changed from LF to CRLF"),
        (b"a\r\nb\r\n", b"a\nb\r\n", "line endings changed from CRLF to LF"),
        (TEXT.encode("cp932") + b"\x81\xe0\n", TEXT.encode("cp932") + b"\x87\x90\n", r"\x87\x90"),
    ],
)
def test_different_bytes_decode_to_different_text(open_route, route, before, after, expected):
    [bundle] = anvil.plan(**open_route(route, {"a.txt": before}, {"a.txt": after})).bundles
    assert expected in bundle.text


def test_conversion_to_utf16_is_reported(open_route):
    arguments = open_route("HEAD", {"a.ps1": TEXT}, {"a.ps1": f"\ufeff{TEXT}".encode("utf-16-le")})
    assert "encoding changed from utf-8 to utf-16-le with BOM" in get_candidates(**arguments)["a.ps1"].title


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_a_saved_diff_may_be_in_any_encoding(tmp_path, encoding):
    path = tmp_path / "saved.diff"
    path.write_text(build_new_files_diff({"a.py": "name = 'Müller'\n"}), encoding=encoding, newline="\r\n")
    [candidate] = get_candidates(input=path).values()
    assert "name = 'Müller'" in candidate.text and "changed from" not in candidate.title


@pytest.mark.parametrize(
    ("encoding", "title"),
    [
        ("cp1252", "Café menu"),
        ("cp1252", "Größe prüfen – “später” für 5 €"),
        ("cp1251", "Проверить права пользователя"),
        ("gbk", "检查用户权限并记录日志"),
        ("utf-16", "Größe 检查"),
    ],
)
def test_csv_is_read_in_each_spreadsheet_encoding(tmp_path, encoding, title):
    path = tmp_path / "tasks.csv"
    path.write_text(f"Issue key;Summary;Status\nA-1;{title};To Do\n", encoding=encoding, newline="\r\n")
    [task] = anvil.plan(domain="project-management", input=path).payload["tasks"]
    assert task["title"] == title


@pytest.mark.parametrize(
    "text",
    ["a+AGE-b ~{ab~}\n", "# coding: cp037\nx = 'é'\n", "x = 1\n" * 50_000 + "é\n"],
    ids=["escapes", "declaration", "long"],
)
def test_valid_utf8_is_read_as_utf8(repo, text):
    repo.commit({"a.txt": text})
    assert anvil.plan(".", repo=repo).subject.workspace.read("a.txt") == text
