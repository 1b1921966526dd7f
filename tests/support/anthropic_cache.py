"""A simulation of Anthropic's documented prompt caching rules, at four characters per token."""

import json
from itertools import accumulate

MIN_CACHEABLE_TOKENS = 1024
LOOKBACK_BLOCKS = 20
MAX_BREAKPOINTS = 4


def _list_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class AnthropicCache:
    def __init__(self):
        self.usages = []
        self._prefixes = set()

    def compute_usage(self, body):
        """Return the `usage` of the request `body`, and write its breakpoints to the cache."""
        # The prefix order is tools, system, messages. These parameters invalidate only the messages.
        parameters = json.dumps([body.get(name) for name in ("tool_choice", "thinking", "output_config")])
        blocks = [("", block) for block in body.get("tools", []) + _list_blocks(body.get("system"))]
        for message in body["messages"]:
            blocks += [(parameters + message["role"], block) for block in _list_blocks(message["content"])]
        texts = [json.dumps(block | {"cache_control": None}, sort_keys=True) for _, block in blocks]
        prefixes = list(accumulate(scope + text for (scope, _), text in zip(blocks, texts, strict=True)))
        token_counts = list(accumulate(len(text) // 4 for text in texts))
        breakpoints = [index for index, (_, block) in enumerate(blocks) if block.get("cache_control")]
        if body.get("cache_control"):
            breakpoints.append(len(blocks) - 1)
        assert len(breakpoints) <= MAX_BREAKPOINTS
        breakpoints = [index for index in breakpoints if token_counts[index] >= MIN_CACHEABLE_TOKENS]
        searched = [
            index for end in breakpoints for index in range(max(0, end - LOOKBACK_BLOCKS + 1), end + 1)
        ]
        read_tokens = max(
            (token_counts[index] for index in searched if prefixes[index] in self._prefixes), default=0
        )
        cached_tokens = max((token_counts[index] for index in breakpoints), default=0)
        self._prefixes.update(prefixes[index] for index in breakpoints)
        usage = {
            "input_tokens": token_counts[-1] - cached_tokens,
            "cache_read_input_tokens": read_tokens,
            "cache_creation_input_tokens": cached_tokens - read_tokens,
        }
        self.usages.append(usage)
        return usage | {"output_tokens": 50}

    def compute_cost_ratio(self):
        """Return the input cost of all requests, as a fraction of their cost without caching."""
        uncached, read, written = map(sum, zip(*(usage.values() for usage in self.usages), strict=True))
        return (uncached + 0.1 * read + 1.25 * written) / (uncached + read + written)
