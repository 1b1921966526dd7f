"""The data from which an export directory answers tool calls, without access to the data set.

It has only gated and masked text: no case id, no defect and no path outside the directory.
"""

import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from compression import zstd
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anvil.engine.anchor_resolution import Corpus
from anvil.engine.documents import Document, Passage
from anvil.engine.errors import InputError
from anvil.engine.notebooks import build_source_document
from anvil.engine.records import Record, hash_json
from anvil.filesystem import get_bundled_directory
from anvil.models.messages import Request
from anvil.packs.context import Subject
from anvil.packs.loader import get_module_path, load_pack

STATE_FILE = "state.db"
_SCHEMA = """
CREATE TABLE export (variant_hash TEXT);
CREATE TABLE requests (id TEXT PRIMARY KEY, data BLOB);
CREATE TABLE subjects (id INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE files (subject INTEGER, path TEXT, hash TEXT, UNIQUE (subject, path));
CREATE TABLE texts (hash TEXT PRIMARY KEY, data BLOB);
"""
_FILES_QUERY = "SELECT path, data FROM files JOIN texts USING (hash) WHERE subject = ?"


@dataclass(frozen=True)
class PendingRequest:
    """An unanswered request, and the context in which its tools run."""

    request: Request
    subject: Subject | None
    max_tool_calls: int

    @property
    def can_call_tools(self) -> bool:
        return bool(self.request.tools) and not self.request.is_final_turn


class _StoredRequest(Record):
    request: Request
    subject_id: int | None
    max_tool_calls: int


class _StoredDocument(Record):
    path: str
    passages: tuple[Passage, ...]
    old_path: str | None
    numbered: bool


class _StoredSubject(Record):
    domain: str
    payload: dict[str, Any]
    documents: tuple[_StoredDocument, ...]
    has_workspace: bool


@dataclass(frozen=True)
class _StoredWorkspace:
    """A `Workspace` over the texts that another workspace returned."""

    connection: sqlite3.Connection
    subject_id: int

    def paths(self) -> list[str]:
        return list(self.texts())

    def read(self, path: str) -> str | None:
        query = f"{_FILES_QUERY} AND path = ?"
        row = self.connection.execute(query, (self.subject_id, path.removeprefix("./"))).fetchone()
        return zstd.decompress(row[1]).decode() if row else None

    def document(self, path: str) -> Document | None:
        text = self.read(path)
        return None if text is None else build_source_document(path, text)

    def texts(self) -> dict[str, str]:
        return dict(self._iter_texts())

    def containing(self, text: str) -> list[str]:
        return [path for path, content in self._iter_texts() if text in content]

    def _iter_texts(self) -> Iterator[tuple[str, str]]:
        rows = self.connection.execute(f"{_FILES_QUERY} ORDER BY files.rowid", (self.subject_id,))
        return ((path, zstd.decompress(data).decode()) for path, data in rows)


def write_state(directory: Path, variant_hash: str, requests: Mapping[str, PendingRequest]) -> None:
    """Replace the state of `directory` atomically, so that a concurrent tool call reads a complete one."""
    with TemporaryDirectory(prefix=".", dir=directory) as temp_directory:
        temp_path = Path(temp_directory, STATE_FILE)
        with closing(sqlite3.connect(temp_path)) as connection, connection:
            connection.executescript(_SCHEMA)
            connection.execute("INSERT INTO export VALUES (?)", (variant_hash,))
            subjects = {id(p.subject): p.subject for p in requests.values() if p.subject and p.can_call_tools}
            subject_ids = {key: index for index, key in enumerate(subjects)}
            for key, subject in subjects.items():
                _insert_subject(connection, subject_ids[key], subject)
            for pack_directory in {subject.pack.directory for subject in subjects.values()}:
                _copy_user_pack(pack_directory, directory / "packs")
            for request_id, pending in requests.items():
                stored = _StoredRequest(
                    request=pending.request,
                    subject_id=subject_ids.get(id(pending.subject)),
                    max_tool_calls=pending.max_tool_calls,
                )
                connection.execute("INSERT INTO requests VALUES (?, ?)", (request_id, _compress(stored)))
        temp_path.replace(directory / STATE_FILE)


