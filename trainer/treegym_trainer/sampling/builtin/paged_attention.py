"""Paged attention as one torch operator: a Triton kernel on a GPU, and plain torch elsewhere.

A page holds one token, so prefixes are shared to the token and nothing is ever copied.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def plain_attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    lanes: Tensor,
    positions: Tensor,
    starts: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Causal attention of each row to the cached keys of its sequence, its own included.

    Args:
        query: [rows, heads, key size].
        cache: [slots, key heads, key size + value size].
        table: [lanes, positions], the slot of each position of each sequence.
        lanes: [rows], each row's sequence.
        positions: [rows], each row's position in it.
        starts: [tiles + 1], which cuts the rows into tiles: consecutive positions of one sequence.
        longest: The most rows in a tile.
        window: How many positions a row sees, or None for all.
        scale: The factor of the scores.
        softcap: The bound of the scores, or None.
        sinks: [heads], the score of a key with no value, or None.

    Returns:
        [rows, heads, value size], in the query's dtype.
    """
    size, groups = query.shape[2], cache.shape[1]
    outputs = []
    for start, stop in pairwise(starts.tolist()):
        own = positions[start:stop, None]
        keys = torch.arange(int(own[-1]) + 1, device=query.device)
        visible = (keys <= own) & (keys > own - window) if window else keys <= own
        entries = cache[table[lanes[start], : len(keys)]].float()
        scores = torch.einsum(
            "qgrd,kgd->grqk", query[start:stop].float().unflatten(1, (groups, -1)), entries[..., :size]
        )
        scores = torch.tanh(scores * (scale / softcap)) * softcap if softcap else scores * scale
        scores = scores.masked_fill(~visible, -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = weights * torch.sigmoid(scores.logsumexp(-1, True) - sinks.view(groups, -1, 1, 1))
        outputs.append(torch.einsum("grqk,kgd->qgrd", weights, entries[..., size:]).flatten(1, 2))
    return torch.cat(outputs).to(query.dtype).contiguous()


paged_attention = torch.library.custom_op("treegym::paged_attention", plain_attention, mutates_args=())


@paged_attention.register_kernel("cuda")
def _on_gpu(*arguments: Any) -> Tensor:
    from treegym_trainer.sampling.builtin.paged_kernel import triton_attention

    return triton_attention(*arguments)


@paged_attention.register_fake
def _shape(query: Tensor, cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], cache.shape[2] - query.shape[2])
