"""The built-in sampler on models with recurrent or convolutional layers, against plain forward passes."""

import asyncio
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.sampling.builtin_support import (
    BYTES_PER_TOKEN,
    assert_exact,
    branching_requests,
    nudged,
    sample,
    sampler_for,
    watch,
)
from tests.support.tiny import HYBRIDS, random_hybrid, random_model
from treegym_trainer.sampling.base import SamplingRequest
from treegym_trainer.sampling.builtin import gathered, mixer_steps, startup
from treegym_trainer.sampling.builtin.engine import Engine
from treegym_trainer.sampling.builtin.hybrid_runner import TAIL, HybridRunner
from treegym_trainer.sampling.builtin.runners import PlainRunner, Sequence

PROMPT = list(range(3, 43))
SLOW = ("qwen3_next", "granitemoehybrid", "falcon_h1")  # other tests here cover their mixers


def batching(model, **options):
    sampler = sampler_for(model, **options)
    assert isinstance(sampler.engine.runner, HybridRunner)
    return sampler


def next_turns(requests, completions):
    pairs = zip(requests, completions, strict=True)
    return [SamplingRequest([*request.prompt, *reply.tokens, 5, 6], 3) for request, reply in pairs]


@pytest.mark.parametrize(
    "architecture", [pytest.param(a, marks=pytest.mark.slow) if a in SLOW else a for a in HYBRIDS]
)
def test_logprobs_match_a_plain_pass(architecture, monkeypatch):
    monkeypatch.setattr(gathered.GatheredCache, "most_tokens", 30)
    model = random_hybrid(architecture)
    sampler = batching(model)
    requests = branching_requests(0, count=8, longest=20)
    first = sample(sampler, requests)
    assert_exact(model, requests, first, 2e-5)
    later = next_turns(requests, first)
    assert_exact(model, later, sample(sampler, later), 2e-5)


def test_a_shared_prompt_and_earlier_turns_are_computed_once():
    sampler = batching(random_hybrid("lfm2"))
    passes = watch(sampler)
    prompts = [[*PROMPT, *[50 + task] * 20] for task in range(3)]
    sample(sampler, [SamplingRequest(prompt, 1, seed=seed) for prompt in prompts for seed in range(8)])
    assert sum(passes) == 40 + 3 * 20

    def computed(prompt, count=1):
        passes.clear()
        (completion,) = sample(sampler, [SamplingRequest(prompt, count)])
        return sum(passes) - count + 1, completion.tokens

    assert computed([*PROMPT, *[60] * 20])[0] == 20  # another task, later
    again, reply = computed(prompts[0], 12)
    assert again == TAIL
    assert computed([*prompts[0], *reply, 7, 8])[0] == 3  # the last sampled token, and the two new ones
    # A template drops the reasoning, and the two tokens of the prompt that opened it.
    assert computed([*prompts[0][:-2], *reply[-3:], 7, 8])[0] == TAIL - 2 + 5


@pytest.mark.parametrize("seed", range(4))
def test_a_small_cache_with_requests_coming_and_going_stays_exact_and_within_its_size(seed, monkeypatch):
    monkeypatch.setattr(gathered.GatheredCache, "most_tokens", 25)
    monkeypatch.setattr(startup, "MOST_STATES", 3 + 2 * seed)
    model, rng = random_hybrid("lfm2"), random.Random(seed)
    sampler = batching(model, tokens=90)
    engine: Engine = sampler.engine
    waiting = [Sequence.of(request) for request in branching_requests(seed, count=16, longest=12)]
    started, finished = [], {}
    with torch.inference_mode():
        while waiting or not all(s.cancelled or s in finished for s in started):
            arrivals = [waiting.pop() for _ in range(min(len(waiting), rng.randint(0, 3)))]
            started += arrivals
            if started and rng.random() < 0.1:
                rng.choice(started[-4:]).cancelled = True
            if rng.random() < 0.02:
                engine.restart()
            for sequence, completion in engine.step(arrivals).items():
                finished[sequence] = completion
                if rng.random() < 0.4:
                    waiting += map(Sequence.of, next_turns([sequence.request], [completion]))
        engine.step([])
    assert len(finished) > 10
    assert_exact(model, [sequence.request for sequence in finished], finished.values(), 2e-5)
    cache = engine.runner.cache
    held = [*cache.store.layers, *(rows for layer in cache.states.layers for rows in layer.values())]
    assert sum(tensor.nbytes for tensor in held) <= 90 * BYTES_PER_TOKEN
    assert engine.runner.trie.pinned == 0


def test_recomputing_after_a_state_was_evicted_is_said(monkeypatch, capsys):
    monkeypatch.setattr(startup, "MOST_STATES", 4)
    sampler = batching(random_hybrid("lfm2"))
    requests = [SamplingRequest([first, *range(5, 105)], 1) for first in range(3)]
    sample(sampler, requests)
    assert capsys.readouterr().err == ""
    sample(sampler, requests)
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("computed again") == 1 and "2 recurrent states" in said


def test_an_update_drops_the_states_and_a_release_frees_them_and_gives_the_same_bits():
    model = get_peft_model(random_hybrid(), LoraConfig(r=4, target_modules="all-linear")).eval()
    sampler = batching(model)
    requests = [SamplingRequest(PROMPT, 10, seed=seed) for seed in range(3)]  # enough to pack the weights
    sample(sampler, requests)
    asyncio.run(sampler.update(nudged(model), 1))
    first = sample(sampler, requests)
    assert_exact(model, requests, first, 2e-5)
    sample(sampler, branching_requests(1, count=3))
    asyncio.run(sampler.release())
    assert not sampler.engine.runner.cache.states.layers
    assert sample(sampler, requests) == first


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "granitemoehybrid"])
def test_bf16_stays_near_fp32(architecture):
    model = random_hybrid(architecture)
    requests = branching_requests(5, count=4)
    assert_exact(model, requests, sample(batching(model, dtype=torch.bfloat16), requests), 0.3)


@pytest.mark.parametrize(
    ("architecture", "options"), [("granitemoehybrid", {}), ("falcon_h1", {"ssm_multipliers": [0.5] * 5})]
)
def test_decoding_keeps_mambas_time_step_within_its_limit(architecture, options):
    model = random_hybrid(architecture, time_step_limit=(0.6, 0.8), **options)
    requests = [SamplingRequest([3, 4, 5], 8)]
    assert_exact(model, requests, sample(batching(model), requests), 2e-5)


def test_a_mixer_that_does_not_continue_exactly_falls_back_to_its_own_code(monkeypatch, capsys):
    def forgetful(original, *inputs, initial_state, **options):
        return original(*inputs, initial_state=0.9 * initial_state, **options)

    monkeypatch.setattr(mixer_steps, "_delta_rule", forgetful)
    monkeypatch.setattr(mixer_steps, "_with_own_step", mixer_steps._with_own_step.__wrapped__)
    model = random_model("qwen3_5_text")
    sampler = sampler_for(model)
    assert isinstance(sampler.engine.runner, PlainRunner)
    assert "do not continue exactly" in " ".join(capsys.readouterr().err.split())
    requests = [SamplingRequest([3, 4, 5], 4)]
    assert_exact(model, requests, sample(sampler, requests), 2e-5)
