"""The token budget of a `TreeRunner` that was given none. `treegym train` takes its own from the planner."""

import torch

from treegym_trainer.tree.backbone import Backbone

_FEWEST, _MOST = 2048, 32768  # a CPU is at full speed by the first, and a GPU gains nothing beyond the second


def default_budget(backbone: Backbone, dtype: torch.dtype) -> int:
    device = backbone.device
    if device.type != "cuda":
        return _FEWEST
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return budget_within(torch.cuda.mem_get_info(device)[0] + cached, backbone, dtype)


def budget_within(free: int, backbone: Backbone, dtype: torch.dtype) -> int:
    """Activations get half of what is left of `free` bytes after gradients, Adam and the weights' copy."""
    for parameter in backbone.model.parameters():
        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        free -= 3 * local.nbytes if parameter.requires_grad else 0
        free -= local.numel() * dtype.itemsize if parameter.dtype != dtype else 0
    width, depth = backbone.inner.get_input_embeddings().weight.shape[1], max(1, len(backbone.layers))
    numbers_per_token = width * (5 * depth + 32 if backbone.checkpointing else 24 * depth)
    return min(_MOST, max(_FEWEST, free // (2 * numbers_per_token * dtype.itemsize) // 1024 * 1024))
