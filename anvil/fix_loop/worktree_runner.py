"""Running tests and commit hooks in a worktree, with copied dependencies and a filtered environment."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from anvil.engine.errors import AnvilError, InputError
from anvil.engine.gate import is_secret_path
from anvil.engine.masking import mask_secrets
from anvil.fix_loop.git_commands import (
    GIT_CONFIG,
    find_filtered_paths,
    get_common_git_directory,
    read_git_output,
)
from anvil.fix_loop.isolation import (
    PathRelocator,
    build_read_only_prefix,
    filter_environment,
    is_dependency_directory,
)
from anvil.fix_loop.records import LoopTarget
from anvil.fix_loop.withheld_inputs import (
    MAX_IGNORED_BYTES,
    MAX_REFERENCED_BYTES,
    SHELL_VARIABLES,
    find_referenced_paths,
    find_referenced_variables,
    is_build_directory,
    is_nonsecret_setting,
    measure_directory,
    read_dotenv_names,
)
from anvil.models.processes import ProcessResult, run_with_timeout
from anvil.sources.git import (
    REPOSITORY_VARIABLES,
    GitError,
    Repository,
    build_git_invocation,
    run_git,
)

_COMMIT_VARIABLES = ("GIT_AUTHOR_*", "GIT_COMMITTER_*", "EMAIL", "GIT_TRACE")
_SIGNING_VARIABLES = ("SSH_AUTH_SOCK", "GNUPGHOME", "GPG_TTY", "DISPLAY", "XDG_RUNTIME_DIR")
_SYMLINK_MODE = "120000"
_SUBMODULE_MODE = "160000"


class CommitError(AnvilError):
    """git or a hook rejected a commit."""


class WorktreeRunner:
    """Runs the project's own programs in the worktree at `directory`, isolated from `checkout`.

    `command` is the test command, and `variables` are patterns that extend the environment allow-list.
    """

    def __init__(
        self,
        checkout: Repository,
        directory: Path,
        target: LoopTarget,
        command: str,
        variables: Sequence[str],
    ) -> None:
        self.checkout, self.directory = checkout, directory
        self.relocator = PathRelocator(checkout.root, directory)
        self.copied_paths: set[str] = set()
        """The untracked files that were copied from the checkout, which a reset must keep."""
        self.withheld_paths: set[str] = set()
        """The checkout's untracked files and directories that were not copied."""
        self._repository = Repository(directory)
        self._target, self._command, self._variables = target, command, variables
        self._sandbox_prefix: list[str] | None = None

    @cached_property
    def _nonsecret_variables(self) -> set[str]:
        """The variables that the project names, and that are clearly no secrets."""
        names = (name for name, value in os.environ.items() if is_nonsecret_setting(name, value))
        return find_referenced_variables(self._repository, self._target.start, names)

    def find_withheld_variables(self, test_output: str) -> list[str]:
        """Return the withheld variables that the project, the test command or `test_output` names."""
        names = {*os.environ, *read_dotenv_names(self.checkout.root, self.withheld_paths)}
        names -= {*self.build_environment(), *REPOSITORY_VARIABLES, *SHELL_VARIABLES}
        words = set(re.findall(r"\w{2,}", f"{self._command}\n{test_output}"))
        return sorted(names & words | find_referenced_variables(self._repository, self._target.start, names))

    def build_environment(self, *patterns: str) -> dict[str, str]:
        """Return the allowed variables and those that match `patterns`, with checkout paths redirected."""
        environment = filter_environment([*self._variables, *self._nonsecret_variables, *patterns])
        return {
            name: self.relocator.rewrite_text(value)
            for name, value in environment.items()
            if name not in REPOSITORY_VARIABLES
        }

    async def run_shell(self, command: str, environment: Mapping[str, str], timeout: float) -> ProcessResult:
        """Run a shell command in the worktree. Call `Worktree.reset_to` afterwards."""
        arguments = [
            *self._prepare_files_and_sandbox(),
            "/bin/sh",
            "-c",
            self.relocator.rewrite_text(command),
        ]
        return await run_with_timeout(arguments, self.directory, environment, timeout)

    async def run_git_commit(self, message: str, timeout: float) -> None:
        """Commit the index through a copy of the checkout's hooks, or raise `CommitError`."""
        prefix = self._prepare_files_and_sandbox()
        signing = read_git_output(
            self.directory, "config", "--type=bool", "--default=false", "commit.gpgSign"
        )
        signing_variables = _SIGNING_VARIABLES if signing == "true" else ()
        command, environment = build_git_invocation(
            self.directory,
            *("commit", "--quiet", "--file=-"),
            config=GIT_CONFIG | {"core.hooksPath": str(self._copy_hooks())},
            environment=self.build_environment(*_COMMIT_VARIABLES, *signing_variables),
            command_prefix=prefix,
        )
        process = await run_with_timeout(command, self.directory, environment, timeout, message)
        if process.status != 0:
            output = mask_secrets(process.stdout + process.stderr).strip()[-2000:]
            summary = (
                "it exceeded verify_timeout" if process.status is None else f"exit status {process.status}"
            )
            raise CommitError(output or summary)

    def _prepare_files_and_sandbox(self) -> list[str]:
        """Prepare the worktree for a test or hook, and return the sandbox's command prefix."""
        try:
            if self._sandbox_prefix is None:
                self._copy_dependencies()
                root = self.checkout.root
                git_directory = get_common_git_directory(root)
                self._sandbox_prefix = build_read_only_prefix([root, git_directory], self.directory.parent)
            self._redirect_tracked_files()
        except OSError as error:
            raise InputError(
                f"The checkout's files could not be copied to {self.directory.parent.parent}: {error}. "
                "If it is full, set TMPDIR to a directory with more space."
            ) from None
        return self._sandbox_prefix

    def _copy_dependencies(self) -> None:
        """Copy what tests and hooks need and git does not track. Secret files are not copied."""
        root = self.checkout.root
        names = self.checkout.list_untracked("--ignored", "--directory")
        names += self.checkout.list_untracked() if self._target.delivery == "patch" else []
        if submodules := _list_paths_with_mode(self.checkout, _SUBMODULE_MODE):
            names += self.checkout.read_entries("ls-files", "-z", "--recurse-submodules", "--", *submodules)
        references = self.relocator.rewrite_text(
            "\n".join([self._command, *filter_environment(self._variables).values()])
        )
        unignored_names = [
            name
            for name in self.checkout.list_untracked("--directory")
            if is_dependency_directory(root / name) or str(self.directory / name) in references
        ]
        if self._target.delivery == "commits":  # A hook's `git add --all` must not stage them.
            names += unignored_names
            patterns = (re.sub(r"[][*?\\ ]", r"\\\g<0>", name) for name in unignored_names)
            with (self.directory / ".git/info/exclude").open("ab") as file:
                file.write(os.fsencode("".join(f"\n/{pattern}" for pattern in patterns)))
        filtered, copied = find_filtered_paths(self.directory, names), set[Path]()
        directories = [name for name in names if name.endswith("/")]
        referenced = find_referenced_paths(self._repository, self._target.start, directories)
        remaining_bytes = MAX_IGNORED_BYTES
        for name in sorted(set(names) - filtered):
            source = root / name
            if is_secret_path(name) or name.startswith(".anvil/") or not copied.isdisjoint(source.parents):
                continue
            if (
                not source.is_dir()
                or is_dependency_directory(source)
                or any(is_dependency_directory(root / parent) for parent in Path(name).parents[:-1])
                or f"{name}bin/" in self._command
                or str(self.directory / name) in references
            ):
                self.relocator.copy_path(source, self.directory / name)
                copied.add(source)
            elif not (is_build_directory(source) or self.directory.is_relative_to(source)):
                max_bytes = MAX_REFERENCED_BYTES if name in referenced else remaining_bytes
                if (size := measure_directory(source, max_bytes)) <= max_bytes:
                    self.relocator.copy_path(source, self.directory / name)
                    copied.add(source)
                    remaining_bytes -= 0 if name in referenced else size
        self.withheld_paths = self.relocator.secret_paths | {
            name
            for name in (*names, *self.checkout.list_untracked("--directory", "--no-empty-directory"))
            if not os.path.lexists(self.directory / name) and not name.startswith(".anvil/")
        }
        self.copied_paths = set(self._repository.list_untracked())

    def _redirect_tracked_files(self) -> None:
        """Redirect the tracked links and absolute paths that point to the checkout, until the next reset."""
        root = self.checkout.root
        for name in _list_paths_with_mode(self._repository, _SYMLINK_MODE):
            target = Path(os.path.realpath(link := self.directory / name))
            if not target.is_relative_to(self.directory) and (
                target.is_relative_to(root) or root.is_relative_to(target)
            ):
                self.relocator.copy_link(link, link)
        patterns = (argument for path in self.relocator.checkout_paths for argument in ("-e", path))
        for name in self._repository.read_entries(
            "grep", "-z", "-l", "-I", "-F", *patterns, exit_codes=(0, 1)
        ):
            self.relocator.rewrite_file(self.directory / name)

    def _copy_hooks(self) -> Path:
        """Return the hooks directory to use. One inside the checkout or its git directory is copied."""
        root = self.checkout.root
        try:
            output = run_git(root, "rev-parse", "--git-path", "hooks", config={})
        except GitError as error:
            raise CommitError(f"the hooks directory could not be located: {error.stderr}") from None
        source = (root / os.fsdecode(output).rstrip("\n")).resolve()
        if source.is_relative_to(root):
            destination = self.directory / source.relative_to(root)
        elif source.is_relative_to(get_common_git_directory(root)):
            destination = self.directory / ".git/hooks"
        else:
            return source
        self.relocator.copy_path(source, destination)
        return destination


def _list_paths_with_mode(repository: Repository, mode: str) -> list[str]:
    """Return the paths in the index that have the git file mode `mode`."""
    entries = (entry.partition("\t") for entry in repository.read_entries("ls-files", "-z", "--stage"))
    return [path for metadata, _, path in entries if metadata.startswith(mode)]
