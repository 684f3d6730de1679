"""Reading a trainer's weights as a plain model's: by their usual names, with any LoRA adapter added in."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from treegym.errors import UserError

_SAVED_WHOLE = ".modules_to_save."


def has_adapter(weights: torch.nn.Module) -> bool:
    return hasattr(weights, "get_base_model")


def base_of(model: Any) -> Any:
    return model.get_base_model() if has_adapter(model) else model


def adapts_tied_weights(model: Any) -> bool:
    """Whether an adapter is on a layer that shares its weight with another, such as a tied output layer."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    layers = (module.base_layer for module in model.modules() if hasattr(module, "base_layer"))
    return any(owners[id(p)] > 1 for layer in layers for p in layer.parameters(recurse=False))


def merge_adapter(model: Any) -> Any:
    """The plain model that computes the same. An adapter on one of two tied layers unties them."""
    if adapts_tied_weights(model):
        seen = set()
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter in seen:
                    setattr(module, name, copy.deepcopy(parameter))
                seen.add(parameter)
        config = base_of(model).config
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def skeleton(model: Any) -> Any:
    """The plain model's modules, with a config of their own and no tensors."""
    config = copy.deepcopy(base_of(model).config)
    config._attn_implementation = None
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).eval()


def named_tensors(weights: torch.nn.Module, adapted: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers. A tied tensor comes under each of its names; only adapted ones are copies."""
    model = base_of(weights)
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if ".lora_" in name or ".original_module." in name:
            continue
        tensor = tensor.detach()
        owner, _, attribute = name.rpartition(".")
        while owner.endswith(".base_layer"):
            owner = owner.removesuffix(".base_layer")
            if adapted:
                tensor = _adapted(model.get_submodule(owner), attribute, tensor)
        owner, _, saved = owner.partition(_SAVED_WHOLE)
        inner = saved.split(".")[1:]  # past the adapter's name
        yield ".".join(filter(None, [owner, *inner, attribute])), tensor


def _adapted(layer: Any, attribute: str, tensor: Tensor) -> Tensor:
    if attribute != getattr(layer, "parameter_name", "weight") or layer.merged:
        return tensor
    if layer.lora_variant or any(layer.lora_bias.values()):
        raise UserError("The sampler takes plain LoRA adapters only: switch off DoRA and LoRA biases.")
    with torch.no_grad():
        for adapter in layer.active_adapters:
            if adapter in layer.r:
                tensor = tensor + layer.get_delta_weight(adapter)
    return tensor
