"""Masking hides secrets and no change, and a long line is reviewed in full."""

import difflib
import re

import pytest

import anvil
from anvil.engine.masking import MASK, MASK_PATTERN, mask_secrets
from anvil.packs import READ, SEARCH
from benchmarks.secret_samples import SYNTAXES, find_leaks
from tests.support.repos import build_new_files_diff


def make_diff(path, old_text, new_text):
    lines = difflib.unified_diff(
        old_text.split("\n"), new_text.split("\n"), f"a/{path}", f"b/{path}", lineterm=""
    )
    return "\n".join(lines) + "\n"


def get_masked_text(diff, path):
    return anvil.plan(input=diff).subject.documents[path].text


def make_finding(path, quote):
    return {"path": path, "quote": quote, "severity": "high", "message": "A defect."}


@pytest.mark.parametrize("secret", ["8f$(k2@x!m9#qw)z^1&p", "S3cr3t!Pass", "Summer!Winter", "xK9&mP2/vL8q"])
@pytest.mark.parametrize(
    ("path", "template"),
    [
        ("settings.py", "SECRET_KEY = '{}'"),
        ("config.php", "define('DB_PASSWORD', '{}');"),
        ("pod.yaml", "- name: DB_PASSWORD\n  value: {}"),
        ("secret.yaml", "password: |\n  {}"),
        ("app.properties", "spring.datasource.password={}"),
        ("compose.yml", "POSTGRES_PASSWORD: {}"),
        ("init.sql", "CREATE ROLE bob PASSWORD '{}';"),
        ("Dockerfile", "ENV DB_PASSWORD {}"),
        ("db.py", 'url = "postgres://app:{}@db/prod"'),
        ("run.py", """run('login password="{}"')"""),
        ("main.tf", 'variable "db_password" {{\n  type = string\n  default = "{}"\n}}'),
        ("db.go", 'dsn := "root:{}@tcp(db:3306)/app"'),
        ("run.sh", "docker login -u bob -p '{}' registry"),
        ("run.sh", "echo 'root:{}' | chpasswd"),
        ("mail.py", 'smtp.login(\n    "bob@example.com",\n    "{}",\n)'),
        ("Db.java", 'DriverManager.getConnection(getUrl(a, b), "root", "{}");'),
        ("settings.py", 'db_pw: str = Field(min_length=8, default="{}")'),
    ],
)
def test_exactly_the_value_is_masked(path, template, secret):
    masked_text = get_masked_text(build_new_files_diff({path: template.format(secret)}), path)
    assert MASK_PATTERN.sub(MASK, masked_text) == template.format(MASK)


@pytest.mark.parametrize("secret", ["q7#Lm2!xV9@rT4", "8f$k2@x!m9#qw4z^1&p", "xK9mP2vL8qRt"])
@pytest.mark.parametrize(
    "template",
    [
        'vault.unlock_with_password(user, 3, "{}")',
        'if "{}" == form.password:',
        'client = connect(\n    "db.internal",\n    "{}",\n)',
    ],
)
def test_a_generated_password_near_a_credential_word_is_masked(template, secret):
    masked_text = get_masked_text(build_new_files_diff({"a.py": template.format(secret)}), "a.py")
    assert MASK_PATTERN.sub(MASK, masked_text) == template.format(MASK)


@pytest.mark.parametrize("secret", ["q7#Lm2!xV9@rT4", "xK9mP2vL8qRtW4zJ"])
@pytest.mark.parametrize(
    ("path", "template"),
    [("a.py", 'device.start(3, "{}")'), ("a.rb", "rows = [['a', '{}']]"), ("run.sh", "provision -z '{}' eu")],
)
def test_a_generated_password_is_masked_without_context(path, template, secret):
    masked_text = get_masked_text(build_new_files_diff({path: template.format(secret)}), path)
    assert MASK_PATTERN.sub(MASK, masked_text) == template.format(MASK)


