"""One actor on each node that offers CPUs. An actor that is lost is replaced if its node still lives."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from treegym.errors import RunError, UserError
from treegym.runtimes.ray.connection import NodeLost, call_actor, close_actor

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 10
_LOSSES_OF_A_NODE = 3


def working_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


@dataclass(eq=False)
class Member:
    node: str
    host: str
    cpus: float
    actor: Any
    ready: asyncio.Task[None] = field(init=False)
    load: int = 0


class Fleet:
    def __init__(self, actor_class: type, *arguments: Any) -> None:
        """The class has the coroutines `prepare` and `close`."""
        # Reserving no CPU lets several environments share a node, as they would one machine.
        options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 100_000}
        self._class: Any = ray.remote(**options)(actor_class)
        self._arguments = arguments
        self._members: dict[str, Member] = {}
        self._losses: Counter[str] = Counter()
        self._last_fault = ""
        self._nodes_found_at = 0.0

    async def prepare(self) -> None:
        """Make every node ready at once, so that one which cannot be is reported before any episode."""
        self._find_nodes()
        if not self._members:
            raise UserError("No node of the Ray cluster offers CPUs. Start one with --num-cpus above 0.")
        await asyncio.gather(*map(self._is_ready, list(self._members.values())))

    async def pick(self) -> Member:
        """The least loaded node. Its load is raised by one, which the caller takes off again."""
        while True:
            if not self._members or time.monotonic() > self._nodes_found_at + _REFRESH_SECONDS:
                self._find_nodes()
            if not self._members:
                raise RunError(
                    f"No node of the Ray cluster is left to work on. {self._last_fault}\n"
                    "Every node needs the same treegym installed. The same command resumes."
                )
            # A node that has just joined may be installing for minutes.
            member = min(self._members.values(), key=lambda m: (not m.ready.done(), m.load / m.cpus))
            if await self._is_ready(member):
                member.load += 1
                return member

    async def call(self, member: Member, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return await call_actor(member.actor, method, *arguments, **options)
        except NodeLost as lost:
            if self._members.get(member.node) is member:
                del self._members[member.node]
                self._losses[member.node] += 1
                self._last_fault = f"Ray says of {member.host}: {lost}"
                ray.kill(member.actor)  # in case it was only out of reach
                logger.warning(
                    f"Lost the connection to the Ray node {member.host}. Its episodes will be played again."
                )
            raise

    async def close(self) -> None:
        members, self._members = list(self._members.values()), {}
        for member in members:
            member.ready.cancel()
        await asyncio.gather(*(member.ready for member in members), return_exceptions=True)
        await asyncio.gather(*(close_actor(member.actor) for member in members))

    def _find_nodes(self) -> None:
        self._nodes_found_at = time.monotonic()
        for node in working_nodes():
            key = node["NodeID"]
            if key not in self._members and self._losses[key] < _LOSSES_OF_A_NODE:
                there = self._class.options(scheduling_strategy=NodeAffinitySchedulingStrategy(key, False))
                actor = there.remote(*self._arguments)
                member = Member(key, node["NodeManagerHostname"], node["Resources"]["CPU"], actor)
                member.ready = asyncio.create_task(self._prepare(member))
                self._members[key] = member

    async def _prepare(self, member: Member) -> None:
        try:
            with contextlib.suppress(NodeLost):
                await self.call(member, "prepare")
        except UserError as error:
            raise UserError(f"On the Ray node {member.host}: {error}") from None

    async def _is_ready(self, member: Member) -> bool:
        await asyncio.shield(member.ready)
        return self._members.get(member.node) is member
