"""Reads Markdown files and Python packages for the tech-doc pack."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.gate import DEFAULT_PATHS, Globs, is_secret_path
from anvil.engine.text import format_count
from anvil.filesystem import read_text
from anvil.packs.notations.markdown import extract_fragments, find_relative_links, iter_headings, resolve_link
from anvil.sources.input_source import InputSource
from anvil.sources.readers.python_api import read_api

ACCEPTED_INPUTS = "Markdown files, a directory of them, or a Python package"

_MARKDOWN = (".md", ".markdown", ".mdx")
_OTHER_MARKUP = (".rst", ".adoc")
_NON_LIBRARY_PACKAGES = {"test", "tests", "doc", "docs", "examples", "benchmarks", "scripts", "tools"}
_FRONT_MATTER = re.compile(r"\A--- *\n[\w-]+:.*?\n--- *$", re.DOTALL | re.MULTILINE)


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if source.path is None or not (source.path.is_dir() or source.suffix in (*_MARKDOWN, ".py")):
        return None
    path, root = source.path.resolve(), source.root.resolve()
    if source.suffix == ".py" or (path / "__init__.py").is_file():
        return {"api": read_api(path, source.notes)}
    directory = path if path.is_dir() else path.parent
    base = root if path.is_relative_to(root) else directory
    pages = sorted(_iter_page_files(path)) if path.is_dir() else [path]
    files = [file for file in pages if file.suffix.lower() in _MARKDOWN]
    if unsupported := [
        file.relative_to(base).as_posix() for file in pages if file.suffix.lower() in _OTHER_MARKUP
    ]:
        source.notes.append(
            f"Not read, as only Markdown is supported: {format_count(len(unsupported), 'page')}, "
            f"such as {unsupported[-1]}."
        )
    packages = _find_packages(path) if path.is_dir() else []
    if not (files or packages):
        raise InputError(
            f"{source.name}: it contains no Markdown file and no Python package. Check the path."
        )
    texts = {file.relative_to(base).as_posix(): _read_page_text(file, base) for file in files}
    targets = {
        resolve_link(name, link)[0]
        for name, text in texts.items()
        for link in find_relative_links(extract_fragments(text))
    }
    return {
        "documents": [_parse_page(name, text) for name, text in texts.items()],
        "api": [entry for package in packages for entry in read_api(package, source.notes)],
        "files": sorted(
            t for t in targets - texts.keys() if not t.startswith("..") and os.path.exists(base / t)
        ),
    }


def _iter_page_files(root: Path) -> Iterator[Path]:
    """Yield the documentation files under `root`.

    Symbolic links are skipped, as they may leave the project.
    """
    vendored = Globs.compile_cached(DEFAULT_PATHS)
    for directory, directories, names in os.walk(root):
        directories[:] = [
            name
            for name in directories
            if (name == ".github" or not name.startswith("."))
            and not vendored.matches_path(f"{name}/")
            and not os.path.exists(os.path.join(directory, name, "pyvenv.cfg"))
        ]
        files = (Path(directory, name) for name in names if name.lower().endswith(_MARKDOWN + _OTHER_MARKUP))
        yield from (file for file in files if file.is_file() and not file.is_symlink())


def _find_packages(project: Path) -> list[Path]:
    init_files = sorted([*project.glob("*/__init__.py"), *project.glob("src/*/__init__.py")])
    directories = [file.parent for file in init_files if file.resolve() == file]
    return [f for f in directories if f.name.isidentifier() and f.name not in _NON_LIBRARY_PACKAGES]


def _read_page_text(file: Path, base: Path) -> str:
    return "" if is_secret_path(file.relative_to(base).as_posix()) else read_text(file)


def _parse_page(name: str, text: str) -> dict[str, Any]:
    """Split a page into sections, one for each heading."""
    lines = text.removesuffix("\n").split("\n")
    # Blank the front matter, whose closing `---` would parse as a heading underline.
    page_headings = list(iter_headings(_FRONT_MATTER.sub(lambda front: "\n" * front[0].count("\n"), text, 1)))
    title = page_headings[0][1] if page_headings else ""
    if not page_headings or any(map(str.strip, lines[: page_headings[0][0]])):
        page_headings.insert(0, (0, "", "top"))
    sections: dict[str, dict[str, Any]] = {}
    repeats: Counter[str] = Counter()
    for (start, _, base_anchor), end in zip(
        page_headings, [*(line for line, *_ in page_headings[1:]), len(lines)], strict=True
    ):
        anchor = base_anchor
        while anchor in sections:
            repeats[base_anchor] += 1
            anchor = f"{base_anchor}-{repeats[base_anchor]}"
        sections[anchor] = {"anchor": anchor, "text": "\n".join(lines[start:end]).rstrip(), "line": start + 1}
    return {"path": name, "title": title, "sections": list(sections.values()) if text.strip() else []}
