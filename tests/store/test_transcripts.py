"""Every model call is stored once, masked, and can be found by run, loop and finding."""

import json
import sqlite3
import subprocess
import sys
import zlib
from compression import zstd
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anvil
from anvil.engine.model_call import CallTurn, ModelCall, select_finding_calls
from anvil.models.reply_masking import TextMasker
from anvil.store.store import Store
from anvil.store.transcripts import _DICTIONARY, load_run_calls
from benchmarks.transcripts import generate_diffs, measure_size
from tests.support.loops import (
    ScriptedModel,
    create_project,
    format_advisor_reply,
    get_role,
    make_sum_bug,
    run_fix_loop,
)
from tests.support.model_server import ErrorReply, ToolCallReply, make_reviewer_script
from tests.support.repos import build_new_files_diff
from tests.support.samples import DIFF, FINDING, MODEL, generate_files

TOKEN = "ghp_" + "Zq7Rk2Vw9" * 4
ESCAPED_TOKEN = "".join(f"\\u{ord(c):04x}" if index % 3 == 0 else c for index, c in enumerate(TOKEN))


def script_replies(server, *replies):
    remaining = iter(replies)
    server.script = lambda request: next(remaining)


def read_store_text(directory=Path(".anvil")):
    """Return every value of every table, decompressed, followed by the bytes of the store's files."""
    values = []
    with closing(sqlite3.connect(directory / "store.sqlite")) as connection:
        for (table,) in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
            for value in (value for row in connection.execute(f"SELECT * FROM {table}") for value in row):
                if isinstance(value, bytes) and table == "runs":
                    value = zlib.decompress(value)
                elif isinstance(value, bytes) and value.startswith(b"\x28\xb5\x2f\xfd"):
                    value = zstd.decompress(value, _DICTIONARY)
                values.append(value if isinstance(value, bytes) else str(value).encode())
    files = [path.read_bytes() for path in directory.glob("store.sqlite*")]
    return b"\n".join([*values, *files]).decode(errors="replace")


def assert_absent(secret, text):
    """Assert that `text` has no 12-character part of `secret`, at any depth of JSON escaping."""
    spellings = (secret, ESCAPED_TOKEN.replace("\\", ""))
    text = text.replace("\\", "")
    assert [s[i : i + 12] for s in spellings for i in range(len(s) - 11) if s[i : i + 12] in text] == []


def test_a_transcript_has_what_was_sent_and_received(server, repo):
    repo.commit({"app.py": "def mean(values):\n    return sum(values) / len(values)\n"})
    verdicts = {"verdicts": [{"finding": 1, "verdict": "confirmed"}]}
    script_replies(
        server, ToolCallReply("search", {"text": "mean("}), "Hm.", {"findings": [FINDING]}, verdicts
    )
    run = anvil.review("HEAD", repo=repo, model=MODEL)
    review, verify = load_run_calls(anvil.load_run(repo=repo))
    assert (review.role, review.model, review.run_id, run.call_count) == ("review", MODEL, run.id, 2)
    assert review.system in server.requests[0].system and review.user == server.requests[0].user
    assert [tool["name"] for tool in review.tools] == server.requests[0].tools
    [exchange] = review.tool_calls
    assert (exchange.name, json.loads(exchange.arguments)) == ("search", {"text": "mean("})
    assert "app.py" in exchange.result and exchange.result in server.requests[1].text
    assert review.turns[1].text == "Hm." and review.turns[1].correction in server.requests[2].text
    assert (json.loads(review.reply), json.loads(verify.reply)) == ({"findings": [FINDING]}, verdicts)
    assert review.usage + verify.usage == run.usage and review.latency > 0 and not review.is_cached

    cached = load_run_calls(anvil.review("HEAD", repo=repo, model=MODEL))
    assert [(c.is_cached, c.usage.requests, c.reply) for c in cached] == [
        (True, 0, c.reply) for c in (review, verify)
    ]
    assert cached[0].tool_calls == [exchange] and cached[0].original_usage == review.original_usage


