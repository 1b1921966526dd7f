"""Model calls whose input is split and sent again if it exceeds the model's context length."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from weakref import WeakKeyDictionary

from anvil.engine.bundles import split_candidate
from anvil.engine.records import hash_json
from anvil.engine.rules import select_rules
from anvil.engine.settings import Settings
from anvil.models.budget import BudgetExhausted
from anvil.models.messages import ContextLengthExceeded, ModelFailure, Prompt, Reply, Request
from anvil.models.replay import ReplayBackend
from anvil.models.session import ModelSession
from anvil.pipeline.planning import Bundle

type CallError = ModelFailure | BudgetExhausted

CONTEXT_LENGTH_REMEDY = (
    "Raise the server's context length (OLLAMA_CONTEXT_LENGTH for Ollama, --ctx-size for llama.cpp) "
    "and any context_tokens of the model config, or lower max_output_tokens or max_tool_calls."
)
_MIN_SPLIT_CHARS = 500
"""A candidate of at most this many characters is not split."""
_MAX_UNSPLITTABLE_FAILURES = 3


def split_bundle(bundle: Bundle) -> list[Bundle]:
    """Split `bundle` between its candidates, or else within its only candidate, whose id each part keeps.

    The result is empty if `bundle` is too small to split.
    """
    groups = split_sequence(bundle.candidates)
    candidate = bundle.candidates[0]
    if not groups and len(candidate.text) > _MIN_SPLIT_CHARS:
        # With a limit of exactly half, a split at a line boundary would leave a small third part.
        max_chars = len(candidate.text) * 3 // 5 + len(candidate.title) + len(candidate.path)
        groups = [[replace(part, id=candidate.id)] for part in split_candidate(candidate, max_chars)]
    return [Bundle(group, *select_rules(bundle.rules, (c.path for c in group))) for group in groups]


def get_part_id(bundle: Bundle, part: Bundle) -> str:
    """Return the id that links the findings of `part` to its call: `bundle.id`, with a suffix if split."""
    return bundle.id if part is bundle else f"{bundle.id}/{hash_json(part.text, length=6)}"


def split_sequence[T](items: Sequence[T]) -> list[Sequence[T]]:
    """Return the two halves of `items`, or an empty list if it has only one item."""
    middle = len(items) // 2
    return [items[:middle], items[middle:]] if middle else []


@dataclass
class _ContextLimit:
    """A circuit breaker: the prompt lengths that one model accepted and rejected in one role and session."""

    semaphore: asyncio.Semaphore
    """Limits the calls in progress, so that a call checks the breaker shortly before it is sent."""
    first_split_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    max_accepted_chars: int = 0
    min_rejected_chars: float = inf
    """The length of the shortest rejected prompt that could not be split."""
    unsplittable_errors: list[ContextLengthExceeded] = field(default_factory=list)

    def get_predicted_error(self, char_count: int) -> ContextLengthExceeded | None:
        """Return a previous error if repeated failures show that a prompt of `char_count` cannot fit."""
        is_open = len(self.unsplittable_errors) >= _MAX_UNSPLITTABLE_FAILURES
        if is_open and self.max_accepted_chars < self.min_rejected_chars <= char_count:
            return self.unsplittable_errors[0]
        return None


_context_limits: WeakKeyDictionary[ModelSession, dict[str, _ContextLimit]] = WeakKeyDictionary()


@dataclass(frozen=True)
class SplittingCall[InputT, ResultT]:
    """A model call that is repeated on the parts of its input after a `ContextLengthExceeded`."""

    session: ModelSession
    model: str
    settings: Settings
    sample: str
    build_prompt: Callable[[InputT], Prompt]
    split_input: Callable[[InputT], Sequence[InputT]]
    """Returns the parts of an input, or none if it cannot be split."""
    send_prompt: Callable[[InputT, Prompt], Awaitable[ResultT]]

    async def request_parts(self, whole: InputT) -> list[tuple[InputT, ResultT | CallError]]:
        """Return the parts that together make up `whole`, in order, each with its result or its error."""
        prompt = self.build_prompt(whole)
        identity = self.session.get_backend(self.model, self.settings).get_cache_identity(None)
        limits, key = _context_limits.setdefault(self.session, {}), hash_json(identity, prompt.role)
        if key not in limits:
            # Twice the concurrency keeps the session busy while some calls run tools or wait for a retry.
            limits[key] = _ContextLimit(asyncio.Semaphore(2 * self.session.settings.concurrency))
        async with limits[key].semaphore:
            return await self._request_or_split(whole, prompt, limits[key], is_whole=True)

    async def _request_or_split(
        self, part: InputT, prompt: Prompt, limit: _ContextLimit, *, is_whole: bool = False
    ) -> list[tuple[InputT, ResultT | CallError]]:
        char_count = len(prompt.system) + len(prompt.user)
        marker = Request(prompt=prompt, sample=f"{self.sample}/split")
        error = limit.get_predicted_error(char_count)
        is_predicted = error is not None
        if error is None and not (self._has_split_marker(marker) and self.split_input(part)):
            try:
                result = await self.send_prompt(part, prompt)
            except ContextLengthExceeded as context_error:
                error = context_error
            except (ModelFailure, BudgetExhausted) as other_error:
                return [(part, other_error)]
            else:
                limit.max_accepted_chars = max(limit.max_accepted_chars, char_count)
                return [(part, result)]
        subparts = self.split_input(part)
        if error is not None and not subparts:
            if not is_predicted:
                error = ContextLengthExceeded(
                    f"the instructions and the smallest part of the input exceed the context length of "
                    f"{self.model} ({error}). {CONTEXT_LENGTH_REMEDY}",
                    error.raw,
                )
                limit.min_rejected_chars = min(limit.min_rejected_chars, char_count)
                limit.unsplittable_errors.append(error)
            return [(part, error)]
        if is_whole:
            # Until a prompt is known to fit, only one input is split at a time.
            async with limit.first_split_lock:
                if not limit.max_accepted_chars:
                    return await self._request_subparts(subparts, marker, limit)
        return await self._request_subparts(subparts, marker, limit)

    async def _request_subparts(
        self, subparts: Sequence[InputT], marker: Request, limit: _ContextLimit
    ) -> list[tuple[InputT, ResultT | CallError]]:
        results = []
        for subpart in subparts:  # Depth first, so that the breaker opens after few requests.
            results += await self._request_or_split(subpart, self.build_prompt(subpart), limit)
        # A split with no success is not saved, because the user's remedy is to raise the context length.
        if not all(isinstance(result, ModelFailure | BudgetExhausted) for _, result in results):
            self._save_split_marker(marker)
        return results

    def _has_split_marker(self, marker: Request) -> bool:
        """Whether a previous run split the prompt of `marker`, according to the recording or the cache."""
        backend = self.session.get_backend(self.model, self.settings)
        if isinstance(backend, ReplayBackend):
            return hash_json(marker.part_hashes) in backend.recordings
        return self.session.store.get_reply(self._get_cache_key(marker)) is not None

    def _save_split_marker(self, marker: Request) -> None:
        """Cache and record an empty reply to `marker`, which is never sent."""
        if self.session.get_backend(self.model, self.settings).is_paid:
            self.session.store.save_reply(self._get_cache_key(marker), Reply().model_dump_json())
        self.session.record_reply(self.model, marker, Reply())

    def _get_cache_key(self, marker: Request) -> str:
        identity = self.session.get_backend(self.model, self.settings).get_cache_identity(None)
        return hash_json(identity, self.settings.max_tool_calls, marker.part_hashes, length=32)
