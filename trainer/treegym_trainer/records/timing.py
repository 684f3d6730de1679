"""Where a step's time went. The parts add up to the step's wall-clock time."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from treegym.trainer_api import Episode

PARTS = ("sampler", "environment", "roles", "host", "update")


class StepTimer:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._waited = 0.0
        self._started = time.perf_counter()
        self.sample_seconds = self.update_seconds = 0.0

    @contextmanager
    def measure(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - started

    @contextmanager
    def playing(self) -> Iterator[None]:
        """While episodes play, the event loop's CPU time is the host's. The rest of the time it waits."""
        started, cpu_started = time.perf_counter(), time.thread_time()
        yield
        seconds = time.perf_counter() - started
        busy = min(seconds, time.thread_time() - cpu_started)
        self._seconds["host"] += busy
        self._waited += seconds - busy

    @contextmanager
    def updating(self) -> Iterator[None]:
        self.sample_seconds = time.perf_counter() - self._started
        with self.measure("update"):
            yield
        self.update_seconds = self._seconds["update"]

    def parts(self, episodes: Iterable[Episode]) -> dict[str, float]:
        """Episodes overlap, so the host's wait is divided in proportion to what they waited for."""
        waits = dict.fromkeys(PARTS, 0.0)
        for episode in episodes:
            # Not the policy's usage: in lockstep, that includes waiting for other episodes' environments.
            waits["sampler"] += sum(trace.seconds for trace in episode.traces)
            for account, usage in episode.usage.items():
                if account != "policy":
                    waits["roles" if account.startswith("role:") else "environment"] += usage.seconds
        total = sum(waits.values()) or 1.0
        return {f"seconds/{part}": self._seconds[part] + self._waited * waits[part] / total for part in PARTS}
