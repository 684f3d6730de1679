"""From a step's samples to each rank's token trees. Only rank 0 sees samples: the others get a few tensors.

Only sampled tokens have values here. Prompts and observations are absent rather than masked, so nothing that
the model computes at them can reach the loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from treegym.trainer_api import TokenPath
from treegym_trainer.algorithms.scoring import Sample
from treegym_trainer.tree import TokenTree
from treegym_trainer.tree.split import split_tree


@dataclass
class Tokens:
    """One rank's part of a minibatch. Each tensor has a value for each sampled token, turn by turn."""

    tree: TokenTree
    advantages: Tensor
    loss_weights: Tensor
    sampler_logprobs: Tensor
    top_p: Tensor
    old: Tensor | None = None
    """Log-probabilities before the step's first update. None until then in the first minibatch."""
    reference: Tensor | None = None


def build_trees(minibatches: Sequence[Sequence[Sample]], device: torch.device, world: int) -> list[Tokens]:
    """Rank 0's part of each minibatch. The other ranks call `receive_trees`, and are sent theirs."""
    if world == 1:
        return [Tokens(_tree(samples), *_values(samples).to(device)) for samples in minibatches]
    own: list[Tokens] = []
    messages: list[list[Tensor]] = [[] for _ in range(world)]
    for samples in minibatches:
        tree = _tree(samples)
        for rank, indices in enumerate(split_tree(tree, world)):
            arrays, values = tree.pack(indices), _values([samples[index] for index in indices])
            if rank:
                sizes = torch.tensor([*map(len, arrays), values.shape[1]])
                messages[rank] += [sizes, torch.from_numpy(np.concatenate(arrays)), values]
            else:
                own.append(Tokens(TokenTree.unpack(arrays), *values.to(device)))
    for rank in range(1, world):
        for tensor in (torch.tensor([len(minibatches)]), *messages[rank]):
            if tensor.numel():
                dist.send(tensor, rank)
    return own


def receive_trees(device: torch.device) -> list[Tokens]:
    def receive(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        if tensor.numel():
            dist.recv(tensor, 0)
        return tensor

    parts = []
    for _ in range(int(receive(1))):
        *sizes, count = receive(TokenTree.PACKED_ARRAYS + 1).tolist()
        tree = TokenTree.unpack([array.numpy() for array in receive(sum(sizes)).split(sizes)])
        parts.append(Tokens(tree, *receive(4, count, dtype=torch.float32).to(device)))
    return parts


def _tree(samples: Sequence[Sample]) -> TokenTree:
    traces = [sample.trace for sample in samples]
    turns = (TokenPath(trace.completion, TokenPath.of(trace.prompt)) for trace in traces)
    return TokenTree(turns, [len(trace.prompt) for trace in traces])


def _values(samples: Sequence[Sample]) -> Tensor:
    """(4, sampled tokens): the advantages, the weights, the sampler's log-probabilities and its top-p."""
    counts = np.array([len(sample.trace.completion) for sample in samples], np.int64)
    rows = [
        np.array([sample.advantage for sample in samples]).repeat(counts),
        np.array([sample.weight for sample in samples]).repeat(counts),
        np.fromiter(chain.from_iterable(sample.trace.logprobs for sample in samples), np.float32),
        np.array([sample.trace.top_p for sample in samples]).repeat(counts),
    ]
    return torch.from_numpy(np.stack(rows, dtype=np.float32))
