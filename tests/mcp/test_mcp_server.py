import asyncio
import json
import os
import re
import sys
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

import anvil
from anvil.api.agent_session import AgentSession
from anvil.cli.mcp_server import STEP_TOOLS, create_server
from anvil.filesystem import get_bundled_directory
from tests.support.publishing import CHARGE, NAMING, UNANCHORED, create_feature_branch
from tests.support.repos import build_new_files_diff

TWO_BUNDLES = build_new_files_diff(
    {name: f"{name[0]}_call()\n" + "filler()\n" * 50 for name in ("a.py", "b.py")}
)


def run_async_test(test):
    return wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


class Agent:
    def __init__(self, client):
        self.client = client

    async def call_tool(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def get_tool_error(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text

    async def list_tool_names(self):
        return [tool.name for tool in (await self.client.list_tools()).tools]


@asynccontextmanager
async def connect_agent(repo, **options):
    async with Client(create_server(AgentSession(repo.root, options))) as client:
        yield Agent(client)


def make_confirmed_verdicts(answer, *numbers):
    ticket = re.search(r'"ticket": "(\w+)"', answer["verifier_prompt"])[1]
    return {"ticket": ticket, "verdicts": [{"finding": n, "verdict": "confirmed"} for n in numbers]}


@run_async_test
async def test_sdk_client_completes_a_review_over_stdio(repo):
    arguments = ["-m", "anvil", "mcp", "--repo", str(create_feature_branch(repo))]
    command = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    notifications = []

    async def record_notification(message):
        notifications.append(message)

    async with Client(command, mode="legacy", message_handler=record_notification) as client:
        agent = Agent(client)
        await agent.call_tool("activate", domain="code-review")
        plan_result = await agent.call_tool("plan", target="main...HEAD")
        assert "charge(card)" in plan_result["prompt"] and plan_result["remaining"] == []
        assert (await agent.call_tool("code_review_read", path="stock.py"))["items"][0] == "1 def release():"
        anchors = (await agent.call_tool("anchor", findings=[CHARGE, UNANCHORED]))["anchors"]
        assert [anchor["status"] for anchor in anchors] == ["anchored", "unanchored"]
        pending = await agent.call_tool("submit", findings=[CHARGE, UNANCHORED], reviewer="agent-a")
        assert CHARGE["message"] in pending["verifier_prompt"]
        assert not re.search("Invented|Rules:|Save the order first", pending["verifier_prompt"])
        assert anvil.runs(repo=repo) == []
        result = await agent.call_tool("submit", **make_confirmed_verdicts(pending, 1))
    assert [message.method for message in notifications] == ["notifications/tools/list_changed"]
    run = anvil.load_run(result["id"], repo=repo)
    assert (run.status, run.reviewers, run.provenance.verifier) == ("complete", ("agent-a",), "outside")
    assert {f.path: f.disposition for f in run.findings} == {"pay.py": "kept", "ghost.py": "deferred"}


@run_async_test
async def test_evidence_tools_are_listed_only_while_their_pack_is_active(repo):
    async with connect_agent(create_feature_branch(repo)) as agent:
        assert await agent.list_tool_names() == list(STEP_TOOLS)
        async with agent.client.listen(tools_list_changed=True) as events:
            await agent.call_tool("activate", domain="code-review")
            await asyncio.wait_for(anext(aiter(events)), 5)
        assert await agent.list_tool_names() == [*STEP_TOOLS, "code_review_read", "code_review_search"]
        assert [d["id"] for d in (await agent.call_tool("domains"))["domains"] if d["active"]] == [
            "code-review"
        ]
        assert "Call `plan` first" in await agent.get_tool_error("code_review_read", path="pay.py")
        await agent.call_tool("plan")
        await agent.call_tool("deactivate", domain="code-review")
        assert await agent.list_tool_names() == list(STEP_TOOLS)
        assert "need `activate`" in await agent.get_tool_error("code_review_read", path="pay.py")


@run_async_test
async def test_finding_schema_is_published_and_a_malformed_finding_does_not_reject_others(repo):
    async with connect_agent(create_feature_branch(repo)) as agent:
        [anchor] = [tool for tool in (await agent.client.list_tools()).tools if tool.name == "anchor"]
        assert {"path", "quote"} <= anchor.input_schema["properties"]["findings"]["items"][
            "properties"
        ].keys()
        assert "`submit`" in (await agent.call_tool("plan"))["next"]
        result = await agent.call_tool("submit", findings=[{"path": "pay.py"}, CHARGE], verify=False)
        assert (result["status"], len(result["findings"]), len(result["problems"])) == ("partial", 1, 1)


@run_async_test
async def test_evidence_tools_enforce_the_limits_and_the_gate(repo):
    create_feature_branch(repo).commit({"long.py": "x = 1\n" * 500, ".env": "A=1\n"})
    async with connect_agent(repo) as agent:
        await agent.call_tool("activate", domain="code-review")
        plan_result = await agent.call_tool("plan")
        long = await agent.call_tool("code_review_read", path="long.py")
        assert (len(long["items"]), long["truncated"]) == (200, True) and "long.py" in long["provenance"]
        for path in (".env", "../gitconfig"):
            assert "may not be read" in await agent.get_tool_error("code_review_read", path=path)
        calls = [agent.client.call_tool("code_review_search", {"text": "step"}) for _ in range(10)]
        assert sum(not result.is_error for result in await asyncio.gather(*calls)) == 5
        await agent.call_tool("plan", bundle=plan_result["bundle"])
        assert "limit" in await agent.get_tool_error("code_review_search", text="step")


@run_async_test
async def test_coverage_counts_only_requested_bundles(repo):
    async with connect_agent(repo, bundle_chars=800) as agent:
        [other] = (await agent.call_tool("plan", input=TWO_BUNDLES))["remaining"]
        assert "was not taken up" in await agent.get_tool_error("submit", findings=[], bundles=[other])
        partial_result = await agent.call_tool("submit", findings=[])
        assert (partial_result["status"], partial_result["coverage"]) == (
            "partial",
            {"reviewed": 1, "skipped": 1},
        )
        await agent.call_tool("plan", input=TWO_BUNDLES)
        assert "b_call()" in (await agent.call_tool("plan", bundle=other))["prompt"]
        assert (await agent.call_tool("submit", findings=[]))["status"] == "complete"
        assert "No review is open" in await agent.get_tool_error("submit", findings=[])


@run_async_test
async def test_reviewer_cannot_verify_its_own_findings(repo):
    self_confirmed = {
        **CHARGE,
        "verdict": "confirmed",
        "disposition": "kept",
        "anchor": {"status": "anchored"},
    }
    verdicts = [{"finding": 1, "verdict": "confirmed"}]
    async with connect_agent(create_feature_branch(repo)) as agent:
        await agent.call_tool("plan")
        assert "in the next" in await agent.get_tool_error(
            "submit", findings=[self_confirmed], verdicts=verdicts
        )
        assert "Submit `findings` first" in await agent.get_tool_error("submit", verdicts=verdicts)
        stale = await agent.call_tool("submit", findings=[NAMING])
        await agent.call_tool("submit", findings=[self_confirmed])
        assert "ticket" in await agent.get_tool_error("submit", **make_confirmed_verdicts(stale, 1))
        [finding] = (await agent.call_tool("submit", findings=[self_confirmed], verify=False))["findings"]
        assert (finding["verdict"], finding["disposition"]) == ("not-verified", "deferred")


@run_async_test
async def test_verifier_model_replaces_the_agent_verdicts(repo, server):
    async with connect_agent(create_feature_branch(repo), verifier="openai-chat:m") as agent:
        await agent.call_tool("plan")
        [finding] = (await agent.call_tool("submit", findings=[CHARGE]))["findings"]
    assert finding["verdict"] == "confirmed" and len(server.requests) == 1


@run_async_test
async def test_a_structured_input_is_anchored_by_locator(repo):
    file = get_bundled_directory("fixtures") / "project-management" / "happy-path.json"
    expected = anvil.review(input=file, domain="project-management").kept[0]
    finding = {
        "path": expected.path,
        "locator": expected.anchor.locator,
        "severity": "high",
        "message": "It blocks.",
    }
    async with connect_agent(repo) as agent:
        await agent.call_tool(
            "plan", domain="project-management", input=json.loads(file.read_text())["input"]
        )
        pending = await agent.call_tool("submit", findings=[finding])
        assert expected.anchor.fact in pending["verifier_prompt"]
        assert (await agent.call_tool("submit", **make_confirmed_verdicts(pending, 1)))["findings"][0][
            "disposition"
        ] == "kept"


@pytest.mark.parametrize(
    ("tool", "arguments", "expected_message"),
    [
        ("activate", {"domain": "code-reveiw"}, "Did you mean 'code-review'"),
        ("deactivate", {"domain": "code-review"}, "not active"),
        ("plan", {"taget": "HEAD"}, "Did you mean 'target'"),
        ("plan", {"input": "../gitconfig"}, "is outside"),
        ("plan", {"input": "-"}, "Check the path"),
        ("plan", {"input": "no diff\nat all"}, "not a unified diff"),
        ("anchor", {}, "findings: this field is required"),
    ],
)
@run_async_test
async def test_invalid_call_returns_an_error_with_a_hint(repo, tool, arguments, expected_message):
    async with connect_agent(create_feature_branch(repo)) as agent:
        assert expected_message in await agent.get_tool_error(tool, **arguments)
        await agent.call_tool("plan")


def test_the_run_opens_in_the_review_notebook(repo, cli):
    async def review_over_mcp():
        async with connect_agent(create_feature_branch(repo)) as agent:
            await agent.call_tool("plan")
            pending = await agent.call_tool("submit", findings=[CHARGE])
            return (await agent.call_tool("submit", **make_confirmed_verdicts(pending, 1)))["id"]

    result = cli(
        "report", "review", "-p", "run", asyncio.run(review_over_mcp()), "-p", "repo", repo, "--out", "out"
    )
    assert result.status == 0, result.err
    assert CHARGE["message"] in Path("out/review.html").read_text()


@run_async_test
async def test_a_large_plan_fits_the_declared_result_limit(repo):
    diff = build_new_files_diff({f"{'directory/' * 20}m{n}.py": "x = 1\n" * 60 for n in range(120)})
    repo.commit({"a.py": "x = 1\n"})
    async with connect_agent(repo) as agent:
        tools = {tool.name: tool for tool in (await agent.client.list_tools()).tools}
        plan = await agent.call_tool("plan", input=diff)
    assert 50_000 < len(json.dumps(plan)) < tools["plan"].meta["anthropic/maxResultSizeChars"]
    assert sum(bundle["path_count"] for bundle in plan["bundles"]) == 120
