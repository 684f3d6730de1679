"""One sequence at a time, through the model's own attention: for whatever a tree cannot run exactly."""

import logging
from collections.abc import Iterator
from inspect import signature
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from treegym_trainer.tree.backbone import Backbone
from treegym_trainer.tree.head import OutputLayer, Piece
from treegym_trainer.tree.tree import TokenTree

logger = logging.getLogger(__name__)

_announced: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def announce(backbone: Backbone, reason: str) -> None:
    if reason not in _announced.setdefault(backbone.model, set()):
        _announced[backbone.model].add(reason)
        name = backbone.inner.config.model_type
        logger.warning(f"{name} runs one sequence at a time, without the tree, because {reason}.")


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
