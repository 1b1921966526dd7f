"""The SQLite database: its location, its migrations, and concurrent access by several processes."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from anvil.engine.errors import AnvilError, InputError
from anvil.filesystem import create_git_ignored_directory

STORE_DIRECTORY_NAME = ".anvil"
STORE_FILE_NAME = "store.sqlite"

_MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE replies (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE runs (id TEXT PRIMARY KEY, created TEXT NOT NULL, domain TEXT NOT NULL,"
        " target TEXT NOT NULL, status TEXT NOT NULL, body BLOB NOT NULL)",
        "CREATE TABLE labels (number INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT NOT NULL)",
        "CREATE TABLE checkpoints (kind TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL,"
        " PRIMARY KEY (kind, id))",
    ),
    (
        "CREATE TABLE texts (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, body BLOB NOT NULL)",
        "CREATE TABLE calls (id INTEGER PRIMARY KEY, run_id TEXT, loop_id TEXT, body BLOB NOT NULL)",
        "CREATE INDEX calls_by_run ON calls (run_id)",
        "CREATE INDEX calls_by_loop ON calls (loop_id) WHERE loop_id IS NOT NULL",
    ),
)
"""Entry N migrates a store from format N to format N + 1. A released entry is never edited."""

FORMAT_VERSION = len(_MIGRATIONS)
_LOCK_TIMEOUT_SECONDS = 60


class StoreError(AnvilError):
    """A statement failed: for example, the disk is full, or the file is read-only or locked."""


class Database:
    """One connection, shared by a process's threads. Each statement commits at once."""

    def __init__(self, directory: Path | None) -> None:
        """Open the store in `directory`, creating it if necessary. If None, the store is temporary."""
        self.directory = directory
        self.absolute_directory = directory and directory.absolute()
        self._lock = threading.Lock()
        # For an empty name, SQLite keeps pages in memory and spills them to a file that it deletes.
        file = "" if directory is None else directory / STORE_FILE_NAME
        try:
            if directory is not None and (directory.name == STORE_DIRECTORY_NAME or not directory.exists()):
                create_git_ignored_directory(directory)  # Any other existing directory gets no .gitignore.
            self._connection = sqlite3.connect(
                file, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            with ExitStack() as cleanup:
                cleanup.callback(self._connection.close)
                self._migrate_and_configure(file)
                cleanup.pop_all()
        except (OSError, sqlite3.DatabaseError) as error:
            raise InputError(
                f"{file}: cannot be used as a store ({error}). Choose another with --store."
            ) from None

    def _migrate(self, file: Path | str) -> None:
        execute = self._connection.execute
        self.format_version: int = execute("PRAGMA user_version").fetchone()[0]
        if self.format_version == FORMAT_VERSION:
            return
        try:
            with self._connection:
                execute("BEGIN IMMEDIATE")
                version = execute("PRAGMA user_version").fetchone()[0]
                if version > FORMAT_VERSION:
                    raise InputError(
                        f"{file}: its format is {version}, and this anvil reads up to {FORMAT_VERSION}. "
                        "Upgrade anvil."
                    )
                for migration in _MIGRATIONS[version:]:
                    for statement in migration:
                        execute(statement)
                execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self.format_version = FORMAT_VERSION
        except sqlite3.OperationalError:
            # A full or read-only store of an earlier format stays readable. It only lacks transcripts.
            if not 0 < self.format_version < FORMAT_VERSION:
                raise

    def _migrate_and_configure(self, file: Path | str) -> None:
        self._migrate(file)
        execute = self._connection.execute
        # SQLite does not wait for its lock when it changes the journal mode, so wait here.
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            try:
                execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        execute("PRAGMA synchronous = NORMAL")

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        with self._lock_connection():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Hold the write lock, and commit the block's statements together or not at all."""
        with self._lock_connection(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    @contextmanager
    def _lock_connection(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.DatabaseError as error:
                # After one lock timeout, later statements fail at once and do not each wait as long.
                if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                    self._connection.execute("PRAGMA busy_timeout = 0")
                raise StoreError(f"The store in {self.directory} failed: {error}.") from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
