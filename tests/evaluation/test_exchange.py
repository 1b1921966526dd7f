"""The file exchange of `anvil record`, with tool calls."""

import io
import json
import shutil
import sqlite3
from compression import zstd
from contextlib import closing
from pathlib import Path

import pytest

import anvil
from anvil.datasets.cases import Case
from anvil.filesystem import get_bundled_directory
from anvil.pipeline.planning import make_plan
from anvil.sources.git import Repository
from anvil.sources.review_input import ReviewInput
from anvil.sources.snapshot import GitTree
from tests.support.benchmarks import make_case, make_diff, make_true_positive, write_cases

EXCHANGE = Path("exchange")
FINDINGS = json.dumps({"findings": [make_true_positive(0)]})
VERDICTS = '{"verdicts": [{"finding": 1, "verdict": "confirmed"}]}'
READ = ("read", {"path": "m0.py"})


def format_calls(*calls):
    return json.dumps({"tool_calls": [{"name": name, "arguments": arguments} for name, arguments in calls]})


def get_request():
    (request,) = (EXCHANGE / "requests").iterdir()
    return request


def write_reply(text):
    (EXCHANGE / "replies" / get_request().name).write_text(text)


def read_exchange():
    """Return every path and text in the export directory, including the compressed ones."""
    with closing(sqlite3.connect(EXCHANGE / "state.db")) as connection:
        tables = ("requests", "subjects", "texts")
        blobs = [row[0] for table in tables for row in connection.execute(f"SELECT data FROM {table}")]
    files = [f"{file}".encode() + file.read_bytes() for file in EXCHANGE.rglob("*.*")]
    return b"".join([*files, *map(zstd.decompress, blobs)]).decode(errors="replace")


def load_recorded_replies():
    lines = Path("set/recordings/default.jsonl").read_text().splitlines()
    return [json.loads(line)["reply"] for line in lines]


@pytest.fixture
def exchange(cli):
    """Import the replies, if any, and export the unanswered requests."""
    write_cases(Path("set"), [make_case(0)])

    def run_exchange(*args):
        import_args = ["--import", EXCHANGE, "--producer", "a model"] if EXCHANGE.exists() else []
        result = cli("record", "set", "--export", EXCHANGE, *import_args, *args)
        assert result.status == 0, result.err
        return result.out

    return run_exchange


@pytest.fixture
def call_tools(cli, monkeypatch):
    def run_call_tools(text, *args):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli("call-tools", get_request().stem, "--directory", EXCHANGE, *args)

    return run_call_tools


def test_shell_turns_replay_as_a_tool_loop(exchange, call_tools):
    exchange()
    Path("set").rename("moved")  # The command needs only the export directory.
    first = call_tools(format_calls(READ, ("search", {"text": "sum("})))
    assert "9     return total / len(values)" in first.out and "1 of 4 tool turns, 2 of" in first.out
    assert "absent or may not be read" in call_tools(format_calls(("read", {"path": "../moved"}))).out
    Path("moved").rename("set")
    assert "(0 new); 1 unanswered" in exchange()  # An unfinished request keeps its id and its turns.
    assert call_tools("", "--show").out.count("=== result of") == 3
    write_reply(FINDINGS)
    assert "already answered" in call_tools(format_calls(READ)).err
    assert "(3 new)" in exchange()
    write_reply(VERDICTS)
    assert "0 unanswered" in exchange()
    assert sorted(len(reply["calls"]) for reply in load_recorded_replies()) == [0, 0, 1, 2]
    results = anvil.experiment("set")
    assert results.totals().select("tp", "fp", "fn").rows() == [(1, 0, 0)]
    review_call, _ = anvil.transcript(results.runs["default", "case-0", 0]).calls
    assert [call.name for call in review_call.tool_calls] == ["read", "search", "read"]
    assert review_call.tool_calls[0].result in first.out


