"""A worker in a hardened container, which sees nothing of the host but its stdio and does not outlive it."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from treegym.config.schema import EnvSettings
from treegym.envs.bundle import Bundle
from treegym.errors import RunError, UserError
from treegym.runtimes.base import Channel, Listener
from treegym.runtimes.venv import WORKER_VARIABLES
from treegym.system.home import home
from treegym_sandboxes import SandboxError, parse_size
from treegym_sandboxes.docker.container import Container
from treegym_sandboxes.docker.engine import Engine
from treegym_sandboxes.docker.images import LAYERS, ImageRecipe, ensure_image

DOCKERFILE = f"""\
# Built by `--runtime docker`. treegym supplies the context, so the build needs no network:
# dependencies/ holds the unpacked wheels of the `runtime` extra, source/ the environment and the SDK.
{LAYERS}CMD ["python3", "-m", "treegym_sdk.worker"]
"""
_COMMAND = ["python3", "-P", "-m", "treegym_sdk.worker"]
_PROCESSES = 1024
_SCRATCH = "size=1g"
_CHUNKS_IN_FLIGHT = 16
_KILLED = 137


class DockerRuntime:
    def __init__(self, bundle: Bundle, settings: EnvSettings) -> None:
        self._bundle = bundle
        self._memory = settings.worker_memory
        self._engine: Engine | None = None

    async def prepare(self) -> None:
        bundle = self._bundle
        text = bundle.dockerfile.read_text("utf-8-sig", "replace") if bundle.dockerfile else DOCKERFILE
        recipe = ImageRecipe(
            bundle.name,
            text,
            {"": bundle.source},
            bundle.requirements,
            bundle.skip_dependencies,
            home() / "uv",
        )
        try:
            self._engine = await asyncio.to_thread(Engine)
        except SandboxError as error:
            raise UserError(f"{error} `--runtime venv` needs no Docker.") from None
        try:
            self._image = await asyncio.to_thread(ensure_image, self._engine, recipe)
        except SandboxError as error:
            raise UserError(str(error)) from None

    async def start(self, listener: Listener) -> Channel:
        assert self._engine
        try:
            container = await asyncio.to_thread(
                Container,
                self._engine,
                self._image,
                _COMMAND,
                environment={**WORKER_VARIABLES, "HOME": "/tmp"},
                memory=parse_size(self._memory),
                processes=_PROCESSES,
                scratch=_SCRATCH,
            )
        except SandboxError as error:
            raise RunError(str(error)) from None
        return _ContainerChannel(container, listener, self._memory)

    async def close(self) -> None:
        if self._engine:
            await asyncio.to_thread(self._engine.close)


class _ContainerChannel(Channel):
    """The SDK's socket may be TLS or SSH, which an event loop cannot adopt. So two threads serve it."""

    def __init__(self, container: Container, listener: Listener, memory: str) -> None:
        self._container = container
        self._listener = listener
        self._memory = memory
        self._loop = asyncio.get_running_loop()
        self._writer = ThreadPoolExecutor(1, "container-input")
        self._room = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        self._gone = asyncio.Event()
        self._killed = False
        threading.Thread(target=self._read, daemon=True).start()

    def write(self, data: bytes) -> None:
        if not self._gone.is_set():
            self._writer.submit(self._container.write, data)

    async def kill(self) -> None:
        if not self._gone.is_set():
            self._killed = True
            await asyncio.to_thread(self._container.signal, "SIGUSR1")
            await asyncio.sleep(0.1)
            await asyncio.to_thread(self._container.signal, "SIGKILL")
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._container.close)
        await self._gone.wait()

    def _read(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while chunk := self._container.read():
                self._room.acquire()  # a flood waits in the container, not in our memory
                receive = self._listener.on_log if chunk.is_log else self._listener.on_data
                self._loop.call_soon_threadsafe(self._deliver, receive, chunk.data)
            self._container.close()
            self._loop.call_soon_threadsafe(self._exited)

    def _deliver(self, receive: Callable[[bytes], Any], data: bytes) -> None:
        self._room.release()
        receive(data)

    def _exited(self) -> None:
        code = self._container.exit_code
        reason = "lost its container" if code is None else f"exited with code {code}"
        if code == _KILLED and not self._killed:
            reason = f"was killed, most likely for using more memory than worker_memory ({self._memory})"
        self._gone.set()
        self._writer.shutdown(wait=False)
        self._listener.on_exit(reason)
