"""Finds calls and declarations in code fragments, and compares them with an API's parameters.

Documentation contains incomplete code in any language. This module therefore parses only brackets,
commas and strings, and reports only differences that are errors in every common language.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from anvil.packs.contract import Shape

_MAX_CALL_CHARS = 4000
"""The maximum length of a call. It prevents quadratic time on deeply nested calls."""
_TOKEN = re.compile(
    r'''(?P<string>"""(?s:.*?)"""|'{3}(?s:.*?)'{3}|"(?:[^"\\\n]|\\.){0,999}"|(?<!\w\w)'(?:[^'\\\n]|\\.){0,999}')'''
    r"|(?P<comment>(?:(?<!\S)#|(?<!\S)//)[^\n]*)"
    r"|(?<![\w$.])(?P<name>[\w$.]++)(?:<[\w ,]{1,40}>)?\("
    r"|(?<=\w)<[\w \[\],|<]{1,80}>|[][(){},]"
)
_ARGUMENT = re.compile(r"([^\W\d][\w$]*)(\?)?\s*(?::\s*((?:[^=]|=>)+?))?\s*(?:=(?![=>])\s*(.+))?", re.DOTALL)
_LAMBDA = re.compile(r"\s{0,200}(?:\w+ ?= ?)?lambda [^:]{1,200}")
"""Matches an argument up to a comma that separates a lambda's parameters."""
_DEFINES = re.compile(r"\b(def|function|fn|func|class)\s+$")
_RETURNS = re.compile(r"[ \t]*(?:->|→|:(?=[ \t]*[A-Za-z]\S*[ \t]*(?:;|$)))[ \t]*([^\n:;{=#]+)", re.MULTILINE)
_BODY = re.compile(r"[^\n]*(?:\{|:[ \t]*(?:$|#|return\b|pass\b))", re.MULTILINE)
_LITERAL = re.compile(r"""-?\d[\d_]*(?:\.\d*)?(?:e-?\d+)?|"[^"]*"|'[^']*'|(?i:true|false|none|null)""")
_TYPE_NAME = re.compile(r"(?!True|False)(?:[A-Z]|(?:list|dict|tuple|set)\b)")
_SCALARS = {"str", "string", "int", "float", "number", "bool", "boolean", "bytes", "void", "None"}
_SYNONYMS = {"string": "str", "boolean": "bool", "int": "number", "float": "number", "void": "None"}


class Parameter(Shape):
    name: str
    required: bool = False
    default: str | float | bool | None = None
    type: str | None = None
    kind: Literal["any", "positional", "keyword", "rest", "rest-keywords"] = "any"


@dataclass(frozen=True)
class Call:
    """One occurrence of `name(arguments)` in a text."""

    name: str
    arguments: tuple[str, ...]
    text: str
    line: int
    """The zero-based line number of the name."""
    returns: str | None
    defines: str
    """The preceding keyword, such as `def` or `class`, if any."""
    has_body: bool


def find_calls(code: str) -> list[Call]:
    """Return each call or declaration with balanced brackets, ordered by start position."""
    calls: list[tuple[int, Call]] = []
    open_brackets: list[tuple[re.Match[str], int, list[int]]] = []
    line = position = 0
    for token in _TOKEN.finditer(code):
        line, position = line + code.count("\n", position, token.start()), token.start()
        if token["name"] or token[0] in ("(", "[", "{"):
            open_brackets.append((token, line, [token.end() - 1]))
        elif (
            token[0] == ","
            and open_brackets
            and not _LAMBDA.fullmatch(code, open_brackets[-1][2][-1] + 1, position)
        ):
            open_brackets[-1][2].append(position)
        elif token[0] in (")", "]", "}") and open_brackets:
            head, first_line, separator_offsets = open_brackets.pop()
            if head["name"] and token[0] == ")" and position - head.start() <= _MAX_CALL_CHARS:
                calls.append(
                    (head.start(), _build_call(code, head, first_line, [*separator_offsets, position]))
                )
    return [call for _, call in sorted(calls, key=lambda item: item[0])]


def _build_call(code: str, head: re.Match[str], line: int, separator_offsets: list[int]) -> Call:
    raw_arguments = (code[start + 1 : end] for start, end in pairwise(separator_offsets))
    arguments = (_TOKEN.sub(lambda t: "" if t["comment"] else t[0], text).strip() for text in raw_arguments)
    end = separator_offsets[-1] + 1
    after = code[end : end + 200]
    returns = _RETURNS.match(after)
    return Call(
        name=head["name"],
        arguments=tuple(filter(None, arguments)),
        text=code[head.start() : end],
        line=line,
        returns=returns[1].strip() if returns else None,
        defines="".join(_DEFINES.findall(code[max(0, head.start() - 12) : head.start()])),
        has_body=bool(_BODY.match(after)),
    )


