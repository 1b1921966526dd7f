"""Detecting an interactive notebook session."""

import sys


def is_live() -> bool:
    """Return whether this code runs in an interactive notebook, where widgets work.

    papermill, nbval and nbconvert set `allow_stdin` to false. A widget's message omits that key, and can only
    come from an interactive session.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell, "kernel"):
        return False
    return bool(shell.kernel.get_parent().get("content", {}).get("allow_stdin", True))
