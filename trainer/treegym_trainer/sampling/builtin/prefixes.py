"""The prefix cache's index: a trie with one node for each token, numbered by its slot in the KV cache.

    root ─ a ─ b ─┬─ c ─ d        [a b c d] and [a b e] take five slots between them,
                  └─ e            in two chains: (a b c d) and (e).

A node's first child continues its chain, and a chain is compared with a prompt as one array. So a look-up
costs Python time for each fork on the path, not for each token.

A running sequence pins its whole path. The rest stays until its room is needed, and then goes least
recently used first, children before parents, so every node's ancestors are always there.
"""

from array import array
from collections.abc import Callable

import numpy as np

ROOT = -1
_FREE = -1
_REMEMBERED_EVICTIONS = 1 << 22


class PrefixTrie:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pinned = 0
        self.on_eviction: Callable[[np.ndarray], None] | None = None
        self._chains: dict[int, array[int]] = {}  # by their first slot
        self._forks: dict[tuple[int, int], int] = {}  # a parent and a token, to the first slot of a chain
        self._fork_of: dict[int, tuple[int, int]] = {}
        self._free: list[int] = []
        self._fresh = 0  # slots from here on were never used, so their memory was never touched
        self._token, self._depth, self._first, self._pins = np.zeros((4, capacity), np.int32)
        self._used = np.zeros(capacity, np.int64)
        self._clock = 0
        self._hash = np.zeros(capacity, np.uint64)  # of the whole path to a node
        self._evicted: np.ndarray | None = None  # a hash table that overwrites on collision

    def __len__(self) -> int:
        return self._fresh - len(self._free)

    def follow(self, node: int, tokens: np.ndarray) -> np.ndarray:
        """The slots of as many of `tokens` as are cached below `node`."""
        found, count = [np.empty(0, np.int64)], 0
        while count < len(tokens) and (child := self._child(node, tokens.item(count))) is not None:
            chain, place = self._locate(child)
            slots = np.array(chain[place : place + len(tokens) - count], np.int64)
            differs = self._token[slots] != tokens[count : count + len(slots)]
            found.append(slots[: differs.argmax()] if differs.any() else slots)
            count, node = count + len(found[-1]), found[-1].item(-1)
        return np.concatenate(found)

    def grow(self, node: int, tokens: np.ndarray) -> np.ndarray:
        """Hang new nodes below `node`, which must be pinned. The caller pins and fills them."""
        slots = self._take(len(tokens))
        first, depth = self._attach(node, tokens.item(0), slots)
        path = np.array(slots, np.int64)
        self._token[path], self._first[path] = tokens, first
        self._depth[path] = np.arange(depth, depth + len(path))
        return path

    def step(self, node: int, token: int) -> int:
        """`follow` or `grow`, and then `pin`, for one token. Every decoding step does this for each sequence,
        and with scalars it is ten times as fast."""
        if (slot := self._child(node, token)) is None:
            (slot,) = slots = self._take(1)
            self._first[slot], self._depth[slot] = self._attach(node, token, slots)
            self._token[slot] = token
        pins = self._pins.item(slot)
        self._pins[slot] = pins + 1
        self.pinned += not pins
        return slot

    def tokens(self, slots: np.ndarray) -> list[int]:
        return self._token[slots].tolist()

    def unpinned(self, slots: np.ndarray) -> int:
        return len(slots) - int(np.count_nonzero(self._pins[slots]))

    def pin(self, slots: np.ndarray) -> None:
        self.pinned += self.unpinned(slots)
        self._pins[slots] += 1

    def unpin(self, path: np.ndarray) -> None:
        """`path` starts at the root."""
        self._pins[path] -= 1
        self.pinned -= self.unpinned(path)
        self._clock += 1
        self._used[path] = self._clock
        self._hash[path] = _prefix_hashes(self._token[path])

    def count_evicted(self, tokens: np.ndarray, start: int) -> int:
        """How many of `tokens[start:]` were once cached, after these same tokens. It may miss some."""
        if self._evicted is None:
            return 0
        hashes = _prefix_hashes(tokens)[start:]
        return int((self._evicted[hashes % _REMEMBERED_EVICTIONS] == hashes).sum())

    def _locate(self, node: int) -> "tuple[array[int], int]":
        first = self._first.item(node)
        return self._chains[first], self._depth.item(node) - self._depth.item(first)

    def _child(self, node: int, token: int) -> int | None:
        if node != ROOT:
            chain, place = self._locate(node)
            if place + 1 < len(chain) and self._token.item(chain[place + 1]) == token:
                return chain[place + 1]
        return self._forks.get((node, token))

    def _attach(self, node: int, token: int, slots: list[int]) -> tuple[int, int]:
        """Link `slots` below `node`. Returns their chain's first slot, and the depth at which they start."""
        depth = 0 if node == ROOT else self._depth.item(node) + 1
        if node != ROOT and (chain := self._chains[self._first.item(node)])[-1] == node:
            chain.extend(slots)
            return chain[0], depth
        self._chains[slots[0]] = array("q", slots)
        self._forks[node, token], self._fork_of[slots[0]] = slots[0], (node, token)
        return slots[0], depth

    def _take(self, count: int) -> list[int]:
        if (short := len(self) + count - self.capacity) > 0:
            self._evict(max(short, self.capacity // 16))
        slots = [self._free.pop() for _ in range(min(count, len(self._free)))] if self._free else []
        start, self._fresh = self._fresh, self._fresh + count - len(slots)
        return [*slots, *range(start, self._fresh)]

    def _evict(self, count: int) -> None:
        idle = np.flatnonzero((self._pins[: self._fresh] == 0) & (self._first[: self._fresh] != _FREE))
        victims = idle[np.lexsort((-self._depth[idle], self._used[idle]))[:count]]
        firsts, counts = np.unique(self._first[victims], return_counts=True)
        for first, lost in zip(firsts.tolist(), counts.tolist(), strict=True):
            del self._chains[first][-lost:]
            if not self._chains[first]:
                del self._chains[first], self._forks[self._fork_of.pop(first)]
        self._first[victims] = _FREE
        if self.on_eviction:
            self.on_eviction(victims)
        self._free = sorted(self._free + victims.tolist(), reverse=True)
        if self._evicted is None:
            self._evicted = np.zeros(_REMEMBERED_EVICTIONS, np.uint64)
        self._evicted[self._hash[victims] % _REMEMBERED_EVICTIONS] = self._hash[victims]


def _prefix_hashes(tokens: np.ndarray) -> np.ndarray:
    """A hash of each prefix: the running sum of its scrambled (position, token) pairs."""
    mixed = np.arange(1, len(tokens) + 1, dtype=np.uint64) << 32 | tokens.astype(np.uint64)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> 32
    return mixed.cumsum()
