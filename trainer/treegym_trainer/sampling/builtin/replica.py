"""The sampler's model: modules and a config of its own, over the trainer's tensors or a copy of them.

So the trainer may switch modes, attention and checkpointing on its model without the sampler noticing.
"""

from collections import Counter

import torch
from torch import Tensor, nn

from treegym_trainer.models.weights import named_tensors, skeleton
from treegym_trainer.sampling.builtin import linears


class Replica:
    def __init__(self, weights: nn.Module, device: torch.device, dtype: torch.dtype, share: bool) -> None:
        self._device, self._dtype, self._share = device, dtype, share
        self.model = skeleton(weights)
        named = dict(self.model.named_parameters(remove_duplicate=False))
        uses = Counter(map(id, named.values()))
        self._names = set(named)
        self._tied = {name for name, parameter in named.items() if uses[id(parameter)] > 1}
        if device.type == "cpu":
            linears.speed_up(self.model)
        self.load(weights)

    def load(self, weights: nn.Module) -> None:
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
        linears.unpack(self.model)
