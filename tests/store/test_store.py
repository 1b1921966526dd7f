"""The store: durability, concurrent access and rejection of invalid files."""

import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import anvil
from anvil.engine.run import Run
from tests.support.model_server import make_reviewer_script
from tests.support.repos import build_new_files_diff
from tests.support.samples import DIFF, FINDING, MODEL, generate_files


def execute_sql(statement):
    with closing(sqlite3.connect(".anvil/store.sqlite")) as connection:
        return connection.execute(statement).fetchall()


def test_stored_run_round_trips_and_gives_the_same_anchors():
    run = anvil.submit(input=DIFF, findings=[FINDING])
    stored = anvil.load_run(run.id[:6])
    assert stored.model_dump() == run.model_dump()
    assert anvil.anchor(input=stored.input, findings=[FINDING]) == [run.findings[0].anchor]


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_cached_replies_survive_a_signal_during_the_run(server, signal_number, status):
    Path("a.diff").write_text(build_new_files_diff(generate_files(6)))
    Path("anvil.toml").write_text("bundle_chars = 500\nconcurrency = 1")
    reached, released = threading.Event(), threading.Event()

    def generate_reply(request):
        if len(server.requests) == 4:
            reached.set()
            released.wait(60)
        return {"findings": []}

    server.script = generate_reply
    with subprocess.Popen(
        [sys.executable, "-m", "anvil", "review", "--input", "a.diff", "--model", MODEL]
    ) as child:
        assert reached.wait(60)
        child.send_signal(signal_number)
    released.set()
    assert child.returncode == status and execute_sql("PRAGMA integrity_check") == [("ok",)]
    run = anvil.review(input="a.diff", model=MODEL)
    assert (run.status, run.usage.cached, run.usage.requests) == ("complete", 3, 3)


@pytest.mark.parametrize(("requests", "expected"), [(0, True), (1, True), (2, False)])
def test_an_exhausted_budget_is_a_field_and_is_derived_for_released_runs(server, requests, expected):
    server.script = make_reviewer_script(FINDING)
    run = anvil.review(input=DIFF, model=MODEL, budget={"requests": requests})
    released = Run.model_validate_json(run.model_dump_json(exclude={"is_budget_exhausted"}))
    assert (anvil.load_run().is_budget_exhausted, released.is_budget_exhausted) == (expected, expected)


def test_concurrent_connections_create_and_share_one_store():
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda _: anvil.submit(input=DIFF, findings=[FINDING]).id, range(24)))
    assert {id for (id,) in execute_sql("SELECT id FROM runs")} == set(ids) and len(set(ids)) == 24


def test_newer_or_corrupt_store_is_rejected_and_unmodified():
    anvil.review(input=DIFF)
    execute_sql("PRAGMA user_version = 99")
    with pytest.raises(anvil.InputError, match="format is 99"):
        anvil.review(input=DIFF)
    Path(".anvil/store.sqlite").write_text("not a database, " * 20)
    with pytest.raises(anvil.InputError, match="cannot be used as a store"):
        anvil.review(input=DIFF)
    assert Path(".anvil/store.sqlite").read_text().startswith("not a database")


def test_store_tracked_by_git_is_rejected(repo):
    repo.commit({".anvil/store.sqlite": "", "a.py": "a = 1\n"})
    with pytest.raises(anvil.InputError, match="tracked by git"):
        anvil.review("HEAD", repo=repo)


def test_store_is_git_ignored_even_if_its_directory_exists(repo):
    repo.commit({"a.py": "a = 1\n"})
    (repo.root / ".anvil").mkdir()
    anvil.review("HEAD", repo=repo)
    assert repo.git("status", "--porcelain") == ""


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_connection_is_closed_if_the_store_cannot_be_opened(monkeypatch, is_corrupt):
    Path(".anvil").mkdir()
    execute_sql("PRAGMA user_version = 99")
    if is_corrupt:
        Path(".anvil/store.sqlite").write_text("not a database, " * 20)
    connection = sqlite3.connect(".anvil/store.sqlite", isolation_level=None)
    monkeypatch.setattr(sqlite3, "connect", lambda *args, **kwargs: connection)
    with pytest.raises(anvil.InputError):
        anvil.review(input=DIFF)
    with pytest.raises(sqlite3.ProgrammingError, match="closed database"):
        connection.execute("SELECT 1")
