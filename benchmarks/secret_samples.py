"""Generated secrets, and the syntaxes that hold them, each with its own escaping."""

import base64
import json
import re
import shlex
import string
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape

import anvil
from anvil.engine.masking import MASK_PATTERN

ALPHANUMERIC = string.ascii_letters + string.digits
WORDS = re.findall(
    "[a-z]+",
    r"acorn|basket|canyon|dolphin|ember|falcon|glacier|harbor|island|jungle|kettle|lantern|monkey|nectar"
    r"|orchid|pepper|quartz|ribbon|saddle|timber|umbrella|velvet|walnut|yonder|zephyr|compass|turkey"
    r"|anchor|blanket|cobalt|drizzle|eagle|fossil|gravel|hollow|ivory|jigsaw|kernel|lobster|meadow|noodle"
    r"|oyster|pickle",
)
NAMES = ("DB_PASSWORD", "SECRET_KEY", "API_KEY", "CLIENT_SECRET", "AUTH_TOKEN", "PASSWORD", "SMTP_PASS")
MIN_VISIBLE_CHARS = 4


def generate_text(random: Random, alphabet: str, shortest: int, longest: int) -> str:
    return "".join(random.choices(alphabet, k=random.randint(shortest, longest)))


def generate_passphrase(random: Random) -> str:
    words = [word.title() for word in WORDS] if random.random() < 0.3 else WORDS
    return random.choice("-- ._").join(random.sample(words, random.randint(4, 6)))


def generate_vendor_token(random: Random) -> str:
    prefix = random.choice(["ghp_", "glpat-", "sk-proj-", "sk_live_", "xoxb-", "hf_", "npm_", "AIza"])
    return prefix + generate_text(random, ALPHANUMERIC, 35, 48)


GENERATORS: dict[str, Callable[[Random], str]] = {
    "django": lambda r: generate_text(r, string.ascii_lowercase + string.digits + "!@#$%^&*(-_=+)", 50, 50),
    "symbols": lambda r: generate_text(r, ALPHANUMERIC + string.punctuation, 12, 32),
    "common symbols": lambda r: generate_text(r, ALPHANUMERIC + "!@#$%^&*", 12, 24),
    "alphanumeric": lambda r: generate_text(r, ALPHANUMERIC, 8, 64),
    "hex": lambda r: r.randbytes(r.choice([8, 16, 20, 32])).hex(),
    "base64": lambda r: base64.b64encode(r.randbytes(r.choice([12, 16, 24, 32, 64]))).decode(),
    "passphrase": generate_passphrase,
    "vendor": generate_vendor_token,
}


