"""Each loss against its paper's formula, worked out here with plain floats."""

import math

import pytest
import torch

from treegym_trainer.algorithms import losses
from treegym_trainer.algorithms.settings import AlgorithmSettings

OLD = [0.2, 0.4, 0.4, 0.1]
NEW = [0.1, 0.4, 0.5, 0.6]  # ratios 0.5, 1, 1.25 and 6


def evaluate(name, advantage, new=NEW, **changes):
    """Each token's loss, and the gradient of their sum with respect to the log-probabilities."""
    settings = AlgorithmSettings(name=name, **changes)
    logprobs = torch.tensor(new, dtype=torch.float64).log().requires_grad_()
    old = torch.tensor(OLD, dtype=torch.float64).log()
    if settings.ratio == "turn":
        old = losses.turn_ratio_anchor(logprobs.detach(), old, [4])
    values = losses.LOSSES[settings.loss](logprobs, old, torch.full([4], advantage), settings)
    values.sum().backward()
    return values.tolist(), logprobs.grad.tolist()


def test_grpo_clips_only_the_side_that_the_advantage_pushes_towards():
    assert evaluate("grpo", 2.0) == (pytest.approx([-1, -2, -2.4, -2.4]), pytest.approx([-1, -2, 0, 0]))
    assert evaluate("grpo", -2.0) == (pytest.approx([1.6, 2, 2.5, 12]), pytest.approx([0, 2, 2.5, 12]))


def test_dapo_clips_higher():
    assert evaluate("dapo", 2.0) == (pytest.approx([-1, -2, -2.5, -2.56]), pytest.approx([-1, -2, -2.5, 0]))


def test_gspo_clips_the_geometric_mean_of_the_ratios():
    ratio = (0.5 * 1 * 1.25 * 6) ** (1 / 4)
    assert evaluate("gspo", -2.0) == (pytest.approx([2 * ratio] * 4), pytest.approx([2 * ratio] * 4))
    assert evaluate("gspo", 2.0) == (pytest.approx([-2 * 1.0004] * 4), [0] * 4)


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    weights = [0.5, 1, 1.25, 5]
    values, gradient = evaluate("cispo", 2.0)
    assert values == pytest.approx([-2 * w * math.log(p) for w, p in zip(weights, NEW, strict=True)])
    assert gradient == pytest.approx([-2 * w for w in weights])


def test_the_kl_estimate_averages_to_the_divergence():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    estimates = losses.kl_estimate(policy.log(), reference.log())
    assert estimates[2].item() == pytest.approx(4 - math.log(4) - 1)
    divergence = 0.7 * math.log(7 / 3) + 0.2 * math.log(2 / 3) + 0.1 * math.log(1 / 4)
    assert (policy @ estimates).item() == pytest.approx(divergence)


def test_importance_weights_are_truncated_from_above():
    weights = losses.importance_weights(torch.tensor(NEW).log(), torch.tensor(OLD).log(), 2.0)
    assert weights.tolist() == pytest.approx([0.5, 1, 1.25, 2])


@pytest.mark.parametrize("name", losses.LOSSES)
def test_a_huge_ratio_leaves_the_gradient_finite(name):
    logprobs = torch.tensor([-1.0], requires_grad=True)
    losses.LOSSES[name](logprobs, torch.tensor([-200.0]), torch.ones(1), AlgorithmSettings()).sum().backward()
    assert logprobs.grad.isfinite().all()
