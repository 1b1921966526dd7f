"""The size of stored transcripts, relative to the diffs and replies as plain text.

`TRANSCRIPT_REPOSITORIES` lists git repositories, separated as in `PATH`, whose commits are measured too.
"""

import asyncio
import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from anvil.engine.settings import Settings
from anvil.models.messages import Backend, Reply, Request
from anvil.models.session import ModelSession
from anvil.packs.context import Workspace
from anvil.pipeline.executor import execute_plan
from anvil.pipeline.setup import open_plan
from anvil.store.store import Store
from benchmarks.harness import Measurement

REVIEW_COUNT = 2000
MODEL = "openai-chat:gpt-5"
_WORDS = re.findall(r"[a-z]{3,}", (Path(__file__).parents[1] / "docs/concepts.md").read_text())


class _ScriptedBackend(Backend):
    """Reports an added line in about `finding_rate` of the bundles, and confirms every finding."""

    def __init__(self, finding_rate: float) -> None:
        self.finding_rate, self.random = finding_rate, Random(0)

    def get_cache_identity(self, workspace: Workspace | None) -> str:
        return MODEL

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        sentence = " ".join(self.random.choices(_WORDS, k=15))
        match = re.search(r"(?ms)^## (\S+)\n.*?^(\d+) \+([^\n]{8,})", request.prompt.user)
        answer: dict[str, list[dict[str, object]]] = {"findings": []}
        if request.prompt.role == "verify":
            answer = {"verdicts": [{"finding": 1, "verdict": "confirmed", "reason": sentence}]}
        elif match and self.random.random() < self.finding_rate:
            location = {"path": match[1], "line": int(match[2]), "quote": match[3]}
            answer = {"findings": [{**location, "severity": "high", "message": sentence}]}
        return Reply(text=json.dumps(answer))


def measure_size(name: str, diffs: Sequence[str], finding_rate: float) -> Measurement:
    """Review `diffs`, and divide the pages of the transcripts' tables and indexes by the plain text."""
    backend = _ScriptedBackend(finding_rate)

    class ScriptedSession(ModelSession):
        def get_backend(self, spec: str, settings: Settings | None = None) -> Backend:
            return backend

    async def review_diffs(store: Store) -> int:
        plain_bytes = 0
        for diff in diffs:
            plan = open_plan(None, None, {"diff": diff}, model=MODEL)
            run = await execute_plan(plan, ScriptedSession(plan.settings, store))
            if calls := store.transcripts.load_calls(run_id=run.id):
                plain_bytes += len(diff.encode()) + sum(len(call.reply.encode()) for call in calls)
        return plain_bytes

    with TemporaryDirectory() as directory, Store(Path(directory)) as store:
        plain_bytes = asyncio.run(review_diffs(store))
        [(call_count,)] = store.execute("SELECT count(*) FROM calls")
        stored_bytes = _count_used_bytes(store)
        for table in ("calls", "texts"):  # Dropping a table frees its pages and those of its indexes.
            store.execute(f"DROP TABLE {table}")
        stored_bytes -= _count_used_bytes(store)
    detail = f"{len(diffs):,} reviews, {call_count:,} calls: {stored_bytes:,} bytes for {plain_bytes:,}"
    return Measurement(name, stored_bytes / plain_bytes, "x", at_most=2, detail=detail)


def _count_used_bytes(store: Store) -> int:
    [(used_bytes,)] = store.execute(
        "SELECT (page_count - freelist_count) * page_size"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    return int(used_bytes)


def generate_diffs(diff_count: int, line_count: int) -> list[str]:
    """Return diffs that each add a file of `line_count` random statements."""
    random = Random(line_count)
    return [
        f"--- /dev/null\n+++ b/src/module_{index}.py\n@@ -0,0 +1,{line_count} @@\n"
        + "".join("+{}_{} = {}({}, {})\n".format(*random.choices(_WORDS, k=5)) for _ in range(line_count))
        for index in range(diff_count)
    ]


def read_commit_diffs(repository: str) -> list[str]:
    """Return the diffs of the latest commits of `repository`."""
    command = ["git", "-C", repository, "log", "-p", "--no-merges", "--format=%x00", f"-{REVIEW_COUNT}"]
    output = subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")
    return [diff.lstrip() for diff in re.split(r"(?m)^\0$", output) if "\n@@ " in diff]


def measure() -> Iterator[Measurement]:
    for line_count in (10, 100):
        for finding_rate in (0, 1):
            name = f"Generated, {line_count} lines, a finding in {finding_rate:.0%} of bundles"
            yield measure_size(name, generate_diffs(REVIEW_COUNT, line_count), finding_rate)
    repositories = filter(None, os.environ.get("TRANSCRIPT_REPOSITORIES", "").split(os.pathsep))
    diffs = [diff for repository in repositories for diff in read_commit_diffs(repository)]
    for name, sizes in {"under 1 kB": range(1000), "1 to 100 kB": range(1000, 100_000)}.items():
        if selected := [diff for diff in diffs if len(diff) in sizes][:REVIEW_COUNT]:
            yield measure_size(f"Commits {name}, a finding in 50% of bundles", selected, 0.5)
