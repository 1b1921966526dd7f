"""Secrets reach no request, store or output, and ordinary code is not masked."""

import base64
import json
import random
import sqlite3
import zlib
from contextlib import closing

import pytest

import anvil
from anvil.engine.masking import MASK, MASK_PATTERN
from tests.support.model_server import ToolCallReply, build_verdicts, make_reviewer_script
from tests.support.repos import build_new_files_diff
from tests.support.samples import MODEL

RANDOM_BASE64 = base64.b64encode(random.Random(7).randbytes(600)).decode()
RANDOM_ALPHANUMERIC = "".join(filter(str.isalnum, RANDOM_BASE64))
BEGIN, END = (f"-----{edge} RSA " + "PRIVATE KEY-----" for edge in ("BEGIN", "END"))
BODY = [RANDOM_BASE64[:64], RANDOM_BASE64[64:128], RANDOM_BASE64[128:150] + "=="]


def render_bundle(text, path="app.py"):
    """The bundle's text, without the numbers of its masks."""
    return MASK_PATTERN.sub(MASK, anvil.plan(input=build_new_files_diff({path: text})).bundles[0].text)


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ('client = make("{}")', "AKIA" + RANDOM_ALPHANUMERIC[:16].upper()),
        ("# see {}", "ghp" + "_" + RANDOM_ALPHANUMERIC[:36]),
        ("use({!r})", "sk-" + "ant-api03-" + RANDOM_ALPHANUMERIC[:40]),
        ("use({!r})", "sk-" + RANDOM_ALPHANUMERIC[:48]),
        ("hook = '{}'", "xoxb" + "-1234567890-" + RANDOM_ALPHANUMERIC[:24]),
        (
            "jwt({!r})",
            f"eyJ{RANDOM_ALPHANUMERIC[:20]}.eyJ{RANDOM_ALPHANUMERIC[20:50]}.{RANDOM_ALPHANUMERIC[50:80]}",
        ),
        ('DB_PASSWORD = "{}"', "hunter2"),
        ('password: str = "{}"', "correct horse battery"),
        ('connect(host, password="{}")', "s3cr3t!pw"),
        ('{{"client_secret": "{}"}}', RANDOM_ALPHANUMERIC[:30]),
        ("aws_secret_access_key = {}", RANDOM_BASE64[:40]),
        ("  api_key: {}", RANDOM_ALPHANUMERIC[:32]),
        ("export SERVICE_TOKEN={}", RANDOM_ALPHANUMERIC[:32]),
        ("POSTGRES_PASSWORD={}", "letmeinplease"),
        ('url = "postgres://app:{}@db/prod"', "pa55w0rd"),
        ('dsn = "Server=db;Password={};Port=1"', "pa55w0rd9"),
        ('headers = {{"Authorization": "Bearer {}"}}', RANDOM_ALPHANUMERIC[:40]),
        ('os.environ["API_KEY"] = "{}"', RANDOM_ALPHANUMERIC[:24]),
        ('key = os.getenv("API_KEY", "{}")', RANDOM_ALPHANUMERIC[:24]),
        ("<password>{}</password>", "hunter2"),
        ('var password string = "{}"', "hunter2"),
        ('DB_PASSWORD: Final[str] = "{}"', "hunter2"),
        ("password: {}", "SuperSecret123"),
        ('STRIPE_KEY = "{}"', RANDOM_ALPHANUMERIC[:24]),
        ("const apiKey = `{}`", RANDOM_ALPHANUMERIC[:24]),
        ('const key = process.env.API_KEY || "{}"', RANDOM_ALPHANUMERIC[:24]),
        ("ENV DB_PASSWORD {}", RANDOM_ALPHANUMERIC[:24]),
        ("API_KEY=${{API_KEY:-{}}}", RANDOM_ALPHANUMERIC[:24]),
        ('password = SecretStr("{}")', RANDOM_ALPHANUMERIC[:24]),
        ('#define API_TOKEN "{}"', RANDOM_ALPHANUMERIC[:24]),
    ],
)
def test_a_secret_value_is_masked_in_place(line, secret):
    assert f"2 +{line.format('[MASKED]')}\n3 +after = 2" in render_bundle(
        f"before = 1\n{line.format(secret)}\nafter = 2"
    )


