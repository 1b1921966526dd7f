import hashlib
import json
import random
import threading
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import polars as pl
import pytest

import anvil
from anvil.datasets import downloads
from anvil.datasets import public_benchmarks as public
from anvil.datasets.cases import CaseResult
from tests.support.benchmarks import PUBLIC_DATA_DIRECTORY, needs_public

pytestmark = pytest.mark.xdist_group("public-data")


@cache
def compare_martian(judge):
    return anvil.compare("martian", data_dir=PUBLIC_DATA_DIRECTORY, judge=judge)


@needs_public
def test_martian_reproduces_all_24_published_rows():
    published = json.loads(
        (PUBLIC_DATA_DIRECTORY / "martian/offline/analysis/benchmark_dashboard.json").read_text()
    )
    rows = 0
    for judge, model in published["models"].items():
        short = next(short for short, full in public.MARTIAN_JUDGES.items() if full == judge)
        for row in compare_martian(short).leaderboard.iter_rows(named=True):
            ours = {name: round(100 * row[name], 1) for name in ("precision", "recall", "f1")}
            ours |= {"tp": row["tp"], "fp": row["fp"], "fn": row["fn"], "num_prs": row["reviews"]}
            assert ours == model["overall_metrics"][row["reviewer"]]
            rows += 1
    assert rows == 24
    assert anvil.compare("martian", data_dir=PUBLIC_DATA_DIRECTORY).leaderboard.equals(
        compare_martian("opus").leaderboard
    )
    assert compare_martian("opus").judge_agreement["kappa"].is_between(0.92, 0.95).to_list() == [True] * 3


@needs_public
def test_aacr_precision_equals_acceptance_rate():
    def count_comments_by_source(kind):
        samples = json.loads((PUBLIC_DATA_DIRECTORY / f"aacr/dataset/{kind}_samples.json").read_text())
        return Counter(c["source_model"] or "people" for sample in samples for c in sample["comments"])

    correct, wrong = count_comments_by_source("positive"), count_comments_by_source("negative")
    comparison = anvil.compare("aacr", data_dir=PUBLIC_DATA_DIRECTORY)
    leaderboard = comparison.leaderboard
    assert "best precision" in comparison.sentence and comparison.panel is None
    assert dict(leaderboard.select("reviewer", "precision").rows()) == {
        name: pytest.approx(correct[name] / (correct[name] + wrong[name])) for name in correct
    }
    assert (leaderboard["tp"].sum(), leaderboard["fp"].sum()) == (1505, 640)
    everything = anvil.calibrate(comparison.results).baselines.filter(orientation="recall-first")
    assert everything.select("tp", "fp", "fn").row(0) == (1505, 640, 0)


@needs_public
@pytest.mark.parametrize("judge", public.MARTIAN_JUDGES)
def test_panel_f1_is_within_two_points_of_best_tool(judge):
    assert compare_martian(judge).panel_summary["f1"] >= compare_martian(judge).leaderboard["f1"][0] - 0.02


@needs_public
def test_martian_calibration_approaches_target_precision():
    held_out = anvil.calibrate(compare_martian("opus").results, target_precision=0.7).held_out
    assert held_out["precision"] >= 0.65 and held_out["recall"] >= 0.35


def shuffle_labels(results, groups):
    """Return the same comments, with the labels in `groups` shuffled."""
    reviewed = []
    for review in results.case_results:
        labels = [{"defects": c.defects, "counted": c.counted} for c in review.comments]
        if review.case in groups:
            random.Random(review.reviewer).shuffle(labels)
        comments = [c.model_copy(update=label) for c, label in zip(review.comments, labels, strict=True)]
        reviewed.append(CaseResult(review.reviewer, review.case, comments=comments))
    return replace(results, case_results=tuple(reviewed))


