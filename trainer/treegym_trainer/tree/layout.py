"""A prefix tree laid out in one row, depth first, so that every subtree is a contiguous range.

    sequences     tree            index     0 1 2 3 4 5
    a b c d       a─b─┬─c─d       tokens    a b c d e f
    a b e             └─e         positions 0 1 2 3 2 0
    f             f               ends      5 5 4 4 5 6

Token k is token q or one of its ancestors exactly when `k <= q < ends[k]`. Larger subtrees come first, so
a path from the root is made of few contiguous ranges: at most log2 of the tree's size.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treegym_trainer.tree.radix import Edge, RadixTree
from treegym_trainer.tree.radix import Ints as Ints
from treegym_trainer.tree.radix import joined as joined


def changes(*columns: NDArray[np.generic]) -> list[int]:
    """The bounds of the ranges in which every column is constant, from 0 to the columns' length."""
    differs = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return [0, *(np.flatnonzero(differs) + 1).tolist(), len(columns[0])] if len(columns[0]) else [0]


class Layout:
    def __init__(self, sequences: Iterable[Any]) -> None:
        radix = RadixTree(sequences)
        sizes = _subtree_sizes(radix)
        self._last = radix.last
        self._index: dict[Edge, int] = {}  # where each edge begins in the row
        waiting, index = [radix.root], 0
        while waiting:
            edge = waiting.pop()
            self._index[edge] = index
            index += edge.stop - edge.start
            waiting += sorted(edge.children.values(), key=lambda child: (sizes[child], child.data))
        places = self._index.items()
        lengths = [edge.stop - edge.start for edge in self._index]
        self.tokens = joined([edge.ids for edge in self._index])
        offsets = np.array([index - edge.start for edge, index in places], np.int64)
        self.positions = np.arange(len(self.tokens)) - offsets.repeat(lengths)
        self.ends = np.array([index + sizes[edge] for edge, index in places], np.int64).repeat(lengths)

    def __len__(self) -> int:
        return len(self.tokens)

    def path(self, sequence: int, start: int) -> Ints:
        """Where the tokens of a sequence lie in the row, from position `start` on."""
        return joined(
            [
                np.arange(max(start, edge.start), edge.stop) + (self._index[edge] - edge.start)
                for edge in self._last[sequence].since(start)
            ]
        )


def _subtree_sizes(radix: RadixTree) -> dict[Edge, int]:
    sizes: dict[Edge, int] = {}
    for edge in reversed(list(radix.edges())):
        sizes[edge] = edge.stop - edge.start + sum(sizes[child] for child in edge.children.values())
    return sizes
