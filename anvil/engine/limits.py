"""Limits on the size and nesting depth of an input, which are checked before it is processed."""

from typing import Any

from anvil.engine.errors import InputError

MAX_FILE_BYTES = 512 << 20
MAX_NESTING = 100
_CONTAINER_TYPES = (dict, list, tuple)


def check_input_size(size: int, source: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{source}: its size exceeds the limit of {MAX_FILE_BYTES >> 20} MiB. Review it in parts."
        )


def check_nesting_depth(data: Any, source: str) -> None:
    level: list[Any] = [[data]]
    for _ in range(MAX_NESTING + 1):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, _CONTAINER_TYPES)
        ]
        if not level:
            return
    raise InputError(f"{source}: it is nested more than {MAX_NESTING} levels deep. Flatten it.")
