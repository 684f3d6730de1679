"""FlashAttention's variable-length kernel: flash-attn's if it is installed, else torch's own.

Each unbroken chain of the row is one sequence of queries, against a copy of its ancestors' keys followed by
its own. The kernel aligns its causal mask bottom-right, which is then exactly the tree's.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from inspect import signature
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treegym_trainer.models.support import Unsupported
from treegym_trainer.tree.layout import joined
from treegym_trainer.tree.visibility import Rule, Span, Visibility, whole


class Chains(NamedTuple):
    keys: Tensor  # the places of the keys of chain 0, then of chain 1, ...
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


def plan_chains(seen: Visibility, span: Span | None) -> Chains:
    own = seen.positions[seen.past :]
    bounds = [0, *(np.flatnonzero(np.diff(own) != 1) + 1).tolist(), len(own)]
    path = np.arange(int(seen.positions.max()) + 1)  # the key at each position of the current path
    keys = []
    for start, stop in pairwise(bounds):
        depth = int(own[start])
        path[depth : depth + stop - start] = np.arange(start, stop) + seen.past
        keys.append(path[max(0, depth - span.size + 1) if span else 0 : depth + stop - start].copy())
    lengths = [len(chain) for chain in keys]
    return Chains(
        torch.from_numpy(joined(keys)).to(seen.device),
        torch.tensor(bounds, dtype=torch.int32, device=seen.device),
        torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=seen.device),
        int(np.diff(bounds).max()),
        max(lengths),
    )


@cache
def _flash_attn() -> Callable[..., Tensor] | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func


def _kernel(query: Tensor, key: Tensor, value: Tensor, chains: Chains, rule: Rule) -> Any:
    window = (rule.span.size - 1 if rule.span else -1, 0)
    if (varlen := _flash_attn()) is not None:
        options = {"softmax_scale": rule.scale, "window_size": window, "softcap": rule.softcap or 0.0}
        return varlen(query, key, value, *chains[1:], causal=True, **options)
    if rule.softcap is not None:
        raise Unsupported("soft-capped attention needs the flash-attn package")
    from torch.nn.attention.varlen import varlen_attn

    extra: dict[str, Any] = {"enable_gqa": True}
    if "enable_gqa" not in signature(varlen_attn).parameters:  # an older torch
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        extra = {}
    return varlen_attn(query, key, value, *chains[1:], scale=rule.scale, window_size=window, **extra)


def flash(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
) -> Tensor:
    if rule.sinks is not None or (rule.span and not rule.span.sliding):
        raise Unsupported("its kernel has no attention sinks or chunked attention")
    if query.shape[2] != values[0].shape[2]:
        raise Unsupported("its kernel needs keys and values of one size")
    chains: Chains = seen.planned(plan_chains, rule.span)
    key, value = _Gather.apply(chains.keys, *keys), _Gather.apply(chains.keys, *values)
    # The copies can be many times the size of the keys, so the backward pass makes them again.
    recipes = {
        copy.data_ptr(): [piece.detach() for piece in pieces]
        for copy, pieces in ((key, keys), (value, values))
    }
    shape = key.shape

    def pack(tensor: Tensor) -> Tensor | list[Tensor]:
        return recipes.get(tensor.data_ptr(), tensor.detach()) if tensor.shape == shape else tensor.detach()

    def unpack(saved: Tensor | list[Tensor]) -> Tensor:
        return saved if isinstance(saved, Tensor) else whole(saved).index_select(0, chains.keys)

    with nullcontext() if seen.recomputed else torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return _kernel(query.contiguous(), key, value, chains, rule)


class _Gather(torch.autograd.Function):
    """`index_select`, with a gradient summed in fp32: a shared key gets a term from each chain."""

    @staticmethod
    def forward(ctx: Any, index: Tensor, *pieces: Tensor) -> Tensor:
        ctx.index, ctx.lengths = index, [len(piece) for piece in pieces]
        return whole(pieces).index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = grad.new_zeros(sum(ctx.lengths), *grad.shape[1:], dtype=torch.float32)
        return None, *total.index_add_(0, ctx.index, grad.float()).split(ctx.lengths)
