"""What every benchmark reports, and how it is timed."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

REPEATS = int(os.environ.get("BENCH_REPEATS", "3"))


@dataclass(frozen=True)
class Figure:
    name: str
    ours: float
    peer: float | None = None
    peer_name: str = ""
    unit: str = ""
    ratio: float | None = None
    target: str | float | None = None
    """What `--targets` prints, such as `<= 1.5`. A bare number is a lower bound on the ratio."""
    note: str = ""


def median_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
