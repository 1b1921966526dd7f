"""Finds, loads and validates packs from the built-in directory, user directories and entry points."""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any, get_args

from anvil.engine.errors import InputError, suggest_name
from anvil.engine.records import Orientation, hash_json
from anvil.filesystem import get_bundled_directory
from anvil.packs.contract import Input, Pack
from anvil.packs.evidence import MAX_TOOLS, EvidenceTool
from anvil.packs.locators import Locator
from anvil.packs.prompt_templates import Prompts
from anvil.packs.rule_loader import read_prompts, read_rules

ENTRY_POINT_GROUP = "anvil.packs"
MIN_RULES = 20
"""The rule count that the conformance suite requires. A pack with fewer rules still loads."""


class PackError(InputError):
    """A pack failed to load."""


def format_pack_exception(error: BaseException, directory: Path | None) -> str:
    """Format an exception, with the last traceback line that is in the pack's `directory`."""
    frames = [
        f for f in extract_tb(error.__traceback__) if directory and Path(f.filename).parent == directory
    ]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"


def get_module_path(directory: Path) -> Path:
    """Return the path of a pack's module, such as `code-review/code_review.py`."""
    return directory / f"{directory.name.replace('-', '_')}.py"


def find_packs(directories: Iterable[Path] = ()) -> dict[str, Callable[[], Pack[Any]]]:
    """Return a loader for each pack id. User packs override installed ones, which override built-in ones.

    Each of `directories` is a pack's directory or a directory of packs.
    """
    loaders: dict[str, Callable[[], Pack[Any]]] = {}

    def register_directory(root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"packs: {root} is not a directory. Give a pack's directory or its parent.")
        is_pack = get_module_path(root).exists() or (root / "prompts").is_dir()
        for directory in [root] if is_pack else sorted(root.iterdir()):
            if directory.is_dir() and not directory.name.startswith((".", "_")):
                loaders[directory.name] = partial(load_pack_directory, directory)

    register_directory(get_bundled_directory("domains"))
    loaders.update(
        {entry_point.name: partial(_load_entry_point, entry_point) for entry_point in _entry_points()}
    )
    for directory in directories:
        register_directory(directory.resolve())
    return loaders


def load_pack(domain: str, directories: Iterable[Path] = ()) -> Pack[Any]:
    """Load the pack whose id is `domain`. Raise `InputError` if it is unknown or fails to load."""
    packs = find_packs(directories)
    if domain not in packs:
        raise InputError(f"There is no domain {domain!r}. {suggest_name(domain, packs)}")
    return packs[domain]()


def load_pack_directory(directory: Path) -> Pack[Any]:
    """Load and validate the pack in `directory`. It is reloaded whenever one of its files changes."""
    directory = directory.resolve()
    files = [*directory.glob("*.py"), *directory.glob("*/*.md")]
    return _load_directory_cached(
        directory, tuple((file, (stat := file.stat()).st_mtime_ns, stat.st_size) for file in files)
    )


@cache
def _entry_points() -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group=ENTRY_POINT_GROUP))


@cache
def _load_directory_cached(directory: Path, _file_stats: object) -> Pack[Any]:
    return _load_and_validate(
        directory.name, partial(_import_module_file, get_module_path(directory)), directory
    )


@cache
def _load_entry_point(entry_point: EntryPoint) -> Pack[Any]:
    return _load_and_validate(entry_point.name, entry_point.load)


def _import_module_file(file: Path) -> ModuleType:
    spec = spec_from_file_location(f"anvil_pack_{file.stem}_{hash_json(str(file), length=8)}", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise PackError(f"{file} is missing")
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_and_validate(name: str, load: Callable[[], ModuleType], directory: Path | None = None) -> Pack[Any]:
    """Import a pack's module, add the prompts and rules from its directory, and validate it."""
    try:
        module = load()
        pack = getattr(module, "pack", None)
        if not isinstance(pack, Pack):
            raise PackError("its module must define `pack = Pack(...)`")
        directory = Path(module.__file__ or "").parent
        pack = replace(
            pack,
            directory=directory,
            prompts=pack.prompts or read_prompts(directory / "prompts"),
            rules=tuple(pack.rules or read_rules(directory / "rules")),
        )
        if violations := list(_iter_contract_violations(name, pack)):
            raise PackError("; ".join(violations))
        Prompts(pack, {}, numbered=True)
    except (Exception, SystemExit) as error:  # Third-party code can raise anything.
        cause = str(error) if isinstance(error, InputError) else format_pack_exception(error, directory)
        raise PackError(f"The pack {name} failed to load: {cause}") from error
    return pack


def _iter_contract_violations(name: str, pack: Pack[Any]) -> Iterable[str]:
    if pack.id != name or not re.fullmatch(r"[a-z][a-z0-9-]*", pack.id):
        yield f"id: {pack.id!r} must be {name!r}, and in lower case with hyphens"
    if pack.orientation not in get_args(Orientation):
        yield "orientation: give precision-first or recall-first"
    if not (isinstance(pack.input, type) and issubclass(pack.input, Input)):
        yield "input: give a subclass of anvil.packs.Input"
    for field_name in ("source", "anchorer"):
        if not callable(getattr(pack, field_name)):
            yield f"{field_name}: give a function"
    if len({tool.name for tool in pack.tools}) != len(pack.tools) or len(pack.tools) > MAX_TOOLS:
        yield f"tools: give at most {MAX_TOOLS}, each with a unique name"
    for tool in pack.tools:
        if not isinstance(tool, EvidenceTool) or min(tool.max_items, tool.max_bytes, tool.max_calls) < 1:
            yield f"tools: {tool.name} must be an EvidenceTool with limits above zero"
        elif not tool.description:
            yield f"tools: {tool.name} needs a `description` or a docstring for the model to read"
    for role in ("review", "verify"):
        if role not in pack.prompts:
            yield f"prompts: add prompts/{role}.md"
    rules = {rule.name for rule in pack.rules}
    if len({locator_type.fact for locator_type in pack.locators if hasattr(locator_type, "fact")}) != len(
        pack.locators
    ):
        yield "locators: each needs a unique `fact`"
    for locator_type in pack.locators:
        if locator_type.recompute is Locator.recompute:
            yield f"locators: {locator_type.__name__} needs a `recompute` method"
        if locator_type.rule is not None and locator_type.rule not in rules:
            yield (
                f"locators: {locator_type.__name__} cites the rule {locator_type.rule}; "
                f"add rules/{locator_type.rule}.md"
            )
