"""Replacing the rules, prompts and calibration that a change edits with their content at its base."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from anvil.engine.calibration import Calibration
from anvil.engine.errors import InputError, validate_input
from anvil.engine.rules import Rule
from anvil.engine.settings import Settings
from anvil.packs.contract import Pack
from anvil.packs.rule_loader import (
    PROMPT_NAMES,
    index_prompts_by_name,
    is_rule_or_prompt,
    parse_rule,
    read_prompts,
    read_rules,
)
from anvil.sources.base_view import BaseView
from anvil.sources.files import parse_json

_LOOP_DIRECTORY = "loop"


class BasePromptSettings(Settings):
    """Settings that hold the base's templates in place of the `prompts` directory that the change edits."""

    templates: dict[str, dict[Path, str]] = Field(default={}, exclude=True)
    """The text of each template file, by subdirectory."""


def read_user_prompts(
    settings: Settings, subdirectory: str = "", names: Sequence[str] = PROMPT_NAMES
) -> dict[str, str]:
    """Return the user's templates by name, from `settings.prompts` or its `subdirectory`."""
    if isinstance(settings, BasePromptSettings) and settings.prompts is None:
        return index_prompts_by_name(settings.templates[subdirectory], names)
    if settings.prompts is None or (subdirectory and not (settings.prompts / subdirectory).is_dir()):
        return {}
    return read_prompts(settings.prompts / subdirectory, names)


def restore_referenced_files(settings: Settings, view: BaseView) -> Settings:
    """Return `settings` with each path that the change edits replaced by its content at the base."""
    update: dict[str, Any] = {}
    rules = tuple(rule for source in settings.rules for rule in _restore_rules(source, view))
    if rules != settings.rules:
        update["rules"] = rules
    if isinstance(path := settings.calibration, Path) and _is_restored([path], view):
        text, name = view.read_text(path), f"{path} at the base"
        update["calibration"] = (
            None if text is None else validate_input(Calibration, parse_json(text, name), name)
        )
    settings = settings.model_copy(update=update)
    if settings.prompts is None:
        return settings
    files = {name: _list_markdown(settings.prompts / name, view) for name in ("", _LOOP_DIRECTORY)}
    directories = [settings.prompts / name for name in files]
    if not _is_restored([*directories, *files[""], *files[_LOOP_DIRECTORY]], view):
        return settings
    templates = {name: _read_texts(paths, view) for name, paths in files.items()}
    values: dict[str, Any] = dict(settings) | {"prompts": None, "templates": templates}
    return BasePromptSettings.model_construct(settings.model_fields_set, **values)


def restore_pack(pack: Pack[Any], settings: Settings, view: BaseView) -> Pack[Any]:
    """Return `pack` with its edited rules and prompts as at the base, if it is in `settings.packs`."""
    if pack.directory is None or not any(
        pack.directory.is_relative_to(path.resolve()) for path in settings.packs
    ):
        return pack
    # A pack whose module defines its rules or prompts does not use these directories.
    directory, prompt_directory = pack.directory / "rules", pack.directory / "prompts"
    rules = list(_restore_rules(directory, view))
    if rules != [directory] and directory.is_dir() and list(pack.rules) == read_rules(directory):
        pack = replace(pack, rules=tuple(rule for rule in rules if isinstance(rule, Rule)))
    files = _list_markdown(prompt_directory, view)
    if (
        _is_restored(files, view)
        and prompt_directory.is_dir()
        and pack.prompts == read_prompts(prompt_directory)
    ):
        pack = replace(pack, prompts=index_prompts_by_name(_read_texts(files, view), PROMPT_NAMES))
        if not {"review", "verify"} <= pack.prompts.keys():
            raise InputError(
                f"{prompt_directory}: the change adds the prompts that would review it. "
                "Name a copy of the pack outside the repository with --packs."
            )
    return pack


def _restore_rules(source: Path | Rule, view: BaseView) -> Iterator[Path | Rule]:
    if isinstance(source, Rule):
        yield source
        return
    files = _list_markdown(source, view) if view.get_kind(source) == "directory" else [source]
    if not _is_restored([source, *files], view):
        yield source
        return
    for file, text in _read_texts(files, view).items():
        # A rule that is malformed at the base must not block the change that repairs it.
        with suppress(*([InputError] if _is_restored([file], view) else [])):
            yield parse_rule(text, str(file), file.stem)


def _is_restored(paths: Sequence[Path], view: BaseView) -> bool:
    """Whether the change edits any of `paths`, or a symlink that one resolves through."""
    previous_count = len(view.restored_paths)
    for path in paths:
        view.resolve_path(path)
    return len(view.restored_paths) > previous_count


def _list_markdown(directory: Path, view: BaseView) -> list[Path]:
    return [file for file in view.list_directory(directory) if is_rule_or_prompt(file)]


def _read_texts(files: Sequence[Path], view: BaseView) -> dict[Path, str]:
    return {file: text for file in files if (text := view.read_text(file)) is not None}
