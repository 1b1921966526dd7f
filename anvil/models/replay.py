"""Record model replies in a JSON Lines file, and replay them as a backend."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal

from anvil.engine.errors import InputError, validate_input
from anvil.engine.records import Record, hash_json
from anvil.engine.specs import REPLAY
from anvil.filesystem import read_text, translate_file_errors, write_atomic
from anvil.models.messages import Backend, ModelFailure, Reply, Request
from anvil.packs.context import Workspace
from anvil.sources.files import iter_json_lines


class Recording(Record):
    """One request's hashes and its reply: a line of a recordings file."""

    format: Literal[1] = 1
    producer: str
    """The model or other source that produced the reply."""
    role: str
    label: str
    request: dict[str, str]
    """`Request.part_hashes`."""
    reply: Reply

    @classmethod
    def from_reply(cls, producer: str, request: Request, reply: Reply) -> Recording:
        prompt, reply = request.prompt, reply.model_copy(update={"native": None})
        return cls(
            producer=producer, role=prompt.role, label=prompt.label, request=request.part_hashes, reply=reply
        )


def serialize_recordings(recordings: Iterable[Recording]) -> bytes:
    """Serialize one JSON line per distinct request, in a deterministic order."""
    lines = {
        (r.role, r.label, hash_json(r.request)): r.model_dump_json(exclude_none=True) for r in recordings
    }
    return "".join(f"{line}\n" for _, line in sorted(lines.items())).encode()


def write_recordings(path: Path, recordings: Iterable[Recording]) -> None:
    """Write `recordings` to `path` atomically, so that a failure leaves the previous file intact."""
    with translate_file_errors(path, "Check the path and the free space."):
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_bytes(serialize_recordings(recordings))
        else:
            write_atomic(path.resolve(), serialize_recordings(recordings))


def describe_recording_sources(models: Iterable[str]) -> list[str]:
    """Return one note per producer of the recordings that the `replay:` specs in `models` name."""
    files = (Path(model.removeprefix(REPLAY)) for model in models if model.startswith(REPLAY))
    producers = {
        recording.producer for file in files for recording in ReplayBackend(file).recordings.values()
    }
    return [f"The replies are recordings. Their source: {producer}." for producer in sorted(producers)]


@cache
def _load_recordings(path: Path, _mtime_ns: int) -> dict[str, Recording]:
    recordings = (
        validate_input(Recording, item, source_name)
        for source_name, item in iter_json_lines(read_text(path), str(path))
    )
    return {hash_json(recording.request): recording for recording in recordings}


class ReplayBackend(Backend):
    is_paid = False

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"replay:{path}: no such file. Give a file that `--record` wrote.")
        self.path = path
        self.recordings = _load_recordings(path.resolve(), path.stat().st_mtime_ns)

    def get_cache_identity(self, workspace: Workspace | None) -> Any:
        return str(self.path)

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        # A recording that was made without tools also matches a request that offers them.
        for parts in (request.part_hashes, request.part_hashes | {"tools": hash_json([])}):
            if recording := self.recordings.get(hash_json(parts)):
                return recording.reply
        raise ModelFailure(
            f"{self.path.name} has no reply to this request: {self._describe_replay_miss(request)}."
        )

    def _describe_replay_miss(self, request: Request) -> str:
        prompt = request.prompt
        differences = [
            [
                part
                for part, part_hash in request.part_hashes.items()
                if r.request.get(part) not in (part_hash, hash_json([]))
            ]
            for r in self.recordings.values()
            if r.role == prompt.role
            and (r.label == prompt.label or r.request.get("material") == request.part_hashes["material"])
        ]
        if not differences:
            return f"nothing was recorded to {prompt.role} {prompt.label}"
        changed_parts = min(differences, key=len)
        return f"the {' and the '.join(changed_parts)} changed since it was recorded; record it again"
