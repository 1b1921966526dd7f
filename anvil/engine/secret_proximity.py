"""Detects secrets in any syntax, as random values that are close to a credential's name."""

import re
from collections.abc import Iterator

from anvil.engine.rules import compile_linear_regex
from anvil.engine.secret_formats import Span
from anvil.engine.secret_values import MAX_INSPECTED_CHARS, has_random_run, is_random

_KEYWORD = (
    r"(?i:passw|passphrase|pwd|secret|token\b|credential|\bpass\b|[_.-]pass\b|[_-]key|apikey|_session="
    r"""|\bauth["']?[ \t]*[:=])|[a-z]Key|(?i:token)[_A-Z]"""
)
_KEYWORD_LINE = rf"""(?:{_KEYWORD})[^\n]*(?:\n[-+ \t]*["'`])?[\w+/-]{{16}}[^\n]*"""
_MAX_KEYWORD_DISTANCE = 48
_LONG_VALUE = re.compile(
    r"(?<![\w+/.@#\\])(?!0x[0-9a-fA-F]{40}\b|(?:[A-Z]?[a-z]{2,}+_?+)++\b(?![+/-]))"
    r"/?[A-Za-z0-9][\w+/-]{15,}={0,2}",
    re.ASCII,
)
PUBLIC_NAME = re.compile(
    r"(?i)(?:pub|public|cache|primary|foreign|partition|idempotency)[_-]?key|commit|sha\d|checksum|digest"
    r"|constraint|index|\bh1:|\bv\d+\.\d+\.\d+-"
)


def find_nearby_secrets(text: str, ascii_text: bytes) -> Iterator[Span]:
    """Each long random value that closely follows a credential's name."""
    for line in compile_linear_regex(_KEYWORD_LINE).finditer(ascii_text):
        for match in _LONG_VALUE.finditer(text, *line.span()):
            value = match[0][:MAX_INSPECTED_CHARS]
            if not (has_random_run(value) and is_random(value)):
                continue
            before = text[max(0, match.start() - _MAX_KEYWORD_DISTANCE) : match.start()]
            if re.search(_KEYWORD, before) and not PUBLIC_NAME.search(before):
                yield Span(*match.span())
