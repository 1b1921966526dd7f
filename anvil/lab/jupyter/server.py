"""The commands that start a kernel and JupyterLab on anvil's own interpreter."""

import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager


def build_kernel_spec() -> KernelSpec:
    """Return a kernel that imports nothing from its working directory, which may be under review."""
    argv = [sys.executable, "-P", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    argv += ["--IPKernelApp.ignore_cwd=True", "--IPKernelApp.log_level=ERROR"]
    return KernelSpec(argv=argv, display_name="Python 3", language="python")


class AnvilKernelSpecManager(KernelSpecManager):
    """Provides the registered Jupyter kernels, with `python3` replaced by anvil's kernel."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        if kernel_name != "python3":
            return super().get_kernel_spec(kernel_name)
        spec = build_kernel_spec()
        spec.resource_dir = str(files("ipykernel") / "resources")  # Contains the launcher's icon.
        return spec


def build_lab_command(directory: Path, options: Sequence[str] = ()) -> list[str]:
    """Return the command line that serves `directory` in JupyterLab with anvil's kernel."""
    return [
        *(sys.executable, "-P", "-m", "jupyterlab", f"--ServerApp.root_dir={directory.absolute()}"),
        f"--ServerApp.kernel_spec_manager_class={__name__}.{AnvilKernelSpecManager.__name__}",
        "--LabApp.default_url=/lab/tree/review.ipynb",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.news_url=None",
        *options,
    ]
