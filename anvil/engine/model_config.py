"""A model spec with its own endpoint and options, and its conversion to a name."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypedDict, Unpack
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, PrivateAttr, ValidationError, field_validator, model_validator
lazy from pydantic_ai.models import Model

from anvil.engine.errors import InputError, format_validation_error
from anvil.engine.masking import mask_secrets
from anvil.engine.model_objects import compute_object_identity
from anvil.engine.records import CaseInsensitive, Record, hash_json
from anvil.engine.specs import AGENT_KINDS, CHECKS, REPLAY, is_model_spec

type OutputMode = Literal["auto", "native", "tool", "prompted"]
type ModelLike = str | ModelConfig | Model[Any]
"""A spec, the name of a config, a config, or a pydantic-ai model object."""

_RESERVED_NAMES = frozenset({CHECKS, "none", *AGENT_KINDS})
_SECRET_KEY = re.compile(
    r"(?i)auth(?:orization)?$|cookie|secret|password|credential|(?:api|access|subscription)[-_]?key"
    r"|(?:access|auth|api|bearer|session)[-_]?token$|(?:^|-)(?:key|token)$"
)
_SECRET_VARIABLE = re.compile(r"(?i)(?:KEY|TOKEN|SECRET|PASSWORD)$")
_MIN_SECRET_LENGTH = 16
_KEY_HINT = "Put the key in an environment variable, and give that variable's name as api_key_env"


class Price(Record):
    """The price of a model, in US dollars per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_read: float | None = Field(default=None, ge=0, exclude_if=lambda price: price is None)
    cache_write: float | None = Field(default=None, ge=0, exclude_if=lambda price: price is None)


class ModelConfigOptions(TypedDict, total=False):
    """The keyword arguments of `ModelConfig`."""

    name: str | None
    base_url: str | None
    api_key_env: str | None
    reasoning_effort: str | None
    temperature: float | None
    max_output_tokens: int | None
    output: OutputMode | None
    context_tokens: int | None
    provider_settings: Mapping[str, Any]
    price: Price | Mapping[str, float] | None


