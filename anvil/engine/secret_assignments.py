"""Detects secrets by the name that they are assigned to, as in `password = "..."`."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from anvil.engine.rules import compile_linear_regex
from anvil.engine.secret_formats import SHELL_WORD, STRING_LITERAL, Span
from anvil.engine.secret_values import (
    MAX_INSPECTED_CHARS,
    has_random_run,
    is_identifier,
    is_literal_secret,
    is_plain_text,
    is_random,
)

Syntax = Literal["unknown", "source", "shell", "config", "translation"]

_SYNTAX_PATHS: frozendict[Syntax, str] = frozendict(
    {
        "translation": r"(?:^|/)(?:i18n|l10n|locales?|lang|translations)/|/messages_\w+\.properties$"
        r"|(?:^|/)(?:ar|cs|da|de|el|en|es|fi|fr|he|hu|it|ja|ko|nb|nl|pl|pt|ro|ru|sv|tr|uk|vi|zh)"
        r"(?:[-_][A-Za-z]{2,4})?\.json$|\.(?:arb|po|strings|xlf)$",
        "config": r"\.(?:ya?ml|properties|ini|cfg|co?nf|env|toml|service|npmrc)"
        r"(?:[.-](?:example|sample|template|dist|j2))?$|(?:^|/)\.env\b",
        "shell": r"\.(?:sh|bash|zsh|bat|cmd|mk)$|(?:^|/)(?:(?:Docker|Container|Make)file[^/]*|\.\w+rc)$",
    }
)
_KEY_KINDS = (
    "api|app|access|private|secret|auth|signing|encryption|account|license|master|client|jwt|hmac|aes"
)
_NAME_SUFFIX = r"(?i:[_.-]?(?:\d|prod(?:uction)?|dev|staging|value|b64|base(?:64)?))?"
_NAME = (
    rf"(?i:pass(?:word|wd|phrase)?|pwd|pswd?|(?:\b|_)pw|(?-i:[a-z]Pw)|secret|token|credentials?|(?:{_KEY_KINDS})[_.-]?key"
    rf"|identified(?: with \w+)? by){_NAME_SUFFIX}\b"
)
# A name whose literal value is a secret, whatever it looks like.
_CREDENTIAL_NAME = re.compile(
    rf"(?:(?i:pass(?:word|wd|phrase)|pwd|pswd?|secret|(?:{_KEY_KINDS})[_.-]?key|\bby"
    r"|(?:api|access|auth|refresh|bearer|bot|session|admin|service|private)[_.-]?token"
    r"|(?:db|user|admin|root|smtp|mail|ftp|redis|sql|require|store|key)[_.-]?p(?:ass|w))|_PASS|[A-Z]_TOKEN)"
    rf"{_NAME_SUFFIX}\Z"
)
# A name whose literal value is a secret unless it is plain text.
_ABBREVIATED_NAME = re.compile(rf"(?:(?i:(?<![a-z])pw|^pass)|[a-z]Pw){_NAME_SUFFIX}\Z")
# A name whose value is a secret if it is random.
_AMBIGUOUS_NAME = re.compile(r"(?i:(?:token|credentials?|(?<![a-z])pass)\d?)\Z|[a-z]Pass\Z")
_TYPE = (
    r"(?:[ \t]*:[ \t]*&?(?:'static )?\w+(?:\[\w+\]|<\w+>|\?| \| \w+)?(?= +=|=[\"'])"
    r"| string|\[\d*\]| \{ get; set; \})?"
)
_VALUE_KEY = r"[ \t]*(?:\r?\n[-+ ]?[ \t]*)?[\"']?(?:[Vv]alue|default)[\"']?[ \t]*[:=][ \t]*"
# The keyword arguments, or the attributes of a Terraform variable, that may precede its default.
_OTHER_KEYWORDS = r""",(?: \w+=(?:[\w.]+|"[^"\n]{0,200}"|'[^'\n]{0,200}'),){0,5}"""
_OTHER_ATTRIBUTES = r" \{(?:\r?\n[-+ ]?[ \t]*(?:type|description|sensitive|nullable) [^\n]{0,200}){0,6}"
_OPERATORS = frozendict(
    {
        "pair": rf"""["']?(?:{_OTHER_KEYWORDS}|{_OTHER_ATTRIBUTES})?{_VALUE_KEY}""",
        "assignment": rf"""\\?["']?\]?{_TYPE}[ \t]*(?::=|(?:=>|<<?-|[=!]==?)(?=[\s"'])|\?=|:-|[:=])[ \t]*""",
        "fallback": r"""["']?[\])]? (?:\|\||\?\?|\?:|or) """,
        "argument": r"""["'],[ \t]*""",
        "element": r"""["']?>(?:<!\[CDATA\[)?""",
        "call": r"\(",
        "space": r"[ \t]+",
    }
)
_OPERATOR = re.compile("|".join(f"(?P<{name}>{text})" for name, text in _OPERATORS.items()))
_NAME_HEAD = re.compile(r"[\w.-]*")
# A conversion of the literal, or a lookup whose default it is.
_WRAPPER = (
    r"(?:new )?(?:[\w.]{1,40}\.)?(?:Secret\w*(?:::new|::from)?|String(?:::from)?|\[\]byte|Some|Buffer\.from"
    r"|Optional\.of|bytes|bytearray|str|b64decode|atob|getBytes|GetBytes|sensitive)\("
    r"|[\w.]{1,40}+\((?:[^()\n]{0,120}, ?)?(?:default|fallback)(?:_?[Vv]alue)?(?: ?= ?|: )"
    r"""|(?:[\w.]{1,40}\.)?(?i:get(?:env|property|ordefault)?|env|fetch)\(["'][\w.-]{1,80}["'], ?"""
)
_LITERAL_PREFIX = re.compile(
    rf"(?:\r?\n[-+ ]?[ \t]*)?(?:{_WRAPPER}){{0,2}}"
    r"""[bruBRUNE@]?(?=\\?["'`])"""
)
_ELEMENT = re.compile(r"(?<=CDATA\[)([^\n]{1,512}?)\]\]>|([^<\n]{1,512}+)</")
_LINE_VALUE = re.compile(r"\S*+(?:[ \t]++(?!#|\\\r?$)\S++){0,32}+", re.MULTILINE)
# The commonest values in source code, rejected early for speed.
_EXPRESSION = re.compile(
    r"""[a-z]{2,}(?:[A-Z][a-z]{2,})*(?:[,;)]+\s|\.[a-z]{3}(?![\w.]{0,40}+\([^\n]{0,120}?["'])"""
    r"""|\(\)| (?!String|Secret)|\n)"""
    r"|[{)]\s"
)
_CODE_TOKEN = re.compile(r"""[^\s"'`,;&\\(){}\[\]<>]++(?=[;&"'\\\s]|\Z)""")
_CODE_PREFIX = re.compile(r"[-&*!@$#=>]*([\w$]+)(?:[.(\[<,;)}?:=|/+*]|->|![(.,;)]|!?$)|[(\[{/|<]|\W+$")
_CONNECTION_VALUE = re.compile(r"""\{(?:[^}\n]|\}\}){1,512}+\}(?=[;"])|(?:[^;"\\\n']|\\.|'(?![\s,)]|\Z))*+""")
_QUERY_VALUE = re.compile(r"""[^\s&"'`#<>)]*""")
_BLOCK_SCALAR = re.compile(r"[|>][-+]?\r?\n[-+ ]?[ \t]+")
_NEXT_PAIR = re.compile(r"""[^\n]{0,80}\n[-+][ \t]*["']?(?:value|default)["']?[ \t]*[:=][ \t]*""")
_SETTER = re.compile(r"(?i)(?:define|env\w*|environ\.get|fetch|put|set\w*|add|getProperty)\(\s*[\"']\Z")
_YAML_REFERENCE = re.compile(r"[*&][a-z_-]+|!!?[A-Za-z][a-z]+(?:[A-Z][a-z]+)*(?: .*)?|[\[{](?: .*|[\]}])?")
_PASSWORD_CHARACTERS = re.compile(r"[A-Za-z](?:\d|[!@#$^&*][A-Za-z\d])")
_SECRET_MANIFEST = r"kind: Secret\r?\n(?:[-+ ]?[ \t]*\w[^\n]*\n)*"
_MANIFEST_DATA = re.compile(r"(?m)^[-+ ]?(?:data|stringData):\r?\n((?:[-+ ]? {2,}\S.*\n?)+)")
_MANIFEST_ENTRY = re.compile(r"""(?m)^[-+ ]? +([\w.-]+): +["']?([^\s"']+)""")

# The name of a `name:` and `value:` pair is absent where a hunk begins between the two.
_ORPHAN_VALUE = r"\n@@ [^\n]*\n[-+ ][ \t]*value: *"


@lru_cache(maxsize=256)
def get_file_syntax(path: str) -> Syntax:
    matches = (syntax for syntax, pattern in _SYNTAX_PATHS.items() if re.search(pattern, path))
    return next(matches, "source" if path else "unknown")


def is_secret_field(name: str, value: str) -> bool:
    """Whether the string `value` is a secret when it is assigned to `name`."""
    if _CREDENTIAL_NAME.search(name):
        # A password can be a short word. A key or a token cannot.
        is_word = len(value) < 16 and re.fullmatch(r"[a-z]+(?:[-_][a-z]+)?", value) and not is_random(value)
        return is_literal_secret(value) and not (is_word and name.lower().endswith(("key", "token")))
    if _ABBREVIATED_NAME.search(name):
        return len(value) >= 6 and not is_plain_text(value) and is_literal_secret(value)
    return bool(_AMBIGUOUS_NAME.search(name)) and _is_random_literal(value)


def _is_random_literal(value: str) -> bool:
    if len(value) > MAX_INSPECTED_CHARS:
        return " " not in value
    return len(value) >= 8 and (is_random(value) or has_random_run(value)) and is_literal_secret(value)


@dataclass(frozen=True, slots=True)
class _Assignment:
    text: str
    name: str
    line_prefix: str
    """Up to 200 characters of the line before `name`."""
    operator: str
    kind: str
    """The key of `operator` in `_OPERATORS`."""
    syntax: Syntax
    detected_secrets: Container[str]

    def find_secret_value(self, start: int) -> Span | None:
        """The span of the value at offset `start`, if it is a secret."""
        if self.kind == "element":
            match = _ELEMENT.match(self.text, start)
            return self._get_span_if_secret(match, match.lastindex or 0) if match else None
        prefix = _LITERAL_PREFIX.match(self.text, start)
        if prefix and (match := STRING_LITERAL.match(self.text, prefix.end())):
            is_list_item = (
                self.kind == "argument" and "\n" in prefix[0] and not _SETTER.search(self.line_prefix)
            )
            return None if is_list_item else self._find_quoted_secret(match)
        if self.kind in ("fallback", "argument", "call") or self.text[start : start + 1] in "\"'\r\n":
            return None
        if self.syntax == "unknown":
            # A quote from a configuration file must get the mask that the file got.
            for pattern in (_LINE_VALUE, SHELL_WORD):
                match = pattern.match(self.text, start, start + MAX_INSPECTED_CHARS)
                if match and match[0] in self.detected_secrets:
                    return Span(*match.span(), self.name)
        return self._find_unquoted_secret(start)

    def _get_span_if_secret(self, match: re.Match[str] | None, group: int = 0) -> Span | None:
        if not match or not is_secret_field(self.name, value := match[group]):
            return None
        is_word = (
            self.syntax == "unknown" and value.istitle() and value.isalpha() and "=" not in self.operator
        )
        is_translation = self.syntax == "translation" and not (
            has_random_run(value) or _PASSWORD_CHARACTERS.search(value)
        )
        if (is_word and value not in self.detected_secrets) or is_translation:
            return None
        return Span(*match.span(group), self.name)

    def _find_quoted_secret(self, match: re.Match[str]) -> Span | None:
        group, quote = match.lastindex or 0, match[0][0]
        if self.kind == "call" and not re.search(
            r"(?:\b[Ss]et|\b[Ww]ith|\.(?=[a-z]+$))[A-Za-z_]+$", self.name
        ):
            return None
        closes_string = quote not in self.operator and self.line_prefix.count(quote) % 2 == 1
        is_uncertain = (
            closes_string
            or (self.kind == "argument" and not _SETTER.search(self.line_prefix))
            or (
                self.kind == "space"
                and not self.name.isupper()
                and self.line_prefix.strip("-+ \t") != ""
                and not self.name.startswith("--")
                and not re.search("(?i)create|alter", self.line_prefix)
            )
            or self.line_prefix.endswith(("? '", '? "', "? "))
        )
        if is_uncertain and (" " in match[group] or not _is_random_literal(match[group])):
            return None
        return self._get_span_if_secret(match, group)

    def _find_unquoted_secret(self, start: int) -> Span | None:
        text, prefix, name = self.text, self.line_prefix, self.name
        starts_line = not prefix.strip("-+# \t\"'")
        is_unspaced_assignment = self.operator == "="
        if self.kind == "space":
            if prefix.strip("-+# \t") == "ENV":
                return self._get_span_if_secret(_LINE_VALUE.match(text, start))
            is_directive = starts_line and self.syntax == "config" and "#" not in prefix
            is_option = re.match(r"\+?--(?!no-)", name) and not text.startswith(("--", "<"), start)
            word = SHELL_WORD.match(text, start) if is_option or is_directive else None
            is_prose = word and word[0].isalpha() and self.syntax != "shell" and not is_random(word[0])
            return None if is_prose else self._get_span_if_secret(word)
        if is_unspaced_assignment and prefix.endswith(("?", "&")):
            return self._get_span_if_secret(_QUERY_VALUE.match(text, start))
        if (
            is_unspaced_assignment
            and re.search(r"=[^;=]*; ?\Z", prefix)
            and name.lower() in ("password", "pwd", "accountkey")
        ):
            return self._get_span_if_secret(_CONNECTION_VALUE.match(text, start))
        if self.operator == ":-" and prefix.endswith("${"):
            return self._get_span_if_secret(re.compile(r"[^}\s]*").match(text, start))
        if self.operator == ": " and re.fullmatch(
            r"(?:[A-Z]\w*-)+[A-Z]\w*|x-[\w-]+", name
        ):  # An HTTP header.
            return self._get_span_if_secret(SHELL_WORD.match(text, start))
        if prefix.endswith(("${", "$")) or self.operator.strip() in ("==", "!=", "===", "!=="):
            return None
        if self.kind == "pair" and ":" in self.operator and self.syntax == "config":
            starts_line = True
        if (
            self.syntax == "config"
            and starts_line
            and not (is_unspaced_assignment and prefix.endswith(("  ", '"', "'")))
        ):
            if block := _BLOCK_SCALAR.match(text, start):
                start = block.end()
            match = _LINE_VALUE.match(text, start)
            return None if match and _YAML_REFERENCE.fullmatch(match[0]) else self._get_span_if_secret(match)
        if is_unspaced_assignment and self.syntax in ("config", "shell"):
            return self._get_span_if_secret(SHELL_WORD.match(text, start))
        return self._find_unquoted_secret_in_source(start, starts_line)

    def _find_unquoted_secret_in_source(self, start: int, starts_line: bool) -> Span | None:
        """An unquoted value where an expression is valid too."""
        word = SHELL_WORD.match(self.text, start, start + MAX_INSPECTED_CHARS + 1)
        if not word or not word[0]:
            return None
        is_option = self.operator == "=" and (self.name.isupper() or self.name.startswith("-"))
        token = _CODE_TOKEN.match(self.text, start, word.end() + 1)
        if token and len(token[0]) > MAX_INSPECTED_CHARS:
            return self._get_span_if_secret(_CODE_TOKEN.match(self.text, start))
        code = _CODE_PREFIX.match(word[0])
        is_expression = code and (not code[1] or code[1].isdigit() or is_identifier(code[1]))
        if (
            (starts_line or is_option)
            and not is_expression
            and len(word[0]) >= 7
            and word[0][-1] not in ",;({["
        ):
            return self._get_span_if_secret(word)
        if not token or (re.search(r"\w(?:\.|::|->|_)[A-Za-z]", token[0]) and is_identifier(token[0])):
            return None
        is_literal = re.fullmatch(r"[\w+/=-]{7,}", token[0]) and not is_expression
        return self._get_span_if_secret(token) if is_literal or (is_option and len(token[0]) > 5) else None


def find_assigned_secrets(
    text: str, ascii_text: bytes, get_path: Callable[[int], str], detected_secrets: Container[str]
) -> Iterator[Span]:
    """`get_path` maps an offset of `text` to its file, whose type decides what an unquoted value means."""
    position = pair_position = 0
    for hit in compile_linear_regex(_NAME).finditer(ascii_text):
        start, end = hit.span()
        if start < position or not (operator := _OPERATOR.match(text, end)):
            continue
        syntax = get_file_syntax(get_path(start))
        # A flag, a header, an element and `NAME=` take unquoted text in source code too.
        takes_text = operator[0] in ("=", ">", '">') or "-" in text[max(0, start - 1) : end]
        if syntax == "source" and not takes_text and _EXPRESSION.match(text, operator.end()):
            continue
        before = text[max(0, start - 200) : start].rpartition("\n")[2]
        head = _NAME_HEAD.match(before[::-1])
        name_start = len(before) - (head.end() if head else 0)
        name = (before[name_start:] + text[start:end])[-200:]
        if not (
            _CREDENTIAL_NAME.search(name) or _AMBIGUOUS_NAME.search(name) or _ABBREVIATED_NAME.search(name)
        ):
            continue
        if name_start == 0 and not name.startswith("--"):
            name = name.removeprefix("-")  # The marker of a removed line.
        kind = str(operator.lastgroup)
        prefix, operator_text = before[:name_start], operator[0]
        if text[end] == " " and (name.startswith(("--", "+--")) or prefix.endswith("ENV ")):
            kind, operator_text = "space", operator_text[: len(operator_text) - len(operator_text.lstrip())]
        assignment = _Assignment(text, name, prefix, operator_text, kind, syntax, detected_secrets)
        value_start: int | None = end + len(operator_text)
        while value_start is not None:
            if span := assignment.find_secret_value(value_start):
                position = span.end
                yield span
            # A diff lists the old and the new `value:` under one `name:`.
            next_pair = None
            if kind == "pair" and value_start > pair_position:
                pair_position = value_start
                next_pair = _NEXT_PAIR.match(text, span.end if span else value_start)
            value_start = next_pair.end() if next_pair else None
    yield from _find_manifest_secrets(text)


def _find_manifest_secrets(text: str) -> Iterator[Span]:
    """The values in a Kubernetes manifest that have no adjacent credential name."""
    if "value:" in text:
        for hit in compile_linear_regex(_ORPHAN_VALUE).finditer(text):
            string = STRING_LITERAL.match(text, hit.end())
            match = string or _LINE_VALUE.match(text, hit.end())
            if match and _is_random_literal(match[group := match.lastindex or 0]):
                yield Span(*match.span(group))
    if "kind: Secret" in text:
        for manifest in compile_linear_regex(_SECRET_MANIFEST).finditer(text):
            for data in _MANIFEST_DATA.finditer(text, *manifest.span()):
                entries = _MANIFEST_ENTRY.finditer(text, *data.span(1))
                yield from (Span(*e.span(2), e[1]) for e in entries if _is_random_literal(e[2]))