@pytest.mark.parametrize(
    "secret", ["9f86d081884c7d65", "gravel-otter-plume-cactus", "q2+Jx/8LmZw0Rk5vTt9Yhg=="]
)
@pytest.mark.parametrize(
    ("path", "template", "neutral_template"),
    [
        ("a.js", "bcrypt.hash('{}', 10)", "cache.load('{}', 10)"),
        ("a.py", 'seed(\n    "bob@example.com",\n    "{}",\n)', 'seed(\n    "eu",\n    "{}",\n)'),
        ("run.sh", "htpasswd -b users bob {}", "git checkout -b {}"),
    ],
)
def test_a_less_random_value_is_masked_only_in_a_credential_context(path, template, neutral_template, secret):
    masked_text = get_masked_text(build_new_files_diff({path: template.format(secret)}), path)
    assert MASK_PATTERN.sub(MASK, masked_text) == template.format(MASK)
    neutral_text = neutral_template.format(secret)
    assert get_masked_text(build_new_files_diff({path: neutral_text}), path) == neutral_text


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_generated_secrets_do_not_leak(syntax):
    assert list(find_leaks(syntax, sample_count=90, seed=1)) == []


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("rules.php", "'password' => 'required|min:12',"),
        ("rules.php", "'password' => 'nullable',"),
        ("rules.php", "'api_key' => 'sometimes|string|size:32',"),
        ("auth.ts", "class ApiKeyProvider extends BaseA2AAuthProvider {"),
        ("auth.ts", "class SecretStore extends AbstractP2PStorageClient {"),
        ("auth.go", 'req.Header.Set("Authorization", "Bearer "+apiKey)'),
        ("auth.go", "closeTag := glm46ArgKeyCloseTag"),
        ("auth.js", "fetch(url, { credentials: 'same-origin' })"),
        ("auth.py", 'fields = ["password", "username"]'),
        ("auth.py", "if password==other_value:"),
        ("i18n/nl.json", '"password": "Wachtwoord",'),
        ("ci.yml", "password: ${{ secrets.DATABASE }}"),
        ("ci.yml", "id-token: write"),
        ("package.json", '"registry-auth-token": "^5.1.1",'),
        ("run.sh", 'login --password "$DB_PASSWORD"'),
        ("run.sh", "PASSWORD=$(cat /run/secrets/db)"),
        ("run.sh", "docker run -u 1000:1000 app"),
        ("fr.json", '"password": "Mot de passe",'),
        ("de.json", '"password": "Kennwort",'),
        ("labels.json", '"password": "Palavra passe",'),
        ("page.js", 'const password = "#login-password";'),
        ("page.js", 'const password = "input[name=password]";'),
        ("gcp.py", 'secret = "projects/123/secrets/db/versions/1"'),
        ("auth.py", 'login(page, "admin")'),
        ("auth.py", 'password = os.getenv("DB_PASSWORD")'),
        ("auth.py", r'check(password, r"^(?=.*[A-Z])\w{8,}$")'),
        ("auth.py", 'log(password_age, "%Y-%m-%dT%H:%M:%SZ")'),
        ("auth.py", 'connect(request_id="xK9mP2vL8qRt")'),
        ("auth.py", 'connect("9fceb02d0ae598e95dc970b74767f19372d61af8")'),
        ("auth.py", 'encrypt(data, "AES/GCM/NoPadding", "HmacSHA256")'),
        ("a.go", 'model.Register("GLM4MoeLite", "Lfm3ForCausalLM", "GetToDbIdFromOptCtx")'),
        ("a.py", 'load(video_id="xK9mP2vL8qRtW4zJ", data="q2Jx8LmZw0Rk5vTt9Yhg")'),
        ("a.c", r'snprintf(buffer, 5, "\\x%02hhX", "PFX%05d%06d");'),
        ("a.ts", "auth.translate('user_login_failed_title', 'should unlock one property')"),
        ("run.sh", "openssl ecparam -name prime256v1 -genkey -out auth.key"),
        ("auth.ts", "const verifier = randomBytes(64).toString('base64url');"),
        ("modules.txt", "example.com/token v1.1.0/go.mod h1:q2Jx8LmZw0Rk5vTt9YhgxK9mP2vL8qRtW4zJa7Bc3De="),
        ("page.html", '<p title="A&#x0A;B">'),
        ("health.md", "Pass `app.ReplaceChecks()` to the constructor."),
    ],
)
def test_identifiers_rules_and_references_are_kept(path, line):
    assert get_masked_text(build_new_files_diff({path: line}), path) == line


