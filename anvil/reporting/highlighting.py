"""Truncating and tokenizing a source excerpt, for HTML or a terminal."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

lazy from pygments.lexers import TextLexer, find_lexer_class_for_filename

from anvil.engine.records import SourceLine

MAX_EXCERPT_LINES = 30
_MAX_LINE_LENGTH = 600


def truncate_excerpt(
    lines: Sequence[SourceLine], limit: int = MAX_EXCERPT_LINES
) -> tuple[list[SourceLine], int]:
    """Return the first `limit` lines, with long ones truncated, and the number of lines omitted."""
    displayed = [
        line
        if len(line.text) <= _MAX_LINE_LENGTH
        else replace(line, text=line.text[:_MAX_LINE_LENGTH] + " …")
        for line in lines[:limit]
    ]
    return displayed, len(lines) - len(displayed)


@lru_cache(maxsize=256)
def _get_lexer(name: str) -> Any:
    return (find_lexer_class_for_filename(name) or TextLexer)()


@lru_cache(maxsize=256)
def get_token_class(kind: Any) -> str:
    """Return the style class of a Pygments token type, or "" if it is not highlighted."""
    names = ("Comment", "Keyword", "String", "Number", "Function", "Class", "Builtin", "Tag")
    return next((name.lower() for name in names if name in tuple(kind)), "")


def tokenize_lines(lines: Sequence[SourceLine], path: str) -> list[list[tuple[Any, str]]]:
    """Split each line into (Pygments token type, text) pairs."""
    file = PurePosixPath(path)
    lexer = _get_lexer(f"name{file.suffix}" if file.suffix else file.name)
    # An excerpt may begin inside a string or a comment, so each line is tokenized separately.
    return [
        [(kind, text.removesuffix("\n")) for _, kind, text in lexer.get_tokens_unprocessed(line.text + "\n")]
        for line in lines
    ]
