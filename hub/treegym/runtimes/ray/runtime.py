"""Workers on other nodes. Their bytes arrive in order, and a lost node is only a worker that has exited."""

import asyncio
import contextlib

from treegym.config.schema import EnvSettings
from treegym.envs.bundle import Bundle
from treegym.runtimes.base import Channel, Listener
from treegym.runtimes.pool import workers_for
from treegym.runtimes.ray.connection import NodeLost
from treegym.runtimes.ray.fleet import Fleet, Member, working_nodes
from treegym.runtimes.ray.node import PackedBundle, Workers


def cluster_workers() -> int:
    """As many as each node would start by itself."""
    return sum(workers_for(int(node["Resources"]["CPU"])) for node in working_nodes())


class RayRuntime:
    def __init__(self, bundle: Bundle, settings: EnvSettings) -> None:
        # Tasks, roles and workflows stay on the host.
        needed = EnvSettings(runtime=settings.runtime, worker_memory=settings.worker_memory)
        self._fleet = Fleet(Workers, PackedBundle.of(bundle), needed)

    async def prepare(self) -> None:
        await self._fleet.prepare()

    async def start(self, listener: Listener) -> Channel:
        while True:
            member = await self._fleet.pick()
            with contextlib.suppress(NodeLost):
                return _RelayChannel(self._fleet, member, await self._fleet.call(member, "start"), listener)

    async def close(self) -> None:
        await self._fleet.close()


class _RelayChannel:
    """Ray may reorder an async actor's calls, so only one write and one read are ever under way."""

    def __init__(self, fleet: Fleet, member: Member, number: int, listener: Listener) -> None:
        self._fleet, self._member, self._number, self._listener = fleet, member, number, listener
        self._unsent = bytearray()
        self._memory: int | None = None
        self._writing: asyncio.Task[None] | None = None
        self._reading = asyncio.create_task(self._read())

    def write(self, data: bytes) -> None:
        if not self._reading.done():
            self._unsent += data
            if self._writing is None or self._writing.done():
                self._writing = asyncio.create_task(self._write())

    def memory(self) -> int | None:
        return self._memory

    async def kill(self) -> None:
        await self._end(kill=True)

    async def close(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)
        await self._end(kill=False)

    async def _end(self, kill: bool) -> None:
        if not self._reading.done():
            with contextlib.suppress(NodeLost):
                await self._fleet.call(self._member, "end", self._number, kill)
        await asyncio.shield(self._reading)

    async def _write(self) -> None:
        with contextlib.suppress(NodeLost):  # the reader learns of it too
            while data := bytes(self._unsent):
                self._unsent.clear()
                await self._fleet.call(self._member, "write", self._number, data)

    async def _read(self) -> None:
        try:
            while True:
                events, self._memory = await self._fleet.call(self._member, "read", self._number)
                for name, value in events:
                    getattr(self._listener, name)(value)
                    if name == "on_exit":
                        return
        except NodeLost:
            self._listener.on_exit(f"was lost with the Ray node {self._member.host}")
        finally:
            self._member.load -= 1
