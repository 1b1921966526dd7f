"""Translate a `ModelConfig` to pydantic-ai's settings, and report the options that the model drops."""

import warnings
from typing import Any, NamedTuple, cast

lazy from pydantic_ai.models import Model, ModelRequestParameters
lazy from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP
lazy from pydantic_ai.settings import ModelSettings

from anvil.engine.errors import InputError
from anvil.engine.model_config import ModelConfig
from anvil.models.provider_models import has_base_class, has_openai_name

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OPENAI_SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "openai_logprobs",
    "openai_top_logprobs",
)
_TRANSPORT_OPTIONS = ("extra_headers", "timeout", "max_retries", "cache")
_MIN_THINKING_TOKENS = 1024


class ResolvedOptions(NamedTuple):
    model_settings: dict[str, Any]
    """The settings to pass to pydantic-ai."""
    sent_options: dict[str, Any]
    """The options that reach the provider, under `ModelConfig`'s names and without headers."""
    notes: tuple[str, ...]


def resolve_options(model: Model, config: ModelConfig) -> ResolvedOptions:
    """Return the options of `config` that `model` accepts, with a note for each of the others."""
    profile = cast("dict[str, Any]", model.profile)
    if "max_tokens" in config.provider_settings:
        raise InputError(
            "provider_settings.max_tokens: use max_output_tokens, which the budget accounts for."
        )
    options: dict[str, Any] = {"max_tokens": config.max_output_tokens}
    if config.temperature is not None:
        options["temperature"] = config.temperature
    effort_options = _translate_effort(model, config)
    options |= effort_options | config.provider_settings

    with warnings.catch_warnings(record=True, action="always") as caught:
        prepared, _ = model.prepare_request(cast("ModelSettings", options), ModelRequestParameters())
    accepted = {"thinking", "cache", *(prepared or {})} - set(
        profile.get("openai_unsupported_model_settings", ())
    )
    accepted = {name for name in accepted if _is_supported_by_class(model, name)}
    if _is_openai_reasoning_active(profile, options):
        accepted -= set(_OPENAI_SAMPLING_OPTIONS)
    messages = [str(warning.message) for warning in caught]
    dropped = {
        name: value
        for name, value in options.items()
        if name not in accepted
        or any(f"`{name}` setting is not supported" in message for message in messages)
    }
    options = {name: value for name, value in options.items() if name not in dropped}
    if "max_tokens" in options:  # The model's own limit can be lower.
        options["max_tokens"] = (prepared or {}).get("max_tokens")

    sent_options = {
        "max_output_tokens" if name == "max_tokens" else name: value
        for name, value in options.items()
        if name not in _TRANSPORT_OPTIONS
    }
    if effort_options:
        sent_options["reasoning_effort"] = config.reasoning_effort
    elif config.reasoning_effort is not None:
        dropped["reasoning_effort"] = config.reasoning_effort
    notes = [
        f"{config.model} does not accept {name} = {value!r} in this configuration, so it was not sent."
        for name, value in dropped.items()
        if name not in _TRANSPORT_OPTIONS
    ]
    if profile.get("deprecation") and "profile" in vars(model):
        notes += [message for message in messages if "deprecated" in message]
        profile["deprecation"] = None  # Otherwise pydantic-ai warns on every request.
    return ResolvedOptions(options, sent_options, tuple(notes))


def _is_supported_by_class(model: Model, name: str) -> bool:
    """False for a setting that pydantic-ai ignores silently: a misspelt one, or another provider's."""
    if name in ModelSettings.__optional_keys__:
        return name != "top_k" or not has_base_class(model, "OpenAIChatModel", "OpenAIResponsesModel")
    prefix = name.partition("_")[0]
    is_wrapper = "profile" not in vars(model)
    return is_wrapper or any(base.__name__.lower().startswith(prefix) for base in type(model).__mro__)


def _translate_effort(model: Model, config: ModelConfig) -> dict[str, Any]:
    """Return the settings for `config.reasoning_effort`, or none if the model has no such option."""
    effort, profile = config.reasoning_effort, model.profile
    if effort is None:
        return {}
    can_reason = profile.get("supports_thinking") or profile.get("thinking_always_enabled")
    if model.system in ("openai", "azure", "ollama", "vllm", "litellm") and has_base_class(
        model, "OpenAIChatModel", "OpenAIResponsesModel"
    ):
        # pydantic-ai drops its unified `thinking` setting for a model name that it does not know.
        return {"openai_reasoning_effort": effort} if can_reason or not has_openai_name(model) else {}
    if effort not in _EFFORTS:
        raise InputError(
            f"reasoning_effort: {config.model} accepts {', '.join(_EFFORTS)}, and not {effort!r}."
        )
    if not can_reason or (effort == "none" and profile.get("thinking_always_enabled")):
        return {}
    if effort == "none":
        return {"thinking": False}
    if has_base_class(model, "AnthropicModel") and not profile.get("anthropic_supports_adaptive_thinking"):
        # The API requires `budget_tokens` to be below `max_tokens`. A quarter is left for the answer.
        token_limit = (config.max_output_tokens or 0) * 3 // 4
        if token_limit < _MIN_THINKING_TOKENS:
            raise InputError(
                f"max_output_tokens: {config.max_output_tokens} is too low for reasoning_effort on "
                f"{config.model}, which reasons for at least {_MIN_THINKING_TOKENS} tokens."
            )
        budget_tokens = min(ANTHROPIC_THINKING_BUDGET_MAP[cast("Any", effort)], token_limit)
        return {"thinking": effort, "anthropic_thinking": {"type": "enabled", "budget_tokens": budget_tokens}}
    return {"thinking": effort}


def _is_openai_reasoning_active(profile: dict[str, Any], options: dict[str, Any]) -> bool:
    """Whether this is an OpenAI model that will reason, and therefore rejects sampling options."""
    if not profile.get("openai_supports_reasoning"):
        return False
    effort = options.get(
        "openai_reasoning_effort",
        options.get("thinking", profile.get("openai_reasoning_enabled_by_default", False)),
    )
    return effort not in ("none", False) or not profile.get("openai_supports_reasoning_effort_none")
