"""`anvil-proof-runner SNAPSHOT PROOF -- COMMAND...`: the reference proof runner, based on bubblewrap.

The command starts in the writable snapshot at /snapshot, and its probe is in /proof. It has no network, no
home directory and none of the caller's environment. The system's programs are mounted read-only.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
lazy import resource

RUNNER_UNAVAILABLE_STATUS = 125
"""The exit status of a runner that could not run the probe."""

_SYSTEM_PATHS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_MAX_MEMORY_BYTES = 8 << 30
_MAX_FILE_BYTES = 256 << 20


def build_sandbox_command(bwrap: str, snapshot: Path, proof: Path) -> list[str]:
    """Return the bwrap arguments that precede the probe's command. `python` is anvil's interpreter."""
    arguments = [
        bwrap,
        "--unshare-all",
        "--cap-drop",
        "ALL",
        "--die-with-parent",
        "--new-session",
        "--clearenv",
    ]
    arguments += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for directory in dict.fromkeys([*_SYSTEM_PATHS, sys.base_prefix, sys.prefix]):
        arguments += ["--ro-bind-try", directory, directory] if directory != "/" else []
    arguments += [
        "--bind",
        str(snapshot),
        "/snapshot",
        "--ro-bind",
        str(proof),
        "/proof",
        "--chdir",
        "/snapshot",
    ]
    environment = {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": "/snapshot/src:/snapshot",
        "HOME": "/tmp",
        "LANG": "C.UTF-8",
    }
    return [*arguments, *(argument for pair in environment.items() for argument in ("--setenv", *pair)), "--"]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    if len(arguments) < 4 or arguments[2] != "--":
        return _report_unavailable("usage: anvil-proof-runner SNAPSHOT PROOF -- COMMAND...")
    snapshot, proof = Path(arguments[0]).resolve(), Path(arguments[1]).resolve()
    if (
        not (snapshot.is_dir() and proof.is_dir())
        or snapshot.is_relative_to(proof)
        or proof.is_relative_to(snapshot)
    ):
        return _report_unavailable("SNAPSHOT and PROOF must be two directories, neither inside the other")
    if (snapshot / ".git").exists():
        return _report_unavailable(
            f"{snapshot} is a checkout, and a probe may write only to a temporary snapshot"
        )
    if (bwrap := shutil.which("bwrap")) is None:
        return _report_unavailable("bwrap was not found; install bubblewrap")
    command = build_sandbox_command(bwrap, snapshot, proof)
    # bwrap exits with 1 when it cannot start, which is indistinguishable from a failed probe.
    if subprocess.run(
        [*command, "sh", "-c", 'command -v "$0"', arguments[3]], stdout=subprocess.DEVNULL
    ).returncode:
        return _report_unavailable(f"the sandbox cannot be set up here, or has no program {arguments[3]}")
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_FILE_BYTES, _MAX_FILE_BYTES))
    return os.execv(bwrap, [*command, *arguments[3:]])


def _report_unavailable(reason: str) -> int:
    print(f"anvil-proof-runner: {reason}", file=sys.stderr)
    return RUNNER_UNAVAILABLE_STATUS
