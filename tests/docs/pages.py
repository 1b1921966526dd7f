"""Lists the manual's pages, and extracts their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS_DIRECTORY = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"(?ms)^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```$")


def extract_examples(markdown, languages=("python", "sh")):
    """Return the language and code of each block in `languages` that is not marked `not run`."""
    return [
        (language, code)
        for skip_marker, language, code in CODE_BLOCK_PATTERN.findall(markdown)
        if language in languages and not skip_marker
    ]


def get_relative_path(page):
    return page.relative_to(ROOT).as_posix()
