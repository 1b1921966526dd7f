"""Runs, replies and checkpoints in the store."""

import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from anvil.engine.errors import InputError
from anvil.engine.run import Run
from anvil.sources.git import Repository
from anvil.store.database import STORE_DIRECTORY_NAME, Database, StoreError
from anvil.store.transcripts import TranscriptStore, register_store

RUN_COLUMNS = ("id", "created", "domain", "target", "status")


def resolve_store_directory(directory: Path, override: Path | None = None) -> Path:
    """Return `override`, or else `.anvil/` in the repository root of `directory`, or in `directory`."""
    if override is not None:
        return override
    repository = Repository.find_containing(directory)
    store_directory = (repository.root if repository else directory) / STORE_DIRECTORY_NAME
    # A committed store could forge cached model replies, and a symlink could redirect writes.
    if repository and (
        store_directory.is_symlink()
        or (store_directory.exists() and repository.read_entries("ls-files", "-z", STORE_DIRECTORY_NAME))
    ):
        raise InputError(
            f"{store_directory} is a link or is tracked by git, so it is not trusted. Use --store DIR."
        )
    return store_directory


class Store(Database):
    """The reply cache, the saved runs and the checkpoints. A saved run is immutable.

    A reply or run that cannot be written stays readable in memory, so that paid results are not discarded.
    """

    def __init__(self, directory: Path | None) -> None:
        super().__init__(directory)
        self._pending_replies: dict[str, str | None] = {}
        """Writes that have not succeeded yet, by key. None is a deletion."""
        self._unsaved_runs: dict[str, Run] = {}

    @cached_property
    def transcripts(self) -> TranscriptStore:
        return TranscriptStore(self)

    def get_reply(self, key: str) -> str | None:
        if key in self._pending_replies:
            return self._pending_replies[key]
        try:
            rows = self.execute("SELECT body FROM replies WHERE key = ?", [key])
        except StoreError:  # A cache miss. Raising would discard the other replies of the run.
            return None
        return rows[0][0] if rows else None

    def save_reply(self, key: str, body: str | None) -> None:
        """Cache a reply. A failed write is retried with the next one, and `save_run` reports it."""
        self._pending_replies[key] = body
        with suppress(StoreError):
            self._flush_replies()

    def delete_reply(self, key: str) -> None:
        self.save_reply(key, None)

    def _flush_replies(self) -> None:
        for key, body in list(self._pending_replies.items()):
            if body is None:
                self.execute("DELETE FROM replies WHERE key = ?", [key])
            else:
                self.execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", [key, body])
            del self._pending_replies[key]

    def save_run(self, run: Run) -> None:
        """Raises `StoreError` if the run, or a pending reply, cannot be written."""
        self._unsaved_runs[run.id] = run
        register_store(run.id, self)
        body = zlib.compress(run.model_dump_json().encode(), level=1)
        values = [run.id, run.created.isoformat(), run.domain, run.target, run.status, body]
        self.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)", values)
        del self._unsaved_runs[run.id]
        self._flush_replies()

    def load_run(self, id: str = "latest") -> Run:
        """Load the run whose id starts with `id`, or the most recent run if `id` is `latest`."""
        if id in self._unsaved_runs:
            return self._unsaved_runs[id]
        if id == "latest":
            rows = self.execute("SELECT body FROM runs ORDER BY rowid DESC LIMIT 1")
        else:
            rows = self.execute("SELECT body FROM runs WHERE substr(id, 1, ?) = ? LIMIT 2", [len(id), id])
        if len(rows) != 1:
            problem = "more than one run" if rows else "no run"
            raise InputError(
                f"The store in {self.directory} has {problem} {id!r}. `anvil.runs()` lists them."
            )
        run = Run.model_validate_json(zlib.decompress(rows[0][0]))
        register_store(run.id, self)
        return run

    def list_runs(self) -> list[dict[str, str]]:
        """Return the `RUN_COLUMNS` of each run, newest first."""
        rows = self.execute(f"SELECT {', '.join(RUN_COLUMNS)} FROM runs ORDER BY rowid DESC")
        return [dict(zip(RUN_COLUMNS, row, strict=True)) for row in rows]

    def load_checkpoints(self, kind: str) -> dict[str, str]:
        """Return the saved checkpoints of `kind` by id, oldest first."""
        return dict(self.execute("SELECT id, body FROM checkpoints WHERE kind = ? ORDER BY rowid", [kind]))

    def save_checkpoint(self, kind: str, id: str, body: str) -> None:
        self.execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?)", [kind, id, body])
