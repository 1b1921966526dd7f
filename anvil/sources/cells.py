"""Parsing the text of spreadsheet cells, and escaping text that a spreadsheet would convert."""

import re
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from typing import Any
from unicodedata import normalize

from anvil.engine.text import escape_control_characters

MISSING_VALUES = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null", "<na>", "nat"})
"""The placeholders for a missing number, date or boolean, in lower case."""
BOOLEAN_VALUES = frozendict.fromkeys(("true", "yes", "y", "1", "1.0", "x"), True) | frozendict.fromkeys(
    ("false", "no", "n", "0", "0.0"), False
)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Text that a spreadsheet would evaluate or convert to a number, date or boolean, or that reading would trim.
_NEEDS_ESCAPE = re.compile(
    rf"'*(?:[-=+@＝＋－＠\s]|[$€£(#]?[\d.,][-\d.,:/e+%) ]*\Z|(?:true|false)\Z"
    rf"|(?:{'|'.join(_MONTHS)})[a-z]*[- ]?\d+\Z)"
    r"|.*\s\Z|[^\r]*\r",
    re.IGNORECASE | re.DOTALL,
)
_DIGIT_GROUP_SEPARATOR = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_SERIAL_DATE = re.compile(r"[3-6]\d{4}(?:[.,]\d+)?")  # A spreadsheet's serial date, from 1982 to 2091.
_FOOTER_LABEL = re.compile(
    r"(?i)(?:(?:grand )?totals?|sum|average|mean|合计|总计):?|```|generated at .* using jira .*"
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)(?!\d)")
_DAY_MONTH_NAME = re.compile(r"(\d\d?)[-/. ]+([a-z]{3})[a-z]*[-/., ]+(\d{4}|\d\d)(?!\d)")
_MONTH_NAME_DAY = re.compile(r"([a-z]{3})[a-z]*\.? (\d\d?),? (\d{4})(?!\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?!\d)")


def escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if it would otherwise be converted. `unescape_cell` is the inverse."""
    return f"'{text}" if _NEEDS_ESCAPE.match(text) else text


def unescape_cell(cell: str) -> str:
    if cell.startswith("'") and _NEEDS_ESCAPE.match(cell[1:]):
        return cell[1:]
    return trim_cell(cell)


def trim_cell(cell: str) -> str:
    return cell.strip().replace("\r\n", "\n")


def format_cell(value: Any) -> str:
    """Convert a cell value to text. An integer loses the `.0` that a workbook or pandas added."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    if isinstance(value, dict):  # GitHub's JSON gives a label, a person or a milestone as an object.
        return format_cell(next((value[key] for key in ("login", "name", "title") if value.get(key)), None))
    if isinstance(value, list | tuple):
        return ", ".join(map(format_cell, value))
    return str(value)


def parse_number_candidates(text: str) -> dict[str, float]:
    """Parse `text` as a number, and return its value for each decimal separator with which it is valid."""
    normalized = _DIGIT_GROUP_SEPARATOR.sub("", normalize("NFKC", text)).replace("−", "-")
    digits, scale = (normalized[:-1].rstrip(), 100) if normalized.endswith("%") else (normalized, 1)
    return {
        separator: float(digits.replace("," if separator == "." else ".", "").replace(separator, ".")) / scale
        for separator, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(digits)
    }


def parse_date_candidates(text: str) -> dict[str, date]:
    """Parse the date at the start of `text`, and return its value for each valid order of day and month."""
    text = text.lower()
    if _SERIAL_DATE.fullmatch(text):
        return dict.fromkeys(("day first", "month first"), date(1899, 12, 30) + timedelta(int(text[:5])))
    if match := _YEAR_FIRST.match(text):
        day, month, year = match[3], match[2], match[1]
    elif match := _DAY_MONTH_NAME.match(text):
        day, month, year = match.groups()
    elif match := _MONTH_NAME_DAY.match(text):
        month, day, year = match.groups()
    elif match := _YEAR_LAST.match(text):
        day, _, month, year = match.groups()
    else:
        return {}
    is_order_ambiguous = match.re is _YEAR_LAST
    orders = {"day first": (day, month)}
    if not (is_order_ambiguous and match[2] == "."):  # Dates with dots are always day first.
        orders["month first"] = (month, day) if is_order_ambiguous else (day, month)
    return {
        order: parsed_date for order, parts in orders.items() if (parsed_date := _build_date(*parts, year))
    }


def _build_date(day: str, month: str, year: str) -> date | None:
    try:
        number = int(month) if month.isdigit() else _MONTHS.index(month) + 1
        return date(int(year) + 2000 * (len(year) == 2), number, int(day))
    except ValueError:
        return None


def is_footer(values: Iterable[Any]) -> bool:
    """Return whether a last row is a totals row, Jira's export footer or a closing code fence."""
    first, *others = filter(None, map(format_cell, values))
    return bool(_FOOTER_LABEL.fullmatch(first)) and all(map(parse_number_candidates, others))


def infer_common_format(candidates_by_cell: Iterable[dict[str, Any]]) -> str | None:
    """Return the format that all unambiguous cells share, or None if there is no single one."""
    formats = {next(iter(candidates)) for candidates in candidates_by_cell if len(candidates) == 1}
    return formats.pop() if len(formats) == 1 else None


def quote_cell(text: str) -> str:
    """Return `text` quoted and truncated, for an error message."""
    return repr(escape_control_characters(text if len(text) <= 40 else text[:40] + "…"))
