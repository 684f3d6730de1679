"""The device to compute on, its fastest safe dtype, and its free memory."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from treegym.errors import UserError

# For cgroups v2 and v1: the limit's file, and the statistic of memory that cannot be reclaimed.
_CGROUPS = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)


def named_device(name: str) -> str:
    """What `auto` stands for. Unlike `pick_device`, this takes no memory on the first GPU."""
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def pick_device(name: str = "auto") -> torch.device:
    name = named_device(name)
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise UserError(
            f"The device {name!r} cannot be used ({cause}). Choose auto, cpu or cuda:N."
        ) from None
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The dtype to compute in. Emulated bf16 is many times slower than fp32, so `auto` asks the hardware."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate on `device`, within its container's limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    for limit, anonymous in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or its limit is "max"
            used = dict(map(str.split, limit.with_name("memory.stat").read_text().splitlines()))[anonymous]
            free = min(free, int(limit.read_text()) - int(used))
    return free
