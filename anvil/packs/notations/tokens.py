"""Design tokens: alias resolution, validation, and lookup of the token that matches a literal value."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from pydantic import AliasChoices, Field, model_validator
lazy from scipy.spatial import KDTree

from anvil.engine.text import join_eliding_middle
from anvil.packs.contract import Shape
from anvil.packs.graphs import Graph
from anvil.packs.locators import Mismatch
from anvil.packs.notations.colours import parse_colour

ALIAS = re.compile(r"\{([^{}]+)\}")
REM = 16

_LENGTH = re.compile(r"(-?(?:\d{1,9}(?:\.\d+)?|\.\d+))(px|dp|sp|rem)?")
# The first pattern that matches a property or token name determines its scale.
_SCALES = {
    scale: re.compile(pattern)
    for scale, pattern in {
        "letter spacing": "letterspacing|tracking",
        "line height": "lineheight|leading",
        "font weight": "weight",
        "font family": "family",
        "font size": "(?:font|text|type|typography).*size",
        "radius": "radius|radii|corner",
        "border width": "(?:border|stroke)(?:width|thick)",
        "shadow": "shadow|elevation",
        "duration": "duration",
        "spacing": "spac|padding|margin|gap|inset|gutter",
    }.items()
}
_COLOUR_PROPERTY = re.compile("colou?r|fill|background|^bg|^fg|foreground|stroke|border|outline|tint")
_COMPUTED_COLOUR = re.compile(r"(?i)currentcolor|inherit|var\(|-mix\(|light-dark\(|\{")
_NON_TOKEN_VALUES = {"", "0", "0px", "auto", "none", "normal", "inherit", "initial", "unset", "transparent"}
_STANDARD_TYPES = {
    *("color", "dimension", "fontFamily", "fontWeight", "duration", "cubicBezier", "number"),
    *("strokeStyle", "border", "transition", "shadow", "gradient", "typography"),
}
"""The W3C token types. A tool-specific type, such as `fontSize`, is compatible with all of them."""
_ROLES = (
    {"text", "fg", "foreground", "on", "content"},
    {"background", "bg", "surface", "fill", "canvas"},
    {"border", "stroke", "outline", "divider"},
)
_BACKGROUND_NAME_PATTERNS = (
    (re.compile(r"(^|[/-])on[/-]?"), (r"\1",)),
    (re.compile(r"[/-]foreground$"), ("",)),
    (re.compile(r"(?<=[/-])(?:text|foreground|fg)$"), ("background", "bg")),
)

type Point = tuple[float, ...]
type Names = dict[str, None]
"""An ordered set of token names, best match first."""


class Token(Shape):
    value: str
    """A CSS value. `{color.blue}` is an alias of the token `color/blue`."""
    type: str | None = None
    description: str = ""
    deprecated: bool = Field(default=False, validation_alias=AliasChoices("deprecated", "archived"))

    @model_validator(mode="before")
    @classmethod
    def _expand_scalar_value(cls, data: Any) -> Any:
        return {"value": data} if isinstance(data, str | int | float) else data


def parse_pixels(value: str) -> float | None:
    length = _LENGTH.fullmatch(value.strip().lower())
    return float(length[1]) * (REM if length[2] == "rem" else 1) if length else None


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _split_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+", name)}


def infer_scale(name: str, value: str, *, is_token: bool = False) -> str | None:
    """Return the scale of a property or token, such as `spacing`, or None if no scale applies."""
    letters = _normalize_name(name)
    if (is_token or _COLOUR_PROPERTY.search(letters)) and parse_colour(value):
        return "colour"
    return next((scale for scale, pattern in _SCALES.items() if pattern.search(letters)), None)


def _normalize_value(scale: str, value: str) -> Point | str:
    """Return a comparable form of `value`, in which `#FFF` equals `white` and `1rem` equals `16px`."""
    if scale == "colour" and (colour := parse_colour(value)):
        return tuple(round(channel * 255) for channel in colour)
    length = parse_pixels(value)
    return "".join(value.lower().replace("'", "").replace('"', "").split()) if length is None else (length,)


def extract_literals(scale: str, value: str) -> list[str]:
    """Return the parts of `value` that should be tokens: both of `8px 16px`, and neither of `0 auto`."""
    parts = value.split() if scale in ("spacing", "radius") and "(" not in value else [value.strip()]
    relative = ("%", "vw", "vh")
    return [part for part in parts if part.lower() not in _NON_TOKEN_VALUES and not part.endswith(relative)]


class TokenSet:
    """Tokens by their full names, such as `color/text-primary`."""

    def __init__(self, groups: Mapping[str, Mapping[str, Token]]) -> None:
        self.tokens = {
            "/".join(filter(None, [group, name])): token
            for group, members in groups.items()
            for name, token in members.items()
        }
        self._names = {name.replace(".", "/"): name for name in self.tokens}
        self._ranked: dict[object, Names] = {}
        self._trees: dict[str, tuple[list[Point], Any]] = {}

    def resolve_name(self, reference: str) -> str | None:
        """Return the full name for `color.blue`, `color/blue` or either in braces, or None."""
        return self._names.get(reference.strip("{}").replace(".", "/"))

    def require_name(self, reference: str) -> str:
        if name := self.resolve_name(reference):
            return name
        raise Mismatch(f"there is no token {reference!r}")

    @cached_property
    def resolved_tokens(self) -> dict[str, Token | None]:
        """The final token of each alias chain, or None if the chain is broken or cyclic."""
        resolved: dict[str, Token | None] = {}
        for start in self.tokens:
            chain: dict[str, None] = {}
            name: str | None = start
            while name is not None and name not in resolved and name not in chain:
                chain[name] = None
                if ALIAS.fullmatch(value := self.tokens[name].value):
                    name = self.resolve_name(value)
                else:
                    resolved[name] = self.tokens[name]
            resolved.update(dict.fromkeys(chain, resolved.get(name or "")))
        return resolved

    def resolve_value(self, reference: str) -> str | None:
        token = self.resolved_tokens.get(self.resolve_name(reference) or "")
        return token.value if token else None

    @cached_property
    def errors_by_token(self) -> dict[str, str]:
        """The error of each invalid token, excluding its aliases. Each cycle is reported once."""
        errors = {name: error for name in self.tokens if (error := next(self._iter_token_errors(name), None))}
        graph = Graph(
            (name, target)
            for name, token in self.tokens.items()
            for alias in ALIAS.findall(token.value)
            if (target := self.resolve_name(alias))
        )
        for (name, target), *_ in graph.tangles if graph.edges else ():
            cycle = join_eliding_middle(graph.cycle_through(name, target) or (), " → ")
            errors[name] = f"its aliases form a loop, {cycle}"
        return errors

    def _iter_token_errors(self, name: str) -> Iterator[str]:
        token = self.tokens[name]
        aliases = ALIAS.findall(token.value)
        yield from (
            f"it refers to {{{alias}}}, which is not in the input"
            for alias in aliases
            if not self.resolve_name(alias)
        )
        if ALIAS.fullmatch(token.value):
            other = self.tokens[self.require_name(token.value)].type
            if other != token.type and {other, token.type} <= _STANDARD_TYPES:
                yield f"it is a {token.type}, and {token.value} is a {other}"
        elif token.type == "color" and not (
            _COMPUTED_COLOUR.search(token.value) or parse_colour(token.value)
        ):
            yield f"{token.value} is not a colour"

    @cached_property
    def background_by_foreground(self) -> dict[str, str]:
        """The background token that each foreground token's name implies: `primary` for `on-primary`."""
        names_by_spelling = {re.sub("(?<=[a-z])(?=[A-Z])", "-", name).lower(): name for name in self.tokens}
        pairs = {}
        for spelling, name in names_by_spelling.items():
            others = (
                pattern.sub(replacement, spelling, 1)
                for pattern, replacements in _BACKGROUND_NAME_PATTERNS
                for replacement in replacements
            )
            other = next(
                (
                    names_by_spelling[other]
                    for other in others
                    if other != spelling and other in names_by_spelling
                ),
                None,
            )
            if other and "disabled" not in spelling:
                pairs[name] = other
        return pairs

    @cached_property
    def _names_by_scale_and_value(self) -> dict[str, dict[Point | str, list[str]]]:
        scales: dict[str, dict[Point | str, list[str]]] = {}
        for name, token in self.tokens.items():
            value = self.resolve_value(name)
            kind = f"{name} {token.type or ''}"
            if value and not token.deprecated and (scale := infer_scale(kind, value, is_token=True)):
                scales.setdefault(scale, {}).setdefault(_normalize_value(scale, value), []).append(name)
        return scales

    def find_equal_tokens(self, scale: str, value: str, role: str) -> Names:
        """Return the tokens equal to `value`. Those named for `role` come first, then aliases."""
        role_words = next((words for words in _ROLES if words & _split_words(role)), _ROLES[0])
        key = scale, _normalize_value(scale, value), frozenset(role_words)
        if key not in self._ranked:
            names = sorted(
                self._names_by_scale_and_value.get(scale, {}).get(key[1], ()),
                key=lambda name: (
                    not role_words & _split_words(name),
                    not ALIAS.fullmatch(self.tokens[name].value),
                ),
            )
            self._ranked[key] = dict.fromkeys(names)
        return self._ranked[key]

    def find_nearest_tokens(self, scale: str, value: str, role: str) -> Names:
        """Return the tokens nearest to `value` on `scale`, or none if the values are not numeric."""
        if scale not in self._trees:
            points = [
                point for point in self._names_by_scale_and_value.get(scale, ()) if isinstance(point, tuple)
            ]
            self._trees[scale] = points, KDTree(points) if points else None
        points, tree = self._trees[scale]
        if not points or isinstance(point := _normalize_value(scale, value), str):
            return {}
        closest = self._names_by_scale_and_value[scale][points[tree.query(point)[1]]]
        return self.find_equal_tokens(scale, self.resolve_value(closest[0]) or "", role)
