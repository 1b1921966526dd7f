"""Create the backend for a model spec."""

from pathlib import Path

from anvil.engine.errors import InputError
from anvil.engine.settings import Settings
from anvil.engine.specs import AGENT_KINDS, CHECKS
from anvil.models.messages import Backend
from anvil.models.replay import ReplayBackend
lazy from anvil.models.agents import AgentBackend
lazy from anvil.models.api_backend import ApiBackend


def open_backend(spec: str, settings: Settings) -> Backend:
    """Return the backend for `spec`. It imports, starts and connects nothing until its first request."""
    config = settings.resolve_model(spec)
    kind, _, argument = config.model.partition(":")
    if spec == CHECKS:
        raise InputError(
            "`checks` is not a model and can only be a reviewer. Give a model spec for this role."
        )
    if kind == "replay" and argument:
        return ReplayBackend(Path(argument))
    if kind in AGENT_KINDS:
        return AgentBackend(spec, settings)
    return ApiBackend(spec, settings)
