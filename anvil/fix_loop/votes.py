"""Parsing of PASS or FAIL votes, in English and Chinese. An invalid vote is an error, never a pass."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from anvil.engine.records import Severity
from anvil.engine.replies import MalformedReplyError

_EVIDENCE = re.compile(r"(?:[-*]\s*)?(?:证据：|Evidence:)")
_FILES = re.compile(r"(?i)(?:文件|files)\s*=\s*([^;；]*)")
_COMMANDS = re.compile(r"(?i)(?:命令|commands)\s*=\s*([^;；]*)")
_FILE = re.compile(r"(?<![\w@./-])[\w@./-]*\w\.[a-zA-Z][a-zA-Z0-9]{0,5}(?![a-zA-Z0-9_])")
_PRODUCT_NAME = re.compile(r"(?:Node|Next|Nuxt|Vue|React|Express)\.js")
_HEADING = re.compile(r"#{1,6}\s*(?:发现|Finding)\s*\w*\s*[:：]?\s*(.*)")
_SUGGESTIONS = re.compile(r"(?i)##\s+(?:建议（非阻塞）|Suggestions \(non-blocking\))")
_LABELS = frozendict(
    {
        "Severity": "严重程度|Severity",
        "Issue": "问题|Issue",
        "Violated agreement & expected behavior": "违反的(?:约定与期望(?:行为)?|契约(?:或期望行为)?)"
        "|Violated agreement(?: & expected behavior)?|Contract(?: or expected behavior)? violated",
        "Evidence": "证据|Evidence",
        "Verification command": "(?:需要运行的)?验证命令|Verification commands?(?: to run)?",
    }
)
_FIELDS = frozendict(
    {
        name: re.compile(rf"(?i)[-*+]\s*(?:\*\*)?(?:{label})(?:\*\*)?\s*[:：](?:\*\*)?\s*(.*)")
        for name, label in _LABELS.items()
    }
)
_BLOCKING_SEVERITIES: frozendict[str, Severity] = frozendict(
    {"high": "high", "高": "high", "medium": "medium", "中": "medium"}
)
_MISSING_FILE_HINT = "does not exist. Give each file's path from the top of the repository"
_SOURCE_EXTENSIONS = (
    "py",
    "js",
    "ts",
    "tsx",
    "jsx",
    "go",
    "rs",
    "java",
    "rb",
    "cpp",
    "md",
    "toml",
    "yml",
    "yaml",
)


class BlockingFinding(NamedTuple):
    """One blocking finding of a FAIL."""

    title: str
    severity: Severity
    issue: str
    expected: str
    evidence: str
    command: str
    files: tuple[str, ...]
    """The repository paths of the files that it cites."""


class Vote(NamedTuple):
    verdict: Literal["PASS", "FAIL"]
    summary: str
    blocking_findings: tuple[BlockingFinding, ...] = ()
    suggestions: tuple[str, ...] = ()


class CitationIndex:
    """The files that a vote may cite. `occurs_in_code` recognises identifiers such as `res.json`."""

    def __init__(
        self, paths: Iterable[str], occurs_in_code: Callable[[str], object] = lambda name: False
    ) -> None:
        self._by_name: dict[str, list[str]] = {}
        self._irregular_paths: list[str] = []  # Paths such as `app/[id]/my page.tsx` need a literal search.
        for path in sorted(set(paths), key=len, reverse=True):
            self._by_name.setdefault(path.rpartition("/")[2], []).append(path)
            if re.search(r"[^\w@./-]", path) and "." in path:
                self._irregular_paths.append(path)
        self._occurs_in_code = occurs_in_code
        self._extensions = {*_SOURCE_EXTENSIONS, *(name.rpartition(".")[2] for name in self._by_name)}

    def resolve_path(self, citation: str) -> str | None:
        """Return the path that equals `citation`, or the only path that ends with it."""
        citation = citation.removeprefix("./")
        same_name_paths = self._by_name.get(citation.rpartition("/")[2], [])
        suffix_matches = [path for path in same_name_paths if path.endswith(f"/{citation}")]
        return (
            citation
            if citation in same_name_paths
            else suffix_matches[0]
            if len(suffix_matches) == 1
            else None
        )

    def find_cited_paths(self, text: str, *, all_are_files: bool = False) -> tuple[list[str], list[str]]:
        """Return the paths that `text` cites, and the cited file names that do not exist."""
        cited_paths, missing = [], []
        text = re.sub(r"\w+://\S+", "", text)
        for irregular_path in self._irregular_paths:
            if irregular_path in text:
                cited_paths.append(irregular_path)
                text = text.replace(f"./{irregular_path}", " ").replace(irregular_path, " ")
        for match in _FILE.finditer(text):
            # Chinese has no spaces, so the match may include preceding words.
            name = (
                match[0]
                if self.resolve_path(match[0])
                else re.sub(r"^.*[\u3400-\u9fff](?=[\w./-]*\w\.)", "", match[0])
            )
            is_call = text[match.end() : match.end() + 1] == "("
            is_file_name = name.rpartition(".")[2] in self._extensions and not is_call
            if path := self.resolve_path(name):
                cited_paths.append(path)
            elif all_are_files or (
                is_file_name and not _PRODUCT_NAME.fullmatch(name) and not self._occurs_in_code(name)
            ):
                missing.append(name)
        return cited_paths, missing


def strip_emphasis(line: str) -> str:
    """Remove the Markdown bold, underline or backticks around `line`."""
    line = re.sub(r"^\*{1,2}(.+?)\*{1,2}$", r"\1", line.strip())
    return re.sub(r"^`+(.+?)`+$", r"\1", re.sub(r"^__([^_]+)__$", r"\1", line)).strip()


def parse_vote(text: str, files: CitationIndex) -> Vote:
    """Parse a vote. Raise `MalformedReplyError` with the violated requirement if it is invalid."""
    first_line, *lines = [line.strip() for line in text.split("\n") if line.strip()] or ["(empty)"]
    suggestions_index = next((n for n, line in enumerate(lines) if _SUGGESTIONS.fullmatch(line)), len(lines))
    suggestions = tuple(
        line.lstrip("-*+ ") for line in lines[suggestions_index + 1 :] if not _EVIDENCE.match(line)
    )
    verdict = strip_emphasis(first_line).upper()
    if verdict == "PASS":
        return Vote("PASS", _parse_pass_summary(lines, suggestions_index, files), (), suggestions)
    if verdict != "FAIL":
        raise MalformedReplyError(f"the first line must be PASS or FAIL, and is: {first_line[:500]}")
    starts = [n for n, line in enumerate(lines[:suggestions_index]) if _HEADING.match(line)]
    if not starts:
        raise MalformedReplyError("FAIL has no blocking finding: a `## Finding` section is required")
    sections = [lines[start:end] for start, end in zip(starts, [*starts[1:], suggestions_index], strict=True)]
    blocking_findings = tuple(
        _parse_blocking_finding(number, section, files) for number, section in enumerate(sections, 1)
    )
    return Vote(
        "FAIL", blocking_findings[0].issue.partition("\n")[0].replace("`", ""), blocking_findings, suggestions
    )


def _parse_pass_summary(lines: Sequence[str], suggestions_index: int, files: CitationIndex) -> str:
    evidence_index = next((n for n, line in enumerate(lines) if _EVIDENCE.match(line)), None)
    if evidence_index is None:
        raise MalformedReplyError("PASS has no evidence line (Evidence: files=...; commands=...)")
    if evidence_index == 0 or suggestions_index == 0:
        raise MalformedReplyError("PASS has no summary line before its evidence line")
    file_list, commands = _FILES.search(lines[evidence_index]), _COMMANDS.search(lines[evidence_index])
    cited_paths, missing = files.find_cited_paths(file_list[1] if file_list else "", all_are_files=True)
    if not cited_paths and not missing:
        raise MalformedReplyError("the evidence line of PASS names no file (files= a path with an extension)")
    if not (commands and commands[1].strip()):
        raise MalformedReplyError("the evidence line of PASS names no command (commands= what was run)")
    if missing:
        raise MalformedReplyError(f"PASS cites {missing[0]}, which {_MISSING_FILE_HINT}")
    return lines[0]


def _parse_blocking_finding(number: int, section: Sequence[str], files: CitationIndex) -> BlockingFinding:
    values: dict[str, list[str]] = {name: [] for name in _FIELDS}
    current: list[str] = []
    for line in section[1:]:
        field = next(((name, m[1]) for name, label in _FIELDS.items() if (m := label.fullmatch(line))), None)
        if field:
            current, line = values[field[0]], field[1]
        elif re.match(r"#{1,6}\s", line):
            current = []
        current.append(line)
    # The severity must be on its label's line, and must be high or medium.
    severity = _BLOCKING_SEVERITIES.get("".join(values["Severity"][:1]).lower())
    texts = {name: "\n".join(lines).strip() for name, lines in values.items()} | {"Severity": severity or ""}
    if (missing_fields := [name for name, text in texts.items() if not text]) or severity is None:
        raise MalformedReplyError(
            f"FAIL finding {number} is missing required fields: {', '.join(missing_fields)}"
        )
    _, issue, expected, evidence, command = texts.values()
    cited_paths, missing = files.find_cited_paths(evidence)
    if missing:
        raise MalformedReplyError(
            f"FAIL finding {number} cites {missing[0]} as evidence, which {_MISSING_FILE_HINT}"
        )
    title = _HEADING.sub(r"\1", section[0])
    cited_paths = cited_paths or files.find_cited_paths(f"{title} {issue} {expected} {command}")[0]
    return BlockingFinding(
        title, severity, issue, expected, evidence, command, tuple(dict.fromkeys(cited_paths))
    )
