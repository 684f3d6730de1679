"""The sizes of a model's recurrent and convolutional layers, from running one of each kind with no data."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from treegym_trainer.models.mixers import find_mixers, run_mixer
from treegym_trainer.tree.backbone import swapped
from treegym_trainer.tree.recurrent_kernels import references

_TOKENS = 256  # whole blocks, for every kernel


class MixerSize(NamedTuple):
    state: int
    """The bytes of one sequence's state."""
    saved: int
    """The bytes that transformers' PyTorch code saves of one token for the backward pass."""


def mixer_sizes(model: Any, width: int) -> dict[int, list[MixerSize]]:
    """For a model on the meta device, each mixer's size by the item size of the dtype that it computes in."""
    mixers = find_mixers(model)
    kinds = {_kind(mixer): mixer for mixer in mixers}
    sizes = {}
    for dtype in (torch.bfloat16, torch.float32) if mixers else ():
        try:
            with swapped(*references(mixers)), torch.inference_mode(False), torch.enable_grad():
                found = {kind: _measure(mixer, width, dtype) for kind, mixer in kinds.items()}
        except (TypeError, AttributeError, RuntimeError):  # it takes no state, and is planned as attention
            return {}
        sizes[dtype.itemsize] = [found[_kind(mixer)] for mixer in mixers]
    return sizes


def _kind(mixer: nn.Module) -> tuple[object, ...]:
    return type(mixer), *(parameter.shape for parameter in mixer.parameters())


def _measure(mixer: nn.Module, width: int, dtype: torch.dtype) -> MixerSize:
    mixer = copy.deepcopy(mixer).to(dtype).eval()
    saved: dict[torch.UntypedStorage, int] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    hidden = torch.empty(1, _TOKENS, width, dtype=dtype, device="meta", requires_grad=True)
    with saved_tensors_hooks(note, lambda _: hidden):
        _, state = run_mixer(mixer, hidden, None)
    for parameter in mixer.parameters():
        saved.pop(parameter.untyped_storage(), None)
    return MixerSize(sum(part.nbytes for part in state.values()), sum(saved.values()) // _TOKENS)
