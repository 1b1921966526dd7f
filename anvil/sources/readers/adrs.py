"""Reads architecture decision records in the MADR and adr-tools (Nygard) formats."""

import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml
from markdown_it import MarkdownIt

from anvil.engine.errors import InputError
from anvil.filesystem import read_text
from anvil.packs.notations.markdown import FRONT_MATTER

_MARKDOWN = (".md", ".markdown")
_FILE_NUMBER = re.compile(r"(?:adr[-_ ]?)?(\d{1,14})(?![\d.])", re.IGNORECASE)
_STATUS_LABEL = re.compile(r"^[*_| ]*status[*_ ]*[:|](.+)", re.IGNORECASE | re.MULTILINE)
_SUPERSESSION = re.compile(
    r"super[sc]ede(?:(?P<by>d[ -]by)|s)\b(?P<others>(?:(?!super[sc]ede).)*)", re.IGNORECASE
)
_REFERENCE = re.compile(
    r"\[[^\[\]]*\]\((?P<link>[^()#]*)[^()]*\)|(?:\bADR[-_ ]?|^[\s:#]*)(?P<number>\d{1,14})\b", re.I
)
_STATUS = re.compile(r"(?:(?:on|in|under|not) )?[^\W\d_]+", re.IGNORECASE)
_PARSER = MarkdownIt().disable("inline")


def read_adrs(directory: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each record's file and fields.

    A file is a record if it has a number or a status. Its id is its relative path without the suffix.
    """
    files = {
        file.relative_to(directory).with_suffix("").as_posix(): file
        for file in sorted(directory.rglob("*"))
        if file.suffix.lower() in _MARKDOWN and file.is_file() and not file.is_symlink()
        if not re.fullmatch(r"(?i)readme|index|(?:\d+-)?(?:adr-)?template.*|\..*", file.stem)
    }
    numbers = {id: int(match[1]) for id, file in files.items() if (match := _FILE_NUMBER.match(file.stem))}
    by_number = {number: id for id, number in numbers.items()}
    for id, file in files.items():
        text = read_text(file).rstrip()
        title, status = _parse_title_and_status(text, file)
        if id not in numbers and not status:
            continue
        links: dict[str, list[str]] = {"supersedes": [], "supersededBy": []}
        for supersession in _SUPERSESSION.finditer(status):
            others = [
                _resolve_reference(other, id, files, by_number)
                for other in _REFERENCE.finditer(supersession["others"])
            ]
            links["supersededBy" if supersession["by"] else "supersedes"] += filter(None, others)
        status_word = _STATUS.search(
            _SUPERSESSION.sub(lambda supersession: "superseded" * bool(supersession["by"]), status)
        )
        yield (
            file,
            {
                "id": id,
                "title": title,
                "status": status_word and status_word[0].lower(),
                "text": text,
                **links,
            },
        )


def _parse_title_and_status(text: str, file: Path) -> tuple[str | None, str]:
    """Read the status from the front matter, a `Status` section, or a `Status:` label near the top."""
    front_matter = FRONT_MATTER.match(text)
    try:
        fields = yaml.load(front_matter[1], yaml.BaseLoader) if front_matter else None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: the front matter is not YAML ({' '.join(str(error).split())}).") from None
    meta = {str(key).lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
    sections: list[tuple[str, list[str]]] = [("", [])]
    for opening, token in pairwise(_PARSER.parse(text[front_matter.end() :] if front_matter else text)):
        if opening.type == "heading_open":
            sections.append((token.content, []))
        elif token.type == "inline":
            sections[-1][1].append(token.content)
    status_sections = [
        lines for heading, lines in sections if heading.lower().strip("*_:.0123456789 ") == "status"
    ]
    preamble = "\n".join([*(line for _, lines in sections[:2] for line in lines), *(h for h, _ in sections)])
    status_values = [
        meta.get("status"),
        *("\n".join(lines) for lines in status_sections),
        *_STATUS_LABEL.findall(preamble),
    ]
    status = next((value for value in status_values if value and isinstance(value, str)), "")
    return (sections[1][0] if len(sections) > 1 else None), status


def _resolve_reference(
    reference: re.Match[str], citing_id: str, files: dict[str, Path], by_number: dict[int, str]
) -> str | None:
    """Return the id of a referenced record, which may not exist. Return None for an external link."""
    if reference["number"]:
        return by_number.get(int(reference["number"]), f"ADR-{reference['number']}")
    link = posixpath.normpath(posixpath.join(posixpath.dirname(citing_id), unquote(reference["link"])))
    id, suffix = posixpath.splitext(link)
    if ":" in link or link.startswith(("..", "/")) or suffix.lower() not in _MARKDOWN:
        return None
    number = _FILE_NUMBER.match(posixpath.basename(id))
    return by_number.get(int(number[1]), id) if number and id not in files else id
