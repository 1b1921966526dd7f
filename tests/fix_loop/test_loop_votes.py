"""The verdict protocol: its parser, the advisor's, and whole loops under it."""

import json
import re

import pytest

import anvil
from anvil.engine.replies import MalformedReplyError
from anvil.fix_loop.advisor import parse_advisor_decision
from anvil.fix_loop.initialization import read_request
from anvil.fix_loop.votes import CitationIndex, parse_vote
from anvil.reporting.loop_summary import format_outcome
from tests.support.loops import (
    MODEL,
    VERIFY_COMMAND,
    ScriptedModel,
    create_project,
    format_advisor_reply,
    get_commit_subjects,
    get_role,
    make_sum_bug,
)
from tests.support.model_server import ErrorReply

FILES = CitationIndex(["src/auth.ts", "src/session.ts", "calc.py"])
PASS = "PASS\nThe logic holds.\nEvidence: files=src/auth.ts, src/session.ts; commands=npm test, npm run check"
PASS_ZH = "PASS\n逻辑无误。\n证据：文件=src/auth.ts, src/session.ts；命令=npm test, npm run check"
FAIL = """FAIL
## Finding 1: The total is short
- **Severity**: High
- **Issue**: The sum skips its first value.
- **Violated agreement & expected behavior**: Every value counts.
- **Evidence**: calc.py has `for value in values[1:]:`, and os.path is fine
- **Verification command**: python -m unittest
"""
FAIL_ZH = """FAIL
## 发现 1：合计偏小
- **严重程度**: 高
- **问题**: 第一个值被跳过。
- **违反的约定与期望行为**: 每个值都应计入。
- **证据**: 见calc.py第7行
- **验证命令**: python -m unittest
"""
SUGGESTIONS = "\n## Suggestions (non-blocking)\n- Rename it."


@pytest.mark.parametrize("first", ["PASS", "pass", "**PASS**", "*PASS*", "__PASS__", "`PASS`", "\n  PASS \r"])
@pytest.mark.parametrize(
    "text", [PASS, PASS_ZH, PASS.replace("Evidence", "- Evidence").replace("src/a", "a")]
)
def test_a_valid_pass_vote_is_parsed(first, text):
    vote = parse_vote(first + text.removeprefix("PASS") + SUGGESTIONS, FILES)
    assert (vote.verdict, vote.summary, vote.suggestions) == ("PASS", text.split("\n")[1], ("Rename it.",))


@pytest.mark.parametrize(
    "text",
    [
        FAIL,
        FAIL_ZH,
        FAIL.replace("\n", "\r\n"),
        FAIL.replace("**", ""),
        FAIL.replace("**Issue**: ", "**Issue**:\n  "),
        FAIL.replace("Violated agreement & expected behavior", "Contract or expected behavior violated"),
        FAIL.replace("Verification command", "Verification commands to run"),
        FAIL_ZH.replace("约定与期望行为", "契约或期望行为")
        .replace("验证命令**: ", "验证命令**：")
        .replace("验证", "需要运行的验证"),
        FAIL + "## 建议（非阻塞）\n## 发现 2：不完整",
    ],
)
def test_a_valid_fail_vote_is_parsed(text):
    vote = parse_vote(text, FILES)
    [finding] = vote.blocking_findings
    assert (vote.verdict, finding.severity, finding.files) == ("FAIL", "high", ("calc.py",))
    assert vote.summary in ("The sum skips its first value.", "第一个值被跳过。")


