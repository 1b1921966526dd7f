"""Extracts the cell sources of a Jupyter notebook, with the line numbers of its JSON file."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from anvil.engine.documents import Document, Passage, Row

# The nesting depth of each key in nbformat. Any one of them determines the file's indentation width.
_DEPTHS = frozendict(cells=1, nbformat=1, cell_type=3, source=3, outputs=3, output_type=5)
_KEY = re.compile(r'(\s*)"([^"\\]+)": ?(.*)')
_STRING = re.compile(r'(\s*)("(?:[^"\\]|\\.)*"),?\s*')


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def build_source_document(path: str, text: str) -> Document:
    """Build a document from the complete `text` of a file. A notebook contributes only its cell sources."""
    passages = [Passage(text.removesuffix("\n").split("\n"))]
    return Document(path, tuple(extract_cell_sources(passages) if is_notebook(path) else passages))


def extract_cell_sources(passages: Sequence[Passage]) -> list[Passage]:
    """Return the decoded source lines in `passages` of a notebook, without outputs and metadata.

    A hunk rarely includes the `"source"` key, so a source line is recognized by its indentation.
    """
    keys = (_KEY.match(line) for passage in passages for line in passage.lines)
    indent_width = next((len(key[1]) // _DEPTHS[key[2]] for key in keys if key and key[2] in _DEPTHS), None)
    indents = (4 * indent_width,) if indent_width is not None else (4, 8, 16)
    sources = []
    for passage in passages:
        for (_, pinned), group in groupby(_iter_source_rows(passage, indents), key=lambda entry: entry[0]):
            rows = [row for _, row in group]
            marks = "".join(row.mark for row in rows) if passage.marks else ""
            sources.append(Passage([row.text for row in rows], rows[0].new, rows[0].old, marks, pinned))
    return sources


def _iter_source_rows(passage: Passage, indents: tuple[int, ...]) -> Iterator[tuple[tuple[int, bool], Row]]:
    """Yield each source line with a grouping key, which is equal for consecutive lines."""
    group_index, in_source = 0, True
    for row in passage.rows():
        item, key = _STRING.fullmatch(row.text), _KEY.match(row.text)
        if key:
            in_source = key[2] == "source"
        if item and in_source and len(item[1]) in indents:
            text = _decode_json_string(item[2]).removesuffix("\n")
            if "\n" not in text:
                yield (group_index, False), row._replace(text=text)
                continue
        elif key and in_source and (inline := _STRING.fullmatch(key[3])):
            text = _decode_json_string(inline[2])
        else:
            text = _extract_minified_sources(row.text)
        group_index += 1
        for line in text.split("\n") if text else ():
            yield (group_index, True), row._replace(text=line)
        group_index += 1


def _decode_json_string(string: str) -> str:
    try:
        return str(json.loads(string, strict=False)).encode(errors="replace").decode()
    except json.JSONDecodeError:
        return string[1:-1]


def _extract_minified_sources(line: str) -> str:
    """Return the cell sources of a notebook that is serialized on one `line`, or else an empty string."""
    if not line.startswith('{"'):
        return ""
    try:
        return "\n\n".join("".join(cell["source"]) for cell in json.loads(line)["cells"])
    except json.JSONDecodeError, KeyError, TypeError:
        return ""
