"""Set up `.venv` and use it. This needs only Python 3.15 or later, with pip.

python3 dev.py report   write reports/review.html from a recorded review, with no key
python3 dev.py test     run the tests; further arguments go to pytest
python3 dev.py lint     run ruff, mypy and import-linter
python3 dev.py docs     build the documentation site; a warning fails the build
python3 dev.py bench    run the benchmarks; further arguments name some of them
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")

# Each task: the extra that it needs, and its commands. The user's arguments go to the last.
TASKS = {
    "report": ("", [["anvil", "report", "review", "--out", "reports"]]),
    "test": ("[dev]", [["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=loadgroup"]]),
    "lint": ("[dev]", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]),
    "docs": ("[dev]", [["zensical", "build", "--strict"]]),
    "bench": ("[dev]", [["python", "-m", "benchmarks"]]),
}


def run_program(program: str, *args: str) -> None:
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    if status := subprocess.run([str(BIN / program), *args], cwd=ROOT, env=environment).returncode:
        raise SystemExit(status)


def install_project(extra: str) -> None:
    """Install the project, unless `.venv` already has this version of pyproject.toml with `extra`."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + extra.encode()).hexdigest()
    stamp = VENV / f"installed-{digest[:12]}"
    if stamp.exists():
        return
    print(f"Installing anvil in {VENV}. The first time takes a minute or two.", flush=True)
    if not BIN.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    run_program("python", "-m", "pip", "install", "--quiet", "--editable", f".{extra}")
    stamp.touch()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        raise SystemExit(__doc__)
    extra, commands = TASKS[sys.argv[1]]
    install_project(extra)
    for command in commands:
        run_program(*command, *(sys.argv[2:] if command is commands[-1] else ()))