def _compress(record: Record) -> bytes:
    return zstd.compress(record.model_dump_json().encode())


def _insert_subject(connection: sqlite3.Connection, subject_id: int, subject: Subject) -> None:
    excluded = [c for c in subject.candidates or () if c.path not in subject.documents]
    stored = _StoredSubject(
        domain=subject.pack.id,
        payload=(subject.data.without(excluded) if excluded else subject.data).payload(),
        documents=tuple(
            _StoredDocument(path=d.path, passages=d.passages, old_path=d.old_path, numbered=d.numbered)
            for d in subject.documents.values()
        ),
        has_workspace=subject.workspace is not None,
    )
    connection.execute("INSERT INTO subjects VALUES (?, ?)", (subject_id, _compress(stored)))
    for path, text in (subject.workspace.texts() if subject.workspace else {}).items():
        text_hash = hash_json(text, length=32)
        connection.execute("INSERT INTO files VALUES (?, ?, ?)", (subject_id, path, text_hash))
        if not connection.execute("SELECT 1 FROM texts WHERE hash = ?", (text_hash,)).fetchone():
            connection.execute("INSERT INTO texts VALUES (?, ?)", (text_hash, zstd.compress(text.encode())))


def _copy_user_pack(source: Path | None, packs_directory: Path) -> None:
    """Copy a user pack's code, prompts and rules, because its path may lead to the data set."""
    if source is None or source.parent == get_bundled_directory("domains"):
        return
    if get_module_path(source).is_file():  # Otherwise it is an installed pack, which loads by its id.
        for file in (*source.glob("*.py"), *source.glob("prompts/*.md"), *source.glob("rules/*.md")):
            destination = packs_directory / source.name / file.relative_to(source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)


@contextmanager
def _connect(directory: Path) -> Iterator[sqlite3.Connection]:
    if not (path := directory / STATE_FILE).is_file():
        raise InputError(f"{directory} has no {STATE_FILE}. Run the command in the export directory.")
    uri = f"{path.resolve().as_uri()}?immutable=1"
    try:
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as connection:
            yield connection
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path}: {error}. Delete it and export again.") from None


def read_variant_hash(directory: Path) -> str | None:
    """Return the hash of the variant that was last exported to `directory`, if any."""
    if not (directory / STATE_FILE).is_file():
        return None
    with _connect(directory) as connection:
        return str(connection.execute("SELECT variant_hash FROM export").fetchone()[0])


@contextmanager
def open_pending_request(directory: Path, request_id: str) -> Iterator[PendingRequest]:
    """Load an exported request. Its subject's workspace is readable until the context exits."""
    with _connect(directory) as connection:
        row = connection.execute("SELECT data FROM requests WHERE id = ?", (request_id,)).fetchone()
        if row is None:
            raise InputError(f"There is no request {request_id!r}. Give the ID of a file requests/ID.txt.")
        stored = _StoredRequest.model_validate_json(zstd.decompress(row[0]))
        subject_id = stored.subject_id
        subject = None if subject_id is None else _load_subject(connection, subject_id, directory / "packs")
        yield PendingRequest(stored.request, subject, stored.max_tool_calls)


def _load_subject(connection: sqlite3.Connection, subject_id: int, packs_directory: Path) -> Subject:
    (data,) = connection.execute("SELECT data FROM subjects WHERE id = ?", (subject_id,)).fetchone()
    stored = _StoredSubject.model_validate_json(zstd.decompress(data))
    pack = load_pack(stored.domain, [packs_directory] if packs_directory.is_dir() else [])
    pack_input = pack.input.model_validate(stored.payload)
    workspace = _StoredWorkspace(connection, subject_id) if stored.has_workspace else None
    corpus = Corpus(
        Document(**dict(d), load_full_document=partial(workspace.document, d.path) if workspace else None)
        for d in stored.documents
    )
    candidates = pack.source(pack_input).candidates
    return Subject(pack, corpus, candidates=candidates, input=pack_input, workspace=workspace)
