"""`treegym profile` at 10,000 and 100,000 episodes: its peak memory, its report's size, and how time grows.

The oracle plays FrozenLake, so that no model's time hides treegym's own. Each size is its own process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Figure

_ROLLOUTS = 10


@dataclass(frozen=True)
class _Cost:
    seconds: float
    memory: float
    report: float


def run(quick: bool) -> Iterator[Figure]:
    few, many = (100, 1000) if quick else (10_000, 100_000)
    _profile(_ROLLOUTS)  # builds the runtime
    small, large = _profile(few), _profile(many)
    beside = f"{few:,} episodes"
    yield Figure(
        f"Profile of {many:,} episodes: peak memory",
        large.memory,
        small.memory,
        beside,
        "MB",
        target="<= 500",
    )
    yield Figure(
        f"Profile of {many:,} episodes: report", large.report, small.report, beside, "MB", target="<= 20"
    )
    each, each_of_few = 1000 * large.seconds / many, 1000 * small.seconds / few
    name = f"Profile of {many:,} episodes: time for each"
    yield Figure(name, each, each_of_few, beside, "ms", each / each_of_few, "<= 1.2")


def _profile(episodes: int) -> _Cost:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        command = [
            sys.executable,
            "-m",
            "treegym",
            "profile",
            "frozenlake",
            "--model",
            "oracle",
            "--out",
            folder,
        ]
        command += ["--rollouts", str(_ROLLOUTS), "--option", f"train_tasks={episodes // _ROLLOUTS}"]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status or json.loads((out / "profile.json").read_text())["episodes"] != episodes:
            raise RuntimeError(f"The profile did not play its {episodes:,} episodes.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return _Cost(seconds, peak / 1e6, (out / "report.html").stat().st_size / 1e6)
