"""Predicates that distinguish a secret value from an identifier, a label, a rule or a template."""

import re
import string
from functools import lru_cache
from itertools import repeat
from math import log
from operator import add

MAX_INSPECTED_CHARS = 512
"""A longer value counts as a secret without inspection, which bounds the cost of these patterns."""

_SEGMENT = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# The digits that ordinary identifiers contain, as in `Uint8Array` and `password2`.
_TECHNICAL_TERM = re.compile(
    r"(?i:base(?:32|58|64)|oauth[12]|(?:u?int|float|bytes|utf)(?:8|16|32|64|128|256)|sha(?:1|256|384|512)"
    r"|(?:aes|rsa|[hre]s)(?:128|256|512|2048|4096)|md5|argon2|pbkdf2|(?:ed|x)(?:25519|448)|x509"
    r"|(?:prime|secp)(?:256|384|521))"
    r"|(?<=[a-z]{4})[A-Z]2[A-Z](?=[A-Z][a-z]{3})|(?:(?<=[Pp]assword)|(?<=[Tt]oken)|(?<=[Ss]ecret))\d$"
)
_WORDS = re.compile(r"(?:[a-z]++|[A-Z]++|[A-Z][a-z]{2,}+)?(?:(?<=[a-z]{2})[A-Z][a-z]++)*+\d*")
# Words and acronyms in any naming convention, each followed by an optional number.
_WORD_SEQUENCE = re.compile(
    r"(?:(?:[a-z]++|[A-Z]++(?![a-z]))?+(?:(?:[A-Z]{2,5})?[A-Z][a-z]{2,}+|(?<=[a-z]{3})[A-Z](?:[a-z]|[A-Z]++)"
    r"|(?<=[A-Za-z][a-z]{2})[A-Z](?![A-Za-z]))*+\d*+(?:[-_./:|]++|\Z))++"
)
_INTERLEAVED_DIGITS = re.compile(r"\d(?:[A-Za-z]++\d++){2}")
_CONSONANT_RUN = re.compile(r"(?i)[b-df-hj-np-tv-xz]{6}")
_CREDENTIAL_WORD = re.compile(r"(?i)pass(?:word|wd|phrase|code)?s?|pwd|secrets?|tokens?|keys?|credentials?")
_STOP_WORD = re.compile(r"(?i)\b(?:the|an?|is|are|to|of|for|in|or|and|not|be|must|your?|no|with|this)\b")
_KEYWORD = re.compile(
    r"(?i)true|false|null|none|undefined|required|optional|nullable|sometimes|confirmed|prohibited|filled"
    r"|present|hashed|encrypted|hidden|string|text|boolean|number|integer|include|omit|same-origin|inherit"
    r"|read|write|enabled|disabled|bearer|basic|redacted|x{4,}|[~^]?\d+\.\d+\.\d+"
)
_VALIDATION_RULE = re.compile(
    r"(?:[a-z_]{3,}(?::[^|]*)?\|)*(?:required|nullable|sometimes|string|confirmed|(?:min|max|size):\d+)"
    r"(?:[|,][a-z_]{3,}(?:[:=][^|]*)?)*|\^.*[\])][*+{].*\$|.*\[\^?(?:A-Z|a-z|0-9).*"
)
_LOCATION = re.compile(r"[~.]{0,2}(?:/[\w.:-]+)+/?|(?:https?|file|op|vault)://\S+|arn:aws:\S+")
_RESOURCE_NAME = re.compile(r"[a-z][a-z\d_.-]*(?:/[a-z\d_.-]+){2,}")
# A short phrase in sentence case, in any language that has Latin letters.
_CAPTION = re.compile(r"[A-Z][a-z]+(?:(?: [a-z]+){1,2}|(?: [a-z]+)* [a-z]{1,2}(?: [a-z]+)+)")
# Parts of a regular expression, a format string or markup.
_STRUCTURED_TEXT = re.compile(
    r"\\[dwsDWS][+*{]|\\[ux][\da-fA-F]{2}|\(\?[:=!<Pi]|[\])][+*?]\)?\$?$|\.[*+][?)]|\[\^|A-Z|a-z|0-9|\{\d+,\d*\}"
    r"|^\^(?=.*\$$)|%[-+#\d.]*[a-zA-Z][-_:/.,|=]+(?=%)|%0\d+h*[duxX]"
    r"|%Y|[yY]{4}|HH:|\{\w*[:!][\w.<>#]+\}|\$\{|\{\{|^<.*>$"
    r"|^0x|^--?[a-z]{3}|^\.{0,2}/[a-z]{2}|\\r\\n|\.\.\.|\*\*\*"
)
# An address, a path, a glob, a variable, an alphabet, a hash, an image, a date, an HTML entity or an id.
_ADDRESS_OR_ID = re.compile(
    r"@(?:tcp|unix)\(|^[A-Z]+(?:_[A-Z]+)+=|^geo:|^[a-z\d_.]+\*$|^\w?\$[a-z]+(?:_[a-z]+)+$"
    r"|^[A-Z]{3,}(?:_[A-Z\d]+){3,}$|^\$[a-z]{4,}\\n|&#x?[\dA-Fa-f]{2,5};"
    r"|://|^data:|^h1:|^(?:iVBORw0|R0lGOD|UklGR|/9j/)|^\$[a-z]{3,}\d*(?:[A-Z][a-z]{2,})*$|^\{#?[A-Za-z]+\}$"
    r"|(?:\d{1,3}\.){3}\d|^/[a-z]{3,}[/?]|XXXX|[@#][\da-f]{16}|;[a-z]\w{2,}=\w+;|^\*[A-Za-z]+\*$"
    r"|^\$\w{1,2}\$\d\d\$|^\$[a-z\d-]{6,}\$[a-z]+=|^\$\d\$|^sha\d+[-:]|^[a-z]{2,8}_[A-Za-z\d]+$|^0x[\da-fA-F]+$"
    r"|^[\w./-]+\.[a-z][a-z\d]{1,4}$|^[\w.+-]+@[A-Za-z\d.-]+\.(?:[A-Za-z]{2,}|xn--\w+)$|abcdefg|ABCDEFG"
    r"|[\da-fA-F]{8}-[\da-fA-F]{4}-|^\d{4}-\d\d-\d\d|^(?:\.{0,2}/)?[a-z][a-z_-]{2,}/[a-z][a-z_-]{2,}/"
)
# Base64 that has punctuation, or an id or a name that has separators.
_ENCODED_DATA = re.compile(r"(?=.*[-_+/=.:])[\w+/=.:-]+")
_NAME_CHARACTERS = frozenset(string.ascii_letters + string.digits + "-_.:/")
_HEXADECIMAL = re.compile(r"[\da-f]{16,}|[\dA-F]{16,}")
_LOWERCASE_NAME = re.compile(r"[-_.:/@]*+[a-z\d]++(?:[-_.:/@]++[a-z\d]*+)++")
_ESCAPE_SEQUENCE = re.compile(r"\\(?:[nrt]|x[\da-fA-F]{2}|u[\da-fA-F]{4})|%[23][\dA-Fa-f]")
# Approximate frequencies in English, in percent, from a to z.
_LETTER_FREQUENCIES = "8 1.5 3 4 12 2 2 4 7 .2 .8 4.5 3 7 7 2.5 .15 6.5 6.5 9 3 1 1.6 .4 1.7 .15"
_CHARACTER_SCORES = frozendict(
    {
        letter: log(100 / 26 / float(frequency))
        for letter, frequency in zip(string.ascii_lowercase, _LETTER_FREQUENCIES.split(), strict=True)
    }
    | dict.fromkeys("!@#$%^&*~?;`+|<>", 0.7)
)
_CHARACTER_CLASSES = str.maketrans(string.ascii_letters + string.digits, "a" * 26 + "A" * 26 + "0" * 10)
# The probability of each character class after another: in random alphanumerics, over that in identifiers.
_TRANSITION_SCORES = frozendict(
    {
        previous + following: log(random_probability / probability)
        for previous, row in {"a": (0.82, 0.14, 0.04), "A": (0.65, 0.3, 0.05), "0": (0.15, 0.35, 0.5)}.items()
        for following, random_probability, probability in zip("aA0", (0.42, 0.42, 0.16), row, strict=True)
    }
)
_PASSPHRASE = re.compile(
    r"[a-z]{3,10}\d?([-_. ])(?:[a-z]{3,10}\d?\1){2,8}[a-z]{3,10}\d?"
    r"|[A-Z][a-z]{2,9}\d?([-_. ])(?:[A-Z][a-z]{2,9}\d?\2){2,8}[A-Z][a-z]{2,9}\d?"
)
# The commonest words of messages and names, with their inflections.
_PROGRAMMING_WORD = re.compile(
    r"(?:un|re)?(?:access|account|action|add|admin|after|all|allow|api|app|auth[a-z]*|bad|before|button|call"
    r"|can|cannot|change|check|client|code|com|config|confirm|connect|connection|could|create|current|data"
    r"|default|delete|description|does|email|empty|enable|encrypt|enter|error|event|exist|expect|expire|fail"
    r"|field|file|find|form|found|from|get|handle|has|hash|header|http|info|input|into|invalid|item|java|json"
    r"|label|link|list|load|log|login|logout|manage|message|method|miss|mode|model|name|new|oauth|only|option"
    r"|org|page|path|please|provide|read|remove|request|require|response|result|return|save|server|service"
    r"|session|set|setting|share|should|show|sign|start|state|status|string|success|successfully|test|text"
    r"|time|title|type|update|url|use|user|username|valid|value|verify|version|was|when|while|will|without"
    r"|wrong|byte|err|many|too|cache|cert|clear|content|folder|image|lock|origin|policy|property|resource"
    r"|ssl|tls|tool|uri)(?:e?[sdr]|ing)?"
)
_INTERPOLATION = re.compile(
    r"\$?\{\{.*?\}\}|[$#]?\{[\w$][^{}]*\}|\$\([^()]*\)|%\(\w+\)s|%[A-Z_]{3,}%|<%.*?%>|\$[A-Za-z_]\w*|^\$\d$"
    r"|%[sqv]\b|\{\}|^<[\w -]+>$|\\\([\w.]+\)"
)
_VARIABLE = re.compile(
    r"\$[A-Z_][A-Z_0-9]*|\$\{[A-Za-z_][\w.]*(?::?[-?+:][^{}]*)?\}|\$?\{\{[- ].* -?\}\}|\$\([a-z]+(?: .*\))?"
)
# Code between two string literals, as in `"password='" + value + "'"`. A mask would hide an injection.
_CONCATENATION = re.compile(r"""["']?(?: +[+.,%&|]+ .*|[+.,] ?[$A-Za-z_][\w.\[\]()>-]* ?[+.,] ?["']?)""")


