"""Findings that were paid for are printed when the store or a recording cannot be written."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import anvil
from tests.support.model_server import make_reviewer_script
from tests.support.repos import build_new_files_diff
from tests.support.samples import DIFF, FINDING, MODEL, generate_files

CAUSES = {"full": "disk is full", "read-only": "readonly database", "locked": "database is locked"}


@pytest.fixture
def break_store(monkeypatch):
    """Returns a function that makes SQLite itself fail the writes of the store that is open."""
    connections, connect = [], sqlite3.connect

    def record_connection(*args, **kwargs):
        connections.append(connect(*args, **kwargs | {"timeout": 0.05}))
        return connections[-1]

    monkeypatch.setattr(sqlite3, "connect", record_connection)
    Path(".anvil").mkdir()
    with closing(connect(".anvil/store.sqlite", check_same_thread=False, isolation_level=None)) as other:

        def apply_failure(kind):
            if kind == "locked":
                if not other.in_transaction:
                    other.execute("BEGIN IMMEDIATE")
            else:
                pragma = "max_page_count = 1" if kind == "full" else "query_only = ON"
                connections[-1].execute(f"PRAGMA {pragma}").fetchall()
            return other

        yield apply_failure


def fail_during_requests(server, break_store, kind):
    respond = make_reviewer_script(FINDING, reason="Traced. " * 1000)
    server.script = lambda request: break_store(kind) and respond(request)


@pytest.mark.parametrize("kind", CAUSES)
@pytest.mark.parametrize("format", ["text", "json", "markdown"])
def test_review_prints_findings_and_the_cause(server, cli, break_store, kind, format):
    fail_during_requests(server, break_store, kind)
    Path("a.diff").write_text(DIFF + build_new_files_diff(generate_files(3)))
    Path("anvil.toml").write_text("bundle_chars = 500\nconcurrency = 1")
    result = cli("review", "--input", "a.diff", "--model", MODEL, "--format", format, "--record", "r.jsonl")
    assert result.status == 3 and FINDING["message"] in result.out
    assert CAUSES[kind] in " ".join(result.out.split())
    assert len(Path("r.jsonl").read_text().splitlines()) == len(server.requests) > 2


@pytest.mark.parametrize("kind", CAUSES)
def test_submit_prints_findings_and_the_cause(server, cli, break_store, kind):
    fail_during_requests(server, break_store, kind)
    Path("a.diff").write_text(DIFF)
    Path("f.json").write_text(json.dumps({"findings": [FINDING]}))
    result = cli("submit", "--input", "a.diff", "--findings", "f.json", "--verifier", MODEL, "--format=json")
    assert result.status == 3 and CAUSES[kind] in result.json["notes"][0]
    assert [finding["disposition"] for finding in result.json["findings"]] == ["kept"]


@pytest.mark.parametrize("kind", CAUSES)
def test_a_loop_prints_findings_and_the_cause(server, cli, break_store, kind):
    fail_during_requests(server, break_store, kind)
    Path("a.diff").write_text(DIFF)
    result = cli("loop", "--input", "a.diff", "--model", MODEL)
    assert result.status == 3 and FINDING["message"] in result.out
    assert CAUSES[kind] in " ".join(result.out.split())


def test_replies_are_saved_when_a_lock_is_released(server, break_store):
    def generate_reply(request):
        other = break_store("locked")
        if request.is_verifier:
            other.execute("ROLLBACK")
        return make_reviewer_script(FINDING)(request)

    server.script = generate_reply
    assert anvil.review(input=DIFF, model=MODEL).status == "complete"
    assert anvil.review(input=DIFF, model=MODEL).usage.cached == len(server.requests) == 2


def test_an_unwritable_recording_keeps_the_findings(server, cli):
    def generate_reply(request):
        Path("r.jsonl").mkdir(exist_ok=True)
        return make_reviewer_script(FINDING)(request)

    server.script = generate_reply
    Path("a.diff").write_text(DIFF)
    result = cli("review", "--input", "a.diff", "--model", MODEL, "--record", "r.jsonl")
    assert result.status == 3 and FINDING["message"] in result.out and "r.jsonl" in result.out
    assert len(anvil.load_run().kept) == 1
