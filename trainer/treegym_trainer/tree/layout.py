"""A prefix tree laid out in one row, depth first, so that every subtree is a contiguous range.

    sequences     tree            index     0 1 2 3 4 5
    a b c d       a─b─┬─c─d       tokens    a b c d e f
    a b e             └─e         positions 0 1 2 3 2 0
    f             f               ends      5 5 4 4 5 6

Token k is token q or one of its ancestors exactly when `k <= q < ends[k]`. Larger subtrees come first, so
a path from the root is made of few contiguous ranges: at most log2 of the tree's size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def joined(parts: Sequence[Ints]) -> Ints:
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


def changes(*columns: NDArray[np.generic]) -> list[int]:
    """The bounds of the ranges in which every column is constant, from 0 to the columns' length."""
    differs = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return [0, *(np.flatnonzero(differs) + 1).tolist(), len(columns[0])] if len(columns[0]) else [0]


def sort_by_prefix(sequences: Sequence[Ints]) -> tuple[list[int], list[int]]:
    """An order that keeps shared prefixes together, and how much each sequence shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared = [0] * min(1, len(order))
    for left, right in pairwise(sequences[index] for index in order):
        length = min(len(left), len(right))
        differs = left[:length] != right[:length]
        shared.append(int(differs.argmax()) if differs.any() else length)
    return order, shared


@dataclass(eq=False, slots=True)
class _Edge:
    """Positions `start` to `stop` of `sequence`, with no branch among them."""

    sequence: Ints
    start: int
    stop: int
    parent: "_Edge | None"
    children: list["_Edge"] = field(default_factory=list)
    size: int = 0
    index: int = 0


class Layout:
    def __init__(self, sequences: Sequence[Ints]) -> None:
        root, self._last = _radix_tree(sequences)
        edges = _depth_first(root)
        self.tokens = joined([edge.sequence[edge.start : edge.stop] for edge in edges])
        lengths = [edge.stop - edge.start for edge in edges]
        offsets = np.array([edge.index - edge.start for edge in edges], np.int64)
        self.positions = np.arange(len(self.tokens)) - offsets.repeat(lengths)
        self.ends = np.array([edge.index + edge.size for edge in edges], np.int64).repeat(lengths)

    def __len__(self) -> int:
        return len(self.tokens)

    def path(self, sequence: int, start: int) -> Ints:
        """Where the tokens of a sequence lie in the row, from position `start` on."""
        parts = []
        edge: _Edge | None = self._last[sequence]
        while edge is not None and edge.stop > start:
            parts.append(np.arange(max(start, edge.start), edge.stop) + (edge.index - edge.start))
            edge = edge.parent
        return joined(parts[::-1])


def _radix_tree(sequences: Sequence[Ints]) -> tuple[_Edge, dict[int, _Edge]]:
    """The root, and the edge in which each sequence ends."""
    root = _Edge(joined([]), 0, 0, None)
    path, last = [root], {}
    for index, shared in zip(*sort_by_prefix(sequences), strict=True):
        while len(path) > 1 and path[-1].start >= shared:
            path.pop()
        if (lower := path[-1]).stop > shared:
            # The old edge stays the lower half, because earlier sequences end in it.
            upper = _Edge(lower.sequence, lower.start, shared, path[-2], [lower])
            lower.start, lower.parent = shared, upper
            path[-2].children[-1] = path[-1] = upper
        if len(sequences[index]) > shared:
            edge = _Edge(sequences[index], shared, len(sequences[index]), path[-1])
            path[-1].children.append(edge)
            path.append(edge)
        last[index] = path[-1]
    return root, last


def _depth_first(root: _Edge) -> list[_Edge]:
    """The edges in the order of the row, each with its subtree's size and its place filled in."""
    parents_first = [root]
    for edge in parents_first:
        parents_first.extend(edge.children)
    for edge in reversed(parents_first):
        edge.size = edge.stop - edge.start + sum(child.size for child in edge.children)
    ordered, waiting, index = [], [root], 0
    while waiting:
        edge = waiting.pop()
        edge.index = index
        index += edge.stop - edge.start
        ordered.append(edge)
        waiting.extend(sorted(edge.children, key=lambda child: child.size))
    return ordered
