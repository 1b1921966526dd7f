"""The ui-visual pack: checks design tokens, and checks layers against the tokens and WCAG contrast."""

import re
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, Field, model_validator

from anvil.engine.text import format_fields
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    EvidenceError,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Subject,
    anchor_claim,
)
from anvil.packs.notations.colours import (
    LARGE_CONTRAST,
    TEXT_CONTRAST,
    Background,
    Colour,
    compute_contrast_ratio,
    parse_colour,
)
from anvil.packs.notations.tokens import (
    ALIAS,
    Names,
    Token,
    TokenSet,
    extract_literals,
    infer_scale,
    parse_pixels,
)
from anvil.packs.tables import Table, unique

_BITMAP_TYPES = ("image", "bitmap", "raster", "video")
_SHAPE_TYPES = ("rectangle", "ellipse", "line", "vector", "shape", "divider")
_FOREGROUND_FILL_TYPES = ("text", "icon")


class Layer(Shape):
    id: str
    name: str = ""
    type: str = ""
    parent: str | None = Field(default=None, validation_alias=AliasChoices("parent", "parentId"))
    props: dict[str, Any] = {}
    token_refs: dict[str, str] = {}
    archived: bool = Field(default=False, validation_alias=AliasChoices("archived", "deleted"))
    binary: bool = Field(default=False, validation_alias=AliasChoices("binary", "bitmap"))
    bytes: int | None = Field(default=None, validation_alias=AliasChoices("bytes", "exportBytes"))

    @property
    def path(self) -> str:
        return f"layer/{self.id}"

    @property
    def is_bitmap(self) -> bool:
        return self.binary or self.type.lower() in _BITMAP_TYPES

    @cached_property
    def values(self) -> dict[str, str]:
        """Every property's value as text. A property that is only in `tokenRefs` has an empty value."""
        return dict.fromkeys(self.token_refs, "") | {
            k: str(v) for k, v in self.props.items() if v is not None
        }

    @cached_property
    def _props_by_normalized_name(self) -> dict[str, str]:
        return {re.sub("[-_]", "", prop).lower(): prop for prop in self.values}

    def find_prop(self, *names: str) -> str | None:
        """Return the first of `names` that the layer has, ignoring case, hyphens and underscores."""
        return next(
            (
                self._props_by_normalized_name[name]
                for name in names
                if name in self._props_by_normalized_name
            ),
            None,
        )

    @property
    def foreground_prop(self) -> str | None:
        fill = ["fill"] if self.type.lower() in _FOREGROUND_FILL_TYPES else []
        return (
            None
            if self.type.lower() in _SHAPE_TYPES
            else self.find_prop("color", "textcolor", "foreground", *fill)
        )

    @property
    def background_prop(self) -> str | None:
        fill = [] if self.type.lower() in _FOREGROUND_FILL_TYPES else ["fill"]
        return self.find_prop("backgroundimage", "background", "backgroundcolor", "bg", *fill)


class Design(Input):
    tokens: dict[str, dict[str, Token]] = {}
    layers: Annotated[list[Layer], unique("id")] = []

    @model_validator(mode="after")
    def _validate_no_parent_cycle(self) -> Self:
        if len(self.layers_parent_first) < len(self.layers):
            reached = {layer.id for layer in self.layers_parent_first}
            cycle_index = next(n for n, layer in enumerate(self.layers) if layer.id not in reached)
            raise ValueError(f"layers[{cycle_index}].parent: its parents form a loop. Give one of them none")
        return self

    @cached_property
    def layers_by_id(self) -> Table[Layer]:
        return Table("layer", self.layers)

    @cached_property
    def token_set(self) -> TokenSet:
        return TokenSet(self.tokens)

    @cached_property
    def layers_parent_first(self) -> list[Layer]:
        children: dict[str | None, list[Layer]] = {}
        for layer in self.layers:
            children.setdefault(layer.parent if layer.parent in self.layers_by_id else None, []).append(layer)
        ordered = children.get(None, [])
        for layer in ordered:
            ordered += children.get(layer.id, ())
        return ordered

    @cached_property
    def backgrounds_by_layer(self) -> dict[str | None, Background]:
        backgrounds: dict[str | None, Background] = {}
        for layer in self.layers_parent_first:
            opacity = self.resolve_prop_value(layer, layer.find_prop("opacity"))
            opacity_value = parse_pixels(opacity.removesuffix("%"))
            background = backgrounds.get(layer.parent, Background())
            if opacity_value is not None:
                background = background.with_opacity(
                    max(opacity_value, 0) / (100 if opacity.endswith("%") else 1)
                )
            if layer.is_bitmap or layer.archived:
                background = background.with_fill(None)
            elif (
                fill := self.resolve_prop_value(layer, layer.background_prop)
            ) != "none" and layer.background_prop:
                background = background.with_fill(parse_colour(fill))
            backgrounds[layer.id] = background
        return backgrounds

    def get_token_reference(self, layer: Layer, prop: str) -> str | None:
        """Return the token name that `prop` references, whether or not the token is declared."""
        if prop not in layer.values:
            raise Mismatch(f"the layer {layer.id} has no property {prop!r}")
        value = layer.values[prop]
        is_name = ALIAS.fullmatch(value) or ("/" in value and self.token_set.resolve_name(value))
        return layer.token_refs.get(prop) or (
            value if is_name and isinstance(layer.props[prop], str) else None
        )

    def resolve_prop_value(self, layer: Layer, prop: str | None) -> str:
        """Return the property's literal value, which a theme may override, or else its token's value."""
        value = layer.values.get(prop or "", "")
        reference = prop and self.get_token_reference(layer, prop)
        return (
            (self.token_set.resolve_value(reference) or "")
            if reference and value in ("", reference)
            else value
        )


