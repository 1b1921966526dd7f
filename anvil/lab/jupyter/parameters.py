"""Notebook parameters: reading their declarations, parsing command-line values, and validation."""

import ast
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from anvil.engine.errors import InputError, suggest_name
from anvil.engine.masking import mask_secrets

_SECRET_NAME = re.compile(r"(?i)(?:^|[_-])(?:(?:api)?key|token|secret|password|credentials?)$")
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e-\d+)?")
_BOOLEANS = {"True": True, "true": True, "False": False, "false": False}
_SCALAR_TYPES: dict[str, type] = {"str": str, "Path": str, "bool": bool, "int": int, "float": float}


@dataclass(frozen=True)
class Parameter:
    """One assignment in a notebook's `parameters` cell, or in the cell that papermill injects."""

    name: str
    value: Any
    """The assigned literal, or the source code of any other expression."""
    types: frozenset[type] = frozenset()
    """The scalar types that the annotation names. They apply to the value, or to each item of a list."""

    def parse_argument(self, text: str) -> Any:
        """Convert a command-line value to the annotated type or, without one, to the type of the default."""
        if text == "None" and (self.value is None or self.types != {str}):
            return None
        if text.startswith(("[", "{")):
            with suppress(ValueError):
                return json.loads(text)
        if self.types:
            return _parse_scalar(text, self.types)
        if isinstance(self.value, str):
            return text
        if not _DECIMAL.fullmatch(text):
            return _BOOLEANS.get(text, text)
        number = json.loads(text)
        if self.value is None and str(number) != text:
            raise InputError(
                f"{self.name}: {text} could be text or the number {number}. Declare the type in the "
                f"notebook's parameters cell, as `{self.name}: str = None` or `{self.name}: float = None`."
            )
        return number

    def check_type(self, value: Any, hint: str = "") -> None:
        """Raise InputError unless `value`, or each item of it, is None, a mapping or of an annotated type."""
        allowed = {*self.types, dict, type(None)} | ({int} if float in self.types else set())
        for item in value if isinstance(value, list) else [value]:
            if self.types and type(item) not in allowed:
                expected = " or ".join(sorted(scalar_type.__name__ for scalar_type in self.types))
                raise InputError(
                    f"{self.name}: expected {expected}, got {type(item).__name__} {item!r}.{hint}"
                )


def _parse_scalar(text: str, types: Collection[type]) -> Any:
    if bool in types and text in _BOOLEANS:
        return _BOOLEANS[text]
    for number_type in (int, float):
        if number_type in types or float in types:
            with suppress(ValueError):
                return number_type(text)
    return text


def parse_parameters(source: str) -> dict[str, Parameter]:
    """Return the top-level assignments of a cell by name, without executing it."""
    parameters = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                parameters[name] = Parameter(name, _evaluate_literal(value))
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                type_names = _SCALAR_TYPES.keys() & re.findall(r"\w+", ast.unparse(annotation))
                types = frozenset(_SCALAR_TYPES[type_name] for type_name in type_names)
                parameters[name] = Parameter(name, _evaluate_literal(value), types)
    return parameters


def _evaluate_literal(expression: ast.expr) -> Any:
    try:
        return ast.literal_eval(expression)
    except ValueError:
        return ast.unparse(expression)


def reject_secrets(arguments: Mapping[str, Any], hint: str = "") -> None:
    """Raise InputError for an argument that looks like an API key, because reports store their parameters."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 16]
    for name, value in arguments.items():
        text = str(value)
        if _SECRET_NAME.search(name) or mask_secrets(text) != text or any(key in text for key in secrets):
            raise InputError(
                f"The parameter {mask_secrets(name)} looks like a key or contains one, and parameters are "
                f"saved in the notebook. Set keys in the environment, for example as OPENAI_API_KEY.{hint}"
            )


def reject_unknown_names(names: Collection[str], valid_names: Collection[str], notebook_label: str) -> None:
    for name in names:
        if name not in valid_names:
            raise InputError(f"{notebook_label} has no parameter {name!r}. {suggest_name(name, valid_names)}")
