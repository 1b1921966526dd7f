"""Decide which part of each request the provider should write to its prompt cache."""

from typing import Any, NamedTuple

lazy from pydantic_ai.models import Model

from anvil.models.messages import Reply, Request
from anvil.models.provider_models import has_base_class, has_openai_name

# A write costs 0.25 of the input price extra, and a read saves 0.9 of it.
_BREAK_EVEN_REUSE_RATE = 0.25 / 0.9
_MIN_SAMPLE_SIZE = 8


class CachePlan(NamedTuple):
    model_settings: dict[str, Any]
    breakpoint_turns: tuple[int, ...] = ()
    """The user turns that end in a breakpoint: 0 is the prompt, and 1 is the first tool results."""
    preserves_tool_choice: bool = False
    """Whether the final turn must ask for the answer in text, because `tool_choice` is in the cache key."""


class PromptCachePolicy:
    """The caching decisions for one model. A prefix is written only if it is likely to be read."""

    def __init__(self, model: Model, model_settings: dict[str, Any]) -> None:
        option_names = {*model_settings, *(model.settings or {})} - {"openai_prompt_cache_key"}
        self._is_user_configured = any("cache" in name for name in option_names)
        self._has_breakpoints = bool(model.profile.get("supports_cache"))
        self._is_anthropic_api = has_base_class(model, "AnthropicModel")
        self._is_claude = self._is_anthropic_api or "claude" in model.model_name
        self._is_openai = model.system in ("openai", "azure") and has_openai_name(model)
        self._seen_prefixes: set[str] = set()
        self._conversation_count = self._tool_loop_count = 0

    def plan_request(self, request: Request) -> CachePlan:
        if self._is_user_configured:
            return CachePlan({})
        prefix = "".join(request.part_hashes[part] for part in ("instructions", "rules", "tools"))
        settings: dict[str, Any] = {"openai_prompt_cache_key": prefix} if self._is_openai else {}
        if not self._has_breakpoints:
            return CachePlan(settings)
        is_prefix_repeated = prefix in self._seen_prefixes
        self._seen_prefixes.add(prefix)
        # A correction is the last attempt, so it sets `tool_choice`, and Claude's cached messages are lost.
        is_correction = any(turn.kind == "correction" for turn in request.history)
        if (
            not request.tools
            or (is_correction and self._is_claude)
            or not (request.history or self._is_tool_loop_likely())
        ):
            # Without this setting, an OpenAI model that bills cache writes would write the entire prompt.
            if is_prefix_repeated or self._is_openai:
                settings["cache"] = {"messages": False}
            return CachePlan(settings)
        if not self._is_anthropic_api:
            return CachePlan(settings | {"cache": True}, preserves_tool_choice=self._is_claude)
        # The previous request's breakpoint is repeated, because the API looks back only 20 blocks from each.
        turn_index = len(request.history)
        turns = (turn_index - 1,) if request.is_final_turn else (turn_index - 1, turn_index)
        return CachePlan({"cache": {"messages": False}}, turns, preserves_tool_choice=True)

    def record_reply(self, request: Request, reply: Reply) -> None:
        """Count how often the model starts a tool loop when it is offered tools."""
        if request.tools and not request.history:
            self._conversation_count += 1
            self._tool_loop_count += bool(reply.calls)

    def _is_tool_loop_likely(self) -> bool:
        return (
            self._conversation_count < _MIN_SAMPLE_SIZE
            or self._tool_loop_count >= _BREAK_EVEN_REUSE_RATE * self._conversation_count
        )
