"""The policies that an environment scripts itself: `oracle` wins, `idle` does nothing useful, and each
`shortcut_NAME` tries for the reward without doing the task.
"""

from dataclasses import dataclass
from typing import NoReturn

from treegym.errors import UserError

SHORTCUT_PREFIX = "shortcut_"
NOT_APPLICABLE = "not_applicable"
"""The `failure` of an episode in which a shortcut passed over its task."""


@dataclass
class ScriptedPolicy:
    """A `Model` whose replies depend on an episode's state, so the runner asks its worker for them."""

    name: str

    def conversation(self) -> NoReturn:
        raise UserError(f"`{self.name}` belongs to an environment, and cannot answer here. Name a model.")

    async def close(self) -> None:
        pass


ORACLE, IDLE = ScriptedPolicy("oracle"), ScriptedPolicy("idle")
