"""Rendering a run in each format, posting it to a pull request with a long history, and a review over MCP."""

import asyncio
import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from mcp import Client, StdioServerParameters

import anvil
from benchmarks.harness import ANVIL, Measurement, measure_command_seconds, measure_scaling, measure_seconds
from tests.support.github_server import TOKEN, URL, GitHubServer
from tests.support.repos import Repo


class _Change:
    """A branch that adds `size` lines, each with a finding."""

    def __init__(self, root: Path, size: int) -> None:
        files = {f"src/m{n}.py": "".join(f"call_{k}()\n" for k in range(20)) for n in range(size // 20)}
        self.repo = Repo(root / str(size))
        self.repo.commit({})
        self.repo.git("checkout", "-q", "-b", "feature")
        self.repo.commit(files)
        self.findings = [
            {"path": path, "quote": line, "severity": "high", "message": f"`{line}` hides <errors> | @{line}"}
            for path, text in files.items()
            for line in text.split()
        ]
        self.file = root / f"{size}.json"
        self.file.write_text(json.dumps(self.findings))
        self.run = anvil.submit(repo=self.repo, findings=self.findings, orientation="recall-first")

    def post_duplicate_findings(self) -> None:
        """Each finding is on the pull request already, so all must be matched and none posted again."""
        with (
            GitHubServer(self.repo) as github_server,
            patch.dict(os.environ, GITHUB_API_URL=github_server.api, GH_TOKEN=TOKEN),
        ):
            for finding in self.run.findings:
                github_server.open_thread(finding.path, finding.anchor.start, finding.message)
            if anvil.post(self.run, URL).comments:
                raise RuntimeError("A thread was opened twice.")

    async def run_mcp_session(self) -> None:
        server = StdioServerParameters(command=ANVIL, args=["mcp", "--repo", str(self.repo)])
        async with Client(server) as client:

            async def call_tool(tool: str, **arguments: object) -> dict:
                return (await client.call_tool(tool, arguments)).structured_content

            for bundle in (await call_tool("plan"))["remaining"]:
                await call_tool("plan", bundle=bundle)
            prompt = (await call_tool("submit", findings=self.findings))["verifier_prompt"]
            verdicts = [{"finding": n + 1, "verdict": "confirmed"} for n in range(len(self.findings))]
            result = await call_tool(
                "submit", verdicts=verdicts, ticket=re.findall(r'"ticket": "(\w+)"', prompt)[-1]
            )
            if result["status"] != "complete":
                raise RuntimeError(result["problems"])


def measure() -> Iterator[Measurement]:
    with TemporaryDirectory() as directory:
        small, large = (_Change(Path(directory), size) for size in (500, 5_000))
        for name in ("markdown", "sarif", "github"):
            render = getattr(anvil, f"to_{name}")
            yield Measurement(f"5,000 findings as {name}", measure_seconds(partial(render, large.run)), "s")
            yield from measure_scaling(
                f"Findings as {name}", partial(render, small.run), partial(render, large.run)
            )
        for change in (small, large):
            size = f"{len(change.findings):,}"
            submit = (ANVIL, "submit", "--repo", change.repo, "--findings", change.file, "--format", "github")
            elapsed = measure_command_seconds(*submit, "--orientation", "recall-first", repeats=1)
            yield Measurement(f"`anvil submit --format github`, {size} findings", elapsed, "s")
            yield Measurement(
                f"Posting {size} findings with {size} threads",
                measure_seconds(change.post_duplicate_findings, 2),
                "s",
            )
            elapsed = measure_seconds(lambda change=change: asyncio.run(change.run_mcp_session()), 1)
            yield Measurement(f"`anvil mcp` from start to a recorded run, {size} findings", elapsed, "s")
