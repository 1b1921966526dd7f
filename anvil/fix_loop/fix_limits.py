"""Limits on a fix: how much a file may grow, and which dependencies it may add."""

import json
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from anvil.engine.gate import Globs

_IMPORT_PATTERNS = frozendict(
    {
        (
            ".py",
            ".pyi",
        ): r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))"
        r"""|(?:import_module|__import__)\(["'](\w+)""",
        (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".vue"): r"""\b(?:from|import|require)\s*\(?\s*["']"""
        r"""(?!node:)((?:@[\w.-]+/)?\w[\w.-]*)[^"'\s]*["']""",
        (
            ".go",
        ): r"""(?m)^[ \t]*(?:import[ \t]+)?(?:[\w.]+[ \t]+)?"([\w-]+\.[\w.-]+/[\w.-]+(?:/[\w.-]+)?)[^"]*"$""",
        (
            ".rs",
        ): r"(?m)^[ \t]*(?:pub )?(?:use|extern crate) (?!(?:std|core|alloc|crate|self|super)\b)([a-z]\w*)",
        (".rb",): r"""(?m)^[ \t]*require ["'](\w[\w-]*)""",
        (".java", ".kt"): r"(?m)^import (?:static )?(?!javax?\.|kotlin\.)(\w+\.\w+)",
    }
)
_LINE_MANIFEST_GLOBS = (
    *("requirements*.txt", "**/requirements/*.txt", "constraints*.txt", "environment.y*ml", "setup.cfg"),
    *("go.mod", "Gemfile", "*.gemspec", "pom.xml", "build.gradle*", "*.csproj"),
)
_STANDARD_MODULES = {
    *sys.stdlib_module_names,
    "fs",
    "path",
    "url",
    "util",
    "events",
    "stream",
    "crypto",
    "assert",
}


def get_max_added_lines(line_count: int) -> int:
    """Return the maximum number of lines that a file of `line_count` lines may gain in one round."""
    return max(line_count // 2, 200)


def find_imported_packages(path: str, text: str) -> set[str]:
    """Return the packages that a source file imports, excluding the standard library."""
    pattern = next(
        (pattern for suffixes, pattern in _IMPORT_PATTERNS.items() if path.endswith(suffixes)), None
    )
    packages = (match[match.lastindex or 0] for match in re.finditer(pattern, text)) if pattern else ()
    if path.endswith((".py", ".pyi")):
        packages = (re.split(r"[.\s]", part.strip())[0] for names in packages for part in names.split(","))
    return set(packages) - _STANDARD_MODULES - {""}


def find_required_packages(path: str, text: str) -> set[str]:
    """Return the package names that a manifest requires, or an empty set if `path` is not a manifest."""
    name = PurePosixPath(path).name
    entries: list[str] = []
    try:
        if name in ("pyproject.toml", "Cargo.toml", "Pipfile"):
            entries = list(_iter_manifest_dependencies(tomllib.loads(text)))
        elif name in ("package.json", "composer.json"):
            entries = list(_iter_manifest_dependencies(json.loads(text or "{}")))
    except ValueError:
        entries = text.split("\n")
    if name == "setup.py":
        requirement_lists = " ".join(re.findall(r"require\w*\s*=\s*[\[{]([^\]]*)", text))
        entries = re.findall(r"""["']([^"']+)["']""", requirement_lists)
    elif Globs.compile_cached(_LINE_MANIFEST_GLOBS).matches_path(path):
        entries = [line for line in text.split("\n") if not line.lstrip().startswith(("#", "//"))]
    return {re.split(r"\s*[=~!;\[]|(?<=\w)\s*[<>]=?\s*\d|\s+v\d", entry.strip())[0] for entry in entries} - {
        ""
    }


def _iter_manifest_dependencies(manifest: Any) -> Iterator[str]:
    stack = [(manifest, False)]
    while stack:
        node, in_dependency_table = stack.pop()
        if isinstance(node, list) and in_dependency_table:
            yield from (entry for entry in node if isinstance(entry, str))
        for key, value in node.items() if isinstance(node, dict) else ():
            if in_dependency_table and not isinstance(value, list):
                yield key
            else:
                stack.append(
                    (
                        value,
                        in_dependency_table
                        or bool(re.search(r"(?i)dependenc|^requires?\b(?!-py)|packages$", key)),
                    )
                )
