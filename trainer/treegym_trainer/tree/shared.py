"""What a chunk leaves for the chunks below it, and the gradient that they leave on it."""

import torch
from torch import Tensor


class Shared:
    """A layer's keys, values or state, cut from the graph so that later passes go backward on their own."""

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self.grad: Tensor | None = None

    def read(self, rows: slice) -> Tensor:
        piece = self.source.detach()[rows]
        if self.source.requires_grad:
            piece.requires_grad_().register_post_accumulate_grad_hook(lambda leaf: self._add(rows, leaf))
        return piece

    def _add(self, rows: slice, leaf: Tensor) -> None:
        if self.grad is None:  # in full precision, for it may be the sum of thousands of passes
            self.grad = torch.zeros_like(self.source, dtype=torch.promote_types(leaf.dtype, torch.float32))
        assert leaf.grad is not None
        self.grad[rows] += leaf.grad
        leaf.grad = None
