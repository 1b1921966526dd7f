"""The market-research pack: reviews the seed sources for a question.

No page is fetched, so quotes are matched against the saved snippets.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

from anvil.engine.text import truncate_to_line
from anvil.packs import READ, SEARCH, Candidate, Enumeration, Fact, Input, Locator, Mismatch, Pack, Shape
from anvil.packs.anchoring import make_attributing_anchorer

_MIN_COPIED_CHARS = 40
"""Shorter snippets can be identical by chance."""


class Seed(Shape):
    url: str
    title: str = ""
    retrieved_at: str = ""
    snippet: str = ""
    paywalled: bool = False
    withdrawn: bool = False
    bytes: int | None = None

    @property
    def label(self) -> str:
        retrieved = f"retrieved {self.retrieved_at}" if self.retrieved_at else "no retrieval date"
        return "; ".join(
            filter(None, [truncate_to_line(self.title), retrieved, "paywalled" * self.paywalled])
        )

    @property
    def normalized_snippet(self) -> str:
        return " ".join(self.snippet.split())


class Research(Input):
    question: str = ""
    scope: dict[str, Any] = {}
    seed_sources: list[Seed] = []

    @cached_property
    def active_seeds_by_url(self) -> dict[str, list[Seed]]:
        """The seeds that were not withdrawn, by URL. One URL may have several."""
        by_url: dict[str, list[Seed]] = {}
        for seed in self.seed_sources:
            if not seed.withdrawn:
                by_url.setdefault(seed.url, []).append(seed)
        return by_url

    @cached_property
    def first_url_by_snippet(self) -> dict[str, str]:
        """The first http(s) URL that contains each snippet."""
        seeds = [seed for seed in self.seed_sources if _is_web_url(seed.url) and not seed.withdrawn]
        return {
            seed.normalized_snippet: seed.url
            for seed in reversed(seeds)
            if len(seed.normalized_snippet) >= _MIN_COPIED_CHARS
        }

    @cached_property
    def question_summary(self) -> str:
        scope = ", ".join(f"{name}: {value}" for name, value in self.scope.items())
        return truncate_to_line(self.question or "none given") + (
            f" ({truncate_to_line(scope)})" if scope else ""
        )

    def get_seeds(self, url: str) -> list[Seed]:
        if url not in self.active_seeds_by_url:
            raise Mismatch(f"{url} is no seed source, or was withdrawn")
        return self.active_seeds_by_url[url]


def _is_web_url(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


class SeedSource(Locator[Research]):
    fact = "source"
    prompt_description = "The URL is a seed source, and a quote beside it is from that source's snippet."
    url: str

    def recompute(self, data: Research) -> Fact:
        return Fact(
            self.url,
            f"From the saved snippet of {self.url} ({data.get_seeds(self.url)[0].label}). "
            "The page was not fetched: the quote is externally recheckable only. The question: "
            f"{data.question_summary}",
        )

    @classmethod
    def suspects(cls, data: Research) -> Iterator[Self]:
        return (cls(url=url) for url in data.active_seeds_by_url)


class UndatedSource(SeedSource):
    fact = "undated"
    rule = "undated-source"
    prompt_description = "A snippet of the source has no retrieval date."

    def recompute(self, data: Research) -> Fact:
        if all(seed.retrieved_at.strip() for seed in data.get_seeds(self.url)):
            raise Mismatch(f"{self.url} has a retrieval date")
        return Fact(self.url, f"{self.url} has no retrieval date, so nobody can recheck that version of it.")


class MissingSnippet(SeedSource):
    fact = "unquoted"
    rule = "no-snippet"
    prompt_description = "The source has no snippet."

    def recompute(self, data: Research) -> Fact:
        if any(seed.normalized_snippet for seed in data.get_seeds(self.url)):
            raise Mismatch(f"{self.url} has a snippet")
        return Fact(self.url, f"{self.url} has no snippet, so it supports nothing yet.")


class CopiedSnippet(SeedSource):
    fact = "copied"
    rule = "circular-sourcing"
    prompt_description = "The source repeats an earlier source's snippet word for word."
    original_url: str | None = None

    def recompute(self, data: Research) -> Fact:
        for seed in data.get_seeds(self.url):
            if (original := data.first_url_by_snippet.get(seed.normalized_snippet, self.url)) != self.url:
                statement = f"{self.url} repeats {original} word for word, so the two count as one source."
                return Fact(self.url, statement, {"original_url": original})
        raise Mismatch(f"{self.url} repeats no earlier source")


def list_seeds(data: Research) -> Enumeration:
    shared_fields = {"question": data.question, "scope": data.scope}
    counts: dict[str, int] = {}
    candidates = []
    for seed in data.seed_sources:
        counts[seed.url] = counts.get(seed.url, 0) + 1
        candidates.append(
            Candidate(
                id=f"{seed.url} ({counts[seed.url]})",
                path=seed.url,
                title=f"[{seed.label}. For the question: {data.question_summary}]",
                text=seed.snippet,
                locator=SeedSource(url=seed.url).as_json(),
                deleted=seed.withdrawn,
                size=seed.bytes,
                part={**shared_fields, "seedSources": [seed]},
            )
        )
    notes = [
        "The sources are seeds, not an enumeration: more remain to be found, and coverage counts only these.",
        "No page was fetched. Quotes are checked against saved snippets, and are externally recheckable.",
    ]
    if not candidates:
        notes[1] = "There are no seeds yet. Start with a round of source discovery."
    return Enumeration(candidates, notes=notes)


pack = Pack(
    id="market-research",
    title="Market research",
    orientation="recall-first",
    format="research-seed",
    input=Research,
    convention="research/seeds.json",
    source=list_seeds,
    anchorer=make_attributing_anchorer(lambda _, path: SeedSource(url=path)),
    tools=[READ, SEARCH],
    locators=[SeedSource, UndatedSource, MissingSnippet, CopiedSnippet],
    default_paths=(),
    admits=lambda candidate: _is_web_url(candidate.path),
    bounded=False,
)
