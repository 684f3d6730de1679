"""Whether sequences can share a prefix's keys and values in a model, as far as its structure shows.

The trainer and the built-in sampler both ask here first, and then compare their own output with the model's.
Such a comparison is short, so it would miss what is checked here: a fault that shows only in long sequences,
or a freshly initialised layer that adds less than rounding does and then grows.
"""

import math
from typing import Any

from treegym_trainer.models.mixers import find_mixers


class Unsupported(Exception):
    """Something that a fast path cannot compute exactly. The message completes "because ..."."""


def check_prefix_sharing(model: Any, with_states: bool = False) -> None:
    """Raise `Unsupported` unless tokens affect each other only through attention that can be replaced.

    Args:
        model: A causal language model of transformers, without peft's wrapper. Its weights are not read.
        with_states: Whether the caller also carries the states of the layers that `find_mixers` gives.
    """
    if is_recurrent(model) and not with_states:
        raise Unsupported("it has recurrent or convolutional layers")
    if is_recurrent(model) and not find_mixers(model):
        raise Unsupported("its recurrent layers are of a kind whose state cannot be read")
    if not model._can_set_attn_implementation():
        raise Unsupported("it does not use transformers' attention interface")
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        raise Unsupported("it scales queries by their place in the row and not by their position")


def is_recurrent(model: Any) -> bool:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return "linear_attention" in kinds or bool(find_mixers(model))


def longest_shareable(model: Any) -> float:
    """The length beyond which rotary frequencies, and so a prefix's keys, depend on the whole sequence.

    It is `math.inf` for most models, and finite with dynamic RoPE or LongRoPE.
    """
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = parameters.get("rope_type") or ""
        if "dynamic" in kind:
            limits.append(config.max_position_embeddings - 1)
        elif kind == "longrope" or "long_mscale" in parameters:
            limits.append(parameters["original_max_position_embeddings"])
    return min(limits)
