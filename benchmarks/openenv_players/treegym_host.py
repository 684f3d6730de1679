"""Plays through treegym's rollout loop and `venv` runtime. Plan on stdin, timings on stdout."""

import asyncio
import json
import sys
import time
from typing import Any

from treegym.config.schema import EnvSettings
from treegym.models.base import Reply, Request
from treegym.rollout.loaded_env import LoadedEnv, open_env
from treegym.rollout.loop import Job, play
from treegym.tasks.splits import Task
from treegym_sdk import assistant


class Moves:
    """A model whose nth conversation sends the nth game's moves."""

    name = "moves"

    def __init__(self, games: list[dict[str, Any]]) -> None:
        self._games = iter(games)

    def conversation(self) -> "Game":
        return Game(next(self._games)["moves"])

    async def close(self) -> None:
        pass


class Game:
    def __init__(self, moves: list[str]) -> None:
        self._moves = iter(moves)

    async def reply(self, request: Request) -> Reply:
        return Reply(assistant(next(self._moves)))


async def timed(loaded: LoadedEnv, games: list[dict[str, Any]], concurrency: int) -> dict[str, float]:
    totals = {"steps": 0.0, "reward": 0.0}
    jobs = (Job(loaded, Task(game["task"]["id"], game["task"]), 0, game["seed"]) for game in games)
    started = time.perf_counter()
    async for _, episode in play(jobs, Moves(games), concurrency=concurrency):
        assert episode.reward is not None, episode.failure_detail
        totals["steps"] += len(episode.turns)
        totals["reward"] += episode.reward
    return totals | {"seconds": time.perf_counter() - started, "ended": time.time()}


async def main(plan: dict[str, Any]) -> dict[str, Any]:
    began, game = time.time(), plan["games"][0]
    async with open_env(EnvSettings(name="frozenlake", options=plan["options"])) as loaded:
        first = await timed(loaded, [game | {"task": game["task"] | {"env_max_steps": 1}}], 1)
        runs = [await timed(loaded, plan["games"], concurrency) for concurrency in plan["concurrencies"]]
    return {"began": began, "first_step": first["ended"], "runs": runs}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(json.load(sys.stdin)))))