def quote_single(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"


def quote_sql(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def quote_yaml(value: str) -> str:
    return value if value[0].isalnum() and not value.endswith(":") else quote_sql(value)


def quote_env(value: str) -> str:
    return json.dumps(value) if value[0] in "\"'`#" else value


ENCODERS: dict[str, Callable[[str], str]] = {
    "double": json.dumps,
    "single": quote_single,
    "sql": quote_sql,
    "yaml": quote_yaml,
    "env": quote_env,
    "shell": shlex.quote,
    "xml": lambda value: escape(value, {'"': "&quot;"}),
    "url": lambda value: quote(value, safe="/+=!$&*()@#?^:,;"),
    "query": lambda value: quote(value, safe=""),
    "connection": lambda value: json.dumps(quote_sql(value) if re.search("[;'\"]", value) else value)[1:-1],
    "dsn": lambda value: json.dumps(value.replace(" ", "-"))[1:-1],
    "login": lambda value: shlex.quote(f"deploy:{value}"),
}
# For each syntax: a path, then templates. `<encoder>` is the value, and NAME, name and camelName its name.
SYNTAXES = {
    "Python": ("app.py", "NAME = <single>", "connect(name=<double>)", 'x = os.getenv("NAME", <double>)'),
    "JS/TS": (
        "app.ts",
        "const camelName: string = <single>;",
        "  camelName: <double>,",
        "x = env.NAME || <double>;",
    ),
    "Go": (
        "app.go",
        "camelName := <double>",
        "const camelName string = <double>",
        'os.Setenv("NAME", <double>)',
    ),
    "Java": ("App.java", "static final String NAME = <double>;", "source.setPassword(<double>);"),
    "C#": (
        "App.cs",
        "const string camelName = <double>;",
        "public string camelName { get; set; } = <double>;",
    ),
    "PHP": ("app.php", "define('NAME', <single>);", "$camelName = <single>;", "  'name' => <single>,"),
    "Ruby": ("app.rb", "NAME = <single>.freeze", "  :name => <single>,", "ENV.fetch('NAME', <single>)"),
    "Rust": ("app.rs", "const NAME: &str = <double>;", "let name = String::from(<double>);"),
    "Shell export": ("run.sh", "export NAME=<shell>", "NAME=<shell> ./deploy"),
    "Shell flags": (
        "run.sh",
        "login --password <shell> -v",
        "login --api-key=<shell>",
        "mysql -u app -p<shell>",
    ),
    ".env": (".env.example", "NAME=<env>", "NAME=<double>"),
    "YAML": ("compose.yml", "  NAME: <yaml>", "  name: <double>", "  name: <yaml> # rotated"),
    "Kubernetes": ("pod.yaml", "  - name: NAME\n    value: <yaml>", "  - name: NAME\n    value: <double>"),
    "JSON": ("app.json", '  "camelName": <double>,', '{"name": <double>, "port": 1}'),
    "TOML": ("app.toml", "name = <double>"),
    "INI": ("app.ini", "name = <env>", "name=<env>"),
    "Properties": ("app.properties", "spring.datasource.password=<env>", "app.name: <env>"),
    "XML": (
        "app.xml",
        "<password><xml></password>",
        '<add key="camelName" value="<xml>" />',
        '<db name="<xml>"/>',
    ),
    "HCL": ("main.tf", "  name = <double>", 'variable "name" {\n  default = <double>'),
    "Dockerfile": ("Dockerfile", "ENV NAME <env>", "ENV NAME=<double>", "ARG NAME=<shell>"),
    "SQL": ("init.sql", "CREATE ROLE bob PASSWORD <sql>;", "CREATE USER bob IDENTIFIED BY <sql>;"),
    "URLs": (
        "app.py",
        'url = "postgres://app:<url>@db/prod"',
        'get("https://example.com/?name=<query>&a=1")',
    ),
    "Connection strings": ("App.cs", 'Open("Server=db;User Id=app;Password=<connection>;Pooling=true");'),
    "HTTP headers": ("api.http", "Authorization: Bearer <query>", "X-Api-Key: <query>"),
    "curl": (
        "run.sh",
        "curl -u <login> https://example.com",
        'curl -H "X-Api-Key: <query>" https://example.com',
    ),
    "Defaults": (
        "app.py",
        "name: str = Field(default=<double>)",
        "name = os.environ.get('DB', <single>)",
        'parser.add_argument("--password", type=str, default=<double>)',
    ),
    "Wrappers": ("app.go", "var jwtKey = []byte(<double>)", "const camelName = Buffer.from(<single>);"),
    "Terraform variables": (
        "main.tf",
        'variable "name" {\n  type = string\n  sensitive = true\n  default = <double>\n}',
    ),
    "R": ("app.R", "name <- <double>"),
    "Short names": ("app.js", "db_pw = <double>", "const pw = <single>;", "  pass: <double>,"),
    "Short names in INI": ("app.ini", "pass = <env>", "pw=<env>"),
    "Login calls": (
        "app.py",
        'smtp.login("bob@example.com", <double>)',
        'get(url, auth=("admin", <single>))',
        "jwt.sign({ id: 1, admin: true }, <double>)",
    ),
    "Connect calls": (
        "app.php",
        'DriverManager.getConnection(url, "root", <double>);',
        'new PDO($dsn, "root", <single>);',
        'mysqli_connect("localhost", "root", <single>, "db");',
    ),
    "DSNs": ("app.go", 'dsn := "root:<dsn>@tcp(db:3306)/app"'),
    "Commands": ("run.sh", "docker login -u bob -p <shell>", "ConvertTo-SecureString <sql> -AsPlainText"),
    "Pipes": ("run.sh", "echo <login> | chpasswd", "echo <shell> | docker login -u bob --password-stdin"),
    "Kotlin map": ("App.kt", 'val properties = mapOf("user" to "app", "password" to <double>)'),
    "Elixir config": ("prod.exs", 'config :app, Repo, username: "app", password: <double>'),
    "Clojure map": ("db.clj", '(def db {:user "app" :password <double>})'),
    "Swift keychain": ("Login.swift", 'keychain.set(<double>, forKey: "password")'),
    "Objective-C": (
        "Login.m",
        '[NSURLCredential credentialWithUser:@"app" password:@<double> persistence:0];',
    ),
    "Arduino": ("wifi.ino", 'WiFi.begin("office", <double>);'),
    "Playwright": ("login.spec.ts", "await page.getByLabel('Password').fill(<single>);"),
    "Django user": ("seed.py", 'User.objects.create_superuser("admin", "admin@example.com", <double>)'),
    "Spring Security": ("Users.java", 'User.withUsername("app").password(encoder.encode(<double>)).build();'),
    "bcrypt": ("seed.js", "const hashed = await bcrypt.hash(<single>, 10);"),
    "kubectl": ("run.sh", "kubectl create secret generic db --from-literal=password=<shell>"),
    "OpenSSL": ("run.sh", "openssl pkcs12 -export -in app.pem -passout pass:<shell>"),
    "htpasswd": ("run.sh", "htpasswd -b /etc/nginx/users admin <shell>"),
    "ldapsearch": ("run.sh", "ldapsearch -x -D cn=admin,dc=example -w <shell>"),
    "AWS CLI": ("run.sh", "aws configure set aws_secret_access_key <shell>"),
}

# No pattern was written or adjusted for these, so they estimate the leak rate in an unforeseen syntax.
# Replace any of them that is used in tuning.
UNTUNED_SYNTAXES = {
    "Paramiko": ("deploy.py", 'client.connect("build.internal", 22, "ci", <double>)'),
    "Firebase": ("auth.ts", "await signInWithEmailAndPassword(auth, 'qa@example.com', <single>);"),
    "RabbitMQ": ("setup.sh", "rabbitmqctl add_user worker <shell>"),
    "MQTT": ("sensor.py", 'client.username_pw_set("sensor", <double>)'),
    "Java KeyStore": ("Tls.java", "store.load(stream, <double>.toCharArray());"),
    "Selenium": ("test_ui.py", 'driver.find_element(By.ID, "pwd").send_keys(<double>)'),
    "Go SSH": ("ssh.go", "Auth: []ssh.AuthMethod{ssh.Password(<double>)},"),
    "Sequelize": ("db.js", "const db = new Sequelize('shop', 'shop_rw', <single>, { dialect: 'mysql' });"),
    "Fernet": ("vault.py", "box = Fernet(b<double>)"),
    "Express cookies": ("server.js", "app.use(cookieParser(<single>));"),
    "NetworkManager": ("wifi.sh", "nmcli device wifi connect office password <shell>"),
    "zip": ("backup.sh", "zip -r -P <shell> backup.zip data"),
    "Windows net use": ("mount.ps1", "net use Z: //files/team /user:backup <sql>"),
    "SQL insert": ("seed.sql", "INSERT INTO accounts VALUES (1, 'ops@example.com', <sql>);"),
    "Erlang": ("db.erl", '{ok, C} = epgsql:connect("localhost", "shop", <double>, []),'),
}


class Sample(NamedTuple):
    kind: str
    text: str
    public_text: str
    """`text` without the value."""
    encoded_value: str


def generate_sample(random: Random, templates: list[str]) -> Sample:
    kind, name = random.choice(list(GENERATORS)), random.choice(NAMES)
    first_word, *other_words = name.lower().split("_")
    spellings = {
        "NAME": name,
        "name": name.lower(),
        "camelName": first_word + "".join(map(str.title, other_words)),
    }
    template = re.sub(
        r"\b(?:NAME|camelName|(?<!- )name)\b", lambda match: spellings[match[0]], random.choice(templates)
    )
    before, encoder, after = re.split(f"<({'|'.join(ENCODERS)})>", template)
    value = ENCODERS[encoder](GENERATORS[kind](random))
    return Sample(kind, before + value + after, f"{before}'deploy:\"{after}", value)


def is_leaked(sample: Sample, masked_text: str) -> bool:
    """Whether `MIN_VISIBLE_CHARS` consecutive characters of the value are visible."""
    value = sample.encoded_value.removeprefix("'").removeprefix("deploy:").strip("'\"")
    fragments = (
        value[index : index + MIN_VISIBLE_CHARS] for index in range(len(value) - MIN_VISIBLE_CHARS + 1)
    )
    visible_text = MASK_PATTERN.sub("\0", masked_text)
    return any(fragment in visible_text and fragment not in sample.public_text for fragment in fragments)


def find_leaks(syntax: str, sample_count: int, seed: int) -> Iterator[tuple[Sample, str]]:
    """Each leaked sample and its masked text. A sample is one file's added, removed or context lines."""
    path, *templates = (SYNTAXES | UNTUNED_SYNTAXES)[syntax]
    random = Random(f"{syntax} {seed}")
    samples = [generate_sample(random, templates) for _ in range(sample_count)]
    patches = []
    for index, sample in enumerate(samples):
        marker, lines = "+- "[index % 3], sample.text.split("\n")
        old_count, new_count = len(lines) * (marker != "+"), len(lines) * (marker != "-") + 1
        patches += [f"--- a/{index}/{path}", f"+++ b/{index}/{path}", f"@@ -1,{old_count} +1,{new_count} @@"]
        patches += [*(marker + line for line in lines), "+end"]
    documents = anvil.plan(input="\n".join(patches) + "\n").subject.documents
    for index, sample in enumerate(samples):
        if is_leaked(sample, masked_text := documents[f"{index}/{path}"].text):
            yield sample, masked_text
