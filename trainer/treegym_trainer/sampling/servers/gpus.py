"""Which of a node's GPUs each vLLM server gets, and how much of them."""

import os

from treegym.errors import UserError
from treegym.trainer_api import ModelSettings, parse_size
from treegym_trainer.sampling.servers.settings import ServerSettings, VllmSettings

_SHARED_GPU_FRACTION = 0.4


def deal_gpus(vllm: VllmSettings, role: str | None, count: int) -> list[list[int]]:
    """The GPUs of each server of a role, or of the policy. Unless told, servers take the last ones that
    are free, since the trainer takes the first."""
    tables: dict[str | None, ServerSettings] = dict([*vllm.roles.items(), (None, vllm)])
    named = {gpu for table in tables.values() for gpu in table.gpus or ()}
    free = [gpu for gpu in range(count) if gpu not in named]
    for name, table in tables.items():
        needed = sum(table.sizes)
        gpus = table.gpus
        if gpus is None:
            free, gpus = free[:-needed], free[-needed:]
        if name == role:
            break
    if len(gpus or ()) < needed or max(gpus or [0]) >= count:
        raise UserError(
            f"The servers of {role or 'the policy'} need {needed} of the {count} visible GPUs, and cannot "
            "have them. Lower `servers` or `tensor_parallel`, or list `gpus`."
        )
    dealt = iter(gpus or ())
    return [[next(dealt) for _ in range(size)] for size in table.sizes]


def role_gpus(vllm: VllmSettings, count: int) -> set[int]:
    """Those of `count` GPUs that the roles' servers take, and that a plan must leave to them."""
    return {gpu for role in vllm.roles for server in deal_gpus(vllm, role, count) for gpu in server}


def server_options(
    gpus: list[int], table: ServerSettings, model: ModelSettings, trainer_gpus: int
) -> tuple[list[str], dict[str, str]]:
    """The arguments and variables that put a server on these GPUs, or with none on the CPU.

    The trainer has the first `trainer_gpus`. A server on one of those leaves it room.
    """
    if not gpus:
        options = ["--enforce-eager", "--kv-cache-memory-bytes", str(parse_size(model.cache_memory or "2GB"))]
        options.append("--no-enable-chunked-prefill")  # on a CPU, cutting a seeded request ends the server
        return options, {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus]
    shared = min(gpus) < trainer_gpus
    fraction = table.memory_fraction or (_SHARED_GPU_FRACTION if shared else None)
    options = ["--gpu-memory-utilization", str(fraction)] if fraction else []
    return options, {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def local_ranks(processes: int) -> int:
    """How many trainer processes this node has, or will have once `processes` are started."""
    import torch.distributed as dist

    world = dist.get_world_size() if dist.is_initialized() else processes
    return int(os.environ.get("LOCAL_WORLD_SIZE") or world)
