"""The transcripts of model calls. Each is compressed, and a text that calls share is stored once.

A row of `calls` refers to its long strings by their ids in `texts`. The fields that many calls have in
common form a header, which is a row of `texts` too.
"""

import atexit
import json
import sqlite3
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from hashlib import blake2b
from itertools import groupby
from pathlib import Path
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.model_call import ModelCall, compute_judge_key
from anvil.engine.run import Run
from anvil.store.database import STORE_FILE_NAME, Database

_HEADER_FIELDS = {"role", "model", "config", "options", "reviewer", "system", "reply_schema", "tools"}
_HEADER_JSON_FIELDS = ("reply_schema", "tools")
_TIMESTAMP_RESOLUTION = timedelta(milliseconds=1)
_MIN_SHARED_CHARS = 200
"""A shorter string is stored inline, because a row of `texts` and its index entry take about 60 bytes."""
_SEPARATORS = frozendict(system="\n", user="\n\n")
"""Where each message is split into shared parts: a rule is one line, and a bundle is whole paragraphs."""

_DICTIONARY = zstd.ZstdDict(
    b'"reasoning":"","tool_calls":[{"name":"","arguments":"{\\"path\\": \\"","result":"correction":"'
    b'That cannot be used: "is_cut_off":true,"error":"bundle":"round":"finding_keys":["'
    b'Finding 1\n```\nClaim: \nAt: {\\"verdicts\\": [{\\"finding\\": 1, \\"verdict\\": \\"confirmed\\", '
    b'\\"reason\\": \\"{\\"findings\\": [{\\"path\\": \\"\\", \\"quote\\": \\"\\", \\"line\\": '
    b'\\"severity\\": \\"medium\\", \\"message\\": \\"\\", \\"fix\\": \\"\\", \\"confidence\\": 0.'
    b'"cache_read_tokens":"cache_write_tokens":"usage":{"cached":1},"is_cached":true,"usd":null,'
    b'{"label":"","user":["## ","turns":[{"text":"{\\"findings\\": []}","usage":{"requests":1,'
    b'"input_tokens":"output_tokens":"usd":0.00,"seconds":0.}}],"started":"header":',
    is_raw=True,
)
"""Substrings of typical rows, which are too short to compress alone. Editing it changes the format."""

_store_directories: dict[str, Path | None] = {}
"""The store of each run and loop that this process saved or loaded, by id. None is a temporary store."""


class TranscriptStore:
    """The transcripts in a store."""

    def __init__(self, store: Database) -> None:
        # The runs of a temporary store outlive it, so its transcripts go to a database that does too.
        self._database = _open_temporary_database() if store.directory is None else store
        self._compressor = zstd.ZstdCompressor(zstd_dict=_DICTIONARY.as_digested_dict)

    def save_call(self, call: ModelCall) -> None:
        """Save `call` in one transaction. Raise `StoreError` if it cannot be written."""
        body = call.model_dump(exclude_defaults=True, exclude={*_HEADER_FIELDS, "run_id", "loop_id"})
        header = {name: value for name, value in call if name in _HEADER_FIELDS}
        with self._database.open_transaction() as connection:
            writer = _TextWriter(connection, self._compress)
            _convert_turn_texts(body, writer.save_text)
            body |= {
                "user": writer.save_parts(call.user, _SEPARATORS["user"]),
                "started": round(call.started.timestamp() * 1000),
                "header": writer.save_header(header),
            }
            connection.execute(
                "INSERT INTO calls (run_id, loop_id, body) VALUES (?, ?, ?)",
                [call.run_id, call.loop_id, self._compress(_serialize_json(body))],
            )

    def load_calls(self, *, run_id: str | None = None, loop_id: str | None = None) -> list[ModelCall]:
        """Return the calls of the loop `loop_id`, or else of the run `run_id`, oldest first."""
        return self._select_calls(*(("loop_id = ?", loop_id) if loop_id else ("run_id = ?", run_id)))

    def load_judge_calls(self, run: Run) -> list[ModelCall]:
        """Return the first call after `run` for each judge and each pair with one of its findings.

        A judge's call belongs to no run, because runs with the same finding share it.
        """
        if not (keys := {compute_judge_key(finding.message) for finding in run.findings}):
            return []
        calls = self._select_calls(
            "run_id IS NULL AND loop_id IS NULL"
            " AND id > (SELECT coalesce(max(id), 0) FROM calls WHERE run_id = ?)",
            run.id,
            finding_keys=keys,
        )
        first_calls: dict[tuple[str, bytes, str], ModelCall] = {}
        for call in calls:
            if call.role == "judge" and call.started >= run.created - _TIMESTAMP_RESOLUTION:
                first_calls.setdefault((call.model, _serialize_json(call.config), call.user), call)
        return list(first_calls.values())

    def _compress(self, data: bytes) -> bytes:
        return self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)

    def _select_calls(
        self, condition: str, *values: str | None, finding_keys: set[str] | None = None
    ) -> list[ModelCall]:
        if self._database.format_version < 2:
            return []

        @cache
        def load_text(reference: str | int) -> str:
            if isinstance(reference, str):
                return reference
            [(body,)] = self._database.execute("SELECT body FROM texts WHERE id = ?", [reference])
            return zstd.decompress(body, _DICTIONARY).decode()

        calls = []
        for run_id, loop_id, body in self._database.execute(
            f"SELECT run_id, loop_id, body FROM calls WHERE {condition} ORDER BY id", values
        ):
            fields = json.loads(zstd.decompress(body, _DICTIONARY))
            if finding_keys is not None and finding_keys.isdisjoint(fields.get("finding_keys", ())):
                continue
            fields |= json.loads(load_text(fields.pop("header")))
            _convert_turn_texts(fields, load_text)
            for name, separator in _SEPARATORS.items():
                fields[name] = separator.join(map(load_text, fields[name]))
            for name in _HEADER_JSON_FIELDS:
                fields[name] = json.loads(load_text(fields[name]))
            fields["started"] = datetime.fromtimestamp(fields["started"] / 1000, UTC)
            calls.append(ModelCall(**fields, run_id=run_id, loop_id=loop_id))
        return sorted(calls, key=lambda call: call.started)


