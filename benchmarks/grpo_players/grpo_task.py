"""What both sides of the GRPO benchmark share. Standard library only, since they have different packages."""

import zlib
from pathlib import Path


def prompt_of(tokens: int) -> str:
    return " the" * tokens


def reward_of(reply: str) -> float:
    """Different for every reply, so that no group can be skipped."""
    return zlib.crc32(reply.encode()) / 2**32


def peak_gigabytes() -> float:
    # ru_maxrss would start from the parent's peak, which it inherits.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
