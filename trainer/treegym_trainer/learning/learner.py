"""Turns samples into updates. With FSDP2 every rank is given all the samples and takes its share of each
minibatch, so all ranks make the same passes, and each reports the figures of the whole."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treegym.errors import RunError
from treegym.trainer_api import ModelSettings, find_function
from treegym_trainer.algorithms.losses import LOSSES, kl_estimate, share_ratio
from treegym_trainer.algorithms.scoring import Sample
from treegym_trainer.config import TrainSettings
from treegym_trainer.errors import AFTER_NAN
from treegym_trainer.learning.model import build_model, trained_parameters
from treegym_trainer.learning.objective import Objective, Tokens
from treegym_trainer.learning.optimizer import Optimizer
from treegym_trainer.models.devices import pick_dtype
from treegym_trainer.models.loading import load_model
from treegym_trainer.records.checkpoints import load_tensors, save_tensors
from treegym_trainer.tree import TokenTree, TreeRunner, shard


@dataclass(frozen=True)
class LearnerSettings:
    model: ModelSettings
    train: TrainSettings
    seed: int = 0


class Learner:
    def __init__(self, settings: LearnerSettings, device: torch.device, sharded: bool = False) -> None:
        name, train = settings.model.name, settings.train
        self._settings, self._algorithm = settings, train.algorithm
        self._device, self._sharded = device, sharded
        self._rank, self._world = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)
        self._loss = find_function("loss", train.algorithm.loss, LOSSES)
        self._model = build_model(name, train, settings.seed)
        self._runner = self._place(self._model)
        self._optimizer = Optimizer(trained_parameters(self._model), train.optimizer)
        self._reference = None
        if train.algorithm.kl and not train.lora:
            self._reference = self._place(load_model(name).requires_grad_(False))
        # Samplers and the export want a plain model. Rank 0 keeps one in host memory.
        self._replica = build_model(name, train, settings.seed) if sharded and not self._rank else None
        if sharded and train.lora and train.algorithm.kl:
            # FSDP fixes its gradient dtypes at the first pass, so that one must have the adapter on.
            self._runner.logprobs(TokenTree([[0, 0]]))

    def update(
        self, minibatches: Sequence[Sequence[Sample]], lr: float, supervised: bool = False
    ) -> dict[str, Any]:
        """Take one optimiser step for each minibatch and epoch, and give the figures for `metrics.jsonl`."""
        kept = [samples for samples in map(self._with_gradient, minibatches) if samples]
        learns = bool(kept)
        if not learns:  # the row still gets an entropy and a gap, from one prompt's replies
            kept = [
                [s for s in samples if s.trace.prompt == samples[0].trace.prompt]
                for samples in minibatches[:1]
            ]
        parts = [Tokens(samples, self._device, self._rank, self._world) for samples in kept]
        if not supervised:
            self._prepare(parts)

        sums: Counter[str] = Counter()
        losses, norms = [], []
        for epoch in range(self._algorithm.epochs if learns and not supervised else 1):
            for tokens in parts:
                loss = tokens.imitation if supervised else self._objective(tokens)
                temperature = 1.0 if supervised else self._settings.model.temperature
                result = self._runner.backward(tokens.tree, loss, temperature, entropy=True)
                losses.append(_finite(self._summed({"loss": result.loss})["loss"]))
                norms.append(self._optimizer.step(lr) if learns else self._optimizer.drop())
                if not epoch:
                    tokens.old = result.logprobs if tokens.old is None else tokens.old
                    sums.update(self._summed(_measure(tokens, result.entropies)))

        if self._settings.train.vllm.sleep:
            torch.cuda.empty_cache()  # on every rank: the servers wake into what is freed here
        count, offered = sums["trained_tokens"], sum(_length(s) for samples in minibatches for s in samples)
        metrics = {
            "loss": sum(losses) / max(1, len(losses)),
            "grad_norm": sum(norms) / max(1, len(norms)),
            "entropy": sums["entropy"] / count if count else None,
            "logprob_gap": sums["gap"] / count if count and not supervised else None,
            **{key: round(sums[key]) for key in ("raw_tokens", "tree_tokens", "trained_tokens")},
            "skipped_tokens": offered - round(sums["raw_tokens"]),
        }
        return metrics | (
            {"kl": sums["kl"] / count} if count and self._algorithm.kl and not supervised else {}
        )

    def reset_optimizer(self) -> None:
        self._optimizer.reset()

    def save(self, folder: Path) -> None:
        save_tensors(self._optimizer.tensors(), folder, self._sharded)

    def restore(self, folder: Path) -> None:
        load_tensors(self._optimizer.tensors(), folder, self._sharded)

    @torch.no_grad()
    def gather_model(self) -> Any:
        """The model with its present weights, unsharded. Only rank 0 gets it."""
        if not self._sharded:
            return self._model
        shards: dict[str, Any] = trained_parameters(self._model)
        for name, sharded in shards.items():
            whole = sharded.full_tensor()
            if self._replica is not None:
                self._replica.get_parameter(name).copy_(whole)
        return self._replica

    def _place(self, model: Any) -> TreeRunner:
        tree, dtype = self._settings.train.tree, pick_dtype(self._settings.model.dtype, self._device)
        if self._sharded:
            shard(model, None if dtype == torch.float32 else dtype, self._device.type)
        else:
            model.to(self._device)
        return TreeRunner(model, tree.attention, tree.token_budget, tree.activation_checkpointing, dtype)

    def _with_gradient(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Without the turns of zero advantage, if they add nothing. The others' weights still count them."""
        if self._algorithm.entropy_bonus or self._algorithm.kl or self._loss not in LOSSES.values():
            return samples
        return [sample for sample in samples if sample.advantage]

    def _prepare(self, parts: Sequence[Tokens]) -> None:
        """The log-probabilities that must be taken before the weights move."""
        temperature = self._settings.model.temperature
        for tokens in parts[1:]:
            tokens.old = self._runner.logprobs(tokens.tree, temperature)
        for tokens in parts if self._algorithm.kl else ():
            if self._reference:
                tokens.reference = self._reference.logprobs(tokens.tree, temperature)
            else:
                with self._model.disable_adapter():
                    tokens.reference = self._runner.logprobs(tokens.tree, temperature)

    def _objective(self, tokens: Tokens) -> Objective:
        anchor = None
        if self._algorithm.ratio == "turn" and tokens.old is not None:
            current = self._runner.logprobs(tokens.tree, self._settings.model.temperature)
            anchor = share_ratio(current, tokens.old, tokens.tree.counts)
        return Objective(tokens, self._loss, self._algorithm, anchor)

    def _summed(self, values: dict[str, float]) -> dict[str, float]:
        if not self._sharded:
            return values
        totals = torch.tensor(list(values.values()), dtype=torch.float64)
        dist.all_reduce(totals)
        return dict(zip(values, totals.tolist(), strict=True))


def _measure(tokens: Tokens, entropies: Tensor | None) -> dict[str, float]:
    assert tokens.old is not None and entropies is not None
    return {
        "raw_tokens": tokens.tree.raw_tokens,
        "tree_tokens": tokens.tree.tree_tokens,
        "trained_tokens": tokens.tree.trained_tokens,
        "entropy": float(entropies.sum()),
        "gap": float((tokens.old - tokens.sampled).abs().sum()),
        "kl": 0.0 if tokens.reference is None else float(kl_estimate(tokens.old, tokens.reference).sum()),
    }


def _length(sample: Sample) -> int:
    return len(sample.trace.prompt) + len(sample.trace.completion)


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise RunError(
            f"The loss is {loss}, so it was not applied. Check your own loss if you have one. {AFTER_NAN}"
        )
    return loss