class _TextWriter:
    """Saves texts within one transaction, and returns references: an id, or a short string itself."""

    def __init__(self, connection: sqlite3.Connection, compress: Callable[[bytes], bytes]) -> None:
        self._connection, self._compress = connection, compress

    def save_text(self, text: str) -> str | int:
        if len(text) < _MIN_SHARED_CHARS:
            return text
        data = text.encode(errors="replace")
        return self._find_or_insert(data, b"text", lambda: data)

    def save_parts(self, text: str, separator: str) -> list[str | int]:
        """Split `text` at `separator`. Save each long part, and each run of short parts, separately."""
        groups = groupby(text.split(separator), lambda part: len(part) >= _MIN_SHARED_CHARS)
        return [
            self.save_text(part)
            for is_long, parts in groups
            for part in (parts if is_long else [separator.join(parts)])
        ]

    def save_header(self, header: dict[str, Any]) -> int:
        def build_body() -> bytes:
            references = {n: self.save_text(_serialize_json(header[n]).decode()) for n in _HEADER_JSON_FIELDS}
            system = self.save_parts(header["system"], _SEPARATORS["system"])
            return _serialize_json(header | references | {"system": system})

        return self._find_or_insert(_serialize_json(header), b"header", build_body)

    def _find_or_insert(self, content: bytes, kind: bytes, build_body: Callable[[], bytes]) -> int:
        digest = blake2b(content, digest_size=16, person=kind).digest()
        execute = self._connection.execute
        rows = execute("SELECT id FROM texts WHERE digest = ?", [digest]).fetchall()
        if not rows:
            values = [digest, self._compress(build_body())]
            rows = execute("INSERT INTO texts (digest, body) VALUES (?, ?) RETURNING id", values).fetchall()
        return int(rows[0][0])


def _serialize_json(data: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _convert_turn_texts(body: dict[str, Any], convert: Callable[[Any], str | int]) -> None:
    """Apply `convert` in place to the strings of `body`'s turns that can be long."""
    for turn in body.get("turns", ()):
        for fields in (turn, *turn.get("tool_calls", ())):
            for name in fields.keys() & {"text", "reasoning", "result"}:
                fields[name] = convert(fields[name])


@cache
def _open_temporary_database() -> Database:
    database = Database(None)
    atexit.register(database.close)
    return database


def register_store(id: str, store: Database) -> None:
    """Record that the transcript of the run or loop `id` is in `store`."""
    _store_directories[id] = store.absolute_directory


def load_run_calls(run: Run) -> list[ModelCall]:
    """Return the calls of a run that this process made or loaded. For a loop's result, those of the loop.

    Raises `InputError` if the run was stored without a transcript, or if its store is unknown.
    """
    with _open_transcripts(run.id) as transcripts:
        calls = transcripts.load_calls(run_id=run.id) or transcripts.load_calls(loop_id=run.id)
    if run.call_count is None and not calls:
        raise InputError(f"Run {run.id} has no transcript: anvil 0.1.0 stored it, and did not keep calls.")
    return calls


def load_run_judge_calls(run: Run) -> list[ModelCall]:
    """Return the calls that matched the findings of `run` with known defects."""
    with _open_transcripts(run.id) as transcripts:
        return transcripts.load_judge_calls(run)


def get_store_directory(id: str) -> Path | None:
    """Return the directory of the store that has the run or loop `id`, or None for a temporary store."""
    if id not in _store_directories:
        raise InputError(f"The store of run {id} is unknown. Load the run with `anvil.load_run`.")
    if (directory := _store_directories[id]) and not (directory / STORE_FILE_NAME).exists():
        raise InputError(f"The store of run {id}, in {directory}, no longer exists.")
    return directory


@contextmanager
def _open_transcripts(id: str) -> Iterator[TranscriptStore]:
    with Database(get_store_directory(id)) as database:
        yield TranscriptStore(database)
