"""What a sandbox needs of a back end."""

from typing import Protocol

from treegym_sandboxes.limits import Limits

# All that a snippet finds in its environment, besides where Python is.
GUEST_ENVIRONMENT = {
    "HOME": "/tmp",
    "USER": "nobody",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # the same snippet prints a set in the same order
    "PYTHONNOUSERSITE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    # The guest must have one thread when it forks.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Each malloc arena reserves 64 MB of address space, which counts against the memory limit.
    "MALLOC_ARENA_MAX": "1",
}


class Guest(Protocol):
    """One running `treegym_sandboxes.guest`."""

    def read(self) -> bytes:
        """Wait for some of its output. Empty once it has ended."""

    def write(self, data: bytes) -> None: ...

    def allow_memory(self, memory: int) -> None:
        """Called before each run, with that run's limit."""

    def error_output(self) -> str:
        """The end of its stderr. Asked for once `read` has come back empty."""

    def close(self) -> None:
        """Wait until it and all its processes have ended. Safe to call twice."""


class Backend(Protocol):
    capacity: int
    """How many runs and sessions one guest holds at a time."""
    advice: str
    """What to try when a guest does not start."""

    def launch(self) -> Guest: ...

    def close(self) -> None: ...


def guest_arguments(isolation: str, limits: Limits) -> list[str]:
    return [
        "-m",
        "treegym_sandboxes.guest",
        isolation,
        *map(str, (limits.processes, limits.disk, limits.output)),
    ]
