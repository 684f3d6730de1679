"""Continuous batching for models that have recurrent or convolutional layers beside attention.

Keys and values can be read up to any token, but a recurrent state stands for one whole prefix. So a sequence
starts from the deepest state on its path through the trie, and computes every token after it. A state is
kept after the node where sequences branch, where a reply ends, and shortly before a prompt ends:

    system ●─┬─ task A ● tail ─┬─ reply 1 ●─ observation ● tail ─ reply ●
             │                 └─ reply 2 ●
             └─ task B ● tail ─── reply 3 ●

Sequences that are at one node share its state, and move on as one run until their paths part. So no pass
computes a slot twice. A prompt is put in the trie before it is computed: only a state shows that the keys
and values above it are there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from treegym_trainer.sampling.builtin.attention import MOST_SEQUENCES, KVCache
from treegym_trainer.sampling.builtin.attention_plan import Run
from treegym_trainer.sampling.builtin.prefixes import ROOT
from treegym_trainer.sampling.builtin.runners import WORTH_A_WARNING, Sequence, SharedRunner
from treegym_trainer.sampling.builtin.state_index import StateIndex

TAIL = 8
"""How far before a prompt's end a state is kept. A later sample of the prompt needs a token for its
logits, and a template that drops earlier reasoning also drops the few tokens that opened it."""


@dataclass
class _Progress:
    computed: int
    """How many tokens the sequence's state stands for."""
    stops: tuple[int, ...]
    """The lengths at which a state is to be kept."""


class HybridRunner(SharedRunner):
    """`new_cache` makes a KV cache for a number of tokens, with room for `states` states."""

    def __init__(self, new_cache: Callable[[int], KVCache], capacity: int, states: int) -> None:
        self._most_states = states
        super().__init__(new_cache, capacity)

    def admit(self, sequence: Sequence) -> bool:
        if len(self._running) >= min(MOST_SEQUENCES, self._most_states) or not super().admit(sequence):
            return False
        path, cached, end = self._running[sequence][0], sequence.seen, sequence.length
        self._progress[sequence] = _Progress(0, (cached, end - TAIL))
        self._skip_ahead(sequence)
        if self.states.count_evicted(path[self._progress[sequence].computed : cached]) >= WORTH_A_WARNING:
            self._warn_of_eviction()
        self._extend(sequence, self.trie.follow(self._tip(sequence), sequence.tokens(cached)))
        if sequence.seen < end:
            self._extend(sequence, self.trie.grow(self._tip(sequence), sequence.tokens(sequence.seen)))
        return True

    def forward(self) -> tuple[Tensor, dict[Sequence, int]]:
        moves = sorted(self._moves(), key=lambda move: move[0])  # runs of one length are one call of a mixer
        sources = [self.states.row(self._node(together[0])) for _, together in moves]
        # A layer reads every run's state before it writes one, so a row that is left can be taken at once.
        for _, together in reversed(moves):
            self.states.leave(self._node(together[0]), len(together))
        tokens: list[int] = []
        runs: list[Run] = []
        wanted: list[int] = []
        ready = {}
        for (count, together), source in zip(moves, sources, strict=True):
            path, lane = self._running[together[0]]
            end = self._progress[together[0]].computed + count
            target = self.states.enter(path.item(end - 1), len(together))
            runs.append(Run(range(len(tokens), len(tokens) + count), path[:end], lane, source, target))
            tokens += self.trie.tokens(path[end - count : end])
            for sequence in together:
                progress = self._progress[sequence]
                progress.computed = end
                if end == sequence.length:
                    ready[sequence] = len(wanted)
                elif end in progress.stops:
                    self.states.keep(path.item(end - 1))
            if not ready.keys().isdisjoint(together):
                wanted.append(len(tokens) - 1)
        return self.cache.logits(tokens, runs, wanted), ready

    def drop(self, sequence: Sequence) -> None:
        node = self._node(sequence)
        self.states.keep(node)
        self.states.leave(node, 1, done=True)
        del self._progress[sequence]
        super().drop(sequence)

    def _moves(self) -> list[tuple[int, list[Sequence]]]:
        """The runs of the next pass: how many tokens, and the sequences that have them in common."""
        by_slot: dict[int, list[Sequence]] = {}
        for sequence, (path, _) in self._running.items():
            progress = self._progress[sequence]
            if sequence.seen < sequence.length:
                path[sequence.seen] = self.trie.step(path.item(sequence.seen - 1), sequence.reply[-1])
                sequence.seen += 1
                self._reserved -= 1
            if progress.computed < sequence.seen - 1:
                self._skip_ahead(sequence)
            if progress.computed < sequence.seen:
                by_slot.setdefault(path.item(progress.computed), []).append(sequence)
        moves, room = [], self.cache.most_tokens
        for together in by_slot.values():
            count = self._common(together)
            if count > 1:
                count = min(count, room)
                room -= count
            if count:
                moves.append((count, together))
        return moves

    def _common(self, together: list[Sequence]) -> int:
        """How many tokens sequences that are at one node can compute as one."""
        start = self._progress[together[0]].computed
        end = min(sequence.seen for sequence in together)
        if end == start + 1:
            return 1
        stops = (stop for sequence in together for stop in self._progress[sequence].stops)
        # A state so near the one before would save less than the pass costs.
        end = min([end, *(stop for stop in stops if stop >= start + TAIL)])
        first = self._running[together[0]][0]
        for sequence in together[1:]:
            differs = np.flatnonzero(self._running[sequence][0][start:end] != first[start:end])
            end = start + differs.item(0) if len(differs) else end
        return end - start

    def _skip_ahead(self, sequence: Sequence) -> None:
        """Move to the deepest state short of the last token, whose logits are needed."""
        progress = self._progress[sequence]
        ahead = self._running[sequence][0][progress.computed : min(sequence.seen, sequence.length - 1)]
        if count := self.states.reach(ahead):
            self.states.leave(self._node(sequence), 1)
            self.states.enter(ahead.item(count - 1), 1)
            progress.computed += count

    def _node(self, sequence: Sequence) -> int:
        computed = self._progress[sequence].computed
        return self._running[sequence][0].item(computed - 1) if computed else ROOT

    def _resize(self, capacity: int) -> None:
        super()._resize(capacity)
        self.states = StateIndex(self._most_states, capacity)
        self.trie.on_eviction = self.states.forget
        self._progress: dict[Sequence, _Progress] = {}

    def contents(self) -> str:
        return f"{super().contents()} and {self._most_states:,} recurrent states"
