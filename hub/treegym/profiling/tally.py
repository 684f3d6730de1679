"""Running totals of one environment's episodes. Only the reward is kept for each episode."""

import math
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from treegym.profiling.identity import content_hash
from treegym.profiling.savings import TokenCounts
from treegym.rollout.shortcuts import Wins
from treegym.runs.episodes import Episode
from treegym.runs.estimates import differ, reaches
from treegym_sdk.manifest import Reward

_DETAIL_LIMIT = 2000


@dataclass(frozen=True, slots=True)
class Baseline:
    """What a scripted policy got on a task. No reward means that the episode failed, or did not apply."""

    reward: float | None
    solved: bool
    applies: bool = True


@dataclass(slots=True)
class TaskTally:
    id: str
    hash: str
    tags: tuple[tuple[str, str], ...]
    rewards: "array[float]" = field(default_factory=lambda: array("d"))
    scored: int = 0
    """A bit for each rollout that has its reward."""
    solved: int = 0
    failed: int = 0
    turns: int = 0
    baselines: dict[str, Baseline] = field(default_factory=dict)
    """By the policy's name: `idle`, `oracle` or a shortcut's."""

    def baseline_reward(self, policy: str) -> float | None:
        return self.baselines[policy].reward if policy in self.baselines else None

    @property
    def mean(self) -> float | None:
        return math.fsum(self.rewards) / len(self.rewards) if self.rewards else None

    @property
    def signal(self) -> bool:
        return bool(self.rewards) and differ(min(self.rewards), max(self.rewards))

    @property
    def outcome(self) -> str:
        if not self.rewards:
            return "failed"
        return "never" if not self.solved else "always" if self.solved == len(self.rewards) else "mixed"


@dataclass
class Total:
    """The sum of a quantity over the episodes that report it."""

    count: int = 0
    sum: float = 0.0
    min: float = math.inf
    max: float = -math.inf

    def add(self, value: float) -> None:
        self.count += 1
        self.sum += value
        self.min = min(self.min, value)
        self.max = max(self.max, value)


class Tally:
    def __init__(self, name: str, rollouts: int, scale: Reward) -> None:
        self.name = name
        self.rollouts = rollouts
        self.scale = scale
        self.tasks: dict[str, TaskTally] = {}
        self.totals: dict[str, defaultdict[str, Total]] = {
            kind: defaultdict(Total) for kind in ("components", "metrics", "stop_reasons", "behaviour")
        }
        self.failures: Counter[str] = Counter()
        self.failure_examples: dict[str, tuple[str, str]] = {}
        self.usage: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.tokens = TokenCounts()
        self.by_code: defaultdict[tuple[str | None, int | None], Total] = defaultdict(Total)
        """Rewards by the code and the rules version that scored them."""
        self.wins = Wins()
        self.replayed: dict[str, str] | None = None
        """The `task_id` and `player` of the win that was replayed."""
        self._trees: defaultdict[str, set[int]] = defaultdict(set)
        self._tag_sets: dict[tuple[tuple[str, str], ...], tuple[tuple[str, str], ...]] = {}

    def expect(self, task_id: str, data: dict[str, Any]) -> TaskTally:
        """Register a task, so that rows follow the environment's order and not the episodes'."""
        if task_id not in self.tasks:
            tags = _tags(data.get("tags"))
            tags = self._tag_sets.setdefault(tags, tags)
            self.tasks[task_id] = TaskTally(task_id, content_hash(task_id, data), tags)
        return self.tasks[task_id]

    def played(self) -> list[TaskTally]:
        return [task for task in self.tasks.values() if task.rewards or task.failed]

    def is_scored(self, task_id: str, rollout: int) -> bool:
        return task_id in self.tasks and bool(self.tasks[task_id].scored >> rollout & 1)

    def solves(self, episode: Episode) -> bool:
        if episode.reward is None or episode.success is not None:
            return bool(episode.success)
        return reaches(episode.reward, self.scale.success)

    def add(self, episode: Episode) -> None:
        task = self.expect(episode.task_id, episode.task)
        for spender, usage in episode.usage.items():
            self.usage[spender].update(vars(usage))
        if episode.reward is None:
            task.failed += 1
            cause = episode.failure or "unknown"
            self.failures[cause] += 1
            self.failure_examples.setdefault(
                cause, (task.id, (episode.failure_detail or "")[-_DETAIL_LIMIT:])
            )
        else:
            self._add_scored(task, episode, episode.reward)
        if len(task.rewards) + task.failed >= self.rollouts:
            self._trees.pop(task.id, None)

    def _add_scored(self, task: TaskTally, episode: Episode, reward: float) -> None:
        task.rewards.append(reward)
        task.scored |= 1 << episode.rollout
        if self.solves(episode):
            task.solved += 1
            self.wins.add(episode)
        self.by_code[episode.code, episode.rules_version].add(reward)
        task.turns += len(episode.turns)
        self.tokens.add(episode, self._trees[task.id])
        replies = [
            message for turn in episode.turns for message in episode.messages[turn.index : turn.index + 1]
        ]
        behaviour = {
            "turns": len(episode.turns),
            "tool_calls": sum(len(reply.get("tool_calls") or ()) for reply in replies),
            "cut_replies": sum(turn.finish_reason == "length" for turn in episode.turns),
        }
        for kind, values in (
            ("components", episode.components),
            ("metrics", episode.metrics),
            ("stop_reasons", {str(episode.stop_reason): reward}),
            ("behaviour", behaviour),
        ):
            for name, value in values.items():
                self.totals[kind][name].add(value)


def _tags(tags: object) -> tuple[tuple[str, str], ...]:
    if isinstance(tags, dict):
        return tuple((str(name), str(value)) for name, value in tags.items())
    # A column of a user's task file may be called `tags` and hold anything.
    values = tags if isinstance(tags, list) else [] if tags in (None, "") else [tags]
    return tuple(("tags", value) for value in dict.fromkeys(map(str, values)))
