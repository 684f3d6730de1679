"""The built-in sampler, token ids in and out, against plain forward passes of the same model."""

import asyncio
import copy
import random
import threading
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.tiny import random_model
from treegym.errors import RunError
from treegym_trainer.sampling.base import SamplingRequest
from treegym_trainer.sampling.builtin import attention, runners
from treegym_trainer.sampling.builtin import attention_plan as plan
from treegym_trainer.sampling.builtin.replica import Replica
from treegym_trainer.sampling.builtin.sample_tokens import choose
from treegym_trainer.sampling.builtin.sampler import BuiltinSampler

BYTES_PER_TOKEN = 2 * 2 * 16 * 4  # layers, key heads, key and value, fp32


def spell(ids):
    return "".join(f"<{id_}>" for id_ in ids)


def sampler_for(model, tokens=10_000, share=True, dtype=torch.float32):
    return BuiltinSampler(Replica(model, torch.device("cpu"), dtype, share), spell, tokens * BYTES_PER_TOKEN)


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


def assert_exact(model, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        expected = plain_logprobs(model, request.prompt, completion.tokens, request.temperature or 1)
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)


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


@pytest.fixture
def small_parts(monkeypatch):
    """Make short sequences split, share and queue as long ones do."""
    monkeypatch.setattr(plan, "TILE", 8)
    monkeypatch.setattr(plan, "_WORTH_SHARING", 4)
    monkeypatch.setattr(runners, "MOST_TOKENS", 50)


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "gpt_oss", "gpt2"]
)
def test_logprobs_match_a_plain_pass(architecture, small_parts):
    model = random_model(architecture)
    model.set_attn_implementation("eager")
    sampler = sampler_for(model)
    assert isinstance(sampler.engine.runner, runners.SharedRunner)
    requests = branching_requests(0)
    first = sample(sampler, requests)
    assert_exact(model, requests, first)
    later = [SamplingRequest([*o.prompt, *c.tokens, 5, 6], 3) for o, c in zip(requests, first, strict=True)]
    assert_exact(model, later, sample(sampler, later))


@pytest.mark.parametrize("architecture", ["lfm2", "mamba", "bloom"])
def test_other_architectures_run_plainly_and_say_so(architecture, capsys):
    model = random_model(architecture)
    sampler = sampler_for(model)
    assert "one sequence at a time" in capsys.readouterr().err
    requests = branching_requests(1, count=4, longest=6)
    assert_exact(model, requests, sample(sampler, requests))


def test_a_mismatch_in_the_probe_falls_back(monkeypatch, capsys):
    real = attention._attention
    monkeypatch.setattr(attention, "_attention", lambda q, k, v, *rest: real(q, k, v * 2, *rest))
    assert isinstance(sampler_for(random_model()).engine.runner, runners.PlainRunner)
    assert "does not reproduce" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(6))
def test_a_small_cache_evicts_and_queues_without_changing_a_token(seed, small_parts):
    model = random_model()
    requests = branching_requests(seed, count=20, longest=20)
    limit = max(len(request.prompt) + request.max_tokens for request in requests) + 15
    tight, roomy = sampler_for(model, tokens=limit), sampler_for(model)
    in_tight, in_roomy = watch(tight), watch(roomy)
    for _ in range(2):
        completions = sample(tight, requests)
        assert_exact(model, requests, completions)
        assert [c.tokens for c in completions] == [c.tokens for c in sample(roomy, requests)]
    runner = tight.engine.runner
    assert sum(layer.nbytes for layer in runner.store.layers) == limit * BYTES_PER_TOKEN
    assert runner.trie.pinned == 0
    assert sum(in_tight) > sum(in_roomy)


def test_long_prompts_at_the_real_part_sizes():
    model = random_model()
    requests = branching_requests(3, count=8, longest=450)
    assert_exact(model, requests, sample(sampler_for(model), requests))


def test_a_turn_larger_than_the_cache_runs_alone_and_says_so(capsys):
    model = random_model()
    sampler = sampler_for(model, tokens=20)
    requests = [
        SamplingRequest([3, 4], 4),
        SamplingRequest(list(range(3, 50)), 4),
        SamplingRequest([5, 6], 4),
    ]
    assert_exact(model, requests, sample(sampler, requests))
    assert "cache_memory" in capsys.readouterr().err
    assert sampler.engine.runner.trie.capacity == 20


