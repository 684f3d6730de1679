"""The back end that runs everywhere: one fused call for each block, merged exactly by log-sum-exp."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treegym_trainer.tree.backends.blocks import Block, plan_blocks
from treegym_trainer.tree.backends.kernels import Inputs, Matmul, fastest
from treegym_trainer.tree.visibility import Rule, Visibility, whole


def sdpa(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
) -> Tensor:
    kernel = fastest(query, values[0], rule.softcap)
    return _Merged.apply(kernel, seen, rule, rule.sinks, query, *keys, *values)


def matmul(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
) -> Tensor:
    """The same with no fused kernel: the last resort."""
    return _Merged.apply(Matmul(), seen, rule, rule.sinks, query, *keys, *values)


def _grouped(tensor: Tensor, key_heads: int) -> Tensor:
    """A view of (tokens, heads, ...) as (key heads, query heads for each, tokens, ...)."""
    return tensor.unflatten(1, (key_heads, -1)).movedim(0, 2)


def _blocks(
    kernel: Matmul, seen: Visibility, rule: Rule, query: Tensor, pieces: Sequence[Tensor]
) -> Iterator[tuple[Block, Inputs]]:
    half, key_heads = len(pieces) // 2, pieces[0].shape[1]
    query = _grouped(query.contiguous(), key_heads)
    key, value = (
        _grouped(whole(part).contiguous(), key_heads).expand(-1, query.shape[1], -1, -1)
        for part in (pieces[:half], pieces[half:])
    )
    for block in seen.planned(plan_blocks, rule.span, kernel.width):
        tensors = query[:, :, block.rows], key[:, :, block.columns], value[:, :, block.columns]
        yield block, Inputs(*tensors, block.mask(seen, rule.span), block.causal, rule.scale, rule.softcap)


class _Merged(torch.autograd.Function):
    """Saves the keys and values in the pieces they came in, so a chunk holds no copy of its ancestors."""

    @staticmethod
    def forward(
        ctx: Any,
        kernel: Matmul,
        seen: Visibility,
        rule: Rule,
        sinks: Tensor | None,
        query: Tensor,
        *pieces: Tensor,
    ) -> Tensor:
        exact, key_heads = torch.promote_types(query.dtype, torch.float32), pieces[0].shape[1]
        out = query.new_zeros(*query.shape[:2], pieces[-1].shape[2], dtype=exact)
        lse = query.new_full(query.shape[:2], -torch.inf, dtype=exact)
        untouched = 0  # rows from here on hold nothing to merge with
        if sinks is not None:
            lse[:], untouched = sinks, len(query)
        outs, lses = _grouped(out, key_heads), _grouped(lse, key_heads)
        for block, inputs in _blocks(kernel, seen, rule, query, pieces):
            part, part_lse = kernel.forward(inputs)
            if block.rows.start >= untouched:
                outs[:, :, block.rows], lses[:, :, block.rows] = part, part_lse
            else:
                total = torch.logaddexp(lses[:, :, block.rows], part_lse)
                outs[:, :, block.rows].lerp_(part.to(exact), (part_lse - total).exp_()[..., None])
                lses[:, :, block.rows] = total
            untouched = max(untouched, block.rows.stop)
        out = out.to(query.dtype)
        ctx.how = kernel, seen, rule
        ctx.save_for_backward(sinks, out, lse, query, *pieces)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel, seen, rule = ctx.how
        sinks, out, lse, query, *pieces = ctx.saved_tensors
        key_heads, lengths = pieces[0].shape[1], [len(piece) for piece in pieces[: len(pieces) // 2]]
        to_query, to_key, to_value = (
            lse.new_zeros(length, *like.shape[1:])
            for length, like in ((len(query), query), (sum(lengths), pieces[0]), (sum(lengths), pieces[-1]))
        )
        merged = [_grouped(tensor, key_heads) for tensor in (grad.contiguous(), out, lse)]
        with torch.autocast(query.device.type, enabled=False):
            for block, inputs in _blocks(kernel, seen, rule, query, pieces):
                parts = kernel.backward(inputs, *(tensor[:, :, block.rows] for tensor in merged))
                _grouped(to_query[block.rows], key_heads).add_(parts[0])
                to_key[block.columns].add_(parts[1].sum(1, dtype=lse.dtype).transpose(0, 1))
                to_value[block.columns].add_(parts[2].sum(1, dtype=lse.dtype).transpose(0, 1))
        to_sinks = None
        if sinks is not None:
            to_sinks = -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum(0)
        return None, None, None, to_sinks, to_query, *to_key.split(lengths), *to_value.split(lengths)
