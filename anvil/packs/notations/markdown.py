"""Extracts headings, code and links from Markdown, with their line numbers."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

lazy from markdown_it import MarkdownIt
lazy from markdown_it.token import Token

FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_RELATIVE_LINK = re.compile(r"(?![A-Za-z][\w+.-]*:|/)[^{}<>$\0]+")
_EXPLICIT_HEADING_ID = re.compile(r"\s*\{:?\s?#([\w.:-]+)[^{}]{0,200}\}$")


class Fragment(NamedTuple):
    """A code span, code block, heading or link target. Line numbers are zero-based."""

    kind: Literal["heading", "span", "fence", "indented", "link"]
    """A `heading` fragment is the full text of a heading that may be a signature."""
    text: str
    line: int
    block_end: int
    """The line after the enclosing paragraph, heading or block."""
    language: str = ""


@cache
def _get_parser(inline: bool = True) -> MarkdownIt:
    return MarkdownIt("commonmark").enable("table").disable([] if inline else ["inline"])


def _parse_tokens(text: str, environment: dict[str, Any], inline: bool = True) -> list[Token]:
    # Markdown treats a lone CR as a line break, which would shift the later line numbers.
    return _get_parser(inline).parse(text.replace("\r", " "), environment)


def _get_plain_text(inline: Token) -> str:
    return "".join(child.content for child in inline.children or () if child.type in ("text", "code_inline"))


def iter_headings(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield `(line, title, anchor)` for each heading. The anchor is its `{#id}`, or else GitHub's slug."""
    definitions: dict[str, Any] = {}
    tokens = _parse_tokens(text, definitions, inline=False)
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.map:
            title = _get_plain_text(
                _get_parser().parseInline(tokens[index + 1].content, definitions)[0]
            ).strip()
            if explicit_id := _EXPLICIT_HEADING_ID.search(title[-300:]):
                yield token.map[0], title.removesuffix(explicit_id[0]), explicit_id[1]
            else:
                yield token.map[0], title, re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def extract_fragments(text: str) -> list[Fragment]:
    """Return the code and link fragments of `text` in line order."""
    definitions: dict[str, Any] = {}
    tokens = _parse_tokens(text, definitions)
    fragments = []
    for index, token in enumerate(tokens):
        start, end = token.map or (0, 0)
        if token.type == "fence":
            language = re.search(r"[\w+#-]+", token.info.lower())
            fragments.append(
                Fragment("fence", token.content, start + 1, end, language[0] if language else "")
            )
        elif token.type == "code_block":
            fragments.append(Fragment("indented", token.content, start, end))
        elif token.type == "inline":
            in_heading = tokens[index - 1].type == "heading_open"
            if in_heading and "(" in (title := _get_plain_text(token)):
                fragments.append(Fragment("heading", title, start, end))
            fragments += (
                p for p in _iter_inline_fragments(token, start, end) if p.kind == "link" or not in_heading
            )
    # A reference link may be used outside the section that defines it.
    used = {fragment.text for fragment in fragments if fragment.kind == "link"}
    for link in definitions.get("references", {}).values():
        if link["href"] not in used:
            fragments.append(Fragment("link", link["href"], *link["map"]))
    return sorted(fragments, key=lambda fragment: fragment.line)


def find_relative_links(fragments: Iterable[Fragment]) -> dict[str, Fragment]:
    """Return the first occurrence of each relative link, keyed by its percent-decoded target."""
    links: dict[str, Fragment] = {}
    for fragment in fragments:
        if fragment.kind == "link" and _RELATIVE_LINK.fullmatch(link := unquote(fragment.text)):
            links.setdefault(link, fragment)
    return links


def resolve_link(page: str, link: str) -> tuple[str, str]:
    """Return the `(path, anchor)` that a relative `link` in `page` points to."""
    name, _, anchor = link.partition("#")
    name = name.partition("?")[0]
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), name)) if name else page, anchor


def _iter_inline_fragments(token: Token, line: int, end: int) -> Iterator[Fragment]:
    for child in token.children or ():
        if child.type in ("softbreak", "hardbreak"):
            line += 1
        elif child.type == "html_inline":
            line += child.content.count("\n")
        elif child.type == "code_inline":
            yield Fragment("span", child.content, line, end)
        elif target := child.attrs.get("href") or child.attrs.get("src"):
            yield Fragment("link", str(target), line, end)
