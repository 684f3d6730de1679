"""Letting a kernel take a copy of the keys without keeping it for the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Dropped(NamedTuple):
    make: Callable[[], Tensor]
    shape: torch.Size
    stride: tuple[int, ...]


@contextmanager
def made_again(*copies: tuple[Tensor, Callable[[], Tensor]]) -> Iterator[None]:
    """Within this, autograd saves a copy's function in place of the copy, and calls it in the backward pass.

    Args:
        copies: Contiguous tensors, each with a function that makes an equal one.
    """
    makers = {copy.data_ptr(): make for copy, make in copies}
    # Only the innermost hooks run, so all other tensors are handed on to activation checkpointing's, if any.
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    outer_pack, outer_unpack = outer or (Tensor.detach, lambda tensor: tensor)

    def pack(tensor: Tensor) -> Any:
        make = makers.get(tensor.data_ptr())
        return outer_pack(tensor) if make is None else _Dropped(make, tensor.shape, tensor.stride())

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, _Dropped):
            return saved.make().as_strided(saved.shape, saved.stride)
        return outer_unpack(saved)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
