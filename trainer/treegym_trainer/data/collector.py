"""Plays the episodes of each step. Groups keep the order of their jobs, whenever they finish.

Step `n` starts once the weights of step `n - 1 - staleness` are with the sampler, so no turn is trained
on more than `staleness` steps after it was sampled. With a staleness of 0 that is synchronous training.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

from treegym.trainer_api import Episode, FailureLimit, Job, LoadedEnv, StopReason, episode_seed, play
from treegym_trainer.algorithms.scoring import Group, has_signal, scored
from treegym_trainer.config import TrainConfig
from treegym_trainer.data.curriculum import Assignment, Curriculum
from treegym_trainer.data.task_order import Pool, TaskOrder
from treegym_trainer.sampling.policy import Policy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    played: list[Group]
    kept: list[Group]
    """What is trained on: all that was played, unless dynamic sampling chose among it."""


class Collector:
    def __init__(self, config: TrainConfig, curriculum: Curriculum, policy: Policy) -> None:
        self._config = config
        self._curriculum = curriculum
        self._policy = policy
        self._ahead: dict[int, asyncio.Task[Batch]] = {}
        self.failures = FailureLimit(config.max_failures)

    async def batch(self, step: int) -> Batch:
        """Call it when the sampler has the weights of `step - 1`."""
        settings = self._config.train
        for coming in range(step, min(step + settings.staleness, settings.last_step) + 1):
            if coming not in self._ahead:
                self._ahead[coming] = asyncio.create_task(self._collect(coming))
        batch = await self._ahead[step]
        del self._ahead[step]
        return batch

    async def evaluate(self, step: int) -> list[Group]:
        """The same tasks and seeds every time, so that two evaluations differ only by the weights."""
        return await self._play(self._curriculum.tests, self._config.train.eval_rollouts, step, "test")

    def evaluates(self, step: int) -> bool:
        settings = self._config.train
        ends_stage = step in (settings.warm_steps, settings.last_step)
        return bool(self._curriculum.tests) and (ends_stage or step % settings.eval_every == 0)

    async def close(self) -> None:
        for task in self._ahead.values():
            task.cancel()
        await asyncio.gather(*self._ahead.values(), return_exceptions=True)

    async def _collect(self, step: int) -> Batch:
        settings = self._config.train
        size, refills, rl_step = settings.batch, settings.algorithm.refills, step - 1 - settings.warm_steps
        tasks = self._curriculum.order.take(rl_step * size, size)
        played = await self._play(tasks, settings.rollouts, step, f"{step}")
        if not refills:
            return Batch(played, played)
        # Each environment keeps its quota of the batch, or the one with most signal would fill it.
        quota = Counter(loaded for loaded, _ in tasks)
        kept = _with_signal(quota, tasks, played)
        for refill in range(refills):
            if not quota.total():
                break
            envs = TaskOrder([Pool([loaded], free) for loaded, free in quota.items()], "").take(0, size)
            start = (rl_step * refills + refill) * size
            tasks = [
                task
                for loaded, count in Counter(envs).items()
                for task in self._curriculum.spares[loaded].take(start, count)
            ]
            groups = await self._play(tasks, settings.rollouts, step, f"{step}+{refill}")
            played += groups
            kept += _with_signal(quota, tasks, groups)
        if not kept:
            logger.warning(
                f"in step {step}, none of {len(played)} tasks had rollouts with different rewards. "
                "`treegym profile` tells whether the tasks are too hard or too easy."
            )
        return Batch(played, kept or played[:1])

    async def _play(self, tasks: Sequence[Assignment], rollouts: int, step: int, salt: str) -> list[Group]:
        config = self._config
        jobs = [
            [
                Job(loaded, task, rollout, episode_seed(config.seed, salt, slot, rollout))
                for rollout in range(rollouts)
            ]
            for slot, (loaded, task) in enumerate(tasks)
        ]
        # A server batches by arrival whatever we do, so waiting for the slowest episode would buy nothing.
        lockstep = self._policy.sampler.repeatable and not config.train.staleness
        in_order = [job for group in jobs for job in group]
        episodes: dict[int, Episode] = {}
        async with aclosing(
            play(in_order, self._policy, concurrency=config.concurrency, lockstep=lockstep)
        ) as ended:
            async for job, episode in ended:
                episode.info["step"] = step
                episodes[id(job)] = episode
        for job in in_order:
            self.failures.add(episodes[id(job)])
        if not scored(list(episodes.values())):
            self.failures.check()
        if all(e.stop_reason == StopReason.CONTEXT and not e.traces for e in episodes.values()):
            logger.warning(
                f"in step {step}, no prompt fitted the model's context, so the model never replied. "
                "Use a model with a longer context, raise model.context_length, or shorten the prompts."
            )
        return [[episodes[id(job)] for job in group] for group in jobs]


def _with_signal(quota: Counter[LoadedEnv], tasks: Sequence[Assignment], groups: list[Group]) -> list[Group]:
    """The groups with signal, up to each environment's quota. Counts `quota` down."""
    kept = []
    for (loaded, _), group in zip(tasks, groups, strict=True):
        if quota[loaded] and has_signal(group):
            quota[loaded] -= 1
            kept.append(group)
    return kept
