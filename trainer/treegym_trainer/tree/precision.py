"""One half-precision copy of the weights for a whole walk, however many chunks are open.

Autocast alone shares its copy only for a whole trainable weight. It casts a frozen weight, or one expert's
slice, again at each use, and every open chunk would keep its own copy for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treegym_trainer.tree.backbone import Backbone, Change


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would now take `tensor`."""
    lowered = torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if lowered else tensor.dtype


def lowered_weights(backbone: Backbone) -> list[Change]:
    """Changes that replace the decoder's fp32 matrices by copies in autocast's dtype, if autocast is on.

    Gradients still go to the fp32 weights. Embeddings need no copy, and the output layer makes its own.
    """
    if not torch.is_autocast_enabled(backbone.device.type):
        return []
    inner, dtype = backbone.inner, torch.get_autocast_dtype(backbone.device.type)
    ends = {*backbone.head.modules(), *inner.get_input_embeddings().modules()}
    kept_in_fp32 = getattr(inner, "_keep_in_fp32_modules_strict", None) or ()
    changes: list[Change] = []
    for path, module in inner.get_decoder().named_modules():
        # A mixer's own weights are decays, and causal-conv1d wants a filter in the dtype of its bias.
        if module in ends or module in backbone.mixers or isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        copies = {
            name: _Lower.apply(weight, dtype)
            for name, weight in module.named_parameters(recurse=False)
            if weight.dim() > 1
            and weight.dtype == torch.float32
            and not any(part in f"{path}.{name}" for part in kept_in_fp32)
        }
        if copies:
            changes.append((module, "_parameters", module._parameters | copies))
    return changes


class _Lower(torch.autograd.Function):
    """A cast whose gradient is added straight to `.grad`, where autograd would first make an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.weight = weight
        return weight.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        if ctx.weight.grad is None:
            return grad, None
        ctx.weight.grad.add_(grad)
        return None, None
