"""Agent command lines as models, against stub scripts. No real service is run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import anvil
from anvil.engine.masking import MASK, MASK_PATTERN
from tests.store.test_transcripts import read_store_text
from tests.support.repos import build_new_files_diff
from tests.support.samples import generate_files

FINDING = {"path": "a.py", "quote": "return 1 / 0", "severity": "high", "message": "It divides by zero."}
PRELUDE = f"""#!{sys.executable} -S
import json, os, signal, subprocess, sys, time
prompt = sys.stdin.read()
paths = [os.path.join(directory, name) for directory, _, names in os.walk(".") for name in names]
files = {{path[2:]: open(path).read() for path in paths}}
call = dict(argv=sys.argv[1:], cwd=os.getcwd(), env=dict(os.environ), files=files, prompt=prompt)
with open(os.environ["HOME"] + "/calls", "a") as log:
    print(json.dumps(call), file=log)
answer = json.dumps({{"findings": [{FINDING!r}]}})
"""
KEY = "ghp_" + "a1B2" * 9


@pytest.fixture
def install_agent(tmp_path, monkeypatch, repo):
    """Return a function that installs a stub agent, on a PATH that contains no real agent."""
    repo.commit({".env": "A=1", "conf.py": f'T = "{KEY}"\n', ".claude/settings.json": "{}"})
    repo.commit({"a.py": "def f():\n    return 1 / 0\n"})
    (directory := tmp_path / "bin").mkdir()
    (directory / "git").symlink_to(subprocess.getoutput("command -v git"))
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CODEX_BIN", "CLAUDE_BIN"):
        monkeypatch.delenv(name, raising=False)

    def install_stub(body, name="agent"):
        (directory / name).write_text(PRELUDE + body)
        (directory / name).chmod(0o755)
        return name if name in ("claude", "codex") else f"cmd:{directory / name}"

    return install_stub


def read_agent_calls():
    return [json.loads(line) for line in (Path.home() / "calls").read_text().splitlines()]


def review_head(repo, spec, **settings):
    return anvil.review("HEAD", repo=repo, model=spec, verifier="none", **settings)


def test_agent_gets_a_masked_copy_and_an_allow_listed_environment(install_agent, repo, monkeypatch):
    for name in ("GH_TOKEN", "OPENAI_API_KEY", "ANVIL_AGENT_MODE"):
        monkeypatch.setenv(name, "set")
    run = review_head(
        repo,
        install_agent(
            "open('a.py', 'w').close(); print('```py\\nx\\n```\\nSo:\\n```json\\n' + answer + '\\n```')"
        ),
    )
    [call] = read_agent_calls()
    assert (run.status, run.findings[0].anchor.location) == ("complete", "a.py:2")
    files = {path: MASK_PATTERN.sub(MASK, text) for path, text in call["files"].items()}
    assert files == {"a.py": "def f():\n    return 1 / 0\n", "conf.py": f'T = "{MASK}"\n'}
    assert [name for name, value in call["env"].items() if value == "set"] == ["ANVIL_AGENT_MODE"]
    assert not Path(call["cwd"]).exists() and repo.git("status", "--porcelain") == ""


def test_a_reply_is_reused_only_while_every_file_is_the_same(install_agent, repo):
    spec = install_agent("print(answer)")
    repo.write({"a.py": "def f():\n    return 1 / 0\n# more\n"})
    requests = [anvil.review("a.py", repo=repo, model=spec, verifier="none").usage.requests for _ in range(2)]
    repo.write({"conf.py": "T = None\n"})
    assert [*requests, anvil.review("a.py", repo=repo, model=spec, verifier="none").usage.requests] == [
        1,
        0,
        1,
    ]


def test_claudes_command_line_and_envelope(install_agent, repo):
    cost = "total_cost_usd=0.25, usage=dict(input_tokens=7)"
    envelope = f"dict(result='', structured_output=json.loads(answer), {cost})"
    run = review_head(repo, install_agent(f"print(json.dumps({envelope}))", "claude") + ":opus")
    argv = read_agent_calls()[0]["argv"]
    assert argv[:7] == ["--model", "opus", "-p", "--tools", "Read,Grep,Glob", "--permission-mode", "dontAsk"]
    assert "findings" in json.loads(argv[-1])["properties"]
    assert (len(run.findings), run.usage.usd, run.usage.input_tokens) == (1, 0.25, 7)


def test_codexs_command_line_and_strict_schema(install_agent, repo):
    body = """get_flag_value = lambda flag: sys.argv[sys.argv.index(flag) + 1]
