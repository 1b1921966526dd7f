"""Listings of the available packs and the stored runs."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack, cast

from anvil.engine.records import Orientation
from anvil.filesystem import PathLike
from anvil.packs.contract import Pack
from anvil.packs.loader import PackError, find_packs
from anvil.pipeline.options import ReviewOptions
from anvil.pipeline.setup import open_store, open_user_settings
from anvil.reporting.result import RecordList
from anvil.store.store import RUN_COLUMNS

_DOMAIN_COLUMNS = frozendict(
    {
        "id": str,
        "title": str,
        "orientation": str,
        "format": str,
        "rules": int,
        "facts": list[str],
        "tools": list[str],
        "bounded": bool,
        "error": str,
    }
)


class DomainRow(TypedDict):
    """A pack's summary. If the pack failed to load, every value but `id` and `error` is None."""

    id: str
    title: str | None
    orientation: Orientation | None
    format: str | None
    rules: int | None
    facts: list[str] | None
    tools: list[str] | None
    bounded: bool | None
    error: str | None


def domains(*, repo: PathLike | None = None, **settings: Unpack[ReviewOptions]) -> RecordList[DomainRow]:
    """List the bundled packs and the user's packs.

    Args:
        repo: The project directory. The default is the working directory.
        **settings: `packs` or `config`, to add directories of packs.

    Returns:
        One row per pack, sorted by id. A pack that fails to load has its message in `error`.

    Raises:
        InputError: `repo` or a setting is invalid.

    Example:
        >>> import anvil
        >>> "code-review" in [row["id"] for row in anvil.domains()]
        True
    """
    loaders = find_packs(open_user_settings(repo, **settings).packs)
    return RecordList((_describe_pack(id, loaders[id]) for id in sorted(loaders)), _DOMAIN_COLUMNS)


def runs(*, repo: PathLike | None = None, **settings: Unpack[ReviewOptions]) -> RecordList[dict[str, str]]:
    """List the stored runs, newest first.

    Args:
        repo: The repository whose store is read. The default is the working directory.
        **settings: `store` or `config`, to select another store.

    Returns:
        One row per run: `id`, `created`, `domain`, `target` and `status`. `load_run` accepts the `id`.

    Raises:
        InputError: `repo` or a setting is invalid.

    Example:
        >>> import anvil
        >>> run = anvil.review(input={"diff": ""})
        >>> anvil.runs()[0]["id"] == run.id
        True
    """
    with open_store(repo, open_user_settings(repo, **settings)) as store:
        return RecordList(store.list_runs(), dict.fromkeys(RUN_COLUMNS, str))


def _describe_pack(id: str, load: Callable[[], Pack[Any]]) -> DomainRow:
    try:
        pack = load()
    except PackError as error:
        return cast(DomainRow, dict.fromkeys(_DOMAIN_COLUMNS) | {"id": id, "error": str(error)})
    return {
        "id": id,
        "title": pack.title,
        "orientation": pack.orientation,
        "format": pack.format,
        "rules": len(pack.rules),
        "facts": [kind.fact for kind in pack.locators],
        "tools": [tool.name for tool in pack.tools],
        "bounded": pack.bounded,
        "error": None,
    }
