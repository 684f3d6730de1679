"""The elementwise steps of a decoder, each as one forward and one backward function of rows.

Compiled, each function is a single pass over memory. Uncompiled, they still take fewer passes and save fewer
tensors than autograd would. They save the same tensors either way, so memory does not depend on a compiler.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import gelu, silu

from treegym_trainer.tree.fused.compiling import Kernel

ACTIVATIONS = ("silu", "gelu_tanh")


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@Kernel
def _norm(x: Tensor, *, weight: Tensor, eps: float, offset: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    x = _wide(x)
    scale = x.square().mean(1, keepdim=True).add_(eps).rsqrt_()
    return (x * scale).mul_(_wide(weight) + offset).to(dtype), scale


@Kernel
def _norm_gradient(
    grad: Tensor, x: Tensor, scale: Tensor, *, weight: Tensor, offset: int
) -> tuple[Tensor, ...]:
    normed, weighted = x * scale, grad * (_wide(weight) + offset)
    along = (weighted * normed).mean(1, keepdim=True)
    to_x = weighted.addcmul_(normed, along, value=-1).mul_(scale)
    # The caller sums the weight's gradient. A compiled sum over the rows would be compiled anew as they grow.
    return to_x.to(x.dtype), normed.mul_(grad).to(grad.dtype)


class RmsNorm(torch.autograd.Function):
    """`x / rms(x) * (weight + offset)` for x of (tokens, width), rounded once, to `dtype`."""

    @staticmethod
    def forward(
        ctx: Any, compiled: bool, x: Tensor, weight: Tensor, eps: float, offset: int, dtype: torch.dtype
    ) -> Tensor:
        out, scale = _norm(compiled, x, weight=weight, eps=eps, offset=offset, dtype=dtype)
        ctx.compiled, ctx.offset = compiled, offset
        ctx.save_for_backward(x, scale, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, weight = ctx.saved_tensors
        to_x, to_weight = _norm_gradient(ctx.compiled, grad, x, scale, weight=weight, offset=ctx.offset)
        return None, to_x, to_weight.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


@Kernel
def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin = (_wide(table)[:, None].unflatten(2, (2, -1)) for table in (cos, sin))
    sin = sin * torch.arange(-1, 2, 2, device=sin.device)[:, None]

    def rotated(x: Tensor) -> Tensor:
        halves = x.unflatten(2, (2, -1))
        return (halves * cos).addcmul_(halves.flip(2), sin).flatten(2).to(x.dtype)

    return rotated(query), rotated(key)


class Rotary(torch.autograd.Function):
    """Turns each pair (x[i], x[i + size / 2]) of (tokens, heads, size) by angles of (tokens, size)."""

    @staticmethod
    def forward(ctx: Any, compiled: bool, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.compiled = compiled
        ctx.save_for_backward(cos, sin)
        return _rotary(compiled, query, key, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_query: Tensor, to_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        back = sin.roll(sin.shape[1] // 2, 1).neg_()
        return None, *_rotary(ctx.compiled, to_query, to_key, cos, back), None, None


def _activate(gate: Tensor, activation: str) -> Tensor:
    return silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")


@Kernel
def _gated_activation(gate: Tensor, up: Tensor, *, activation: str) -> tuple[Tensor, ...]:
    return (_activate(gate, activation).mul_(up),)


@Kernel
def _gated_activation_gradient(
    grad: Tensor, gate: Tensor, up: Tensor, *, activation: str
) -> tuple[Tensor, ...]:
    if activation == "silu":
        to_gate = torch.ops.aten.silu_backward(grad, gate)
    else:
        to_gate = torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")
    return to_gate.mul_(up), _activate(gate, activation).mul_(grad)


class GatedActivation(torch.autograd.Function):
    """`activation(gate) * up`, both (tokens, width). The activation is computed again instead of saved."""

    @staticmethod
    def forward(ctx: Any, compiled: bool, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.compiled, ctx.activation = compiled, activation
        ctx.save_for_backward(gate, up)
        return _gated_activation(compiled, gate, up, activation=activation)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = _gated_activation_gradient(ctx.compiled, grad, *ctx.saved_tensors, activation=ctx.activation)
        return None, *grads, None


@Kernel
def _loss(logits: Tensor) -> tuple[Tensor, ...]:
    logprobs = logits.log_softmax(1).clamp_(min=-1e30)  # a token that is ruled out adds 0, not NaN
    return logprobs, -logprobs.exp().mul_(logprobs).sum(1)


@Kernel
def _loss_gradient(logprobs: Tensor, constant: Tensor, slope: Tensor | None) -> tuple[Tensor, ...]:
    return (logprobs.exp().mul_(constant if slope is None else torch.addcmul(constant, slope, logprobs)),)


class LogProbs(torch.autograd.Function):
    """The log-probability of each label under its row of the logits, and that row's entropy or None.

    It saves one tensor of the logits' size, where autograd's own steps would save and pass on several.
    """

    @staticmethod
    def forward(ctx: Any, compiled: bool, logits: Tensor, row: Tensor, labels: Tensor, entropy: bool) -> Any:
        logprobs, entropies = _loss(compiled, logits) if entropy else (logits.log_softmax(1), None)
        ctx.compiled = compiled
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logprobs, row, labels, entropies)
        return logprobs[row, labels], None if entropies is None else entropies[row]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_chosen: Tensor | None, to_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        logprobs, row, labels, entropies = ctx.saved_tensors
        to_chosen = logprobs.new_zeros(len(row)) if to_chosen is None else to_chosen
        constant, slope = -logprobs.new_zeros(len(logprobs)).index_add_(0, row, to_chosen)[:, None], None
        if to_entropy is not None:
            slope = -logprobs.new_zeros(len(logprobs)).index_add_(0, row, to_entropy)[:, None]
            constant = constant + slope * entropies[:, None]
        (grad,) = _loss_gradient(ctx.compiled, logprobs, constant, slope)
        return None, grad.index_put_((row, labels), to_chosen, accumulate=True), None, None, None


KERNELS = {
    "norm": (_norm, _norm_gradient),
    "rotary": (_rotary,),
    "activation": (_gated_activation, _gated_activation_gradient),
    "loss": (_loss, _loss_gradient),
}
