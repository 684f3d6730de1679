"""The depth-first walk: each token goes forward once and backward once, whatever the number of chunks.

A chunk's graph is kept while its descendants run. They read its keys, values and states and leave gradients
on them. When the chunk is closed those go backward together with the gradient of its own loss.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from treegym_trainer.tree.attention import Pass
from treegym_trainer.tree.backbone import Backbone, Change
from treegym_trainer.tree.head import Piece, pieces
from treegym_trainer.tree.layout import changes, joined
from treegym_trainer.tree.recurrent import Recurrence
from treegym_trainer.tree.schedule import Chunk
from treegym_trainer.tree.tree import Work
from treegym_trainer.tree.visibility import Backend, Visibility


@dataclass(eq=False)
class _Open:
    chunk: Chunk | None
    now: Pass  # its forward pass
    hidden: Tensor
    cut: Tensor  # `hidden`, detached: the loss leaves its gradient here


class Walk:
    """Opens and closes the chunks of one tree. `changes` are made to the model during each pass."""

    def __init__(
        self,
        backbone: Backbone,
        work: Work,
        backend: Backend,
        skip_last_mlp: bool,
        changes: Sequence[Change] = (),
    ) -> None:
        self._backbone, self._work, self._backend = backbone, work, backend
        self._skip_last_mlp, self._changes = skip_last_mlp, changes
        self._by_source = np.argsort(work.sources, kind="stable")
        self._sources = work.sources[self._by_source]
        self._stack: list[_Open] = []

    def open(self, chunk: Chunk | None) -> tuple[Tensor, Iterator[Piece]]:
        """Run a chunk forward. Returns its hidden states that predict trained tokens, and those tokens."""
        device = self._backbone.device
        if chunk is None:
            tokens, index = np.zeros(1, np.int64), joined([])
            rows, row = index, index
            now = Pass(Visibility(0, tokens + 1, tokens, device), self._backend, changes=self._changes)
        else:
            tokens = self._work.layout.tokens[chunk.start : chunk.stop]
            own = slice(*np.searchsorted(self._sources, [chunk.start, chunk.stop]))
            index = self._by_source[own]
            rows, row = np.unique(self._sources[own] - chunk.start, return_inverse=True)
            now = self._pass(chunk)
        if self._backbone.mixers:
            now.recurrence = self._recurrence(chunk)
        # One row at least, so that every pass goes backward through every parameter, as FSDP expects.
        kept = torch.from_numpy(rows if len(rows) else np.zeros(1, np.int64)).to(device)
        try:
            hidden = self._backbone.hidden(
                now, torch.tensor(tokens, device=device), kept, self._skip_last_mlp
            )
        except BaseException:
            now.release()
            raise
        self._stack.append(_Open(chunk, now, hidden, hidden.detach().requires_grad_(hidden.requires_grad)))
        return hidden, pieces(
            index, row, self._work.labels[index], self._backbone.head.weight.shape[0], device
        )

    @property
    def cut(self) -> Tensor:
        return self._stack[-1].cut

    def close(self) -> None:
        """Run the chunk that was opened last backward, if it has a graph, and let go of it."""
        top = self._stack[-1]
        if not top.hidden.requires_grad:
            self._stack.pop().now.release()
            return
        roots = [(top.hidden, torch.zeros_like(top.cut) if top.cut.grad is None else top.cut.grad)]
        for part in top.now.all_shared():
            if part.grad is not None:
                roots.append((part.source, part.grad.to(part.source.dtype)))
        top.now.release()
        self._stack.pop()
        with torch.autocast(top.hidden.device.type, enabled=False):
            tensors, grads = zip(*roots, strict=True)
            torch.autograd.backward(tensors, grads)

    def abandon(self) -> None:
        """Free the chunks that an exception left open."""
        if not self._stack:
            return
        while self._stack:
            self._stack.pop().now.release()
        # Autograd keeps the queue of a failed backward pass, and so its graph, until the next one starts.
        with torch.inference_mode(False):
            torch.zeros((), requires_grad=True).backward()

    def _pass(self, chunk: Chunk) -> Pass:
        # Whatever a chunk sees outside itself is an ancestor of its first token.
        layout, ancestors, keys = self._work.layout, [], []
        for earlier in self._stack:
            if earlier.chunk is not None:
                above = layout.ends[earlier.chunk.start : earlier.chunk.stop] > chunk.start
                ancestors += [(earlier.now, slice(a, b)) for a, b in pairwise(changes(above)) if above[a]]
                keys.append(np.flatnonzero(above) + earlier.chunk.start)
        index = joined([*keys, np.arange(chunk.start, chunk.stop)])
        ends = np.minimum(layout.ends[index], chunk.stop) - chunk.start
        past = len(index) - (chunk.stop - chunk.start)
        seen = Visibility(past, ends, layout.positions[index], self._backbone.device)
        return Pass(seen, self._backend, ancestors, not chunk.is_leaf, self._changes)

    def _recurrence(self, chunk: Chunk | None) -> Recurrence:
        layout, device = self._work.layout, self._backbone.device
        if chunk is None:
            return Recurrence(np.ones(1, np.int64), np.zeros(1, np.int64), {}, device)
        # Of two open chunks that export a position, the later holds this chunk's ancestor.
        above = [earlier.now.recurrence for earlier in self._stack]
        exports = {at: each for each in above if each is not None for at in each.plan.exports}
        own = slice(chunk.start, chunk.stop)
        return Recurrence(layout.ends[own] - chunk.start, layout.positions[own], exports, device)
