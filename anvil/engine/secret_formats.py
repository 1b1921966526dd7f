"""Detects secrets by their format: vendor tokens, private keys, URLs and headers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from anvil.engine.rules import compile_linear_regex
from anvil.engine.secret_values import (
    MAX_INSPECTED_CHARS,
    has_random_run,
    is_identifier,
    is_literal_secret,
    is_random,
)


class Span(NamedTuple):
    """The offsets of a secret in a text."""

    start: int
    end: int
    name: str = ""
    """The variable that it is assigned to, if any."""


# Prefixes that no ordinary name has. At least 10 token characters follow.
_RESERVED_PREFIXES = (
    r"gh[pousr]_|github_pat_|glpat-|sk-(?:ant|proj|svcacct|admin|or|live|test)-|[sr]k_(?:live|test|prod)_"
    r"|whsec_|xox[abeoprs][-.]|xapp-\d-|AIza|ya29\.|GOCSPX-|pypi-AgE|AGE-SECRET-KEY-1|FLW(?:SEC|PUB)K[_-]"
    r"|do[opr]_v1_|shp(?:at|ca|pa|ss)_|sq0(?:atp|csp)-|xkeysib-|sntry[su]_|GR1348941|dt0c01\.|ops_eyJ"
    r"|gl(?:cbt|dt|ffct|ft|imt|agent|oas|ptt|rt|soat)-|pscale_(?:tkn|oauth|pw)_|sm_[aps]at_|HRKU-|PMAK-"
    r"|(?:duffel|shippo)_(?:live|test)_|bedrock-api-key-|s-s4t2|sha256~|dp\.(?:pt|st|sa|ct)\.|fio-u-"
)
# Prefixes that a name may have too. At least 20 token characters follow, and they must be random.
_AMBIGUOUS_PREFIXES = (
    r"(?:hf|npm|gsk|r8|lin_api|ntn|pnu|rdme|rubygems|sgp|sq[apu]|glsa|glc|fo1|fm[12][ar]?|api_org|tfp)_"
    r"|(?:sk|xai|pplx|pul|p8e|ico|tk-us|dnkey|tskey|nvapi|API|A3|NR[A-Z]{2}|v1\.0)-|(?i:clojars_)"
    r"|(?:SG|hv[bsr]|[ps]at)\.|LTAI|4b1d|AKCp|cmVmd|ATATT|ABSK|EZ[AT]K|EAA[ACM]|AQVN|dapi|SK|eyJrIjoi|ZXlK"
)
# Services whose tokens have no prefix, and are often assigned to a variable named after the service.
_VENDORS = (
    r"adafruit|adobe|airtable|algolia|alibaba|artifactory|asana|atlassian|beamer|bintray|bitbucket|bittrex"
    r"|cloudflare|codecov|cohere|coinbase|confluen|contentful|contribsys|datadog|discord|dropbox|drone_?ci"
    r"|etsy|facebook|fastly|finicity|finnhub|flickr|freshbooks|gitter|gocardless|heroku|hubspot|intercom"
    r"|jfrog|jira|kraken|kucoin|launchdarkly|linked[_-]?in|looker|mailchimp|mailgun|mapbox|mattermost"
    r"|meraki|message[_-]?bird|netlify|new[_-]?relic|nytimes|okta|plaid|private[_-]?ai|rapidapi|sendbird"
    r"|sendgrid|sentry|snyk|sonar|squarespace|stripe|sumo|telegr|travis|twilio|twitch|twitter|typeform"
    r"|xray|yandex|zendesk"
)
_TOKEN_TAIL = r"(?:[.+/=]*[\w-])*=*"
_TOKEN = (
    rf"\b(?:(?:{_RESERVED_PREFIXES})[\w+/.=-]{{10}}{_TOKEN_TAIL}"
    r"|(?:AKIA|ASIA|ABIA|ACCA|A3T[A-Z0-9])[A-Z0-9]{16}|eyJ[\w-]{8,}\.ey[\w-]{8,}\.[\w-]*"
    r"|hooks\.slack\.com/(?:services|workflows|triggers)/[\w+/]{24,}|webhook\.office\.com/webhookb2/[\w@/-]+"
    r"|discord(?:app)?\.com/api/webhooks/\d+/[\w-]+|\d{8,10}:AA[\w-]{30,}|\w+\.atlasv1\.[\w=-]+"
    r"|pat\w{14}\.[a-f0-9]{64}|\w+\dQ~[\w~.-]{31,}|\w+_\w+_mmk\b"
    r"|(?:hf|npm|gsk|api_org)_[A-Za-z0-9]{30,}|\d{15,16}[|%][\w-]{27,})"
)
_PATTERNS = frozendict(
    {
        "token": _TOKEN,
        "ambiguous": rf"\b(?:{_AMBIGUOUS_PREFIXES})[\w+/=-]{{20}}{_TOKEN_TAIL}",
        "vendor": rf"""(?i:{_VENDORS})[\w.-]*["']?[ \t]*[:=][ \t]*["']?[\w+/=.:%-]{{14,}}""",
        "url": r"""://[^\s/:@"']*:""",
        "header": r"""(?i:authorization["'\]]*[ \t]*[:=,][ \t]*["'`]?(?:bearer|basic|token|bot|apikey) +)""",
        "scheme": r"(?i:\b(?:bearer|basic) )[\w.~+/=-]{16,}",
        "user": r"""[ \t](?:-u[ \t]*|--(?:proxy-)?user[ =])["']?[\w.@$-]*:""",
        "option": r"\b(?:mysql\w*(?: +[^\s|;&]+){0,8}? -p|sshpass -p *|redis-cli(?: +[^\s|;&]+){0,6}? -a +)",
        # A line of a private key, in a hunk that begins below the BEGIN line.
        "body": r"""(?m:^[-+ ]?[ \t"']*(?:[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]{70})(?:\\n)?["',+ \r]*$)""",
    }
)
# One alternation of all the patterns exceeds the memory of RE2's DFA, and runs several times slower.
_SCAN_PATTERNS = [
    "|".join(_PATTERNS[name] for name in names.split())
    for names in ("token ambiguous", "vendor url header scheme user option body")
]
_NAMED_FORMAT = re.compile("|".join(f"(?P<{name}>{text})" for name, text in _PATTERNS.items()), re.ASCII)
_KEY_BLOCK = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?s:.*?)(?:-----END |\n@@ |\ndiff |$)"
_KEY_TAIL = r"""[A-Za-z0-9+/]{2,}={0,2}(?:\\[nr]|[-+\s"',])*\n[-+\s"']*-----END [A-Z0-9 ]*PRIVATE KEY"""
_KEY_LINE = re.compile(
    r"""\\[nr]|(?m:^\+)|([A-Za-z0-9+/]{32,}={0,2}"""
    r"""|[A-Za-z0-9+/]{2,}+={0,2}(?=(?:\\[nr]|[-+\s"',]){0,200}-----END ))"""
)
SHELL_WORD = re.compile(r"""(?:[^\s\\"'`]|\\(?!n(?:["']|[A-Z_]+=))[^\s"]|["'`](?=[^\s,;)\]}]))*+""")
"""An unquoted value. It ends at whitespace, or at the quote that closes an enclosing string."""
ESCAPED_APOSTROPHE = r"""''|'\\''|'"'"'"""
"""An apostrophe inside single quotes, as a shell, SQL and YAML write it."""
STRING_LITERAL = re.compile(
    r'(?:"""([^\n]{1,512}?)"""|\\"((?:[^"\\\n]|\\[^"])++)\\"|`([^`\n]++)`'
    r'|"((?:[^"\\\n]|\\.)++)"|"((?:[^"\n]|"")++)")(?![\w$%]|"\w)'
    rf"|(?:'((?:[^'\\\n]|\\.)++)'|'((?:[^'\n]|{ESCAPED_APOSTROPHE})++)')"
    r"""(?![\w'$%]|["\\]')"""
)
"""A quoted string. The last group that matches is its content."""
_STRING_REST = frozendict(
    {
        "'": re.compile(rf"(?:[^'\n]|{ESCAPED_APOSTROPHE})*+"),
        '"': re.compile(r'(?:[^"\\\n]|\\.)*+'),
        "`": re.compile(r"[^`\n]*"),
    }
)
_URL_QUOTE = re.compile(r"""(["'`])[\w+:-]*\Z""")
_URL_PASSWORD = re.compile(r"(\S+)@[\w\[${%]")


