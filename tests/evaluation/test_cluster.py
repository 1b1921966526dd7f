"""Experiments on a real loopback cluster whose workers have separate working directories."""

import os
import signal
import threading
from pathlib import Path

import pytest
from pydantic_ai.models.openai import OpenAIChatModel

import anvil
from anvil.evaluation.distributed import map_work
from anvil.store.store import Store
from tests.support.benchmarks import make_case, make_false_positive, make_true_positive
from tests.support.model_server import make_reviewer_script

distributed = pytest.importorskip("distributed", reason="NOT TESTED: the dask extra is not installed")

MODEL = "openai-chat:m"
CASES = 12


@pytest.fixture
def client(server, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path / "dask"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(lambda dask_worker: os.chdir(dask_worker.local_directory))
        yield client


def kill_a_worker_in_mid_run(server, client):
    """Kill one worker, with its requests unanswered, once every review has started."""
    client.wait_for_workers(2)
    script, victim = server.script, min(client.run(os.getpid).values())
    barrier = threading.Barrier(CASES, timeout=60)

    def respond_after_killing_worker(request):
        if barrier.wait() == 0:
            server.script = script
            os.kill(victim, signal.SIGKILL)
        barrier.wait()
        return script(request)

    server.requests.clear()
    server.script = respond_after_killing_worker


@pytest.fixture
def data(server):
    server.script = make_reviewer_script(
        *(make_true_positive(n) if n % 3 else make_false_positive(n) for n in range(CASES))
    )
    return anvil.Dataset([make_case(n) for n in range(CASES)])


def test_killed_worker_loses_and_duplicates_no_results(server, client, data):
    local = anvil.experiment(data, MODEL, store="alone")
    kill_a_worker_in_mid_run(server, client)
    clustered = anvil.experiment(data, MODEL, client=client)
    # The lost requests are charged too.
    assert 2 * CASES < len(server.requests) <= clustered.usage.requests
    assert clustered.status == "complete" and clustered.findings.equals(local.findings)
    assert clustered.reviews.drop("seconds").equals(local.reviews.drop("seconds"))
    with Store(Path(".anvil")) as store:
        assert store.execute("SELECT count(*) FROM replies") == [(2 * CASES,)]
        assert {run.id for run in clustered.runs.values()} == {row["id"] for row in store.list_runs()}
    assert anvil.experiment(data, MODEL).usage.requests == 0
    assert map_work(abs, [-1, -1, 2], client) == [1, 1, 2]
    config = anvil.ModelConfig(MODEL, base_url=f"{server.url}/own/v1", reasoning_effort="high")
    assert anvil.experiment(data, config, client=client, verifier="none").status == "complete"
    assert {(r.path, r.body["reasoning_effort"]) for r in server.requests[-CASES:]} == {
        ("/own/v1/chat/completions", "high")
    }
    with pytest.raises(anvil.InputError, match="cannot be sent to Dask workers"):
        anvil.experiment(data, OpenAIChatModel("m"), client=client)


def test_cluster_does_not_exceed_budget(server, client, data, monkeypatch):
    kill_a_worker_in_mid_run(server, client)
    truncated = anvil.experiment(data, MODEL, budget={"requests": 2 * CASES}, client=client)
    assert len(server.requests) <= truncated.usage.requests == 2 * CASES
    assert (
        truncated.status != "complete"
    )  # The lost requests were charged, so the budget could not cover all.
    assert anvil.experiment(data, MODEL, client=client).status == "complete"

    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/other")
    with pytest.raises(anvil.InputError, match="another endpoint"):
        anvil.experiment(data, MODEL, client=client)
