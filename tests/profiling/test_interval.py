"""The 95% interval, on simulated task sets whose true mean is known."""

import numpy as np
import pytest
from pytest import approx

from tests.support.profiles import profile_of
from treegym.profiling.comparison import compare_profiles
from treegym.runs.estimates import mean_interval


def beta(a, b):
    return lambda rng, shape: rng.beta(a, b, shape), a / (a + b)


def two_kinds(share, high, low):
    return lambda rng, shape: np.where(rng.random(shape) < share, high, low), share * high + (1 - share) * low


def task_sets(tasks):
    """How to draw each task's chance of success, and the mean of that chance."""
    return {
        "easy": beta(2, 0.2),
        "varied": beta(1, 1),
        "alike": two_kinds(0, 0, 0.3),
        "all or nothing": two_kinds(0.5, 0.98, 0.02),
        "hard": beta(0.5, 4.5),
        "very hard": beta(0.05, 1.5),
        # The worst case: a sample has no solvable task one time in 20, and its few lucky wins hide that.
        "three solvable": two_kinds(3 / tasks, 1, 0.005),
    }


def simulate(kind, tasks, rollouts, graded, trials):
    """The share of intervals that cover the truth, and their width over that of the estimate's middle 95%."""
    rng = np.random.default_rng([tasks, rollouts, graded])
    chances, truth = task_sets(tasks)[kind]
    rewards = 1.0 * (rng.random((trials, tasks, rollouts)) < chances(rng, (trials, tasks, 1)))
    if graded:
        rewards, truth = 0.8 * rewards + 0.2 * rng.random(rewards.shape), 0.8 * truth + 0.1
    low, high = np.array([mean_interval(groups, 0, 1) for groups in rewards.tolist()]).T
    return np.mean((low <= truth) & (truth <= high)), np.mean(high - low) / (
        3.92 * rewards.mean((1, 2)).std()
    )


@pytest.mark.parametrize("graded", [False, True], ids=["binary", "graded"])
@pytest.mark.parametrize("kind", task_sets(10))
def test_it_covers_the_truth(kind, graded):
    for tasks in (10, 30):
        assert simulate(kind, tasks, 4, graded, 400)[0] >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize(("rollouts", "graded"), [(1, False), (8, False), (4, True)])
@pytest.mark.parametrize("tasks", [10, 30, 100, 500])
def test_it_covers_the_truth_at_every_size_and_is_not_needlessly_wide(tasks, rollouts, graded):
    for kind in task_sets(tasks) if tasks < 500 else ("easy", "very hard", "three solvable"):
        coverage, width = simulate(kind, tasks, rollouts, graded, 1000)
        print(f"{tasks} tasks x {rollouts}, {kind}: covers {coverage:.1%}, {width:.2f} times as wide")
        assert coverage >= 0.93
        assert width < {10: 2.6, 30: 1.7, 100: 1.3, 500: 1.25}[tasks]


@pytest.mark.parametrize("solved", [1, 3, 12, 29])
def test_the_ends_are_quantiles_of_the_bayesian_bootstrap(solved):
    rng = np.random.default_rng(0)
    means = np.array([1.0] * solved + list(0.1 * rng.random(30 - solved)))
    weights = rng.dirichlet([1] * 30 + [2 / 3], 40_000)
    drawn = [np.quantile(weights @ np.append(means, end), share) for end, share in ((0, 0.025), (1, 0.975))]
    assert mean_interval(means[:, None].tolist(), 0, 1) == approx(drawn, abs=0.005)


def test_a_comparison_allows_for_tasks_that_it_has_not_seen(tmp_path):
    """Were one task in 20 newly solved, an eighth of the samples of 40 would hold none."""
    profile_of([[1.0] + [0.0] * 7] + [[0.0] * 8] * 39, tmp_path / "a")
    profile_of([[0.0] * 8] * 39 + [[1.0] + [0.0] * 7], tmp_path / "b")
    result = compare_profiles(tmp_path / "a", tmp_path / "b")
    assert 0.05 < result["interval"][1] < 0.1 and result["success_interval"] == approx(result["interval"])
