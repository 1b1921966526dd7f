"""The test gate: detecting the test command, running it, and distinguishing new failures from old ones."""

import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from anvil.engine.encoding import decode_text
from anvil.engine.gate import Globs
from anvil.engine.masking import mask_secrets
from anvil.fix_loop.worktree import Worktree
from anvil.sources.snapshot import FileSource

TEST_FILE_GLOBS = (
    *("test_*", "*_test.*", "*_tests.*", "*.test.*", "*.spec.*", "*_spec.*", "test.*", "tests.*", "*.bats"),
    *("*Test.*", "*Tests.*", "*Spec.*", "conftest.py", "test/", "tests/", "Tests/", "*.Tests/", "spec/"),
    *("__tests__/", "__mocks__/", "__snapshots__/", "*.snap", "*.golden", "testdata/", "fixtures/", "e2e/"),
)

# How pytest, unittest, go, cargo, TAP, jest, mocha, PHPUnit, RSpec and Maven name a failing test.
# go also names the package, which is the only sign of a build failure, or of a failing test whose name
# also fails in another package.
_FAILED_TEST_NAME = re.compile(
    r"(?m)^(?:(?:FAILED|ERROR) (?!\()(.+?)(?: - .*)?|(?:FAIL|ERROR): (\w+ \(.*)|\s*--- FAIL: (\S+).*"
    r"|test (\S+) \.\.\. FAILED|\s*not ok \d+ (.+)|\s*● (.+)| {4,}\d+\) (.+)"
    r"|FAIL\t(\S+(?: \[\w+ failed\])?).*|\d+\) (\S+::.+)|rspec \S+ # (.+)"
    r"|\[ERROR\] (\S+) .*<<< (?:FAILURE|ERROR)!)$"
)
_PASSED_COUNT = re.compile(
    r"(?m)(\d+) pass(?:ed|ing)\b|^Ran (\d+) tests?|^[#ℹ] pass (\d+)$|^OK \((\d+) tests?,|\bPassed: +(\d+)"
)
# The summary of PHPUnit, Maven, RSpec, Minitest or ExUnit: a total, then the counts that did not pass.
_SUMMARY = re.compile(
    r"(?m)^(?:Tests: (\d+), Assertions|\[\w+\] Tests run: (\d+)(?!.*Time)|(\d+) (?:example|run|test)s?,)(.*)"
)
_NOT_PASSED_COUNT = re.compile(
    r"(?:Failures|Errors|Skipped|Incomplete): (\d+)|(\d+) (?:failure|error|pending|skip|excluded)"
)
_UNITTEST_SUMMARY = re.compile(r"(?m)^(?:FAILED|OK) \((.*=.*)\)$")
_STARTUP_ERROR = re.compile(
    r"(?m)^.*(?:ModuleNotFoundError|No module named|ImportError|during collection|Cannot find module"
    r"|\[(?:build|setup) failed\]|could not compile|: (?:command )?not found).*"
)
_ROOT_CAUSE = re.compile(r"No module named|cannot import name|Cannot find module|not found")
_NONDETERMINISTIC_TEXT = re.compile(
    r"0x[0-9a-f]{6,}| ?\(\d+(?:\.\d+)? ?m?s\)|(?<= in )[\d.]+ ?m?s\b(?: \([\d:]+\))?|pytest-\d+"
)
_DURATION_OR_LINE_NUMBER = re.compile(r"\d+(?:\.\d+)? ?m?s\b|(?<=:)\d+|(?<=line )\d+")
_ERROR_LINE = re.compile(
    r"(?i)E  |[\w.:\\]*(?:error|exception)\b[^:]{0,30}: |(?:expected|received|actual|left|right|got)\b.*:"
    r"|\S+_test\.go:|panic: |failed asserting "
)
_SKIPPED_COUNT = re.compile(r"(?i)\b(\d+) (?:skip|pending|ignored)|\bskipped[=:]? *(\d+)")
_PLACEHOLDER_VALUE = "anvil-placeholder"
_STARTUP_DIRECTORY = Path(__file__).with_name("startup")
# A file at the root, a pattern that its text must match, and the test command. The first match wins.
_TEST_SCRIPT = r'"test"\s*:\s*"(?!echo \\"Error)'
_COMMANDS = (
    ("Cargo.toml", "", "cargo test --no-fail-fast"),
    ("go.mod", "", "go test ./..."),
)
_FALLBACK_COMMANDS = (
    ("Makefile", r"(?m)^test\s*:", "make test"),
    ("composer.json", r'"test"\s*:', "composer test"),
    ("composer.json", r'"pestphp/pest"', "vendor/bin/pest"),
    ("composer.json", r'"phpunit/phpunit"', "vendor/bin/phpunit"),
    ("phpunit*.xml*", "", "phpunit"),
    ("Gemfile", r"\brspec\b", "bundle exec rspec"),
    (".rspec", "", "bundle exec rspec"),
    ("Gemfile", r"""gem ["']rails["']""", "bundle exec rails test"),
    ("Rakefile", r"TestTask|task :test\b", "bundle exec rake test"),
    ("mvnw", "", "./mvnw --batch-mode test"),
    ("pom.xml", "", "mvn --batch-mode test"),
    ("gradlew", "", "./gradlew test --continue"),
    ("build.gradle*", "", "gradle test --continue"),
    ("build.sbt", "", "sbt test"),
    ("*.sln*", "", "dotnet test"),
    ("*.[cf]sproj", r"Test\.Sdk|MSTest", "dotnet test"),
    ("mix.exs", "", "mix test"),
    ("Package.swift", "", "swift test"),
    ("pubspec.yaml", r"\bflutter_test:", "flutter test"),
    ("pubspec.yaml", r"\btest:", "dart test"),
    ("deno.json*", "", "deno test"),
    ("build.zig", r'"test"', "zig build test"),
    ("[Jj]ustfile", r"(?m)^test\b.*:", "just test"),
)
_PACKAGE_MANAGERS = frozendict({"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun run"})