class PropLocator(Locator[Design]):
    layer_id: str
    prop: str

    @classmethod
    def suspects(cls, data: Design) -> Iterator[Self]:
        return (cls(layer_id=layer.id, prop=prop) for layer in data.layers for prop in layer.values)


class PropExists(PropLocator):
    fact = "property"
    prompt_description = "The layer has this property."

    def recompute(self, data: Design) -> Fact:
        layer = data.layers_by_id[self.layer_id]
        return Fact(layer.path, f"The layer has {_format_prop(data, layer, self.prop)}.")


class HardCoded(PropLocator):
    fact = "hard-coded"
    rule = "hard-coded-value"
    prompt_description = "The property is a literal, and this token has the very same value."
    advice: ClassVar[str] = "and should use the token"
    token_name: str | None = None

    def recompute(self, data: Design) -> Fact:
        layer = data.layers_by_id[self.layer_id]
        if data.get_token_reference(layer, self.prop):
            raise Mismatch(f"{self.prop} refers to a token")
        value = layer.values[self.prop]
        scale = infer_scale(self.prop, value) or ""
        role = "text" if self.prop == layer.foreground_prop else self.prop
        matches = self.find_matching_tokens(data.token_set, scale, role, extract_literals(scale, value))
        # Tokens with equal values are interchangeable, so the claim may name any of them.
        claimed_name = data.token_set.resolve_name(self.token_name or "")
        selected = list(
            dict.fromkeys(
                claimed_name if claimed_name and claimed_name in names else next(iter(names))
                for names in matches
            )
        )
        token_list = " and ".join(f"{name} ({data.token_set.resolve_value(name)})" for name in selected)
        recomputed = {"token_name": self.token_name if claimed_name in selected else selected[0]}
        return Fact(
            layer.path, f"{self.prop} is the literal {value}, {self.advice} {token_list}.", recomputed
        )

    def find_matching_tokens(
        self, token_set: TokenSet, scale: str, role: str, parts: list[str]
    ) -> list[Names]:
        """Return the matching tokens for each of `parts`, or raise `Mismatch`."""
        equal = [token_set.find_equal_tokens(scale, part, role) for part in parts]
        if not equal or not all(equal):
            raise Mismatch(f"no token has the value of {self.prop}")
        return equal


class OffScale(HardCoded):
    fact = "off-scale"
    rule = "off-scale-value"
    advice = "which no token has. The nearest is"
    prompt_description = "The property is a literal that no token has, and this token is the nearest."

    def find_matching_tokens(
        self, token_set: TokenSet, scale: str, role: str, parts: list[str]
    ) -> list[Names]:
        unmatched_parts = [
            part for part in parts if scale and not token_set.find_equal_tokens(scale, part, role)
        ]
        if nearest := [
            names for part in unmatched_parts if (names := token_set.find_nearest_tokens(scale, part, role))
        ]:
            return nearest
        raise Mismatch(f"{self.prop} has a token's value, or the tokens have no scale for it")


class BadReference(PropLocator):
    fact = "bad-reference"
    rule = "bad-token-reference"
    prompt_description = "The property refers to a token that is not declared, or is deprecated."

    def recompute(self, data: Design) -> Fact:
        layer = data.layers_by_id[self.layer_id]
        reference = data.get_token_reference(layer, self.prop)
        name = data.token_set.resolve_name(reference or "")
        if not (reference and data.tokens) or (name and not data.token_set.tokens[name].deprecated):
            raise Mismatch(f"{self.prop} names a token in good standing or none, or no tokens were given")
        state = "deprecated" if name else "not declared"
        return Fact(layer.path, f"{self.prop} refers to the token {reference}, which is {state}.")


