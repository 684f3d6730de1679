"""Each figure against a value worked out in another way: by enumeration, by hand or by simulation."""

import itertools
import json
import math
import random
import statistics

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tests.support.profiles import made_up, profile_of
from treegym.runs.episodes import StopReason, Turn, Usage
from treegym.runs.estimates import mean_interval, signal_by_group_size
from treegym_sdk import assistant, system, user


def coin_groups(rng, chance, tasks, rollouts):
    return [[float(rng.random() < p) for _ in range(rollouts)] for p in [chance(rng) for _ in range(tasks)]]


def over_subsets(groups, k, test):
    return statistics.fmean(
        statistics.fmean(map(test, itertools.combinations(group, k))) for group in groups if len(group) >= k
    )


def test_figures_match_enumeration_and_leave_failures_out():
    rng = random.Random(0)
    played = [[rng.choice([0.0, 0.0, 0.25, 1.0, 1.0, None]) for _ in range(6)] for _ in range(30)]
    played += [[1.0] * 6, [0.0] * 6, [None] * 6, [1.0, *[None] * 5]]
    groups = [kept for group in played if (kept := [reward for reward in group if reward is not None])]
    rewards = [reward for group in groups for reward in group]
    profile = profile_of(played)

    assert (profile["episodes"], profile["failed"]) == (204, 204 - len(rewards))
    assert profile["mean_reward"] == approx(statistics.fmean(rewards))
    assert profile["std"] == approx(statistics.stdev(rewards))
    assert profile["success_rate"] == approx(rewards.count(1) / len(rewards))
    quartiles = [profile["quantiles"][point] for point in ("p25", "median", "p75")]
    assert quartiles == approx(statistics.quantiles(rewards, method="inclusive"))
    assert {bar["low"]: bar["episodes"] for bar in profile["histogram"]} == {
        r: rewards.count(r) for r in rewards
    }
    assert profile["signal_fraction"] == approx(
        statistics.fmean(len(set(g)) > 1 for g in groups if len(g) > 1)
    )
    assert profile["outcomes"] == {
        "always": sum(set(group) == {1} for group in groups),
        "mixed": sum(1 in group and set(group) != {1} for group in groups),
        "never": sum(1 not in group for group in groups),
        "failed": 1,
    }
    for k in range(1, 7):
        assert profile["pass_at_k"][str(k)] == approx(over_subsets(groups, k, lambda some: 1 in some))
        assert profile["pass_all_k"][str(k)] == approx(over_subsets(groups, k, lambda some: set(some) == {1}))
    assert profile["signal_by_group_size"]["2"] == approx(over_subsets(groups, 2, lambda s: len(set(s)) > 1))
    whole = [group for group in groups if len(group) == 6]
    assert signal_by_group_size(whole, [4])[4] == approx(over_subsets(whole, 4, lambda s: len(set(s)) > 1))


def test_continuous_rewards_fall_in_equal_bins():
    histogram = profile_of([[(10 * task + n) / 199 for n in range(10)] for task in range(20)])["histogram"]
    assert [bar["episodes"] for bar in histogram] == [10] * 20
    assert (histogram[0]["low"], histogram[-1]["high"]) == (0, 1)


@pytest.mark.parametrize(
    ("chance", "mean", "tasks", "rollouts"),
    [
        (lambda rng: rng.random(), 0.5, 40, 8),
        (lambda rng: 0.3, 0.3, 30, 4),
        (lambda rng: rng.choice([0.02, 0.98]), 0.5, 30, 16),
        (lambda rng: rng.betavariate(0.5, 4.5), 0.1, 50, 8),
        (lambda rng: rng.random(), 0.5, 100, 1),
    ],
    ids=["varied", "alike", "all-or-nothing", "hard", "one-rollout"],
)
def test_interval_covers_the_true_mean(chance, mean, tasks, rollouts):
    trials = [
        mean_interval(coin_groups(random.Random(seed), chance, tasks, rollouts), 0, 1) for seed in range(200)
    ]
    assert statistics.fmean(low <= mean <= high for low, high in trials) >= 0.93
    samples = (coin_groups(random.Random(seed), chance, tasks, rollouts) for seed in range(200))
    spread = statistics.stdev(statistics.fmean(map(statistics.fmean, groups)) for groups in samples)
    assert statistics.fmean(high - low for low, high in trials) < 1.4 * 3.92 * spread


