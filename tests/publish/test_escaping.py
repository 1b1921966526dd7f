import json
import re
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup, Comment
from hypothesis import given, settings
from hypothesis import strategies as st

import anvil
from anvil.engine.text import escape_control_characters
from anvil.reporting.escaping import escape_inline, unescape_markdown
from anvil.reporting.github_payload import format_comment_body
from anvil.reporting.markdown import render_markdown_report
from anvil.reporting.report import Feedback, Report
from tests.support.publishing import NAMING, get_table_cells, render_markdown
from tests.support.repos import build_new_files_diff

FRAGMENTS = [
    *"|`\\*_[]()<>&#!~$@-+=:.\n\r\t a1é\x1b\u202e\u2028",
    *(
        "\n\n",
        "```",
        "\n```\n",
        "\n```suggestion\n",
        "~~~",
        "    ",
        "</details>",
        "<details>",
        "</table>",
        "</pre>",
    ),
    *("<!--", "-->", "<!-- review-anvil-report: v=1 id=x -->", "<!-- review-anvil: v=1 id=x -->", "</code>"),
    *("@team-payments", "&#64;p7", "#12", "GH-3", "p7@example.invalid", "![x](http://example.invalid/x)"),
    *("http://example.invalid/", "www.example.invalid/", "<img src=x>", "# ", "1. ", "- [ ] ", "[^1]", "\\|"),
]
markup_text = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=12).map("".join)
ALLOWED_TAGS = {"p", "code", "span", "br", "em", "strong", "ul", "li", "blockquote", "pre"}


@pytest.fixture
def report():
    finding = {**NAMING, "severity": "high"}
    diff = build_new_files_diff({"cart.py": "tot = 0"})
    return Report.from_run(anvil.submit(input=diff, findings=[finding], orientation="recall-first"))


def replace_row_text(row, text, **changes):
    anchor = row.finding.anchor.model_copy(update={"path": text})
    finding = row.finding.model_copy(update={"message": text, "fix": text, "rule": text, "anchor": anchor})
    return replace(row, finding=finding.model_copy(update={"path": text}), reason=text, **changes)


def list_marker_names(page):
    return [
        comment.split(":")[0].strip() for comment in page.find_all(string=lambda s: isinstance(s, Comment))
    ]


def assert_inert(markdown, page):
    assert escape_control_characters(markdown) == markdown
    for node in page.find_all(string=True):
        if not isinstance(node, Comment) and not node.find_parent(["code", "pre"]):
            assert not re.search(r"@\w|#\d|GH-\d", node)


@settings(max_examples=300)
@given(text=markup_text)
def test_model_text_cannot_change_the_report_structure(report, text):
    [row] = report.rows
    markdown = render_markdown_report(
        replace(
            report,
            rows=(replace_row_text(row, text), replace_row_text(row, text, state="set-aside")),
            gaps=(text,),
            notes=(text,),
            context=(("Scope", text),),
            prior_feedback=(Feedback("still-open", text, "", text),),
            changes=((None, text),),
        )
    )
    page = render_markdown(markdown)
    assert {tag.name for tag in page.find_all()} <= ALLOWED_TAGS | {
        "details",
        "summary",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert len(page.find_all("details", recursive=False)) == len(page.find_all("details")) == 5
    assert [len(row) for row in get_table_cells(markdown)] == [4]
    assert list_marker_names(page) == [
        "review-anvil-report",
        "review-anvil-earlier",
        "review-anvil-report",
        "review-anvil-run",
    ]
    assert markdown.count("<!--") == 4
    assert_inert(markdown, page)


@settings(max_examples=300)
@given(text=markup_text)
def test_model_text_cannot_change_the_comment_structure(report, text):
    body = format_comment_body(replace_row_text(report.rows[0], text))
    page = render_markdown(body)
    assert {tag.name for tag in page.find_all()} <= ALLOWED_TAGS
    assert list_marker_names(page) == ["review-anvil"] and body.count("<!--") == 1 and "```" not in body
    assert_inert(body, page)


@settings(max_examples=300)
@given(text=markup_text.filter(lambda text: "```" not in text))
def test_escaping_preserves_every_character(text):
    def strip_formatting(rendered_text):
        return re.sub("[\\s`\u200b]", "", rendered_text)

    expected = strip_formatting(escape_control_characters(text.replace("\r\n", "\n")))
    assert (
        strip_formatting(
            render_markdown(f"| a |\n|---|\n| {escape_inline(text)} |").select_one("td").get_text()
        )
        == expected
    )
    assert strip_formatting(render_markdown(escape_inline(text)).get_text()) == expected
    assert strip_formatting(unescape_markdown(escape_inline(text))) == expected


def test_escaping_preserves_code_spans():
    page = render_markdown(escape_inline("Call `a|b<T>` with `@cached`, not snake_case."))
    assert [code.text for code in page.find_all("code")] == ["a|b<T>", "@cached"]


@pytest.mark.parametrize("format", ["markdown", "sarif", "github", "text", "json"])
def test_no_escape_code_reaches_a_terminal(cli, tmp_path, format):
    (diff := tmp_path / "a.diff").write_text(build_new_files_diff({"cart.py": "tot = 0"}))
    (file := tmp_path / "f.json").write_text(
        json.dumps([{**NAMING, "message": "a\x1b]0;title\x07\x9b\u202eb"}])
    )
    out = cli("submit", "--input", diff, "--findings", file, "--format", format).out
    assert "title" in out and not re.search("[\x1b\x07\x9b\u202e]", out)
    if format == "json":
        assert json.loads(out)["findings"][0]["message"] == "a\x1b]0;title\x07\x9b\u202eb"


def test_notebook_display_escapes_model_markup():
    finding = {**NAMING, "message": "</details><img src=x>"}
    run = anvil.submit(input=build_new_files_diff({"cart.py": "tot = 0"}), findings=[finding])
    page = BeautifulSoup(run._repr_html_(), "html.parser")
    assert finding["message"] in page.text and not page.find("img")