def _check_and_describe_low_contrast(
    background: Background, foreground: Colour | None, required_ratio: float
) -> str:
    rendered = foreground and background.composite_text(foreground)
    if not rendered:
        raise Mismatch("the input does not give both a visible colour and an opaque one behind it")
    description = (
        f"{rendered[0].hex} on {rendered[1].hex} has a contrast of {compute_contrast_ratio(*rendered)}:1"
    )
    if compute_contrast_ratio(*rendered) >= required_ratio:
        raise Mismatch(f"{description}, which is enough")
    return f"{description}, below the {required_ratio:g}:1 of WCAG AA."


class LowContrast(Locator[Design]):
    fact = "low-contrast"
    rule = "low-contrast"
    prompt_description = (
        "The layer's text or icon, with its alpha and opacity applied, fails WCAG AA on what is behind it."
    )
    layer_id: str

    def recompute(self, data: Design) -> Fact:
        layer = data.layers_by_id[self.layer_id]
        size, weight, disabled, state = (
            data.resolve_prop_value(layer, layer.find_prop(name)).lower()
            for name in ("fontsize", "fontweight", "disabled", "state")
        )
        if disabled == "true" or "disabled" in f"{state} {layer.name.lower()}":
            raise Mismatch("WCAG asks no contrast of a disabled control")
        is_bold = weight in ("bold", "bolder") or (parse_pixels(weight) or 0) >= 700
        is_large = (parse_pixels(size) or 0) >= (18.66 if is_bold else 24) or layer.type.lower() == "icon"
        foreground = parse_colour(data.resolve_prop_value(layer, layer.foreground_prop))
        required_ratio = LARGE_CONTRAST if is_large else TEXT_CONTRAST
        background = data.backgrounds_by_layer[layer.id]
        description = _check_and_describe_low_contrast(background, foreground, required_ratio)
        return Fact(layer.path, f"As it is seen, {description}")

    @classmethod
    def suspects(cls, data: Design) -> Iterator[Self]:
        return (cls(layer_id=layer.id) for layer in data.layers if layer.foreground_prop)


class TokenExists(Locator[Design]):
    fact = "token"
    prompt_description = "The token is declared."
    token_name: str

    def recompute(self, data: Design) -> Fact:
        name = data.token_set.require_name(self.token_name)
        return Fact(_get_token_path(name), self.check_and_describe(data.token_set, name))

    def check_and_describe(self, token_set: TokenSet, name: str) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        return f"The token {_format_token(token_set, name)}."

    @classmethod
    def suspects(cls, data: Design) -> Iterator[Self]:
        return (cls(token_name=name) for name in data.token_set.tokens)


class BrokenToken(TokenExists):
    fact = "broken-token"
    rule = "broken-token"
    prompt_description = "The token's alias dangles, loops or changes type, or its colour is no colour."

    def check_and_describe(self, token_set: TokenSet, name: str) -> str:
        if name not in token_set.errors_by_token:
            raise Mismatch(f"no fault begins at {name}")
        return f"The token {name} cannot be resolved: {token_set.errors_by_token[name]}."


class LowContrastPair(TokenExists):
    fact = "low-contrast-pair"
    rule = "low-contrast"
    prompt_description = "The text token fails WCAG AA on the token that its name pairs it with."

    def check_and_describe(self, token_set: TokenSet, name: str) -> str:
        if (other := token_set.background_by_foreground.get(name)) is None:
            raise Mismatch(f"the name of {name} does not say what it goes on")
        foreground, background_colour = (
            parse_colour(token_set.resolve_value(token) or "") for token in (name, other)
        )
        background = Background().with_fill(background_colour)
        description = _check_and_describe_low_contrast(background, foreground, TEXT_CONTRAST)
        return f"{name} goes on {other}, but {description}"


def _get_token_path(name: str) -> str:
    return f"tokens/{name.rpartition('/')[0] or name}"


def _format_token(token_set: TokenSet, name: str) -> str:
    token, value = token_set.tokens[name], token_set.resolve_value(name)
    details = format_fields(
        resolves_to=None if value == token.value else value,
        deprecated="yes" * token.deprecated,
        description=token.description,
    )
    return f"{name}: {token.value}" + (f" ({details})" if details else "")


