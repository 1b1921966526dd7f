"""Recording a data set's variants from a model, or by file exchange for a model without an API."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anvil.datasets.cases import Variant, get_recording_path
from anvil.datasets.dataset import Dataset
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.records import hash_json
from anvil.engine.specs import REPLAY
from anvil.evaluation.experiments import ExperimentPlan, plan_experiment
from anvil.filesystem import translate_file_errors, write_atomic
from anvil.models.exchange.directory import ExchangeDirectory, build_reply, get_request_key
from anvil.models.exchange.state import PendingRequest, read_variant_hash
from anvil.models.exchange.tool_turns import FixedBackendSession
from anvil.models.messages import ModelFailure, Prompt, Reply, Request
from anvil.models.replay import Recording, ReplayBackend, serialize_recordings
from anvil.models.session import ModelSession
from anvil.packs.context import Subject, Workspace
from anvil.pipeline.setup import open_session
from anvil.pipeline.sync import run_blocking
from anvil.reporting.progress import show_progress_bar
from anvil.store.store import Store

_current_call: ContextVar[tuple[Subject | None, int]] = ContextVar("current_call")
"""The subject and the `max_tool_calls` of the model call that the current task makes."""


@dataclass(frozen=True)
class RecordingStatus:
    """The state of one variant's recording."""

    variant: str
    file: Path
    reply_count: int
    """The number of replies in the file."""
    added_count: int = 0
    """The number of replies that this call added."""
    unanswered: Mapping[str, PendingRequest] = field(default_factory=dict)
    cause: str = ""
    recorded: Mapping[str, str] = field(default_factory=dict)
    """The text of each reply that a request used, by the request's id in the file exchange."""


class _FileReplySession(FixedBackendSession):
    """Makes each call's subject and limit available to the backend, which receives only the request."""

    async def call_model[T](
        self, spec: str, prompt: Prompt, parse_reply: Callable[[str], T], **options: Any
    ) -> T:
        _current_call.set((options.get("subject"), (options.get("settings") or self.settings).max_tool_calls))
        return await super().call_model(spec, prompt, parse_reply, **options)


class _FileReplyBackend(ReplayBackend):
    """A backend that answers from recordings or reply files, and collects the unanswered requests."""

    def __init__(
        self, name: str, existing: Sequence[Recording], exchange: ExchangeDirectory | None, producer: str
    ) -> None:
        self.path = Path(name)
        self.recordings = {hash_json(recording.request): recording for recording in existing}
        self.exchange, self.producer = exchange, producer
        self.used: dict[str, Recording] = {}
        self.unanswered: dict[str, PendingRequest] = {}
        self.recorded: dict[str, str] = {}
        self._answers: dict[str, str] = {}
        """The texts that were read from `exchange`, by request key."""

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        # Release 0.1.0 exported and recorded requests without their tools.
        without_tools = Request(
            **{name: getattr(request, name) for name in Request.model_fields if name != "tools"}
        )
        requests = {get_request_key(r): r for r in (request, without_tools)}
        key = next((key for key in requests if key in self.recordings), None) or next(
            (key for key in requests if self._import_reply(key, requests[key])), None
        )
        if key is None:
            request_id = self._get_request_id(get_request_key(request))
            self.unanswered[request_id] = PendingRequest(request, *_current_call.get())
            raise ModelFailure("it is not answered yet")
        self.recorded[self._get_request_id(key)] = self.recordings[key].reply.text
        self.used[key] = self.recordings[key]
        return self.recordings[key].reply

    def _get_request_id(self, key: str) -> str:
        return hash_json(self.path.name, key, length=12)

    def _import_reply(self, key: str, request: Request) -> bool:
        """Record the exchange's answer to `request`, and return whether there is one."""
        if self.exchange and key not in self._answers:
            self._answers |= self.exchange.read_answers(self._get_request_id(key), key)
        if key in self._answers:
            reply = build_reply(self._answers[key], request)
            self.recordings[key] = Recording.from_reply(self.producer, request, reply)
        return key in self._answers

    async def replay_experiment(self, experiment_plan: ExperimentPlan) -> _FileReplyBackend:
        with Store(None) as store:
            await experiment_plan.run_reviews(_FileReplySession(experiment_plan.settings, store, self))
        return self