class VerificationResult(NamedTuple):
    """The result of one run of the test command. `status` is None after a timeout."""

    status: int | None
    output: str

    @property
    def failures(self) -> set[str]:
        return {match[match.lastindex or 0] for match in _FAILED_TEST_NAME.finditer(self.output)}

    @property
    def passed_count(self) -> int:
        total_count = sum(int("".join(groups)) for groups in _PASSED_COUNT.findall(self.output))
        # unittest counts the tests that it ran, and then those of them that did not pass.
        not_passed_counts = re.findall(r"\d+", " ".join(_UNITTEST_SUMMARY.findall(self.output)))
        for *total, details in _SUMMARY.findall(self.output):
            total_count += int("".join(total))
            not_passed_counts += map("".join, _NOT_PASSED_COUNT.findall(details))
        return max(total_count - sum(map(int, not_passed_counts)), 0)

    @property
    def skipped_count(self) -> int:
        return sum(int("".join(groups)) for groups in _SKIPPED_COUNT.findall(self.output))

    @property
    def error_lines(self) -> set[str]:
        """The output lines that describe how the tests failed."""
        return set(filter(_ERROR_LINE.match, self.normalized_lines)) if self.status else set()

    @property
    def has_passing_tests(self) -> bool:
        """Whether the command succeeded, or reported a test or go package that passed."""
        return self.status == 0 or bool(self.passed_count or re.search(r"(?m)^ok\s", self.output))

    @property
    def startup_error(self) -> str | None:
        """The output line that explains why the tests did not start, or None if they started."""
        lines = [] if self.status is None or self.has_passing_tests else _STARTUP_ERROR.findall(self.output)
        # A runner's own summary, such as "Failed to import test module", does not name the cause.
        return (
            min(lines, key=lambda line: (not _ROOT_CAUSE.search(line), len(line))).strip() if lines else None
        )

    @property
    def normalized_lines(self) -> Counter[str]:
        return Counter(_DURATION_OR_LINE_NUMBER.sub("", line).strip() for line in self.output.split("\n"))

    def find_new_failures(self, baseline: VerificationResult) -> list[str]:
        """Return the failures that `baseline` lacks.

        If no test names can be parsed, return new output lines.
        """
        fewer = ["fewer tests pass"] if self.passed_count < baseline.passed_count else []
        if self.status == 0:  # A test that was deleted or skipped does not fail.
            return fewer
        if self.status is None:
            return ["the command ran out of time"]
        if new := sorted(self.failures - baseline.failures):
            return new
        if self.status != baseline.status:
            return [f"exit status {self.status}"]
        if self.failures or fewer:
            return fewer
        return list(filter(None, self.normalized_lines - baseline.normalized_lines))


