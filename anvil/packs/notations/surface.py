"""Resolves the names used in documentation to the entries of an API."""

import builtins
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten

from anvil.packs.contract import Shape
from anvil.packs.notations.markdown import Fragment
from anvil.packs.notations.signatures import (
    Call,
    Parameter,
    find_calls,
    has_declaration_syntax,
    iter_call_mismatches,
    iter_declaration_mismatches,
    parse_parameters,
)

type Scope = Mapping[str, str | None]
"""The binding of each name in a page's code. None means that it is not known to be in the API."""

_INSTANCE = "()"
"""The suffix that marks a binding as an instance of a class, so that calling it is not a constructor call."""
_NOT_CODE = re.compile(
    r"(?:ba|z)?sh|shell.*|console|json5?|ya?ml|toml|ini|te?xt|diff|sql|css|html|jinja|mermaid"
)
_SIGNATURE_LABEL = re.compile(r"(?i)\W*(?:signature|签名)")
_PROGRAM_OUTPUT = re.compile(r"(?:[A-Z][a-z]+(?: [a-z]+)+|[A-Z]{4,}): ")
"""Matches program output, such as `Tool call: ` or `DEBUG: `, in a block with no language."""
_FROM_IMPORT = re.compile(r"\bfrom ([\w.]+) import (\([^()]*\)|[\w, ]+)")
_IMPORT_AS = re.compile(r"\bimport ([\w.]+) as (\w+)")
_ASSIGNMENT = re.compile(r"(?m)^[ \t]*(?:(?:const|let|var) )?(\w+) = (?:new )?(?:([\w.]+)\()?")
_WITH = re.compile(r"\bwith (?:([\w.]+)\()?.{0,300}? as (\w+)")


class Entry(Shape):
    """Something that can be called."""

    name: str
    signature: str = ""
    params: list[Parameter] | None = None
    returns: str | None = None
    aliases: list[str] = []
    """Alternative names, such as the one that a package re-exports."""
    language: str = ""
    """Code blocks in another language are ignored. `python` also matches `py` and `pycon`."""

    @cached_property
    def parsed_signature(self) -> Call | None:
        return next(iter(find_calls(self.signature)), None)

    @cached_property
    def parameters(self) -> list[Parameter] | None:
        """`params` merged with the parsed signature, or None if neither is available."""
        parsed = parse_parameters(self.parsed_signature) if self.parsed_signature else None
        if self.params is None:
            return parsed
        by_name = {parameter.name: parameter for parameter in parsed or ()}
        completed = []
        for explicit in self.params:
            overrides = {**explicit.model_dump(exclude_unset=True), "name": explicit.name.lstrip("*.")}
            completed.append(by_name.get(overrides["name"], explicit).model_copy(update=overrides))
        return completed

    @property
    def return_type(self) -> str | None:
        return self.returns or (self.parsed_signature.returns if self.parsed_signature else None)

    @property
    def display_text(self) -> str:
        names = (p.name + "?" * (not p.required) for p in self.params or ())
        return self.signature or f"{self.name}({', '.join(names)})"


@dataclass(frozen=True)
class Mention:
    """A call or a declaration of an entry, in a section."""

    entry: Entry
    call: Call
    fragment: Fragment
    is_declaration: bool

    @property
    def line(self) -> int:
        return self.fragment.line + self.call.line

    @property
    def display_text(self) -> str:
        return shorten(self.call.text, 160, placeholder=" ...)")

    @cached_property
    def mismatches(self) -> list[str]:
        """Each difference from the API's signature."""
        actual = self.entry.parameters
        if actual is None:
            return []
        if self.is_declaration:
            return list(iter_declaration_mismatches(self.call, actual, self.entry.return_type))
        return list(iter_call_mismatches(self.call, actual, partial=self.fragment.kind != "fence"))


def _strip_repl_output(fragment: Fragment) -> Fragment:
    """Keep only the input lines of a REPL transcript, because a traceback shows the library's code."""
    if not fragment.text.lstrip().startswith(">>>"):
        return fragment
    lines = (line.strip() for line in fragment.text.split("\n"))
    return fragment._replace(text="\n".join(line[4:] if line[:3] in (">>>", "...") else "" for line in lines))


def _refers_to_entry(entry: Entry, call: Call, fragment: Fragment, page: str) -> bool:
    """Return whether `call`, whose name resolves to `entry`, really refers to it."""
    if fragment.language:
        return fragment.language.startswith(entry.language[:2])
    if fragment.kind in ("fence", "indented"):
        return not _PROGRAM_OUTPUT.match(fragment.text.split("\n", call.line + 1)[call.line])
    # In prose, a lower-case word counts only if the package exports it or the page names its module.
    module = entry.name.rpartition(".")[0]
    is_word = fragment.kind == "span" and call.name.isalpha() and call.name.islower()
    return not (is_word and entry.language == "python" and "." in module and module not in page)