@pytest.mark.parametrize("tasks", [2, 3, 5, 8])
def test_interval_errs_on_the_safe_side_with_few_tasks(tasks):
    rngs = map(random.Random, range(200))
    trials = [
        mean_interval(coin_groups(rng, lambda r: r.betavariate(0.4, 1.6), tasks, 4), 0, 1) for rng in rngs
    ]
    assert statistics.fmean(low <= 0.2 <= high for low, high in trials) >= 0.92


def test_interval_nears_the_t_interval_of_task_means():
    rng = random.Random(1)
    groups = [
        [level + rng.gauss(0, 1) for _ in range(4)] for level in [rng.gauss(50, 5) for _ in range(2000)]
    ]
    means = list(map(statistics.fmean, groups))
    half = 1.961 * statistics.stdev(means) / math.sqrt(2000)
    mean = statistics.fmean(means)
    assert mean_interval(groups, 30, 70) == approx([mean - half, mean + half], abs=half / 20)


def test_equal_rewards_give_an_interval_that_only_more_tasks_narrow():
    assert mean_interval([[0.0] * 4] * 10, 0, 1) == approx(
        [0, 0.3085], abs=1e-4
    )  # Clopper-Pearson for 0 of 10
    assert mean_interval([[1.0] * 400] * 10, 0, 1) == approx([0.6915, 1], abs=1e-4)
    assert mean_interval([[0.0] * 4] * 100, 0, 1) == approx([0, 0.0362], abs=1e-4)
    assert mean_interval([[0.0, 1.0]], 0, 1) is None


@given(st.lists(st.lists(st.floats(-1e9, 1e9) | st.none(), min_size=1, max_size=5), min_size=1, max_size=6))
def test_any_rewards_give_finite_figures_and_an_interval_round_the_mean(groups):
    profile = profile_of(groups)
    json.dumps(profile, allow_nan=False)
    assert sum(bar["episodes"] for bar in profile["histogram"]) == profile["episodes"] - profile["failed"]
    if interval := profile["interval"]:
        assert interval[0] - 1e-5 <= profile["mean_reward"] <= interval[1] + 1e-5


def test_rounding_is_no_signal():
    profile = profile_of([[0.1 + 0.2, 0.3], [0.1, 0.10000000149011612], [0.3 - 0.1 - 0.2, 0.0]])
    assert profile["signal_fraction"] == 0
    assert set(profile["signal_by_group_size"].values()) == {0}
    assert len(profile["histogram"]) == 3
    assert profile_of([[0.3, 0.30001]])["signal_fraction"] == 1


@pytest.mark.parametrize(("a", "b"), [(0.3, 2.0), (1.0, 1.0)])
def test_signal_for_larger_groups_than_were_played(a, b):
    groups = coin_groups(random.Random(2), lambda rng: rng.betavariate(a, b), 4000, 4)
    for size, estimate in signal_by_group_size(groups, [2, 8, 32]).items():
        alike = (mpmath.beta(a + size, b) + mpmath.beta(a, b + size)) / mpmath.beta(a, b)
        assert estimate == approx(1 - float(alike), abs=0.03)


def test_tree_tokens_by_hand():
    def episode(rollout, second):
        messages = [system("s"), user("q"), assistant("a"), user("r"), assistant(second)]
        turns = [Turn(0, 2, prompt_tokens=100, completion_tokens=10), Turn(0, 4, 0, "stop", 130, 5)]
        return made_up(0, rollout, 1.0, messages=messages, turns=turns)

    tree = profile_of([[episode(0, "x"), episode(1, "y"), episode(2, "y")]])["tree"]
    assert (tree["per_turn_tokens"], tree["per_episode_tokens"]) == (3 * (110 + 135), 3 * 135)
    assert (tree["tree_tokens"], tree["from_characters"]) == (130 + 5 + 5, False)