def _format_prop(data: Design, layer: Layer, prop: str) -> str:
    reference = data.get_token_reference(layer, prop)
    value = data.resolve_prop_value(layer, prop)
    if not reference:
        return f"{prop}: {value}"
    token_value = data.token_set.resolve_value(reference)
    override_note = f", which is {token_value}" if token_value and token_value != value else ""
    return f"{prop}: {value or 'unknown'} (token {reference}{override_note})"


def _locator_holds(locator: Locator[Design], data: Design) -> bool:
    try:
        locator.recompute(data)
    except Mismatch:
        return False
    return True


def _iter_layer_candidates(data: Design, layer: Layer, part: dict[str, Any]) -> Iterator[Candidate]:
    """Yield a candidate for each literal and invalid reference.

    The first also contains the layer's other properties.
    """
    make_candidate = partial(
        Candidate,
        path=layer.path,
        binary=layer.is_bitmap,
        deleted=layer.archived,
        size=layer.bytes,
        part=part,
    )
    reviewable_props = {
        prop: None
        for prop in layer.values
        if not data.get_token_reference(layer, prop)
        or _locator_holds(BadReference(layer_id=layer.id, prop=prop), data)
        or (prop == layer.foreground_prop and _locator_holds(LowContrast(layer_id=layer.id), data))
    }
    background_colour = (
        data.backgrounds_by_layer[layer.id].colour
        if layer.foreground_prop and not layer.background_prop
        else None
    )
    lines = [
        format_fields(
            name=layer.name,
            type=layer.type,
            parent=layer.parent,
            behind=background_colour and background_colour.hex,
        )
    ]
    lines += [_format_prop(data, layer, prop) for prop in layer.values if prop not in reviewable_props]
    if not layer.values:
        yield make_candidate(id=layer.path, text=lines[0])
    for prop in reviewable_props:
        text = "\n".join(filter(None, [*lines, _format_prop(data, layer, prop)]))
        yield make_candidate(
            id=f"{layer.path}#{prop}", text=text, locator=PropExists(layer_id=layer.id, prop=prop).as_json()
        )
        lines = []


def list_properties(data: Design) -> Enumeration:
    """Return the layers' candidates and the invalid tokens, or every token if the input has no `layers`."""
    part = {name: getattr(data, name) for name in sorted(data.model_fields_set)}
    candidates = [
        candidate for layer in data.layers for candidate in _iter_layer_candidates(data, layer, part)
    ]
    for name in data.token_set.tokens:
        if (
            "layers" not in part
            or name in data.token_set.errors_by_token
            or _locator_holds(LowContrastPair(token_name=name), data)
        ):
            text, locator = _format_token(data.token_set, name), TokenExists(token_name=name).as_json()
            candidates.append(
                Candidate(f"token:{name}", _get_token_path(name), text, locator=locator, part=part)
            )
    lacks_tokens = data.layers and not data.tokens
    return Enumeration(
        candidates, notes=["No tokens were given, so no value was compared with one."] if lacks_tokens else ()
    )


def search_tokens(subject: Subject, text: str) -> Iterator[str]:
    token_set: TokenSet = subject.data.token_set
    hidden = {candidate.path for candidate in subject.candidates or ()} - subject.documents.keys()
    lines = (
        _format_token(token_set, name) for name in token_set.tokens if _get_token_path(name) not in hidden
    )
    return (line for line in lines if text.lower() in line.lower())


TOKENS_TOOL = EvidenceTool(
    search_tokens, name="tokens", description="List the tokens whose name or value holds this text."
)


def get_contrast_ratio(subject: Subject, text: str, background: str) -> Iterator[str]:
    foreground, background_colour = (
        parse_colour(subject.data.token_set.resolve_value(argument) or argument)
        for argument in (text, background)
    )
    if not (rendered := foreground and Background().with_fill(background_colour).composite_text(foreground)):
        raise EvidenceError("Give two colours, of which the background is opaque.")
    yield f"{compute_contrast_ratio(*rendered)}:1"


CONTRAST_RATIO_TOOL = EvidenceTool(
    get_contrast_ratio,
    name="contrast_ratio",
    description="Give the WCAG contrast of a CSS colour or token on an opaque one.",
)


pack = Pack(
    id="ui-visual",
    title="Visual design",
    orientation="precision-first",
    format="design-tokens-and-layers",
    input=Design,
    convention="design/layers.json",
    source=list_properties,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, TOKENS_TOOL, CONTRAST_RATIO_TOOL],
    locators=[
        PropExists,
        HardCoded,
        OffScale,
        BadReference,
        LowContrast,
        TokenExists,
        BrokenToken,
        LowContrastPair,
    ],
    default_paths=(),
)
