"""Python packages and directories of ADRs as the input of `architecture`."""

import sys
from pathlib import Path

import pytest

import anvil


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def review_architecture(*inputs):
    return anvil.review(input=list(inputs), domain="architecture", model="checks")


def get_reported_cycles(*inputs):
    return [finding.anchor.locator["cycle"] for finding in review_architecture(*inputs).findings]


def get_candidate_ids(*inputs):
    return {candidate.id for candidate in review_architecture(*inputs).candidates}


@pytest.mark.parametrize(
    ("back_import", "forms_cycle"),
    [
        ("from . import a", True),
        ("import shop.a as x", True),
        ("\ufeff# 注释\r\nfrom shop.a import *\r\n", True),
        ("try:\n    import x\nexcept ImportError:\n    from .a import A", True),
        ("class B:\n    from .a import A", True),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    from .a import A", True),
        ("from shop import A", True),
        ("if t.TYPE_CHECKING:\n    from .a import A", False),
        ("if not TYPE_CHECKING:\n    pass\nelse:\n    from .a import A", False),
        ("async def f():\n    from .a import A", False),
        ("if __name__ == '__main__':\n    from .a import A", False),
        ("import shop", False),
        ("import a\n'from . import a'", False),
    ],
)
def test_only_load_time_imports_form_a_cycle(back_import, forms_cycle):
    write_files(
        {
            "shop/__init__.py": "from .a import A",
            "shop/a.py": "from . import b\nclass A: ...",
            "shop/b.py": back_import,
        }
    )
    assert get_reported_cycles("shop") == [["shop.a", "shop.b", "shop.a"]] * forms_cycle


@pytest.mark.parametrize(
    "export", ["from .money import Money", "from .money import *", "from .money import Sum as Money"]
)
def test_reexported_name_resolves_to_its_defining_module(export):
    write_files(
        {
            "shop/__init__.py": f"{export}\nfrom .cart import Cart",
            "shop/money.py": "class Money: ...\nSum = Money",
            "shop/cart.py": "from shop import Money\nclass Cart: ...",
        }
    )
    assert "edge/shop.cart->shop.money" in get_candidate_ids("shop")
    assert get_reported_cycles("shop") == []


def test_finding_anchors_to_import_line_without_running_code():
    side_effect = "open('ran', 'w')\n"
    write_files(
        {
            "src/shop/__init__.py": side_effect,
            "src/shop/db/__init__.py": side_effect,
            "src/shop/web.py": side_effect,
        }
    )
    write_files({"src/shop/db/订单.py": "'''Orders.'''\n\ndef f():\n    from .. import web\n"})
    (finding,) = review_architecture(".", {"layers": ["shop.web", "shop.db"]}).findings
    assert (finding.rule, finding.anchor.location) == ("layer-inversion", "src/shop/db/订单.py:4")
    assert "module/shop.db.订单" in get_candidate_ids("src/shop/db")
    assert not Path("ran").exists()
    assert "shop" not in sys.modules


def test_cycle_across_two_inputs_is_reported():
    write_files({"x/one/__init__.py": "import two", "y/two/__init__.py": "import one"})
    assert get_reported_cycles("x/one", "y/two") == [["one", "two", "one"]]


def test_imports_resolve_in_a_namespace_package():
    write_files(
        {
            "acme/shop/__init__.py": "",
            "acme/shop/a.py": "import acme.shop.b",
            "acme/shop/b.py": "from . import a",
        }
    )
    assert len(get_reported_cycles("acme/shop")) == 1


def test_a_file_that_does_not_parse_is_named_and_not_reviewed():
    write_files({"shop/__init__.py": "from . import old", "shop/old.py": "print 'x'"})
    result = review_architecture("shop")
    assert result.findings == ()
    assert any("shop/old.py is not reviewed" in note for note in result.notes)
    assert [c.path for c in result.candidates if c.outcome == "excluded"] == ["shop/old.py"]


ADR_TEMPLATES = {
    "adr-tools": "# 1. Use a queue\n\nDate: 2026-01-02\n\n## Status\n\n{}\n\n## Context\n\nStatus: none\n",
    "madr": "---\nstatus: {}\ndate: 2026-01-02\n---\n# Use a queue\n\n## Decision Outcome\n",
    "madr-2": "# Use a queue\n\n* Status: {}\n* Date: 2026-01-02\n\n## Decision Outcome\n",
    "bold-on-windows": "\ufeff# Use a queue\r\n\r\n**STATUS:** {}\r\n",
    "table": "# Use a queue\n\n| Date | 2026-01-02 |\n|---|---|\n| Status | {} |\n",
}


@pytest.mark.parametrize("template", ADR_TEMPLATES.values(), ids=ADR_TEMPLATES)
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Superceded by [2. Log](0002-log.md)", "Accepted", None),
        ("superseded by ADR-0002", "accepted", None),
        ("Superseded by [a page](https://example.com/9.md)", "Accepted", None),
        (
            "Superseded by [9. Bus](0009-bus.md)",
            "Accepted",
            "0001-queue is superseded by 0009-bus, which is not declared.",
        ),
        (
            "Accepted",
            "Accepted, supersedes [1. Queue](0001-queue.md)",
            "0001-queue is still accepted, although 0002-log supersedes it.",
        ),
    ],
)
def test_adr_status_and_supersession_are_parsed(template, old, new, message):
    write_files({"adr/0001-queue.md": template.format(old), "adr/0002-log.md": template.format(new)})
    write_files(
        {"adr/README.md": "# Status\n\nAccepted", "adr/adr-template.md": "---\nstatus: {a | b}: c\n---\n"}
    )
    assert [finding.message for finding in review_architecture("adr").findings] == [message] * bool(message)
    assert get_candidate_ids("adr") == {"adr/0001-queue", "adr/0002-log"}


def test_an_adr_affects_the_modules_that_it_names_and_is_quoted_by_line():
    write_files(
        {
            "shop/__init__.py": "",
            "shop/db.py": "",
            "adr/0001-db.md": "# Storage\n\nOnly shop/db.py opens the database.\n",
        }
    )
    assert "affects/0001-db->shop.db" in get_candidate_ids("shop", "adr")
    claim = {"path": "adr/0001-db.md", "quote": "opens the database", "severity": "low", "message": "Vague"}
    (anchor,) = anvil.anchor(findings=[claim], input=["shop", "adr"], domain="architecture")
    assert anchor.location == "adr/0001-db.md:3"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"d/notes.md": "# Notes"}, "directory of ADRs"),
        ({"d/0001-a.md": "---\nstatus: [\n---\n"}, "0001-a.md: the front matter"),
    ],
)
def test_invalid_directory_exits_with_its_cause(cli, files, cause):
    write_files(files)
    result = cli("review", "--domain", "architecture", "--input", "d")
    assert result.status == 2
    assert cause in result.err
