"""The built-in sampler against one batched call of transformers' `generate`, on groups of rollouts."""

import asyncio
from functools import partial
from typing import Any

import torch

from benchmarks.generate import generate_groups
from benchmarks.gpu_check.checks import Checks
from benchmarks.gpu_check.model import in_bfloat16, random_model
from benchmarks.tree_setup import medians
from treegym.config.schema import ModelSettings
from treegym_trainer.sampling.base import Sampler, SamplingRequest
from treegym_trainer.sampling.opening import open_policy

_TARGET = 5


def run(checks: Checks) -> None:
    tasks, rollouts, length, reply = checks.size((8, 8, 1024, 256), (2, 4, 32, 8))
    model, prompts = in_bfloat16(random_model(checks)), torch.randint(3, 4096, (tasks, length))
    settings = ModelSettings(
        name=str(checks.model_folder),
        dtype="bfloat16",
        context_length=2 * length,
        cache_memory=checks.size("8GB", "4MB"),
    )
    name = f"{tasks} prompts of {length:,} tokens × {rollouts} replies of {reply}"
    with checks.check(name) as check, asyncio.Runner() as loop:
        policy = loop.run(open_policy(settings, model))

        def sample() -> None:
            loop.run(_sample(policy.sampler, model, prompts.tolist(), rollouts, reply))

        try:
            check.note(f"{medians(sample, repeats=1)[0]:.3g} s for the first round")
            generate_groups(model, prompts, rollouts, 4)
            generate = partial(generate_groups, model, prompts, rollouts, reply)
            seconds = medians(sample, generate, repeats=checks.size(2, 1))
        finally:
            loop.run(policy.close())
        ours, theirs = (tasks * rollouts * reply / each for each in seconds)
        check.note(f"then {ours:,.0f} tokens/s against {theirs:,.0f}")
        check.target(ours >= _TARGET * theirs, f"{ours / theirs:.1f}× `generate` (target {_TARGET}×)")


async def _sample(sampler: Sampler, model: Any, prompts: list[list[int]], rollouts: int, reply: int) -> None:
    """One step's sampling, with what a step pays first: a release, an update and a cold KV cache."""
    await sampler.release()
    await sampler.update(model, 1)
    requests = [
        SamplingRequest(prompt, reply, seed=task * rollouts + rollout, group=str(task))
        for task, prompt in enumerate(prompts)
        for rollout in range(rollouts)
    ]
    completions = await asyncio.gather(*map(sampler.sample, requests))
    assert all(len(completion.tokens) == reply for completion in completions)
