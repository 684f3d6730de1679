"""One episode of FrozenLake. Gymnasium makes every move; this class only turns text into moves and back."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

from treegym_frozenlake import maps, tasks, text
from treegym_sdk import Environment, Host, Message, Observation, Step, Task, text_of, user


@functools.lru_cache(maxsize=1024)
def _blank_lake(rows: tuple[str, ...], is_slippery: bool) -> FrozenLakeEnv:
    """Its table of moves costs more than a whole game, and is only read, so copies can share it."""
    return FrozenLakeEnv(desc=list(rows), is_slippery=is_slippery)


class FrozenLake(Environment):
    def __init__(self, options: dict[str, Any], host: Host) -> None:
        super().__init__(options, host)
        tasks.check_options(options)

    def tasks(self, split: str) -> Iterator[Task]:
        return tasks.generate(split, self.options)

    def parse_task(self, row: Task) -> Task:
        return tasks.from_row(row, self.options)

    def reset(self, task: Task, seed: int) -> Observation:
        self.task = task
        self.moves_left = task["env_max_steps"]
        self.lake = copy.copy(_blank_lake(tuple(task["desc"]), task["is_slippery"]))
        self.position, _ = self.lake.reset(seed=seed)
        return Observation(self._opening(), max_turns=task["agent_max_steps"])

    def step(self, message: Message) -> Step:
        move = text.parse_move(text_of(message))
        if move is None:
            penalty = 0.0 - self.options["invalid_penalty"]  # never -0.0
            step = Step(reward=penalty, components={"invalid": penalty}, metrics={"invalid_actions": 1})
            return self._go_on(step, notice=text.NOT_A_MOVE)

        self.position, reward, terminated, _, _ = self.lake.step(move)
        self.moves_left -= 1
        step = Step(
            reward=float(reward),
            terminated=terminated,
            truncated=not terminated and self.moves_left == 0,
            success=reward == 1,  # said outright, since penalties can leave a win's total below 1
            components={"goal": float(reward)},
            metrics={"moves": 1, "invalid_actions": 0},
        )
        return step if step.terminated or step.truncated else self._go_on(step)

    def oracle(self) -> str:
        path = maps.shortest_path(self.task["desc"], self.position)
        if path is None:
            return self.idle()
        name = text.MOVES[path[0]]
        return name if self.options["prompt"] == "short" else f"```{name}```"

    def _go_on(self, step: Step, notice: str = "") -> Step:
        if self.options["context"] == "current":
            # No notice: it would speak of a reply that the model can no longer see.
            step.messages, step.replace_context = self._opening(), True
        else:
            step.messages = [user(notice + self._board())]
        return step

    def _opening(self) -> list[Message]:
        return text.opening(self.task, self._board(), short=self.options["prompt"] == "short")

    def _board(self) -> str:
        return text.draw(self.task["desc"], self.position)
