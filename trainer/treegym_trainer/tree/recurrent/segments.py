"""Planning the calls of a recurrent layer on one chunk of a tree.

A *segment* is a run of tokens with no branch in it. It starts from its parent's final state, so the tree is
run level by level, and the segments of a level go in batches:

- Leaves are padded on the right, for nothing reads their final state. They all wait until the end.
- Other segments cannot be padded. A batch runs as many tokens as its shortest has, and each of the longer
  ones *carries* the rest to its children, which run those tokens before their own.
- A very short segment carries all its tokens. One of a single token must: it would take the decoding path.

Padding and carrying waste work, so a batch may waste only what one more call would cost.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from treegym_trainer.tree.layout import Ints, changes, joined

T = TypeVar("T")


class Start(NamedTuple):
    """Where a segment starts: from a row of some source's states, and then the carried tokens."""

    source: int  # counts the imported states and then the batches; -1 for a new sequence
    row: int
    carried: Ints


class Batch(NamedTuple):
    tokens: Ints  # (rows, length): places among the inputs
    states: list[tuple[int, list[int]]]  # sources and their rows, in order; empty for new sequences


class Plan(NamedTuple):
    """A layer's inputs are the chunk's own tokens, then those carried by each imported state."""

    imports: list[int]  # the positions of the ancestors whose states come from earlier chunks
    batches: list[Batch]
    outputs: Ints  # for each of the chunk's tokens, its place among all the batches' tokens
    exports: dict[int, Start]  # by position, for the tokens that have children in later chunks


@dataclass(eq=False)
class _Segment:
    tokens: Ints
    end: int  # of its subtree
    children: list["_Segment"] = field(default_factory=list)
    exported: bool = False

    def waste(self, carried: int) -> float:
        """How many tokens are run once too often if it carries so many. Later chunks may have any number."""
        return carried and (math.inf if self.exported else carried * (len(self.children) - 1))


def plan_segments(ends: Ints, positions: Ints, carried: Mapping[int, int], call_cost: int) -> Plan:
    """Plan one chunk.

    Args:
        ends: Where each token's subtree ends, counted from the chunk's start. It may be beyond the chunk.
        positions: Each token's position in its sequences.
        carried: For each position that earlier chunks export, how many tokens its state carries.
        call_cost: How many tokens take as long as one more call of the layer.
    """
    roots = _forest(ends)
    imports = sorted({int(positions[root.tokens[0]]) - 1 for root in roots} - {-1})
    starts, inputs = {-1: Start(-1, 0, joined([]))}, len(ends)
    for source, position in enumerate(imports):
        nothing_run = carried[position] > position
        starts[position] = Start(
            -1 if nothing_run else source, 0, np.arange(inputs, inputs + carried[position])
        )
        inputs += carried[position]

    # Here a `Start` carries a segment's own tokens too: it is all that a row of a batch must run.
    ready: list[tuple[_Segment, Start]] = []
    leaves: list[Start] = []
    batches: list[Batch] = []
    exports: dict[int, Start] = {}

    def add(segment: _Segment, start: Start) -> None:
        run = start._replace(carried=np.concatenate([start.carried, segment.tokens]))
        if segment.children or segment.exported:
            ready.append((segment, run))
        else:
            leaves.append(run)

    def finish(segment: _Segment, start: Start) -> None:
        if segment.exported:
            exports[int(positions[segment.tokens[-1]])] = start
        if len(start.carried) and not segment.children:
            leaves.append(start)  # no child in this chunk gives the carried token's output
        for child in segment.children:
            add(child, start)

    for root in roots:
        add(root, starts[int(positions[root.tokens[0]]) - 1])
    while ready:
        level, spare = [], float(call_cost)
        while ready:
            segment, run = ready.pop()
            if len(run.carried) == 1 or segment.waste(len(run.carried)) <= spare:
                spare -= min(spare, segment.waste(len(run.carried)))
                finish(segment, run)
            else:
                level.append((segment, run))
        level.sort(key=lambda pair: (pair[1].source < 0, len(pair[1].carried)))
        for group in _groups(level, _carrying_waste, call_cost):
            length = len(group[0][1].carried)
            group.sort(key=lambda pair: pair[1].source)
            batches.append(_batch([run for _, run in group], length))
            for row, (segment, run) in enumerate(group):
                finish(segment, Start(len(imports) + len(batches) - 1, row, run.carried[length:]))
    leaves.sort(key=lambda run: (run.source < 0, -len(run.carried)))
    for runs in _groups(leaves, _padding_waste, call_cost):
        batches.append(_batch(sorted(runs, key=lambda run: run.source), max(2, len(runs[0].carried))))
    # Padding repeats a row's last token, so a token's first place is one where it was really run.
    _, outputs = np.unique(joined([batch.tokens.ravel() for batch in batches]), return_index=True)
    return Plan(imports, batches, outputs[: len(ends)], exports)


def _forest(ends: Ints) -> list[_Segment]:
    """The segments whose parents are not in the chunk, each with its descendants."""
    roots: list[_Segment] = []
    path: list[_Segment] = []
    for start, stop in pairwise(changes(ends)):
        while path and path[-1].end <= start:
            path.pop()
        segment = _Segment(np.arange(start, stop), int(ends[start]))
        (path[-1].children if path else roots).append(segment)
        path.append(segment)
    for segment in path:
        last_child_end = segment.children[-1].end if segment.children else 0
        segment.exported = segment.end > max(len(ends), last_child_end)
    return roots


def _carrying_waste(first: tuple[_Segment, Start], other: tuple[_Segment, Start]) -> float:
    if (first[1].source < 0) != (other[1].source < 0):
        return math.inf
    return other[0].waste(len(other[1].carried) - len(first[1].carried))


def _padding_waste(first: Start, other: Start) -> float:
    return math.inf if (first.source < 0) != (other.source < 0) else len(first.carried) - len(other.carried)


def _groups(items: list[T], waste: Callable[[T, T], float], allowed: int) -> Iterator[list[T]]:
    """Runs of `items` whose waste, each against the run's first, adds up to no more than `allowed`."""
    group: list[T] = []
    total = 0.0
    for item in items:
        total += waste(group[0], item) if group else 0
        if total > allowed:
            yield group
            group, total = [], 0
        group.append(item)
    if group:
        yield group


def _batch(runs: list[Start], length: int) -> Batch:
    states: dict[int, list[int]] = {}
    for run in runs:
        if run.source >= 0:
            states.setdefault(run.source, []).append(run.row)
    tokens = np.stack([run.carried.take(np.arange(length), mode="clip") for run in runs])
    return Batch(tokens, list(states.items()))