@pytest.mark.parametrize(
    ("text", "gate"),
    [
        ("", "first line"),
        ("Verdict: " + PASS, "first line"),
        (PASS.replace("PASS", "PASS."), "first line"),
        ("PASS\nFine.", "no evidence line"),
        (PASS.replace("The logic holds.\n", ""), "no summary"),
        (PASS.replace("The logic holds.", "## Suggestions (non-blocking)"), "no summary"),
        ("PASS\nFine.\nEvidence: files=src; commands=ls", "no file"),
        ("PASS\nFine.\nEvidence: commands=cat calc.py", "no file"),
        ("PASS\nFine.\nEvidence: files=calc.py; commands= ", "no command"),
        ("PASS\nFine.\nEvidence: read it\nEvidence: files=calc.py; commands=ls", "no file"),
        (PASS.replace("session", "ghost"), "src/ghost.ts, which does not exist"),
        (PASS_ZH.replace("src/auth", "../src/auth"), "does not exist"),
        ("FAIL", "no blocking finding"),
        ("FAIL\nIt is all wrong.", "no blocking finding"),
        ("FAIL" + SUGGESTIONS + FAIL.removeprefix("FAIL"), "no blocking finding"),
        (FAIL.replace("High", "Low"), "1 is missing required fields: Severity"),
        (FAIL_ZH.replace("高", "低"), "Severity"),
        (FAIL_ZH.replace("高", "高危"), "Severity"),
        (FAIL.replace("The sum skips its first value.", ""), "fields: Issue"),
        (FAIL.replace("python -m unittest", ""), "fields: Verification command"),
        (
            FAIL + "## Finding 2: half\n- **Severity**: Medium",
            "2 is missing required fields: Issue, Violated",
        ),
        (FAIL.replace("calc.py", "lib/calc.py"), "lib/calc.py as evidence, which does not exist"),
    ],
)
def test_an_invalid_vote_is_an_error(text, gate):
    with pytest.raises(MalformedReplyError, match=gate):
        parse_vote(text, FILES)


def test_advisor_replies_are_parsed_and_validated():
    chinese = "`narrow`\n**核实结论**：属实。\n**根因判断**：范围漂移。\n**下一步方向**：\n- 只修合计。"
    assert parse_advisor_decision(chinese).direction == "- 只修合计。"
    first = parse_advisor_decision(format_advisor_reply("continue"))
    assert parse_advisor_decision(format_advisor_reply("stop"), [first]).decision == "stop"
    for text in (
        "My ruling:\n" + format_advisor_reply("stop"),
        format_advisor_reply("stop."),
        "stop",
        format_advisor_reply("narrow", ""),
        format_advisor_reply("continue"),
    ):
        with pytest.raises(MalformedReplyError):
            parse_advisor_decision(text, [first])


def test_a_request_is_text_a_file_or_a_transcript(tmp_path):
    turns = [
        {"role": "user", "content": "Add total."},
        {"role": "tool", "content": "noise"},
        {
            "message": {
                "role": "assistant",
                "content": [{"type": "text", "text": "Done."}, {"type": "tool_use"}],
            }
        },
    ]
    files = {
        "a.json": json.dumps({"messages": turns}),
        "b.jsonl": "\r\n".join(map(json.dumps, turns)),
        "c.json": "[1]",
        "d.jsonl": json.dumps(turns[2]),
        "e.jsonl": json.dumps(turns[0]) + "\n{",
    }
    for name, text in files.items():
        (tmp_path / name).write_text("\ufeff" + text)
    assert {read_request(str(tmp_path / name)) for name in ("a.json", "b.jsonl")} == {
        "user: Add total.\n\nassistant: Done."
    }
    assert read_request("Mend calc.py") == "Mend calc.py"
    for name, message in {"c.json": "user", "d.jsonl": "user", "e.jsonl": "line 2", "missing.md": ""}.items():
        with pytest.raises(anvil.InputError, match=f"{name}.*{message}"):
            read_request(str(tmp_path / name))


PASS_CALC = "PASS\nIt sums every value.\nEvidence: files=calc.py; commands=read"


def run_verdict_loop(repo, args="", **options):
    return anvil.loop(
        f"protocol: verdict, {args}", repo=repo, request="Add total(), the sum of a list.", **options
    )


@pytest.mark.parametrize(
    ("votes", "verdict", "status"),
    [
        ([PASS_CALC, PASS_CALC], "PASS", "complete"),
        ([PASS_CALC, FAIL_ZH], "FAIL", "complete"),
        ([PASS_CALC, "PASS"], "PASS", "partial"),
        (["PASS", PASS], None, "failed"),
    ],
)
def test_one_valid_fail_fails_the_round(repo, server, votes, verdict, status):
    server.script = lambda request: votes[int(request.model)]
    run = run_verdict_loop(create_project(repo), model=["openai-chat:0", "openai-chat:1"])
    assert (run.loop.rounds[0].verdict, run.status, len(run.kept)) == (verdict, status, verdict == "FAIL")


