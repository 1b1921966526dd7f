import time
from pathlib import Path

import pytest

import anvil
from tests.support.model_server import ErrorReply
from tests.support.repos import build_new_files_diff
from tests.support.reviews import DIFF, FINDINGS, MODEL, build_scripted_reply


@pytest.fixture
def review(cli, server):
    server.script = build_scripted_reply
    Path("change.diff").write_text(DIFF)
    return lambda *flags: cli("review", "--input", "change.diff", "--model", MODEL, *flags)


def test_output_lists_kept_findings_then_exclusions_then_cost(review):
    out = review().out
    parts = [
        "[high] pay.py:2",
        "    1 +| def pay(total, count):\n  > 2 +|     share = total / count\n",
        "Fix: Guard it.",
        "Deferred (2)",
        "unanchored (no-match)",
        "Not anchored: the quote is not verbatim",
        "Dropped (1)\n  1 refuted",
        "Excluded\n  default-path (left out unless you include it): package-lock.json",
        "2 findings kept (2 deferred, 1 dropped); 1 of 2 candidates reviewed (1 excluded).",
        "Cost: 2 requests",
    ]
    offsets = [out.index(part) for part in parts]
    assert offsets == sorted(offsets)
    assert "Cost: no request; 2 replies replayed." in review().out


@pytest.mark.parametrize("coloured", [False, True])
def test_escape_codes_and_markup_are_escaped(review, monkeypatch, coloured):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(coloured)))
    out = review().out
    assert "\x1b[2J" not in out
    assert out.count("\\x1b[2J") >= 2
    assert "[bold]b[/bold]" in out
    assert ("\x1b[1" in out) == coloured


def test_a_failed_review_does_not_read_as_a_clean_one(review, server):
    server.script = lambda request: ErrorReply(400)
    result = review()
    assert result.status == 3
    assert "FAILED" in result.out and "0 findings kept" not in result.out
    assert "pay.py" in result.out.partition("Failed\n")[2]


def test_an_input_with_nothing_to_review_does_not_read_as_a_clean_one(cli):
    Path("lock.diff").write_text(build_new_files_diff({"uv.lock": "version = 1\n"}))
    result = cli("review", "--input", "lock.diff")
    assert result.status == 0 and "Nothing was reviewed: 1 candidate excluded." in result.out


def test_a_review_without_a_model_explains_how_to_set_one(review, cli):
    out = cli("review", "--input", "change.diff").out
    assert "No model took part" in out and "add --model" in out
    assert "add --model" not in review().out


def test_a_bar_shows_while_the_first_reply_is_awaited(server, capsys):
    outputs = []

    def reply_after_bar_appears(request):
        for _ in range(600):
            outputs.append(capsys.readouterr().err)
            if "0/1" in "".join(outputs):
                break
            time.sleep(0.05)
        return {"findings": []}

    server.script = reply_after_bar_appears
    anvil.review(input=DIFF, model=MODEL, progress=True)
    assert "Reviewing" in "".join(outputs)


def test_a_budget_names_the_unreviewed_files(review):
    assert "pay.py" in review("--max-requests", 0).out.partition("Skipped\n")[2]


def test_malformed_finding_is_reported(review, server):
    server.script = lambda request: build_scripted_reply(request, [*FINDINGS, {"path": "pay.py"}])
    out = review().out
    assert "PARTIAL" in out and "a malformed finding" in out


def test_output_is_truncated_for_thousands_of_findings(cli):
    Path("many.diff").write_text(
        build_new_files_diff({"a.py": "".join(f"<<<<<<< side{n}\n" for n in range(2000))})
    )
    out = cli("review", "--input", "many.diff").out
    assert "2,000 findings kept" in out
    assert "and 1,860 more; --format json has them all." in out
    assert out.count("\n") < 800
