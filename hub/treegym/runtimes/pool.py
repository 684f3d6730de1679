"""The workers of one environment: started on demand, replaced when lost, many episodes to each."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from treegym.config.schema import EnvSettings
from treegym.errors import RunError, UserError
from treegym.runtimes.base import Runtime
from treegym.runtimes.worker import Worker, WorkerLost
from treegym_sandboxes.sizes import parse_size
from treegym_sdk.manifest import Manifest
from treegym_sdk.protocol import PROTOCOL_VERSION, RemoteError

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_EPISODES_BEFORE_ANOTHER_WORKER = 4


def workers_for(cores: int) -> int:
    return max(1, min(8, cores // 2))


def _default_size(settings: EnvSettings) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if settings.runtime == "inline" else workers_for(cores)


class WorkerPool:
    def __init__(
        self, runtime: Runtime, manifest: Manifest, options: dict[str, Any], settings: EnvSettings
    ) -> None:
        self.abilities: dict[str, Any] = {}
        """Whether the class has `oracle` and `solve`, and the names of its `shortcuts`."""
        self._runtime, self._manifest, self._options, self._settings = runtime, manifest, options, settings
        self._size = settings.workers or _default_size(settings)
        self._shared: list[Worker] = []
        self._starting = asyncio.Lock()
        self._closed = self._warned = False
        self._dedicated = asyncio.Semaphore(max(2, self._size))

    async def shared(self) -> Worker:
        """The least busy worker."""
        async with self._starting:
            for worker in [worker for worker in self._shared if worker.lost]:
                await worker.close()
                self._shared.remove(worker)
            idlest = min(self._shared, key=lambda worker: len(worker.episodes), default=None)
            if idlest and (
                len(self._shared) >= self._size or len(idlest.episodes) < _EPISODES_BEFORE_ANOTHER_WORKER
            ):
                return idlest
            self._shared.append(await self._start())
            return self._shared[-1]

    @asynccontextmanager
    async def dedicated(self) -> AsyncIterator[Worker]:
        """A new worker for one episode, so that a crash or a hang is known to be that episode's."""
        async with self._dedicated:
            worker = await self._start()
            try:
                yield worker
            finally:
                await worker.close()

    async def ask(self, method: str, params: dict[str, Any]) -> Any:
        """A call that belongs to no episode, and so is safe to repeat."""
        for _ in range(_ATTEMPTS):
            try:
                return await (await self.shared()).call(method, params)
            except WorkerLost as lost:
                detail = lost.detail
            except RemoteError as error:
                raise self._explain(error, f"in {method}()") from None
        raise RunError(detail)

    def warn_of_slow_steps(self, seconds: float) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                f"{self._manifest.name}'s step() blocks for {seconds:.1f} s, and its worker's other episodes "
                "wait meanwhile. If it waits for something, make it `async` and await that, or "
                "`await asyncio.to_thread(...)`. If it computes, raise env.workers (venv or docker runtime)."
            )

    async def close(self) -> None:
        workers, self._shared, self._closed = self._shared, [], True
        await asyncio.gather(*(worker.close() for worker in workers))
        await self._runtime.close()

    async def _start(self) -> Worker:
        if self._closed:
            raise RunError(f"{self._manifest.name} has been closed.")
        settings = self._settings
        load = {"protocol_version": PROTOCOL_VERSION, "entry": self._manifest.entry, "options": self._options}
        for _ in range(_ATTEMPTS):
            worker = Worker(self._manifest.name, settings.step_timeout, parse_size(settings.worker_memory))
            try:
                await worker.start(self._runtime)
                self.abilities = await worker.call("load", {**load, "roles": list(settings.roles)})
                return worker
            except BaseException as error:
                await worker.close()
                if isinstance(error, RemoteError):
                    raise self._explain(error, "while loading") from None
                if not isinstance(error, WorkerLost):
                    raise
                detail = error.detail
        raise RunError(f"{self._manifest.name} could not be started. {detail}")

    def _explain(self, error: RemoteError, when: str) -> Exception:
        name = self._manifest.name
        if error.kind in ("OptionError", "NotImplementedError"):
            return UserError(f"{name}: {error}")
        fix = ""
        if error.kind == "ModuleNotFoundError":
            fix = "\nAdd the missing package to the `runtime` extra in the environment's pyproject.toml."
        return RunError(f"{name} failed {when}:\n{error.trace.strip()}{fix}")
