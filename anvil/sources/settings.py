"""Loading settings, and restricting the keys that a reviewed repository may set."""

import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from anvil.engine.errors import InputError, validate_input
from anvil.engine.settings import Settings
from anvil.filesystem import read_toml
from anvil.sources.base_settings import restore_referenced_files
from anvil.sources.base_view import BaseView
from anvil.sources.git import Repository

FILE_NAME = "anvil.toml"

_ENVIRONMENT_VARIABLES = frozendict(models="ANVIL_MODEL", verifier="ANVIL_VERIFIER", store="ANVIL_STORE")
_PATH_KEYS = {"packs", "store", "rules", "prompts", "calibration"}
_USER_ONLY_KEYS = ("models", "verifier", "model_configs", "packs", "store", "prices")
"""These keys select a program, an endpoint, code to import, a file to write or the prices of a budget."""


def get_user_settings_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "anvil" / FILE_NAME


def get_project_root(directory: Path) -> Path:
    """Return the root of the repository that contains `directory`, or else `directory`."""
    repository = Repository.find_containing(directory)
    return repository.root if repository else directory.resolve()


def load_settings(
    directory: Path, config: Path | None, overrides: Mapping[str, Any], view: BaseView
) -> tuple[Settings, tuple[str, ...]]:
    """Merge the user's file, the project's file or `config`, the environment and `overrides`, in order.

    The project's file is in `get_project_root(directory)`. Every file except `config` is read through `view`.
    Also returns notes on the keys that the reviewed repository set, and on those ignored at the change's
    base.
    """
    notes: list[str] = []
    user = _read_settings_file(get_user_settings_path(), view, notes)
    file = get_project_root(directory) / FILE_NAME
    if config is not None:
        project = _validate_table(read_toml(config), config, view)
    elif Repository.find_containing(directory):
        project = _read_settings_file(file, view, notes, is_reviewed=True)
        notes += _describe_reviewed_keys(project)
        # The user's budget overrides the repository's.
        project = project.with_overrides(Settings(budget=user.budget))
    else:
        project = _read_settings_file(file, view, notes)
    environment_values = {
        key: os.environ[name] for key, name in _ENVIRONMENT_VARIABLES.items() if os.environ.get(name)
    }
    packs = {"packs": os.environ["ANVIL_PACKS"].split(os.pathsep)} if os.environ.get("ANVIL_PACKS") else {}
    flags = {key: value for key, value in overrides.items() if value is not None}
    explicit_settings = validate_input(Settings, environment_values | packs | flags, "settings")
    # The project's globs come first, where a `!` among them cannot undo the user's.
    exclude = (*project.exclude, *explicit_settings.exclude, *user.exclude)
    settings = (
        user.with_overrides(project)
        .with_overrides(explicit_settings)
        .model_copy(update={"exclude": exclude} if exclude else {})
    )
    if view.change:
        settings = restore_referenced_files(settings, view)
    return settings, tuple(notes)


def _describe_reviewed_keys(project: Settings) -> tuple[str, ...]:
    """Return a note that lists the keys set by the reviewed repository, as they can suppress findings."""
    keys = sorted(project.model_fields_set)
    return (f"The reviewed repository's {FILE_NAME} sets {', '.join(keys)}.",) if keys else ()


def _read_settings_file(
    file: Path, view: BaseView, notes: list[str], *, is_reviewed: bool = False
) -> Settings:
    """Read the settings in `file`, if it exists. Each key that the change edits has its value at the base."""

    def validate_table(table: dict[str, Any]) -> Settings:
        settings = _validate_table(table, file, view)
        if is_reviewed:
            _check_untrusted_settings(settings, file, view)
        return settings

    previous_count = len(view.restored_paths)
    resolved = view.resolve_path(file)
    if len(view.restored_paths) == previous_count:
        return validate_table(_parse_table(view.read_text(file), file))
    # An error at the base must not block the change that repairs it.
    base: dict[str, Any] = {}
    try:
        base = _parse_table(view.read_text(file), file)
    except InputError as error:
        notes.append(f"Ignored at the base: {error}")
    table, base_keys = _revert_edited_keys(base, resolved, view)
    for key in base_keys:
        try:
            validate_table({key: table[key]})
        except InputError as error:
            notes.append(f"Ignored at the base: {error}")
            del table[key]
    return validate_table(table)


def _revert_edited_keys(base: dict[str, Any], file: Path, view: BaseView) -> tuple[dict[str, Any], list[str]]:
    """Return the table on the disk with the change's edits reverted, and its keys that come from `base`."""
    try:
        head_text = view.read_head_text(file)
        head = _parse_table(head_text, file)
    except InputError:
        head_text = None
    if head_text is None:
        return dict(base), list(base)
    edited_keys = {key for key in base | head if base.get(key) != head.get(key)}
    working = _parse_table(view.read_disk_text(file), file) if file.is_file() else {}
    restored = {key: value for key, value in base.items() if key in edited_keys}
    return {key: value for key, value in working.items() if key not in edited_keys} | restored, list(restored)


def _parse_table(text: str | None, file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text or "")
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file}: not TOML ({error}). Put text in quotes.") from None


def _validate_table(table: dict[str, Any], file: Path, view: BaseView) -> Settings:
    """Validate `table` as settings, and resolve its paths relative to the directory of `file`."""
    settings = validate_input(Settings, table, str(file))

    def resolve_relative_paths(value: Any, resolve: Callable[[Path], Path]) -> Any:
        if isinstance(value, tuple):
            return tuple(resolve_relative_paths(item, resolve) for item in value)
        if not isinstance(value, Path):
            return value
        if "\0" in str(value):
            raise ValueError("embedded null byte")
        return resolve(file.parent / value.expanduser())

    paths = {}
    for key in settings.model_fields_set & _PATH_KEYS:
        try:
            paths[key] = resolve_relative_paths(
                getattr(settings, key), Path.resolve if key in _USER_ONLY_KEYS else view.resolve_path
            )
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{file}: {key}: not a usable path ({error}). Correct it.") from None
    return settings.model_copy(update=paths)


def _check_untrusted_settings(settings: Settings, file: Path, view: BaseView) -> None:
    """Raise `InputError` if the reviewed repository's `file` sets a user-only key or an unsafe path."""
    hint = f"Pass it as a flag, move it to {get_user_settings_path()}, or trust this file with --config."
    for key in sorted(settings.model_fields_set):
        value = getattr(settings, key)
        if key in _USER_ONLY_KEYS:
            raise InputError(f"{file}: {key}: a file in the reviewed repository may not set this. {hint}")
        for path in value if isinstance(value, tuple) else (value,):
            if isinstance(path, Path) and (unsafe_path := _find_unsafe_path(path, file.parent, view)):
                raise InputError(
                    f"{file}: {key}: {unsafe_path} resolves outside the repository, "
                    f"or to another kind of file. {hint}"
                )


def _find_unsafe_path(path: Path, root: Path, view: BaseView) -> Path | None:
    """Return a path that would leak a private file into a prompt, such as a `review.md` link to `.env`."""
    if not path.is_relative_to(root):
        return path
    for entry in (*view.list_directory(path), *view.list_directory(path / "loop")):
        if entry.suffix.lower() == ".md":
            resolved = view.resolve_path(entry)
            if not resolved.is_relative_to(root) or resolved.suffix.lower() != ".md":
                return entry
    return None
