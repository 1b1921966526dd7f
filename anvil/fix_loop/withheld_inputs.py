"""The variables and untracked files that the project's tests may need, and that isolation could withhold."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from anvil.engine.gate import Globs
from anvil.engine.secret_values import is_random
from anvil.sources.git import Repository, run_git

MAX_IGNORED_BYTES = 256 << 20
"""The total size of the ignored directories that are copied although no tracked file names them."""
MAX_REFERENCED_BYTES = 2 << 30
"""The size up to which an ignored directory is copied if a tracked file names it."""

_MIN_FILE_BYTES = 16 << 10  # Each file counts as at least this size, which limits the file count too.
# A copy of these would let the tests run a build that lacks the fix.
_BUILD_DIRECTORIES = ("dist/", "build/", "_build/", "out/", "target/", "obj/", "__pycache__/")
_NON_CODE_FILES = ("*.md", "*.rst", "*.lock", "*ignore", ".github/*")
SHELL_VARIABLES = ("PWD", "OLDPWD", "SHLVL", "CI", "NO_COLOR", "PYTHONDONTWRITEBYTECODE")
_SENSITIVE_NAME = re.compile(
    r"(?i)pass|pw|secret|token|key|cred|auth|login|salt|seed|pepper|session|cookie|private|cert|sign|licen"
    r"|phrase|mnemonic|dsn|ur[il]|conn|sock|(?<![a-z])(?:pin|pat|otp|cvv|code)(?![a-z])"
)
_NONSECRET_VALUE = re.compile(r"\d{0,5}|[A-Za-z]{1,16}(?:[._-][A-Za-z]{1,16}){0,5}")
_DOTENV_NAME = re.compile(r"(?m)^(?:export +)?([A-Za-z_]\w*) *=")


def is_nonsecret_setting(name: str, value: str) -> bool:
    """Return whether a variable is clearly no secret: a small number, a word or a dotted module name."""
    return bool(_NONSECRET_VALUE.fullmatch(value)) and not (_SENSITIVE_NAME.search(name) or is_random(value))


def find_referenced_variables(repository: Repository, revision: str, names: Iterable[str]) -> set[str]:
    """Return those of `names` that the code or configuration of `revision` contains as a word.

    A name with an underscore matches in any case, as a field of a settings class does.
    """
    candidates = {name for name in names if re.fullmatch(r"\w{2,}", name) and name not in SHELL_VARIABLES}
    words = _search_code(repository, revision, candidates, "-w", "-i")
    upper_case_words = {word.upper() for word in words if "_" in word}
    return candidates & (words | upper_case_words)


def find_referenced_paths(
    repository: Repository, revision: str, paths: Collection[str], globs: Iterable[str] = ()
) -> set[str]:
    """Return those of `paths` whose base name is in a path or string in a file that matches `globs`."""
    patterns = {
        path: {f"{left}{Path(path).name}{right}" for left in "\"'/" for right in "\"'/"} for path in paths
    }
    pathspecs = [f":(glob)**/{glob}**" if glob.endswith("/") else f":(glob)**/{glob}" for glob in globs]
    matches = _search_code(repository, revision, set().union(*patterns.values()), pathspecs=pathspecs)
    return {path for path in paths if patterns[path] & matches}


def _search_code(
    repository: Repository, revision: str, strings: set[str], *flags: str, pathspecs: Iterable[str] = ()
) -> set[str]:
    if not strings:
        return set()
    output = run_git(
        repository.root,
        *("--no-literal-pathspecs", "grep", "--no-color", "--no-line-number", "--no-column", "-hoIF"),
        *(*flags, "-f", "-", revision, "--", *pathspecs),
        *(f":(exclude){glob}" for glob in _NON_CODE_FILES),
        stdin=os.fsencode("\n".join(filter(str.isprintable, strings)) or "\0"),
        exit_codes=(0, 1),
    )
    return set(os.fsdecode(output).splitlines())


def read_dotenv_names(root: Path, paths: Iterable[str]) -> set[str]:
    """Return the names of the variables that the dotenv files among `paths` define."""
    files = (root / path for path in paths if is_dotenv_path(path))
    return {
        name
        for file in files
        if file.is_file()
        for name in _DOTENV_NAME.findall(file.read_text(errors="replace"))
    }


def is_dotenv_path(path: str) -> bool:
    return Globs.compile_cached((".env", ".env.*", "*.env")).matches_path(path)


def is_build_directory(directory: Path) -> bool:
    """Return whether `directory` holds build output or a cache."""
    return (
        Globs.compile_cached(_BUILD_DIRECTORIES).matches_path(f"{directory.name}/")
        or (directory / "CACHEDIR.TAG").exists()
    )


def measure_directory(directory: Path, max_bytes: int) -> int:
    """Return the size of `directory` in bytes. Counting stops once the size exceeds `max_bytes`."""
    size = 0
    for parent, _, names in directory.walk():
        size += sum(max((parent / name).lstat().st_size, _MIN_FILE_BYTES) for name in names)
        if size > max_bytes:
            break
    return size
