"""FlashAttention's variable-length kernel: flash-attn's if it is installed, else torch's own.

Each unbroken chain of the row is one sequence of queries, against a copy of its ancestors' keys followed by
its own. The kernel aligns its causal mask bottom-right, which is then exactly the tree's.

In a bushy tree those copies add up to many times the keys. So the chains go through the kernel in batches of
bounded size, and the backward pass makes each batch's copy again.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treegym_trainer.models.support import Unsupported
from treegym_trainer.tree.backends.copies import made_again
from treegym_trainer.tree.layout import Ints, changes, joined
from treegym_trainer.tree.visibility import Rule, Span, Visibility, whole

MOST_KEYS = 2**16  # copied for one call, unless a single chain has more


class Chains(NamedTuple):
    """The chains of one call. Their keys are stored as contiguous runs, of which a path has only a few."""

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    queries: int
    keys: int
    shifts: Tensor  # from each run's place in the copy to its place among the pass's keys
    lengths: Tensor

    def places(self) -> Tensor:
        """The places of the keys of chain 0, then of chain 1, ..."""
        shifts = self.shifts.repeat_interleave(self.lengths, output_size=self.keys)
        return shifts.add_(torch.arange(self.keys, device=shifts.device))


def plan_chains(seen: Visibility, span: Span | None) -> list[Chains]:
    own = seen.positions[seen.past :]
    bounds = [0, *(np.flatnonzero(np.diff(own) != 1) + 1).tolist(), len(own)]
    path = np.arange(int(seen.positions.max()) + 1)  # the key at each position of the current path
    calls: list[Chains] = []
    batch: list[tuple[int, Ints]] = []
    copied = 0
    for start, stop in pairwise(bounds):
        depth = int(own[start])
        path[depth : depth + stop - start] = np.arange(start, stop) + seen.past
        keys = path[max(0, depth - span.size + 1) if span else 0 : depth + stop - start].copy()
        if batch and copied + len(keys) > MOST_KEYS:
            calls.append(_one_call(batch, seen.device))
            batch, copied = [], 0
        batch.append((stop - start, keys))
        copied += len(keys)
    return [*calls, _one_call(batch, seen.device)]


def _one_call(batch: list[tuple[int, Ints]], device: torch.device) -> Chains:
    queries, keys = [count for count, _ in batch], [len(places) for _, places in batch]
    shifts = joined([places for _, places in batch]) - np.arange(sum(keys))
    runs = changes(shifts)
    return Chains(
        torch.tensor(np.cumsum([0, *queries]), dtype=torch.int32, device=device),
        torch.tensor(np.cumsum([0, *keys]), dtype=torch.int32, device=device),
        max(queries),
        max(keys),
        sum(queries),
        sum(keys),
        torch.tensor(shifts[runs[:-1]], device=device),
        torch.tensor(np.diff(runs), device=device),
    )


@cache
def _flash_attn() -> Callable[..., Tensor] | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func


@cache
def _takes_groups(varlen_attn: Callable[..., Any]) -> bool:
    return "enable_gqa" in signature(varlen_attn).parameters


def _kernel(rule: Rule) -> tuple[Callable[..., Any], bool]:
    """The kernel, and whether it takes fewer key heads than query heads. torch 2.11's does not."""
    window = (rule.span.size - 1 if rule.span else -1, 0)
    if (varlen := _flash_attn()) is not None:
        options = {"softmax_scale": rule.scale, "window_size": window, "softcap": rule.softcap or 0.0}
        return partial(varlen, causal=True, **options), True
    if rule.softcap is not None:
        raise Unsupported("soft-capped attention needs the flash-attn package")
    from torch.nn.attention.varlen import varlen_attn

    kernel = partial(varlen_attn, scale=rule.scale, window_size=window)
    return (partial(kernel, enable_gqa=True), True) if _takes_groups(varlen_attn) else (kernel, False)


def flash(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
) -> Tensor:
    if rule.sinks is not None or (rule.span and not rule.span.sliding):
        raise Unsupported("its kernel has no attention sinks or chunked attention")
    if query.shape[2] != values[0].shape[2]:
        raise Unsupported("its kernel needs keys and values of one size")
    kernel, grouped = _kernel(rule)
    repeats = 1 if grouped else query.shape[1] // keys[0].shape[1]
    sources = [(_Total.apply(*pieces), [piece.detach() for piece in pieces]) for pieces in (keys, values)]

    def attend(queries: Tensor, chains: Chains) -> Tensor:
        makers = [(total, partial(_gather, pieces, chains, repeats)) for total, pieces in sources]
        key, value = copies = [(_Copy.apply(total, make, chains), make) for total, make in makers]
        with made_again(*copies):
            return kernel(queries, key[0], value[0], *chains[:4])

    calls: list[Chains] = seen.planned(plan_chains, rule.span)
    parts = query.contiguous().split([chains.queries for chains in calls])
    return whole(list(map(attend, parts, calls)))


def _gather(pieces: Sequence[Tensor], chains: Chains, repeats: int) -> Tensor:
    copy = whole(pieces).index_select(0, chains.places())
    return copy if repeats == 1 else copy[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2).contiguous()


class _Total(torch.autograd.Function):
    """An fp32 placeholder for the joined pieces that takes no memory. The copies' gradients meet in it."""

    @staticmethod
    def forward(ctx: Any, *pieces: Tensor) -> Tensor:
        ctx.lengths = [len(piece) for piece in pieces]
        return pieces[0].new_zeros((), dtype=torch.float32).expand(sum(ctx.lengths), *pieces[0].shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.split(ctx.lengths)


class _Copy(torch.autograd.Function):
    """The result of `make`, with its gradient summed in fp32: a shared key gets a term from each chain."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, make: Callable[[], Tensor], chains: Chains) -> Tensor:
        ctx.shape, ctx.chains = total.shape, chains
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        by_key_head = grad.unflatten(1, (ctx.shape[1], -1)).sum(2, dtype=torch.float32)
        return by_key_head.new_zeros(ctx.shape).index_add_(0, ctx.chains.places(), by_key_head), None, None
