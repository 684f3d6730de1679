"""The sampler's model: modules and a config of its own, over the trainer's tensors or a copy of them.

So the trainer may switch modes, attention and checkpointing on its model without the sampler noticing.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from treegym_trainer.sampling.base import Weights
from treegym_trainer.sampling.weights import named_tensors, skeleton

_FEW_ROWS = 96
_MOST_PACKED_BYTES = 4 << 30


class Replica:
    def __init__(self, weights: nn.Module, device: torch.device, dtype: torch.dtype, share: bool) -> None:
        self._device, self._dtype, self._share = device, dtype, share
        self.model = skeleton(weights)
        named = dict(self.model.named_parameters(remove_duplicate=False))
        uses = Counter(map(id, named.values()))
        self._names = set(named)
        self._tied = {name for name, parameter in named.items() if uses[id(parameter)] > 1}
        self._linears: list[Any] = [module for module in self.model.modules() if type(module) is nn.Linear]
        if device.type != "cpu":
            self._linears = []
        for module in self._linears:
            module.__class__ = CpuLinear
        self.load(weights)

    def load(self, weights: Weights) -> None:
        missing = set(self._names)
        tied: dict[int, tuple[Tensor, Tensor]] = {}
        for name, source in named_tensors(weights):
            owner, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(owner)
            if name not in self._names:
                setattr(module, attribute, source.to(self._device, copy=True))
                continue
            missing.discard(name)
            if source.data_ptr() in tied:
                tensor = tied[source.data_ptr()][1]
            else:
                tensor = source.to(self._device, self._dtype, copy=not self._share)
            if name in self._tied:
                tied[source.data_ptr()] = source, tensor
            setattr(module, attribute, nn.Parameter(tensor, requires_grad=False))
        if missing:
            raise ValueError(f"the weights lack {min(missing)} and {len(missing) - 1} more")
        self.unpack()

    def pack(self) -> None:
        """Keep a second copy of the matrices in the layout of oneDNN's kernels, if that is small."""
        able = self._dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        size = sum(module.weight.nbytes for module in self._linears)
        if torch.backends.mkldnn.is_available() and able and size <= _MOST_PACKED_BYTES:
            for module in self._linears:
                module.packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, 32)

    def unpack(self) -> None:
        for module in self._linears:
            module.packed = None


class CpuLinear(nn.Linear):
    """With few rows, a CPU spends much of a matrix product rearranging the weights. This avoids that."""

    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            return torch.ops.mkldnn._linear_pointwise(input, self.packed, self.bias, "none", [], "")
        rows = input.numel() // self.in_features
        if not 1 < rows <= _FEW_ROWS or input.dtype != torch.float32:
            return super().forward(input)
        output = (self.weight @ input.reshape(rows, -1).T).T.contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)
