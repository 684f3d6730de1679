"""Calls the FrozenLake class directly: the speed that no one worker can pass. A plan comes on stdin."""

import json
import sys
import time
from typing import Any

from treegym_frozenlake.environment import FrozenLake
from treegym_sdk import assistant

NO_HOST: Any = None


def seconds(plan: dict[str, Any]) -> float:
    started = time.perf_counter()
    for game in plan["games"]:
        lake = FrozenLake(plan["options"], NO_HOST)
        lake.reset(game["task"], game["seed"])
        for move in game["moves"]:
            step = lake.step(assistant(move))
            if step.terminated or step.truncated:
                break
    return time.perf_counter() - started


if __name__ == "__main__":
    given = json.load(sys.stdin)
    print(json.dumps({"seconds": min(seconds(given) for _ in range(9))}))
