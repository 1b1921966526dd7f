"""Evidence tools: their contract, their limits, and the `read` and `search` tools for all packs."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from pydantic import BaseModel, ValidationError

from anvil.engine.documents import Document
from anvil.engine.errors import AnvilError, format_validation_error, suggest_name
from anvil.engine.records import Record
from anvil.engine.schema import build_arguments_model, build_compact_schema
from anvil.packs.context import Subject

MAX_TOOLS = 8
MAX_CALLS = 20
MAX_ITEMS = 1000
MAX_BYTES = 262_144
_MAX_READ_LINES = 200
_MAX_LINE_CHARS = 400


class EvidenceError(AnvilError):
    """Raised by an evidence tool for a call that it cannot answer. The model receives the message."""


class Evidence(Record):
    """The result of one tool call."""

    items: tuple[str, ...]
    truncated: bool
    provenance: str

    def render(self) -> str:
        truncation_notice = ["[truncated: ask for less, or for the next part]"] if self.truncated else []
        return "\n".join([*self.items, *truncation_notice]) or "[nothing found]"


@dataclass(frozen=True)
class EvidenceTool:
    """A function that a model may call to gather evidence, with limits that the engine enforces.

    Attributes:
        function: `(subject, **arguments) -> lines`. The annotations of `arguments` are the tool's schema. It
            must reveal only paths that are in `subject.documents` or readable in `subject.workspace`.
        max_items: The maximum number of lines in one result.
        max_bytes: The maximum size of one result.
        max_calls: The maximum number of calls in one reviewer's pass.
        name: The name that the model sees. The default is the function's name.
        description: The description that the model sees. The default is the first line of the function's
            docstring.
    """

    function: Callable[..., Iterable[str]]
    max_items: int = 100
    max_bytes: int = 16_384
    max_calls: int = 8
    _: KW_ONLY
    name: str = ""
    description: str = ""

    def __post_init__(self) -> None:
        summary = inspect.cleandoc(self.function.__doc__ or "").partition("\n")[0]
        object.__setattr__(self, "name", self.name or self.function.__name__)
        object.__setattr__(self, "description", self.description or summary)

    @cached_property
    def arguments(self) -> type[BaseModel]:
        return build_arguments_model(self.function, skip=1)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return build_compact_schema(self.arguments)

    def run(self, subject: Subject, arguments: Mapping[str, Any]) -> Evidence:
        """Call the tool.

        Args:
            subject: The input and documents under review.
            arguments: The model's arguments. A None value counts as absent.

        Returns:
            The function's lines, truncated to `max_items` and `max_bytes`.

        Raises:
            EvidenceError: If `arguments` are invalid, or the function cannot answer.
        """
        try:
            validated = dict(
                self.arguments.model_validate({k: v for k, v in arguments.items() if v is not None})
            )
        except ValidationError as error:
            raise EvidenceError(format_validation_error(error, self.arguments.model_fields)) from None
        limit, remaining_bytes = min(self.max_items, MAX_ITEMS), min(self.max_bytes, MAX_BYTES)
        lines = list(islice(self.function(subject, **validated), limit + 1))
        items: list[str] = []
        for item in lines[:limit]:
            data = item.encode(errors="replace")
            items.append(data[:remaining_bytes].decode(errors="ignore"))
            if (remaining_bytes := remaining_bytes - len(data) - 1) <= 0:
                break
        formatted_arguments = ", ".join(f"{name}={value!r}" for name, value in validated.items())
        return Evidence(
            items=tuple(items), truncated=items != lines, provenance=f"{self.name}({formatted_arguments})"
        )


class Toolbox:
    """A pack's tools for one reviewer's pass. It counts calls and enforces their limits."""

    def __init__(self, subject: Subject, max_calls: int = MAX_CALLS) -> None:
        self.subject = subject
        self.tools: dict[str, EvidenceTool] = {tool.name: tool for tool in subject.pack.tools}
        self.max_calls = min(max_calls, MAX_CALLS)
        self.calls: Counter[str] = Counter()

    def call_tool(self, name: str, arguments: Mapping[str, Any]) -> Evidence:
        if name not in self.tools:
            raise EvidenceError(f"There is no tool {name!r}. {suggest_name(name, self.tools)}")
        if self.calls.total() >= self.max_calls or self.calls[name] >= self.tools[name].max_calls:
            raise EvidenceError("The limit on tool calls is reached. Answer with what you have.")
        self.calls[name] += 1
        return self.tools[name].run(self.subject, arguments)


def _get_readable_document(subject: Subject, path: str) -> Document | None:
    return subject.workspace.document(path) if subject.workspace else subject.corpus.get_document(path)


def read_lines(subject: Subject, path: str, start: int = 1) -> Iterator[str]:
    document = _get_readable_document(subject, path)
    if document is None:
        raise EvidenceError(f"{path} is absent or may not be read.")
    for row in document.rows:
        if row.new >= start and row.mark != "-":
            yield f"{row.new} {row.text}"


def search_text(subject: Subject, text: str) -> Iterator[str]:
    if not text.strip() or "\n" in text or "\0" in text:
        raise EvidenceError("Give some text of one line to search for.")
    for path in subject.workspace.containing(text) if subject.workspace else subject.documents:
        document = _get_readable_document(subject, path)
        for row in document.rows if document else ():
            if text in row.text and row.mark != "-":
                yield f"{path}:{row.new}: {_clip_line(row.text.strip(), text)}"


def _clip_line(line: str, query: str) -> str:
    """Return at most `_MAX_LINE_CHARS` characters of `line`, from its start or else around `query`."""
    offset = line.find(query.strip())
    start = 0 if offset + len(query) <= _MAX_LINE_CHARS else max(0, offset - _MAX_LINE_CHARS // 4)
    return line[start : start + _MAX_LINE_CHARS]


READ = EvidenceTool(
    read_lines,
    name="read",
    description="Read up to 200 lines of a path, from line `start`.",
    max_items=_MAX_READ_LINES,
)
"""The `read` tool, which returns up to 200 numbered lines of an admitted path."""
SEARCH = EvidenceTool(
    search_text,
    name="search",
    description="List the lines, in any path, that hold this literal text.",
    max_items=40,
)
"""The `search` tool, which returns up to 40 lines that contain a literal string."""