def find_formatted_secrets(text: str, ascii_text: bytes) -> Iterator[Span]:
    """`ascii_text` has one byte for each character of `text`, so RE2 need not convert offsets."""
    if "PRIVATE KEY" in text:
        yield from _find_private_keys(text)
    for pattern in _SCAN_PATTERNS:
        position = 0
        for hit in compile_linear_regex(pattern).finditer(ascii_text):
            start, end = hit.span()
            match = _NAMED_FORMAT.match(text, start, end) if end > position else None
            if match and (span := _extract_secret_span(text, match)):
                position = span.end
                yield span


def _extract_secret_span(text: str, match: re.Match[str]) -> Span | None:
    start, end = match.span()
    value = match[0][:MAX_INSPECTED_CHARS]
    match match.lastgroup:
        case "token":
            return Span(start, end)
        case "ambiguous":
            is_inside_base64 = text.endswith(("+", "/"), 0, start) and value[:12].isalnum()
            is_token = is_random(value) and not is_identifier(value) and not is_inside_base64
            return Span(start, end) if is_token else None
        case "vendor":
            token = re.split(r"""[:=][ \t]*["']?""", match[0], maxsplit=1)[1]
            value = token[:MAX_INSPECTED_CHARS]
            is_token = is_random(value) and not is_identifier(value) and not re.search("://|sha256:", value)
            return Span(end - len(token), end) if is_token else None
        case "scheme":
            return Span(start + value.index(" ") + 1, end) if has_random_run(value) else None
        case "body":
            body = re.search(r"(?:^\+(?=[\w+/]{64}(?:[\w+/]{6})?(?![\w+/])))?([A-Za-z0-9+/]{64,})", match[0])
            if body and has_random_run(value) and body[1] not in (body[1].lower(), body[1].upper()):
                return Span(start + body.start(1), start + body.end(1))
            return None
        case "url":
            return _find_url_password(text, start, end)
    # The value is an argument: either inside the quote that the match opened, or a word of its own.
    quotes = re.findall("[\"'`]", value) if match.lastgroup == "user" else []
    if match.lastgroup == "option" and text[end : end + 1] in _STRING_REST:
        quotes, end = [text[end]], end + 1
    if match.lastgroup == "header" and text[end : end + 1] in _STRING_REST:
        return None  # The string ends, and an expression supplies the value.
    argument = (_STRING_REST[quotes[-1]] if quotes else SHELL_WORD).match(text, end)
    if not argument or not is_literal_secret(argument[0]) or argument[0].startswith("//"):
        return None
    is_user_and_group = match.lastgroup == "user" and (
        re.fullmatch(r"\d{1,5}", argument[0]) or value.endswith(f" {argument[0]}:")
    )
    return None if is_user_and_group else Span(*argument.span())


