"""AdamW over the trained parameters, in place: a step allocates nothing of the model's size."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treegym.errors import RunError
from treegym_trainer.config import OptimizerSettings
from treegym_trainer.errors import AFTER_NAN


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """For step 1, 2, ... `steps`: a linear warm-up, a constant stretch, and a decay to `final_share`."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    start = max(settings.warmup_steps, settings.decay_after)
    span = max(1, (settings.decay_steps or steps) - start)
    done = min(1.0, max(0, step - 1 - start) / span)
    factor = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.decay]
    return settings.learning_rate * (settings.final_share + (1 - settings.final_share) * factor)


class Optimizer:
    def __init__(self, parameters: Mapping[str, Tensor], settings: OptimizerSettings) -> None:
        self._parameters = dict(parameters)
        self._max_norm = settings.max_grad_norm
        self._adam = torch.optim.AdamW(
            self._parameters.values(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        # torch would make the state at the first step, too late to load a checkpoint into it.
        for parameter in self._parameters.values():
            self._adam.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def reset(self) -> None:
        """Set the moments and the count of updates to zero."""
        for state in self._adam.state.values():
            for tensor in state.values():
                tensor.zero_()

    def tensors(self) -> dict[str, Tensor]:
        """The weights and the optimiser's state, not copied: loading into these restores the run."""
        tensors = {}
        for name, parameter in self._parameters.items():
            state = self._adam.state[parameter]
            tensors[f"weight/{name}"] = parameter.detach()
            tensors[f"updates/{name}"] = state["step"].view(1)
            tensors[f"mean/{name}"] = state["exp_avg"]
            tensors[f"square/{name}"] = state["exp_avg_sq"]
        return tensors

    def step(self, lr: float) -> float:
        """Clip, apply and drop the gradient, and return its norm before clipping."""
        total = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters.values() if p.grad is not None]
        )
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if not math.isfinite(norm):
            raise RunError(f"The gradient is {norm}, so it was not applied. {AFTER_NAN}")
        if norm > self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_norm, total)
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._adam.zero_grad()
        return norm

    def drop(self) -> float:
        """Drop the gradient without applying it. The norm that is reported for it is 0."""
        self._adam.zero_grad()
        return 0.0
