"""The built-in sampler's log-probabilities, on each of its paths, against the plain model in fp32."""

import asyncio
import copy
import random
from contextlib import AsyncExitStack
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.checks import Check, Checks
from benchmarks.gpu_check.model import in_bfloat16, random_model
from treegym_trainer.sampling.base import Completion, SamplingRequest
from treegym_trainer.sampling.builtin.paged import PagedCache
from treegym_trainer.sampling.builtin.paged_attention import paged_attention, plain_attention
from treegym_trainer.sampling.builtin.replica import Replica
from treegym_trainer.sampling.builtin.sampler import BuiltinSampler

Turns = list[tuple[list[int], Completion]]

_TEMPERATURE = 0.7
_NO_KERNEL = "The Triton kernel and CUDA graphs need a GPU, so plain attention stands in."


def run(checks: Checks) -> None:
    exact = random_model(checks)
    asyncio.run(_check_all(checks, in_bfloat16(copy.deepcopy(exact)), exact))


async def _check_all(checks: Checks, model: Any, exact: Any) -> None:
    async with AsyncExitStack() as stack:
        with checks.check("Gathered attention") as check:
            await _compare(check, checks, _open(stack, checks, model, paged=False), model, exact)
        with checks.check("The paged kernel, call by call") as check:
            await _compare_each_call(check, checks, _open(stack, checks, model, paged=True))
        with checks.check("With its own weights, as in asynchronous training") as check:
            sampler = _open(stack, checks, model, paged=True, share=False)
            first = await _compare(check, checks, sampler, model, exact)
            await sampler.release()
            same = await _play(checks, sampler) == first
            check.holds(same, f"from a cold cache again, the bits {'are the same' if same else 'differ'}")
        with checks.check("Recurrent states, with Qwen3.5's layers") as check:
            hybrid = _hybrid(checks)
            rounded = in_bfloat16(copy.deepcopy(hybrid))
            sampler = _open(stack, checks, rounded, paged=True)
            await _compare(check, checks, sampler, rounded, hybrid)
            graphs = _paged_cache(sampler).graphs
            check.holds(graphs, f"graphs are {'on' if graphs else 'off'}")
    await check_paged(checks, model, exact)


async def check_paged(checks: Checks, model: Any, exact: Any) -> None:
    """The path that a GPU takes. `exact` is the bf16 `model` in fp32. This changes what both train."""
    async with AsyncExitStack() as stack:
        sampler = None
        with checks.check("Sampling under CUDA graphs") as check:
            sampler = _open(stack, checks, model, paged=True)
            await _compare(check, checks, sampler, model, exact)
            graphs = _paged_cache(sampler).graphs
            check.holds(graphs, f"graphs are {'on' if graphs else 'off'}") if checks.on_gpu else check.note(
                _NO_KERNEL
            )
        for version, title in enumerate(("an update", "a release and an update") if sampler else (), 1):
            with checks.check(f"Sampling after {title}") as check:
                assert sampler
                if version == 2:
                    await sampler.release()
                _change_weights(model, exact)
                await sampler.update(model, version)
                await _compare(check, checks, sampler, model, exact)


@torch.no_grad()
def _hybrid(checks: Checks) -> Any:
    small = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads")}
    small |= {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")}
    model = random_model(checks, model_type="qwen3_5_text", num_hidden_layers=4, **checks.size({}, small))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(-4)  # states fade slowly, so that a wrong one shows
    return model


def _open(
    stack: AsyncExitStack, checks: Checks, model: Any, paged: bool, share: bool = True
) -> BuiltinSampler:
    replica = Replica(model, torch.device(checks.device), torch.bfloat16, share=share)
    memory, context = checks.size((2 * 2**30, 8192), (2**22, 512))
    sampler = BuiltinSampler(replica, str, memory, context=context, paged=paged, claim=not share)
    stack.push_async_callback(sampler.close)
    return sampler


def _paged_cache(sampler: BuiltinSampler) -> PagedCache:
    cache = getattr(sampler.engine.runner, "cache", None)
    assert isinstance(cache, PagedCache), "the sampler fell back from paged attention"
    return cache


async def _play(checks: Checks, sampler: BuiltinSampler) -> Turns:
    """Two turns of groups with short and long prompts. Replies end at different times, so batches vary."""
    rng, turns = random.Random(0), []

    async def episode(tokens: list[int], number: int) -> None:
        for turn in range(2):
            request = SamplingRequest(tokens, 3 + 5 * number % 14, _TEMPERATURE, seed=2 * number + turn)
            completion = await sampler.sample(request)
            turns.append((tokens, completion))
            tokens = tokens + completion.tokens + rng.choices(range(3, 4096), k=1 + 9 * number)

    prompts = [rng.choices(range(3, 4096), k=k) for k in checks.size((3, 300, 4500), (3, 30, 150))]
    await asyncio.gather(*(episode(prompt, number) for number, prompt in enumerate(3 * prompts)))
    return turns


async def _compare(check: Check, checks: Checks, sampler: BuiltinSampler, model: Any, exact: Any) -> Turns:
    """The sampler may be twice as far from fp32 as the plain model in bf16 is, or thrice at its worst."""
    turns = await _play(checks, sampler)
    expected, rounded = (torch.cat([_logprobs(each, *turn) for turn in turns]) for each in (exact, model))
    found = torch.tensor([value for _, completion in turns for value in completion.logprobs])
    ours, plain = (found - expected).abs(), (rounded - expected).abs()
    check.at_most(f"{len(found)} log-probabilities off by", ours.mean().item(), 2 * plain.mean().item())
    check.at_most("at worst", ours.max().item(), 3 * plain.max().item())
    return turns


async def _compare_each_call(check: Check, checks: Checks, sampler: BuiltinSampler) -> None:
    errors = []

    def compared(*arguments: Any) -> Tensor:
        found, expected = paged_attention(*arguments), plain_attention(*arguments).float()
        errors.append((found - expected).norm() / expected.norm())
        return found

    cache = _paged_cache(sampler)
    cache.graphs, cache.attention = False, compared
    await _play(checks, sampler)
    if checks.on_gpu:
        check.at_most(f"the worst of {len(errors)} calls is off by", torch.stack(errors).max().item(), 0.02)
    else:
        check.not_run(_NO_KERNEL)


@torch.no_grad()
def _logprobs(model: Any, prompt: list[int], completion: Completion) -> Tensor:
    reply = completion.tokens
    ids = torch.tensor([prompt + reply[:-1]], device=model.device)
    logits = model(input_ids=ids, logits_to_keep=len(reply), use_cache=False).logits[0].float()
    return (logits / _TEMPERATURE).log_softmax(-1)[range(len(reply)), reply].cpu()


@torch.no_grad()
def _change_weights(model: Any, exact: Any) -> None:
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        if ours.requires_grad:
            ours.mul_(torch.empty_like(ours).uniform_(0.5, 1.5))
            theirs.copy_(ours)
