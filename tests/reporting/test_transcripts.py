"""`anvil transcript`, the `calls` frame and the HTML viewer."""

import json
import re
import shutil

import polars as pl
import pytest

import anvil
from tests.support.model_server import ErrorReply, ToolCallReply
from tests.support.repos import build_new_files_diff
from tests.support.reviews import DIFF, MARKUP, MODEL, build_scripted_reply, run_scripted_review


@pytest.fixture
def run(server):
    """A review of three bundles: one with a tool call and findings, one clean and one failed."""

    def build_reply(request):
        if "clean.py" in request.user:
            return {"findings": []}
        if "broken.py" in request.user:
            return ErrorReply(400)
        if not request.is_verifier and len(request.turns) < 3:
            return ToolCallReply("search", {"text": "note"})
        return build_scripted_reply(request)

    server.script = build_reply
    files = dict.fromkeys(("clean.py", "broken.py"), f"# {'x' * 900}\n")
    return anvil.review(input=DIFF + build_new_files_diff(files), model=MODEL, bundle_chars=1000)


def test_command_prints_a_findings_calls_with_control_characters_escaped(run, cli):
    output = cli("transcript", run.id[:6], "--finding", run.kept[0].id[:8]).out
    assert re.findall(r"(?m)^=== Call \d: (\w+)", output) == ["review", "verify"]
    assert '| search {"text":"note"}' in output and "| pay.py:5: note =" in output and "Traced." in output
    assert "\x1b" not in output and "clean.py" not in output
    document = cli("transcript", "latest", "--format", "json")
    assert "\x1b" not in document.out and len(document.json["calls"]) == 4
    assert any(MARKUP in call["user"] for call in document.json["calls"])
    assert cli("transcript").out.count(anvil.transcript(run).calls[0].system.split("\n")[0]) == 1


@pytest.mark.parametrize("arguments", [["unknown"], ["--finding", "unknown"], ["--finding", ""]])
def test_unknown_or_ambiguous_id_is_an_input_error(run, cli, arguments):
    result = cli("transcript", *arguments)
    assert (result.status, result.out) == (2, "") and "match" in result.err


def test_calls_frame_has_the_same_columns_for_every_run(run):
    calls = run.frame("calls")
    assert sorted(calls.select("role", "tool_call_count", pl.col("error").is_null()).rows()) == [
        ("review", 0, False),
        ("review", 0, True),
        ("review", 1, True),
        ("verify", 0, True),
    ]
    assert calls["input_tokens"].sum() == run.usage.input_tokens
    assert anvil.load_run(run.id).frame("calls").equals(calls)
    for result in (run, anvil.review(input=DIFF)):
        result.to_parquet("runs")
    assert pl.read_parquet("runs/calls").equals(calls)


def test_viewer_has_each_call_and_prompt_once_and_no_markup_from_a_model(run):
    html = run._repr_html_()
    ids = re.findall(r'<div popover hidden class="transcript" id="([^"]+)"', html)
    assert set(re.findall(r'popovertarget="([^"]+)"', html)) == set(ids) and len(set(ids)) == len(ids)
    assert sum("-call-" in id for id in ids) == 4
    assert html.count(anvil.transcript(run).calls[0].system[:30]) == 1
    assert html.count("Transcript:") == len(run.findings)
    assert "<img" not in html and "</script" not in html and "\x1b" not in html


def test_run_without_its_store_still_displays_and_exports(server):
    run = run_scripted_review(server)
    shutil.rmtree(".anvil")
    assert "Transcript:" not in run._repr_html_()
    assert len(run.to_parquet("runs")) == 4
    with pytest.raises(anvil.InputError, match="no longer exists"):
        run.frame("calls")


def test_loop_transcript_opens_from_a_tracked_finding(server, cli):
    server.script = build_scripted_reply
    result = anvil.loop(input=DIFF, model=MODEL, preset="readonly", progress=False)
    document = cli("transcript", "--finding", result.findings[0].id, "--format", "json").json
    assert document["id"] == result.id and "review" in {call["role"] for call in document["calls"]}
    assert anvil.load_loop().frame("calls").height == len(anvil.transcript(result.id[:10]).calls) > 0
    assert re.search(r'<td class="long"><button[^>]*>review #', result._repr_html_())


def test_replayed_experiment_run_has_its_calls():
    results = anvil.experiment(anvil.load_dataset("bundled").select(domain="tech-doc"), "default")
    calls = next(iter(results.runs.values())).frame("calls")
    assert calls["is_cached"].all() and "findings" in json.loads(calls["reply"][0])