item = json.load(open(get_flag_value("--output-schema")))["properties"]["findings"]["items"]
assert item["additionalProperties"] is False and item["required"] == list(item["properties"])
print("thinking")
finding = dict.fromkeys(item["required"]) | json.loads(answer)["findings"][0]
open(get_flag_value("-o"), "w").write(json.dumps({"findings": [finding]}))
"""
    assert len(review_head(repo, install_agent(body, "codex")).findings) == 1
    argv = read_agent_calls()[0]["argv"]
    assert (
        argv[:5] == ["exec", "--sandbox", "read-only", "--ephemeral", "--skip-git-repo-check"]
        and argv[-1] == "-"
    )


def test_the_default_mix_of_a_loop(install_agent, repo):
    for name in ("claude", "codex"):
        install_agent("print(json.dumps({'findings': []}))", name)
    assert anvil.loop("HEAD", repo=repo).status == "complete"
    assert sorted(call["argv"][0] for call in read_agent_calls()) == ["-p", "exec", "exec"]


def test_a_reply_without_json_gets_one_protocol_retry(install_agent, repo):
    run = review_head(
        repo, install_agent("print(answer if prompt.startswith('PROTOCOL RETRY:') else 'Shall I begin?')")
    )
    assert (run.status, len(read_agent_calls())) == ("complete", 2)


@pytest.mark.parametrize(
    ("body", "status", "attempt_count"),
    [
        ("pass", "empty", 1),
        (f"sys.exit('bad login {KEY}')", "failed: ", 1),
        ("print('Shall I begin?')", "protocol", 2),
    ],
    ids=["empty", "failed", "protocol"],
)
def test_each_failure_kind_is_reported_and_not_cached(install_agent, repo, body, status, attempt_count):
    spec = install_agent(body)
    for _ in range(2):
        run = review_head(repo, spec)
        assert (
            run.status == "failed" and run.problems[0].reason.startswith(status) and KEY not in run.to_json()
        )
    assert len(read_agent_calls()) == 2 * attempt_count


SIGTERM_IGNORING_AGENT = """signal.signal(signal.SIGTERM, signal.SIG_IGN)
fifo = os.open(os.environ["HOME"] + "/fifo", os.O_WRONLY)
os.fork() and os.write(fifo, b"started")
time.sleep(60)
os.write(fifo, b"outlived")"""
"""An agent and its child that ignore SIGTERM and keep a FIFO open. EOF means that both have exited."""


def test_timeout_kills_the_process_group(install_agent, repo, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as fifo:
        assert (
            review_head(repo, install_agent(SIGTERM_IGNORING_AGENT), timeout=1.5)
            .problems[0]
            .reason.startswith("timeout")
        )
        os.set_blocking(fifo.fileno(), True)
        assert fifo.read() == b"started"


def test_agent_is_killed_when_anvil_is_killed(install_agent, repo, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    command = [
        sys.executable,
        "-m",
        "anvil",
        "review",
        "HEAD",
        "--repo",
        repo,
        "--model",
        install_agent(SIGTERM_IGNORING_AGENT),
    ]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment) as process, (tmp_path / "fifo").open("rb", 0) as fifo:
        assert fifo.read(7) == b"started"
        process.kill()
        assert fifo.read() == b""


def test_only_the_agents_of_the_mix_have_to_be_installed(install_agent, repo):
    install_agent("""print(json.dumps({"findings": []}))""", "claude")
    assert anvil.loop("HEAD, 2 claude", repo=repo).status == "complete"
    with pytest.raises(anvil.InputError, match="codex was not found"):
        anvil.loop("HEAD, 2 agents", repo=repo)
    assert len(read_agent_calls()) == 2


def test_agent_copy_has_all_text_files_and_no_large_or_binary_file(install_agent, repo):
    files = {"empty.py": "", "no end.txt": "x", "é/same.txt": "x", "lines.txt": "\n\n1 blob 2\n"}
    repo.commit({**files, "big.txt": "x" * (2**20 + 1), "blob.bin": b"\0\n"})
    repo.commit({"a.py": "x = 1\n"})
    review_head(repo, install_agent("print(answer)"))
    copied_files = read_agent_calls()[0]["files"]
    assert copied_files.keys() == {*files, "a.py", "conf.py"} and files.items() <= copied_files.items()


def test_an_agent_is_never_taken_from_the_reviewed_repository(install_agent, repo, monkeypatch):
    (repo.root / "codex").touch(0o755)
    monkeypatch.setenv("CODEX_BIN", str(repo.root / "codex"))
    with pytest.raises(anvil.InputError, match="in the reviewed repository"):
        anvil.loop("HEAD, 1 agent", repo=repo)
    with pytest.raises(anvil.InputError, match="no such program"):
        review_head(repo, "cmd:absent --flag")


def build_event_script(*events, status=0):
    """Return the body of a stub that prints `events` as JSON Lines."""
    return f"print({'\n'.join(map(json.dumps, events))!r}); sys.exit({status})"


CLEAN_RESULT = {"type": "result", "subtype": "success", "structured_output": {"findings": []}}
FIVE_BUNDLES = {"input": build_new_files_diff(generate_files(5)), "bundle_chars": 500}


@pytest.mark.parametrize("is_array", [False, True])
def test_claudes_events_give_the_final_answer_and_cache_tokens(install_agent, repo, is_array):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 95}
    draft = {"type": "text", "text": json.dumps({"findings": [FINDING]})}
    events = [
        {"type": "system", "subtype": "init"},
        {"type": "assistant", "message": {"id": "1", "content": [draft], "usage": usage}},
        CLEAN_RESULT | {"usage": usage, "total_cost_usd": 0.4},
    ]
    run = review_head(repo, install_agent(build_event_script(*([events] if is_array else events)), "claude"))
    assert (run.status, len(run.findings), run.usage.usd) == ("complete", 0, 0.4)
    assert (run.usage.input_tokens, run.usage.cache_read_tokens, run.usage.cache_write_tokens) == (
        1000,
        900,
        95,
    )


def test_codexs_events_give_its_usage_and_tool_calls(install_agent, repo, tmp_path):
    usage = {"input_tokens": 1_000_000, "cached_input_tokens": 900_000, "output_tokens": 1000}
    command = {"type": "command_execution", "command": "cat a.py", "aggregated_output": "def f"}
    body = build_event_script(
        {"type": "error", "message": "Reconnecting... 1/5"},
        {"type": "item.completed", "item": command},
        {"type": "item.completed", "item": {"type": "agent_message", "text": '{"findings": []}'}},
        {"type": "turn.completed", "usage": usage},
    )
    run = review_head(repo, install_agent(body, "codex") + ":gpt-6.1-sol", record=tmp_path / "replies.jsonl")
    assert (run.status, run.usage.usd) == ("complete", pytest.approx(0.2 + 0.09 + 0.01))
    assert "cat a.py" in (tmp_path / "replies.jsonl").read_text()


def test_codex_may_answer_null_for_every_optional_field(install_agent, repo):
    body = """verdict = dict(finding=1, verdict="confirmed", reason=None, subject=None, confidence=None)