def test_reply_file_of_tool_calls_records_the_same_replies_as_the_command(exchange, call_tools):
    exchange()
    results = call_tools(format_calls(READ)).out.rpartition("\n\n")[0]
    write_reply(FINDINGS)
    exchange()
    expected = load_recorded_replies()
    shutil.rmtree("set/recordings")
    exchange()
    write_reply(format_calls(READ))
    exchange()
    assert results in get_request().read_text()
    write_reply(FINDINGS)
    exchange()
    assert load_recorded_replies() == expected


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([[READ]] * 4, "return total"),
        ([[READ] * 8 + [("search", {"text": "x"})] * 13], "The limit on tool calls is reached"),
        ([[("shell", {})]], "That cannot be used"),
    ],
)
def test_limits_end_the_tool_loop(exchange, call_tools, turns, expected):
    Path("set/variants.toml").write_text("[default]\nmax_tool_calls = 12\n")
    exchange()
    outputs = [call_tools(format_calls(*calls)).out for calls in turns]
    assert expected in outputs[-1] and "No more tool calls" in outputs[-1]
    refused = call_tools(format_calls(READ))
    assert (refused.status, refused.out) == (2, "")
    write_reply('{"findings": []}')
    assert f"({len(turns) + 1} new); 0 unanswered" in exchange()


@pytest.mark.parametrize("text", ["", "read m0.py", '{"tool_calls": []}', '{"tool_calls": [{"path": 1}]}'])
def test_invalid_input_uses_no_turn(exchange, call_tools, text):
    exchange()
    assert call_tools(text).status == 2
    assert "0 of 4 tool turns" in call_tools("", "--show").out


def test_directory_has_one_variant_and_no_case_id_or_defect(exchange, cli):
    Path("set/variants.toml").write_text('[plain]\n[bare]\nwithout_rules = ["*"]\n')
    assert "Exported 1 request of plain" in exchange()
    for private_text in ("case-0", "divides by zero", str(Path.cwd())):
        assert private_text not in read_exchange()
    write_reply(FINDINGS)
    refused = cli("record", "set", "--variant", "bare", "--export", EXCHANGE)
    assert refused.status == 2 and "answers another variant" in refused.err
    assert "Exported 1 request of plain" in exchange()
    message = make_true_positive(0)["message"]
    assert message in read_exchange()
    write_reply(VERDICTS)
    assert "Exported 1 request of bare" in exchange()
    assert message not in read_exchange() and not list((EXCHANGE / "replies").iterdir())


def test_tools_read_the_gated_and_masked_repository(exchange, call_tools, repo, monkeypatch):
    token = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"
    repo.commit({"lib.py": f'def mean():\n    token = "{token}"\n', ".env": "mean=private-value\n"})
    files = GitTree(Repository(repo.root), "HEAD")
    payload = {"diff": make_diff("m0.py") + make_diff("hidden.py").replace("total", "hidden_total")}
    monkeypatch.setattr(
        Case, "create_plan", lambda case, pack, s: make_plan(pack, ReviewInput(case.id, payload, files), s)
    )
    Path("set/variants.toml").write_text('[default]\nexclude = ["hidden.py"]\n')
    exchange()
    calls = [("search", {"text": "mean"}), ("read", {"path": "lib.py"}), ("read", {"path": ".env"})]
    output = call_tools(format_calls(*calls)).out
    assert "lib.py:1: def mean():" in output and ".env is absent" in output
    for private_text in (token, "private-value", "hidden_total", "case-0", str(repo.root)):
        assert private_text not in output + read_exchange()
    write_reply('{"findings": []}')
    assert "(2 new); 0 unanswered" in exchange()


def test_user_pack_is_copied_so_that_its_path_stays_private(exchange, call_tools):
    pack_directory = Path("set/packs/code-review")
    shutil.copytree(get_bundled_directory("domains") / "code-review", pack_directory)
    module = pack_directory / "code_review.py"
    module.write_text(module.read_text().replace("tools=[READ, SEARCH]", "tools=[SEARCH]"))
    exchange("--packs", pack_directory)
    assert str(Path.cwd()) not in read_exchange()
    shutil.rmtree(pack_directory)
    assert "Maximum calls per tool: search 8." in call_tools(format_calls(("search", {"text": "sum"}))).out
