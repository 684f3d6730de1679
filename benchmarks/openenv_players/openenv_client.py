"""Starts `openenv_server.py` and plays through OpenEnv's client. Plan on stdin, timings on stdout."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import uvloop
from openenv.core import GenericEnvClient


async def play(client: Any, games: Iterator[dict[str, Any]], totals: dict[str, float]) -> None:
    for game in games:
        await client.reset(seed=game["seed"], task=game["task"])
        for move in game["moves"]:
            result = await client.step({"text": move})
            totals["steps"] += 1
            totals["reward"] += result.reward
            if result.done:
                break


async def timed(url: str, games: list[dict[str, Any]], concurrency: int) -> dict[str, float]:
    """Sessions are opened before the clock starts, and each is reused for many episodes."""
    totals, pending = {"steps": 0.0, "reward": 0.0}, iter(games)
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(GenericEnvClient(base_url=url)) for _ in range(concurrency)
        ]
        started = time.perf_counter()
        await asyncio.gather(*(play(client, pending, totals) for client in clients))
        return totals | {"seconds": time.perf_counter() - started, "ended": time.time()}


async def timed_with_new_sessions(
    url: str, games: list[dict[str, Any]], concurrency: int
) -> dict[str, float]:
    """A session, and so an environment, for each episode."""
    totals, pending = {"steps": 0.0, "reward": 0.0}, iter(games)

    async def play_each() -> None:
        for game in pending:
            async with GenericEnvClient(base_url=url) as client:
                await play(client, iter([game]), totals)

    started = time.perf_counter()
    await asyncio.gather(*(play_each() for _ in range(concurrency)))
    return totals | {"seconds": time.perf_counter() - started}


async def main(plan: dict[str, Any]) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.time()
    command = [
        sys.executable,
        str(Path(__file__).with_name("openenv_server.py")),
        str(port),
        json.dumps(plan["options"]),
    ]
    with subprocess.Popen(command) as server:
        try:
            while not listening(port):
                if server.poll() is not None:
                    raise RuntimeError("OpenEnv's server did not start")
                await asyncio.sleep(0.005)
            first = await timed(url, [plan["games"][0] | {"moves": plan["games"][0]["moves"][:1]}], 1)
            runs = [await timed(url, plan["games"], concurrency) for concurrency in plan["concurrencies"]]
            fresh = await timed_with_new_sessions(url, plan["games"], 32) if runs else None
        finally:
            server.terminate()
    return {"began": began, "first_step": first["ended"], "runs": runs, "new_sessions": fresh}


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main(json.load(sys.stdin)))))
