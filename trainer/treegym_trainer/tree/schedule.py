"""Cutting a tree into chunks, and the order in which they are opened (forward) and closed (backward).

A chunk is a contiguous range of the depth-first row. It stays open until every chunk that attends to it is
closed, so the open chunks are those on one path from the root. Schedules that are padded together open and
close in the same order, which is what ranks that share collective calls need.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from treegym_trainer.tree.layout import Ints


class Chunk(NamedTuple):
    start: int
    stop: int
    reach: int  # where the descendants of its tokens end

    @property
    def is_leaf(self) -> bool:
        return self.reach == self.stop


class Step(NamedTuple):
    """Open a chunk, or close the one opened last. With no chunk, it is padding for FSDP."""

    opens: bool
    chunk: Chunk | None


def plan_chunks(ends: Ints, budget: int) -> list[Chunk]:
    """Chunks of at most `budget` tokens. Together the open ones keep to it too, if the paths are short."""
    chunks: list[Chunk] = []
    held: list[Chunk] = []
    start = 0
    while start < len(ends):
        held = [chunk for chunk in held if chunk.reach > start]
        room = max(budget - sum(chunk.stop - chunk.start for chunk in held), (budget + 1) // 2)
        stop = start
        while stop < len(ends) and ends[stop] - start <= room:
            stop = int(ends[stop])
        if stop == start:
            stop = _trunk_stop(ends, start, room, budget)
        chunks.append(Chunk(start, stop, int(ends[start:stop].max())))
        held.append(chunks[-1])
        start = stop
    return chunks


def _trunk_stop(ends: Ints, start: int, room: int, budget: int) -> int:
    """Where to cut a subtree that does not fit: at the first branch that does, but never into a sliver."""
    limit = min(start + budget, int(ends[start]))
    places = np.arange(start + max(1, budget // 8), limit)
    fits = places[(ends[places] != ends[places - 1]) & (ends[places] - places <= room)]
    return int(fits[0]) if len(fits) else limit


def schedules(plans: Sequence[Sequence[Chunk]]) -> list[list[Step]]:
    """The steps of each rank's plan, padded so that all ranks open together and close together.

    No rank holds more tokens than the fullest would alone.
    """
    most = max(map(_most_held, plans), default=0)
    steps: list[list[Step]] = [[] for _ in plans]
    waiting = [list(reversed(plan)) for plan in plans]
    stack: list[list[Chunk | None]] = []
    while stack or any(waiting):
        tops = stack[-1] if stack else [None] * len(plans)
        needed = [
            bool(queue) and (not stack or (top is not None and queue[-1].start < top.reach))
            for top, queue in zip(tops, waiting, strict=True)
        ]
        if opens := any(needed):
            # A rank that waits to close may slip in a leaf: that fills the slot and never deepens the stack.
            rooms = [most - _tokens(level[rank] for level in stack) for rank in range(len(plans))]
            chunks = [
                queue.pop() if need or (queue and queue[-1].is_leaf and _tokens(queue[-1:]) <= room) else None
                for need, queue, room in zip(needed, waiting, rooms, strict=True)
            ]
            stack.append(chunks)
        else:
            chunks = stack.pop()
        for own, chunk in zip(steps, chunks, strict=True):
            own.append(Step(opens, chunk))
    return steps


def _most_held(plan: Sequence[Chunk]) -> int:
    held: list[Chunk] = []
    most = 0
    for chunk in plan:
        held = [*(earlier for earlier in held if earlier.reach > chunk.start), chunk]
        most = max(most, _tokens(held))
    return most


def _tokens(chunks: Iterable[Chunk | None]) -> int:
    return sum(chunk.stop - chunk.start for chunk in chunks if chunk)
