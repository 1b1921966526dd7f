"""Parsers for the JSON events of `claude` and `codex`: the final answer, usage, tool calls and errors."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from anvil.models.budget import SpendingLimitReached
from anvil.models.messages import (
    AccountFailure,
    ContextLengthExceeded,
    ModelFailure,
    OverloadFailure,
    Reply,
    TransientFailure,
)

_MAX_TOOL_RESULT_CHARS = 4000
_ERROR_KINDS = (
    ("budget", SpendingLimitReached, "error_max_budget_usd"),
    ("turn limit", ModelFailure, "error_max_turns"),
    ("protocol", ModelFailure, "error_max_structured_output_retries"),
    (
        "prompt too long",
        ContextLengthExceeded,
        "(prompt|input) is too long|prompt_too_long|context_length_exceeded"
        "|(exceeds|out of room in) the (model's )?context window",
    ),
    (
        "authentication",
        AccountFailure,
        r"authentication_(failed|error)|invalid.api.key|not logged in|/login|(status|error):? 401\b",
    ),
    (
        "usage limit",
        AccountFailure,
        r"billing_error|credit balance|insufficient_quota|quota exceeded|hit your (\w+ )?limit"
        "|usage limit reached",
    ),
    ("rate limit", OverloadFailure, r"rate.limit|(status|error):? 429\b"),
    ("server error", OverloadFailure, r"overloaded|server_error|at capacity|(status|error):? 5\d\d\b"),
    ("connection", TransientFailure, "connection error|unable to connect|stream disconnected"),
)


class AgentOutput(NamedTuple):
    reply: Reply
    error: str | None = None
    """The error that the agent reported."""
    is_usage_partial: bool = False
    """The agent started, but ended without reporting its total usage."""


def classify_error(message: str) -> tuple[str, type[ModelFailure]]:
    """Return the name and the exception type of an agent's error `message`."""
    for name, failure_type, pattern in _ERROR_KINDS:
        if re.search(pattern, message, re.IGNORECASE):
            return name, failure_type
    return "failed", ModelFailure


def parse_claude_output(stdout: str) -> AgentOutput:
    """Parse the output of `claude -p`: JSON Lines, an array of the same events, or only the result."""
    events = _parse_events(stdout, ("type", "result", "structured_output"))
    if not events:
        return AgentOutput(Reply(text=stdout))
    results = [event for event in events if event.get("type", "result") == "result"]
    result = results[-1] if results else {}
    structured = result.get("structured_output")
    text = str(result.get("result") or "") if structured is None else json.dumps(structured)
    steps, usage_by_message, error_code = [], {}, None
    for event in events:
        if not isinstance(message := event.get("message"), dict):
            continue
        error_code = event.get("error")
        usage_by_message[message.get("id")] = message.get("usage") or {}  # Repeated for each content block.
        if isinstance(blocks := message.get("content"), list):
            steps += [_format_claude_block(block) for block in blocks]
    # `modelUsage` also covers auxiliary models, which `usage` omits.
    usages = [*(result.get("modelUsage") or {}).values()] or (
        [result.get("usage") or {}] if result else [*usage_by_message.values()]
    )

    def sum_tokens(*names: str) -> int:
        return sum(usage.get(name) or 0 for usage in usages for name in names)

    read_tokens = sum_tokens("cache_read_input_tokens", "cacheReadInputTokens")
    write_tokens = sum_tokens("cache_creation_input_tokens", "cacheCreationInputTokens")
    reply = Reply(
        text=text,
        cut_off=result.get("stop_reason") == "max_tokens",
        input_tokens=sum_tokens("input_tokens", "inputTokens") + read_tokens + write_tokens,
        cache_read_tokens=read_tokens,
        cache_write_tokens=write_tokens,
        output_tokens=sum_tokens("output_tokens", "outputTokens"),
        usd=result.get("total_cost_usd"),
        reasoning=_join_steps(steps, text),
    )
    subtype, error = result.get("subtype", "success"), None
    if result.get("is_error") or subtype != "success":
        status = result.get("api_error_status")
        codes = [subtype != "success" and subtype, error_code, status and f"status {status}"]
        details = [*codes, result.get("result"), *(result.get("errors") or ())]
        error = ": ".join(str(detail) for detail in details if detail) or "no details"
    return AgentOutput(reply, error, is_usage_partial=not result)


def parse_codex_output(stdout: str, answer: str | None) -> AgentOutput:
    """Parse the output of `codex exec --json`. `answer` is the text of its `-o` file, if it wrote one."""
    events = _parse_events(stdout, ("type",))
    usage: dict[str, Any] = {}
    steps, error, last_message = [], None, "" if events else stdout
    for event in events:
        match event:
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(last_message)}}:
                steps.append(last_message)
            case {"type": "item.completed", "item": {"type": "reasoning", "text": str(text)}}:
                steps.append(text)
            case {"type": "item.completed", "item": {"type": "command_execution", **item}}:
                steps.append(_format_tool_call("shell", item.get("command")))
                steps.append(_format_tool_result(item.get("aggregated_output")))
            case {"type": "item.completed", "item": {"type": str(name), **item}} if name != "error":
                steps.append(_format_tool_call(name, item))
            case {"type": "turn.completed", "usage": dict(usage)}:
                error = None  # An earlier error event announced a reconnection, which succeeded.
            case {"type": "turn.failed", "error": {"message": str(message)}} | {
                "type": "error",
                "message": str(message),
            }:
                error = message
    text = answer or last_message
    reply = Reply(
        text=text,
        input_tokens=usage.get("input_tokens") or 0,
        cache_read_tokens=usage.get("cached_input_tokens") or 0,
        cache_write_tokens=usage.get("cache_write_input_tokens") or 0,
        output_tokens=usage.get("output_tokens") or 0,
        reasoning=_join_steps(steps, text),
    )
    return AgentOutput(reply, error, is_usage_partial=bool(steps) and not usage)


def _parse_events(stdout: str, keys: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return the objects with any of `keys` in a JSON document, or else in JSON Lines."""
    values = []
    try:
        values.append(json.loads(stdout))
    except ValueError:
        for line in stdout.split("\n"):
            with suppress(ValueError):  # A warning, or a line that the output limit truncated.
                values.append(json.loads(line))
    events = [event for value in values for event in (value if isinstance(value, list) else [value])]
    return [event for event in events if isinstance(event, dict) and event.keys() & keys]


def _format_claude_block(block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "thinking", "thinking": str(text)}:
            return text
        case {"type": "tool_use", "name": str(name), "input": arguments}:
            return _format_tool_call(name, arguments)
        case {"type": "tool_result", "content": content}:
            return _format_tool_result(content)
    return ""


def _format_tool_call(name: str, arguments: Any) -> str:
    return f"Tool call: {name} {json.dumps(arguments, ensure_ascii=False)}"


def _format_tool_result(content: Any) -> str:
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    if len(text) > _MAX_TOOL_RESULT_CHARS:  # Truncate between lines, so that masking sees whole secrets.
        text = (
            text[:_MAX_TOOL_RESULT_CHARS].rpartition("\n")[0] + f"\n[truncated from {len(text)} characters]"
        )
    return f"Tool result: {text}"


def _join_steps(steps: list[str], answer: str) -> str | None:
    text = "\n\n".join(step for step in steps if step and step.strip() != answer.strip())
    return text.encode(errors="replace").decode() or None