is_verifier = os.environ["ANVIL_ROLE"] == "verify"
text = json.dumps({"verdicts": [verdict]}) if is_verifier else answer
open(sys.argv[sys.argv.index("-o") + 1], "w").write(text)
"""
    run = anvil.review("HEAD", repo=repo, model=install_agent(body, "codex"))
    assert (run.status, run.findings[0].verdict) == ("complete", "confirmed")


@pytest.mark.parametrize(
    ("agent", "fields", "name", "call_count"),
    [
        ("claude", {"result": "Invalid API key · Please run /login"}, "authentication", 1),
        ("claude", {"result": "Request rejected", "api_error_status": 429}, "rate limit", 10),
        ("claude", {"subtype": "error_max_turns"}, "turn limit", 5),
        ("codex", {"error": {"message": "You've hit your usage limit."}}, "usage limit", 1),
    ],
)
def test_agent_errors_are_named_and_retried_only_if_transient(
    install_agent, monkeypatch, agent, fields, name, call_count
):
    monkeypatch.setattr("anvil.models.retries.INITIAL_DELAY_SECONDS", 0)
    event = {"type": "result" if agent == "claude" else "turn.failed", "is_error": True, **fields}
    spec = install_agent(build_event_script(event, status=1), agent)
    run = anvil.review(**FIVE_BUNDLES, model=spec, concurrency=1, retries=1)
    assert {problem.reason.partition(":")[0] for problem in run.problems} == {name}
    assert len(read_agent_calls()) == call_count


def test_a_prompt_that_is_too_long_for_claude_is_named(install_agent, repo):
    body = build_event_script({"type": "result", "is_error": True, "result": "Prompt is too long"}, status=1)
    assert "prompt too long" in review_head(repo, install_agent(body, "claude")).problems[0].reason


@pytest.mark.parametrize("fields", [{}, {"subtype": "error_max_structured_output_retries"}])
@pytest.mark.parametrize(("budget", "call_count"), [(1, 1), (3, 3), (40, 5)])
def test_claude_calls_share_the_budget_and_failures_are_charged(install_agent, fields, budget, call_count):
    spec = install_agent(build_event_script(CLEAN_RESULT | {"total_cost_usd": 0.9} | fields), "claude")
    run = anvil.review(**FIVE_BUNDLES, model=spec, budget={"usd": budget})
    limits = [float(c["argv"][c["argv"].index("--max-budget-usd") + 1]) for c in read_agent_calls()]
    assert (len(limits), run.usage.usd) == (call_count, pytest.approx(0.9 * call_count))
    assert max(limits) < budget


@pytest.mark.parametrize(("budget", "status"), [(1, "skipped"), (10, "reviewed")])
def test_claude_at_its_spending_limit_is_repeated_only_with_a_larger_share(install_agent, budget, status):
    body = f"""limit = float(sys.argv[sys.argv.index("--max-budget-usd") + 1])
