"""Masking secret values in place. Lines, and the diff markers that begin them, are kept."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any
from zlib import crc32

lazy from ahocorasick_rs import AhoCorasick, Implementation, MatchKind

from anvil.engine.documents import Candidate
from anvil.engine.secret_arguments import find_argument_secrets
from anvil.engine.secret_assignments import find_assigned_secrets, is_secret_field
from anvil.engine.secret_formats import Span, find_formatted_secrets
from anvil.engine.secret_literals import find_literal_secrets
from anvil.engine.secret_proximity import find_nearby_secrets
from anvil.engine.secret_values import MAX_INSPECTED_CHARS, is_random

MASK = "[MASKED]"
"""Replaces text whose identity is irrelevant, such as the lines of a secret path."""
MASK_PATTERN = re.compile(r"\[MASKED(?:-\d+)?\]")
"""Matches `MASK`, and the numbered mask of one secret value, such as `[MASKED-48213]`."""

_FILE_HEADER = re.compile(r"\n\+\+\+ \"?([^\t\r\n\"]*)[^\n]*\n@@ ")
_MASK_DIGITS = 5


class _Secret(str):
    """A secret value with its mask, so that a set of values is enough to mask them consistently."""

    mask: str


def contains_mask(text: str) -> bool:
    return MASK_PATTERN.search(text) is not None


class _Masker:
    """Assigns one mask to each distinct value, and adds the value to `secrets`."""

    def __init__(self, secrets: set[str], path: str) -> None:
        self.secrets, self.path = secrets, path
        self.masks = {str(secret): secret.mask for secret in secrets if isinstance(secret, _Secret)}
        self.used_masks = set(self.masks.values())
        self.counts: Counter[str] = Counter()
        self.initial_secrets = frozenset(secrets)

    def get_mask(self, value: str, location: str) -> str:
        """The number derives from `location`, the file and variable of the first occurrence.

        It is independent of `value`, so it cannot confirm a guess, and of the secrets in other files.
        """
        digits = _MASK_DIGITS
        while value not in self.masks:
            self.counts[location] += 1
            checksum = crc32(f"{location} {self.counts[location]}".encode(errors="replace"))
            mask = f"[MASKED-{checksum % 10**digits:0{digits}}]"
            digits += 1
            if mask not in self.used_masks:
                secret = _Secret(value)
                secret.mask = self.masks[value] = mask
                self.used_masks.add(mask)
                self.secrets.discard(value)
                self.secrets.add(secret)
        return self.masks[value]

    def mask_detected(self, text: str, key: str) -> str:
        if key and "\n" not in text and is_secret_field(key, text):
            return self.get_mask(text, key)
        if len(text) < 8:
            return text
        text = text if text.isascii() else text.encode(errors="replace").decode()
        ascii_text = text.encode("ascii", errors="replace")
        get_path = _make_path_lookup(text, self.path)
        spans = [
            *find_assigned_secrets(text, ascii_text, get_path, self.initial_secrets),
            *find_nearby_secrets(text, ascii_text),
            *find_literal_secrets(text, ascii_text, get_path),
            *find_formatted_secrets(text, ascii_text),
            *find_argument_secrets(text, ascii_text),
            *_find_occurrences(text, self.initial_secrets),
        ]
        return self.replace_spans(text, spans, lambda span: f"{key} {get_path(span.start)} {span.name}")

    def replace_spans(self, text: str, spans: list[Span], get_location: Callable[[Span], str]) -> str:
        if not spans:
            return text
        self.used_masks.update(MASK_PATTERN.findall(text))
        parts, position = [], 0
        for span in _merge_spans(spans):
            parts += [
                text[position : span.start],
                self.get_mask(text[span.start : span.end], get_location(span)),
            ]
            position = span.end
        return "".join([*parts, text[position:]])


def _make_path_lookup(text: str, default_path: str) -> Callable[[int], str]:
    """A function from an offset of `text` to its file: the last diff header's, or else `default_path`."""

    @cache
    def index_headers() -> tuple[list[int], list[str]]:
        headers = list(_FILE_HEADER.finditer(text))
        return [header.start() for header in headers], [default_path, *(header[1] for header in headers)]

    def get_path(offset: int) -> str:
        offsets, paths = index_headers()
        return paths[bisect_right(offsets, offset)]

    return get_path


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    return merged


