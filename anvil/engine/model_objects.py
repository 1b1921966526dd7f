"""The identity of a pydantic-ai model object in cache keys and stored runs."""

import json
import weakref
from typing import Any
from uuid import uuid4

from anvil.engine.records import hash_json

_CREDENTIAL_HEADERS = frozenset({"authorization", "api-key", "x-api-key"})
_instance_tokens: dict[int, str] = {}


def compute_object_identity(model: Any) -> str:
    """Return a hash of the class, name, endpoint, headers, profile and settings of `model`.

    If these do not determine its replies, as with a subclass, a wrapper, a function or a custom transport,
    the hash is also unique to the instance.
    """
    client = getattr(model, "client", None)
    headers = {
        name: value
        for name, value in getattr(client, "default_headers", {}).items()
        if name.lower() not in _CREDENTIAL_HEADERS and not name.lower().startswith(("x-stainless", "user-"))
    }
    description = [
        type(model).__qualname__,
        model.system,
        model.model_name,
        model.base_url,
        model.settings,
        headers,
        getattr(client, "default_query", None),
    ]
    transport = getattr(getattr(client, "_client", None), "_transport", None)
    is_standard = (
        type(model).__module__.startswith("pydantic_ai.models.")
        and not hasattr(model, "wrapped")
        and type(transport).__name__ == "AsyncHTTPTransport"
    )
    description.append(model.profile if is_standard else _get_instance_token(model))
    return hash_json(json.dumps(description, sort_keys=True, default=_describe_value))


def _describe_value(value: object) -> object:
    """Describe a value that is not JSON data, in the same way in every process where possible."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return type(value).__name__ if type(value).__name__ == "Omit" else repr(value)


def _get_instance_token(model: object) -> str:
    if id(model) not in _instance_tokens:
        _instance_tokens[id(model)] = uuid4().hex
        weakref.finalize(model, _instance_tokens.pop, id(model))
    return _instance_tokens[id(model)]
