"""Calling evidence tools through a scripted model."""

import anvil
from tests.support.samples import MODEL


def run_tool_calls(server, calls, *target, **options):
    """Review `target` with a model that makes `calls`, and return the result of each."""
    replies = iter([*calls, {"findings": []}])
    server.script = lambda request: next(replies)
    anvil.review(*target, model=MODEL, **options)
    return server.requests[-1].turns[2:]
