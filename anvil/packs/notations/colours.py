"""CSS colour parsing, alpha compositing and WCAG 2 contrast."""

from functools import lru_cache
from math import floor
from typing import NamedTuple

lazy from coloraide import Color

TEXT_CONTRAST = 4.5
LARGE_CONTRAST = 3.0
"""The level AA ratio for large text and icons."""

_FUNCTION_NOTATION_SPACES = ("hsl", "hwb", "lab", "lch", "oklab", "oklch")


class Colour(NamedTuple):
    """An sRGB colour whose channels range from 0 to 1."""

    red: float
    green: float
    blue: float
    alpha: float = 1.0

    def composite_over(self, backdrop: Colour, opacity: float = 1.0) -> Colour:
        """Return this colour composited over an opaque `backdrop`."""
        weight = self.alpha * opacity
        return Colour(*(a * weight + b * (1 - weight) for a, b in zip(self[:3], backdrop[:3], strict=True)))

    @property
    def hex(self) -> str:
        return "#" + "".join(f"{round(c * 255):02x}" for c in self[: 3 if self.alpha == 1 else 4])


@lru_cache(maxsize=1 << 16)
def parse_colour(text: str) -> Colour | None:
    """Parse any CSS colour notation. Return None if `text` is not a colour."""
    try:
        colour = Color(text.strip()).convert("srgb").fit()
    except ValueError:
        return None
    red, green, blue = colour.coords(nans=False)
    return Colour(red, green, blue, colour.alpha(nans=False))


def format_css_colour(space: str, components: list[str], alpha: str) -> str:
    """Format a design token's colour as CSS: hexadecimal for sRGB, otherwise in its colour space."""
    if space in ("hsl", "hwb"):
        components = components[:1] + [part if part == "none" else f"{part}%" for part in components[1:]]
    arguments = " ".join(components) + ("" if alpha == "1" else f" / {alpha}")
    text = f"{space}({arguments})" if space in _FUNCTION_NOTATION_SPACES else f"color({space} {arguments})"
    return colour.hex if space == "srgb" and (colour := parse_colour(text)) else text


@lru_cache(maxsize=1 << 16)
def compute_contrast_ratio(text: Colour, background: Colour) -> float:
    """Return the contrast ratio of two opaque colours, rounded down because 4.499 does not meet 4.5."""
    ratio = Color("srgb", text[:3]).contrast(Color("srgb", background[:3]), method="wcag21")
    return floor(ratio * 100 + 1e-9) / 100


class Background(NamedTuple):
    """The colour behind a layer's content, and the combined effect of its ancestors' opacity."""

    colour: Colour | None = None
    """None if unknown: an image, a gradient, or no opaque colour."""
    overlay: Colour | None = Colour(0, 0, 0, 0)
    """The ancestors' opacity as one translucent overlay. None if the colour behind them is unknown."""

    def with_opacity(self, opacity: float) -> Background:
        """Return the background inside a group with this `opacity`."""
        if opacity >= 1 or self.overlay is None:
            return self
        if self.colour is None:
            return Background(None, None)
        alpha = 1 - (1 - self.overlay.alpha) * opacity
        overlay = self.overlay._replace(alpha=self.overlay.alpha / alpha).composite_over(self.colour)
        return Background(self.colour, overlay._replace(alpha=alpha))

    def with_fill(self, fill: Colour | None) -> Background:
        if fill is None or fill.alpha == 1:
            return Background(fill, self.overlay)
        return Background(self.colour and fill.composite_over(self.colour), self.overlay)

    def composite_text(self, text: Colour) -> tuple[Colour, Colour] | None:
        """Return the rendered text and background colours, or None if either is unknown or invisible."""
        if self.colour is None or self.overlay is None or self.overlay.alpha == 1 or text.alpha == 0:
            return None
        return self.overlay.composite_over(text.composite_over(self.colour)), self.overlay.composite_over(
            self.colour
        )
