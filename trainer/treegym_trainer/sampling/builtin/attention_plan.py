"""Which queries meet which cached keys in one forward pass. Every query meets each of its ancestors once.

Keys that several runs have in common form a part of their own, read once for all of them. Parts of like
shape are padded into batches, and a query's results from its parts are merged by log-sum-exp.

    system prompt ─┬─ task A ─┬─ reply 1       parts: (queries 1-3, system prompt), (queries 1-2, task A),
                   │          └─ reply 2              (1, reply 1), (2, reply 2), (3, task B + reply 3)
                   └─ task B ─── reply 3
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

TILE = 128
"""The most queries in a part, which bounds masks and scores."""
_WORTH_SHARING = 192  # keys that need not be read again, to pay for one more part
_BATCH_KEYS = 2048  # a batch's gathered keys and values should stay in the processor's cache
_BATCH_PAIRS = 1 << 16
_SLACK = 256  # padded query-key pairs that cost less than one more batch


class Run(NamedTuple):
    """Consecutive new tokens of one sequence."""

    rows: range
    """Their places in the forward pass."""
    path: np.ndarray
    """The slots of the sequence, from its start to the last of them."""
    lane: int = 0
    """The sequence's number among those that are running."""
    source: int = 0
    """The row of the recurrent state before these tokens, in a model that has one."""
    target: int = 0
    """The row for the state after them."""


@dataclass(frozen=True)
class Part:
    rows: np.ndarray
    slots: np.ndarray
    start: int
    """The position of the first key."""


@dataclass(frozen=True)
class Batch:
    rows: np.ndarray  # [parts, queries]
    slots: np.ndarray  # [parts, keys]
    visible: np.ndarray | None  # [parts, queries, keys]; None if all are


def plan(
    runs: list[Run], positions: np.ndarray, window: int | None, spread: int = 1
) -> tuple[list[Batch], np.ndarray]:
    """The batches, and for each row its places among their flattened queries: [rows, most parts], padded
    with -1. `spread` multiplies the size of a batch, for devices that like few large kernels."""
    parts = _split(runs)
    if window:
        parts = [trimmed for part in parts if (trimmed := _trim(part, positions, window))]
    batches, offset = [], 0
    places = np.full((len(positions), len(parts)), -1)
    filled = np.zeros(len(positions), np.int64)
    for group in _grouped(parts, spread):
        batches.append(_pad(group, positions, window))
        for part in group:
            places[part.rows, filled[part.rows]] = np.arange(offset, offset + len(part.rows))
            filled[part.rows] += 1
            offset += batches[-1].rows.shape[1]
    return batches, np.ascontiguousarray(places[:, : filled.max()])


def _split(runs: list[Run]) -> list[Part]:
    tiles = []
    for run in runs:
        before = len(run.path) - len(run.rows)
        for start in range(0, len(run.rows), TILE):
            own = run.rows[start : start + TILE]
            tiles.append(Run(own, run.path[: before + start + len(own)]))
    tiles.sort(key=lambda tile: tile.path.tobytes())  # puts every subtree's runs side by side
    common = [_shareable(*pair) for pair in pairwise(tiles)]
    parts = []
    pending = [(0, len(tiles), 0)]
    while pending:
        low, high, start = pending.pop()
        path = tiles[low].path
        if high - low == 1:
            parts.append(Part(np.array(tiles[low].rows), path[start:], start))
            continue
        end = min(common[low : high - 1])
        if (end - start) * (high - low - 1) >= _WORTH_SHARING and end - start > 8:
            rows = np.array([row for tile in tiles[low:high] for row in tile.rows])
            parts += [Part(rows[i : i + TILE], path[start:end], start) for i in range(0, len(rows), TILE)]
            start = end
        cuts = [low, *(i + 1 for i in range(low, high - 1) if common[i] == end), high]
        pending += [(a, b, start) for a, b in pairwise(cuts)]
    return parts


def _shareable(a: Run, b: Run) -> int:
    """How many leading keys both runs have, short of either's own tokens, so that they need no mask."""
    limit = min(len(a.path) - len(a.rows), len(b.path) - len(b.rows))
    differs = np.flatnonzero(a.path[:limit] != b.path[:limit])
    return int(differs[0]) if len(differs) else limit


def _trim(part: Part, positions: np.ndarray, window: int) -> Part | None:
    skip = max(0, int(positions[part.rows].min()) - window + 1 - part.start)
    return Part(part.rows, part.slots[skip:], part.start + skip) if skip < len(part.slots) else None


def _grouped(parts: list[Part], spread: int) -> list[list[Part]]:
    groups: list[list[Part]] = []
    queries = keys = pairs = 0
    for part in sorted(parts, key=lambda part: (-len(part.rows).bit_length(), -len(part.slots))):
        own = len(part.rows) * len(part.slots)
        count = len(groups[-1]) + 1 if groups else 0
        queries, keys, pairs = max(queries, len(part.rows)), max(keys, len(part.slots)), pairs + own
        padded = count * queries * keys
        fits = count * keys <= _BATCH_KEYS * spread and padded <= _BATCH_PAIRS * spread
        if count and fits and padded <= 1.25 * pairs + _SLACK * spread:
            groups[-1].append(part)
        else:
            groups.append([part])
            queries, keys, pairs = len(part.rows), len(part.slots), own
    return groups


def _pad(parts: list[Part], positions: np.ndarray, window: int | None) -> Batch:
    lengths = np.array([len(part.slots) for part in parts])
    rows = np.empty((len(parts), max(len(part.rows) for part in parts)), np.int64)
    slots = np.empty((len(parts), lengths.max()), np.int64)
    for index, part in enumerate(parts):
        # Padding repeats real entries: an unwritten slot may hold NaN, which no mask would hide.
        rows[index], slots[index] = part.rows[-1], part.slots[-1]
        rows[index, : len(part.rows)], slots[index, : len(part.slots)] = part.rows, part.slots
    own = positions[rows] - np.array([part.start for part in parts])[:, None]  # as an index into the keys
    last = np.minimum(own, lengths[:, None] - 1)
    first = own - window + 1 if window else np.zeros_like(own)
    if last.min() == slots.shape[1] - 1 and first.max() <= 0:
        return Batch(rows, slots, None)
    keys = np.arange(slots.shape[1])
    return Batch(rows, slots, (first[..., None] <= keys) & (keys <= last[..., None]))
