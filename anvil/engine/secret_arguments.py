"""Detects secrets by their position in a call or a command, as in `smtp.login(user, "...")`."""

import re
from collections.abc import Iterator

from anvil.engine.rules import compile_linear_regex
from anvil.engine.secret_formats import SHELL_WORD, STRING_LITERAL, Span
from anvil.engine.secret_values import MAX_INSPECTED_CHARS, is_literal_secret, is_plain_text

# Each pattern ends where the arguments begin.
_PATTERNS = frozendict(
    {
        "second_argument": r"(?:(?i:\blog_?[io]n|\bauthenticate|(?:basic|digest)_?auth|simple_bind_s"
        r"|\bjwt\.(?:sign|verify|encode|decode))|(?:Network|Password|AWS)Credentials?|PasswordAuthentication"
        r"|UserPassword|createHmac|\bauth ?= ?)\(",
        "third_argument": r"\b(?:getConnection|PDO|mysqli|mysqli?_p?connect|ldap_bind|ftp_login|PlainAuth"
        r"|DBI->connect)\(",
        "option": r"\b(?:login|mongo(?:sh|dump|restore)?|sqlcmd|mosquitto_[ps]ub) (?:[^\n|;&]*? )??-[pP] +"
        r"|(?i:ConvertTo-SecureString +(?:-String +)?)",
        "pipe": r"\| *(?:sudo +)?(?:chpasswd|sudo -S|passwd --stdin|[\w ./:$-]*--password-stdin)",
        "dsn": r"@(?:tcp|unix)\(",
    }
)
_SCAN_PATTERN = "|".join(_PATTERNS.values())
_NAMED_PATTERN = re.compile("|".join(f"(?P<{name}>{text})" for name, text in _PATTERNS.items()), re.ASCII)
_ARGUMENT = r"""(?:[^,(){}\[\]"']++|"[^"\n]*+"|'[^'\n]*+'|\([^()]*+\)|\{[^{}]*+\}|\[[^\[\]]*+\])++,"""
_PRECEDING_ARGUMENTS = frozendict(
    {
        name: re.compile(rf"(?:{_ARGUMENT}){{{count}}}(?:\r?\n[-+]?)?[ \t]*[bru]?")
        for name, count in (("second_argument", 1), ("third_argument", 2))
    }
)
_ECHO = re.compile(r"""\b(?:echo(?: -[ne])?|printf(?: ["']?%s(?:\\n)?["']?)?) +""")
_USER_PREFIX = re.compile(r"[\w.${}-]+:")
_DSN_USER = re.compile(r"""(?:["'`=]|: )[\w.%${}-]+:(?=\S+\Z)""")
_EMAIL_ADDRESS = re.compile(r"[\w.+-]+@[a-z\d-]+(?:\.[a-z]{2,})+")


def find_argument_secrets(text: str, ascii_text: bytes) -> Iterator[Span]:
    """`ascii_text` has one byte for each character of `text`, so RE2 need not convert offsets."""
    for hit in compile_linear_regex(_SCAN_PATTERN).finditer(ascii_text):
        if (match := _NAMED_PATTERN.match(text, *hit.span())) and (span := _find_argument(text, match)):
            value = text[span.start : span.end]
            # A call or an option with the same name may take a user name or a port at this position.
            is_ambiguous = match.lastgroup in ("second_argument", "option") and (
                is_plain_text(value) or _EMAIL_ADDRESS.fullmatch(value) or re.fullmatch(r"[\d:]{,11}", value)
            )
            if not is_ambiguous and is_literal_secret(value):
                yield span


def _find_argument(text: str, match: re.Match[str]) -> Span | None:
    """The span of the credential that belongs to `match`, a match of `_NAMED_PATTERN`."""
    start, end = match.span()
    limit = end + 2 * MAX_INSPECTED_CHARS
    if preceding_arguments := _PRECEDING_ARGUMENTS.get(str(match.lastgroup)):
        arguments = preceding_arguments.match(text, end, limit)
        literal = STRING_LITERAL.match(text, arguments.end(), limit) if arguments else None
        return Span(*literal.span(literal.lastindex or 0)) if literal else None
    if match.lastgroup == "option":
        return _find_shell_argument(text, end, limit)
    window_start = max(0, start - MAX_INSPECTED_CHARS // 2)
    line_start = max(window_start, text.rfind("\n", window_start, start) + 1)
    if match.lastgroup == "dsn":
        user = _DSN_USER.search(text, line_start, start)
        return Span(user.end(), start) if user else None
    echo = _ECHO.search(text, line_start, start)
    span = _find_shell_argument(text, echo.end(), start) if echo else None
    if span and "chpasswd" in match[0] and (user := _USER_PREFIX.match(text, span.start, span.end)):
        return span._replace(start=user.end())
    return span


def _find_shell_argument(text: str, start: int, end: int) -> Span | None:
    match = STRING_LITERAL.match(text, start, end) or SHELL_WORD.match(text, start, end)
    return Span(*match.span(match.lastindex or 0)) if match else None
