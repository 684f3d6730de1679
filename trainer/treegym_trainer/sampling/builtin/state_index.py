"""Which node of the prefix trie each recurrent state follows, and which row of the pool holds it.

A state stays while a sequence is at its node. After that it stays only if it was kept, until its row is
needed or its node is evicted. Idle states go least recently used first. But one that a reply ended at goes
before all others once the next turn has moved on from it, since that turn leaves states of its own.
"""

from collections import OrderedDict

import numpy as np

from treegym_trainer.sampling.builtin.prefixes import ROOT

START = 0
"""The row of zeros that a sequence starts from."""
SPARE = 1
"""The row that padding writes to."""
RESERVED_ROWS = 2
_NONE, _EVICTED = 0, -1


class StateIndex:
    def __init__(self, capacity: int, slots: int) -> None:
        self._rows = np.full(slots, _NONE, np.int32)  # by node
        self._free = list(reversed(range(RESERVED_ROWS, RESERVED_ROWS + capacity)))
        self._users: dict[int, int] = {}
        self._kept: set[int] = set()
        self._ends: set[int] = set()
        self._idle: OrderedDict[int, None] = OrderedDict()

    def row(self, node: int) -> int:
        return START if node == ROOT else self._rows.item(node)

    def reach(self, path: np.ndarray) -> int:
        """How many of these nodes lead up to the last that has a state."""
        return _through_last(self._rows[path] > _NONE)

    def count_evicted(self, path: np.ndarray) -> int:
        """How many of these nodes lead up to the last whose state was evicted."""
        return _through_last(self._rows[path] == _EVICTED)

    def enter(self, node: int, sequences: int) -> int:
        """Put sequences at a node. Returns its row, which the caller fills if it is new."""
        if self._rows.item(node) <= _NONE:
            if not self._free:
                self._remove(next(iter(self._idle)), _EVICTED)
            self._rows[node] = self._free.pop()
        self._idle.pop(node, None)
        self._users[node] = self._users.get(node, 0) + sequences
        return self._rows.item(node)

    def keep(self, node: int) -> None:
        if node != ROOT:
            self._kept.add(node)

    def leave(self, node: int, sequences: int, done: bool = False) -> None:
        """Take sequences from a node. `done` says that their reply ends there."""
        if node == ROOT:
            return
        if done:
            self._ends.add(node)
        self._users[node] -= sequences
        if self._users[node]:
            return
        del self._users[node]
        if node in self._kept:
            self._idle[node] = None
            self._idle.move_to_end(node, last=done or node not in self._ends)
        else:
            self._remove(node, _NONE)

    def forget(self, nodes: np.ndarray) -> None:
        """These nodes have left the trie."""
        for node in nodes[self._rows[nodes] > _NONE].tolist():
            self._remove(node, _NONE)
        self._rows[nodes] = _NONE

    def _remove(self, node: int, mark: int) -> None:
        self._free.append(self._rows.item(node))
        self._rows[node] = mark
        self._kept.discard(node)
        self._ends.discard(node)
        self._idle.pop(node, None)


def _through_last(flags: np.ndarray) -> int:
    places = np.flatnonzero(flags)
    return places.item(-1) + 1 if len(places) else 0