@pytest.mark.parametrize(
    "line",
    [
        'password = request.form["password"]',
        "password = args.password2",
        "token = next_token",
        'token = "identifier"',
        'PASSWORD_FIELD = "password"',
        'secret = os.environ["APP_SECRET"]',
        'password: "${DB_PASSWORD}"',
        "token: ${{ secrets.GITHUB_TOKEN }}",
        '"password": "Enter your password"',
        'url = f"postgres://{user}:{password}@{host}"',
        "def login(password: str, token: bytes32) -> None:",
        "connect(password=password, api_key=api_key)",
        'tokenRefs = {"token": "color/blue-500"}',
        "checksum = '" + "9f86d081884c7d659a2feaa0c55ad015" * 2 + "'",
        f'if pem.startswith("{BEGIN}"): parseEncodedPrivateKeyFromTheGivenText(pem)',
        "task-management-and-reporting-service = 1",
        """query("select 1 where password='" + given + "'")""",
        """query(f"select 1 where password='{user.given}'")""",
        'log("password=" + password + "&x")',
        "private_key: Ed25519PrivateKey = load()",
        "secret: Uint8Array;",
        "token = base64EncodedToken",
        "password = password1",
        "PWD=/home/user/app",
        "get('http://localhost:3000?email=a@b.c')",
        "uses: actions/create-github-app-token@" + "5d869da34e18e7287c1d" * 2,
        f'cache_key = "{RANDOM_ALPHANUMERIC[:24]}"',
    ],
)
def test_ordinary_code_is_not_masked(line):
    assert f"1 +{line}\n" in render_bundle(line)


@pytest.mark.parametrize(
    "layout",
    [
        "\n".join([f'KEY = """{BEGIN}', *BODY, f'{END}"""']),
        f'KEY = "{BEGIN}\\n' + "\\n".join(BODY) + f'\\n{END}"',
        "\n".join(f'    "{part}\\n" +' for part in (BEGIN, *BODY, END)),
        "\n".join([*BODY, END]),
    ],
    ids=["block", "escaped", "concatenated", "tail"],
)
def test_a_private_key_is_masked_and_its_lines_are_kept(layout):
    text = render_bundle(f"{layout}\nlast = 1")
    assert not any(part[2:18] in text for part in BODY)
    assert f"{layout.count(chr(10)) + 2} +last = 1" in text


@pytest.mark.parametrize("layout", ["- name: DB_PASSWORD\n  value: {}", 'const apiKey =\n  "{}";'])
def test_a_secret_on_the_line_after_its_name_is_masked(layout):
    assert layout.format("[MASKED]").replace("\n", "\n2 +") in render_bundle(
        layout.format(RANDOM_ALPHANUMERIC[:24])
    )


def test_a_password_that_is_also_a_directory_name_changes_no_path():
    files = {"db.yml": 'password: "shop-backend"', "shop-backend/a.py": "a = 1", "shop-backend/b.py": "b = 1"}
    finding = {"path": "shop-backend/a.py", "quote": "a = 1", "severity": "low", "message": "Unused."}
    run = anvil.submit(input=build_new_files_diff(files), findings=[finding], exclude="shop-backend/b.py")
    assert [c.path for c in run.candidates if c.outcome == "reviewed"] == ["db.yml", "shop-backend/a.py"]
    assert (run.findings[0].path, run.findings[0].anchor.tier) == ("shop-backend/a.py", "recomputed-unique")


