"""What each job uses as a whole. The kernel's own limit on memory holds only process by process."""

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path


def members(groups: Iterable[int]) -> dict[int, list[str]]:
    """The process ids in each of these process groups."""
    found: dict[int, list[str]] = {group: [] for group in groups}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (many times a second)
        with contextlib.suppress(OSError, KeyError):
            found[os.getpgid(int(name))].append(name)
    return found


def threads(pids: list[str]) -> list[list[Path]]:
    """The /proc folders of the threads of each process that is still there."""
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            found.append(list(Path("/proc", pid, "task").iterdir()))
    return found


def over_memory(processes: list[list[Path]], limit: int, inherited: int) -> bool:
    """Whether these hold more than `limit` bytes beyond the `inherited` bytes of the warm interpreter."""
    # Resident sizes count shared pages many times over, but are cheap to read, and mostly settle it.
    if sum(map(_resident, processes)) <= limit:
        return False
    return sum(map(_share, processes)) > limit + inherited


def own_size() -> tuple[int, int]:
    """This process's address space and resident size."""
    size, resident = Path("/proc/self/statm").read_bytes().split()[:2]
    return int(size) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE


def _resident(tasks: list[Path]) -> int:
    for task in tasks:  # a thread that has ended shows nothing, even the main one
        with contextlib.suppress(OSError):
            if pages := int((task / "statm").read_bytes().split()[1]):
                return pages * mmap.PAGESIZE
    return 0


def _share(tasks: list[Path]) -> int:
    for task in tasks:
        with contextlib.suppress(OSError):
            lines = (task / "smaps_rollup").read_bytes().splitlines()
            if sizes := [int(line.split()[1]) for line in lines if line.startswith((b"Pss:", b"SwapPss:"))]:
                return 1024 * sum(sizes)
    return _resident(tasks)
