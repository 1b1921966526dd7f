"""The probe on a real cluster of processes."""

import shutil

import pytest
from distributed import Client, LocalCluster

import anvil
from anvil.evaluation import distributed as cluster
from anvil.lab.probing import probe as probe_module
from tests.support.packs import DOMAINS, USER_PACK_ID, create_user_pack, make_anchorer_source, replace_in_file
from tests.support.samples import DIFF

pytestmark = pytest.mark.xdist_group("probe-cluster")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path_factory.mktemp("dask"))}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as running, Client(running) as connected:
        yield connected


def test_cluster_results_equal_local_results(client):
    options = {"domain": DOMAINS[:6], "derive": True, "per_kind": 4}
    assert anvil.probe(**options, client=client).trials == anvil.probe(**options).trials


def test_secrets_are_masked_before_inputs_are_sent(client, monkeypatch):
    key, sent = "ghp_" + "a1B2" * 9, []
    monkeypatch.setattr(
        probe_module,
        "map_work",
        lambda *work, client: sent.append(repr(work[1])) or cluster.map_work(*work, client),
    )
    assert anvil.probe(input=DIFF.replace("len(values)", f"'{key}'"), client=client).passed
    assert "[MASKED-" in sent[0]
    assert key not in sent[0]


def test_user_pack_is_sent_and_survives_a_killed_worker(client, tmp_path, monkeypatch):
    kill_marker = tmp_path / "fuse"
    directory = create_user_pack(
        make_anchorer_source(
            "import os, signal",
            f"if claim.locator and os.path.exists({str(kill_marker)!r}):",
            f"    os.remove({str(kill_marker)!r})",
            "    os.kill(os.getpid(), signal.SIGKILL)",
            "return anchor_claim(claim, subject)",
        )
    )
    options = {"domain": [USER_PACK_ID, "code-review"], "packs": directory, "derive": True}
    local = anvil.probe(**options)

    def map_without_shared_disk(*work, client):
        shutil.rmtree(directory)
        kill_marker.touch()
        return cluster.map_work(*work, client)

    monkeypatch.setattr(probe_module, "map_work", map_without_shared_disk)
    remote = anvil.probe(**options, client=client)
    assert not kill_marker.exists()
    assert (remote.rows, remote.trials) == (local.rows, local.trials)


def test_pack_data_files_are_sent_and_pack_errors_match_local_errors(client):
    directory = create_user_pack(
        "from pathlib import Path\nWORDS = (Path(__file__).parent / 'data/words.txt').read_text()"
    )
    (directory / "data").mkdir()
    (directory / "data/words.txt").write_text("fast")
    assert anvil.probe(domain=USER_PACK_ID, packs=directory, client=client).passed
    replace_in_file(
        directory / "work_items.py", "WORDS =", "pack = replace(pack, source=lambda data: 1 / 0)\nWORDS ="
    )
    local, remote = (
        anvil.probe(domain=USER_PACK_ID, packs=directory, client=selected_client)
        for selected_client in (None, client)
    )
    assert (remote.rows, remote.diagnoses) == (local.rows, {USER_PACK_ID: "failed to load"})


def test_repository_target_gives_the_same_trials_with_a_client(client, repo):
    lines = [f"value_{n} = compute({n})\n" for n in range(30)]
    repo.commit({"app.py": "".join(lines[:-1])})
    repo.commit({"app.py": "".join(lines)})
    assert anvil.probe("HEAD", repo=repo, client=client).trials == anvil.probe("HEAD", repo=repo).trials