@dataclass(frozen=True)
class Recorder:
    """Records the variants in `names` (default: those without a model), by default in the data set."""

    dataset: Dataset
    names: Sequence[str] = ()
    repeats: int = 1
    output_directory: Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def record_from_model(self, model: str, producer: str | None = None) -> list[RecordingStatus]:
        """Record a model's replies. Only a complete recording replaces a file; paid replies stay cached."""
        experiment_plans = list(self._plan_variants(model))

        async def record_all_variants() -> list[RecordingStatus]:
            async with open_session(None, experiment_plans[0][2].settings) as session:
                return [await record_variant(session, *entry) for entry in experiment_plans]

        async def record_variant(
            session: ModelSession, name: str, file: Path, experiment_plan: ExperimentPlan
        ) -> RecordingStatus:
            session.recordings = []
            with show_progress_bar(len(experiment_plan.plans) * self.repeats, name, "review") as advance:
                case_results = await experiment_plan.run_reviews(session, advance)
            recordings = [
                r.model_copy(update={"producer": producer or r.producer}) for r in session.recordings
            ]
            file_backend = await _FileReplyBackend(name, recordings, None, "").replay_experiment(
                experiment_plan
            )
            if file_backend.unanswered:
                reasons = (reason for review in case_results for reason in review.failure_reasons)
                return RecordingStatus(
                    name, file, len(_load_recordings(file)), 0, file_backend.unanswered, next(reasons, "")
                )
            _save_recordings(file, list(file_backend.used.values()))
            return RecordingStatus(name, file, len(file_backend.used), len(file_backend.used))

        return run_blocking(record_all_variants())

    def import_reply_files(
        self, replies: Path | None = None, producer: str = "", *, prune: bool = False
    ) -> list[RecordingStatus]:
        """Import the reply files in `replies`, if set, and collect the requests that remain unanswered.

        `prune` deletes the recorded replies that no request uses.
        """
        if replies is not None and not (replies / "replies").is_dir():
            raise InputError(
                f"{replies / 'replies'} is not a directory. Pass the directory that --export wrote."
            )
        exchange = ExchangeDirectory(replies) if replies else None
        statuses = []
        for name, file, experiment_plan in self._plan_variants(f"{REPLAY}unrecorded"):
            existing = _load_recordings(file)
            file_backend = run_blocking(
                _FileReplyBackend(name, existing, exchange, producer).replay_experiment(experiment_plan)
            )
            kept = list((file_backend.used if prune else file_backend.recordings).values())
            added_count = len(file_backend.recordings) - len(existing)
            if added_count or len(kept) != len(existing):
                _save_recordings(file, kept)
            statuses.append(
                RecordingStatus(
                    name,
                    file,
                    len(kept),
                    added_count,
                    file_backend.unanswered,
                    recorded=file_backend.recorded,
                )
            )
        return statuses

    def _plan_variants(self, model: str) -> Iterator[tuple[str, Path, ExperimentPlan]]:
        data, directory = self.dataset, self.output_directory or self.dataset.directory
        if directory is None:
            raise InputError(f"{data.name} has no directory for recordings. Set one with --out.")
        variants = {
            name: variant
            for name, variant in data.variants.items()
            if variant.settings.get("models")
            in (None, (f"{REPLAY}{get_recording_path(data.directory or directory, name)}",))
        }
        is_declared = data.directory is not None and (data.directory / "variants.toml").is_file()
        for name in self.names or variants or ["default"]:
            if Path(name).name != name or (is_declared and name not in variants):
                raise InputError(
                    f"{data.name} has no variant {name!r} to record. {suggest_name(name, variants)}"
                )
            variant = variants.get(name, Variant(name, is_isolated=True))
            verifier = "none" if variant.settings.get("verifier") == "none" else self.settings.get("verifier")
            variant = variant.with_settings(name, model=model, verifier=verifier or model)
            yield (
                name,
                get_recording_path(directory, name),
                plan_experiment(data, [variant], self.repeats, **self.settings),
            )


def export_unanswered_requests(statuses: Sequence[RecordingStatus], directory: Path) -> RecordingStatus:
    """Export the unanswered requests of one variant, and return its status.

    A directory has one variant at a time, because a verifier's request quotes the reviewer's reply. It
    keeps its variant until that has no unanswered request.
    """
    variant_hash = read_variant_hash(directory)
    status = min(statuses, key=lambda s: (not s.unanswered, hash_json(s.variant) != variant_hash))
    recorded = {id: text for entry in statuses for id, text in entry.recorded.items()}
    ExchangeDirectory(directory).export_requests(status.variant, status.unanswered, recorded)
    return status


def _load_recordings(file: Path) -> list[Recording]:
    return list(ReplayBackend(file).recordings.values()) if file.is_file() else []


def _save_recordings(file: Path, recordings: list[Recording]) -> None:
    with translate_file_errors(file, "Choose another directory with --out."):
        write_atomic(file, serialize_recordings(recordings))