def test_shared_and_earlier_tokens_are_computed_once():
    sampler = sampler_for(random_model())
    prompts = [[*range(3, 23), *[30 + task] * 10] for task in range(6)]
    passes = watch(sampler)
    replies = sample(sampler, [SamplingRequest(p, 1, seed=seed) for p in prompts for seed in range(16)])
    assert [len(reply.tokens) for reply in replies] == [1] * 96
    assert passes == [20 + 6 * 10]

    (first,) = sample(sampler, [SamplingRequest(prompts[0], 5)])
    passes.clear()
    sample(sampler, [SamplingRequest([*prompts[0], *first.tokens, 7, 8], 1)])
    assert passes == [3]  # the last sampled token, and the two new ones


def test_a_seed_decides_the_reply_whatever_else_is_in_the_batch():
    model = random_model()
    requests = [SamplingRequest([3, 4, 5], 12, seed=seed) for seed in range(6)]
    together = [c.tokens for c in sample(sampler_for(model), requests)]
    alone = sampler_for(model)
    assert together == [sample(alone, [request])[0].tokens for request in requests]
    assert len(set(map(tuple, together))) == 6


def test_after_release_the_same_requests_give_the_same_bits():
    sampler = sampler_for(random_model())
    requests = branching_requests(2)
    first = sample(sampler, requests)
    sample(sampler, branching_requests(3))
    asyncio.run(sampler.release())
    assert not sampler.engine.runner.store.layers
    assert sample(sampler, requests) == first


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.7), (1, 0.9999)])
def test_draws_follow_the_distribution_and_logprobs_ignore_top_p(temperature, top_p):
    logits = torch.tensor([[0.5, 2.0, -torch.inf, 1.0, -1.0]])
    uniforms = [(i + 1) / 1000 for i in range(1000)]
    tokens, logprobs = choose(logits, [0] * 1000, uniforms, temperature, top_p)
    full = (logits[0] / temperature).softmax(-1)
    kept = full * torch.tensor([1, 1, 1, 1, top_p > 0.7])
    kept[0] *= bool(full[1] + full[3] < top_p)
    counts = Counter(tokens)
    assert [counts[i] / 1000 for i in range(5)] == pytest.approx((kept / kept.sum()).tolist(), abs=0.002)
    assert counts[2] == 0
    assert logprobs == pytest.approx(full.log()[tokens].tolist(), abs=1e-6)


def test_a_nucleus_may_be_most_of_the_vocabulary():
    tokens, _ = choose(-torch.arange(2000.0)[None] * 1e-6, [0], [1.0], 1, 0.9)
    assert tokens[0] == pytest.approx(1799, abs=2)


def test_temperature_zero_is_greedy_generation():
    model = random_model()
    expected = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert (
        sample(sampler_for(model), [SamplingRequest([3, 4, 5], 8, 0)])[0].tokens == expected[0, 3:].tolist()
    )


def test_stop_tokens_and_strings_end_a_reply_and_stay_in_it():
    sampler = sampler_for(random_model())
    (free,) = sample(sampler, [SamplingRequest([3, 4], 10)])
    by_token, by_string, by_prompt = sample(
        sampler,
        [
            SamplingRequest([3, 4], 10, stop_ids=frozenset([free.tokens[2]])),
            SamplingRequest([3, 4], 10, stop=["never", spell(free.tokens[3:5])[1:-1]]),
            SamplingRequest([3, 4], 10, stop=[spell([4, free.tokens[0]])]),
        ],
    )
    assert (by_token.tokens, by_token.cut) == (free.tokens[:3], False)
    assert (by_string.tokens, by_string.cut) == (free.tokens[:5], False)
    assert (by_prompt.tokens, by_prompt.cut) == (free.tokens, True)


async def until_sampled(sampler, count):
    passes = watch(sampler)
    while len(passes) <= count:
        await asyncio.sleep(0)