def parse_parameters(call: Call) -> list[Parameter] | None:
    """Parse the arguments of `call` as declared parameters. Return None if they are not valid ones."""
    parameters: list[Parameter] = []
    is_keyword_only = False
    for text in call.arguments:
        unstarred = text.lstrip("*.")
        if text == "/":
            parameters = [parameter.model_copy(update={"kind": "positional"}) for parameter in parameters]
        elif text == "*":
            is_keyword_only = True
        elif not (parts := _ARGUMENT.fullmatch(unstarred)):
            return None
        elif unstarred != text:
            parameters.append(Parameter(name=parts[1], kind="rest-keywords" if text[:2] == "**" else "rest"))
            is_keyword_only = True
        elif parameters or parts[1] not in ("self", "cls"):
            name, optional, annotation, default = parts.groups()
            kind: Literal["keyword", "any"] = "keyword" if is_keyword_only else "any"
            required = not optional and default is None
            parameters.append(
                Parameter(name=name, required=required, default=default, type=annotation, kind=kind)
            )
    return parameters


def has_declaration_syntax(call: Call) -> bool:
    """Return whether the syntax of `call` shows that it is a declaration."""
    has_marker = any(re.match(r"\w+\?|[*/]$", text) for text in call.arguments)
    returns = _is_scalar(call.returns) or _TYPE_NAME.match(call.returns or "")
    return bool(has_marker or returns or call.defines) or any(
        _is_scalar(p.type) for p in parse_parameters(call) or ()
    )


def iter_declaration_mismatches(
    call: Call, actual: Sequence[Parameter], returns: str | None
) -> Iterator[str]:
    """Yield each difference between a documented declaration and `actual`.

    Optional parameters may be omitted.
    """
    documented = parse_parameters(call)
    if documented is None:
        yield from iter_call_mismatches(call, actual, partial=True)
        return
    actual_by_name = {p.name: p for p in actual if not p.kind.startswith("rest")}
    is_variadic = len(actual_by_name) < len(actual)
    for parameter in documented:
        if parameter.name in actual_by_name:
            yield from _iter_parameter_mismatches(parameter, actual_by_name[parameter.name])
        elif not (is_variadic or parameter.kind.startswith("rest")):
            yield f"it has no parameter {parameter.name}"
    names = [p.name for p in documented]
    if documented and not any(p.kind.startswith("rest") for p in documented):
        yield from (
            f"{p.name} is required" for p in actual_by_name.values() if p.required and p.name not in names
        )
    ordered = [name for name, p in actual_by_name.items() if name in names and p.kind != "keyword"]
    if [name for name in names if name in ordered] != ordered:
        yield f"the order is {', '.join(ordered)}"
    if _types_differ(call.returns, returns):
        yield f"it returns {returns}, not {call.returns}"


def _iter_parameter_mismatches(documented: Parameter, actual: Parameter) -> Iterator[str]:
    if actual.required and not documented.required:
        yield f"{actual.name} is required"
    documented_default, default = _normalize_literal(documented.default), _normalize_literal(actual.default)
    if documented_default is not None and default is not None and documented_default != default:
        yield f"the default of {actual.name} is {actual.default}, not {documented.default}"
    if _types_differ(documented.type, actual.type):
        yield f"{actual.name} is {actual.type}, not {documented.type}"


def iter_call_mismatches(call: Call, actual: Sequence[Parameter], *, partial: bool) -> Iterator[str]:
    """Yield each reason why a documented call would fail.

    With `partial`, as in prose, arguments may be omitted.
    """
    positional, keywords, is_elided = [], [], False
    for text in call.arguments:
        if text.startswith(("*", "...", "…", "<")) or re.search(r"^\w+ ?\[$|\w\[,", text):
            is_elided = True
        elif keyword := re.match(r"([^\W\d]\w*)\s*(?:=(?![=>])|:\s)", text):
            keywords.append(keyword[1])
        else:
            positional.append(text)
    kinds = {p.kind for p in actual}
    positional_names = [p.name for p in actual if p.kind in ("any", "positional")]
    if "rest-keywords" not in kinds:
        keyword_names = {p.name for p in actual if p.kind in ("any", "keyword")}
        yield from (f"it takes no argument named {name}" for name in keywords if name not in keyword_names)
    if "rest" not in kinds and len(positional) > len(positional_names):
        yield f"it takes at most {len(positional_names)} by position, not {len(positional)}"
    if is_elided:
        return
    filled = positional_names[: len(positional)]
    if positional != filled and sorted(positional) == sorted(filled):
        yield f"the order is {', '.join(filled)}"
    if not partial or (positional and not keywords):
        supplied = {*filled, *keywords}
        yield from (f"{p.name} is required" for p in actual if p.required and p.name not in supplied)


def _normalize_literal(default: object) -> str | float | None:
    """Return a language-independent form of a literal, or None for a name or an expression."""
    text = str(default).strip()
    if default is None or not _LITERAL.fullmatch(text):
        return None
    if text[0] in "\"'":
        return f"'{text[1:-1]}'"
    return text.lower().replace("null", "none") if text.isalpha() else float(text.replace("_", ""))


def _is_scalar(annotation: str | None) -> bool:
    return (annotation or "").removesuffix("[]") in _SCALARS


def _types_differ(first: str | None, second: str | None) -> bool:
    """Compare built-in types only, because any other name may be an alias."""
    if first is None or second is None or not (_is_scalar(first) and _is_scalar(second)):
        return False
    return _SYNONYMS.get(first, first) != _SYNONYMS.get(second, second)
