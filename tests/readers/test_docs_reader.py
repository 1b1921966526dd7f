"""tech-doc on a directory of Markdown and a Python package."""

import pytest

import anvil
from anvil.engine.errors import InputError
from tests.support.spec_inputs import get_check_findings

PACKAGE = {
    "src/post/__init__.py": "open('imported', 'w')\nfrom ._client import *\n",
    "src/post/_client.py": """\
from dataclasses import dataclass
from elsewhere import Base, magic

def send(to, /, body, *, retries=3): ...

@magic
def wrapped(context): ...

class _Connection:
    def close(self, force=False): ...

class Client(_Connection):
    def __init__(self, url): ...
    def __call__(self, a, b, c): ...
    def send(self, letter): ...

@dataclass
class Letter:
    body: str

class Model(Base): ...
""",
    "src/post/inner.py": "def status(code): ...\n",
    "docs/built.md": "# Built\n\n{{ settings }}\n",
    "docs/img/flow.png": "",
    "docs/other.md": '## Größe & co\n## Again\n## Again\n## Named {#own}\n<a id="raw"></a>\n',
    "node_modules/x/README.md": "[x](gone.md)",
}
HEAD = """\
---
title: Guide
---

# Guide

```python
# Not a heading
import post
client = post.Client('u')
```

"""


@pytest.fixture
def make_project(tmp_path):
    def write_project(text):
        for name, content in {**PACKAGE, "docs/guide.md": f"{HEAD}{text}\n"}.items():
            file = tmp_path / "project" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content, encoding="utf-8-sig", newline="\r\n")
        return tmp_path / "project"

    return write_project


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("`post.send(a, b, tries=1)`", "named tries"),
        ("`post.send(to=a, body=b)`", "named to"),
        ("`client.send(a, b)`", "post.Client.send(letter)"),
        ("`client.close(hard=True)`", "named hard"),
        ("`Letter(text='x')`", "named text"),
        ("`status(a, b)` in `post.inner`", "at most 1"),
        ("`from post import send as mail`, then `mail(a, b, c)`", "at most 2"),
        ("`import post as p`, then `p.send(a, b, c)`", "at most 2"),
        ("[x]: gone.md", "no file docs/gone.md"),
        ("[x](gone.md)", "no file docs/gone.md"),
        ("![flow](img/flw.png)", "no file docs/img/flw.png"),
        ("[x](other.md#again-2)", "no anchor #again-2"),
        ("[x](#not-a-heading)", "no anchor"),
    ],
)
def test_defect_is_reported_at_its_line_in_the_file(make_project, text, expected_message):
    root = make_project(text)
    (finding,) = get_check_findings("tech-doc", [root / "docs", root / "src/post"], repo=root)
    assert finding.anchor.location == "docs/guide.md:13"
    assert expected_message in finding.message


def test_correct_page_has_no_findings_and_nothing_is_imported(make_project, tmp_path):
    root = make_project(
        "`client(1, 2, 3)`, `send(letter)`, `post.wrapped(a, b)`, `post.Model(x=1)`, `client.close()`\n\n"
        "`status(a, b)` [h](built.md#later) [i](post.send)\n\n```\nTool call: post.send(1)\n```\n\n"
        "```js\nnew Client(1, 2, 3)\n```\n\n"
        "![flow](img/flow.png) [a](other.md#größe--co) [b](other.md#again_1) [c](other.md#own)\n"
        "[d](other.md#raw) [e](../src/post/_client.py#L4) [f](../other/) [g](../../beyond.md)"
    )
    assert get_check_findings("tech-doc", root) == ()
    assert not list(tmp_path.rglob("imported"))


def test_symlinks_out_of_the_project_are_not_followed(make_project, tmp_path):
    root = make_project("")
    (tmp_path / "private.md").write_text("not for the reviewer")
    (tmp_path / "private.py").write_text("def hidden(): ...")
    (root / "docs/link.md").symlink_to(tmp_path / "private.md")
    (root / "src/post/link.py").symlink_to(tmp_path / "private.py")
    payload = str(anvil.plan(input=root, domain="tech-doc").payload)
    assert "post.send" in payload
    assert "not for the reviewer" not in payload
    assert "hidden" not in payload


def test_unparsable_module_adds_a_note(make_project):
    root = make_project("")
    (root / "src/post/broken.py").write_text("def (")
    assert "broken.py" in " ".join(anvil.plan(input=root, domain="tech-doc").notes)


def test_stubs_are_ignored_and_non_markdown_pages_add_a_note(make_project):
    root = make_project("`post.send(a, b, tries=1)`")
    (root / "src/post/__init__.py").write_text("from ._client import *\nfrom other import field\n")
    (root / "src/post/__init__.pyi").write_text("from typing import overload\n@overload\ndef field(): ...\n")
    (root / "docs/api.rst").write_text("API\n===\n")
    run = anvil.review(input=root, domain="tech-doc")
    assert [finding.rule for finding in run.findings] == ["signature-drift"]
    assert "docs/api.rst" in " ".join(run.notes)


def test_empty_directory_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="no Markdown"):
        anvil.plan(input=tmp_path, domain="tech-doc")
