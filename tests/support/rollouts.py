"""Episodes through the real rollout loop, without a profile around them."""

import asyncio

from treegym.config.loader import load_env_settings
from treegym.config.schema import EnvSettings
from treegym.models.base import Reply
from treegym.models.scripted import ScriptedPolicy
from treegym.rollout.loaded_env import open_env
from treegym.rollout.loop import Job, play


class Scripted:
    """A stand-in model: `answer(request)` gives text, a message or a `Reply`, and may be async."""

    name = "stand-in"

    def __init__(self, answer):
        self.answer, self.requests = answer, []

    def conversation(self):
        return self

    async def reply(self, request):
        self.requests.append(request)
        result = self.answer(request)
        result = await result if asyncio.iscoroutine(result) else result
        return result if isinstance(result, Reply) else Reply.of(result, 0)

    async def close(self):
        pass


async def play_async(env, policy, *, limit=8, rollouts=1, lockstep=False, concurrency=128, **settings):
    settings = load_env_settings(env, **settings) if env else EnvSettings(**settings)
    policy = ScriptedPolicy(policy) if isinstance(policy, str) else policy
    async with open_env(settings) as loaded:
        tasks = (await loaded.tasks("train"))[:limit]
        jobs = [Job(loaded, task, rollout, seed=7 + rollout) for task in tasks for rollout in range(rollouts)]
        played = [pair async for pair in play(jobs, policy, concurrency=concurrency, lockstep=lockstep)]
    return [episode for _, episode in sorted(played, key=lambda pair: jobs.index(pair[0]))]


def play_all(env, policy="oracle", **settings):
    """The episodes of the first training tasks, in order."""
    return asyncio.run(play_async(env, policy, **settings))
