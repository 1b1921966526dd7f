"""Redirect editable installs from the user's checkout to the worktree, which contains the fix.

The project's interpreter imports this when it starts the tests. It may be an old version without anvil.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _redirect_path(path: str) -> str:
    checkout, real_path = os.environ["ANVIL_CHECKOUT"], os.path.realpath(path)
    if not path or not (real_path + os.sep).startswith(checkout + os.sep):
        return path
    worktree_path = os.environ["ANVIL_WORKTREE"] + real_path[len(checkout) :]
    return worktree_path if os.path.exists(worktree_path) or os.path.exists(worktree_path + ".py") else path


def _redirect_editable_installs() -> None:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    if "ANVIL_CHECKOUT" in os.environ:
        sys.path[:] = map(_redirect_path, sys.path)
        for name, module in list(sys.modules.items()):
            if name.startswith("__editable__"):  # setuptools maps each package to its directory.
                mapping = getattr(module, "MAPPING", {})
                mapping.update({package: _redirect_path(path) for package, path in mapping.items()})
    shadowed = PathFinder.find_spec("sitecustomize")
    if shadowed and shadowed.loader:
        shadowed.loader.exec_module(module_from_spec(shadowed))


_redirect_editable_installs()
