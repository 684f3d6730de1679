"""Covering what the queries of a pass see with rectangles, so that each visible pair lies in exactly one.

The queries that see a run of keys are its subtree: one contiguous range. So all the branches below a shared
prompt meet its keys in one call, and the keys are never copied for them.

           keys  P P P a a b b        block 1: keys P, all queries, causal
    queries   P  1                    block 2: keys a, queries a, causal
              P  1 1                  block 3: keys b, queries b, causal
              P  1 1 1
              a  1 1 1 2              Runs too short to be worth a call are joined
              a  1 1 1 2 2            into a narrow block with a mask.
              b  1 1 1     3
              b  1 1 1     3 3
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from treegym_trainer.tree.layout import changes
from treegym_trainer.tree.visibility import Span, Visibility

MASK_WIDTH = 256
# In query-key pairs: what a call costs, and what merging one of its rows costs.
_CALL_COST = 2048
_ROW_COST = 16


class Block(NamedTuple):
    rows: slice
    columns: slice
    causal: bool
    masked: bool
    kept_mask: Tensor | None = None

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def cost(self) -> int:
        return _CALL_COST + (self.rows.stop - self.rows.start) * (self.width + _ROW_COST)

    def mask(self, seen: Visibility, span: Span | None) -> Tensor | None:
        if self.masked and self.kept_mask is None:
            return seen.tile(self.rows, self.columns, span)
        return self.kept_mask


def plan_blocks(seen: Visibility, span: Span | None, widest: Callable[[int, bool], int]) -> list[Block]:
    blocks: list[Block] = []
    for block in _runs(seen, span, widest):
        if blocks:
            last = blocks[-1]
            rows = slice(min(last.rows.start, block.rows.start), max(last.rows.stop, block.rows.stop))
            both = Block(rows, slice(last.columns.start, block.columns.stop), causal=False, masked=True)
            if both.width <= MASK_WIDTH and both.cost <= last.cost + block.cost:
                blocks[-1] = both
                continue
        blocks.append(block)
    # Tall masks are rebuilt by each layer: kept, they could add up to a square.
    return [
        block._replace(kept_mask=block.mask(seen, span))
        if block.rows.stop - block.rows.start <= 2 * MASK_WIDTH
        else block
        for block in blocks
    ]


def _runs(seen: Visibility, span: Span | None, widest: Callable[[int, bool], int]) -> Iterator[Block]:
    positions = seen.positions
    first = None if span is None else span.first(positions[seen.past :])
    for start, stop in pairwise(changes(seen.ends, np.arange(len(positions)) < seen.past)):
        own, end = start >= seen.past, int(seen.ends[start])
        limited = first is not None and first[max(0, start - seen.past) : end].max() > positions[start]
        width = MASK_WIDTH if limited else widest(stop - start, own)
        for left in range(start, stop, width):
            columns, top = slice(left, min(stop, left + width)), max(0, left - seen.past)
            if first is None or first[top:end].max() <= positions[left]:
                yield Block(slice(top, end), columns, causal=own, masked=False)
            elif len(near := np.flatnonzero(first[top:end] <= positions[columns.stop - 1])):
                rows = slice(top + int(near[0]), top + int(near[-1]) + 1)
                yield Block(rows, columns, causal=False, masked=True)
