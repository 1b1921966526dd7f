"""The backend for model APIs, through pydantic-ai. Its import takes a second, so a cached run skips it."""

import asyncio
import os
import re
from contextlib import AsyncExitStack
from functools import cached_property
from typing import Any, cast

lazy from pydantic_ai import messages
lazy from pydantic_ai.models import Model, ModelRequestParameters
lazy from pydantic_ai.output import OutputObjectDefinition
lazy from pydantic_ai.settings import ModelSettings
lazy from pydantic_ai.tools import ToolDefinition

from anvil.engine.errors import InputError
from anvil.engine.replies import split_reasoning
from anvil.engine.settings import Settings
from anvil.models.context_window import check_prompt_was_read, check_request_fits
from anvil.models.messages import (
    Backend,
    ContextLengthExceeded,
    ModelFailure,
    Reply,
    Request,
    ToolCall,
    TransientFailure,
    sanitize_error_message,
)
from anvil.models.prompt_cache import CachePlan, PromptCachePolicy
from anvil.models.provider_errors import classify_error
from anvil.models.provider_models import (
    create_model,
    has_base_class,
    has_openai_name,
    is_ollama,
    uses_chat_completions,
)
from anvil.models.provider_options import ResolvedOptions, resolve_options
from anvil.packs.context import Workspace

_ANSWER_TOOL = "answer"
_FINAL_TURN_INSTRUCTION = "The limit on evidence tool calls is reached. Give your final answer now."
_ENDPOINT_VARIABLE = re.compile(r"_(BASE_URL|API_BASE|ENDPOINT|HOST|REGION|LOCATION|PROJECT)$")