def has_random_run(value: str) -> bool:
    """Whether `value` contains a UUID, or 10 alphanumerics that mix digits or cases with letters."""
    runs = re.findall(r"[0-9a-fA-F]{8}-[0-9a-fA-F-]{20,}|[A-Za-z0-9]{10,}", value)
    return any(
        (re.search(r"\d", run) and re.search("[A-Za-z]", run)) or len(re.findall("[a-z][A-Z]", run)) > 3
        for run in runs
    )


def is_random(value: str) -> bool:
    """Whether the character class changes too often in `value` for it to consist of words."""
    value = _TECHNICAL_TERM.sub("_", value)
    segments = _SEGMENT.findall(value)
    if len(segments) < 3 and len(value) < 16:
        return False
    if _INTERLEAVED_DIGITS.search(value):
        return True
    word_chars = sum(len(s) for s in segments if len(s) > 2 and s.isalpha() and _is_pronounceable(s))
    total_chars = sum(map(len, segments))
    is_fragmented = total_chars < 3.2 * len(segments) and has_random_run(value)
    return word_chars < (0.7 if is_fragmented else 0.5) * total_chars


def _is_pronounceable(word: str) -> bool:
    return not _CONSONANT_RUN.search(word) and re.search("(?i)[aeiouy]|^pwd$|^https?$", word) is not None


