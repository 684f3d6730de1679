"""What the tree must match: transformers' own model in fp32, on one sequence at a time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.checks import Check, Checks
from treegym_trainer.tree import TokenTree, TreeRunner


def branching_sequences(checks: Checks) -> list[list[int]]:
    """Long and short branches, a duplicate, a prefix, a second root and a lone token."""
    generator, scale = torch.Generator().manual_seed(0), checks.size(10, 2)

    def tokens(count: int) -> list[int]:
        return torch.randint(3, 4096, (count,), generator=generator).tolist()

    trunk = tokens(60 * scale)
    branch = trunk[: 13 * scale + 1] + tokens(31 * scale)
    twigs = [
        branch[: 27 * scale] + tokens(9 * scale),
        trunk[: 52 * scale] + tokens(2),
        trunk[:3] + tokens(40),
    ]
    return [branch, *twigs, trunk, list(branch), trunk[: 30 * scale], tokens(5), tokens(1)]


def uneven_loss(places: Tensor, logprobs: Tensor, entropies: Tensor | None = None) -> Tensor:
    """Weighs every token differently and is not linear, so that no mix-up of tokens cancels."""
    weights = torch.sin(places.float() * 1.7) + 0.3
    loss = (weights * (logprobs + 0.05 * logprobs**2)).sum()
    return loss if entropies is None else loss + (weights.square() * entropies).sum()


class Reference:
    """The log-probabilities and gradients of the fp32 `model`, and what bf16 costs plain code."""

    def __init__(self, model: Any, sequences: list[list[int]], entropy: bool = True) -> None:
        self.model, self.sequences, self._entropy = model, sequences, entropy
        self._logprobs = self._plain(torch.float32)
        self._gradients = [parameter.grad for parameter in self._trained()]
        self._rounding = self.errors(self._plain(torch.bfloat16))

    def errors(self, logprobs: Tensor) -> tuple[float, float]:
        """The mean error of `logprobs`, and the relative error of the model's present gradient."""
        pairs = zip(self._trained(), self._gradients, strict=True)
        missed = torch.stack([(parameter.grad - gradient).norm() for parameter, gradient in pairs]).norm()
        total = torch.stack([gradient.norm() for gradient in self._gradients]).norm()
        return (logprobs - self._logprobs).abs().mean().item(), (missed / total).item()

    def compare(self, check: Check, runner: TreeRunner) -> None:
        """In bf16 the tree may be twice as far from fp32 as plain code in bf16 is."""
        self.model.zero_grad()
        result = runner.backward(TokenTree(self.sequences), uneven_loss, entropy=self._entropy)
        names = ("log-probabilities off by", "gradient off by")
        for name, ours, plain in zip(names, self.errors(result.logprobs), self._rounding, strict=True):
            check.at_most(name, ours, 2 * plain)

    def _trained(self) -> Iterable[Any]:
        return (parameter for parameter in self.model.parameters() if parameter.requires_grad)

    def _plain(self, dtype: torch.dtype) -> Tensor:
        self.model.zero_grad()
        device = self.model.device
        parts: list[Tensor] = []
        for sequence in self.sequences:
            tokens = torch.tensor(sequence, device=device)
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                logits = self.model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
            every = logits.float().log_softmax(-1)
            logprobs = every.gather(1, tokens[1:, None])[:, 0]
            places = torch.arange(len(logprobs), device=device) + sum(map(len, parts))
            uneven_loss(
                places, logprobs, -(every.exp() * every).sum(-1) if self._entropy else None
            ).backward()
            parts.append(logprobs.detach())
        return torch.cat(parts)
