"""From hidden states to log-probabilities, a few rows at a time: the logits are never all held at once."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treegym_trainer.models.logits import float32_logits
from treegym_trainer.tree.backbone import swapped
from treegym_trainer.tree.fused.kernels import LogProbs
from treegym_trainer.tree.layout import Ints
from treegym_trainer.tree.precision import compute_dtype

# Logits in one piece: enough rows for an efficient matrix product, and little beside the activations.
CPU_LOGITS = 2**23
GPU_LOGITS = 2**28


class Finish(NamedTuple):
    """What a model does to its output layer's result: `cap * tanh(scale * x / cap)`, or just `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class Piece(NamedTuple):
    """Some trained tokens. Several may be predicted by one row, whose logits are then computed once."""

    rows: slice  # of the pass's hidden states
    places: Tensor  # each token's place in the flat order
    row: Tensor  # each token's row, counted within the piece
    labels: Tensor


def pieces(index: Ints, row: Ints, labels: Ints, vocabulary: int, device: torch.device) -> Iterator[Piece]:
    """Even pieces of the tokens at `index`, whose rows `row` count up from 0 with no gap."""
    count = int(row[-1]) + 1 if len(row) else 0
    most = max(1, (CPU_LOGITS if device.type == "cpu" else GPU_LOGITS) // vocabulary)
    number = -(-count // most)
    for start, stop in ((i * count // number, (i + 1) * count // number) for i in range(number)):
        part = slice(*np.searchsorted(row, [start, stop]))
        columns = np.stack([index[part], row[part] - start, labels[part]])
        yield Piece(slice(start, stop), *torch.from_numpy(columns).to(device))


def score(
    logits: Tensor, row: Tensor, labels: Tensor, temperature: float, entropy: bool, compiled: bool = False
) -> tuple[Tensor, Any]:
    """The log-probability of each label under its row of `logits`, and that row's entropy or None."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    row, labels = row.to(logits.device), labels.to(logits.device)
    return LogProbs.apply(
        compiled, logits if temperature == 1 else logits / temperature, row, labels, entropy
    )


class OutputLayer:
    """The output layer for one walk. It gives fp32 logits from at most one half-precision copy of its weight.

    With `accumulate`, the backward pass adds straight to the weight's `.grad`. Autograd would make a
    temporary of the weight's size for each piece, and that is the largest in the model.
    """

    def __init__(self, head: Any, accumulate: bool) -> None:
        self._head, self._accumulate = head, accumulate
        self._copies: dict[nn.Module, Tensor] = {}
        # An adapter wraps the linear layer in a module of its own.
        modules = head.modules() if isinstance(head, nn.Module) else ()
        self._linears = [m for m in modules if type(m) is nn.Linear and "forward" not in vars(m)]

    def __call__(self, hidden: Tensor) -> Tensor:
        with self.installed():
            return self._head(hidden)

    def installed(self) -> AbstractContextManager[None]:
        """Have the model's own calls of its output layer come here."""
        return swapped(*((layer, "forward", partial(self._linear, layer)) for layer in self._linears))

    def _linear(self, layer: nn.Linear, hidden: Tensor) -> Tensor:
        weight, dtype = layer.weight, compute_dtype(layer.weight)
        if weight.dtype != dtype and layer not in self._copies:
            self._copies[layer] = weight.detach().to(dtype)
        working, accumulate = self._copies.get(layer, weight), self._accumulate and weight.is_leaf
        logits = _Project.apply(hidden.flatten(0, -2).to(dtype), weight, working.detach(), accumulate)
        logits = logits.view(*hidden.shape[:-1], -1)
        return logits if layer.bias is None else logits + layer.bias


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, working: Tensor, accumulate: bool) -> Tensor:
        ctx.weight, ctx.accumulate = weight, accumulate
        ctx.save_for_backward(hidden, working)
        return float32_logits(hidden, working).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, working), weight = ctx.saved_tensors, ctx.weight
        grad, to_weight = grad.to(working.dtype), None
        if ctx.needs_input_grad[1] and not ctx.accumulate:
            to_weight = grad.T @ hidden
        elif ctx.needs_input_grad[1]:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if weight.grad.dtype == grad.dtype:
                weight.grad.addmm_(grad.T, hidden)
            else:
                for total, part in zip(weight.grad.chunk(16), grad.T.chunk(16), strict=True):
                    total.add_(part @ hidden)
        return grad @ working if ctx.needs_input_grad[0] else None, to_weight, None, None