def test_a_request_joins_and_leaves_a_running_batch_and_a_cancelled_one_stops():
    model = random_model()
    sampler = sampler_for(model)
    threads, passes = set(), watch(sampler)
    sampler.replica.model.register_forward_hook(lambda *_: threads.add(threading.current_thread()))

    async def main():
        long = asyncio.create_task(sampler.sample(SamplingRequest([3, 4], 2000)))
        await until_sampled(sampler, 3)
        short = await sampler.sample(SamplingRequest([3, 5], 2))
        assert not long.done()
        long.cancel()
        await sampler.sample(SamplingRequest([3, 6], 3))
        return short

    assert_exact(model, [SamplingRequest([3, 5], 2)], [asyncio.run(main())])
    assert sum(passes) < 100
    assert sampler.engine.runner.trie.pinned == 0
    assert threading.main_thread() not in threads


def test_closing_fails_what_is_in_flight():
    sampler = sampler_for(random_model())

    async def main():
        long = asyncio.create_task(sampler.sample(SamplingRequest([3, 4], 2000)))
        await until_sampled(sampler, 1)
        await sampler.close()
        await long

    with pytest.raises(RunError, match="closed"):
        asyncio.run(main())


def test_weights_are_shared_without_a_copy_and_an_update_leaves_no_stale_cache():
    model = random_model(tie_word_embeddings=True, attention_dropout=0.5)
    sampler = sampler_for(model)
    pointers = {parameter.data_ptr() for parameter in model.parameters()}
    assert {parameter.data_ptr() for parameter in sampler.replica.model.parameters()} == pointers
    requests = [SamplingRequest(list(range(3, 30)), 12)]
    sample(sampler, requests)
    asyncio.run(sampler.update(nudged(model.train()), 7))
    completions = sample(sampler, requests)
    assert_exact(model.eval(), requests, completions)
    assert completions[0].version == 7
    assert model.config._attn_implementation == "sdpa"


def test_with_its_own_copy_the_sampler_changes_weights_only_at_an_update():
    model = random_model(tie_word_embeddings=True)
    old = copy.deepcopy(model)
    sampler = sampler_for(model, share=False)
    nudged(model)

    async def main():
        running = asyncio.create_task(sampler.sample(SamplingRequest([3, 4, 5], 60)))
        await until_sampled(sampler, 10)
        await sampler.update(model, 1)
        return await running

    completion = asyncio.run(main())
    before, after = (plain_logprobs(m, [3, 4, 5], completion.tokens) for m in (old, model))
    switch = next(i for i, score in enumerate(completion.logprobs) if abs(score - before[i]) > 1e-4)
    assert switch >= 10
    assert completion.logprobs[switch:] == pytest.approx(after[switch:], abs=1e-4)
    assert completion.version == 0
    replica = sampler.replica.model
    assert replica.lm_head.weight.data_ptr() == replica.model.embed_tokens.weight.data_ptr()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
    ],
)
def test_a_lora_adapter_is_followed(architecture, options):
    model = get_peft_model(random_model(architecture), LoraConfig(r=4, **options)).eval()
    sampler = sampler_for(model)
    asyncio.run(sampler.update(nudged(model), 1))
    requests = branching_requests(4, count=3)
    assert_exact(model, requests, sample(sampler, requests))


def test_bf16_stays_near_fp32(small_parts):
    model = random_model()
    sampler = sampler_for(model, dtype=torch.bfloat16)
    assert isinstance(sampler.engine.runner, runners.SharedRunner)
    requests = branching_requests(5)
    for request, completion in zip(requests, sample(sampler, requests), strict=True):
        expected = plain_logprobs(model, request.prompt, completion.tokens, request.temperature or 1)
        assert completion.logprobs == pytest.approx(expected, abs=0.3)


def test_diverged_weights_are_named_and_the_sampler_recovers():
    model = random_model()
    sampler = sampler_for(model, share=False)
    broken = copy.deepcopy(model).requires_grad_(False)
    for parameter in broken.parameters():
        parameter.fill_(torch.nan)
    asyncio.run(sampler.update(broken, 1))
    with pytest.raises(RunError, match="not finite"):
        sample(sampler, [SamplingRequest([3, 4], 2)])
    asyncio.run(sampler.update(model, 2))
    requests = branching_requests(0, count=3)
    assert_exact(model, requests, sample(sampler, requests))
