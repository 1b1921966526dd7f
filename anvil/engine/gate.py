"""P1: selects the candidates to review, and names the predicate that excludes each of the others."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from pathspec import GitIgnoreSpec

from anvil.engine.documents import Candidate
from anvil.engine.errors import InputError

Predicate = Literal["binary", "secret", "deleted", "user-exclude", "extension", "default-path", "too-large"]

MAX_BYTES = 1 << 20

SECRET_PATHS = (
    *(".env", ".env[._-]*", "*.env", ".envrc", "!.env?example", "!.env?sample", "!.env?template"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "!id_*.pub", "**/.ssh/*", "**/.gnupg/*"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.p8", "*.jks", "*.keystore", "*.ppk", "*.kdbx"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".htpasswd", ".git-credentials"),
    *("**/.aws/credentials", "**/.docker/config.json", "**/.kube/config", "kubeconfig"),
    *("credentials.json", "service-account*.json", "secrets.json", "secrets.yml", "secrets.yaml"),
    *("secrets.toml", "*.tfstate", "*.tfstate.backup", "*.tfvars"),
)

# `build` and `out` are absent: such directories contain source code as often as build output.
DEFAULT_PATHS = (
    *("node_modules/", "bower_components/", "vendor/", "third_party/", "site-packages/", ".venv/"),
    *(".git/", ".anvil/", "__pycache__/", ".ipynb_checkpoints/", ".next/", ".nuxt/", "dist/"),
    *("/target/debug/", "/target/release/", "/target/classes/", "*.egg-info/"),
    *("*.min.js", "*.min.css", "*.bundle.js", "*.js.map", "*.css.map"),
    *("*.lock", "package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "go.sum", "*.lockfile"),
    *("packages.lock.json", "pylock.toml", ".terraform.lock.hcl"),
)


class Globs:
    """A list of globs with .gitignore semantics."""

    def __init__(self, globs: tuple[str, ...]) -> None:
        try:
            self._spec = GitIgnoreSpec.from_lines(globs)
        except ValueError as error:
            raise InputError(f"{error}. Write globs as in .gitignore.") from None
        except re.error as error:
            raise InputError(f"{', '.join(globs)}: {error.msg}. Write globs as in .gitignore.") from None

    @staticmethod
    @lru_cache(maxsize=2048)
    def compile_cached(globs: tuple[str, ...]) -> Globs:
        return Globs(globs)

    def matches_path(self, path: str) -> bool:
        return self._spec.match_file(path)


@lru_cache(maxsize=1 << 17)  # Above `max_candidates`, as planning checks each path several times.
def is_secret_path(path: str) -> bool:
    return Globs.compile_cached(SECRET_PATHS).matches_path(path.lower())


@dataclass(frozen=True)
class Gate:
    """The parameters of the gate's predicates."""

    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    extensions: tuple[str, ...] | None = None
    default_paths: tuple[str, ...] = DEFAULT_PATHS
    max_bytes: int = MAX_BYTES
    admits: Callable[[Candidate], bool] | None = None

    def get_exclusion_reason(self, candidate: Candidate) -> Predicate | None:
        """Return the first predicate that excludes `candidate`, or None if it is admitted."""
        path = candidate.path
        if candidate.binary:
            return "binary"
        if has_secret_path(candidate):
            return "secret"
        if candidate.deleted:
            return "deleted"
        if self.is_user_excluded(path):
            return "user-exclude"
        if self.include and Globs.compile_cached(self.include).matches_path(path):
            return None
        if self.extensions is not None and not path.lower().endswith(self.extensions):
            return "extension"
        if self.admits and not self.admits(candidate):
            return "extension"
        if self.default_paths and Globs.compile_cached(self.default_paths).matches_path(path):
            return "default-path"
        size = len(candidate.text.encode(errors="replace")) if candidate.size is None else candidate.size
        return "too-large" if size > self.max_bytes else None

    def is_hidden_path(self, path: str) -> bool:
        """Whether `path` must be hidden from evidence tools and agents."""
        return is_secret_path(path) or self.is_user_excluded(path)

    def is_user_excluded(self, path: str) -> bool:
        return any(globs.matches_path(path) for globs in self._exclusion_globs)

    @cached_property
    def _exclusion_globs(self) -> list[Globs]:
        """The globs of `exclude`, and those after each `!` glob.

        The suffixes are needed because, unlike git, pathspec lets `!a/b` override a later `a/`.
        """
        starts = [0, *(index + 1 for index, glob in enumerate(self.exclude) if glob.startswith("!"))]
        return [Globs.compile_cached(self.exclude[start:]) for start in starts if self.exclude[start:]]


def has_secret_path(candidate: Candidate) -> bool:
    """Whether the current or the old path of `candidate` is a secret path."""
    return is_secret_path(candidate.path) or bool(candidate.old_path and is_secret_path(candidate.old_path))
