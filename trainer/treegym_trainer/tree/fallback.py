"""For whatever a tree cannot run exactly: padded batches through the model's own attention.

Where padding would change the results too, sequences run one at a time.
"""

import logging
from collections.abc import Iterator
from inspect import signature
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from treegym_trainer.tree.backbone import Backbone
from treegym_trainer.tree.head import OutputLayer, Piece, pieces
from treegym_trainer.tree.layout import joined
from treegym_trainer.tree.schedule import Chunk
from treegym_trainer.tree.tree import TokenTree

logger = logging.getLogger(__name__)

_announced: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def announce(backbone: Backbone, reason: str, padded: bool = False) -> None:
    if reason not in _announced.setdefault(backbone.model, set()):
        _announced[backbone.model].add(reason)
        name = backbone.inner.config.model_type
        how = "as a padded batch" if padded else "one sequence at a time"
        logger.warning(f"{name} runs {how}, without the tree, because {reason}.")


def _longest_first(tree: TokenTree) -> list[int]:
    trained = (number for number, count in enumerate(tree.counts) if count)
    return sorted(trained, key=lambda number: -len(tree.sequences[number]))


def plan_batches(tree: TokenTree, budget: int) -> list[Chunk]:
    """Batches of at most `budget` tokens with their padding, or of one sequence."""
    order, chunks, start = _longest_first(tree), [], 0
    while start < len(order):
        stop = min(len(order), start + max(1, budget // (len(tree.sequences[order[start]]) - 1)))
        chunks.append(Chunk(start, stop, stop))
        start = stop
    return chunks


class Batches:
    """Used as a `Walk` is. A chunk is a range of the sequences, longest first, and is padded on the right."""

    def __init__(self, backbone: Backbone, tree: TokenTree) -> None:
        self._backbone, self._tree = backbone, tree
        self._order = _longest_first(tree)
        self._stops = list(accumulate(tree.counts))
        self._stack: list[tuple[Tensor, Tensor]] = []

    def open(self, chunk: Chunk | None) -> tuple[Tensor, Iterator[Piece]]:
        tree, device = self._tree, self._backbone.device
        numbers = [] if chunk is None else self._order[chunk.start : chunk.stop]
        sequences = [tree.sequences[number] for number in numbers] or [np.zeros(2, np.int64)]
        length = len(sequences[0]) - 1  # a last token predicts nothing
        tokens = np.stack([sequence.take(np.arange(length), mode="clip") for sequence in sequences])
        rows, index, labels = [], [], []
        for line, number in enumerate(numbers):
            start, sequence = tree.starts[number], sequences[line]
            rows.append(np.arange(start - 1, len(sequence) - 1) + line * length)
            index.append(np.arange(self._stops[number] - tree.counts[number], self._stops[number]))
            labels.append(sequence[start:])
        kept = torch.from_numpy(joined(rows) if rows else np.zeros(1, np.int64))
        hidden = self._backbone.batch_hidden(torch.from_numpy(tokens).to(device), kept)
        self._stack.append((hidden, hidden.detach().requires_grad_(hidden.requires_grad)))
        places, vocabulary = joined(index), self._backbone.head.weight.shape[0]
        return hidden, pieces(places, np.arange(len(places)), joined(labels), vocabulary, device)

    @property
    def cut(self) -> Tensor:
        return self._stack[-1][1]

    def close(self) -> None:
        hidden, cut = self._stack.pop()
        if hidden.requires_grad:
            with torch.autocast(hidden.device.type, enabled=False):
                hidden.backward(torch.zeros_like(cut) if cut.grad is None else cut.grad)

    def abandon(self) -> None:
        self._stack.clear()


def sequence_logits(
    backbone: Backbone, tree: TokenTree, output: OutputLayer
) -> Iterator[tuple[Tensor, Piece]]:
    """For each sequence with trained tokens, the logits that predict them."""
    can_trim = "logits_to_keep" in signature(backbone.inner.forward).parameters
    for sequence, count, stop in zip(tree.sequences, tree.counts, accumulate(tree.counts), strict=True):
        if count:
            # The last token goes in too: here the outputs before it may depend on the sequence's length.
            tokens = torch.tensor(sequence, device=backbone.device)
            trim = {"logits_to_keep": count + 1} if can_trim else {}
            with backbone.running(None), output.installed():
                logits = backbone.model(input_ids=tokens[None], use_cache=False, **trim).logits
            row = torch.arange(count, device=backbone.device)
            yield logits[0, -count - 1 : -1], Piece(slice(0, count), row + stop - count, row, tokens[-count:])