def _find_url_password(text: str, start: int, end: int) -> Span | None:
    """The password after `://user:`. It extends to the last `@`, since it may contain `/` and `@`."""
    limit = end + 4 * MAX_INSPECTED_CHARS
    if quote := _URL_QUOTE.search(text, max(0, start - 32), start):
        rest = _STRING_REST[quote[1]].match(text, end, limit)
        limit = rest.end() if rest else limit
    if not (match := _URL_PASSWORD.match(text, end, limit)):
        return None
    is_port = re.match(r"(?:\d{2,5}|\$?\{\w+\})[/?#\"',]", match[1]) and not is_random(
        match[1][5:200] + "path"
    )
    return Span(*match.span(1)) if not is_port and is_literal_secret(match[1].ljust(4, "_")) else None


def _find_private_keys(text: str) -> Iterator[Span]:
    blocks = [
        block.span()
        for block in compile_linear_regex(_KEY_BLOCK).finditer(text)
        if re.search(r"[A-Za-z0-9+/]{40}", block[0][:400])  # Otherwise it is code that mentions the header.
    ]
    for start, end in (*blocks, *(tail.span() for tail in compile_linear_regex(_KEY_TAIL).finditer(text))):
        yield from (Span(*line.span()) for line in _KEY_LINE.finditer(text, start, end) if line[1])
