"""Splitting sequences between ranks, so that the busiest rank has as little to do as a cut allows.

Ranks take contiguous ranges of the depth-first order, so each cut repeats one path prefix and no more.
"""

from collections.abc import Sequence

from treegym.errors import UserError
from treegym_trainer.tree.layout import sort_by_prefix
from treegym_trainer.tree.tree import TokenTree

# At about this depth a token's attention costs as much as all the rest of it, in models of 1B to 8B.
_ATTENTION_DEPTH = 16384


def _cost(length: int) -> int:
    return length + length * length // (2 * _ATTENTION_DEPTH)


def split(sequences: Sequence[Sequence[int]], starts: Sequence[int], ranks: int) -> list[list[int]]:
    """For each rank, the indices of its sequences, in rising order. A rank may get none."""
    if ranks < 1:
        raise UserError(f"Cannot split between {ranks} ranks. Give 1 or more.")
    tree = TokenTree(sequences, starts)
    inputs = [s[:-1] if count else s[:0] for s, count in zip(tree.sequences, tree.counts, strict=True)]
    order, shared = sort_by_prefix(inputs)

    def fill(limit: int) -> list[list[int]]:
        parts: list[list[int]] = [[]]
        load = 0
        for index, common in zip(order, shared, strict=True):
            alone = _cost(len(inputs[index]))
            load += alone - _cost(common)
            if load > limit:
                parts.append([])
                load = alone
            parts[-1].append(index)
        return parts

    costs = [_cost(len(sequence)) for sequence in inputs]
    low, high = max(costs, default=0), sum(costs)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= ranks else (middle + 1, high)
    parts = fill(low)
    return [sorted(part) for part in parts] + [[] for _ in range(ranks - len(parts))]
