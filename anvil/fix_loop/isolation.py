"""Isolation of tests and hooks from the user's checkout: file copies, environment and read-only mounts."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from anvil.engine.gate import Globs, is_secret_path

ALLOWED_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TZ", "TMPDIR", "LANG", "LANGUAGE", "LC_*"),
    *("XDG_*_HOME", "XDG_*_DIRS", "SSL_CERT_*", "*_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "*_PROXY", "*_proxy"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "PKG_CONFIG_PATH", "SDKROOT"),
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "DEVELOPER_DIR", "CUDA_VISIBLE_DEVICES"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHONHOME", "PYTHONUTF8", "PYENV_ROOT", "PYENV_VERSION"),
    *("NODE_PATH", "NODE_ENV", "NODE_OPTIONS", "NVM_DIR", "PNPM_HOME", "VOLTA_HOME", "COREPACK_HOME"),
    *("GOPATH", "GOROOT", "GOCACHE", "GOMODCACHE", "GOFLAGS", "GOPROXY", "GOPRIVATE", "GOTOOLCHAIN"),
    *("CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "RUSTFLAGS", "CGO_ENABLED", "ASDF_DATA_DIR"),
    *("JAVA_HOME", "MAVEN_HOME", "GRADLE_USER_HOME", "ANDROID_HOME", "DOTNET_ROOT", "COMPOSER_HOME"),
    *("GEM_HOME", "GEM_PATH", "BUNDLE_PATH", "RBENV_ROOT", "RBENV_VERSION", "UV_CACHE_DIR"),
    "DJANGO_SETTINGS_MODULE",
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH"),
)

_URL_CREDENTIALS = re.compile(r"://[^/\s]*@|^[^/\s]+:[^/\s]*@")
# The files of a dependency directory in which installers record absolute paths.
_LAUNCHER_DIRECTORIES = ("bin", ".bin")
_LAUNCHER_NAME = re.compile(r".*\.(?:pth|egg-link)|pyvenv\.cfg|_+editable.*\.py")
_MAX_REWRITE_BYTES = 1 << 20
_DEPENDENCY_DIRECTORIES = ("node_modules/", "vendor/", "bower_components/", ".yarn/", ".bundle/", "deps/")


def filter_environment(extra_patterns: Sequence[str]) -> dict[str, str]:
    """Return the variables that match `extra_patterns`, or match the allow-list and hold no URL password."""

    def matches_any(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    return {
        name: value
        for name, value in os.environ.items()
        if matches_any(name, extra_patterns)
        or (matches_any(name, ALLOWED_VARIABLES) and not _URL_CREDENTIALS.search(value))
    }


def build_read_only_prefix(read_only: Sequence[Path], writable: Path) -> list[str]:
    """Return a command prefix that mounts `read_only` read-only, or `[]` if bubblewrap cannot run here."""
    if (bwrap := shutil.which("bwrap")) is None:
        return []
    prefix = [bwrap, "--dev-bind", "/", "/"]
    for directory in map(str, read_only):
        prefix += ["--ro-bind", directory, directory]
    prefix += ["--bind", str(writable), str(writable), "--"]
    return [] if subprocess.run([*prefix, "/bin/sh", "-c", ":"], capture_output=True).returncode else prefix


def is_dependency_directory(directory: Path) -> bool:
    """Return whether `directory` holds installed packages or is a Python environment."""
    return Globs.compile_cached(_DEPENDENCY_DIRECTORIES).matches_path(f"{directory.name}/") or any(
        os.path.exists(directory / marker) for marker in ("pyvenv.cfg", "conda-meta")
    )


class PathRelocator:
    """Copies files from `checkout` to `worktree`, and redirects their references to `checkout`.

    It never makes a hard link, and no symbolic link that it creates resolves into `checkout`.
    """

    def __init__(self, checkout: Path, worktree: Path) -> None:
        self.checkout, self.worktree = checkout, worktree
        self.secret_paths: set[str] = set()
        """The secret files that were omitted from a copied directory."""
        # A shell that entered the checkout through a symbolic link records the unresolved path.
        logical = Path(os.environ.get("PWD", checkout))
        aliases = (path for path in (logical, *logical.parents) if path.resolve() == checkout)
        self.checkout_paths = sorted({str(checkout), *map(str, aliases)}, key=len, reverse=True)
        alternatives = b"|".join(re.escape(os.fsencode(path)) for path in self.checkout_paths)
        boundary = rb"""(?:(?<![^\s"'`=:,;(\[<>!])|(?<=//)|(?<=-[IL]))"""
        self._pattern = re.compile(rb"%b(?:%b)(?![\w.+@~\x80-\xff-])" % (boundary, alternatives))

    def rewrite_text(self, text: str) -> str:
        """Replace each absolute path of the checkout in `text` with the worktree."""
        return os.fsdecode(self._rewrite_bytes(os.fsencode(text)))

    def _rewrite_bytes(self, data: bytes) -> bytes:
        worktree = os.fsencode(self.worktree)
        # The worktree is under the checkout if TMPDIR is.
        return worktree.join(self._pattern.sub(lambda _: worktree, part) for part in data.split(worktree))

    def rewrite_file(self, file: Path) -> None:
        """Apply `rewrite_text` to a worktree file, unless it is binary or large."""
        if file.is_symlink() or (status := file.stat()).st_size > _MAX_REWRITE_BYTES:
            return
        data = file.read_bytes()
        if b"\0" not in data and (rewritten := self._rewrite_bytes(data)) != data:
            file.unlink()  # The file may be read-only.
            file.write_bytes(rewritten)
            file.chmod(status.st_mode)

    def copy_path(self, source: Path, destination: Path) -> None:
        """Copy a file, link or directory, and keep whatever `destination` already has."""
        if not destination.parent.resolve().is_relative_to(self.worktree):
            return
        if source.is_dir() and not source.is_symlink():
            if not destination.is_symlink():
                self._copy_directory(source, destination, rewrite_all=not is_dependency_directory(source))
        elif not os.path.lexists(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            target = Path(os.path.realpath(source))
            if source.is_symlink() and (
                target.is_relative_to(self.checkout) or self.checkout.is_relative_to(target)
            ):
                self.copy_link(source, destination)
            elif target.is_dir():
                self._copy_directory(target, destination, rewrite_all=False)
            elif target.is_file():
                shutil.copy2(target, destination)  # A reflink, where the file system has them.
                self.rewrite_file(destination)

    def _copy_directory(self, source: Path, destination: Path, *, rewrite_all: bool) -> None:
        is_new = not destination.exists()
        destination.mkdir(parents=True, exist_ok=True)
        rewrite_files = rewrite_all or source.name in _LAUNCHER_DIRECTORIES
        with os.scandir(source) as iterator:
            entries = list(iterator)
        for entry in entries:
            copy = os.path.join(destination, entry.name)
            if entry.is_dir(follow_symlinks=False) and not os.path.islink(copy):
                self._copy_directory(Path(entry), Path(copy), rewrite_all=rewrite_all)
            elif not is_new and os.path.lexists(copy):
                continue
            elif rewrite_all and is_secret_path(name := os.path.relpath(entry, self.checkout)):
                self.secret_paths.add(name)
            elif entry.is_symlink():
                self.copy_link(Path(entry), Path(copy))
            elif entry.is_file():
                shutil.copy2(entry.path, copy)
                if rewrite_files or _LAUNCHER_NAME.fullmatch(entry.name):
                    self.rewrite_file(Path(copy))

    def copy_link(self, source: Path, destination: Path) -> None:
        """Make `destination` a link to what the link `source` resolves to, or to its copy in the worktree."""
        target = Path(os.path.realpath(source))
        destination.unlink(missing_ok=True)
        if target.is_relative_to(self.checkout):
            name = target.relative_to(self.checkout)
            destination.symlink_to(self.worktree / name)
            if not (
                target.is_symlink() or os.path.lexists(self.worktree / name) or is_secret_path(str(name))
            ):
                self.copy_path(target, self.worktree / name)
        elif self.checkout.is_relative_to(target):  # The checkout is reachable through its ancestors.
            destination.symlink_to(self.worktree.parent)
        else:
            destination.symlink_to(target)
