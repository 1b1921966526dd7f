"""Subprocess commands that install anvil without a network connection."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PIP_COMMAND = (sys.executable, "-m", "pip")
PIP_OPTIONS = ("--quiet", "--no-deps", "--no-build-isolation")


def run_command(*command, **options):
    """Assert that `command` succeeds, and return its standard output."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout


def install_package(requirement, site):
    """Install `requirement` in the directory `site`, and return that directory."""
    run_command(*PIP_COMMAND, "install", *PIP_OPTIONS, "--no-compile", "--target", site, requirement)
    return site
