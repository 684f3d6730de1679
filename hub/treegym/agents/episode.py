"""What agents need of `rollout.runner.EpisodeRunner`, and Gymnasium's view of an episode."""

import copy
from collections.abc import Mapping
from typing import Any, Protocol

from treegym.models.base import Model, Reply, Request
from treegym.models.opening import BoundRole
from treegym.runs.episodes import Episode, StopReason
from treegym_sdk import Message


class Runner(Protocol):
    episode: Episode
    policy: Model | None
    roles: Mapping[str, BoundRole]
    done: bool

    @property
    def context(self) -> list[Message]: ...
    async def step(self, reply: Reply) -> None: ...
    async def ask(self, request: Request, seed: int | None = None) -> Reply: ...
    async def ask_role(self, name: str, request: Request) -> Reply: ...
    def add_call(self, request: Request, reply: Reply) -> Message: ...
    def set_absent(self, absent: bool) -> None: ...


def reset_result(runner: Runner) -> tuple[dict[str, Any], dict[str, Any]]:
    """The observation and info, as a copy: Gymnasium lets a caller change them."""
    episode = runner.episode
    scores = {"components": episode.components, "metrics": episode.metrics}
    info = {**episode.info, "task_id": episode.task_id, **scores}
    if runner.done:
        info |= {"stop_reason": episode.stop_reason.value, "success": episode.success}
    return copy.deepcopy(({"messages": runner.context, "tools": episode.tools}, info))


def step_result(runner: Runner) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
    observation, info = reset_result(runner)
    terminated = runner.episode.stop_reason is StopReason.TERMINATED
    return observation, runner.episode.turns[-1].reward, terminated, runner.done and not terminated, info
