"""The flags and environment variables that apply a model config to an agent's program."""

import json
import os
import re
from typing import Any, NamedTuple

from anvil.engine.errors import InputError
from anvil.engine.model_config import ModelConfig
from anvil.engine.settings import Settings

_INHERITED_VARIABLES = (
    "PATH|HOME|USER|LOGNAME|SHELL|TERM|TMPDIR|TZ|LANG|LC_.*|XDG_.*_HOME|SSL_CERT_.*|NODE_EXTRA_CA_CERTS"
    "|(?i:https?_proxy|all_proxy|no_proxy)"
)
_AGENT_VARIABLES = frozendict(
    claude="ANTHROPIC_.*|CLAUDE_.*", codex="OPENAI_.*|CODEX_.*", cmd="ANVIL_AGENT_.*"
)
_CLOUD_VARIABLES = frozendict(
    CLAUDE_CODE_USE_BEDROCK="AWS_.*",
    CLAUDE_CODE_USE_VERTEX="CLOUD_ML_REGION|VERTEX_REGION_.*|GCLOUD_PROJECT|CLOUDSDK_.*"
    "|GOOGLE_(APPLICATION_CREDENTIALS|CLOUD_.*)",
    CLAUDE_CODE_USE_FOUNDRY="AZURE_.*|IDENTITY_(ENDPOINT|HEADER)",
)
"""The credentials that `claude` receives only if the variable that selects their cloud is set."""
_DEFAULT_CREDENTIALS = re.compile(
    "(ANTHROPIC|OPENAI|CODEX)_API_KEY|ANTHROPIC_(AUTH_TOKEN|CUSTOM_HEADERS)|CLAUDE_CODE_(OAUTH_TOKEN|USE_.*)"
)
_SUPPORTED_OPTIONS = frozendict(
    claude=("base_url", "api_key_env", "reasoning_effort", "max_output_tokens"),
    codex=("base_url", "api_key_env", "reasoning_effort", "context_tokens"),
    cmd=(),
)
_IGNORABLE_OPTIONS = ("temperature", "max_output_tokens", "context_tokens", "output")
"""These produce a note if the program lacks them. Any other unsupported option is an error."""


class AgentOptions(NamedTuple):
    values: dict[str, Any]
    """The config's options that the program receives."""
    flags: list[str]
    environment: dict[str, str]
    notes: tuple[str, ...]


def build_agent_options(spec: str, config: ModelConfig, settings: Settings) -> AgentOptions:
    """Translate `config` for its program. Raise `InputError` for an option that it cannot take."""
    kind = config.model.partition(":")[0]
    defaults = {"max_output_tokens": settings.max_output_tokens, "output": settings.output}
    values, notes = {}, []
    for name in ("base_url", "api_key_env", "reasoning_effort", "provider_settings", *_IGNORABLE_OPTIONS):
        if (value := getattr(config, name)) in (None, {}, defaults.get(name)):
            continue
        if name in _SUPPORTED_OPTIONS[kind]:
            values[name] = value
        elif name in _IGNORABLE_OPTIONS:
            notes.append(f"{spec} does not accept {name}, so {name} = {value} was not sent.")
        else:
            raise InputError(f"{spec}: the agent {kind} does not accept {name}. Remove it from the config.")
    api_key = os.environ.get(config.api_key_env) if config.api_key_env else None
    if config.api_key_env and not api_key:
        raise InputError(f"{spec}: api_key_env names {config.api_key_env}, which is unset or empty.")
    environment = _build_environment(kind, has_custom_credentials=bool(config.base_url or api_key))
    flags: list[str] = []
    if kind == "claude":
        flags += ["--effort", config.reasoning_effort] if config.reasoning_effort else []
        variables = {
            "ANTHROPIC_BASE_URL": config.base_url,
            # Without a key, claude would send the user's login to `base_url`.
            "ANTHROPIC_API_KEY": api_key or (config.base_url and "unused"),
            "CLAUDE_CODE_EFFORT_LEVEL": config.reasoning_effort,  # It takes precedence over the flag.
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": values.get("max_output_tokens"),
        }
        environment |= {name: str(value) for name, value in variables.items() if value}
    elif kind == "codex":
        overrides = {
            "model_reasoning_effort": config.reasoning_effort,
            "model_context_window": config.context_tokens,
        }
        if config.base_url:
            overrides |= {
                "model_provider": "anvil",
                "model_providers.anvil.name": "anvil",
                "model_providers.anvil.base_url": config.base_url,
                "model_providers.anvil.env_key": api_key and "CODEX_API_KEY",
            }
        for name, value in overrides.items():
            flags += ["-c", f"{name}={json.dumps(value)}"] if value else []
        environment |= {"CODEX_API_KEY": api_key} if api_key else {}
    return AgentOptions(values, flags, environment, tuple(notes))


def _build_environment(kind: str, *, has_custom_credentials: bool) -> dict[str, str]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if not (has_custom_credentials and _DEFAULT_CREDENTIALS.fullmatch(name))
    }
    patterns = [_INHERITED_VARIABLES, _AGENT_VARIABLES[kind]]
    if kind == "claude":
        patterns += [
            pattern
            for selector, pattern in _CLOUD_VARIABLES.items()
            if variables.get(selector, "").lower() not in ("", "0", "false")
        ]
    allowed = re.compile("|".join(patterns))
    environment = {name: value for name, value in variables.items() if allowed.fullmatch(name)}
    # A relative PATH entry would resolve to programs among the reviewed files.
    return environment | {"PATH": os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))}
