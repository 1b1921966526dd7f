"""Writing the skeleton of a new pack."""

import re
from pathlib import Path

from anvil.engine.errors import InputError
from anvil.filesystem import PathLike, read_text, translate_file_errors
from anvil.packs.loader import get_module_path

_SKELETON = Path(__file__).with_name("skeleton") / "my-pack"


def new_pack(id: str, directory: PathLike = ".") -> Path:
    """Write a small working pack. It passes every check of `check_pack` except the minimum number of rules.

    Args:
        id: The pack's id, in lower case with hyphens. It is also the name of the new directory.
        directory: The parent of the new directory.

    Returns:
        The path of the new pack.

    Raises:
        InputError: `id` is invalid, or the pack's directory exists already or cannot be written.

    Example:
        >>> import anvil
        >>> anvil.new_pack("release-notes").name
        'release-notes'
    """
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", id):
        raise InputError(f"{id!r} cannot be a pack's id. Use lower case and hyphens, as in release-notes.")
    root = Path(directory) / id
    targets = {file: root / file.relative_to(_SKELETON) for file in _SKELETON.glob("[!_]*/*")}
    targets[get_module_path(_SKELETON)] = get_module_path(root)
    title = id.replace("-", " ").capitalize()
    with translate_file_errors(root, "Choose another id or directory."):
        root.mkdir(parents=True)
        for source, target in targets.items():
            target.parent.mkdir(exist_ok=True)
            text = read_text(source).replace(_SKELETON.name, id).replace("My pack", title)
            target.write_text(text, encoding="utf-8")
    return root
