"""The sampler's model: modules and a config of its own, over the trainer's tensors or a copy of them.

So the trainer may switch modes, attention and checkpointing on its model without the sampler noticing.

It rounds where the trainer rounds. Matrices are in the compute dtype. Where the trainer's weights are fp32,
so are the norms and the residual stream, under autocast. A LoRA adapter is applied beside its base, since
merging would copy the base and round small updates away. Logits are fp32.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from treegym_trainer.models.logits import float32_logits
from treegym_trainer.models.weights import base_of, has_adapter, skeleton
from treegym_trainer.sampling.builtin import linears


class Replica:
    """A model to sample from.

    Args:
        weights: A model of transformers, plain or with a LoRA adapter.
        device: Where to compute.
        dtype: The dtype to compute in.
        share: Whether `weights` never change while requests are in flight. Then they are read in place,
            where their dtype and device suit. A LoRA model's frozen base always is.
    """

    def __init__(self, weights: nn.Module, device: torch.device, dtype: torch.dtype, share: bool) -> None:
        self.device, self._dtype, self._share = device, dtype, share
        self.model = skeleton(weights)
        self._copies: set[str] = set()
        self._released = False
        if has_adapter(weights):
            _add_adapter(self.model, weights, merge_when_packed=dtype == torch.float32)
        if dtype != torch.float32:
            _keep_logits_in_float32(self.model)
        if device.type == "cpu":
            linears.speed_up(self.model)
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        self._names = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        self.load(weights)
        if dtype != torch.float32 and any(p.dtype == torch.float32 for p in self.model.parameters()):
            self.model.forward = torch.autocast(device.type, dtype, cache_enabled=False)(self.model.forward)
            if base_of(weights).get_input_embeddings().weight.dtype == torch.float32:
                self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())

    @torch.inference_mode()
    def load(self, weights: nn.Module) -> bool:
        """Read `weights`. Copies are overwritten in place. Returns whether any tensor has a new address."""
        source, adapter = base_of(weights), has_adapter(weights)
        parameters = dict(source.named_parameters(remove_duplicate=False))
        if missing := self._names - parameters.keys():
            raise ValueError(f"the weights lack {min(missing)} and {len(missing) - 1} more")
        moved = False
        placed: dict[int, Tensor] = {}  # a tied tensor comes under each of its names
        for name, tensor in (*parameters.items(), *source.named_buffers(remove_duplicate=False)):
            module, attribute = self._owner(name)
            current = getattr(module, attribute, None)
            if id(tensor) not in placed:
                trained = tensor.requires_grad or ".lora_" in name or ".modules_to_save." in name
                shared = name in parameters and (self._share or (adapter and not trained))
                placed[id(tensor)] = self._place(name, tensor, current, shared)
            if placed[id(tensor)] is not current:
                setattr(module, attribute, placed[id(tensor)])
                moved = True
        self._source, self._released = weights, False
        return moved

    def release(self) -> None:
        """Drop the copies, if they can be made again from weights that stay still."""
        if not self._share:
            return
        copies = {id(getattr(*self._owner(name))) for name in self._copies}
        empty = nn.Parameter(torch.empty(0, device=self.device, dtype=self._dtype), requires_grad=False)
        for name, parameter in list(self.model.named_parameters(remove_duplicate=False)):
            if id(parameter) in copies:
                setattr(*self._owner(name), empty)
                self._released = True

    def restore(self) -> None:
        """Undo `release`, if no `load` has."""
        if self._released:
            self.load(self._source)

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self._modules[owner], attribute

    def _place(self, name: str, source: Tensor, current: Tensor | None, shared: bool) -> Tensor:
        precise = any(
            part in name for part in getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        )
        if name not in self._names:
            dtype = source.dtype
        elif (source.ndim > 1 or isinstance(self._owner(name)[0], nn.Linear)) and not precise:
            dtype = self._dtype
        else:
            dtype = torch.promote_types(source.dtype, self._dtype)
        reusable = current is not None and not current.is_meta and current.shape == source.shape
        if current is not None and reusable and name in self._copies:
            return current.copy_(source)
        detached = source.detach()
        tensor = detached.to(self.device, dtype, copy=not shared)
        if tensor is not detached:
            self._copies.add(name)
        elif current is not None and reusable and current.data_ptr() == tensor.data_ptr():
            return current
        return nn.Parameter(tensor, requires_grad=False) if name in self._names else tensor


def _add_adapter(model: Any, weights: Any, merge_when_packed: bool) -> None:
    """Give the skeleton the same adapter layers, so that its parameters have the trainer's names."""
    from peft import inject_adapter_in_model
    from peft.tuners import lora

    config, adapter = copy.deepcopy(weights.active_peft_config), weights.active_adapter
    config.init_lora_weights = False
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        inject_adapter_in_model(config, model, adapter)
    for layer in model.eval().modules():
        plain = type(layer) is lora.Linear and not layer.lora_variant and not config.lora_bias
        if plain and layer is not model.get_output_embeddings():
            parts = layer.base_layer, layer.lora_A[adapter], layer.lora_B[adapter]
            layer.forward = partial(_adapted, *parts, layer.scaling[adapter])
            if merge_when_packed:
                layer.base_layer.delta = partial(layer.get_delta_weight, adapter)


def _adapted(base: Any, down: nn.Linear, up: nn.Linear, scale: float, input: Tensor) -> Tensor:
    """peft's forward in two kernels beside the base's, and with much less Python."""
    output = base(input)
    if getattr(base, "packed", None) and base.delta:
        return output
    low = linear(input, down.weight).flatten(0, -2)
    output.view(len(low), -1).addmm_(low, up.weight.T, alpha=scale)
    return output


class _Float32Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return float32_logits(input, self.weight, self.bias)


def _keep_logits_in_float32(model: Any) -> None:
    for name, module in model.get_output_embeddings().named_modules():
        if type(module) is nn.Linear and not name.startswith("lora_"):
            module.__class__ = _Float32Head
