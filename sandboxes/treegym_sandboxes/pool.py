"""A sandbox for an event loop, shared by many episodes. No call blocks the loop."""

import asyncio
import functools
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from treegym_sandboxes.errors import SandboxError
from treegym_sandboxes.fleet import check_backend
from treegym_sandboxes.results import RunResult
from treegym_sandboxes.sandbox import Sandbox, Session, open_sandbox


class SandboxPool:
    def __init__(self, backend: str = "auto", **settings: Any) -> None:
        """`settings` are those of `open_sandbox`. Nothing starts before `start` or the first run."""
        check_backend(backend)
        self._open = functools.partial(open_sandbox, backend, **settings)
        self._opening: asyncio.Task[tuple[Sandbox, ThreadPoolExecutor]] | None = None
        self._sessions: dict[Hashable, Session] = {}
        self._closed = False

    async def start(self) -> None:
        """Raises `SandboxError` if no back end works."""
        await self._started()

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        memory: str | int | None = None,
        session: Hashable | None = None,
        echo: bool = False,
    ) -> RunResult:
        """Runs with the same `session` share variables. Cancelling a run kills it and ends its session."""
        box, threads = await self._started()
        if session is None:
            runner = box.session(stateful=False)
        else:
            runner = self._sessions.setdefault(session, box.session())
        call = functools.partial(runner.run, code, timeout=timeout, memory=memory, echo=echo)
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, call)
        except asyncio.CancelledError:
            if self._sessions.get(session) is runner:
                del self._sessions[session]
            await _close(runner)
            raise

    async def end_session(self, key: Hashable) -> None:
        """Does nothing for a key that has had no run."""
        if session := self._sessions.pop(key, None):
            await _close(session)

    async def close(self) -> None:
        self._closed = True
        self._sessions.clear()
        if self._opening:
            await asyncio.wait([self._opening])
            if not self._opening.cancelled() and not self._opening.exception():
                box, threads = self._opening.result()
                await _close(box)
                threads.shutdown(wait=False)

    async def _started(self) -> tuple[Sandbox, ThreadPoolExecutor]:
        if not self._closed:
            self._opening = self._opening or asyncio.create_task(asyncio.to_thread(self._open_with_threads))
            started = await asyncio.shield(self._opening)
            if not self._closed:
                return started
        raise SandboxError("The sandbox was closed.")

    def _open_with_threads(self) -> tuple[Sandbox, ThreadPoolExecutor]:
        box = self._open()
        return box, ThreadPoolExecutor(box.concurrency, "sandbox")


async def _close(thing: Sandbox | Session) -> None:
    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, thing.close))
