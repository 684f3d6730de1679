"""Splitting sequences between ranks, so that the busiest rank has as little to do as a cut allows.

Ranks take contiguous ranges of the depth-first order, so each cut repeats one path prefix and no more.
"""

from collections import defaultdict
from collections.abc import Sequence

from treegym.errors import UserError
from treegym_trainer.tree.radix import Edge
from treegym_trainer.tree.tree import TokenTree

# At about this depth a token's attention costs as much as all the rest of it, in models of 1B to 8B.
_ATTENTION_DEPTH = 16384


def _cost(length: int) -> int:
    return length + length * length // (2 * _ATTENTION_DEPTH)


def split(sequences: Sequence[Sequence[int]], starts: Sequence[int], ranks: int) -> list[list[int]]:
    """For each rank, the indices of its sequences, in rising order. A rank may get none.

    Args:
        sequences, starts: As for `TokenTree`.
        ranks: How many processes share the work.

    Example:
        >>> split([[1, 2, 3], [7, 8, 9], [1, 2, 4]], [1, 1, 1], ranks=2)
        [[0, 2], [1]]
    """
    return split_tree(TokenTree(sequences, starts), ranks)


def split_tree(tree: TokenTree, ranks: int) -> list[list[int]]:
    if ranks < 1:
        raise UserError(f"Cannot split between {ranks} ranks. Give 1 or more.")
    inputs = _inputs(tree)

    def fill(limit: int) -> list[list[int]]:
        parts: list[list[int]] = [[]]
        load = 0
        for index, length, common in inputs:
            alone = _cost(length)
            load += alone - _cost(common)
            if load > limit:
                parts.append([])
                load = alone
            parts[-1].append(index)
        return parts

    costs = [_cost(length) for _, length, _ in inputs]
    low, high = max(costs, default=0), sum(costs)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= ranks else (middle + 1, high)
    parts = fill(low)
    return [sorted(part) for part in parts] + [[] for _ in range(ranks - len(parts))]


def _inputs(tree: TokenTree) -> list[tuple[int, int, int]]:
    """Depth first: each sequence's index, its input length, and how much the one before shares."""
    inputs = [(index, 0, 0) for index, count in enumerate(tree.counts) if not count]
    ending: defaultdict[Edge, list[int]] = defaultdict(list)
    for index, edge in enumerate(tree.radix.last):
        if tree.counts[index]:
            ending[edge].append(index)
    common = 0
    for edge in tree.radix.edges():
        common = min(common, edge.start)
        for index in ending.get(edge, ()):
            inputs.append((index, edge.stop - 1, common))
            common = edge.stop - 1
    return inputs
