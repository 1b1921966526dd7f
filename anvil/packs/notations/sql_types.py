"""SQL column types: equivalent spellings and lossy conversions."""

import re
from typing import NamedTuple

_SPELLINGS = {
    "tinyint": ("int1",),
    "smallint": ("int2", "short"),
    "int": ("integer", "int4", "int32", "serial"),
    "bigint": ("int8", "int64", "long", "bigserial"),
    "decimal": ("numeric", "number", "dec"),
    "real": ("float4", "float32"),
    "double": ("double precision", "float8", "float64"),
    "varchar": ("character varying", "text", "string"),
    "char": ("character",),
    "boolean": ("bool",),
    "timestamp": ("timestamp without time zone", "timestamp_ntz", "datetime"),
    "timestamptz": ("timestamp with time zone", "timestamp_tz"),
}
_CANONICAL_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_INTEGER_DIGITS = {"tinyint": 3, "smallint": 5, "int": 10, "bigint": 19, "hugeint": 39}
_FLOATS = ("real", "float", "double")
_TEXTS = ("char", "varchar", "nchar", "nvarchar")
_SIZES = re.compile(r"\(\s*(\d{1,9})\s*(?:,\s*(\d{1,9})\s*)?\)")


class SqlType(NamedTuple):
    """A normalized SQL type: `NUMERIC(12, 2)` is `("decimal", 12, 2)`."""

    name: str
    size: int | None = None
    scale: int = 0

    @classmethod
    def from_string(cls, text: str) -> SqlType:
        name = " ".join(_SIZES.sub(" ", text).lower().split())
        name, sizes = _CANONICAL_NAMES.get(name, name), _SIZES.search(text)
        return cls(name, int(sizes[1]), int(sizes[2] or 0)) if sizes else cls(name)

    @property
    def integer_digits(self) -> int | None:
        """The number of digits before the decimal point, for an exact numeric type of known size."""
        if self.name == "decimal" and self.size:
            return self.size - self.scale
        return _INTEGER_DIGITS.get(self.name)

    def describe_conversion_loss(self, target: SqlType) -> str | None:
        """Return what a conversion to `target` can lose, or None if no loss is known."""
        if self.integer_digits is not None and target.integer_digits is not None:
            if target.scale < self.scale:
                return "decimal places"
            return "range" if target.integer_digits < self.integer_digits else None
        if self.name in _FLOATS and target.name in _INTEGER_DIGITS:
            return "its fraction"
        narrower = {"decimal": _FLOATS, "double": ("real",)}
        if target.name in narrower.get(self.name, ()):
            return "precision"
        if self.name in _TEXTS and target.name in _TEXTS and target.size and self.size:
            return "length" if target.size < self.size else None
        return "its time zone" if (self.name, target.name) == ("timestamptz", "timestamp") else None
