"""A sandbox pool on each node. A session stays on one node, and its episode is lost with that node."""

import contextlib
from collections.abc import Hashable
from typing import Any

from treegym.runtimes.ray.connection import NodeLost
from treegym.runtimes.ray.fleet import Fleet, Member
from treegym.runtimes.ray.node import Sandboxes
from treegym.runtimes.worker import WorkerLost
from treegym_sandboxes import RunResult


class RaySandboxes:
    """Has the methods of `SandboxPool`."""

    def __init__(self, backend: str) -> None:
        self._fleet = Fleet(Sandboxes, backend)
        self._nodes: dict[Hashable, Member] = {}

    async def start(self) -> None:
        await self._fleet.prepare()

    async def run(self, code: str, *, session: Hashable | None = None, **limits: Any) -> RunResult:
        member = self._nodes.get(session) or await self._fleet.pick()
        if session is not None:
            member = self._nodes.setdefault(session, member)
        try:
            return await self._fleet.call(member, "run", code, session=session, **limits)
        except NodeLost:
            raise WorkerLost("worker_crash", f"A sandbox was lost with the Ray node {member.host}.") from None
        finally:
            if session is None:
                member.load -= 1

    async def end_session(self, key: Hashable) -> None:
        if member := self._nodes.pop(key, None):
            member.load -= 1
            with contextlib.suppress(NodeLost):
                await self._fleet.call(member, "end_session", key)

    async def close(self) -> None:
        await self._fleet.close()
