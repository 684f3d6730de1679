"""One update's loss, as the sum over tokens that the tree's walk takes a piece at a time.

Only sampled tokens have a place here. Prompts and observations are absent rather than masked, so nothing
that the model computes at them can reach the loss.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from treegym.errors import RunError
from treegym.trainer_api import TokenPath
from treegym_trainer.algorithms.losses import Loss, importance_weights, kl_estimate
from treegym_trainer.algorithms.scoring import Sample
from treegym_trainer.config import AlgorithmSettings
from treegym_trainer.tree import TokenTree, split


class Tokens:
    """A rank's samples, with one value for each sampled token in the tree's flat order."""

    def __init__(
        self, samples: Sequence[Sample], device: torch.device, rank: int = 0, world: int = 1
    ) -> None:
        sequences = [TokenPath(s.trace.completion, TokenPath.of(s.trace.prompt)) for s in samples]
        starts = [len(sample.trace.prompt) for sample in samples]
        own = split(sequences, starts, world)[rank] if world > 1 else range(len(samples))
        self.tree = TokenTree([sequences[index] for index in own], [starts[index] for index in own])
        counts = torch.tensor(self.tree.counts, dtype=torch.long, device=device)
        self.advantages = torch.tensor([samples[i].advantage for i in own], device=device).repeat_interleave(
            counts
        )
        self.weights = torch.tensor([samples[i].weight for i in own], device=device).repeat_interleave(counts)
        sampled = chain.from_iterable(samples[index].trace.logprobs for index in own)
        self.sampled = torch.tensor(list(sampled), device=device)
        self.old: Tensor | None = None
        """None while the weights have not moved since the batch began: the pass itself then gives them."""
        self.reference: Tensor | None = None

    def imitation(self, index: Tensor, logprobs: Tensor, entropies: Tensor) -> Tensor:
        return -(self.weights[index] * logprobs).sum()


class Objective:
    def __init__(
        self, tokens: Tokens, loss: Loss, settings: AlgorithmSettings, anchor: Tensor | None
    ) -> None:
        """The ratio is taken against `anchor`, or with None against the pass itself."""
        self._tokens, self._loss, self._settings, self._anchor = tokens, loss, settings, anchor

    def __call__(self, index: Tensor, logprobs: Tensor, entropies: Tensor) -> Tensor:
        tokens, settings = self._tokens, self._settings
        old = logprobs.detach() if tokens.old is None else tokens.old[index]
        anchor = old if self._anchor is None else self._anchor[index]
        values = self._loss(logprobs, anchor, tokens.advantages[index], settings)
        if getattr(values, "shape", None) != logprobs.shape:
            raise RunError(
                "The loss function must give a tensor with one value for each token. Do not average."
            )
        if settings.importance_cap:
            values = values * importance_weights(old, tokens.sampled[index], settings.importance_cap)
        if tokens.reference is not None:
            values = values + settings.kl * kl_estimate(logprobs, tokens.reference[index])
        if settings.entropy_bonus:
            values = values - settings.entropy_bonus * entropies
        return (tokens.weights[index] * values).sum()
