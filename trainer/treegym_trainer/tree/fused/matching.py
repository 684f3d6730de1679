"""Recognising the modules that our kernels can stand in for, by what they compute.

A candidate's own code runs on small random tensors, and its output and gradients are compared with the
kernel's. It runs as a shallow copy with random weights, so the real ones may be sharded or not yet loaded.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import permutations, product
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from treegym_trainer.tree.fused.kernels import ACTIVATIONS, GatedActivation, RmsNorm, Rotary

T = TypeVar("T")


class Norm(NamedTuple):
    eps: float
    offset: int  # Gemma stores its weight minus 1


class GatedMlp(NamedTuple):
    """The names of the three linear layers in `down(activation(gate(x)) * up(x))`."""

    gate: str
    up: str
    down: str
    activation: str


def match_norm(module: nn.Module) -> Norm | None:
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 1 or len(module.state_dict(keep_vars=True)) > 1 or module._buffers:
        return None

    def theirs(x: Tensor, weight: Tensor) -> Any:
        return _copy_with(module, _parameters=module._parameters | {"weight": weight}).forward(x[None])[0]

    def ours(norm: Norm, x: Tensor, weight: Tensor) -> Any:
        return RmsNorm.apply(False, x, weight, *norm, x.dtype)

    numbers = [value for value in vars(module).values() if isinstance(value, float)]
    with _plain_torch() as random:
        # Rows so small that epsilon matters, and so large that a clamp would.
        x = random(4, len(weight)) * torch.tensor([1e-4, 1e-2, 1, 1e4])[:, None]
        candidates = map(Norm._make, product(numbers, (0, 1)))
        return _first_equal(candidates, ours, theirs, x, random(len(weight)))


def match_mlp(module: nn.Module) -> GatedMlp | None:
    names = [name for name, child in module.named_children() if hasattr(child, "in_features")]
    others = [child for name, child in module.named_children() if name not in names]
    if len(names) != 3 or module._parameters or any(child.state_dict() for child in others):
        return None

    def theirs(x: Tensor, weights: Tensor) -> Any:
        layers = {name: partial(torch.matmul, other=w) for name, w in zip(names, weights, strict=True)}
        return _copy_with(module, _modules=module._modules | layers).forward(x[None])[0]

    def ours(mlp: GatedMlp, x: Tensor, weights: Tensor) -> Any:
        gate, up, down = (weights[names.index(name)] for name in mlp[:3])
        return GatedActivation.apply(False, x @ gate, x @ up, mlp.activation) @ down

    with _plain_torch() as random:
        x = random(4, 16) * torch.tensor([0.1, 0.3, 1, 300])[:, None]
        candidates = (GatedMlp._make((*order, kind)) for order in permutations(names) for kind in ACTIVATIONS)
        return _first_equal(candidates, ours, theirs, x, random(3, 16, 16))


@cache
def is_rotary(function: Callable[..., Any]) -> bool:
    """Whether `function(query, key, cos, sin)` is `Rotary`, on tensors of (1, heads, tokens, size)."""
    with _plain_torch() as random:
        cos, sin = random(2, 5, 8)

        def theirs(query: Tensor, key: Tensor) -> Any:
            pair = function(query.transpose(0, 1)[None], key.transpose(0, 1)[None], cos[None], sin[None])
            return [tensor[0].transpose(0, 1) for tensor in pair]

        def ours(_: bool, query: Tensor, key: Tensor) -> Any:
            return Rotary.apply(False, query, key, cos, sin)

        return bool(_first_equal([True], ours, theirs, random(5, 4, 8), random(5, 2, 8)))


def _first_equal(
    candidates: Iterable[T], ours: Callable[..., Any], theirs: Callable[..., Any], *inputs: Tensor
) -> T | None:
    """The first candidate with which `ours` gives the outputs and gradients of `theirs`, in every row."""

    def results(function: Callable[..., Any]) -> list[Tensor]:
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        outputs = tree_leaves(function(*leaves))
        grads = [torch.arange(float(out.numel())).sin().view(out.shape) for out in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]

    def close(found: Tensor, expected: Tensor) -> bool:
        return found.shape == expected.shape and bool(
            ((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all()
        )

    try:
        expected = results(theirs)
    except Exception:  # it is some other kind of module, which may object in any way
        return None
    return next((c for c in candidates if all(map(close, results(partial(ours, c)), expected))), None)


def _copy_with(module: nn.Module, **attributes: object) -> Any:
    duplicate = copy.copy(module)
    vars(duplicate).update(attributes)
    return duplicate


@contextmanager
def _plain_torch() -> Iterator[Callable[..., Tensor]]:
    """fp32 on the CPU with gradients, whatever modes the caller is in. Yields a seeded `randn`."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        yield partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
