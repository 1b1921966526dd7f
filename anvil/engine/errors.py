"""The exception types, and the formatting of validation errors."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError

from anvil.engine.text import escape_control_characters

_MAX_REPORTED_ERRORS = 5


class AnvilError(Exception):
    """The base class of every exception that anvil raises deliberately.

    The message states the cause and the remedy. Jupyter displays it without a traceback.
    """

    def _render_traceback_(self) -> list[str]:
        """Return the lines that Jupyter displays. A traceback would obscure the remedy in the message."""
        error_type = InputError if isinstance(self, InputError) else AnvilError
        return [f"{error_type.__name__}: {escape_control_characters(str(self))}"]


class InputError(AnvilError, ValueError):
    """An invalid argument, setting or input. It is also a `ValueError`.

    The message names the file or parameter, and the remedy. The command line exits with status 2.
    """


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint with the closest match to `name` in `valid_names`, or else with all of them."""
    names = sorted(valid_names)
    if close_matches := get_close_matches(name, names, n=1):
        return f"Did you mean {close_matches[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else ""


def format_validation_error(error: ValidationError, valid_names: Iterable[str] = ()) -> str:
    """Describe each invalid field of `error` and its remedy. Values are omitted, as they may be secret."""
    messages = []
    for detail in error.errors()[:_MAX_REPORTED_ERRORS]:
        location = detail["loc"]
        field = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")
        if detail["type"] == "missing":
            remedy = "this field is required; add it"
        elif detail["type"] == "extra_forbidden":
            hint = suggest_name(str(location[0]), valid_names) if len(location) == 1 else ""
            remedy = f"unknown key; remove or rename it. {hint}".strip()
        else:
            remedy = detail["msg"].removeprefix("Value error, ")
        messages.append(f"{field}: {remedy}" if field else remedy)
    if (omitted_count := error.error_count() - _MAX_REPORTED_ERRORS) > 0:
        messages.append(f"and {omitted_count} more")
    return "; ".join(messages)


def validate_input[ModelT: BaseModel](model: type[ModelT], data: Any, source: str) -> ModelT:
    """Validate `data` as `model`, or raise an `InputError` that names `source`, the field and the remedy."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        valid_names = [field.alias or name for name, field in model.model_fields.items()]
        raise InputError(f"{source}: {format_validation_error(error, valid_names)}") from None
