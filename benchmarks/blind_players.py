"""What FrozenLake's test maps give to players that do not read them, in each recipe that runs on a CPU."""

import asyncio
import functools
import statistics
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Figure
from treegym.config.schema import EnvSettings
from treegym.rollout.loaded_env import open_env

_EXAMPLES = Path(__file__).parents[1] / "examples"
_STEPS = ((0, -1), (1, 0), (0, 1), (-1, 0))


def best_fixed_sequence(maps: list[list[str]], moves: int) -> float:
    """Of all 4^moves sequences, picked on these maps. No player that ignores the map can expect more."""
    wins = np.zeros(4**moves)
    for desc in maps:
        cells, size = np.array(list("".join(desc))), len(desc)
        here = np.arange(size * size)
        row, column = divmod(here, size)
        after = np.stack(
            [(row + y).clip(0, size - 1) * size + (column + x).clip(0, size - 1) for y, x in _STEPS], axis=1
        )
        after = np.where(np.isin(cells, ["H", "G"])[:, None], here[:, None], after)
        places = np.flatnonzero(cells == "S")
        for _ in range(moves):
            places = after[places].flatten()
        wins += cells[places] == "G"
    return float(wins.max()) / len(maps)


def straight_to_goal(desc: list[str], moves: int) -> float:
    """The chance of winning with a random move towards the goal at each turn, blind to holes."""
    cells, size = "".join(desc), len(desc)
    goal_row, goal_column = divmod(cells.index("G"), size)

    @functools.cache
    def chance(row: int, column: int, left: int) -> float:
        if desc[row][column] in "HG" or not left:
            return float(desc[row][column] == "G")
        nearer = [(y, x) for y, x in _STEPS if y * (goal_row - row) + x * (goal_column - column) > 0]
        return statistics.fmean(chance(row + y, column + x, left - 1) for y, x in nearer)

    return chance(*divmod(cells.index("S"), size), moves)


async def _test_maps(options: dict[str, Any]) -> list[list[str]]:
    async with open_env(EnvSettings(name="frozenlake", options=options)) as loaded:
        return [task.data["desc"] for task in await loaded.tasks("test")]


def run(quick: bool) -> Iterator[Figure]:
    for name in ("demo.toml", "frozenlake-cpu.toml"):
        options = tomllib.loads((_EXAMPLES / name).read_text())["env"]["options"]
        maps, moves = asyncio.run(_test_maps(options)), options["agent_max_steps"]
        note = f"{len(maps)} maps, {moves} moves"
        best = best_fixed_sequence(maps, moves)
        yield Figure(f"{name}: the best fixed sequence of moves", 100 * best, unit="%", note=note)
        straight = statistics.fmean(straight_to_goal(desc, moves) for desc in maps)
        yield Figure(f"{name}: towards the goal, ignoring holes", 100 * straight, unit="%", note=note)
