"""The tech-doc pack: checks the calls, code blocks and relative links in documentation against an API."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Self
from urllib.parse import unquote

from pydantic import AliasChoices, Field

from anvil.engine.gate import DEFAULT_PATHS
from anvil.engine.text import format_count
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Document,
    Enumeration,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Passage,
    Shape,
    Subject,
    anchor_claim,
)
from anvil.packs.notations.markdown import Fragment, extract_fragments, find_relative_links, resolve_link
from anvil.packs.notations.surface import ApiIndex, Entry, Mention
from anvil.packs.tables import Table, unique

_GENERATED_PATHS = ("generated/", "_generated/", "_build/", "*.generated.*", "*.gen.md")
# These describe past versions, so they differ from today's API by design.
_CHANGELOG_PATHS = ("CHANGELOG*", "[Cc]hangelog*", "CHANGES*", "HISTORY*", "release[-_]notes*")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf")
_FILE_SUFFIXES = {
    *_IMAGE_SUFFIXES,
    *(".md", ".mdx", ".markdown", ".rst", ".txt", ".ipynb", ".csv", ".json", ".toml", ".yaml", ".yml"),
    *(".cfg", ".ini", ".xml", ".zip", ".py", ".js", ".ts", ".go", ".rs", ".java", ".c", ".h", ".cpp", ".sh"),
}
_EXPLICIT_ID = re.compile(r"""(?:\b(?:id|name)=["']?|\{:? ?#|^\((?=[\w.:-]+\)=))([\w.:-]+)""", re.MULTILINE)
_GENERATES_ANCHORS = re.compile(r"^(?:::: ?\w|`{3,}\{(?:eval-rst|include|auto)|--8<--|\{[%!{])", re.MULTILINE)


def _normalize_anchor(anchor: str) -> str:
    """Reduce `anchor` to lower-case letters and digits, the only part that all site generators agree on."""
    return "".join(filter(str.isalnum, anchor.casefold()))


class Section(Shape):
    anchor: str
    text: str = ""
    line: int | None = Field(default=None, ge=1)
    """The section's first line number in the page's file."""

    @cached_property
    def fragments(self) -> list[Fragment]:
        return extract_fragments(self.text)

    @cached_property
    def links(self) -> dict[str, Fragment]:
        return find_relative_links(self.fragments)


class Page(Shape):
    path: str
    title: str = ""
    sections: Annotated[list[Section], unique("anchor")] = []
    deleted: bool = Field(default=False, validation_alias=AliasChoices("deleted", "removed"))
    binary: bool = Field(default=False, validation_alias=AliasChoices("binary", "image"))
    bytes: int | None = None

    @cached_property
    def has_line_numbers(self) -> bool:
        return all(section.line for section in self.sections)

    @cached_property
    def anchors(self) -> set[str] | None:
        """The page's normalized anchors, or None if a site generator may add more."""
        text = "\n".join(section.text for section in self.sections)
        if not self.sections or _GENERATES_ANCHORS.search(text):
            return None
        anchors = [*(section.anchor for section in self.sections), *_EXPLICIT_ID.findall(text)]
        return set(map(_normalize_anchor, ["", "top", self.title, *anchors]))


@dataclass(frozen=True)
class PositionedSection:
    """A section with its position in the page and the API entries that it mentions."""

    page: Page
    section: Section
    passage: Passage
    mentions: dict[str, list[Mention]]

    def get_line_range(self, first: int = 0, last: int | None = None) -> tuple[int, int]:
        start = self.passage.start
        return start + first, start + (len(self.passage.lines) - 1 if last is None else last)


class Docs(Input):
    documents: Annotated[list[Page], unique("path")] = []
    api: Annotated[list[Entry], unique("name")] = []
    files: list[str] | None = None
    """Other files that links may target. If None, links to anything but a page are not checked."""

    @cached_property
    def pages_by_path(self) -> Table[Page]:
        return Table("page", self.documents, by="path")

    @cached_property
    def surface(self) -> ApiIndex:
        return ApiIndex(self.api)

    @cached_property
    def other_files(self) -> set[str]:
        return set(self.files or ())

    @cached_property
    def positioned_sections(self) -> dict[tuple[str, str], PositionedSection]:
        sections = {}
        for page in self.documents:
            start = 1
            mentioned = self.surface.iter_mentions([(s.anchor, s.text, s.fragments) for s in page.sections])
            for section, mentions in zip(page.sections, mentioned, strict=True):
                start = (page.has_line_numbers and section.line) or start
                passage = Passage(section.text.split("\n"), start, start)
                sections[page.path, section.anchor] = PositionedSection(page, section, passage, mentions)
                start += len(passage.lines)
        return sections

    def get_section(self, path: str, anchor: str) -> PositionedSection:
        if positioned := self.positioned_sections.get((self.pages_by_path[path].path, anchor)):
            return positioned
        raise Mismatch(f"{path} has no section {anchor!r}")

    def get_link_error(self, page: Page, link: str) -> str | None:
        """Return why `link` is broken, or None. Raise `Mismatch` if the input cannot determine it."""
        path, anchor = resolve_link(page.path, link)
        if target := self.pages_by_path.get(path):
            if target.deleted:
                return f"{path} is deleted"
            has_anchor = target.anchors is None or _normalize_anchor(anchor) in target.anchors
            return None if has_anchor or re.match(r"L\d", anchor) else f"{path} has no anchor #{anchor}"
        if path in self.other_files:
            return None
        # A link with no suffix or an HTML suffix targets the built site, and `pkg.name` an API object.
        suffix = posixpath.splitext(path)[1].lower()
        is_file = suffix not in ("", ".html") if "/" in link else suffix in _FILE_SUFFIXES
        if self.files is None or not is_file or path.startswith(".."):
            raise Mismatch(f"the input does not say whether {path} exists", "no-documents")
        return f"there is no file {path}"

    def without(self, secret: Sequence[Candidate]) -> Self:
        paths = {candidate.path for candidate in secret}
        pages = [Page(path=page.path) if page.path in paths else page for page in self.documents]
        return self.model_validate({**self.payload(), "documents": pages})


class SectionExists(Locator[Docs]):
    fact = "section"
    prompt_description = "The page has this section."
    doc_path: str
    anchor: str

    def recompute(self, data: Docs) -> Fact:
        positioned = data.get_section(self.doc_path, self.anchor)
        return Fact(self.doc_path, f"This is the section #{self.anchor}.", lines=positioned.get_line_range())

    @classmethod
    def suspects(cls, data: Docs) -> Iterator[Self]:
        return (cls(doc_path=path, anchor=anchor) for path, anchor in data.positioned_sections)


class ApiMention(Locator[Docs]):
    fact = "api-mention"
    prompt_description = "The section calls or declares this entry of the API."
    doc_path: str
    anchor: str
    api_name: str

    def get_mentions(self, data: Docs) -> tuple[PositionedSection, list[Mention]]:
        positioned = data.get_section(self.doc_path, self.anchor)
        entry = data.surface.resolve_entry(self.api_name, {})
        if entry is None or entry.name not in positioned.mentions:
            raise Mismatch(f"the section neither calls nor declares an entry {self.api_name!r} of the API")
        return positioned, positioned.mentions[entry.name]

    def recompute(self, data: Docs) -> Fact:
        positioned, mentions = self.get_mentions(data)
        return Fact(
            self.doc_path, f"The API has {mentions[0].entry.display_text}.", lines=positioned.get_line_range()
        )

    @classmethod
    def suspects(cls, data: Docs) -> Iterator[Self]:
        for (path, anchor), positioned in data.positioned_sections.items():
            yield from (cls(doc_path=path, anchor=anchor, api_name=name) for name in positioned.mentions)


class SignatureDrift(ApiMention):
    fact = "signature-drift"
    rule = "signature-drift"
    prompt_description = "The section's call or declaration of that entry differs from the API's signature."

    def recompute(self, data: Docs) -> Fact:
        positioned, mentions = self.get_mentions(data)
        mismatched = [mention for mention in mentions if mention.mismatches]
        if not mismatched:
            raise Mismatch(f"what the section shows agrees with {mentions[0].entry.display_text}")
        details = " ".join(
            f"{m.display_text} does not fit the API: {'; '.join(m.mismatches)}." for m in mismatched[:3]
        )
        lines = positioned.get_line_range(
            mismatched[0].line, max(m.line + m.call.text.count("\n") for m in mismatched)
        )
        return Fact(self.doc_path, f"{details} The API has {mismatched[0].entry.display_text}.", lines=lines)


class BrokenLink(Locator[Docs]):
    fact = "broken-link"
    rule = "broken-link"
    prompt_description = (
        "This relative link, as written in the section, leads to a page or anchor known not to exist."
    )
    doc_path: str
    anchor: str
    link: str

    def recompute(self, data: Docs) -> Fact:
        positioned = data.get_section(self.doc_path, self.anchor)
        fragment = positioned.section.links.get(unquote(self.link))
        if fragment is None:
            raise Mismatch(f"the section has no relative link {self.link!r}")
        if not (error := data.get_link_error(positioned.page, unquote(self.link))):
            raise Mismatch(f"the link {self.link} works")
        lines = positioned.get_line_range(fragment.line, fragment.line)
        return Fact(self.doc_path, f"The link {self.link} is broken: {error}.", lines=lines)

    @classmethod
    def suspects(cls, data: Docs) -> Iterator[Self]:
        for (path, anchor), positioned in data.positioned_sections.items():
            yield from (cls(doc_path=path, anchor=anchor, link=link) for link in positioned.section.links)


def _iter_checkable_items(
    positioned: PositionedSection,
) -> Iterator[tuple[str, str, Fragment, SectionExists | ApiMention]]:
    """Yield `(id, label, fragment, locator)` for each API mention, code block and link in a section."""
    path, anchor = positioned.page.path, positioned.section.anchor
    section_locator = SectionExists(doc_path=path, anchor=anchor)
    for name, (first, *_) in positioned.mentions.items():
        locator = ApiMention(doc_path=path, anchor=anchor, api_name=name)
        yield f"api:{name}", f"API: {first.entry.display_text}", first.fragment, locator
    call_lines = {mentions[0].fragment.line for mentions in positioned.mentions.values()}
    fences = [
        fragment
        for fragment in positioned.section.fragments
        if fragment.kind == "fence" and fragment.line not in call_lines
    ]
    yield from ((f"code:{n}", "", fragment, section_locator) for n, fragment in enumerate(fences, 1))
    yield from (
        (f"link:{link}", "", fragment, section_locator) for link, fragment in positioned.section.links.items()
    )


def _split_section(
    positioned: PositionedSection,
) -> Iterator[tuple[str, str, Passage, SectionExists | ApiMention]]:
    """Divide the section's text among its checkable items, so that each line is in one candidate."""
    lines, start = positioned.passage.lines, positioned.passage.start
    items = sorted(_iter_checkable_items(positioned), key=lambda item: item[2].line)
    if not items:
        yield (
            "text",
            "",
            positioned.passage,
            SectionExists(doc_path=positioned.page.path, anchor=positioned.section.anchor),
        )
    consumed = 0
    for name, label, fragment, locator in items:
        end = len(lines) if fragment.block_end == items[-1][2].block_end else fragment.block_end
        yield name, label, Passage(lines[consumed:end], start + consumed), locator
        consumed = end


def list_doc_candidates(data: Docs) -> Enumeration:
    candidates, documents, unchecked_count = [], [], 0
    for page in data.documents:
        part = {"documents": [page], "api": data.api, "files": data.files}
        make_candidate = partial(
            Candidate,
            path=page.path,
            binary=page.binary or page.path.lower().endswith(_IMAGE_SUFFIXES),
            deleted=page.deleted,
            size=page.bytes,
            part=part,
        )
        positioned_sections = [
            data.positioned_sections[page.path, section.anchor] for section in page.sections
        ]
        documents.append(
            Document(page.path, tuple(p.passage for p in positioned_sections), numbered=page.has_line_numbers)
        )
        if not positioned_sections:
            candidates.append(make_candidate(id=page.path, text=""))
        for positioned in positioned_sections:
            heading = f"Section #{positioned.section.anchor}"
            for name, label, passage, locator in _split_section(positioned):
                candidates.append(
                    make_candidate(
                        id=f"{page.path}#{positioned.section.anchor}:{name}",
                        title="\n".join(filter(None, [heading, label])),
                        text=passage.render() if page.has_line_numbers else "\n".join(passage.lines),
                        locator=locator.as_json(),
                    )
                )
                heading = ""
            for link in positioned.section.links:
                try:
                    data.get_link_error(page, link)
                except Mismatch:
                    unchecked_count += 1
    notes = [
        f"Not judged, as their targets are outside the input: {format_count(unchecked_count, 'link')}."
    ] * bool(unchecked_count)
    if data.documents and not data.api:
        notes.append("The input has no API, so no signature was compared.")
    return Enumeration(candidates, documents, notes)


def search_signatures(subject: Subject, name: str) -> Iterator[str]:
    for entry in subject.data.api:
        if any(name in entry_name for entry_name in (entry.name, *entry.aliases)):
            yield f"{entry.name}: {entry.display_text}"


SIGNATURE_TOOL = EvidenceTool(
    search_signatures,
    name="signature",
    description="List the API's signatures whose names hold this text.",
    max_items=20,
)


pack = Pack(
    id="tech-doc",
    title="Technical documentation",
    orientation="precision-first",
    format="doc-corpus-and-api-surface",
    input=Docs,
    convention="docs/corpus.json",
    source=list_doc_candidates,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, SIGNATURE_TOOL],
    locators=[SectionExists, ApiMention, SignatureDrift, BrokenLink],
    default_paths=(*DEFAULT_PATHS, *_GENERATED_PATHS, *_CHANGELOG_PATHS),
)