def is_identifier(value: str) -> bool:
    """Whether `value` is a name made of words, such as `args.user_password` or `Ed25519PrivateKey`."""
    name = _TECHNICAL_TERM.sub("", value)
    if not re.fullmatch(r"(?:[A-Za-z_$][\w$]*+(?:\.|::|->|\?\.))*+[A-Za-z_$]?[\w$]*", name):
        return False
    if re.search(r"[._]|::|->", name):
        return not (has_random_run(name) and is_random(name))
    return not re.search(r"\d", name) and not is_random(name)


def is_template(value: str) -> bool:
    """Whether `value` refers to variables, and has only ordinary text around them."""
    if "[MASKED" in value or _VARIABLE.fullmatch(value):
        return True
    literal, count = _INTERPOLATION.subn(" ", value)
    if not count or re.search(r"[^\w\s./:=,@|-]", literal):
        return (
            re.match(r"\$\{[A-Za-z]{3,}[.(][a-z]{3}", value) is not None
        )  # It continues after a nested quote.
    if not literal.strip() and "{" in value:
        return True
    return not is_random(value) and all(map(_WORDS.fullmatch, re.findall(r"[A-Za-z0-9]+", value)))


def is_concatenation(value: str) -> bool:
    return _CONCATENATION.fullmatch(value) is not None and (" " in value or not is_random(value))


