"""Create the pydantic-ai model for a `ModelConfig`, with its endpoint and API key."""

import copy
import inspect
import os
import re
from functools import partial
from typing import Any, cast
from urllib.parse import urlsplit

lazy from pydantic_ai.models import Model, infer_model
lazy from pydantic_ai.providers import Provider, infer_provider, infer_provider_class

from anvil.engine.errors import InputError
from anvil.engine.model_config import ModelConfig
from anvil.models.messages import sanitize_error_message

_PLACEHOLDER_API_KEY = "api-key-not-set"
_URL_PARAMETERS = ("base_url", "api_base", "azure_endpoint")
_KEY_VARIABLE = re.compile(r"\b[A-Z][A-Z_]*_(?:API_KEY|TOKEN)\b")
_OPENAI_MODEL_NAME = re.compile(r"(?:ft:)?(?:gpt-\d|chatgpt-|o\d)")
_OLLAMA_PORT = 11434


def create_model(config: ModelConfig) -> Model:
    """Return the model for `config`. Raise `InputError` if its provider or API key is missing."""
    if config.model_object is not None:
        return _override_profile(cast("Model", config.model_object))
    has_custom_provider = config.base_url or config.api_key_env
    try:
        model = infer_model(
            config.model, partial(_create_provider, config) if has_custom_provider else infer_provider
        )
    except InputError:
        raise
    except Exception as error:  # Each SDK has its own exception type for missing credentials.
        match = _KEY_VARIABLE.search(str(error))
        if match and not os.environ.get(match[0]):
            raise _create_missing_key_error(config, match[0]) from None
        reason = sanitize_error_message(" ".join(str(error).split()), config.api_key_env)
        raise InputError(f"The model {config.model} cannot be used: {reason}") from None
    if hasattr(client := getattr(model, "client", None), "max_retries"):
        client.max_retries = 0  # type: ignore[union-attr]  # The sender retries and counts attempts.
    if config.base_url and hasattr(client, "_custom_headers"):
        # OPENAI_CUSTOM_HEADERS and ANTHROPIC_CUSTOM_HEADERS can hold the default endpoint's credentials,
        # and the SDKs have no option to ignore them.
        client._custom_headers = {}  # type: ignore[union-attr]
    return _override_profile(model)


def _create_missing_key_error(config: ModelConfig, variable: str) -> InputError:
    state = "empty" if variable in os.environ else "not set"
    return InputError(f"The model {config.model} needs an API key, and {variable} is {state}.")


def _create_provider(config: ModelConfig, provider_name: str) -> Provider[Any]:
    # Without an explicit key, the SDK would send the provider's default key to `base_url`.
    arguments = {"api_key": _PLACEHOLDER_API_KEY}
    if config.api_key_env:
        arguments["api_key"] = os.environ.get(config.api_key_env, "").strip()
        if not arguments["api_key"]:
            raise _create_missing_key_error(config, config.api_key_env)
    provider_class = infer_provider_class(provider_name)
    parameters = inspect.signature(provider_class).parameters
    if config.base_url:
        arguments[next((name for name in _URL_PARAMETERS if name in parameters), "base_url")] = (
            config.base_url
        )
    if provider_name.startswith("gateway/") or not arguments.keys() <= parameters.keys():
        raise InputError(
            f"The provider {provider_name} does not accept base_url or api_key_env. "
            "Set its environment variables, or pass a pydantic-ai model object."
        )
    return provider_class(**arguments)


def _override_profile(model: Model) -> Model:
    """Return a copy of `model` whose profile has the overrides for Chat Completions servers."""
    profile: dict[str, Any] = dict(model.profile)
    if "profile" not in vars(model):  # A wrapper model delegates its profile.
        return model
    if uses_chat_completions(model):
        if profile.get("openai_chat_send_back_thinking_parts") != "tags":
            # pydantic-ai also removes think tags inside JSON strings, which alters a finding that quotes one.
            profile["thinking_tags"] = ("\0<think>", "\0</think>")
        is_openai = has_openai_name(model) or get_host(model).endswith((".openai.com", ".azure.com"))
        if is_ollama(model) or (model.system == "openai" and not is_openai):
            profile["openai_chat_supports_max_completion_tokens"] = False  # Ollama reads only `max_tokens`.
    model = copy.copy(model)
    vars(model)["profile"] = profile
    return model


def has_base_class(model: Model, *class_names: str) -> bool:
    """Test the class of `model` by name, because importing a model class imports its provider's SDK."""
    return any(base.__name__ in class_names for base in type(model).__mro__)


def uses_chat_completions(model: Model) -> bool:
    return has_base_class(model, "OpenAIChatModel")


def has_openai_name(model: Model) -> bool:
    """Whether the model's name is that of a model that only OpenAI and its resellers serve."""
    return bool(_OPENAI_MODEL_NAME.match(model.model_name))


def get_host(model: Model) -> str:
    return urlsplit(model.base_url or "").hostname or ""


def is_ollama(model: Model) -> bool:
    return (
        model.system == "ollama"
        or get_host(model) == "ollama.com"
        or urlsplit(model.base_url or "").port == _OLLAMA_PORT
    )
