"""Running notebooks with papermill on the current interpreter."""

import json
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import papermill
import zmq
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import ensure_event_loop

from anvil.filesystem import read_text
from anvil.lab.jupyter.server import build_kernel_spec
from anvil.lab.reports.jobs import Job


@dataclass(frozen=True)
class ExecutionResult:
    notebook: dict[str, Any]
    error: tuple[str, str] | None
    """The name and the message of the exception that a cell raised."""


@dataclass
class NotebookExecutor:
    """Runs notebooks and tracks their kernels, so that an interrupt can stop every model call."""

    kernel_managers: list[AsyncKernelManager] = field(default_factory=list)

    def execute_job(self, job: Job) -> ExecutionResult:
        # Jupyter creates an event loop for this worker thread, and would never close it.
        with closing(ensure_event_loop()), tempfile.TemporaryDirectory(prefix="anvil-") as temp_directory:
            # papermill reads braces in a path as a template, so it gets a copy under a plain name.
            path, error = Path(temp_directory, "notebook.ipynb"), None
            path.write_text(read_text(job.notebook), encoding="utf-8")
            try:
                papermill.execute_notebook(
                    path,
                    path,
                    job.parameters,
                    kernel_name="python3",
                    language="python",
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    store_widget_state=False,
                    kernel_manager_class=self._build_kernel_manager_class(
                        str(Path(temp_directory, "kernel"))
                    ),
                    extra_arguments=["--HistoryManager.hist_file=:memory:"],
                    shutdown_kernel="immediate",
                )
            except papermill.PapermillExecutionError as failure:
                is_input_error = "".join(failure.traceback).startswith("InputError: ")  # Subclasses too.
                error = ("InputError" if is_input_error else failure.ename, failure.evalue)
            except RuntimeError as failure:  # The kernel died, or never started.
                error = (type(failure).__name__, str(failure))
            return ExecutionResult(json.loads(path.read_bytes()), error)

    def terminate_kernels(self) -> None:
        for manager in self.kernel_managers:
            if process := getattr(manager.provisioner, "process", None):
                process.terminate()

    def _build_kernel_manager_class(self, socket_path: str) -> type[AsyncKernelManager]:
        kernel_managers = self.kernel_managers

        class Manager(AsyncKernelManager):
            kernel_spec = build_kernel_spec()

            def __init__(self, **options: Any) -> None:
                # Sockets in a private directory cannot collide, and other users cannot connect to them.
                use_ipc = len(socket_path.encode()) + 4 < zmq.IPC_PATH_MAX_LEN
                super().__init__(**options, **({"transport": "ipc", "ip": socket_path} if use_ipc else {}))
                kernel_managers.append(self)

        return Manager
