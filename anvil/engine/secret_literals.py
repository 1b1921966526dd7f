"""Detects secrets in any syntax, by the statistics of a string literal or a command argument.

The less random a value is, the more credential context it needs.
"""

import re
from collections.abc import Callable, Iterator

from anvil.engine.rules import compile_linear_regex
from anvil.engine.secret_assignments import get_file_syntax
from anvil.engine.secret_formats import STRING_LITERAL, Span
from anvil.engine.secret_proximity import PUBLIC_NAME
from anvil.engine.secret_values import (
    is_generated_password,
    is_high_entropy,
    is_passphrase,
    is_possible_password,
)

_MIN_VALUE_CHARS = 8
_MAX_VALUE_CHARS = 256
_MAX_CONTEXT_FREE_CHARS = 64
_MAX_CONTEXT_CHARS = 120
_MAX_LABEL_CHARS = 48

# Prefilters, for speed: most literals are words, which have no digit, symbol or early change of case.
# They omit `?`, which replaces each non-ASCII character in `ascii_text`.
_IRREGULAR_LETTERS = r"[A-Za-z]\d+[A-Za-z]|\d[A-Za-z]+\d|[A-Z][a-z]{1,2}[A-Z]|[a-z][A-Z][A-Z]|[A-Z]{2}[a-z]"
_IRREGULAR_TEXT = (
    rf"{_IRREGULAR_LETTERS}|[A-Z][a-z]*\d|\d[a-z]*[A-Z]|\d{{5}}[a-f]|[a-f]\d{{5}}"
    r"|[a-z][A-Z][^\w\s]|[^\w\s./-][a-z]{1,3}[A-Z]|[#$<>=+`\])}][A-Z]\W"
    r"|[!%^&*~|;]\w|\w[!@#$%^&*~|;]"
)
_QUOTED_CANDIDATE = (
    rf"""(?:[^\w)\]"']| -\w)[bru]?(?:"(?:[^\s"]|\\")*(?:{_IRREGULAR_TEXT})[^\s"]*["]"""
    rf"""|'(?:[^\s']|\\')*(?:{_IRREGULAR_TEXT}|'"'")[^\s']*'"""
    r"""|["'][A-Za-z]{3,10}(?:[-_. ][A-Za-z]{3,10}){3,9}["'](?:[^:]|$))"""
)
_WORD_CHAR = r"[\w@%+=:,./-]"
_UNQUOTED_CANDIDATE = (
    rf"""(?:[\w"'] (?:{_WORD_CHAR}*(?:{_IRREGULAR_LETTERS}|\d{{4}}[A-Za-z]|[A-Za-z]\d{{4}})"""
    rf"|(?:[a-z]+:)?[A-Za-z]{{3,10}}(?:[-_.][A-Za-z]{{3,10}}){{3}}){_WORD_CHAR}*(?:[ \r][^\n]*)?(?m:$)"
    r"| -[A-Za-z] \S{8}[^\n]*)"
)
# The commonest literals that pass the prefilter, rejected early for speed: short ones, URLs and tags.
_ORDINARY_LITERAL = re.compile(r"""(["'])(?:[^"'\\]{0,7}\1(?!["'])|https?://|sha256:|</?\|?[a-z_]{3,}\|?>)""")
_QUOTE = re.compile(r"""(?:(?<![\w)\]])[bru]?|(?<= -\w))(?=["'])""")
# The user in `root:...`, or the source in OpenSSL's `pass:...`.
_SCHEME_PREFIX = re.compile(r"(?:root|admin|pass):")
_ARGUMENT = re.compile(
    r""" (?:-[A-Za-z] (?![-"'])(?P<option>[^\s"'`]++)(?!\S)"""
    rf"|(?:[a-z]{{4,}}:|--?[a-z-]+=)?(?P<word>(?!-){_WORD_CHAR}++)(?!\S))"
)
# A word that names a credential, or an operation that takes one.
_CREDENTIAL_CONTEXT = re.compile(
    r"(?i:passw|passphrase|passcode|pwd|secret|credential|(?<![a-z])(?:pw|pass|psk|cred)s?(?![a-z])|apikey"
    r"|log[io]n|sign_?(?:in|up)|verifier|authenticat|hmac|crypt|cipher|jwt|argon2|pbkdf"
    r"|key(?:chain|ring|store|tool)|unlock|wi-?fi|smtp|(?<![a-z])(?:wlan|wpa|ssid|ldap|sasl|imap)"
    r"|(?:create|add|new|register)\w{0,6}user|user_?add"
    r"|(?<![a-z])auth(?![a-z]))|[a-z](?:Pw|Pass|Auth)(?![a-z])"
)
# A word that is common in other code too.
_WEAK_CONTEXT = re.compile(r"(?i:(?:\b|_)(?:key|token)\b|connect)|[a-z](?:Key|Token)\b")
# The preceding argument is a user name or an email address.
_USER_ARGUMENT = re.compile(
    r"""(?i:(?:\b(?:admin(?:istrator)?|root|postgres|sa|guest|deploy|user(?:_?name)?|email)"""
    r"""|\w@[a-z\d.-]+\.[a-z]{2,})["']?(?:,\s*(?:[-+]\s+)?| +)"""
    r"""| (?:-u|--user(?:name)?)[ =]\S+ (?:\S+ ){0,4}?(?:-[pwa] ?)?)[bru@]?["']?\Z"""
)
# The literal's own name, or the function that takes it, shows that it is not a credential.
_PUBLIC_LABEL = re.compile(
    r"(?:(?i:(?<![a-z])(?:id|re|rev|sha|ref)|uu?id|guid|hash(?!\()|salt|nonce|etag|regexp?|pattern|format|compile"
    r"|match|charset|chars|alphabet|fingerprint|version|printf|integrity|signature|base64|class(?:name)?"
    r"""|cursor|slug)|[a-z]I[dD])s?(?:["'],[ "']{1,3}|[^\w,]{1,6})\Z"""
)
_LABEL = re.compile(r"""(\w+)["']? ?(?::|=>?|:=) ?[bru@]?["']?\Z""")
_GENERIC_LABEL = re.compile(r"(?i)(?:value|default|text|string|plain(?:text)?|data|key|token|\w?with\w*)")
# A line that opens a call or an assignment or ends in a backslash, and the arguments on the lines after it.
_CONTINUED_STATEMENT = re.compile(r"(?m:^).*[(=\\]\r?\n(?:.*[,\\]\r?\n)*.*\Z")
_DATA_LABEL = re.compile(
    r"(?i)data|blob|image|bytes|challenge|source|target|parent|content|expected|input|name"
)


