"""RMS norms in one kernel. Written out as transformers does, they are half of a decoding step's launches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import rms_norm


def fuse_norms(model: nn.Module) -> None:
    """Replace the forward of each RMS norm that a trial shows to be the standard one. Gemma's is not."""
    standard: dict[type, bool] = {}
    for module in model.modules():
        epsilon = getattr(module, "variance_epsilon", None)
        shapes = {name: parameter.ndim for name, parameter in module.named_parameters()}
        if type(module).__name__.endswith("RMSNorm") and epsilon and shapes == {"weight": 1}:
            if type(module) not in standard:
                standard[type(module)] = _is_standard(module, epsilon)
            if standard[type(module)]:
                module.forward = partial(_fused, module, epsilon)


def _is_standard(module: Any, epsilon: float) -> bool:
    weight, hidden = torch.randn(2, len(module.weight), generator=torch.Generator().manual_seed(0))
    hidden = hidden[None] * epsilon**0.5  # so small that the epsilon counts
    own = functional_call(module, {"weight": weight}, (hidden,))
    return torch.allclose(own, rms_norm(hidden, weight.shape, weight, epsilon), atol=1e-5)


def _fused(module: Any, epsilon: float, hidden: Tensor) -> Tensor:
    weight = module.weight
    dtype = torch.promote_types(hidden.dtype, weight.dtype)  # the fused kernel takes only one
    return rms_norm(hidden.to(dtype), weight.shape, weight.to(dtype), epsilon).to(dtype)
