"""Compact JSON schemas for prompts, where every character adds to the cost of each request."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, create_model

_RETAINED_KEYWORDS = ("type", "enum", "const", "required")


def build_compact_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Return the schema of `model` with references inlined, and no titles, defaults, bounds or nulls."""
    schema = model.model_json_schema(by_alias=True)

    def compact_node(node: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in node:
            return compact_node(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if "anyOf" in node:
            options = [compact_node(option) for option in node["anyOf"] if option.get("type") != "null"]
            return options[0] if len(options) == 1 else {"anyOf": options}
        compacted = {key: node[key] for key in _RETAINED_KEYWORDS if key in node}
        if "properties" in node:
            compacted["properties"] = {
                name: compact_node(value) for name, value in node["properties"].items()
            }
        if "items" in node:
            compacted["items"] = compact_node(node["items"])
        return compacted

    return compact_node(schema)


def build_arguments_model(function: Callable[..., Any], skip: int = 0) -> type[BaseModel]:
    """Build a model of the parameters of `function` after the first `skip`. It rejects unknown keys."""
    parameters = list(inspect.signature(function, eval_str=True).parameters.values())[skip:]
    fields: dict[str, Any] = {
        p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
    }
    return create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)
