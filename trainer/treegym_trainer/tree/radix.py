"""A radix tree of token sequences: each distinct prefix is stored once.

A sequence is a list or an array of ids, or a linked one such as `TokenPath`, which has only its new `ids` and
a `parent`. Each link is read once however many sequences pass through it, so the turns of an episode cost
time in proportion to their new tokens. Equal tokens are shared whichever links they came from.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treegym.errors import UserError

Ints = NDArray[np.int64]
_WIDTH = 8  # tokens are held as bytes, which Python compares and hashes far faster than small arrays


def joined(parts: "list[Ints]") -> Ints:
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


@dataclass(eq=False, slots=True)
class Link:
    """The sequence that is all of `parent`, followed by `ids`."""

    ids: Any
    parent: Any


@dataclass(eq=False, slots=True, repr=False)
class Edge:
    """The tokens from position `start` to `stop`, with no branch among them. It is a linked sequence too."""

    data: bytes
    start: int
    stop: int
    parent: "Edge | None"
    children: dict[bytes, "Edge"] = field(default_factory=dict)  # by their first token

    @property
    def ids(self) -> Ints:
        return np.frombuffer(self.data, np.int64)

    def since(self, position: int) -> list["Edge"]:
        """The edges from the root to this one that reach beyond `position`."""
        edges, edge = [], self
        while edge.parent is not None and edge.stop > position:
            edges.append(edge)
            edge = edge.parent
        return edges[::-1]

    def tokens(self, position: int = 0) -> Ints:
        """The sequence that ends with this edge, from `position` on."""
        return joined([edge.ids[max(0, position - edge.start) :] for edge in self.since(position)])


class RadixTree:
    """`last[i]` is the edge with which sequence i ends."""

    def __init__(self, sequences: Iterable[Any]) -> None:
        self.root = Edge(b"", 0, 0, None)
        self.largest_id = 0
        seen: dict[int, tuple[Edge, Any]] = {}  # by id(). Holding the link keeps its id from being reused
        self.last = [self._add(number, sequence, seen) for number, sequence in enumerate(sequences)]

    def edges(self) -> Iterator[Edge]:
        """Depth first from the root, in an order that does not depend on that of the sequences."""
        waiting = [self.root]
        while waiting:
            yield (edge := waiting.pop())
            waiting += [edge.children[first] for first in sorted(edge.children, reverse=True)]

    def _add(self, number: int, sequence: Any, seen: dict[int, tuple[Edge, Any]]) -> Edge:
        if not (hasattr(sequence, "parent") and hasattr(sequence, "ids")):
            return self._extend(self.root, _token_ids(number, sequence))
        links = []
        while sequence is not None and id(sequence) not in seen:
            links.append(sequence)
            sequence = sequence.parent
        edge = self.root if sequence is None else seen[id(sequence)][0]
        for link in reversed(links):
            edge = self._extend(edge, _token_ids(number, link.ids))
            seen[id(link)] = edge, link
        return edge

    def _extend(self, edge: Edge, ids: Ints) -> Edge:
        """The edge that ends `ids` tokens below `edge`, made if need be."""
        data, done = ids.tobytes(), 0
        while done < len(data):
            first = data[done : done + _WIDTH]
            if (child := edge.children.get(first)) is None:
                new = ids[done // _WIDTH :]
                child = edge.children[first] = Edge(data[done:], edge.stop, edge.stop + len(new), edge)
                self.largest_id = max(self.largest_id, int(new.max()))
            elif not data.startswith(child.data, done):
                own = ids[done // _WIDTH :][: child.stop - child.start]
                differs = own != child.ids[: len(own)]
                child = edge.children[first] = _cut(child, int(differs.argmax() or len(own)))
            edge, done = child, done + len(child.data)
        return edge


def _cut(lower: Edge, length: int) -> Edge:
    """Split off an edge's first `length` tokens. It stays the lower half, because sequences end with it."""
    upper = Edge(lower.data[: length * _WIDTH], lower.start, lower.start + length, lower.parent)
    lower.data, lower.start, lower.parent = lower.data[length * _WIDTH :], upper.stop, upper
    upper.children[lower.data[:_WIDTH]] = lower
    return upper


def _token_ids(number: int, sequence: Any) -> Ints:
    try:
        if isinstance(sequence, np.ndarray) and sequence.ndim == 1 and sequence.dtype.kind == "i":
            ids = sequence.astype(np.int64, copy=False)
        else:
            values = sequence.tolist() if hasattr(sequence, "tolist") else sequence
            if isinstance(values, str | bytes | dict | set):
                raise TypeError
            ids = np.frombuffer(array("q", values), np.int64)
    except (TypeError, OverflowError):
        raise UserError(
            f"Sequence {number} is not a list of integer token ids: {sequence!r:.40}. "
            "Pass one list for each sequence, such as [[1, 2, 3], [1, 2, 4]]."
        ) from None
    if len(ids) and ids.min() < 0:
        raise UserError(f"Sequence {number} holds the negative token id {ids.min()}. Leave padding out.")
    return ids