class ModelConfig(Record):
    """A model with its own endpoint and options. It is accepted wherever a model spec is.

    Args:
        model: A model spec such as `openai:gpt-6.1-sol`, or a pydantic-ai model object.
        **options: The attributes below.

    Attributes:
        name: The name in results and reports. The default is the spec with the options that are set.
        base_url: The endpoint. It receives no API key unless `api_key_env` names one.
        api_key_env: The name of the environment variable that contains the API key.
        reasoning_effort: The reasoning effort, such as `low` or `high`. The default is the provider's.
        temperature: The sampling temperature. The default is the setting of the same name.
        max_output_tokens: The token limit of one reply. The default is the setting of the same name.
        output: The structured output mode. The default is the setting of the same name.
        context_tokens: The size of the model's context window.
        provider_settings: Further pydantic-ai model settings, such as `top_p` or `extra_body`.
        price: US dollars per million `input` and `output` tokens.

    Raises:
        InputError: An option is unknown or invalid, or contains a credential.

    Example:
        >>> import anvil
        >>> anvil.ModelConfig("openai:gpt-6.1-sol", reasoning_effort="high").display_name
        'openai:gpt-6.1-sol(reasoning_effort=high)'
    """

    model: str
    name: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    reasoning_effort: Annotated[str | None, CaseInsensitive] = Field(default=None, min_length=1)
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    max_output_tokens: int | None = Field(default=None, ge=1)
    output: OutputMode | None = None
    context_tokens: int | None = Field(default=None, ge=1)
    provider_settings: dict[str, JsonValue] = {}
    price: Price | None = Field(default=None, exclude_if=lambda price: price is None)
    object_identity: str | None = Field(default=None, exclude_if=lambda value: value is None, repr=False)
    """The hash that represents `model_object` in cache keys and stored runs."""
    _model_object: object | None = PrivateAttr(default=None)

    def __init__(self, model: str | Model[Any], **options: Unpack[ModelConfigOptions]) -> None:
        values: dict[str, Any] = {"model": model, **options}
        if not isinstance(model, str):
            if not isinstance(model, Model):
                raise InputError(
                    "expected a model spec, a ModelConfig or a pydantic-ai model, "
                    f"got {type(model).__name__}."
                )
            values["model"] = f"{model.system}:{model.model_name}"
            values["object_identity"] = compute_object_identity(model)
        try:
            super().__init__(**values)
        except ValidationError as error:
            valid_names = ModelConfigOptions.__optional_keys__
            raise InputError(format_validation_error(error, valid_names)) from None
        if not isinstance(model, str):
            self._model_object = model

    @field_validator("model")
    @classmethod
    def _validate_spec(cls, spec: str) -> str:
        if not is_model_spec(spec):
            raise ValueError("expected PROVIDER:NAME, replay:PATH, claude, codex or cmd:PROGRAM")
        return spec

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str | None) -> str | None:
        return name if name is None else validate_config_name(name)

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("expected an http:// or https:// URL")
        if "@" in parts.netloc or parts.query or parts.fragment or _contains_secret(url):
            raise ValueError(f"must not contain credentials, a query or a fragment. {_KEY_HINT}")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _validate_variable_name(cls, name: str | None) -> str | None:
        if name is not None and (not name.isidentifier() or _contains_secret(name)):
            raise ValueError("expected the name of an environment variable, not its value")
        return name

    @field_validator("provider_settings")
    @classmethod
    def _reject_secrets(cls, settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if _contains_secret(settings):
            raise ValueError(f"must not contain a credential, because runs store it. {_KEY_HINT}")
        return settings

    @model_validator(mode="after")
    def _validate_endpoint_support(self) -> Self:
        if self.base_url or self.api_key_env:
            if self.object_identity:
                raise ValueError("a model object has its own endpoint; remove base_url and api_key_env")
            if self.model.startswith(REPLAY):
                raise ValueError("a recording has no endpoint; remove base_url and api_key_env")
        return self

    @property
    def model_object(self) -> object | None:
        """The pydantic-ai model object that answers in place of the spec, if the user passed one."""
        if self.object_identity and self._model_object is None:
            raise InputError(f"{self.model} was a model object, which is not stored. Pass the object again.")
        return self._model_object

    @property
    def display_name(self) -> str:
        """`name`, or else the spec with the options that are set."""
        if self.name:
            return self.name
        options = self.model_dump(exclude={"model", "price"}, exclude_defaults=True)
        if self.provider_settings:
            options["provider_settings"] = hash_json(self.provider_settings, length=8)
        if self.object_identity:
            options["object"] = options.pop("object_identity")[:8]
        arguments = ",".join(f"{key}={value}" for key, value in options.items())
        return f"{self.model}({arguments})" if arguments else self.model


def _contains_secret(value: Any) -> bool:
    """Whether the JSON data `value` has a credential's key name, format or value in the environment."""
    if isinstance(value, dict):
        return any(
            (isinstance(item, str) and _SECRET_KEY.search(key)) or _contains_secret([key, item])
            for key, item in value.items()
        )
    if isinstance(value, list):
        return any(map(_contains_secret, value))
    return isinstance(value, str) and (
        mask_secrets(value) != value
        or any(
            len(secret) >= _MIN_SECRET_LENGTH and secret in value
            for name, secret in os.environ.items()
            if _SECRET_VARIABLE.search(name)
        )
    )


def validate_config_name(name: str) -> str:
    """Return `name`, or raise `InputError` if it could be mistaken for a spec."""
    if name.lower() in _RESERVED_NAMES:
        raise InputError(f"the name {name!r} is reserved. Choose another.")
    if not re.fullmatch(r"\w(?:[\w. -]*\w)?", name):
        raise InputError(f"the name {name!r} is invalid. Use letters, digits, spaces, '.', '_' and '-'.")
    return name


def to_model_config(value: Any) -> ModelConfig:
    """Convert a spec, a model object or a mapping of `ModelConfig` arguments to a config."""
    if isinstance(value, ModelConfig):
        return value
    if not isinstance(value, Mapping):
        return ModelConfig(value)
    if "model" not in value:
        raise InputError("model: this field is required; add it")
    return ModelConfig(**value)


def add_model_config(configs: dict[str, ModelConfig], name: str, config: ModelConfig) -> None:
    """Add `config` to `configs`. Raise `InputError` if a different config already has `name`."""
    existing = configs.setdefault(name, config)
    if existing.model_dump(exclude={"name"}) != config.model_dump(exclude={"name"}):
        raise InputError(f"two different model configs are called {name!r}. Give each its own name.")


def normalize_models(options: Mapping[str, Any], roles: Iterable[str]) -> dict[str, Any]:
    """Return `options` with each config or model object replaced by a name and a `model_configs` entry.

    `roles` are the keys of `options` whose value is a model or a list of models.
    """
    normalized, configs = dict(options), dict[str, ModelConfig]()

    def register_model(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [register_model(item) for item in value]
        if value is None or isinstance(value, str):
            return value
        config = to_model_config(value)
        if config != ModelConfig(config.model):
            add_model_config(configs, config.display_name, config)
        return config.display_name

    declared = options.get("model_configs") or {}
    if not isinstance(declared, Mapping):
        raise InputError("model_configs: expected a table of configs by name, as in [model_configs.NAME].")
    location = ""
    try:
        for name, value in declared.items():
            location = f"model_configs.{name}"
            config = configs[name] = to_model_config(value)
            if name != config.display_name:
                validate_config_name(name)
                if config.name:
                    raise InputError(f"name: {config.name!r} differs from the key {name!r}. Remove it.")
        for location in roles:
            if location in options:
                normalized[location] = register_model(options[location])
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    return normalized | ({"model_configs": configs} if configs else {})