def test_a_replaced_context_starts_a_new_row():
    messages = [user("map"), assistant("Up"), user("map"), assistant("Down")]
    turns = [Turn(0, 1, 0, "stop", 30, 1), Turn(2, 3, 0, "stop", 30, 1)]
    tree = profile_of([[made_up(0, 0, 1.0, messages=messages, turns=turns)]])["tree"]
    assert (tree["per_turn_tokens"], tree["per_episode_tokens"], tree["tree_tokens"]) == (62, 62, 32)


def test_breakdowns_and_cost_by_hand():
    usage = {"policy": Usage(2, 30, 4, 1.5), "role:user": Usage(1, 7, 2, 0.25)}
    cut = {"turns": [Turn(0, 1, finish_reason="length")], "stop_reason": StopReason.CONTEXT}
    episodes = [
        made_up(0, 0, 0.9, components={"goal": 1.0, "penalty": -0.1}, usage=usage),
        made_up(0, 1, 0.0, components={"goal": 0.0}, usage=usage, **cut),
        made_up(0, 2, None, components={"goal": 5.0}, usage=usage),
    ]
    profile = profile_of([episodes])
    assert {row["name"]: row["mean"] for row in profile["components"]} == {"goal": 0.5, "penalty": -0.05}
    assert {row["reason"]: row["mean_reward"] for row in profile["stop_reasons"]} == {
        "terminated": 0.9,
        "context": 0,
    }
    assert [(row["cause"], row["episodes"]) for row in profile["failures"]] == [("server", 1)]
    assert profile["behaviour"]["truncated_fraction"] == profile["behaviour"]["cut_reply_fraction"] == 0.5
    assert [list(row.values()) for row in profile["cost"]] == [
        ["policy", 6, 90, 12, 4.5],
        ["role:user", 3, 21, 6, 0.75],
    ]
    assert "--max-tokens" in profile["verdict"]["warnings"][0]


@pytest.mark.parametrize(
    ("groups", "label", "advice"),
    [
        ([[0.0, 1.0], [0.0, 0.0]], "train", "--from-profile"),
        ([[0.0, 0.2], [0.0, 0.0]], "too_hard", "partial rewards"),
        ([[-0.1, -0.3]] * 5, "too_hard", "Nothing is solved"),
        ([[-0.1, -0.3]] * 20 + [[0.0, 1.0]], "train", "Success differs on only 1;"),
        ([[1.0, 1.0]] * 5, "too_easy", "harder tasks"),
        ([[0.0, 0.0]] * 5, "too_hard", "easier tasks"),
        ([[0.0, 0.0]] * 9 + [[0.0, 1.0]], "too_hard", "Groups of 8"),
        ([[0.0, 0.0], [1.0, 1.0]], "no_signal", "temperature"),
        ([[0.0], [1.0]], "undecided", "--rollouts"),
        ([[0.0, 1.0, None]], "too_many_failures", "server"),
    ],
)
def test_verdict(groups, label, advice):
    verdict = profile_of(groups)["verdict"]
    assert verdict["label"] == label
    assert advice in verdict["text"]


@pytest.mark.parametrize(
    ("tasks", "planned", "split", "label"),
    [
        (3, 500, "train", "undecided"),
        (3, 4, "train", "train"),
        (100, 500, "train", "train"),
        (3, None, "test", "held_out"),
    ],
)
def test_train_on_it_needs_enough_of_the_training_split(tasks, planned, split, label):
    verdict = profile_of([[0.0, 1.0]] * tasks, split=split, planned=planned)["verdict"]
    assert verdict["label"] == label
    assert ("--from-profile" in verdict["text"]) == (label == "train")