def _is_distinctive(value: str) -> bool:
    """Whether each occurrence of `value` is the secret, and not an ordinary word."""
    if len(value) >= 10 and not value.isalpha():
        return True
    return len(value) >= 8 and is_random(value[:MAX_INSPECTED_CHARS])


@lru_cache(maxsize=4)
def _build_automaton(secrets: frozenset[str], *, is_distinctive_only: bool = True) -> AhoCorasick:
    # A DFA takes quadratic time to build for a long periodic value.
    values = sorted(filter(_is_distinctive, secrets) if is_distinctive_only else filter(None, secrets))
    return AhoCorasick(values, MatchKind.LeftmostLongest, implementation=Implementation.ContiguousNFA)


def _find_occurrences(text: str, secrets: frozenset[str]) -> Iterator[Span]:
    if secrets and len(text) >= 8:
        yield from (
            Span(start, end) for _, start, end in _build_automaton(secrets).find_matches_as_indexes(text)
        )


def contains_secret(value: Any, secrets: frozenset[str]) -> bool:
    """Whether a string in `value`, which is text or JSON data, contains one of `secrets`."""
    texts: list[str] = []

    def collect_text(text: str, _key: str) -> str:
        texts.append(text)
        return text

    _map_strings(value, collect_text)
    joined = "\n".join(texts).encode(errors="replace").decode()
    return bool(_build_automaton(secrets, is_distinctive_only=False).find_matches_as_indexes(joined))


def _map_strings(value: Any, transform: Callable[[str, str], str], key: str = "") -> Any:
    """Apply `transform(string, key)` to JSON data. Unchanged containers are reused, to save memory."""
    result: Any = value
    if isinstance(value, str):
        result = transform(value, key)
    elif isinstance(value, dict):
        result = {name: _map_strings(item, transform, str(name)) for name, item in value.items()}
    elif isinstance(value, list | tuple):
        result = [_map_strings(item, transform) for item in value]
    return value if result is value or result == value else result


def mask_secrets(
    value: Any, secrets: set[str] | None = None, *, path: str = "", keep: Container[str] = ()
) -> Any:
    """Text or JSON data with its secrets masked. A secret detected anywhere is masked everywhere.

    `secrets` holds the values that earlier calls detected, which keep their masks, and gains the new ones.
    `path` is the file that `value` is the content of. A diff names its own files.
    A string in `keep`, such as a reviewed path, is returned unchanged.
    """
    masker = _Masker(set() if secrets is None else secrets, path)
    mask_once = cache(masker.mask_detected)  # Records repeat their paths, severities and statuses.
    masked = _map_strings(value, lambda text, key: text if text in keep else mask_once(text, key))
    if not (new_secrets := frozenset(masker.secrets - masker.initial_secrets)):
        return masked

    def mask_occurrences(text: str, key: str) -> str:
        spans = [] if text in keep else list(_find_occurrences(text, new_secrets))
        return masker.replace_spans(text, spans, lambda _span: key)

    return _map_strings(masked, mask_occurrences)


def mask_candidate_content(payload: Any, candidates: Sequence[Candidate]) -> Any:
    """Return `payload` with the text of `candidates` masked. Their ids, paths and short labels are kept."""
    content = "\n".join(candidate.text for candidate in candidates)
    names = "\n".join(f"{candidate.id} {candidate.path}" for candidate in candidates)

    def mask_content(text: str, _key: str) -> str:
        stripped = text.strip()
        if ("=" in stripped or len(stripped) >= 16) and stripped in content and stripped not in names:
            return re.sub(r".+", MASK, text)
        return text

    return _map_strings(payload, mask_content)
