"""The content of a model call as titled sections, and its plain-text form."""

import json
from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import Literal, NamedTuple

from anvil.engine.model_call import ModelCall
from anvil.engine.run import Usage
from anvil.engine.text import escape_control_characters, format_count
from anvil.reporting.summary import format_usage

_MIN_SHARED_CHARS = 200


class Section(NamedTuple):
    """One text of a call, such as a message or a tool result."""

    kind: Literal["prompt", "reply", "tool", "error"]
    title: str
    text: str


def iter_sections(call: ModelCall) -> Iterator[Section]:
    """Yield everything that the model was sent and that it replied, in order."""
    yield Section("prompt", "System prompt", call.system)
    if call.reply_schema:
        yield Section("prompt", "Reply schema", json.dumps(call.reply_schema, ensure_ascii=False))
    if call.tools:
        yield Section("prompt", "Tools", "\n".join(json.dumps(t, ensure_ascii=False) for t in call.tools))
    yield Section("prompt", "User prompt", call.user)
    for number, turn in enumerate(call.turns, 1):
        if turn.reasoning:
            yield Section("reply", f"Turn {number}: reasoning", turn.reasoning)
        if turn.text or not turn.tool_calls:
            yield Section("reply", f"Turn {number}: reply{' (cut off)' * turn.is_cut_off}", turn.text)
        for tool_call in turn.tool_calls:
            yield Section("reply", f"Turn {number}: tool call", f"{tool_call.name} {tool_call.arguments}")
            if tool_call.result is not None:
                yield Section("tool", f"Turn {number}: tool result", tool_call.result)
        if turn.correction:
            yield Section("error", f"Turn {number}: correction", turn.correction)
    if call.error:
        yield Section("error", "Error", call.error)


def get_displayed_usage(call: ModelCall) -> Usage:
    """Return the original usage of the call's replies, or what it was billed if that is more."""
    return max(call.original_usage, call.usage, key=lambda usage: usage.tokens)


def describe_call(call: ModelCall) -> dict[str, str]:
    """Return the call's model, input, usage and time, by name."""
    usage = get_displayed_usage(call)
    values = {
        "Model": call.model,
        "Reviewer": call.reviewer if call.reviewer != call.model else None,
        "Input": call.bundle or call.label,
        "Round": call.round and str(call.round),
        "Options": (call.config or call.options) and json.dumps(call.config | (call.options or {})),
        "Usage": format_usage(usage) + " (cached or replayed)" * call.is_cached,
        "Prompt cache": usage.cache_read_tokens and f"{format_count(usage.cache_read_tokens, 'token')} read",
        "Time": usage.seconds and f"{usage.seconds:,.2f} s",
        "Started": f"{call.started:%Y-%m-%d %H:%M:%S} UTC",
    }
    return {name: str(value) for name, value in values.items() if value}


def format_calls(calls: Sequence[ModelCall]) -> Iterator[str]:
    """Format each call. A long prompt is printed once, and every text is prefixed so it is no heading."""
    first_call_numbers: dict[str, int] = {}
    for number, call in enumerate(calls, 1):
        lines = [f"=== Call {number}: {call.role} ==="]
        lines += [f"{name}: {' '.join(value.split())}" for name, value in describe_call(call).items()]
        for kind, title, text in iter_sections(call):
            is_shared = kind == "prompt" and len(text) >= _MIN_SHARED_CHARS
            if is_shared and first_call_numbers.setdefault(text, number) != number:
                lines.append(f"--- {title}: as in call {first_call_numbers[text]} ---")
            else:
                lines += [f"--- {title} ---", indent(escape_control_characters(text), "| ", lambda _: True)]
        yield "\n".join(lines)