@needs_public
def test_shuffling_held_out_labels_cannot_change_what_is_kept():
    results, panel = compare_martian("opus").results, compare_martian("opus").panel
    fitted = anvil.calibrate(results, target_precision=0.7)
    for groups, before, again in [
        (panel.folds[0], panel.findings, lambda other: anvil.compare(other).panel.findings),
        (
            fitted.findings.filter("held_out")["group"].to_list(),
            fitted.findings,
            lambda other: anvil.calibrate(other, target_precision=0.7).findings,
        ),
    ]:
        one, other = (
            frame.filter(pl.col("group").is_in(groups)).sort("case", "id", "author")
            for frame in (before, again(shuffle_labels(results, groups)))
        )
        assert one["kept"].any() and not one["right"].equals(other["right"])
        assert one.select("id", "score", "kept").equals(other.select("id", "score", "kept"))


@pytest.fixture
def served_file(tmp_path, monkeypatch, repo):
    """Serve a fake AACR on loopback. Its one pull request forked before the base branch advanced."""

    def commit_file(path):
        (repo.root / path).write_text("x = 1\n")
        repo.git("add", path)
        repo.git("commit", "-m", path)
        return repo.git("rev-parse", "HEAD").strip()

    fork = commit_file("old.py")
    base = commit_file("unrelated.py")
    repo.git("checkout", "-b", "topic", fork)
    note = {
        "path": "new.py",
        "side": "right",
        "source_model": "m",
        "from_line": 1,
        "to_line": 1,
        "category": "c",
    }
    pull_request = {
        "githubPrUrl": "https://github.com/o/r/pull/1",
        "source_commit": base,
        "target_commit": commit_file("new.py"),
    }
    site, checksums = tmp_path / "site", {}
    for kind in ("positive", "negative"):
        file = site / "o/bench/c0/dataset" / f"{kind}_samples.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([{**pull_request, "comments": [{**note, "note": f"A {kind} one.\n"}]}]))
        checksums[f"dataset/{file.name}"] = hashlib.sha256(file.read_bytes()).hexdigest()
    pins = {"aacr": {"repository": "o/bench", "commit": "c0", "checksums": checksums}}
    (tmp_path / "pins.json").write_text(json.dumps(pins))
    repo.git("clone", "--bare", ".", str(tmp_path / "github/o/r"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(downloads, "HOST", f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setattr(downloads, "PINS", tmp_path / "pins.json")
        monkeypatch.setattr(public, "GITHUB", str(tmp_path / "github"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        http.shutdown()


def test_a_download_is_checked_and_then_cached(served_file):
    true = served_file.read_text()
    served_file.write_text("[]")
    with pytest.raises(anvil.AnvilError, match="pinned checksum"):
        anvil.load_dataset("aacr")
    served_file.unlink()
    with pytest.raises(anvil.AnvilError, match="could not be downloaded"):
        anvil.load_dataset("aacr")
    served_file.write_text(true)
    anvil.load_dataset("aacr")
    served_file.unlink()
    assert anvil.experiment("aacr").totals().select("tp", "fp").rows() == [(1, 1)]


def test_oversized_download_is_rejected_and_not_cached(served_file, monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "_MAX_DOWNLOAD_BYTES", 10)
    with pytest.raises(anvil.AnvilError, match="pinned checksum"):
        anvil.load_dataset("aacr")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_corrupt_cache_file_is_downloaded_again(served_file, tmp_path, capfd):
    anvil.load_dataset("aacr")
    cached_file = tmp_path / "cache/anvil/aacr-c0/dataset" / served_file.name
    cached_file.write_text("[]")
    anvil.load_dataset("aacr")
    assert cached_file.read_bytes() == served_file.read_bytes()
    assert "Downloading" not in capfd.readouterr().err


def test_data_dir_checksum_mismatch_adds_a_note(served_file):
    served_file.write_text("[]")
    assert "not the pinned file" in anvil.load_dataset("aacr", served_file.parents[1]).notes[-1]
    with pytest.raises(anvil.InputError, match="holds no aacr/dataset"):
        anvil.experiment("aacr", data_dir=".")


def test_aacr_diffs_run_from_the_merge_base(served_file):
    with pytest.raises(anvil.InputError, match="fetch=True"):
        anvil.load_dataset("aacr", clones=Path("clones"))
    data = anvil.load_dataset("aacr", clones="clones", fetch=True)
    assert "+++ b/new.py" in data.cases[0].input["diff"] and "unrelated" not in data.cases[0].input["diff"]
    assert anvil.experiment(data, "checks").reviewers == ["checks", "m"]