def read_text(files: FileSource, path: str) -> str:
    """Return the decoded content of `path`, or an empty string if it is missing or binary."""
    decoded = decode_text(files.read_file(path) or b"")
    return decoded.text if decoded else ""


def detect_test_command(root: Path, files: FileSource) -> str | None:
    """Return the project's conventional test command, or None if its files suggest none."""
    paths = files.list_paths()
    root_files = [path for path in paths if "/" not in path]

    def find_command(rules: Sequence[tuple[str, str, str]]) -> str | None:
        for glob, pattern, command in rules:
            if any(fnmatchcase(p, glob) and re.search(pattern, read_text(files, p)) for p in root_files):
                return command
        return None

    manager = next((name for lock_file, name in _PACKAGE_MANAGERS.items() if lock_file in paths), "npm")
    if command := find_command([("package.json", _TEST_SCRIPT, f"{manager} test"), *_COMMANDS]):
        return command
    if any(map(Globs.compile_cached(("test_*.py", "*_test.py")).matches_path, paths)):
        return shlex.join(_get_python_test_command(root))
    return find_command(_FALLBACK_COMMANDS)


def _get_python_test_command(root: Path) -> Sequence[str]:
    local_executables = [root / directory / "bin" / "pytest" for directory in (".venv", "venv")]
    if executable := next(filter(Path.is_file, local_executables), None) or shutil.which("pytest"):
        return [str(executable), "-q"]
    return [sys.executable, "-m", *(["pytest", "-q"] if find_spec("pytest") else ["unittest"])]


async def run_tests(
    command: str, worktree: Worktree, timeout: float, placeholder_variables: Sequence[str] = ()
) -> VerificationResult:
    """Run `command` in `worktree`. It executes a model's edits, so its environment is filtered.

    Each of `placeholder_variables` is set to a dummy value.
    """
    directory, checkout, environment = (
        worktree.directory,
        worktree.checkout.root,
        worktree.runner.build_environment(),
    )
    environment |= dict.fromkeys(placeholder_variables, _PLACEHOLDER_VALUE)
    # An editable install points at the user's checkout, which does not contain the fix.
    import_paths = [
        _STARTUP_DIRECTORY,
        directory / "src",
        directory,
        *filter(None, [environment.get("PYTHONPATH")]),
    ]
    environment |= {"ANVIL_CHECKOUT": str(checkout.resolve()), "ANVIL_WORKTREE": str(directory)}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, import_paths))
    # Bytecode timestamps have a resolution of one second, so cached bytecode could hide an edit.
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "NO_COLOR": "1", "CI": "1"}
    process = await worktree.runner.run_shell(command, environment, timeout)
    output = re.sub(r"\x1b\[[\d;]*m", "", process.stdout + process.stderr).replace(str(directory), ".")
    # The output may be sent to the fixer, whose cached reply is reused only for identical text.
    return VerificationResult(process.status, mask_secrets(_NONDETERMINISTIC_TEXT.sub("", output)))
