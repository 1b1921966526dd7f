"""The kinds of model spec: a pack's deterministic checks, recordings, agents and model APIs."""

import re

CHECKS = "checks"
AGENT_KINDS = ("claude", "codex", "cmd")
REPLAY = "replay:"
"""The prefix of a recording's path in a model spec."""
REPLAY_DIRECTORY_PATTERN = rf"^{REPLAY}.*[/\\]"


def is_model_spec(spec: str) -> bool:
    """Whether `spec` has the form of a model API, a recording or an agent."""
    kind, _, argument = spec.partition(":")
    return bool(kind and argument) or kind in AGENT_KINDS


def is_free_spec(spec: str) -> bool:
    return spec == CHECKS or spec.startswith(REPLAY)


def normalize_spec(spec: str) -> str:
    """Remove the directory from a recording's `spec`, so that different paths to it compare equal."""
    return re.sub(REPLAY_DIRECTORY_PATTERN, REPLAY, spec)
