"""Escaping untrusted text for GitHub's Markdown."""

import html
import re

from anvil.engine.text import escape_control_characters

_SPAN = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")
_FENCE = re.compile(r"(?m)^ {0,3}```[^`\n]*$")
# Inline syntax, and the start of an autolink, inside which escapes have no effect.
_SYNTAX = re.compile(r"[\\*\[\]~|$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=[wW]{3})\.")
_BLOCK_START = re.compile(r"^(\d*)([-+#=.)])")
# GitHub finds mentions and issue numbers after rendering, so no escape stops them. A zero-width space does.
_REFERENCE = re.compile(r"(?:@|(?<!&)#(?=\d)|GH-(?=\d))(?=\S)", re.IGNORECASE)
_ZERO_WIDTH = "&#8203;"


def _escape_syntax(text: str) -> str:
    return _SYNTAX.sub(r"\\\g<0>", html.escape(text, quote=False)).replace("`", "&#96;")


def format_inline_code(text: str) -> str:
    """Format `text` as inline code on one line."""
    text = escape_control_characters(text).replace("\n", r"\n")
    if re.fullmatch(r"[^\s<|`\\@](?:[^<|`\\@]*[^\s<|`\\@])?", text):
        return f"`{text}`"
    return f"<code>{_escape_syntax(text).replace('@', '<span>@</span>')}</code>"


def _escape_line(text: str) -> str:
    segments = _SPAN.split(" ".join(text.split()))
    segments[::2] = [
        _REFERENCE.sub(rf"\g<0>{_ZERO_WIDTH}", _escape_syntax(segment)) for segment in segments[::2]
    ]
    segments[1::2] = map(format_inline_code, segments[1::2])
    return _BLOCK_START.sub(r"\1\\\2", "".join(segments))


def _split_fenced_blocks(text: str) -> list[tuple[bool, str]]:
    """Split `text` into (is_code_block, content) pairs."""
    parts = _FENCE.split(escape_control_characters(text.replace("\r\n", "\n")))
    return [(bool(index % 2), part.strip("\n")) for index, part in enumerate(parts) if part.strip()]


def escape_inline(text: str) -> str:
    """Escape `text` as one line of Markdown, suitable for a table cell. Only code markup is preserved."""
    return "<br>".join(
        format_inline_code(line) if is_block else _escape_line(line)
        for is_block, part in _split_fenced_blocks(text)
        for line in part.split("\n")
        if line.strip()
    )


def escape_block(text: str) -> str:
    """Escape `text` as the body of a comment, preserving the layout of fenced blocks."""
    return "\n\n".join(
        f"<pre>{html.escape(part).replace('@', '&#64;')}</pre>".replace("\n", "&#10;").replace("`", "&#96;")
        if is_block
        else escape_inline(part)
        for is_block, part in _split_fenced_blocks(text)
    )


def unescape_markdown(markdown: str) -> str:
    """Approximately invert `escape_inline` or `escape_block`, for comparison and display."""
    text = re.sub(r"</?(?:code|pre)>", "`", markdown.replace("<br>", "\n").replace(_ZERO_WIDTH, ""))
    return html.unescape(re.sub(r"</?span>|\\(\W|_)", lambda match: match[1] or "", text)).strip()