def test_no_secret_reaches_a_request_the_store_or_the_output(server, repo, cli):
    key, reused = "ghp" + "_" + RANDOM_ALPHANUMERIC[:36], RANDOM_ALPHANUMERIC[40:64]
    secret_files = {".env": "WORDS=quiet-words-one\n", "keys/id_rsa": "quiet-words-two\n"}
    renamed = "quiet-words-three\n" + "padding line\n" * 9
    repo.commit(
        {"deploy/prod.env": renamed, "old.py": f"client({key!r})\n", "ci/.netrc": "quiet-words-four\n"}
    )
    code = f'API_KEY = "{reused}"\nsend("{reused}")\nclient({key!r})\n'
    repo.commit(
        secret_files | {"deploy/prod.env": None, "notes.txt": renamed + "quiet-words-five\n", "app.py": code}
    )
    calls = [ToolCallReply("read", {"path": path}) for path in ("ci/.netrc", "notes.txt", "old.py")]
    calls.append(ToolCallReply("search", {"text": "quiet-"}))
    masked_line = anvil.plan("HEAD", repo=repo.root).subject.documents["app.py"].rows[2].text
    finding = {"path": "app.py", "quote": masked_line, "severity": "high", "message": "A key."}
    replies = iter([*calls, {"findings": [finding]}])
    server.script = lambda request: build_verdicts(request) if request.is_verifier else next(replies)

    result = cli("review", "HEAD", "--repo", repo, "--model", MODEL, "--format", "json")

    assert result.json["findings"][0]["anchor"]["start"] == 3
    assert {c["path"] for c in result.json["candidates"] if c["reason"] == "secret"} == {
        *secret_files,
        "notes.txt",
    }
    with closing(sqlite3.connect(repo.root / ".anvil/store.sqlite")) as store:
        stored = [zlib.decompress(body).decode() for (body,) in store.execute("SELECT body FROM runs")]
        stored += [body for (body,) in store.execute("SELECT body FROM replies")]
    all_output = "\n".join([result.out, *stored, *(json.dumps(request.body) for request in server.requests)])
    assert "1 client('[MASKED]')" in MASK_PATTERN.sub(MASK, all_output)
    assert [secret for secret in (key, reused, "quiet-words") if secret in all_output] == []


def test_a_submitted_finding_that_quotes_a_secret_anchors_and_is_masked():
    line = f"client('ghp{'_'}{RANDOM_ALPHANUMERIC[:36]}')"
    finding = {"path": "app.py", "quote": line, "severity": "high", "message": f"Remove {line}"}
    run = anvil.submit(input=build_new_files_diff({"app.py": line}), findings=[finding])
    assert run.findings[0].anchor.anchored and RANDOM_ALPHANUMERIC[:36] not in run.model_dump_json()


def test_a_secret_is_masked_in_a_finding_that_repeats_only_its_value():
    finding = {
        "path": "app.py",
        "quote": f'"{RANDOM_ALPHANUMERIC[:20]}"',
        "severity": "high",
        "message": f"{RANDOM_ALPHANUMERIC[:20]} leaks.",
    }
    run = anvil.submit(
        input=build_new_files_diff({"app.py": f'password = "{RANDOM_ALPHANUMERIC[:20]}"'}), findings=[finding]
    )
    assert MASK_PATTERN.sub(MASK, run.findings[0].message) == "[MASKED] leaks."
    assert RANDOM_ALPHANUMERIC[:20] not in run.model_dump_json()


def test_a_long_chain_of_assignments_is_masked_as_one_value():
    assert "1 +token=[MASKED]\n" in render_bundle("token=" * 5000)


def test_the_variants_of_an_environment_file_are_secret_and_its_example_is_not():
    files = dict.fromkeys([".env-prod", ".env_local", ".env.test", ".env-example"], "A=b")
    assert anvil.plan(input=build_new_files_diff(files)).bundles[0].paths == [".env-example"]


@pytest.mark.parametrize(
    "line",
    [
        "from app.secret_values import MAX_INSPECTED_CHARS, is_random",
        "from app.tokens import MAX_TOKEN_AGE, a",
    ],
)
def test_a_quote_that_looks_like_a_secret_outside_its_file_anchors(server, line):
    diff = f"--- /dev/null\n+++ b/a.py\n@@ -0,0 +1 @@\n+{line}\n"
    finding = {"path": "a.py", "quote": line, "severity": "high", "message": "The import is circular."}
    server.script = make_reviewer_script(finding)
    runs = (
        anvil.review(input=diff, model="openai-chat:scripted"),
        anvil.submit(input=diff, findings=[finding]),
    )
    assert [(run.findings[0].quote, run.findings[0].anchor.start) for run in runs] == [(line, 1)] * 2
