"""Running a recurrent or convolutional layer from a given state, with the model's own code.

Linear attention, Mamba and short convolutions share one shape in transformers: a module (the *mixer*) that
holds a `Conv1d`, takes (batch, tokens, width), and reads and writes its state through a cache. `run_mixer`
hands it a cache of its own, which starts from any state and keeps autograd's graph.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# Keys are ("conv" or "recurrent", a number). Each tensor has one row for each sequence of the batch.
State = dict[tuple[str, int], Tensor]

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def find_mixers(model: Any) -> list[nn.Module]:
    """The modules of a causal language model's decoder that hold a convolution over tokens."""

    def convolves(module: nn.Module) -> bool:
        module = getattr(module, "base_layer", module)  # LoRA's wrapper
        return isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1

    mixers, waiting = [], [model.get_decoder()]
    while waiting:
        module = waiting.pop()
        if any(map(convolves, module.children())):
            mixers.append(module)
        else:
            waiting += reversed(list(module.children()))
    return list(dict.fromkeys(mixers))


def run_mixer(
    mixer: nn.Module, hidden: Tensor, state: State | None, in_place: bool = False
) -> tuple[Any, State]:
    """The mixer's output for `hidden`, and its state after the last token. None starts new sequences.

    With a state and just one token, a mixer takes its decoding path. That has no backward pass, and may
    write into `state`. With `in_place` its convolution does too, which is faster.
    The class's `forward` is called, so the instance's may be replaced by the caller.
    """
    states = _Cache(state or {}, in_place)
    output = type(mixer).forward(mixer, hidden, **{_cache_argument(type(mixer).forward): states})
    return output, states.final


@cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    names = signature(forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in names), _CACHE_ARGUMENTS[0])


class _Cache:
    """What a mixer uses of transformers' `Cache`. It serves one call, so the layer's index is ignored."""

    def __init__(self, initial: State, in_place: bool) -> None:
        self._in_place = in_place
        self._initial, self.final = initial, dict(initial)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._initial.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._initial.get(("recurrent", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None
    ) -> Tensor:
        """The convolution's inputs, (batch, channels, tokens), with the earlier ones before them."""
        before = self.get_conv_state(layer_idx, state_idx)
        size = conv_kernel_size or (inputs if before is None else before).shape[-1]
        if before is not None:
            inputs = torch.cat([before, inputs], -1)
        elif inputs.shape[-1] < size:
            inputs = nn.functional.pad(inputs, (size - inputs.shape[-1], 0))
        self.final["conv", state_idx] = inputs[..., -size:].clone()
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.final["recurrent", state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return not self._in_place

    def increase_count(self, layer_idx: int, state_idx: int = 0) -> None:
        pass

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    # Older versions of transformers ask this, and then read `cache.layers[layer_idx]` themselves.
    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self._initial)

    @property
    def layers(self) -> "_Cache":
        return self

    def __getitem__(self, layer_idx: int) -> SimpleNamespace:
        conv, recurrent = (
            {number: tensor for (name, number), tensor in self._initial.items() if name == kind}
            for kind in ("conv", "recurrent")
        )
        return SimpleNamespace(conv_states=conv, recurrent_states=recurrent, record_past=not self._in_place)
