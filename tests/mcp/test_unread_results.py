"""MCP results list the changed files that were not read."""

import pytest

from tests.mcp.test_mcp_server import connect_agent, run_async_test

BINARY, GENERATED = {"path": "blob.bin", "reason": "binary"}, {"path": "dist/a.js", "reason": "default-path"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [BINARY, GENERATED]), ({"allow_unread": "binary"}, [GENERATED]), ({"exclude": "dist/"}, [BINARY])],
)
@run_async_test
async def test_plan_and_submit_list_unread_files(repo, options, expected):
    repo.commit({"a.py": "a = 1\n", "blob.bin": bytes(range(256)), "dist/a.js": "run();\n"})
    async with connect_agent(repo, **options) as agent:
        assert (await agent.call_tool("plan", target="HEAD"))["unread"] == expected
        assert (await agent.call_tool("submit", findings=[]))["unread"] == expected
