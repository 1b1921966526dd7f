"""Escaping, truncating and formatting text for prompts, pages and terminals."""

import re
from collections.abc import Sequence

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u2028\u2029\ud800-\udfff]")
_MAX_LISTED_NAMES = 12


def escape_control_characters(text: str) -> str:
    """Escape the control characters and direction overrides in `text`, except tabs and newlines."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_json_control_characters(text: str) -> str:
    """Escape the control characters and direction overrides in the JSON `text`, as `\\uXXXX`."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def wrap_in_code_fence(text: str, info: str = "") -> str:
    """Wrap `text` in a Markdown code fence that is longer than any run of backticks inside it."""
    longest = max(map(len, re.findall("```+", text)), default=2)
    fence = "`" * (longest + 1)
    return f"{fence}{info}\n{text}\n{fence}"


def format_count(number: int, noun: str, plural: str = "") -> str:
    """Format a count with its noun: `1 finding`, `2 findings`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def truncate_text(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def truncate_to_line(text: str, limit: int = 300) -> str:
    return truncate_text(" ".join(text.split()), limit)


def join_first_names(names: Sequence[str], limit: int) -> str:
    """Join the first `limit` names, and count the rest: `a, b, c and 40 more`."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def join_eliding_middle(names: Sequence[str], separator: str = ", ") -> str:
    """Join `names` with `separator`, and replace the middle of a long list with a count."""
    if len(names) > _MAX_LISTED_NAMES:
        half = _MAX_LISTED_NAMES // 2
        names = [*names[:half], f"({len(names) - _MAX_LISTED_NAMES:,} more)", *names[-half:]]
    return separator.join(names)


def to_kebab_case(label: str) -> str:
    """Convert `label` to kebab case: `In Progress` becomes `in-progress`."""
    return "-".join(label.lower().replace("_", " ").split())


def format_fields(**fields: object) -> str:
    """Format the non-empty `fields` as `owner: p7; status: open`."""
    non_empty = {name: value for name, value in fields.items() if value not in (None, "")}
    return "; ".join(
        f"{name.replace('_', ' ')}: {f'{value:.12g}' if isinstance(value, float) else value}"
        for name, value in non_empty.items()
    )
