"""Run a subprocess with a timeout that terminates its whole process group."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from anvil.engine.errors import InputError

MAX_GRACE_SECONDS = 30
"""The maximum delay between SIGTERM and SIGKILL. A shorter timeout also shortens this delay."""
_MAX_OUTPUT_BYTES = 1 << 22


class ProcessResult(NamedTuple):
    status: int | None
    """The exit status, or None after a timeout."""
    stdout: str
    stderr: str


async def run_with_timeout(
    command: Sequence[str],
    working_directory: Path,
    environment: Mapping[str, str],
    timeout: float,
    stdin: str = "",
) -> ProcessResult:
    """Run `command` until it exits, times out or is cancelled, then kill its process group."""
    # Use files: reading a pipe would block while any grandchild process keeps it open.
    with (
        TemporaryFile() as stdin_file,
        TemporaryFile() as stdout_file,
        TemporaryFile() as stderr_file,
        _start_watchdog() as watchdog_pipe,
    ):
        stdin_file.write(stdin.encode(errors="replace"))
        stdin_file.seek(0)
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=working_directory,
                env=environment,
                stdin=stdin_file,
                stdout=stdout_file,
                stderr=stderr_file,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"{command[0]} cannot be started: {error.strerror}.") from None
        status, grace_seconds = None, 1.0
        try:
            watchdog_pipe.write(b"%d\n" % process.pid)
            status = await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            grace_seconds = min(MAX_GRACE_SECONDS, timeout)
        finally:
            try:
                _signal_process_group(process.pid, signal.SIGTERM)
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), grace_seconds)
            finally:
                _signal_process_group(process.pid, signal.SIGKILL)
                await process.wait()
        return ProcessResult(status, _read_file_tail(stdout_file), _read_file_tail(stderr_file))


@contextmanager
def _start_watchdog() -> Iterator[IO[bytes]]:
    """Start a shell that kills a process group if anvil dies. Yield the pipe for the group's id.

    The shell detects anvil's death as the pipe closing. Without it, an orphaned agent would keep spending
    tokens with no timeout.
    """
    command = ["/bin/sh", "-c", 'read group || exit; read _; kill -s KILL -- "-$group"']
    devnull = subprocess.DEVNULL
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=devnull, stderr=devnull, start_new_session=True
    ) as shell:
        assert shell.stdin is not None
        try:
            yield shell.stdin
        finally:
            shell.kill()


def _signal_process_group(group_id: int, signal_number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal_number)


def _read_file_tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES))
    return file.read().decode(errors="replace")