def is_label(value: str) -> bool:
    """Whether `value` describes a credential, as a message, a field name or a validation rule does."""
    if _KEYWORD.fullmatch(value) or _VALIDATION_RULE.fullmatch(value) or len(set(value)) < 3:
        return True
    if not value.isascii() and not re.search(r"[A-Za-z]\d|\d[A-Za-z]", value):
        return True
    if value.endswith("()") and is_identifier(value[:-2]):
        return True
    if _CAPTION.fullmatch(value) or (_RESOURCE_NAME.fullmatch(value) and not has_random_run(value)):
        return True
    if " " in value and (_STOP_WORD.search(value) or not re.fullmatch(r"(?:\w+ ){2,}\w+", value)):
        return not has_random_run(value)
    if _LOCATION.fullmatch(value) or re.fullmatch(r"[A-Z]+(?:_[A-Z0-9]+)+", value):
        return not is_random(value) and not has_random_run(value)
    is_text = re.fullmatch(r"(?:#[a-z])?[A-Za-z_ ,'./:!?<>\[\]=-]+", value) and not is_random(value)
    return bool(is_text) and any(map(_CREDENTIAL_WORD.fullmatch, _SEGMENT.findall(value)))


def is_plain_text(value: str) -> bool:
    """Whether `value` is at most three words, such as a user name or a status."""
    return re.fullmatch(r"[A-Za-z][a-z]*(?:[-_ .][a-z]+){0,2}|[A-Z]+\d{0,3}", value) is not None


