"""The git runner, and read-only access to a repository."""

import os
import subprocess
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from anvil.engine.diff_decoding import decode_diff
from anvil.engine.errors import InputError

READ_ONLY_CONFIG = frozendict(
    {
        "core.fsmonitor": "false",
        "core.hooksPath": os.devnull,
        "core.attributesFile": os.devnull,
        "core.quotePath": "true",
        "diff.suppressBlankEmpty": "false",
        "grep.fullName": "false",
        "protocol.allow": "never",
    }
)
"""Disables hooks and network access, and overrides the settings that change git's output format."""
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
"""The environment variables that would point git at another repository."""
_DIFF_VARIABLES = ("GIT_DIFF_OPTS", "GIT_EXTERNAL_DIFF")
_PATCH_OPTIONS = (
    *("--patch", "--find-renames", "-l1000", "--unified=3", "--indent-heuristic", "--no-color"),
    *("--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty", "--src-prefix=a/", "--dst-prefix=b/"),
)
_PARTIAL_CLONE_HINT = (
    "\nThis is a partial clone, and anvil fetches nothing. Run `git diff` on the target once."
)


class GitError(InputError):
    """git failed or is not installed. `stderr` holds git's own error output, if it ran."""

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr


def build_git_environment() -> dict[str, str]:
    """Return the process environment for a git command that uses literal paths and never prompts."""
    excluded = (*REPOSITORY_VARIABLES, *_DIFF_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    return environment | {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1", "GIT_TERMINAL_PROMPT": "0"}


def build_git_invocation(
    directory: Path,
    *args: str,
    config: Mapping[str, str] = READ_ONLY_CONFIG,
    environment: Mapping[str, str] | None = None,
    command_prefix: Sequence[str] = (),
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment that `run_git` uses for these arguments.

    Call it directly to run git asynchronously under a timeout. `command_prefix` is a wrapper
    command, such as a sandbox.
    """
    variables = build_git_environment() if environment is None else dict(environment)
    if args[0] == "grep":
        variables["LC_ALL"] = "C"  # The patterns are bytes, in several encodings.
    options = []
    for index, (key, value) in enumerate(config.items()):
        # Unlike `-c`, `--config-env` accepts a key that contains "=", as a filter's name may.
        options.append(f"--config-env={key}=ANVIL_GIT_CONFIG_{index}")
        variables[f"ANVIL_GIT_CONFIG_{index}"] = value
    return [*command_prefix, "git", "--no-pager", "-C", str(directory), *options, *args], variables


def run_git(
    directory: Path,
    *args: str,
    config: Mapping[str, str] = READ_ONLY_CONFIG,
    environment: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    index_file: Path | None = None,
    exit_codes: Container[int] = (0,),
    detached: bool = False,
) -> bytes:
    """Run a git command and return its standard output.

    Args:
        directory: The working directory.
        args: The subcommand and its arguments.
        config: Settings that override the user's. Pass `{}` to keep their hooks and allow fetch and push.
        environment: The complete environment. The default is `build_git_environment()`.
        stdin: The standard input.
        index_file: An index to use in place of the repository's.
        exit_codes: The exit codes that count as success.
        detached: Whether git runs to completion even if anvil is interrupted or killed. Use it for writes.

    Raises:
        GitError: If git is not installed, or its exit code is not in `exit_codes`.
    """
    command, variables = build_git_invocation(directory, *args, config=config, environment=environment)
    if index_file:
        variables["GIT_INDEX_FILE"] = str(index_file)
    try:
        if detached:
            result = _run_detached(command, variables, stdin)
        else:
            result = subprocess.run(command, capture_output=True, input=stdin, env=variables)
    except FileNotFoundError:
        raise GitError("git was not found. Install it, or pass a diff with --input.") from None
    if result.returncode not in exit_codes:
        stderr = result.stderr.decode(errors="replace").strip()
        hint = _PARTIAL_CLONE_HINT if "promisor" in stderr else ""
        raise GitError(f"git {args[0]} failed in {directory}: {stderr}{hint}", stderr)
    return result.stdout


def _run_detached(
    command: Sequence[str], environment: Mapping[str, str], stdin: bytes
) -> subprocess.CompletedProcess[bytes]:
    """Run `command` in a new session with files for its streams, so that no SIGINT or SIGPIPE reaches it."""
    with TemporaryFile() as input_file, TemporaryFile() as stdout, TemporaryFile() as stderr:
        input_file.write(stdin)
        input_file.seek(0)
        # `subprocess.run` would kill the process on KeyboardInterrupt.
        exit_code = subprocess.Popen(
            command, env=environment, stdin=input_file, stdout=stdout, stderr=stderr, start_new_session=True
        ).wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, exit_code, stdout.read(), stderr.read())


class Repository:
    """A read-only git repository. Its hooks, filters, external diff tools and monitors never run."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def find_containing(cls, directory: Path) -> Repository | None:
        """Return the repository that contains `directory`, or None."""
        directory = directory.resolve()
        root = next(
            (parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), None
        )
        if root is None and (directory / "HEAD").is_file() and (directory / "objects").is_dir():
            root = directory
        return cls(root) if root and directory.is_dir() else None

    @classmethod
    def require_containing(cls, directory: Path) -> Repository:
        """Return the repository that contains `directory`, or raise `GitError`."""
        if repository := cls.find_containing(directory):
            return repository
        raise GitError(
            f"{directory} is not in a git repository. Name one with --repo, or pass a diff with --input."
        )

    def run_command(self, *args: str, exit_codes: tuple[int, ...] = (0,), stdin: bytes = b"") -> bytes:
        """Run a git command and return its output. Raises `GitError` unless it exits with `exit_codes`."""
        return run_git(self.root, *args, stdin=stdin, index_file=self._hook_index, exit_codes=exit_codes)

    @cached_property
    def _hook_index(self) -> Path | None:
        """The temporary index that `git commit -a` passes to a hook, if it is this repository's."""
        if not (index_path := os.environ.get("GIT_INDEX_FILE")):
            return None
        index = Path(index_path).resolve()
        git_directory = os.fsdecode(run_git(self.root, "rev-parse", "--absolute-git-dir")).rstrip("\n")
        return index if index.parent == Path(git_directory) else None

    def read_output(self, *args: str, exit_codes: tuple[int, ...] = (0,)) -> str:
        """Run a git command and return its decoded output, without trailing newlines."""
        return self.run_command(*args, exit_codes=exit_codes).decode(errors="replace").rstrip("\n")

    def read_entries(self, *args: str, exit_codes: tuple[int, ...] = (0,)) -> list[str]:
        """Run a git command that has the `-z` option and return its NUL-separated entries."""
        return [
            name
            for name in self.run_command(*args, exit_codes=exit_codes).decode(errors="replace").split("\0")
            if name
        ]

    def resolve_commit(self, revision: str) -> str | None:
        """Return the id of the commit that `revision` refers to, or None."""
        try:
            object_id = self.read_output(
                "rev-parse", "-q", "--verify", "--end-of-options", revision, exit_codes=(0, 1)
            )
        except GitError:
            self.run_command(
                "rev-parse", "--git-dir"
            )  # Raises if git refuses the repository, not just `revision`.
            return None
        return (
            object_id
            and self.read_output(
                "rev-parse", "-q", "--verify", f"{object_id}^{{commit}}", exit_codes=(0, 1, 128)
            )
        ) or None

    def get_current_branch(self) -> str | None:
        """Return the name of the checked-out branch, or None if HEAD is detached."""
        return self.read_output("symbolic-ref", "-q", "--short", "HEAD", exit_codes=(0, 1)) or None

    def list_untracked(self, *options: str) -> list[str]:
        """Return the paths that git neither tracks nor ignores. `options` go to `git ls-files`."""
        return self.read_entries("ls-files", "-z", "--others", "--exclude-standard", *options)

    @property
    def is_bare(self) -> bool:
        return not (self.root / ".git").exists()

    @cached_property
    def empty_tree(self) -> str:
        return self.read_output("hash-object", "-t", "tree", "--stdin")

    @property
    def is_shallow(self) -> bool:
        return self.read_output("rev-parse", "--is-shallow-repository") == "true"

    @cached_property
    def config(self) -> dict[str, str]:
        """git's configuration when it was first read, with the last value of each key."""
        entries = (entry.partition("\n") for entry in self.read_entries("config", "-z", "--list"))
        return {key: value for key, _, value in entries}

    def read_filter_attributes(self, paths: Sequence[str], revision: str | None) -> dict[str, str]:
        """Return the `filter` attribute by path, in `revision` or, if that is None, the work tree."""
        config = {key: value for key, value in READ_ONLY_CONFIG.items() if key != "core.attributesFile"}
        args = ("check-attr", "-z", "--stdin", "filter")
        stdin = "".join(f"{path}\0" for path in paths).encode()
        if revision is None:
            output = run_git(self.root, *args, config=config, stdin=stdin, index_file=self._hook_index)
        else:
            with TemporaryDirectory() as directory:  # `check-attr --source` needs git 2.40.
                index_file = Path(directory, "index")
                config |= {"core.splitIndex": "false", "index.sparse": "false"}
                run_git(self.root, "read-tree", revision, config=config, index_file=index_file)
                output = run_git(
                    self.root, *args, "--cached", config=config, stdin=stdin, index_file=index_file
                )
        records = batched(output.decode(errors="replace").split("\0")[:-1], 3, strict=True)
        return {path: name for path, _, name in records if name not in ("unspecified", "unset", "set")}

    def read_diff(self, base: str, head: str | None, *, staged: bool = False) -> str:
        """Return the result of `read_patch`, decoded."""
        return decode_diff(self.read_patch(base, head, staged=staged))

    def read_patch(self, base: str, head: str | None, *, staged: bool = False) -> bytes:
        """Return the patch from `base` to `head` or, if that is None, to the work tree or the index."""
        if head is not None:
            return self.run_command("diff-tree", "-r", *_PATCH_OPTIONS, base, head, "--")
        # Reading the work tree would run the clean filters that its .gitattributes choose.
        filters = self.read_entries(
            "config", "-z", "--name-only", "--get-regexp", r"^filter\.", exit_codes=(0, 1)
        )
        config = READ_ONLY_CONFIG | {key: "false" if key.endswith(".required") else "" for key in filters}
        args = ("diff-index", *(["--cached"] if staged else []), *_PATCH_OPTIONS, base, "--")
        return run_git(self.root, *args, config=config, index_file=self._hook_index)
