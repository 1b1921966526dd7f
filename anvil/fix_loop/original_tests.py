"""Identifying what defines a project's tests, so that a fix is checked against their original version."""

import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from anvil.engine.gate import Globs
from anvil.fix_loop.verification import TEST_FILE_GLOBS, read_text
from anvil.sources.snapshot import FileSource

_TASK_FILES = ("package.json", "composer.json", "[Mm]akefile", "GNUmakefile", "[Jj]ustfile", "tox.ini")
_TEST_CONFIGURATION = (
    *_TASK_FILES,
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "pyproject.toml", "setup.cfg"),
    *("noxfile.py", ".coveragerc", "sitecustomize.py", "usercustomize.py", "/pytest.py", "/unittest.py"),
    *("/pytest/", "/unittest/", "jest.*", "vitest.*", "vite.config.*", ".mocharc*", "karma.conf.*"),
    *("playwright.config.*", "ava.config.*", "setupTests.*", "deno.json*", "bunfig.toml", ".npmrc"),
    *("phpunit*.xml*", ".rspec", "Rakefile", "Cargo.toml", ".cargo/", "nextest.toml", "pom.xml", ".mvn/"),
    *("*.gradle", "*.gradle.kts", "gradlew", "mvnw", "build.sbt", "mix.exs", "Package.swift", "*.mk"),
    *("*.runsettings", "*.csproj", "CMakeLists.txt", "Taskfile.y*ml", "dart_test.yaml"),
    *(".pre-commit-config.yaml", ".husky/", ".githooks/", "lefthook.y*ml"),
)
_SCRIPTS = ("*.sh", "*.bash", "scripts/", "script/", "bin/", "tools/", "ci/", "*test*", "*check*")
_DEPENDENCY_KEY = re.compile(r"(?i).*dependenc.*|require(?:-dev)?")
_INLINE_TESTS = {
    ".rs": r"(?ms)^([ \t]*)#\[(?:\w+::)?test\b(?:[^{]*\{[^\n]*\}$|.*?^\1\})|^[ \t]*//[/!] ```.*?```",
    ".py": r"""(?m)^[ \t]*>>> .*(?:\n(?![ \t]*(?:$|>>> |\"{3}|'{3})).*)*""",
}


def select_test_files(
    changed_paths: Sequence[str], old: FileSource, new: FileSource, command: str
) -> list[list[str]]:
    """Return each distinct set of `changed_paths` to revert for a run of the original tests.

    The first holds tests and their configuration. The second adds the scripts that `command` runs. They are
    separate because a file that a command names may be the code under test.
    """
    tests = [
        path
        for path in changed_paths
        if Globs.compile_cached((*TEST_FILE_GLOBS, *_TEST_CONFIGURATION)).matches_path(path)
        and not _changes_only_dependencies(path, read_text(old, path), read_text(new, path))
    ]
    scripts = _find_scripts(old, command)
    with_scripts = [path for path in changed_paths if path in tests or path in scripts]
    return [paths for paths in (tests, with_scripts if with_scripts != tests else []) if paths]


def select_other_files(
    finding_path: str,
    fix_paths: Sequence[str],
    changed_paths: Sequence[str],
    old: FileSource,
    new: FileSource,
) -> list[list[str]]:
    """Return each set of `changed_paths` to revert, so that no edit can hide a failure that another causes.

    Any file may be a test helper or an expected output, whatever its name. So the first set leaves only
    `finding_path`, with the modules that it names and that this fix creates or does not touch. As
    `finding_path` may be the helper, the second set leaves only those `fix_paths` that do not name it.
    """

    def names_module(path: str, module: str) -> bool:
        file = PurePosixPath(module)
        pattern = rf"\b{re.escape(file.stem)}\b"
        return PurePosixPath(path).suffix == file.suffix and bool(re.search(pattern, read_text(new, path)))

    tests = Globs.compile_cached((*TEST_FILE_GLOBS, *_TEST_CONFIGURATION))
    paths = [
        p for p in changed_paths if not _changes_only_dependencies(p, read_text(old, p), read_text(new, p))
    ]
    sources = [path for path in paths if path != finding_path and not tests.matches_path(path)]
    dependencies = {
        path
        for path in sources
        if names_module(finding_path, path) and (path not in fix_paths or old.read_file(path) is None)
    }
    independent = {
        path for path in sources if path in fix_paths and not names_module(path, finding_path)
    } - dependencies
    kept_sets = [{finding_path, *dependencies}, *([independent | dependencies] if independent else [])]
    return [reverted for kept in kept_sets if (reverted := [path for path in paths if path not in kept])]


def changes_inline_test(path: str, old: FileSource, new: FileSource) -> bool:
    """Return whether a doctest or Rust test in the source file `path` was edited or deleted."""
    if (pattern := _INLINE_TESTS.get(PurePosixPath(path).suffix)) is None:
        return False
    old_tests, new_tests = (
        {" ".join(match[0].split()) for match in re.finditer(pattern, read_text(files, path))}
        for files in (old, new)
    )
    return not old_tests <= new_tests


def _find_scripts(files: FileSource, command: str) -> set[str]:
    """Return the files that `command` names, and the scripts that those or a task file name in turn."""
    paths = set(files.list_paths())

    def find_paths(text: str) -> set[str]:
        words = {word.removeprefix("./") for word in re.findall(r"[\w.@+/-]+", text)}
        modules = {f"{name.replace('.', '/')}.py" for name in re.findall(r"-m +([\w.]+)", text)}
        suffixes = {word[match.end() :] for word in words for match in re.finditer("/", word)}
        return paths & (words | modules | suffixes)

    scripts = find_paths(command)
    pending = [
        *scripts,
        *(path for path in paths if "/" not in path and Globs.compile_cached(_TASK_FILES).matches_path(path)),
    ]
    while pending:
        referenced = set(
            filter(Globs.compile_cached(_SCRIPTS).matches_path, find_paths(read_text(files, pending.pop())))
        )
        pending += referenced - scripts
        scripts |= referenced
    return scripts


def _changes_only_dependencies(path: str, old_text: str, new_text: str) -> bool:
    if PurePosixPath(path).name not in ("package.json", "composer.json", "pyproject.toml", "Cargo.toml"):
        return False
    parse = json.loads if path.endswith(".json") else tomllib.loads
    try:
        return bool(_remove_dependencies(parse(old_text)) == _remove_dependencies(parse(new_text)))
    except ValueError:
        return False


def _remove_dependencies(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _remove_dependencies(node[key]) for key in node if not _DEPENDENCY_KEY.fullmatch(key)}
