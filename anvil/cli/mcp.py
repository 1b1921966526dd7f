"""`anvil mcp`."""

import asyncio
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from anvil.api.agent_session import AgentSession
from anvil.cli import options
from anvil.engine.errors import InputError
lazy from anvil.cli.mcp_server import serve_stdio


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--repo", metavar="DIR", help="the repository or directory to serve (default: .)")
    parser.add_argument(
        "--verifier", metavar="SPEC", help="a model that verifies the findings instead of the agent"
    )
    parser.add_argument("--store", metavar="DIR", help="the directory that stores runs (default: .anvil)")
    options.add_settings_arguments(parser)
    options.add_policy_arguments(parser)


def run_command(args: Namespace) -> int:
    if find_spec("mcp") is None:
        raise InputError(
            "`anvil mcp` needs the MCP SDK. Install anvil with its `mcp` extra: pip install '.[mcp]'."
        )
    api_options = options.get_api_options(args)
    asyncio.run(serve_stdio(AgentSession(Path(api_options.pop("repo", ".")), api_options)))
    return 0