def find_literal_secrets(text: str, ascii_text: bytes, get_path: Callable[[int], str]) -> Iterator[Span]:
    """`ascii_text` has one byte for each character of `text`, so RE2 need not convert offsets."""
    for start, end in (*_find_literals(text, ascii_text), *_find_arguments(text, ascii_text, get_path)):
        is_candidate = _MIN_VALUE_CHARS <= end - start <= _MAX_VALUE_CHARS
        if (
            is_candidate
            and _is_secret(text, start, end)
            and get_file_syntax(get_path(start)) != "translation"
        ):
            yield Span(start, end)


def _find_literals(text: str, ascii_text: bytes) -> Iterator[tuple[int, int]]:
    """The content offsets of each string literal that passes the prefilter."""
    position = 0
    for hit in compile_linear_regex(_QUOTED_CANDIDATE).finditer(ascii_text):
        start, end = hit.span()
        if start < position or _ORDINARY_LITERAL.match(text, start + 1):
            continue
        quote = _QUOTE.search(text, start + 1, end)
        if quote and (literal := STRING_LITERAL.match(text, quote.end(), start + 2 * _MAX_VALUE_CHARS)):
            content_start, position = literal.span(literal.lastindex or 0)
            prefix = _SCHEME_PREFIX.match(text, content_start, position)
            yield prefix.end() if prefix else content_start, position


def _find_arguments(
    text: str, ascii_text: bytes, get_path: Callable[[int], str]
) -> Iterator[tuple[int, int]]:
    """The offsets of unquoted arguments. In source code, only the value of a short option is one."""
    for hit in compile_linear_regex(_UNQUOTED_CANDIDATE).finditer(ascii_text):
        start, end = hit.span()
        is_source = get_file_syntax(get_path(start)) in ("source", "translation")
        if not is_source or text.find(" -", start, end) >= 0:
            for argument in _ARGUMENT.finditer(text, start, end):
                if not is_source or argument.lastgroup == "option":
                    yield argument.span(str(argument.lastgroup))


def _get_statement_prefix(text: str, start: int) -> str:
    """The text before `start` in its line, and in the earlier lines of the same call or command."""
    window = text[max(0, start - _MAX_CONTEXT_CHARS) : start]
    may_continue = window.rpartition("\n")[0].rstrip("\r").endswith(("(", "=", "\\", ","))
    continued = _CONTINUED_STATEMENT.search(window) if may_continue else None
    return continued[0] if continued else window.rpartition("\n")[2]


def _is_secret(text: str, start: int, end: int) -> bool:
    value = text[start:end]
    is_phrase = is_passphrase(value)
    if not (is_phrase or is_possible_password(value)):
        return False
    before = _get_statement_prefix(text, start)
    label = before[-_MAX_LABEL_CHARS:]
    if PUBLIC_NAME.search(label) or _PUBLIC_LABEL.search(label):
        return False
    after = text[end : end + _MAX_LABEL_CHARS].partition("\n")[0]
    context = f"{before} {after}"
    has_context = _CREDENTIAL_CONTEXT.search(context) is not None
    # The literal's own name overrides the other words of its statement.
    name = match[1] if (match := _LABEL.search(label)) else ""
    if name and not _GENERIC_LABEL.fullmatch(name):
        # A passphrase needs the name's last word: `password_hint` names a message.
        if _CREDENTIAL_CONTEXT.search(name.rpartition("_")[2] if is_phrase else name):
            return True
    elif has_context or _USER_ARGUMENT.search(before):
        return True
    if is_phrase:
        return False
    if has_context or _WEAK_CONTEXT.search(context):
        return is_generated_password(value)
    return len(value) <= _MAX_CONTEXT_FREE_CHARS and not _DATA_LABEL.search(name) and is_high_entropy(value)