@pytest.mark.parametrize(
    ("reply", "options", "error", "turn_count"),
    [
        (ErrorReply(400), {}, "HTTP 400", 0),
        ("Not JSON.", {}, "no valid reply after a correction", 2),
        ({"findings": []}, {"budget": {"requests": 0}}, "budget", 0),
    ],
)
def test_a_failed_call_has_its_error(server, reply, options, error, turn_count):
    server.script = lambda request: reply
    [call] = load_run_calls(anvil.review(input=DIFF, model=MODEL, **options))
    assert error in call.error and len(call.turns) == turn_count
    assert call.usage.requests == len(server.requests)


def test_a_finding_selects_the_calls_of_each_merged_reviewer(server):
    server.script = make_reviewer_script(
        FINDING, {**FINDING, "path": "pkg/m001.py", "quote": "value_1_0 = compute(0)"}
    )
    diff = DIFF + build_new_files_diff(generate_files(3))
    run = anvil.review(input=diff, model=[MODEL, "openai-chat:other"], bundle_chars=500)
    calls = load_run_calls(run)
    assert len(run.findings) == 2 and len(calls) > 8
    for finding in run.findings:
        selected = select_finding_calls(calls, run, finding)
        assert sorted((call.role, call.reviewer) for call in selected) == [
            (role, reviewer) for role in ("review", "verify") for reviewer in finding.reviewers
        ]
        assert len(selected) == 4 and all(finding.quote in call.user for call in selected)


def test_submitted_findings_have_their_verifier_call(server):
    run = anvil.submit(input=DIFF, findings=[FINDING], verifier=MODEL)
    assert [call.role for call in load_run_calls(run)] == ["verify"]
    assert load_run_calls(anvil.submit(input=DIFF, findings=[FINDING])) == []


def test_experiments_store_the_calls_of_reviewers_judges_and_replays(server):
    respond = make_reviewer_script(FINDING)
    server.script = lambda request: {"same": True} if "known defect" in request.system else respond(request)
    defect = {"path": "app.py", "start": 2, "description": "The mean of no values raises."}
    dataset = anvil.Dataset([{"id": "mean", "input": {"diff": DIFF}, "defects": [defect]}])
    [result] = anvil.experiment(dataset, {"live": {"model": MODEL}}, judge=MODEL).case_results
    assert [call.role for call in load_run_calls(result.run)] == ["review", "verify"]
    anvil.experiment(dataset, {"live": {"model": MODEL}}, judge=MODEL)
    *_, judge_call = calls = anvil.transcript(result.run.id, finding=result.run.kept[0]).calls
    assert [call.role for call in calls] == ["review", "verify", "judge"] and not judge_call.is_cached
    assert "judge #3" in anvil.transcript(result.run)._repr_html_()
    assert defect["description"] in judge_call.user and judge_call.reply == '{"same": true}'

    later_run = anvil.review(input=DIFF, model=MODEL, record="replies.jsonl")
    assert [call.role for call in anvil.transcript(later_run).calls] == ["review", "verify"]
    [result] = anvil.experiment(dataset, {"replayed": {"model": "replay:replies.jsonl"}}).case_results
    assert [(c.role, c.is_cached) for c in load_run_calls(result.run)] == [("review", True), ("verify", True)]


def test_a_loop_stores_every_role_and_masks_test_output(server, repo):
    server.script = ScriptedModel(make_sum_bug("for value in values[2:]:", "for value in values:"))
    script = f"grep -qF '[2:]' calc.py || exit 0\necho Rejected {TOKEN[:8]}''{TOKEN[8:]}\nexit 1\n"
    (script_path := repo.root.parent / "check.sh").write_text(script)
    result = run_fix_loop(create_project(repo), verify_cmd=f"sh {script_path}", report_path="report.md")
    calls = load_run_calls(anvil.load_loop(repo=repo))
    assert sum(call.usage.requests for call in calls) == len(server.requests)
    assert [c.run_id for c in calls if c.role == "review"] == [round.run for round in result.loop.rounds]
    assert [c.round for c in calls if c.role == "review"] == [1, 2]
    fix_prompts = [request.user for request in server.requests if get_role(request) == "fix"]
    assert len(fix_prompts) == 2 and "Rejected" in [call.user for call in calls if call.role == "fix"][1]
    selected = anvil.transcript(result, finding=result.loop.items[0].id).calls
    assert [call.role for call in selected] == ["review", "verify", "author", "reproduce", "fix", "fix"]
    assert_absent(TOKEN, read_store_text(repo.root / ".anvil"))


