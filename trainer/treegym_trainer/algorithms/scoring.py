"""From groups of episodes to what the optimiser sees: tokens, advantages and loss weights.

An episode counts once in its group however many turns it has, and a failed one does not count at all.
Loss weights are normalised over a whole minibatch, so splitting it later cannot change the gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from treegym.trainer_api import Episode, TokenPath, Trace, find_function
from treegym_trainer.algorithms.advantages import (
    ADVANTAGES,
    any_differ,
    group_advantages,
    overlong_penalty,
    turn_advantages,
)
from treegym_trainer.algorithms.settings import AlgorithmSettings

Group = list[Episode]
"""The rollouts of one task."""


@dataclass(frozen=True)
class Sample:
    """One turn. Each of its sampled tokens adds `weight` times its loss to the total."""

    trace: Trace
    advantage: float
    weight: float


def scored(group: Sequence[Episode]) -> Group:
    return [episode for episode in group if episode.reward is not None]


def rewards(group: Sequence[Episode]) -> list[float]:
    return [episode.reward for episode in group if episode.reward is not None]


def has_signal(group: Group) -> bool:
    return any_differ(rewards(group))


def sampled_tokens(episode: Episode) -> int:
    return sum(len(trace.completion) for trace in episode.traces)


class Scorer:
    def __init__(self, settings: AlgorithmSettings, max_tokens: int) -> None:
        self._settings = settings
        self._max_tokens = max_tokens
        self._advantage = find_function("advantage", settings.advantage, ADVANTAGES)

    def score(self, groups: Sequence[Group]) -> list[list[Sample]]:
        """The samples of each minibatch."""
        kept = [scored(group) for group in groups if any(map(sampled_tokens, scored(group)))]
        count = min(self._settings.minibatches, len(kept))
        return [self._minibatch(kept[first::count]) for first in range(count)]

    def _minibatch(self, groups: Sequence[Group]) -> list[Sample]:
        episodes = [episode for group in groups for episode in group]
        advantages = [turns for group in groups for turns in self._advantages(group)]
        weights = self._weights([sampled_tokens(episode) for episode in episodes])
        return [
            Sample(trace, advantage, weight)
            for episode, turns, weight in zip(episodes, advantages, weights, strict=True)
            for trace, advantage in zip(episode.traces, turns, strict=True)
            if trace.completion
        ]

    def _weights(self, lengths: Sequence[int]) -> list[float]:
        """Each episode's loss weight per token."""
        match self._settings.average:
            case "token":
                return [1 / sum(lengths)] * len(lengths)
            case "sequence":
                return [1 / (len(lengths) * max(1, length)) for length in lengths]
            case "constant":
                return [1 / (len(lengths) * self._max_tokens)] * len(lengths)

    def _advantages(self, group: Group) -> list[list[float]]:
        """Indexed [episode][turn]."""
        share = self._settings.turn_share
        totals = [
            reward + self._penalty(episode) for episode, reward in zip(group, rewards(group), strict=True)
        ]
        by_episode = group_advantages(totals, self._advantage)
        if not share:
            return [[value] * len(episode.traces) for episode, value in zip(group, by_episode, strict=True)]
        by_turn = turn_advantages(
            [[TokenPath.of(trace.prompt).digest() for trace in episode.traces] for episode in group],
            [_turn_rewards(episode, total) for episode, total in zip(group, totals, strict=True)],
            self._settings.discount,
            self._advantage,
        )
        return [
            [(1 - share) * value + share * turn for turn in turns]
            for value, turns in zip(by_episode, by_turn, strict=True)
        ]

    def _penalty(self, episode: Episode) -> float:
        longest = max((len(trace.completion) for trace in episode.traces), default=0)
        return overlong_penalty(longest, self._max_tokens, self._settings.overlong_share)


def _turn_rewards(episode: Episode, total: float) -> list[float]:
    """What no turn earned by itself (a final grade, a workflow's result, a penalty) goes to the last."""
    if not episode.traces:
        return []
    earlier = [turn.reward for turn in episode.turns[: len(episode.traces) - 1]]
    return [*earlier, total - sum(earlier)]
