"""A worker as a child process, in a process group of its own that ends with it."""

import asyncio
import contextlib
import os
import signal
from typing import cast

from treegym.runtimes.base import Channel, Listener

_CLOSE_SECONDS = 5
_DRAIN_SECONDS = 0.5


async def start_process(command: list[str], variables: dict[str, str], listener: Listener) -> Channel:
    # A new session keeps Ctrl-C away from workers: the host decides how they stop.
    _, channel = await asyncio.get_running_loop().subprocess_exec(
        lambda: _ProcessChannel(listener), *command, env=variables, start_new_session=True
    )
    return channel


class _ProcessChannel(asyncio.SubprocessProtocol):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._gone = asyncio.Event()

    def write(self, data: bytes) -> None:
        if not self._input.is_closing():
            self._input.write(data)

    def memory(self) -> int | None:
        import psutil

        try:
            return psutil.Process(self._process.get_pid()).memory_info().rss
        except psutil.Error:
            return None

    async def kill(self) -> None:
        if self._process.get_returncode() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.get_pid(), signal.SIGUSR1)
            await asyncio.sleep(0.1)
        if self._process.get_returncode() is None:
            self._kill_group()
        await self._gone.wait()

    async def close(self) -> None:
        self._input.close()
        try:
            await asyncio.wait_for(self._gone.wait(), _CLOSE_SECONDS)
        except TimeoutError:
            await self.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self._listener.on_data if fd == 1 else self._listener.on_log)(data)

    def process_exited(self) -> None:
        self._kill_group()
        # Its last output is still in the pipes, which a child outside the group could hold open for ever.
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._process.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._process.close()
        code = self._process.get_returncode() or 0
        self._listener.on_exit(f"was killed by signal {-code}" if code < 0 else f"exited with code {code}")
        self._gone.set()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.get_pid(), signal.SIGKILL)
