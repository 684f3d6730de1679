"""From hidden states to log-probabilities, a few rows at a time: the logits are never all held at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from treegym_trainer.tree.layout import Ints

# Logits in one piece: enough rows for an efficient matrix product, and little beside the activations.
_CPU_LOGITS = 2**23
_GPU_LOGITS = 2**28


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
    most = max(1, (_CPU_LOGITS if device.type == "cpu" else _GPU_LOGITS) // vocabulary)
    number = -(-count // most)
    for start, stop in ((i * count // number, (i + 1) * count // number) for i in range(number)):
        part = slice(*np.searchsorted(row, [start, stop]))
        columns = np.stack([index[part], row[part] - start, labels[part]])
        yield Piece(slice(start, stop), *torch.from_numpy(columns).to(device))


def score(
    logits: Tensor, row: Tensor, labels: Tensor, temperature: float, entropy: bool
) -> tuple[Tensor, Any]:
    """The log-probability of each label under its row of `logits`, and that row's entropy or None."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    row, labels = row.to(logits.device), labels.to(logits.device)
    return _Score.apply(logits if temperature == 1 else logits / temperature, row, labels, entropy)


class _Score(torch.autograd.Function):
    """Saves one tensor of the logits' size, where autograd's own steps would save and pass on several."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, row: Tensor, labels: Tensor, entropy: bool) -> tuple[Tensor, Any]:
        logprobs = logits.log_softmax(1)
        chosen, entropies = logprobs[row, labels], None
        if entropy:
            logprobs.clamp_(min=-1e30)  # a token that is ruled out adds 0, not NaN
            entropies = -logprobs.exp().mul_(logprobs).sum(1)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logprobs, row, labels, entropies)
        return chosen, None if entropies is None else entropies[row]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, to_chosen: Tensor | None, to_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        logprobs, row, labels, entropies = ctx.saved_tensors
        to_chosen = logprobs.new_zeros(len(row)) if to_chosen is None else to_chosen
        factor = -logprobs.new_zeros(len(logprobs)).index_add_(0, row, to_chosen)[:, None]
        if to_entropy is not None:
            weight = -logprobs.new_zeros(len(logprobs)).index_add_(0, row, to_entropy)[:, None]
            factor = torch.addcmul(factor + weight * entropies[:, None], weight, logprobs)
        grad = logprobs.exp().mul_(factor)
        return grad.index_put_((row, labels), to_chosen, accumulate=True), None, None, None


class Projection:
    """The output layer for one walk. Where it can, its backward pass adds straight to the weight's `.grad`.

    Autograd would make a temporary of the weight's size for each piece, and that is the largest in the model.
    """

    def __init__(self, head: Any) -> None:
        self._head = head
        self._plain = type(head) is nn.Linear and not (head._forward_hooks or head._forward_pre_hooks)
        self._working: Tensor | None = None  # the weight in the precision of the arithmetic

    def __call__(self, hidden: Tensor) -> Tensor:
        head, device = self._head, hidden.device.type
        if not (self._plain and head.weight.is_leaf):
            return head(hidden)
        if self._working is None:
            dtype = (
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
            )
            self._working = head.weight.detach().to(dtype)
        logits = _Project.apply(hidden.to(self._working.dtype), head.weight, self._working)
        return logits if head.bias is None else logits + head.bias


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, working: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(hidden, working)
        return linear(hidden, working)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (hidden, working), weight = ctx.saved_tensors, ctx.weight
        if weight.requires_grad:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if weight.dtype == grad.dtype:
                weight.grad.addmm_(grad.T, hidden)
            else:
                for total, part in zip(weight.grad.chunk(16), grad.T.chunk(16), strict=True):
                    total.add_(part @ hidden)
        return grad @ working if ctx.needs_input_grad[0] else None, None, None