def test_the_advisors_call_is_in_the_transcript_of_its_loop(server, repo):
    advice = format_advisor_reply("continue")
    bug = make_sum_bug("for value in values[1:]:  # 1", "for value in values:")
    server.script = ScriptedModel(bug, advise=advice)
    result = run_fix_loop(create_project(repo), verify_cmd="true")
    prompts = [request.user for request in server.requests if get_role(request) == "advise"]
    calls = [call for call in anvil.transcript(result).calls if call.role == "advise"]
    assert prompts and [(call.user, call.reply) for call in calls] == [(prompt, advice) for prompt in prompts]


def test_a_fix_that_contains_a_secret_is_masked_in_the_store_and_is_not_cached(server, repo):
    server.script = ScriptedModel(make_sum_bug(f"for value in values:  # {TOKEN}"))
    result = run_fix_loop(create_project(repo), "exactly 1 round", verify_cmd="true")
    assert "[MASKED" in next(call.reply for call in load_run_calls(result) if call.role == "fix")
    assert "[MASKED" not in (repo.root / "calc.py").read_text()
    with Store(repo.root / ".anvil") as store:
        assert store.execute("SELECT count(*) FROM replies WHERE body LIKE '%replacement%'") == [(0,)]
    assert_absent(TOKEN, read_store_text(repo.root / ".anvil"))


def format_findings_reply(spelling):
    return json.dumps({"findings": [{**FINDING, "message": "It logs SECRET here."}]}).replace(
        "SECRET", spelling
    )


@pytest.mark.parametrize(
    "reply",
    [
        format_findings_reply(TOKEN),
        format_findings_reply(ESCAPED_TOKEN),
        f"See {TOKEN}:\n```json\n{format_findings_reply(ESCAPED_TOKEN)}\n```",
        format_findings_reply(ESCAPED_TOKEN)[:-5],
        f'{{"findings": [], "{ESCAPED_TOKEN}": 1}}',
        f'{{"findings": [], "note": "{TOKEN}", "note": ""}}',
        json.dumps({"findings": [], "note": format_findings_reply(ESCAPED_TOKEN)}),
        ToolCallReply("search", f'{{"text": "{ESCAPED_TOKEN}"}}'),
        ErrorReply(400, message=f"Invalid token {TOKEN}"),
    ],
    ids=["plain", "escaped", "fenced", "truncated", "key", "shadowed", "nested", "tool", "error"],
)
def test_a_secret_that_a_model_writes_is_not_stored_or_recorded(server, repo, reply):
    repo.commit({"app.py": "def mean(values):\n    return sum(values) / len(values)\n"})
    server.script = lambda request: make_reviewer_script()(request) if request.is_verifier else reply
    run = anvil.review("HEAD", repo=repo, model=MODEL, record="replies.jsonl")
    assert "[MASKED" in load_run_calls(run)[0].model_dump_json(include={"turns", "error"})
    assert_absent(TOKEN, read_store_text(repo.root / ".anvil") + Path("replies.jsonl").read_text())


def test_known_secrets_without_a_format_are_masked_and_the_reply_is_still_cached(server, monkeypatch):
    password, api_key = "quiet-harbor-4417", "lantern-orchard-9052"
    monkeypatch.setenv("OPENAI_API_KEY", api_key)
    server.script = lambda request: {"findings": [], "note": f"I saw {password} and {api_key}."}
    diff = build_new_files_diff({"db.py": f'password = "{password}"\n'})
    runs = [anvil.review(input=diff, model=MODEL) for _ in range(2)]
    assert [run.usage.requests for run in runs] == [1, 0]
    assert "I saw [MASKED" in (text := read_store_text())
    assert password not in text and api_key not in text


@given(st.sets(st.integers(0, len(TOKEN) - 1)), st.sampled_from(['{"a": "x\\n%s"}', '["x\\n%s', "Use %s."]))
def test_a_secret_is_masked_whichever_characters_are_escaped(escaped_indexes, template):
    spelling = "".join(f"\\u{ord(c):04X}" if i in escaped_indexes else c for i, c in enumerate(TOKEN))
    masked = TextMasker(frozenset()).mask_output(template % spelling)
    assert "[MASKED-" in masked and len(masked) <= len(template) + len("[MASKED-00000]")


