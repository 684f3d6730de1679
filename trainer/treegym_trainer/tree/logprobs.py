"""The tree as one function, for use in any training code."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from treegym_trainer.tree.runner import TreeRunner
from treegym_trainer.tree.tree import TokenTree


def tree_logprobs(model: nn.Module, sequences: Iterable[Sequence[int]]) -> list[Tensor]:
    """For each sequence s, a differentiable tensor of its `len(s) - 1` next-token log-probabilities.

    Values and gradients are those of running each sequence alone with dropout off, but a shared prefix is
    computed once. `model` is any causal language model of transformers, and is left as it was found.
    """
    tree = TokenTree(sequences)
    return list(TreeRunner(model).differentiable(tree).split(tree.counts))