def is_generated_password(value: str) -> bool:
    """Whether `value` has the character statistics of a generated password, without help from a name.

    A hexadecimal digest or a UUID does not, since it has neither mixed case nor a symbol.
    """
    if _WORD_SEQUENCE.fullmatch(value) or _STRUCTURED_TEXT.search(value):
        return False
    has_symbol = re.search(r"[!@#$%^&*]", value) is not None
    has_mixed_case = value not in (value.lower(), value.upper())
    if not (has_mixed_case or (has_symbol and re.search(r"[a-z]\d+[a-z]", value))):
        return False
    runs = re.findall(r"[A-Za-z\d]+", _TECHNICAL_TERM.sub("_", value))
    irregular_chars = sum(len(run) for run in runs if not _WORD_SEQUENCE.fullmatch(run))
    if has_symbol and is_random(value):
        return irregular_chars > 0 or re.search(r"\d", value) is not None
    is_fragmented = len(value) < 2.6 * len(_SEGMENT.findall(value))
    return 2 * irregular_chars > sum(map(len, runs)) and (has_symbol or is_fragmented or is_random(value))


def score_randomness(value: str) -> float:
    """The log-likelihood ratio, in nats, of uniformly random characters to an identifier or words."""
    value = _TECHNICAL_TERM.sub("_", _ESCAPE_SEQUENCE.sub("_", value))
    # A generator with a single-case alphabet has other transition probabilities.
    classes = "" if value.islower() else value.translate(_CHARACTER_CLASSES)
    return sum(map(_CHARACTER_SCORES.get, value.lower(), repeat(0.0))) + sum(
        map(_TRANSITION_SCORES.get, map(add, classes, classes[1:], strict=False), repeat(0.0))
    )


def is_high_entropy(value: str) -> bool:
    """Whether `value` is a generated password without any context, and not an id or base64 data."""
    if _ENCODED_DATA.fullmatch(value) or len(set(value)) < min(0.6 * len(value), 18):
        return False
    if value.isalnum() and (len(value) < 12 or value in (value.lower(), value.upper())):
        return False
    return score_randomness(value) > 5 and is_generated_password(value)


@lru_cache(maxsize=4096)
def is_possible_password(value: str) -> bool:
    """Whether `value` is neither words nor structured text. One match of `_STRUCTURED_TEXT` can be chance."""
    if not value.isascii() or " " in value:
        return False
    if _HEXADECIMAL.fullmatch(value):
        return not value.isdigit() and len(set(value)) > 4
    if _LOWERCASE_NAME.fullmatch(value) or value.lower() == value.upper():
        return False
    if value.islower() and _TECHNICAL_TERM.match(value):
        return False
    if _WORD_SEQUENCE.fullmatch(value):
        has_mixed_case = not (value.islower() or value.isupper())
        return value.isalnum() and has_mixed_case and score_randomness(value) > 0
    score = score_randomness(value)
    if score < -8 or _ADDRESS_OR_ID.search(value):
        return False
    if structure_count := len(_STRUCTURED_TEXT.findall(value)):
        is_unstructured = structure_count <= 1 + len(value) // 24 and score > 2
    else:
        symbol_count = len(set(value) - _NAME_CHARACTERS)
        minimum_score = 0 if value.islower() and not value.isalnum() else -2 - 2 * min(symbol_count, 2)
        is_unstructured = score > minimum_score or is_generated_password(value)
    return is_unstructured and is_literal_secret(value)


def is_passphrase(value: str) -> bool:
    """Whether `value` is four or more unrelated words, unlike a message, a translation key or a name."""
    if not _PASSPHRASE.fullmatch(value) or _STOP_WORD.search(value.replace("_", " ")):
        return False
    words = re.findall("[a-z]+", value.lower())
    technical_count = sum(_PROGRAMMING_WORD.fullmatch(word) is not None for word in words)
    return technical_count <= (len(words) > 4) and not any(map(_CREDENTIAL_WORD.fullmatch, words))


def is_literal_secret(value: str) -> bool:
    """Whether `value` is a secret, given that its position is that of a credential."""
    if len(value) > MAX_INSPECTED_CHARS:
        return True
    return len(value) >= 4 and not (is_template(value) or is_concatenation(value) or is_label(value))
