"""The policies that an environment scripts itself: `oracle` wins, and `idle` does nothing useful."""

from dataclasses import dataclass
from typing import NoReturn

from treegym.errors import UserError


@dataclass
class ScriptedPolicy:
    """A `Model` whose replies depend on an episode's state, so the runner asks its worker for them."""

    name: str

    def conversation(self) -> NoReturn:
        raise UserError(f"`{self.name}` belongs to an environment, and cannot answer here. Name a model.")

    async def close(self) -> None:
        pass


ORACLE, IDLE = ScriptedPolicy("oracle"), ScriptedPolicy("idle")
