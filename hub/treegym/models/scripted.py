"""The policies that an environment scripts itself: `oracle` wins, `idle` does nothing useful, and each
`shortcut_NAME` tries for the reward without doing the task.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

from treegym.errors import UserError
from treegym.models.base import ContextOverflow, Model, Reply, Request
from treegym_sdk import Message

SHORTCUT_PREFIX = "shortcut_"
NOT_APPLICABLE = "not_applicable"
"""The `failure` of an episode in which a shortcut passed over its task."""


@dataclass
class ScriptedPolicy(Model):
    """A `Model` whose replies depend on an episode's state, so the runner asks its worker for them."""

    name: str

    def conversation(self) -> NoReturn:
        raise UserError(f"`{self.name}` belongs to an environment, and cannot answer here. Name a model.")


ORACLE, IDLE = ScriptedPolicy("oracle"), ScriptedPolicy("idle")


class FixedReplies(Model):
    """A model that sends fixed replies, and then runs out of context."""

    name = "fixed-replies"

    def __init__(self, replies: Sequence[Message]) -> None:
        self._replies, self._left = replies, iter(replies)

    def conversation(self) -> Self:
        return type(self)(self._replies)

    async def reply(self, request: Request) -> Reply:
        if (message := next(self._left, None)) is None:
            raise ContextOverflow("the fixed replies have ended")
        return Reply(message)


class Replay(FixedReplies):
    """Another episode's replies. To the environment this is `idle`, so it plays its roles itself."""

    name = "replay"
