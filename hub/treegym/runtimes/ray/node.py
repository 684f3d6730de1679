"""What runs on a node: the ordinary runtimes and sandbox, so Ray changes nothing of their isolation."""

import asyncio
import contextlib
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from treegym.config.schema import EnvSettings
from treegym.envs.bundle import Bundle
from treegym.errors import UserError
from treegym.runtimes.base import Channel, Runtime
from treegym.runtimes.venv import VenvRuntime
from treegym.system.cache import build_once, digest
from treegym.system.home import home

if TYPE_CHECKING:
    from treegym_sandboxes import RunResult

Event = tuple[Literal["on_data", "on_log", "on_exit"], Any]
"""A call of a `Listener`."""

_REPORT_SECONDS = 1
_HELD_LOG_BYTES = 32 << 20  # more than the host takes for a flood


@dataclass(frozen=True)
class Parcel:
    """A bundle with its files inside, for nodes that share no disk with the host."""

    bundle: Bundle
    files: dict[str, bytes]
    dockerfile: bytes | None

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        files = {
            path.relative_to(bundle.source).as_posix(): path.read_bytes()
            for path in bundle.source.rglob("*")
            if path.is_file() and "__pycache__" not in path.parts
        }
        return cls(bundle, files, bundle.dockerfile.read_bytes() if bundle.dockerfile else None)

    def unpack(self) -> Bundle:
        def write(folder: Path) -> None:
            files = {f"source/{name}": data for name, data in self.files.items()}
            for name, data in {**files, "Dockerfile": self.dockerfile or b""}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)

        folder = build_once(home() / "parcels" / digest([self.bundle.digest, repr(self.dockerfile)]), write)
        dockerfile = None if self.dockerfile is None else folder / "Dockerfile"
        return replace(self.bundle, source=folder / "source", packages=(), dockerfile=dockerfile)


class _Outbox:
    """A listener that keeps a worker's output, in order, until the host collects it."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._log_bytes = 0
        self._filled = asyncio.Event()

    def on_data(self, data: bytes) -> None:
        self._add(("on_data", data))

    def on_log(self, data: bytes) -> None:
        self._log_bytes += len(data)
        if self._log_bytes < _HELD_LOG_BYTES:
            self._add(("on_log", data))

    def on_exit(self, reason: str) -> None:
        self._add(("on_exit", reason))

    async def collect(self) -> list[Event]:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._filled.wait(), _REPORT_SECONDS)
        self._filled.clear()
        events, self._events, self._log_bytes = self._events, [], 0
        return events

    def _add(self, event: Event) -> None:
        self._events.append(event)
        self._filled.set()


class Workers:
    """One environment's workers on this node, by number."""

    def __init__(self, parcel: Parcel, settings: EnvSettings) -> None:
        self._runtime: Runtime
        if settings.runtime == "docker":
            from treegym.runtimes.docker import DockerRuntime

            self._runtime = DockerRuntime(parcel.unpack(), settings)
        else:
            self._runtime = VenvRuntime(parcel.unpack(), settings)
        self._numbers = itertools.count()
        self._channels: dict[int, Channel] = {}
        self._outboxes: dict[int, _Outbox] = {}

    async def prepare(self) -> None:
        await self._runtime.prepare()

    async def start(self) -> int:
        number = next(self._numbers)
        outbox = self._outboxes[number] = _Outbox()
        self._channels[number] = await self._runtime.start(outbox)
        return number

    async def write(self, number: int, data: bytes) -> None:
        if channel := self._channels.get(number):
            channel.write(data)

    async def read(self, number: int) -> tuple[list[Event], int | None]:
        """What the worker has done since the last call, and its memory."""
        events = await self._outboxes[number].collect()
        if events and events[-1][0] == "on_exit":
            del self._outboxes[number]
            await self._channels.pop(number).close()
            return events, None
        return events, self._channels[number].memory()

    async def end(self, number: int, kill: bool) -> None:
        if channel := self._channels.get(number):
            await (channel.kill() if kill else channel.close())

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))
        await self._runtime.close()


class Sandboxes:
    def __init__(self, backend: str) -> None:
        from treegym_sandboxes import SandboxPool

        self._pool = SandboxPool(backend)

    async def prepare(self) -> None:
        from treegym_sandboxes import SandboxError

        try:
            await self._pool.start()
        except SandboxError as error:
            raise UserError(str(error)) from None

    async def run(self, code: str, **options: Any) -> "RunResult":
        return await self._pool.run(code, **options)

    async def end_session(self, key: Hashable) -> None:
        await self._pool.end_session(key)

    async def close(self) -> None:
        await self._pool.close()