@given(st.lists(st.text(max_size=8) | st.sampled_from(["\n", "\n\n", "long " * 50])).map("".join))
def test_any_text_round_trips(text):
    turns = [
        CallTurn(text=text, reasoning=text, tool_calls=[{"name": "read", "arguments": "", "result": text}])
    ]
    fields = {"role": "judge", "label": "", "model": MODEL, "started": "2026-01-02T03:04:05.678Z"}
    call = ModelCall(**fields, system=text, user=text, turns=turns, run_id=uuid4().hex)
    with Store(None) as store:
        store.transcripts.save_call(call)
        assert store.transcripts.load_calls(run_id=call.run_id) == [call]


def test_a_bundle_is_stored_once_for_two_reviewers_and_a_rerun(server):
    diff = build_new_files_diff({"a.py": "".join(f"unique_name_{n} = {n}\n" for n in range(30))})
    for _ in range(2):
        anvil.review(input=diff, model=[MODEL, "openai-chat:other"])
    with Store(Path(".anvil")) as store:
        rows = store.execute("SELECT body FROM texts UNION ALL SELECT body FROM calls")
        assert store.execute("SELECT count(*) FROM calls") == [(4,)]
    text = b"".join(zstd.decompress(body, _DICTIONARY) for (body,) in rows).decode()
    assert text.count("unique_name_29") == text.count("Rules:") == 1


def test_transcripts_take_at_most_twice_their_diffs_and_replies():
    assert 0 < measure_size("generated", generate_diffs(100, 20), finding_rate=0.5).value <= 2


def test_processes_share_texts_while_they_migrate_one_store(tmp_path):
    directory = tmp_path / "shared"
    directory.mkdir()
    released_store = Path(__file__).parents[1] / "release/format-1/store.sqlite"
    (directory / "store.sqlite").write_bytes(released_store.read_bytes())
    program = """
import pathlib, sys
from anvil.engine.model_call import ModelCall
from anvil.store.store import Store
with Store(pathlib.Path(sys.argv[1])) as store:
    for n in range(100):
        fields = {"role": "review", "label": "", "model": "m", "system": "", "started": n}
        store.transcripts.save_call(ModelCall(**fields, user=f"{n:0300}", run_id=sys.argv[2]))
"""
    children = [subprocess.Popen([sys.executable, "-c", program, directory, name]) for name in "abc"]
    assert [child.wait() for child in children] == [0, 0, 0]
    with Store(directory) as store:
        for name in "abc":
            assert [int(call.user) for call in store.transcripts.load_calls(run_id=name)] == [*range(100)]
        assert store.execute("SELECT count(*) FROM texts") == [(101,)]


def test_a_transcript_that_cannot_be_saved_loses_no_finding(server):
    with Store(Path(".anvil")) as store:
        store.execute(
            "CREATE TRIGGER reject BEFORE INSERT ON calls BEGIN SELECT raise(FAIL, 'no space'); END"
        )
    server.script = make_reviewer_script(FINDING)
    run = anvil.load_run(anvil.review(input=DIFF, model=MODEL).id)
    assert (run.status, len(run.kept), load_run_calls(run)) == ("complete", 1, [])
    assert sum("missing from the transcript" in note for note in run.notes) == 1


def test_a_dropped_option_is_noted_once_and_the_sent_options_are_stored(server):
    server.script = make_reviewer_script(FINDING)
    Path("anvil.toml").write_text("temperature = 0.3")
    for _ in range(2):  # The second run is cached.
        run = anvil.review(input=DIFF, model="anthropic:claude-sonnet-5-5")
        assert sum("temperature" in note for note in run.notes) == 1
        assert ["temperature" in call.options for call in load_run_calls(run)] == [False, False]
    assert load_run_calls(anvil.review(input=DIFF, model=MODEL))[0].options["temperature"] == 0.3
    loop_result = anvil.loop(input=DIFF, model="anthropic:claude-sonnet-5-5")
    assert sum("temperature" in note for note in loop_result.notes) == 1