def test_a_later_pass_on_the_same_code_does_not_override_a_fail(repo, server):
    votes = iter([FAIL, PASS_CALC])
    server.script = lambda request: next(votes)
    assert "Verdict: FAIL." in format_outcome(
        run_verdict_loop(create_project(repo), "2 rounds, 1 agent", model=MODEL).loop
    )


@pytest.mark.parametrize(
    ("evidence", "path"),
    [
        ("api.js passes `res.json` unbound, which Node.js refuses", "api.js"),
        ("app/[id]/page.tsx is empty", "app/[id]/page.tsx"),
        ("./docs/read me.md is empty", "docs/read me.md"),
        ("api.js and ghost.json differ", None),
    ],
)
def test_file_citations_are_distinguished_from_quoted_code(repo, server, evidence, path):
    files = dict.fromkeys(("package.json", "app/[id]/page.tsx", "docs/read me.md"), "{}\n")
    create_project(repo, files | {"api.js": "load().then(res.json)\n"})
    server.script = lambda request: re.sub("calc.py has.*", evidence, FAIL)
    assert [f.anchor.path for f in run_verdict_loop(repo, "1 agent", model=MODEL).kept] == (
        [path] if path else []
    )


def test_a_fail_is_fixed_and_the_closure_round_passes(repo, server):
    server.script = ScriptedModel(
        make_sum_bug(),
        vote=lambda request: FAIL if "+    for value in values[1:]" in request.user else PASS_CALC,
    )
    run = run_verdict_loop(
        create_project(repo), model=MODEL, commit_mode="per_fix", verify_cmd=VERIFY_COMMAND
    )
    assert [r.verdict for r in run.loop.rounds] == ["FAIL", "PASS"] and len(get_commit_subjects(repo)) == 1
    assert [(f.anchor.location, len(f.reviewers)) for f in run.findings] == [("calc.py:7", 3)]
    first, *_, last = [request.user for request in server.requests if get_role(request) == "vote"]
    assert (
        "Add total()" in first
        and "full audit" in first
        and "closure" in last
        and "RAV-R1-F001 [fixed]" in last
    )


def test_a_fail_on_an_overruled_finding_does_not_block(repo, server):
    server.script = ScriptedModel(
        vote=FAIL, advise=format_advisor_reply("narrow", "The first value is a header.", "RAV-R1-F001")
    )
    loop = run_verdict_loop(
        create_project(repo), "5 rounds", model=MODEL, commit_mode="per_fix", verify_cmd="none"
    ).loop
    assert (loop.ending, len(loop.rounds), loop.items[0].state) == ("converged", 3, "overruled")
    assert "Verdict: FAIL, on nothing that may still block." in format_outcome(loop)


@pytest.mark.parametrize(
    ("vote", "status"), [(PASS_CALC, 0), (FAIL, 1), (FAIL.replace("calc.py has", "It has"), 1)]
)
def test_fail_on_sets_the_exit_status_from_the_verdict(repo, server, cli, vote, status):
    server.script = ScriptedModel(vote=vote)
    options = (
        "--request",
        "Add total().",
        "--repo",
        create_project(repo),
        "--model",
        MODEL,
        "--fail-on",
        "medium",
    )
    assert cli("loop", "protocol: verdict, review only", *options).status == status


def test_repeated_fail_votes_call_the_advisor(repo, server):
    server.script = ScriptedModel(vote=FAIL_ZH, advise=format_advisor_reply("stop"))
    run = run_verdict_loop(
        create_project(repo), "5 rounds", model=MODEL, commit_mode="per_fix", verify_cmd="none"
    )
    assert (run.loop.ending, len(run.loop.rounds), len(run.findings)) == ("stopped", 2, 1)


def test_a_vote_that_exceeds_the_context_length_fails(repo, server):
    server.script = lambda request: ErrorReply(400, message="The maximum context length is 4096 tokens.")
    run = run_verdict_loop(create_project(repo), "1 agent", model=MODEL)
    assert (run.status, run.loop.rounds[0].seats[0].vote) == ("failed", "error")
    assert "the vote prompt cannot be split" in run.loop.rounds[0].seats[0].reason
