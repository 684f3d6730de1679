"""FlexAttention, with a block mask worked out for each pass from the ends of the subtrees.

`create_block_mask` evaluates every pair of tokens. Here only pairs of 128-token blocks are looked at.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from treegym_trainer.tree.backends.copies import made_again
from treegym_trainer.tree.visibility import Rule, Span, Visibility, whole

BLOCK = 128


def _padded(tensor: Tensor) -> Tensor:
    """Whole blocks, and two at least: the compiler would make another kernel for a dimension of one."""
    missing = max(-len(tensor) % BLOCK, 2 * BLOCK - len(tensor))
    return pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing))


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return _padded(whole(pieces)).contiguous()


def plan_mask(seen: Visibility, span: Span | None) -> BlockMask:
    ends, positions = seen.tensors()
    own = positions[seen.past :]
    # Always the same four tensors and no captured number, so that one compiled kernel serves every pass.
    # A padding key ends at 0, so that no query sees it.
    starts = _padded(torch.arange(len(ends), device=seen.device) - seen.past).int()
    firsts = _padded(torch.zeros_like(own) if span is None else span.first(own)).int()
    ends, positions = _padded(ends).int(), _padded(positions).int()

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[key] <= query) & (query < ends[key]) & (positions[key] >= firsts[query])

    (low_start, high_start), (low_end, high_end), (low_position, high_position), (low_first, high_first) = (
        tensor.view(-1, BLOCK).aminmax(dim=1) for tensor in (starts, ends, positions, firsts)
    )
    top = torch.arange(0, len(firsts), BLOCK, device=seen.device)[:, None]
    bottom = top + BLOCK - 1
    some = (low_start <= bottom) & (top < high_end) & (high_position >= low_first[:, None])
    full = (high_start <= top) & (bottom < low_end) & (low_position >= high_first[:, None])
    return BlockMask.from_kv_blocks(
        *_listed(some & ~full), *_listed(full), BLOCK, visible, seq_lengths=(len(firsts), len(ends))
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are set, and their columns first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None].contiguous()


@cache
def _kernel() -> Callable[..., Any]:
    # With `fullgraph`, a failure to compile is an error and not a quiet turn to a square of scores.
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    # Passes differ in having a past and in which inputs need gradients: more variants than the default 8.
    return torch._dynamo.config.patch(recompile_limit=64)(compiled)


@cache
def _soft_cap(cap: float, device: torch.device) -> Callable[..., Tensor]:
    limit = torch.tensor(cap, device=device)
    return lambda score, batch, head, query, key: torch.tanh(score / limit) * limit


def flex(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
) -> Tensor:
    # Were the joined keys saved, each open chunk would hold a copy of all its ancestors'.
    copies = [
        (_joined(part), partial(_joined, [piece.detach() for piece in part])) for part in (keys, values)
    ]
    inputs = [tensor.transpose(0, 1)[None] for tensor in (_padded(query), copies[0][0], copies[1][0])]
    with made_again(*copies):
        out, extra = _kernel()(
            *inputs,
            score_mod=None if rule.softcap is None else _soft_cap(rule.softcap, seen.device),
            block_mask=seen.planned(plan_mask, rule.span),
            scale=rule.scale,
            enable_gqa=True,
            return_aux=AuxRequest(lse=rule.sinks is not None),
        )
    out = out[0, :, : len(query)].transpose(0, 1)
    if rule.sinks is None:
        return out
    kept = torch.sigmoid(extra.lse[0, :, : len(query)].T - rule.sinks)
    return (out * kept[..., None]).to(query.dtype)
