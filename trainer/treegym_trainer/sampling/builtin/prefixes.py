"""The prefix cache's index: a trie with one node for each token, numbered by its slot in the key-value store.

    root ─ a ─ b ─┬─ c ─ d        [a b c d] and [a b e] take five slots between them.
                  └─ e

A running sequence pins its whole path. The rest stays until its room is needed, and then goes least
recently used first, children before parents, so every node's ancestors are always there.
"""

import numpy as np

ROOT = -1
_FREE = -1


class PrefixTrie:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._children: dict[int, int] = {}
        self._free: list[int] = []
        self._fresh = 0  # slots from here on were never used, so their memory was never touched
        self._edge = np.zeros(capacity, np.int64)
        self._depth = np.zeros(capacity, np.int32)
        self._pins = np.zeros(capacity, np.int32)
        self._used = np.zeros(capacity, np.int64)
        self._clock = 0
        self.pinned = 0

    def __len__(self) -> int:
        return len(self._children)

    def follow(self, node: int, tokens: list[int]) -> list[int]:
        """The slots of as many of `tokens` as are cached below `node`."""
        slots = []
        for token in tokens:
            child = self._children.get(_edge(node, token))
            if child is None:
                break
            slots.append(node := child)
        return slots

    def grow(self, node: int, tokens: list[int]) -> list[int]:
        """Hang new nodes below `node`, which must be pinned. The caller pins and fills them."""
        if (short := len(self) + len(tokens) - self.capacity) > 0:
            self._evict(max(short, self.capacity // 16))
        slots = []
        depth = 0 if node == ROOT else int(self._depth[node]) + 1
        for token in tokens:
            if not self._free:
                self._free.append(self._fresh)
                self._fresh += 1
            edge, node = _edge(node, token), self._free.pop()
            self._children[edge], self._edge[node] = node, edge
            slots.append(node)
        self._depth[slots] = np.arange(depth, depth + len(slots))
        return slots

    def unpinned(self, slots: list[int]) -> int:
        return int((self._pins[slots] == 0).sum())

    def pin(self, slots: list[int]) -> None:
        if slots:
            self.pinned += self.unpinned(slots)
            self._pins[slots] += 1

    def unpin(self, path: np.ndarray) -> None:
        self._pins[path] -= 1
        self.pinned -= int((self._pins[path] == 0).sum())
        self._clock += 1
        self._used[path] = self._clock

    def _evict(self, count: int) -> None:
        idle = np.flatnonzero((self._pins[: self._fresh] == 0) & (self._edge[: self._fresh] != _FREE))
        victims = idle[np.lexsort((-self._depth[idle], self._used[idle]))[:count]]
        for edge in self._edge[victims].tolist():
            del self._children[edge]
        self._edge[victims] = _FREE
        self._free = sorted(self._free + victims.tolist(), reverse=True)


def _edge(parent: int, token: int) -> int:
    return (parent + 1) << 32 | token
