"""Resolve the arguments that all commands share into settings, a plan, a store and a model session."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from anvil.engine.collector import pause_garbage_collection
from anvil.engine.errors import AnvilError, InputError
from anvil.engine.settings import Settings
from anvil.engine.text import join_first_names
from anvil.filesystem import PathLike
from anvil.models.session import ModelSession
from anvil.packs.contract import Pack
from anvil.packs.diffs import DIFF_FORMAT
from anvil.packs.loader import load_pack
from anvil.pipeline.planning import Plan, make_plan
from anvil.sources.base_settings import restore_pack
from anvil.sources.base_view import BaseView
from anvil.sources.change import Change
from anvil.sources.git import Repository
from anvil.sources.github import is_pull_request
from anvil.sources.github_pull_requests import find_checked_out_pull_request, read_pull_request
from anvil.sources.input_loader import read_input
from anvil.sources.review_input import ReviewInput
from anvil.sources.settings import FILE_NAME, get_project_root, load_settings
from anvil.sources.snapshot import GitTree
from anvil.sources.targets import read_target
from anvil.store.store import Store, resolve_store_directory

_MAX_LISTED_PATHS = 20

type ReviewInputReader = Callable[[Pack[Any], PathLike | None, PathLike | None, Any, Settings], ReviewInput]


def open_settings(repo: PathLike | None = None, **options: Any) -> Settings:
    """Load the checkout's settings from files, the environment and `options`.

    `model` is one spec or several. To review a change, use `open_input`, which ignores the change's own edits
    to the settings.
    """
    return _load_settings(repo, BaseView(), **options)[0]


def open_user_settings(repo: PathLike | None = None, **options: Any) -> Settings:
    """Load settings without the repository's file, for `packs` and `store`, which it may not set."""
    if options.get("config") is None and Repository.find_containing(Path(repo or ".")):
        options["config"] = os.devnull
    return open_settings(repo, **options)


def _load_settings(
    repo: PathLike | None, view: BaseView, /, *, config: PathLike | None = None, **options: Any
) -> tuple[Settings, tuple[str, ...]]:
    directory = Path(repo or ".")
    if not directory.is_dir():
        raise InputError(f"repo: {directory} is not a directory. Check the path.")
    if (model := options.pop("model", None)) is not None:
        options["models"] = model
    return load_settings(directory, None if config is None else Path(config), options, view)


def read_target_or_input(
    pack: Pack[Any], target: PathLike | None, repo: PathLike | None, input: Any, settings: Settings
) -> ReviewInput:
    """Read `input` if it is given, and otherwise `target` from the repository."""
    if input is None:
        if pack.format != DIFF_FORMAT:
            raise InputError(
                f"{pack.id} reviews a document in the format {pack.format}. Pass it with --input."
            )
        if target is None:
            return _read_default_target(Repository.require_containing(Path(repo or ".")))
        if isinstance(target, os.PathLike):
            target = os.path.join(".", target)  # A path, even if a branch has the same name.
        if not isinstance(target, str) or "\0" in target:
            raise InputError(f"target: {target!r} is invalid. Give a commit, a range, a path or 'PR #42'.")
        if is_pull_request(target):
            return read_pull_request(target, Repository.find_containing(Path(repo or ".")))
        return read_target(Repository.require_containing(Path(repo or ".")), target)
    if target is not None:
        raise InputError("Give a TARGET or --input, not both.")
    review_input = read_input(input, pack, Path(repo or "."), settings.columns)
    if (
        repo is not None
        and pack.format == DIFF_FORMAT
        and (repository := Repository.find_containing(Path(repo)))
    ):
        return replace(review_input, files=GitTree(repository, None))
    return review_input


def _read_default_target(repository: Repository) -> ReviewInput:
    """Read the checked-out pull request if its head is the local HEAD, and otherwise the local changes."""
    try:
        pull_request = find_checked_out_pull_request(repository)
    except AnvilError as error:
        note = f"No pull request could be looked for, so this is the local change. {error}"
    else:
        if pull_request is None:
            return read_target(repository, None)
        if pull_request.head == repository.resolve_commit("HEAD"):
            return read_pull_request(pull_request.url, repository)
        note = f"{pull_request.url} is at another commit than this branch, so this is the local change."
    local_change = read_target(repository, None)
    return replace(local_change, notes=(*local_change.notes, note))


def open_input(
    target: PathLike | None,
    repo: PathLike | None,
    input: Any,
    read_input_source: ReviewInputReader = read_target_or_input,
    /,
    **options: Any,
) -> tuple[Pack[Any], ReviewInput, Settings]:
    """Return the pack, input and settings of a review. A change never configures its own review.

    The checkout's settings only determine how the input is read. If the input is a diff, the settings are
    loaded again, with each file that the diff edits at its base version.
    """
    view, root = BaseView(), get_project_root(Path(repo or "."))
    has_project_file = options.get("config") is None and os.path.lexists(root / FILE_NAME)

    def read_settings_change() -> ReviewInput | None:
        """Return the input as a diff if it edits the project's settings file, and otherwise None."""
        with suppress(InputError):
            review_input = read_input_source(
                load_pack(Settings().domain, ()), target, repo, input, Settings()
            )
            change_view = BaseView()
            change_view.change = Change(review_input, root)
            change_view.resolve_path(root / FILE_NAME)
            return review_input if change_view.restored_paths else None
        return None

    pack: Pack[Any] | None = None
    try:
        settings, notes = _load_settings(repo, view, **options)
        pack = load_pack(settings.domain, settings.packs)
        review_input = read_input_source(pack, target, repo, input, settings)
    except InputError:
        is_settings_error = has_project_file and (pack is None or pack.format != DIFF_FORMAT)
        if not is_settings_error or (change := read_settings_change()) is None:
            raise
        review_input = change
    else:
        if pack.format != DIFF_FORMAT:
            # The change may have chosen this pack, which would read its diff as a document.
            is_file = isinstance(input, str | os.PathLike) and os.path.isfile(input)
            change = (
                read_settings_change() if has_project_file and is_file and not options.get("domain") else None
            )
            if change is None:
                return pack, replace(review_input, notes=(*review_input.notes, *notes)), settings
            review_input = change
    view.change = Change(review_input, root)
    settings, notes = _load_settings(repo, view, **options)
    if pack is None or pack.id != settings.domain:
        pack = load_pack(settings.domain, settings.packs)
    if pack.format != DIFF_FORMAT:
        review_input = read_input_source(pack, target, repo, input, settings)
    pack = restore_pack(pack, settings, view)
    if paths := sorted(set(view.restored_paths)):
        notes += (
            f"The change edits {join_first_names(paths, _MAX_LISTED_PATHS)}. A change does not "
            f"configure its own review, "
            "so what it edits there applies as it was at the base.",
        )
    return (
        pack,
        replace(review_input, notes=(*review_input.notes, *notes), restored_paths=tuple(paths)),
        settings,
    )


@pause_garbage_collection()  # Paused until the raw input is released, so that the collector never traces it.
def open_plan(target: PathLike | None, repo: PathLike | None, input: Any, **options: Any) -> Plan:
    return make_plan(*open_input(target, repo, input, **options))


def open_store(repo: PathLike | None, settings: Settings) -> Store:
    return Store(resolve_store_directory(Path(repo or "."), settings.store))


@asynccontextmanager
async def open_session(repo: PathLike | None, settings: Settings) -> AsyncIterator[ModelSession]:
    with open_store(repo, settings) as store:
        async with ModelSession(settings, store) as session:
            yield session
