"""Running work on a Dask cluster. Workers need anvil and the API keys, but no shared file system.

The cache, the budget and the store stay in the calling process, so they behave as on one machine.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, override
from uuid import uuid4

from anvil.engine.errors import AnvilError, InputError
from anvil.engine.settings import Settings
from anvil.models.api_backend import ApiBackend
from anvil.models.backends import open_backend
from anvil.models.messages import Backend, Reply, Request, TransientFailure
from anvil.models.session import ModelSession
from anvil.packs.context import Workspace
from anvil.store.store import Store

if TYPE_CHECKING:
    from distributed import Client


_WORKER_LOST_MESSAGE = "its worker was lost"
_STARTUP_LOCK = threading.Lock()


def map_work[T, R](function: Callable[[T], R], items: Iterable[T], client: Client | None = None) -> list[R]:
    """Map `function` over `items`, locally or on a cluster. It must be pure: lost tasks are retried."""
    if client is None:
        return [function(item) for item in items]
    return list(_validate_client(client).gather(client.map(function, list(items), pure=False)))


def _import_distributed() -> Any:
    """Import `distributed`, an optional dependency that any caller with a client has installed."""
    return import_module("distributed")


def _validate_client(client: Any) -> Any:
    if not hasattr(client, "scheduler_info") or client.asynchronous:
        raise InputError("client: expected a dask.distributed.Client created without asynchronous=True.")
    return client


class ClusterSession(ModelSession):
    """A session whose paid requests are sent by the workers."""

    def __init__(self, settings: Settings, store: Store, client: Client) -> None:
        super().__init__(settings, store)
        self.client = _validate_client(client)

    @override
    def get_backend(self, spec: str, settings: Settings | None = None) -> Backend:
        if (settings or self.settings).resolve_model(spec).model_object is not None:
            raise InputError(
                f"client: {spec} is a model object, whose client and API key cannot be sent to Dask workers. "
                "Use a ModelConfig with base_url and api_key_env, or omit client."
            )
        local = super().get_backend(spec, settings)
        return _RemoteBackend(self.client, spec, settings or self.settings, local) if local.is_paid else local


class _RemoteBackend(Backend):
    def __init__(self, client: Any, spec: str, settings: Settings, local: Backend) -> None:
        self.client, self.spec, self.settings, self.local = client, spec, settings, local
        self.uses_tools = local.uses_tools

    def get_cache_identity(self, workspace: Workspace | None) -> Any:
        return self.local.get_cache_identity(workspace)

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        task_key = f"anvil-{request.prompt.role}-{uuid4().hex}"
        # These settings are only used for planning, and their paths are invalid on another machine.
        settings = self.settings.model_dump_json(exclude={"rules", "prompts", "packs", "calibration"})
        call = (task_key, self.spec, settings, self.get_cache_identity(None), request.model_dump_json())
        future = self.client.submit(_send_request_at_most_once, *call, key=task_key)
        try:
            response = await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(
                    _await_task_and_clear_marker(future), self.client.loop.asyncio_loop
                )
            )
        except _import_distributed().KilledWorker:
            response = TransientFailure(_WORKER_LOST_MESSAGE, 0, may_be_billed=True)
        finally:
            future.release()
        if isinstance(response, Exception):
            raise response
        return Reply.model_validate_json(response)


async def _await_task_and_clear_marker(future: Any) -> Any:
    """Await the future on the client's event loop, then clear the task's marker on the scheduler."""
    response = await future
    await _import_distributed().Event(future.key, future.client).clear()
    return response


def _send_request_at_most_once(
    task_key: str, spec: str, settings: str, identity: Any, request: str
) -> str | Exception:
    """Send one request from a worker.

    Dask reruns a lost task, which would pay twice without charging the budget. Each task therefore sets a
    marker on the scheduler, and a task that finds its marker set reports the loss. The session then charges
    the request and retries it.
    """
    if (marker := _import_distributed().Event(task_key)).is_set():
        return TransientFailure(_WORKER_LOST_MESSAGE, 0, may_be_billed=True)
    marker.set()
    # The rest is I/O, so leave the thread pool: `concurrency` is the limit, not the thread count.
    _import_distributed().secede()
    try:
        with _STARTUP_LOCK:
            backend, loop = _get_cached_backend(spec, settings), _get_worker_event_loop()
        # An agent's identity includes its executable's path and mtime, which differ between machines.
        if isinstance(backend, ApiBackend) and backend.get_cache_identity(None) != identity:
            raise InputError(
                f"A worker would reach {spec} at another endpoint. Give it the same environment."
            )
        coroutine = backend.generate_reply(Request.model_validate_json(request), None)
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result().model_dump_json()
    # Return the error: if raised, the worker would log it as a crash.
    except AnvilError as error:
        return error


@cache
def _get_cached_backend(spec: str, settings: str) -> Backend:
    return open_backend(spec, Settings.model_validate_json(settings))


@cache
def _get_worker_event_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop that holds this worker's model connections."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
