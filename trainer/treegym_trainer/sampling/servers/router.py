"""Which server gets a request. A group stays on one, for its prefix cache, unless that is dead or swamped."""

import logging
from collections import OrderedDict

from treegym_trainer.sampling.servers.client import Server

logger = logging.getLogger(__name__)

_REMEMBERED_GROUPS = 4096
_TOLERATED_LEAD = 32  # requests in flight; short of this, a warm cache is worth more than an even load


class Router:
    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers
        self.last_fault = ""
        self._homes: OrderedDict[str, Server] = OrderedDict()
        self._turn = 0

    @property
    def alive(self) -> list[Server]:
        return [server for server in self.servers if server.alive]

    def pick(self, group: str) -> Server | None:
        if not (alive := self.alive):
            return None
        home = self._homes.pop(group, None)
        if home is None or not home.alive:
            self._turn = (self._turn + 1) % len(alive)  # equally idle servers take turns
            home = min(alive[self._turn :] + alive[: self._turn], key=lambda server: server.load)
        if group:
            self._homes[group] = home
            if len(self._homes) > _REMEMBERED_GROUPS:
                self._homes.popitem(last=False)
        idlest = min(alive, key=lambda server: server.load)
        return idlest if home.load > 2 * idlest.load + _TOLERATED_LEAD else home

    def retire(self, server: Server, fault: object) -> None:
        """For good: one that came back would have missed an update, and sample from old weights."""
        if server.alive:
            server.alive = False
            self.last_fault = str(fault)
            logger.warning(
                f"A vLLM server is lost ({fault}). {len(self.alive)} of {len(self.servers)} go on."
            )
