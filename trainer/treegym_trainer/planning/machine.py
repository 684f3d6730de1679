"""The machine that a run is planned for: this one as it is now, or one that the user describes."""

import os
import subprocess
import sys
from dataclasses import dataclass

import torch

from treegym.errors import RunError, UserError
from treegym_trainer.config import TrainConfig
from treegym_trainer.launch.torchrun import launched_world
from treegym_trainer.models.devices import free_memory, pick_device, pick_dtype
from treegym_trainer.sampling.servers.gpus import role_gpus

_ASK_EACH_GPU = """
import torch
for gpu in range(torch.cuda.device_count()):
    print(torch.cuda.mem_get_info(gpu)[0])
"""


@dataclass(frozen=True)
class Machine:
    free: tuple[int, ...]
    """The free bytes of each GPU that the run may use, or of the host where there is none."""
    gpu_memory: int = 0
    """The size of one GPU, or 0 on a CPU."""
    bfloat16: bool = True
    """Whether it computes in bf16 natively."""
    launched: tuple[int, int] = (0, 0)
    """The processes that torchrun or Slurm starts: in all, and on this node."""

    @property
    def gpus(self) -> int:
        return len(self.free) if self.gpu_memory else 0

    @property
    def idle_gpus(self) -> int:
        """How many GPUs, from the first on, no other job has filled."""
        return next((gpu for gpu, free in enumerate(self.free) if free < self.free[0] // 2), self.gpus)


def described(config: TrainConfig, gpus: int | None, gpu_memory: int) -> Machine:
    """A machine of idle GPUs. Its `[slurm]` table says how many, unless `gpus` does."""
    slurm, processes = config.slurm, config.train.processes
    count = gpus or (slurm and slurm.gpus_per_node) or 1
    launched = (0, 0)
    if slurm and slurm.nodes > 1:
        processes = processes or slurm.nodes * count
        launched = processes, processes // slurm.nodes
    return Machine((gpu_memory,) * _before_roles(config, count), gpu_memory, launched=launched)


def this_machine(config: TrainConfig, gpus: int | None = None) -> Machine:
    """This machine now. `gpus` limits how many of its GPUs are used."""
    device = pick_device("cpu" if gpus == 0 else config.model.device)
    bfloat16 = pick_dtype("auto", device) == torch.bfloat16
    launched = launched_world(), int(os.environ.get("LOCAL_WORLD_SIZE") or launched_world())
    present = torch.cuda.device_count() if device.type == "cuda" else 0
    if (gpus or 0) > present:
        raise UserError(
            f"This machine has {present} GPUs to train on, not {gpus}. To plan for another, "
            "give its GPUs' size, as in --gpu-memory 80GB."
        )
    if not present:
        return Machine((free_memory(device),), 0, bfloat16, launched)
    size = torch.cuda.get_device_properties(device).total_memory
    if present == 1 or device.index:
        return Machine((free_memory(device),), size, bfloat16, launched)
    return Machine(_free_on_each()[: _before_roles(config, gpus or present)], size, bfloat16, launched)


def _before_roles(config: TrainConfig, count: int) -> int:
    """How many GPUs come before the first that a role's server takes."""
    return max(1, min(role_gpus(config.train.vllm, count), default=count))


def _free_on_each() -> tuple[int, ...]:
    # Asked from another process, since asking leaves a CUDA context of half a gigabyte on each GPU.
    answer = subprocess.run([sys.executable, "-c", _ASK_EACH_GPU], capture_output=True, text=True)
    if answer.returncode:
        raise RunError(
            f"The GPUs' free memory cannot be read: {answer.stderr.strip()[-300:]}\n"
            "Leave out a GPU that cannot be used with CUDA_VISIBLE_DEVICES."
        )
    return tuple(map(int, answer.stdout.split()))
