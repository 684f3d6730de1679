"""A sandbox's guests: warm interpreters that fork its runs. More start as needed; dead ones are dropped."""

import importlib
import itertools
import threading

from treegym_sandboxes.backends.base import Backend
from treegym_sandboxes.connection import Connection
from treegym_sandboxes.errors import SandboxError
from treegym_sandboxes.limits import Limits

BACKENDS = ("auto", "bwrap", "docker", "unsafe")


class Fleet:
    def __init__(self, name: str, limits: Limits, concurrency: int) -> None:
        """Starts the first guest, which shows that the back end works."""
        module = importlib.import_module(f"treegym_sandboxes.backends.{name}")
        self.name = name
        self._backend: Backend = getattr(module, name.title())(limits)
        self._most_idle = -(-concurrency // self._backend.capacity)
        self._connections = [Connection(self._backend)]
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._connections[0].start()
        except BaseException:
            self.close()
            raise

    def place(self) -> tuple[Connection, int]:
        """Room for one job, and its number. The guest may still have to be started."""
        with self._lock:
            if self._closed:
                raise SandboxError("The sandbox was closed.")
            self._connections = [each for each in self._connections if not each.failure]
            with_room = (each for each in self._connections if len(each.jobs) < self._backend.capacity)
            if not (connection := next(with_room, None)):
                self._connections.append(connection := Connection(self._backend))
            number = 1 + next(self._numbers) % 0xFFFFFFFF
            connection.jobs.add(number)
            return connection, number

    def release(self, connection: Connection, number: int) -> None:
        with self._lock:
            connection.jobs.discard(number)
            idle = [each for each in self._connections if not each.jobs]
            if surplus := connection in idle and len(idle) > self._most_idle:
                self._connections.remove(connection)
        if surplus:
            connection.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            connections, self._connections = self._connections, []
        closers = [threading.Thread(target=connection.close) for connection in connections]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join()
        self._backend.close()


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"Unknown sandbox {name!r:.60}. Choose from: {', '.join(BACKENDS)}.")


def open_fleet(name: str, limits: Limits, concurrency: int) -> Fleet:
    check_backend(name)
    if name != "auto":
        return Fleet(name, limits, concurrency)
    reasons = []
    for candidate in ("bwrap", "docker"):
        try:
            return Fleet(candidate, limits, concurrency)
        except SandboxError as error:
            reasons.append(f"- {candidate}: {error}")
    advice = 'To run model-written code with no protection, pass `--sandbox unsafe`, or "unsafe" in Python.'
    raise SandboxError("\n".join(["No sandbox works on this machine. Fix one of these:", *reasons, advice]))