is_stopped = limit < 1.6 and "m000.py" in prompt
stopped = dict(type="result", subtype="error_max_budget_usd", total_cost_usd=limit)
print(json.dumps(stopped if is_stopped else dict({CLEAN_RESULT!r}, total_cost_usd=0.1)))
"""
    run = anvil.review(**FIVE_BUNDLES, model=install_agent(body, "claude"), budget={"usd": budget})
    assert run.candidates[0].outcome == status and run.usage.usd <= budget


def test_claude_that_crashes_before_its_result_is_charged_its_share(install_agent, repo):
    spec = install_agent(build_event_script({"type": "system", "subtype": "init"}, status=1), "claude")
    assert review_head(repo, spec, budget={"usd": 3}).usage.usd == pytest.approx(3)


@pytest.mark.parametrize(("agent", "limit"), [("codex", "usd"), ("agent", "usd"), ("claude", "tokens")])
def test_a_budget_that_an_agent_cannot_enforce_is_rejected(install_agent, repo, agent, limit):
    spec = install_agent("print(answer)", agent)
    with pytest.raises(anvil.InputError, match=f"budget.{limit}: the agent"):
        review_head(repo, spec, budget={limit: 100_000}, prices={spec: {"input": 1, "output": 1}})
    assert not (Path.home() / "calls").exists()


@pytest.mark.parametrize(
    ("cloud", "expected"),
    [
        ("NONE", []),
        ("BEDROCK", ["AWS_PROFILE"]),
        ("VERTEX", ["CLOUD_ML_REGION", "GOOGLE_APPLICATION_CREDENTIALS"]),
        ("FOUNDRY", ["AZURE_CLIENT_ID"]),
    ],
)
def test_claude_gets_only_the_variables_of_its_cloud(install_agent, repo, monkeypatch, cloud, expected):
    for name in ("AWS_PROFILE", "CLOUD_ML_REGION", "GOOGLE_APPLICATION_CREDENTIALS", "AZURE_CLIENT_ID"):
        monkeypatch.setenv(name, "set")
    monkeypatch.setenv(f"CLAUDE_CODE_USE_{cloud}", "1")
    review_head(repo, install_agent("print(answer)", "claude"))
    assert sorted(name for name, value in read_agent_calls()[0]["env"].items() if value == "set") == expected


@pytest.mark.parametrize(("agent", "argument"), [("claude", "{}"), ("codex", 'model_reasoning_effort="{}"')])
def test_a_configs_effort_reaches_the_agent_and_its_cache_key(install_agent, repo, agent, argument):
    install_agent("print(answer)", agent)
    for effort in ("low", "high", "low"):
        review_head(repo, anvil.ModelConfig(f"{agent}:large", reasoning_effort=effort))
    low, high = (call["argv"] for call in read_agent_calls())
    assert argument.format("low") in low and argument.format("high") in high and "large" in low
    with pytest.raises(anvil.InputError, match="does not accept provider_settings"):
        review_head(repo, anvil.ModelConfig(agent, provider_settings={"top_p": 0.5}))


LAB_KEY = "lantern-orchard-quiet-harbor"


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_a_config_gives_an_agent_its_endpoint_and_only_its_own_key(install_agent, repo, monkeypatch, name):
    for variable in (
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "OPENAI_API_KEY",
    ):
        monkeypatch.setenv(variable, "default-credential")
    monkeypatch.setenv("LAB", LAB_KEY)
    spec, url = install_agent("print(answer)", name), "http://127.0.0.1:9/v1"
    for options in ({}, {"api_key_env": "LAB"}):
        assert review_head(repo, anvil.ModelConfig(spec, base_url=url, **options)).status == "complete"
    calls = [json.dumps([call["argv"], call["env"]]) for call in read_agent_calls()]
    assert [(url in call, LAB_KEY in call, "default-credential" in call) for call in calls] == [
        (True, False, False),
        (True, True, False),
    ]


@pytest.mark.parametrize(
    "body",
    [
        "print(answer.replace('It divides', key))",
        "print('Shall I use', key, '?')",
        "sys.exit(key + ' ' + 'x' * 480)",
    ],
    ids=["finding", "protocol", "truncated-error"],
)
def test_a_key_that_an_agent_prints_is_not_stored(install_agent, repo, monkeypatch, body):
    monkeypatch.setenv("LAB", LAB_KEY)
    spec = install_agent(f"key = os.environ['ANTHROPIC_API_KEY']\n{body}", "claude")
    run = review_head(repo, anvil.ModelConfig(spec, api_key_env="LAB"))
    assert "[MASKED" in run.to_json()
    assert LAB_KEY[-12:] not in run.to_json() + read_store_text(repo.root / ".anvil")
