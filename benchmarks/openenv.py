"""The same FrozenLake class behind treegym's `venv` runtime and behind OpenEnv's server.

Both sides play the same games with the same moves, and must reach the same totals. OpenEnv gets its
fastest set-up: async methods, uvloop, no compression, and WebSocket sessions that are opened beforehand
and reused. Each side's figure is that of its best concurrency.
"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import REPEATS, Figure, median_seconds
from benchmarks.peers import peer_python
from treegym.config.schema import EnvSettings
from treegym.envs import registry
from treegym.envs.bundle import make_bundle
from treegym.envs.options import resolve_options
from treegym.rollout.loaded_env import open_env

OPENENV = "0.10.0"
PLAYERS = Path(__file__).with_name("openenv_players")
# Both sides start from compiled bytecode, as installed programs do. uv compiles none by itself.
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
MOVES = [f"```{move}```" for move in ("Left", "Down", "Right", "Up")]


def run(quick: bool) -> Iterator[Figure]:
    package = registry.find("frozenlake")
    python = peer_python("openenv", [f"openenv=={OPENENV}", "uvicorn[standard]", *package.requirements])
    plan: dict[str, Any] = {
        "options": resolve_options(package.manifest, {}),
        "games": _games(200 if quick else 1000),
    }
    peer_variables = {
        "PYTHONPATH": str(make_bundle(package).source),
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    sides = [(Path(sys.executable), "treegym_host.py", {}), (python, "openenv_client.py", peer_variables)]
    peer = f"OpenEnv {OPENENV}"

    # This also leaves both sides' bytecode compiled before their starts are timed.
    concurrencies = [32] if quick else [4, 32, 128] * REPEATS
    played = [_play(*side, plan | {"concurrencies": concurrencies}) for side in sides]
    ours, theirs = (side["runs"] for side in played)
    if len({(run["steps"], run["reward"]) for run in ours + theirs}) != 1:
        raise RuntimeError(f"the two sides did not play the same episodes: {ours} and {theirs}")
    (rate, at), (peer_rate, peer_at) = (
        max((len(plan["games"]) / run["seconds"], at) for run, at in zip(runs, concurrencies, strict=True))
        for runs in (ours, theirs)
    )
    note = f"{ours[0]['steps'] / len(plan['games']):.1f} steps an episode; concurrency {at} and {peer_at}"
    yield Figure("FrozenLake episodes", rate, peer_rate, peer, "a second", rate / peer_rate, ">= 5", note)
    fresh = len(plan["games"]) / played[1]["new_sessions"]["seconds"]
    yield Figure(
        "The same, with a new OpenEnv session an episode", rate, fresh, peer, "a second", rate / fresh
    )
    bare = len(plan["games"]) / _play(python, "no_transport.py", peer_variables, plan)["seconds"]
    note = "the most that one worker could reach"
    yield Figure(
        "The same class, called directly", bare, peer_rate, peer, "a second", bare / peer_rate, note=note
    )

    brief: dict[str, Any] = plan | {"games": plan["games"][:1], "concurrencies": []}
    starts = [[_play(*side, brief) for _ in range(1 if quick else REPEATS)] for side in sides]
    for since, name, target in (
        ("began", "First step, from opening the environment", "<= 0.1"),
        ("launched", "First step, from launching the caller's Python", "<= 0.1"),
    ):
        seconds, peer_seconds = (
            statistics.median(s["first_step"] - s[since] for s in side) for side in starts
        )
        yield Figure(name, seconds, peer_seconds, peer, "s", seconds / peer_seconds, target)

    command = [sys.executable, "-m", "treegym", "list"]
    listing = median_seconds(
        lambda: subprocess.run(command, check=True, capture_output=True, env=VARIABLES), repeats=5
    )
    yield Figure("`treegym list`", listing, unit="s", target="< 0.3 s")


def _games(count: int) -> list[dict[str, Any]]:
    async def tasks() -> list[dict[str, Any]]:
        async with open_env(EnvSettings(name="frozenlake")) as loaded:
            return [task.data for task in await loaded.tasks("train")]

    rng = random.Random(0)
    chosen = rng.choices(asyncio.run(tasks()), k=count)
    return [
        {"task": task, "seed": seed, "moves": rng.choices(MOVES, k=task["agent_max_steps"])}
        for seed, task in enumerate(chosen)
    ]


def _play(python: Path, player: str, variables: dict[str, str], plan: dict[str, Any]) -> dict[str, Any]:
    launched = time.time()
    output = subprocess.check_output(
        [python, PLAYERS / player], input=json.dumps(plan).encode(), env=VARIABLES | variables
    )
    return json.loads(output) | {"launched": launched}
