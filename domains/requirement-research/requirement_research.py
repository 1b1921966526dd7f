"""The requirement-research pack: reviews each interview utterance with its speaker and timestamp."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, Self

from anvil.engine.text import format_count
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    EvidenceError,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Subject,
)
from anvil.packs.anchoring import make_attributing_anchorer
from anvil.packs.tables import Table, unique

_TIMESTAMP = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d)(?:[.,]\d+)?")
_CONTEXT_TURNS = 5


class Utterance(Shape):
    t: str = ""
    speaker: str = ""
    text: str
    redacted: bool = False
    withdrawn: bool = False
    bytes: int | None = None

    @property
    def time_in_seconds(self) -> int | None:
        if match := _TIMESTAMP.fullmatch(self.t):
            return int(match[1] or 0) * 3600 + int(match[2]) * 60 + int(match[3])
        return None


class Participant(Shape):
    id: str = ""
    role: str = ""
    withdrawn: bool = False


class Session(Shape):
    id: str
    participant: Participant = Participant()
    started_at: str = ""
    utterances: list[Utterance]
    withdrawn: bool = False

    @cached_property
    def has_speaker_names(self) -> bool:
        return any(utterance.speaker for utterance in self.utterances)


class Turn(NamedTuple):
    """An utterance in its session."""

    session: Session
    position: int

    @property
    def utterance(self) -> Utterance:
        return self.session.utterances[self.position]

    @property
    def path(self) -> str:
        return f"interview/{self.session.id}/{self.position}"

    @property
    def withdrawn(self) -> bool:
        return self.utterance.withdrawn or self.session.withdrawn or self.session.participant.withdrawn

    @property
    def is_hidden(self) -> bool:
        return self.withdrawn or self.utterance.redacted

    @property
    def label(self) -> str:
        utterance, participant = self.utterance, self.session.participant
        role = f" ({participant.role})" if participant.role and utterance.speaker == participant.id else ""
        return f"{utterance.speaker or 'an unnamed speaker'}{role}" + (
            f" at {utterance.t}" if utterance.t else ""
        )


class Interviews(Input):
    sessions: Annotated[list[Session], unique("id")] = []
    notes: list[Any] = []

    @cached_property
    def sessions_by_id(self) -> Table[Session]:
        return Table("session", self.sessions)

    @cached_property
    def turns_by_path(self) -> dict[str, Turn]:
        turns = (
            Turn(session, position)
            for session in self.sessions
            for position in range(len(session.utterances))
        )
        return {turn.path: turn for turn in turns}

    def get_turn(self, session_id: str, position: int) -> Turn:
        session = self.sessions_by_id[session_id]
        if not 0 <= position < len(session.utterances):
            raise Mismatch(f"{session.id} has no utterance {position}; they are numbered from 0")
        if (turn := Turn(session, position)).is_hidden:
            raise Mismatch(f"{turn.path} was withdrawn or redacted", "no-documents")
        return turn

    def masked(self, found: set[str]) -> Self:
        """Mask secrets, and also erase withdrawn and redacted text so that it is never stored."""
        payload = self.payload()
        for session, stored in zip(self.sessions, payload.get("sessions", ()), strict=True):
            for position, utterance in enumerate(stored["utterances"]):
                if Turn(session, position).is_hidden:
                    utterance["text"] = ""
        return Input.masked(self.model_validate(payload), found)


class UtteranceLocator(Locator[Interviews]):
    fact = "utterance"
    prompt_description = (
        "The utterance exists, with that speaker and time. Its path ends in its session and index."
    )
    session_id: str
    utterance_index: int
    t: str | None = None
    speaker: str | None = None

    def recompute(self, data: Interviews) -> Fact:
        turn = data.get_turn(self.session_id, self.utterance_index)
        recomputed = {"t": turn.utterance.t, "speaker": turn.utterance.speaker}
        return Fact(turn.path, self.check_and_describe(turn), recomputed)

    def check_and_describe(self, turn: Turn) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        return f"Said by {turn.label} in {turn.session.id}."

    @classmethod
    def from_turn(cls, turn: Turn) -> Self:
        return cls(session_id=turn.session.id, utterance_index=turn.position)

    @classmethod
    def suspects(cls, data: Interviews) -> Iterator[Self]:
        return map(cls.from_turn, data.turns_by_path.values())


class Unattributed(UtteranceLocator):
    fact = "unattributed"
    rule = "unattributed"
    prompt_description = "The utterance has no speaker, in a session that names its speakers."

    def check_and_describe(self, turn: Turn) -> str:
        if turn.utterance.speaker or not turn.session.has_speaker_names:
            raise Mismatch(f"{turn.path} has a speaker, or its session names none")
        return f"{turn.path} has no speaker, so nothing in it can be credited to the participant."


class OutOfOrder(UtteranceLocator):
    fact = "out-of-order"
    rule = "out-of-order"
    prompt_description = "The utterance is timed before the one that precedes it."

    def check_and_describe(self, turn: Turn) -> str:
        previous, current = turn.session.utterances[max(turn.position - 1, 0)], turn.utterance
        if (
            previous.time_in_seconds is None
            or current.time_in_seconds is None
            or previous.time_in_seconds <= current.time_in_seconds
        ):
            raise Mismatch(f"{turn.path} is in order")
        return f"{turn.path} is timed {current.t}, before the utterance that precedes it, at {previous.t}."


class UtterancePair(Locator[Interviews]):
    fact = "pair"
    prompt_description = (
        "Both utterances exist. For a contradiction: report it once from each side, and pick neither."
    )
    session_id: str
    utterance_index: int
    other_session_id: str
    other_utterance_index: int

    def recompute(self, data: Interviews) -> Fact:
        first = data.get_turn(self.session_id, self.utterance_index)
        second = data.get_turn(self.other_session_id, self.other_utterance_index)
        if first.path == second.path:
            raise Mismatch("a pair is two different utterances")
        statement = f"Said by {first.label} in {first.session.id}, and set against {second.path}."
        return Fact(first.path, statement, beside=(second.path,))

    @classmethod
    def suspects(cls, data: Interviews) -> Iterator[Self]:
        for first, second in pairwise(data.turns_by_path.values()):
            yield cls(
                session_id=first.session.id,
                utterance_index=first.position,
                other_session_id=second.session.id,
                other_utterance_index=second.position,
            )


def list_utterances(data: Interviews) -> Enumeration:
    part = {"sessions": data.sessions, "notes": data.notes}
    candidates = [
        Candidate(
            id=path,
            path=path,
            title=f"[{turn.label}]",
            text=turn.utterance.text,
            locator=UtteranceLocator.from_turn(turn).as_json(),
            key=f"interview/{turn.session.id}",
            binary=turn.utterance.redacted,
            deleted=turn.withdrawn,
            size=turn.utterance.bytes,
            part=part,
        )
        for path, turn in data.turns_by_path.items()
    ]
    note = f"Only utterances are reviewed, not the researcher's {format_count(len(data.notes), 'note')}."
    return Enumeration(candidates, notes=[note] if data.notes else [])


def read_surrounding_utterances(subject: Subject, path: str) -> Iterator[str]:
    if path not in subject.documents:
        raise EvidenceError(f"{path} is absent or may not be read.")
    session, position = subject.data.turns_by_path[path]
    for neighbor_position in range(position - _CONTEXT_TURNS, position + _CONTEXT_TURNS + 1):
        if (turn := Turn(session, neighbor_position)).path in subject.documents:
            yield f"{turn.path} [{turn.label}]: {turn.utterance.text}"


AROUND_TOOL = EvidenceTool(
    read_surrounding_utterances,
    name="around",
    description="Read an utterance with the five before it and the five after it.",
)


pack = Pack(
    id="requirement-research",
    title="Requirement research",
    orientation="recall-first",
    format="interview-corpus",
    input=Interviews,
    convention="interviews/corpus.json",
    source=list_utterances,
    anchorer=make_attributing_anchorer(
        lambda data, path: UtteranceLocator.from_turn(data.turns_by_path[path])
    ),
    tools=[READ, SEARCH, AROUND_TOOL],
    locators=[UtteranceLocator, UtterancePair, Unattributed, OutOfOrder],
    default_paths=(),
)
