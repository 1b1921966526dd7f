"""The settings of a review."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from anvil.engine.calibration import Calibration
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.gate import MAX_BYTES
from anvil.engine.model_config import ModelConfig, normalize_models
from anvil.engine.model_config import Price as Price
from anvil.engine.records import CaseInsensitive, Orientation, Record, Severity
from anvil.engine.rules import Rule
from anvil.engine.specs import CHECKS, is_model_spec
from anvil.engine.unread import AllowedReason

_CONFIG_DEFAULTS = ("temperature", "max_output_tokens", "output")


@lru_cache
def _create_default_config(spec: str) -> ModelConfig:
    return ModelConfig.model_construct(model=spec)


class Budget(Record):
    """Hard limits on the usage of one call. A cached reply does not count."""

    requests: int | None = Field(default=None, ge=0)
    tokens: int | None = Field(default=None, ge=0)
    usd: float | None = Field(default=None, ge=0)


class Settings(Record):
    """The settings of a review, from `anvil.toml`, the environment, flags and keyword arguments.

    Attributes:
        domain: The id of the pack.
        packs: Directories of additional packs.
        store: The store directory. The default is `.anvil` in the repository or the working directory.
        columns: For a table input, the column that contains each field.
        models: The reviewers' model specs. The keyword argument and the flag are named `model`.
        verifier: The verifier's model spec, or `none`. The default is the first reviewer that is a model.
        model_configs: Model configs by name. A name is accepted wherever a model spec is.
        concurrency: The maximum number of concurrent requests.
        retries: The number of retries after a transient failure. The default depends on the error.
        timeout: The timeout of one request, in seconds.
        temperature: The sampling temperature. The default is the provider's.
        max_output_tokens: The token limit of one reply, including reasoning.
        max_tool_calls: The limit on evidence tool calls for one bundle, up to 20. 0 disables the tools.
        output: The structured output mode: `auto`, `native`, `tool` or `prompted`.
        budget: Limits on the `requests`, `tokens` and `usd` of one call.
        prices: US dollars per million `input` and `output` tokens, by spec or config name.
        include: Globs of paths to admit regardless of extension, default paths and size.
        exclude: Globs of paths to exclude. They take precedence over `include`.
        extensions: The file extensions to admit. The default is the pack's.
        allow_unread: The reasons for which a file may be unread in a clean run, such as `binary`.
        max_bytes: The size above which a path is excluded as `too-large`.
        max_candidates: The maximum number of candidates to review. The rest are `skipped`.
        bundle_chars: The maximum size of a bundle, in characters.
        rules: Rule files, directories of rule files, or `Rule` objects.
        without_rules: The names of rules to remove. `"*"` removes all of the pack's rules.
        prompts: A directory of prompt templates.
        review_prompt: The text of the review template.
        verify_prompt: The text of the verifier template.
        orientation: `precision-first` or `recall-first`. The default is the pack's.
        min_severity: The lowest severity that is kept.
        calibration: A calibration, or the path of its file.
    """

    domain: str = "code-review"
    packs: tuple[Path, ...] = ()
    store: Path | None = None
    columns: dict[str, str] = {}

    models: tuple[str, ...] = Field(default=(CHECKS,), min_length=1)
    verifier: str | None = None
    model_configs: dict[str, ModelConfig] = Field(default={}, exclude_if=lambda configs: not configs)
    concurrency: int = Field(default=16, ge=1)
    retries: int | None = Field(default=None, ge=0)
    timeout: float = Field(default=600, gt=0)
    temperature: float | None = Field(default=None, ge=0)
    max_output_tokens: int = Field(default=16_000, ge=1)
    max_tool_calls: int = Field(default=8, ge=0, le=20)
    output: Literal["auto", "native", "tool", "prompted"] = "auto"
    budget: Budget = Budget()
    prices: dict[str, Price] = {}

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    extensions: tuple[str, ...] | None = None
    allow_unread: tuple[AllowedReason, ...] = ()
    max_bytes: int = Field(default=MAX_BYTES, ge=1)
    max_candidates: int = Field(default=100_000, ge=1)
    bundle_chars: int = Field(default=48_000, ge=500)

    rules: tuple[Path | Rule, ...] = ()
    without_rules: tuple[str, ...] = ()
    prompts: Path | None = None
    review_prompt: str | None = None
    verify_prompt: str | None = None

    orientation: Annotated[Orientation | None, CaseInsensitive] = None
    min_severity: Annotated[Severity, CaseInsensitive] = "nit"
    calibration: Path | Calibration | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_models(cls, data: Any) -> Any:
        return normalize_models(data, ("models", "verifier")) if isinstance(data, Mapping) else data

    @field_validator(
        "packs",
        "models",
        "include",
        "exclude",
        "extensions",
        "allow_unread",
        "rules",
        "without_rules",
        mode="before",
    )
    @classmethod
    def _wrap_single_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | Path | Rule) else value

    @field_validator("extensions")
    @classmethod
    def _normalize_extensions(cls, extensions: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return extensions and tuple("." + extension.lower().lstrip("*.") for extension in extensions)

    def with_overrides(self, overrides: Settings) -> Settings:
        """Merge two sets of settings.

        Args:
            overrides: The settings that take precedence. Only fields that were set explicitly apply.

        Returns:
            The merged settings. `budget` and `model_configs` are merged by key.
        """
        update = {key: getattr(overrides, key) for key in overrides.model_fields_set}
        if "budget" in update:
            update["budget"] = self.budget.model_copy(update=overrides.budget.model_dump(exclude_none=True))
        if "model_configs" in update:
            update["model_configs"] = self.model_configs | overrides.model_configs
        return self.model_copy(update=update)

    def resolve_model(self, spec: str) -> ModelConfig:
        """Return the config of a spec or a config's name, with these settings' defaults filled in.

        Raise `InputError` if `spec` is neither. The result has no `price`: see `get_user_price`.
        """
        if (config := self.model_configs.get(spec)) is None:
            if spec != CHECKS and not is_model_spec(spec):
                hint = suggest_name(spec, self.model_configs)
                raise InputError(
                    f"{spec!r} is not a model. Give PROVIDER:NAME (such as openai:gpt-6.1-sol), checks, "
                    f"replay:PATH, claude, codex, cmd:PROGRAM or a name in model_configs. {hint}".strip()
                )
            config = _create_default_config(spec)
        defaults = {key: getattr(self, key) for key in _CONFIG_DEFAULTS if getattr(config, key) is None}
        return config.model_copy(update={**defaults, "price": None})

    def get_user_price(self, spec: str) -> Price | None:
        """Return the price in `prices` for `spec`, or else its config's own, or else that of its model."""
        config = self.model_configs.get(spec) or _create_default_config(spec)
        return self.prices.get(spec) or config.price or self.prices.get(config.model)

    def describe_model_configs(self, specs: Iterable[str | None]) -> dict[str, dict[str, Any]]:
        """Return the resolved options, as JSON data, of each of `specs` that names a config."""
        return {
            spec: self.resolve_model(spec).model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
            for spec in specs
            if spec in self.model_configs
        }

    @property
    def used_specs(self) -> tuple[str, ...]:
        """The specs of the reviewers and the verifier."""
        return (*self.models, *filter(None, [self.verifier_spec]))

    @property
    def verifier_spec(self) -> str | None:
        """The verifier's model spec, with the default resolved. None if there is no verifier."""
        if self.verifier is None:
            return next((spec for spec in self.models if spec != CHECKS), None)
        return None if self.verifier == "none" else self.verifier