class ApiIndex:
    """An index of API entries by full and short name. An ambiguous name resolves to no entry."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries_by_name = {alias: entry for entry in entries for alias in entry.aliases}
        self.entries_by_name |= {entry.name: entry for entry in entries}
        self._entries_by_short_name: dict[str, Entry | None] = dict.fromkeys(dir(builtins))
        for name, entry in self.entries_by_name.items():
            *_, owner, last = ["", *name.split(".")]
            is_method = owner[:1].isupper()
            short = f"{owner}.{last}" if is_method else last
            if self._entries_by_short_name.setdefault(short, entry) is not entry:
                self._entries_by_short_name[short] = None
            if is_method:
                self._entries_by_short_name[last] = None

    def resolve_entry(self, name: str, scope: Scope) -> Entry | None:
        first, dot, rest = name.partition(".")
        if first not in scope:
            return self._look_up_name(name, self._entries_by_short_name)
        bound = scope[first]
        if bound is None or (bound.endswith(_INSTANCE) and not dot):
            return None
        return self._look_up_name(bound.removesuffix(_INSTANCE) + dot + rest, {}) or self.entries_by_name.get(
            name
        )

    def _look_up_name(self, name: str, short: Mapping[str, Entry | None]) -> Entry | None:
        """Look up a dotted name. A method is found under any alias of its class."""
        head, _, last = name.rpartition(".")
        owner = self.entries_by_name.get(head) or short.get(head)
        return self.entries_by_name.get(name) or (
            self.entries_by_name.get(f"{owner.name}.{last}") if owner else short.get(name)
        )

    def iter_mentions(
        self, sections: Sequence[tuple[str, str, Sequence[Fragment]]]
    ) -> Iterator[dict[str, list[Mention]]]:
        """For each `(anchor, text, fragments)` section of a page, yield its mentions by entry name."""
        code = [
            [_strip_repl_output(p) for p in items if p.kind != "link" and not _NOT_CODE.fullmatch(p.language)]
            for *_, items in sections
        ]
        calls = [
            [(fragment, call) for fragment in items for call in find_calls(fragment.text)] for items in code
        ]
        # A definition with a body is local to the page, unless the section is named after it.
        local_names = {
            call.name
            for (anchor, *_), items in zip(sections, calls, strict=True)
            for _, call in items
            if call.defines and call.has_body and (call.defines == "class" or anchor != call.name.lower())
        }
        scope = self._build_scope((fragment.text for items in code for fragment in items), local_names)
        page = "\n".join(text for _, text, _ in sections)
        for (_, text, _), items in zip(sections, calls, strict=True):
            lines = text.split("\n")
            mentions: dict[str, list[Mention]] = {}
            for fragment, call in items:
                entry = self.resolve_entry(call.name, scope)
                if entry and _refers_to_entry(entry, call, fragment, page):
                    has_signature_label = fragment.kind == "span" and _SIGNATURE_LABEL.match(
                        lines[fragment.line]
                    )
                    is_declaration = (
                        fragment.kind == "heading"
                        or bool(has_signature_label)
                        or has_declaration_syntax(call)
                    )
                    mentions.setdefault(entry.name, []).append(Mention(entry, call, fragment, is_declaration))
            yield mentions

    def _build_scope(self, blocks: Iterable[str], local_names: Iterable[str]) -> Scope:
        """Return the names that a page's code imports, assigns or defines (`local_names`)."""
        code = "\n".join(blocks)
        scope: dict[str, str | None] = dict.fromkeys(local_names)

        def bind_name(name: str, target: str | None) -> None:
            if scope.setdefault(name, target) != target:
                scope[name] = None

        for module, names in _FROM_IMPORT.findall(code):
            for name, alias in re.findall(r"(\w+)(?: as (\w+))?", names):
                bind_name(alias or name, f"{module}.{name}")
        for module, alias in _IMPORT_AS.findall(code):
            scope.setdefault(alias, module)
        for name, callee in _ASSIGNMENT.findall(code) + [match[::-1] for match in _WITH.findall(code)]:
            entry = self.resolve_entry(callee, scope)
            bind_name(
                name,
                entry.name + _INSTANCE if entry and entry.name.rpartition(".")[2][:1].isupper() else None,
            )
        return scope