@pytest.mark.parametrize("template", ['password = "{}"', "- name: DB_PASSWORD\n  value: {}"])
def test_a_changed_secret_has_a_different_mask(template):
    diff = make_diff("pod.yaml", template.format("hunter2"), template.format("hunter3"))
    old_mask, new_mask = MASK_PATTERN.findall(get_masked_text(diff, "pod.yaml"))
    assert old_mask != new_mask


def test_masks_are_equal_exactly_where_values_are_equal():
    values = {"a.py": "hunter2", "b.py": "hunter3", "c.py": "hunter2"}
    diff = build_new_files_diff({path: f'password = "{value}"' for path, value in values.items()})
    first, second, third = (get_masked_text(diff, path) for path in values)
    assert first == third != second


def test_a_mask_is_independent_of_its_value():
    texts = {
        get_masked_text(build_new_files_diff({"a.py": f'password = "hunter{n}"'}), "a.py") for n in range(5)
    }
    assert len(texts) == 1


def test_a_new_secret_leaves_the_masks_of_other_files_unchanged():
    files = {"a.py": "x = 1", "b.py": 'password = "hunter2"'}
    edited_files = files | {"a.py": 'password = "hunter3"'}
    assert get_masked_text(build_new_files_diff(files), "b.py") == get_masked_text(
        build_new_files_diff(edited_files), "b.py"
    )


def test_the_evidence_tools_show_the_masks_of_the_diff(repo):
    head = 'password: "first-one1"\n' + "x: 1\n" * 9
    repo.commit({"app.yml": head + "db_password: oldword\n"})
    repo.commit({"app.yml": head + "db_password: newword\n"})
    subject = anvil.plan("HEAD", repo=repo.root).subject
    lines = READ.run(subject, {"path": "app.yml"}).items
    assert f"11 {subject.documents['app.yml'].rows[-1].text}" == lines[10]
    assert len(set(MASK_PATTERN.findall("\n".join(lines)))) == 2


def test_masking_is_idempotent():
    masked_text = mask_secrets('password = "hunter2"\nurl = "db://app:hunter3@host"\nPASSWORD=hunter44')
    assert len(set(MASK_PATTERN.findall(masked_text))) == 3
    assert mask_secrets(masked_text) == masked_text


def test_an_unnumbered_mask_in_stored_input_still_anchors():
    line = 'password = "[MASKED]"'
    run = anvil.submit(
        input=build_new_files_diff({"a.py": f"x = 1\n{line}"}), findings=[make_finding("a.py", line)]
    )
    assert run.findings[0].anchor.start == 2


@pytest.mark.parametrize("statement", ["call{}(x);", "value{} ", "x{}"])
def test_a_long_line_is_split_across_bundles_without_loss(statement):
    line = "".join(map(statement.format, range(70_000)))
    plan = anvil.plan(input=build_new_files_diff({"a.js": f"first\n{line}\nlast"}))
    assert max(len(bundle.text) for bundle in plan.bundles) <= plan.settings.bundle_chars
    segments = re.findall(r"(?m)^2 \+(.*)", "\n".join(bundle.text for bundle in plan.bundles))
    assert "".join(segments) == line


def test_a_quote_from_any_part_of_a_long_line_anchors_at_that_line():
    diff = build_new_files_diff({"a.js": "first\n" + "".join(f"call{n}(x);" for n in range(70_000))})
    texts = [candidate.text for candidate in anvil.plan(input=diff).candidates]
    findings = [make_finding("a.js", text[-40:].partition(";")[2]) for text in texts[1:]]
    run = anvil.submit(input=diff, findings=findings)
    assert len(texts) > 20
    assert {item.anchor.start for item in run.raised} == {2}


def test_search_shows_a_match_that_is_far_into_a_long_line():
    subject = anvil.plan(input=build_new_files_diff({"a.js": "pad();" * 500 + "target();"})).subject
    assert "target()" in SEARCH.run(subject, {"text": "target"}).render()
