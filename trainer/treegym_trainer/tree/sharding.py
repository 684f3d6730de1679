"""FSDP2: every rank makes the same collective calls in the same order, whatever its own tree holds.

Each decoder layer is gathered and reduced in every pass. The rest (embeddings, last norm, output layer)
stays gathered for a whole walk and is reduced once, because ranks use the output layer unequally often.
For a model that is not sharded, the functions that the runner calls here do nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treegym_trainer.models.loading import replace_parameters
from treegym_trainer.tree.backbone import Backbone
from treegym_trainer.tree.probe import probe

T = TypeVar("T")


def shard(model: nn.Module, compute_dtype: torch.dtype | None = None, device: str | None = None) -> None:
    """Shard `model` in place over all ranks. Gradients are then *summed* over the ranks.

    Call it after adding LoRA, and before making the optimiser and the `TreeRunner`.

    Args:
        model: A causal language model of transformers, the same on every rank.
        compute_dtype: What the weights are gathered in. By default their own dtype.
        device: With "cuda", a model that is still on the CPU moves to this rank's GPU one layer at a time.

    Example:
        >>> shard(model, torch.bfloat16, "cuda")
        >>> runner = TreeRunner(model, compute_dtype=torch.bfloat16)
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    backbone = Backbone(model)
    probe(backbone)  # while the weights are whole; the runner finds the result cached
    mesh = init_device_mesh(torch.device(device or backbone.device).type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*reversed(backbone.layers), model]:
        sharded = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not model)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    sharded.set_reshard_after_backward(False, recurse=False)


def shard_from_host(
    model: nn.Module,
    compute_dtype: torch.dtype | None,
    device: torch.device,
    dtype_of: Callable[[Tensor], torch.dtype],
) -> None:
    """`shard` a model in host memory, copying only this rank's rows of each parameter, in `dtype_of` it."""
    probe(Backbone(model))  # on the meta device it could not run
    whole = dict(model.named_parameters())
    buffers = dict(model.named_buffers(remove_duplicate=False))
    replace_parameters(model, lambda p: torch.empty(p.shape, dtype=dtype_of(p), device="meta"))
    shard(model, compute_dtype, device.type)
    model.to_empty(device=device)
    with torch.no_grad():
        for name, buffer in model.named_buffers(remove_duplicate=False):
            buffer.copy_(buffers[name])
        shards: dict[str, Any] = dict(model.named_parameters())
        for name, parameter in shards.items():
            own, start = parameter.to_local(), first_row(parameter, dist.get_rank())
            own.copy_(whole[name][start : start + len(own)])


def first_row(sharded: Any, rank: int) -> int:
    """Where a rank's shard of an FSDP2 parameter begins. The last shards may be short or empty."""
    return rank * -(-sharded.shape[0] // sharded.device_mesh.size())


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "set_requires_gradient_sync")


def rank(model: nn.Module) -> int:
    return dist.get_rank() if is_sharded(model) else 0


def gather(model: nn.Module, value: T) -> list[T]:
    """Each rank's `value`."""
    if not is_sharded(model):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def before_backward(model: Any, head: nn.Module | None, last: bool) -> None:
    if not is_sharded(model):
        return
    model.set_requires_gradient_sync(last, recurse=False)
    # Only parameters with a gradient are reduced, and a pass may not have used the output layer.
    for parameter in head.parameters() if head is not None else ():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


@contextmanager
def step(model: Any) -> Iterator[None]:
    """One walk. Afterwards the model shows its shards again, as the optimiser and checkpoints expect."""
    try:
        yield
    finally:
        if is_sharded(model):
            model.reshard()
