"""The start-up check: a back end's output and gradients against plain attention, one path at a time."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treegym_trainer.tree.layout import Layout
from treegym_trainer.tree.visibility import Backend, Rule, Span, Visibility


class LayerKind(NamedTuple):
    """All that a kernel can tell about a layer."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    span: Span | None = None
    softcap: float | None = None
    sinks: bool = False


def plain_attention(query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
    """Causal attention over one sequence, as the textbook has it."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * rule.scale
    if rule.softcap is not None:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    places = torch.arange(len(key), device=key.device)
    hidden = places > places[:, None]
    if rule.span is not None:
        hidden |= places < rule.span.first(places[:, None])
    scores = scores.masked_fill(hidden, -torch.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


def difference(
    backend: Backend, kind: LayerKind, layout: Layout, start: int, device: torch.device, dtype: torch.dtype
) -> float:
    """The largest relative error of the output and the gradients, for the tokens from `start` on."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    size = len(layout)
    shapes = [(kind.heads, kind.key_size), (kind.key_heads, kind.key_size), (kind.key_heads, kind.value_size)]
    inputs = [random(size, *shape) for shape in shapes] + [random(kind.heads)] * kind.sinks
    grad = random(size - start, kind.heads, kind.value_size)

    def rule(tensors: list[Tensor]) -> Rule:
        return Rule(0.8 * kind.key_size**-0.5, kind.span, kind.softcap, tensors[3] if kind.sinks else None)

    exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = torch.zeros(size, kind.heads, kind.value_size, dtype=torch.float64, device="cpu")
    for leaf in np.flatnonzero(layout.ends == np.arange(size) + 1):
        path = np.flatnonzero(layout.ends[: leaf + 1] > leaf)
        expected[path] = plain_attention(exact[0][path], exact[1][path], exact[2][path], rule(exact))
    wanted = [expected[start:], *torch.autograd.grad(expected[start:], exact, grad.double())]

    ours = [tensor.to(device).requires_grad_() for tensor in inputs]
    past = np.flatnonzero(layout.ends[:start] > start)
    keys = np.concatenate([past, np.arange(start, size)])
    seen = Visibility(len(past), layout.ends[keys] - start, layout.positions[keys], device)
    key, value = ([tensor[past], tensor[start:]] for tensor in ours[1:3])
    out = backend(ours[0][start:], key, value, seen, rule(ours))
    found = [out, *torch.autograd.grad(out, ours, grad.to(device))]
    errors = [(a.cpu() - b).norm() / b.norm().clamp(min=1) for a, b in zip(found, wanted, strict=True)]
    return torch.stack(errors).max().item()


@cache
def mismatch(backend: Backend, kind: LayerKind, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with `backend` on a small tree that has a past, long and short branches and two roots."""
    # The limits are brought down to where they bite on so small a tree.
    kind = kind._replace(span=kind.span and Span(37, kind.span.sliding), softcap=kind.softcap and 2.0)
    trunk = np.arange(150)
    branches = [(150, 0), (90, 70), (90, 3), (20, 2), (20, 1), (0, 9)]
    layout = Layout([np.concatenate([trunk[:at], np.full(length, 200 + length)]) for at, length in branches])
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        error = difference(backend, kind, layout, 30, device, dtype)
    # A GPU may round fp32 products to TF32. A wrong mask is off by far more than either bound.
    limit = 0.03 if dtype.itemsize < 4 else 3e-3 if device.type == "cuda" else 1e-4
    return None if error <= limit else f"it differs from plain attention by {error:.1e} on a small tree"
