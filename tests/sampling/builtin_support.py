"""Driving the built-in sampler, and the plain forward passes that it is compared with."""

import asyncio
import random

import pytest
import torch

from treegym_trainer.sampling.base import SamplingRequest
from treegym_trainer.sampling.builtin.replica import Replica
from treegym_trainer.sampling.builtin.sampler import BuiltinSampler

BYTES_PER_TOKEN = 2 * 2 * 16 * 4  # layers, key heads, key and value, fp32


def spell(ids):
    return "".join(f"<{id_}>" for id_ in ids)


def sampler_for(model, tokens=10_000, share=True, dtype=torch.float32, **options):
    replica = Replica(model, torch.device("cpu"), dtype, share)
    return BuiltinSampler(replica, spell, tokens * BYTES_PER_TOKEN, **options)


def watch(sampler):
    """A list that gains, for each forward pass from now on, how many tokens went through the model."""
    passes = []
    embedding = sampler.replica.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    return passes


def sample(sampler, requests):
    async def together():
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(together())


@torch.no_grad()
def plain_logprobs(model, prompt, tokens, temperature=1.0):
    logits = model(input_ids=torch.tensor([[*prompt, *tokens]]), use_cache=False).logits[0]
    return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


def assert_exact(model, requests, completions, tolerance=1e-4):
    for request, completion in zip(requests, completions, strict=True):
        expected = plain_logprobs(model, request.prompt, completion.tokens, request.temperature or 1)
        assert completion.logprobs == pytest.approx(expected, abs=tolerance)


def branching_requests(seed, count=12, longest=40):
    """Prompts that share random prefixes: duplicates, prefixes of each other and single tokens among them."""
    rng = random.Random(seed)
    prompts = [[9]]
    while len(prompts) < count:
        parent = rng.choice(prompts)
        kept = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        prompts.append(kept + rng.choices(range(3, 128), k=rng.choice([0, 1, longest])) or [4])
    return [
        SamplingRequest(p, rng.randint(1, 10), rng.choice([0, 0.7, 1]), seed=i) for i, p in enumerate(prompts)
    ]


def nudged(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model