class ApiBackend(Backend):
    def __init__(self, spec: str, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        self.config = settings.resolve_model(spec)
        self._exit_stack: AsyncExitStack | None = None
        self._open_lock = asyncio.Lock()

    def get_cache_identity(self, workspace: Workspace | None) -> Any:
        config = self.config
        provider = re.split(r"[-:/]", config.model)[0].upper()
        prefixes = (provider, "AWS") if provider == "BEDROCK" else provider
        endpoint = {
            name: os.environ[name]
            for name in os.environ
            if not config.base_url and name.startswith(prefixes) and _ENDPOINT_VARIABLE.search(name)
        }
        # Options that have their default value are omitted, so that a new option invalidates no stored reply.
        options = config.model_dump(
            mode="json", exclude={"model", "name", "temperature", "output"}, exclude_defaults=True
        )
        if config.max_output_tokens == Settings.model_fields["max_output_tokens"].default:
            del options["max_output_tokens"]
        return [config.model, endpoint, config.temperature, config.output, *([options] if options else [])]

    @cached_property
    def _model(self) -> Model:
        return create_model(self.config)

    @cached_property
    def _options(self) -> ResolvedOptions:
        return resolve_options(self._model, self.config)

    @cached_property
    def _cache_policy(self) -> PromptCachePolicy:
        return PromptCachePolicy(self._model, self._options.model_settings)

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        check_request_fits(self.spec, request, self.config.context_tokens)
        try:
            response = await self._send_request(request)
        except InputError:
            raise
        except Exception as error:  # A protocol violation by the server can raise any SDK exception.
            raise classify_error(error, self.config) from None
        reply = self._build_reply(response)
        if request.is_probe:
            return reply
        self._check_finish_reason(response, reply)
        if self._may_truncate_silently:
            check_prompt_was_read(self.spec, request, reply, self.config.context_tokens)
        self._cache_policy.record_reply(request, reply)
        return reply

    async def _send_request(self, request: Request) -> messages.ModelResponse:
        async with self._open_lock:
            if self._exit_stack is None:
                exit_stack = AsyncExitStack()
                await exit_stack.enter_async_context(self._model)
                self._exit_stack = exit_stack
        cache_plan = self._cache_policy.plan_request(request)
        options = (
            {"timeout": self.settings.timeout} | cache_plan.model_settings | self._options.model_settings
        )
        if self.config.model_object is not None:
            options["max_retries"] = 0  # The sender retries, and the user's client must not be modified.
            # The user's client outlives this event loop, and a pooled connection would fail in the next one.
            headers: Any = {**(self._model.settings or {}), **options}.get("extra_headers", {})
            options["extra_headers"] = {**headers, "Connection": "close"}
        if request.is_final_turn and request.tools and not cache_plan.preserves_tool_choice:
            options["tool_choice"] = "none"
        # Ollama ignores `tool_choice`.
        needs_instruction = request.is_final_turn and (
            cache_plan.preserves_tool_choice or is_ollama(self._model)
        )
        return await self._model.request(
            _build_provider_messages(request, cache_plan, needs_instruction),
            cast("ModelSettings", options),
            self._build_request_parameters(request),
        )

    @cached_property
    def _may_truncate_silently(self) -> bool:
        """False for OpenAI's and Anthropic's models on their own protocols, and for test doubles."""
        model = self._model
        if uses_chat_completions(model):
            return True
        return model.base_url is not None and not has_openai_name(model) and "claude" not in model.model_name

    @cached_property
    def _supports_schema_with_tools(self) -> bool:
        """Whether the model can call tools while a JSON schema constrains its output."""
        if has_base_class(self._model, "GoogleModel"):
            return bool(self._model.profile.get("google_supports_tool_combination"))
        return (
            not is_ollama(self._model)
            and self._model.system != "groq"
            and "api.groq.com" not in (self._model.base_url or "")
        )

    def _build_request_parameters(self, request: Request) -> ModelRequestParameters:
        tools = [
            ToolDefinition(
                name=tool.name, description=tool.description, parameters_json_schema=tool.parameters
            )
            for tool in request.tools
        ]
        schema, mode = request.prompt.reply_schema, self.config.output
        if mode == "auto":
            supports_schema = self._model.profile.get("supports_json_schema_output")
            mode = "native" if supports_schema and (not tools or self._supports_schema_with_tools) else "tool"
        if schema is None or mode == "prompted":
            return ModelRequestParameters(function_tools=tools)
        if mode == "native":
            output = OutputObjectDefinition(json_schema=schema, name=_ANSWER_TOOL)
            return ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output)
        answer_tool = ToolDefinition(
            name=_ANSWER_TOOL, description="Give your answer.", parameters_json_schema=schema, kind="output"
        )
        return ModelRequestParameters(
            function_tools=tools, output_mode="tool", output_tools=[answer_tool], allow_text_output=False
        )

    def _build_reply(self, response: messages.ModelResponse) -> Reply:
        reasoning_parts: list[str] = []
        text_parts: list[str] = []
        for part in response.parts:
            if isinstance(part, messages.ThinkingPart):
                reasoning_parts.append(part.content)
            elif isinstance(part, messages.TextPart):
                is_commentary = (part.provider_details or {}).get("phase") == "commentary"
                (reasoning_parts if is_commentary else text_parts).append(part.content)
        inline_reasoning, text = split_reasoning("".join(text_parts))
        reasoning_parts.append(inline_reasoning)
        calls = tuple(
            ToolCall(id=call.tool_call_id, name=call.tool_name, arguments=call.args_as_json_str())
            for call in response.tool_calls
        )
        if answers := [call.arguments for call in calls if call.name == _ANSWER_TOOL]:
            reasoning_parts.append(text)
            text, calls = "\n".join(answers), ()  # The parser rejects answers that differ.
        usage = response.usage
        # A count that is lower than its own cached part excludes that part.
        excluded_tokens = usage.cache_read_tokens if usage.cache_read_tokens > usage.input_tokens else 0
        return Reply(
            text=text,
            calls=calls,
            cut_off=response.finish_reason == "length",
            input_tokens=usage.input_tokens + excluded_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            reasoning="\n\n".join(filter(None, reasoning_parts)).encode(errors="replace").decode() or None,
            sent_options=self._options.sent_options,
            notes=self._options.notes or None,
            native=messages.ModelMessagesTypeAdapter.dump_json([response]).decode() if calls else None,
        )

    def _check_finish_reason(self, response: messages.ModelResponse, reply: Reply) -> None:
        """Raise `ModelFailure` if generation ended in a way that a correction cannot fix."""
        details = response.provider_details or {}
        provider_reason = details.get("finish_reason")
        if response.finish_reason == "content_filter":
            if "refusal" in details or provider_reason == "refusal":
                reason = f"refused the request: {details.get('refusal', 'no explanation was given')}"
            else:
                reason = f"blocked the reply with a content filter (finish reason: {provider_reason})"
            message = sanitize_error_message(f"{self.spec} {reason}", self.config.api_key_env)
            raise ModelFailure(message, reply.text, reply=reply)
        if response.finish_reason == "error":
            raise TransientFailure(
                f"{self.spec} had an error during generation (finish reason: {provider_reason})", reply=reply
            )
        # Chat Completions reports `length` for the output limit and for a full context window alike.
        output_limit = self._options.model_settings.get("max_tokens") or 0
        total_tokens = reply.input_tokens + reply.output_tokens
        if (
            provider_reason in ("model_context_window_exceeded", "model_length")
            or (provider_reason == "length" and 0 < reply.output_tokens < 0.9 * output_limit)
            or total_tokens > (self.config.context_tokens or total_tokens)
        ):
            raise ContextLengthExceeded(
                f"the context window of {self.spec} filled up during generation, after {reply.input_tokens} "
                f"input tokens and {reply.output_tokens} output tokens",
                reply.text,
                reply=reply,
            )

    async def close(self) -> None:
        if self._exit_stack is not None:
            await self._exit_stack.aclose()  # Closes the HTTP client, if pydantic-ai created it.


def _build_provider_messages(
    request: Request, cache_plan: CachePlan, needs_instruction: bool
) -> list[messages.ModelMessage]:
    prompt = request.prompt
    user_content: str | list[messages.UserContent] = prompt.user
    if 0 in cache_plan.breakpoint_turns:
        user_content = [prompt.user, messages.CachePoint()]
    conversation: list[messages.ModelMessage] = [
        messages.ModelRequest(
            [messages.SystemPromptPart(prompt.system), messages.UserPromptPart(user_content)]
        )
    ]
    for turn_index, turn in enumerate(request.history, 1):
        parts: list[messages.ModelRequestPart]
        if turn.kind == "tools" and turn.reply.native:
            conversation += messages.ModelMessagesTypeAdapter.validate_json(turn.reply.native)
            results = zip(turn.reply.calls, turn.responses, strict=True)
            parts = [messages.ToolReturnPart(call.name, text, call.id) for call, text in results]
        else:
            conversation.append(
                messages.ModelResponse([messages.TextPart(turn.reply.text[:2000].strip() or "(nothing)")])
            )
            parts = [messages.UserPromptPart(turn.responses[0])]
        if turn_index in cache_plan.breakpoint_turns:
            parts.append(messages.UserPromptPart([messages.CachePoint()]))
        if needs_instruction and turn_index == len(request.history) and turn.kind == "tools":
            parts.append(messages.UserPromptPart(_FINAL_TURN_INSTRUCTION))
        conversation.append(messages.ModelRequest(parts))
    return conversation
