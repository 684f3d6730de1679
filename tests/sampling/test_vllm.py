"""Against real vLLM servers on the CPU, with a tiny model."""

import asyncio
import copy
import json
import os
import signal
from contextlib import asynccontextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model

import treegym_trainer
from tests.support.cli import treegym
from tests.support.envs import COUNTER, write_env
from tests.support.tiny import tiny_model
from tests.support.vllm import cpu_vllm, running_servers
from treegym.config.schema import EnvSettings, ModelSettings
from treegym.rollout.loaded_env import open_env
from treegym.rollout.loop import Job, play
from treegym_trainer.models.loading import load_model, load_tokenizer
from treegym_trainer.sampling.base import SamplingRequest
from treegym_trainer.sampling.opening import open_policy
from treegym_trainer.sampling.servers.settings import VllmSettings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TEMPERATURE = 0.7
PROMPT = list(range(1000, 1300))  # longer than a block of the server's prefix cache
UNEVEN_REWARD = COUNTER.replace("float(right)", "len(text_of(message)) % 2")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    untied, folder = load_model(tiny_model()), tmp_path_factory.mktemp("untied")  # as docs/vllm.md asks
    untied.config.tie_word_embeddings = False
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
    untied.save_pretrained(folder)
    load_tokenizer(tiny_model()).save_pretrained(folder)
    options = ["--logprobs-mode", "processed_logprobs", "--enable-lora", "--max-lora-rank", "8"]
    with running_servers(str(folder), 2, options) as started:
        yield started


@asynccontextmanager
async def attached(servers, model):
    settings = ModelSettings(name=tiny_model(), dtype="float32", temperature=TEMPERATURE, max_tokens=8)
    policy = await open_policy(settings, model, vllm=VllmSettings(urls=[server.url for server in servers]))
    try:
        yield policy
    finally:
        await policy.close()


@torch.no_grad()
def gaps(model, completion):
    tokens = completion.tokens
    logits = model(input_ids=torch.tensor([PROMPT + tokens]), logits_to_keep=len(tokens) + 1).logits[0, :-1]
    expected = (logits / TEMPERATURE).log_softmax(-1)[range(len(tokens)), tokens]
    return (expected - torch.tensor(completion.logprobs)).abs()


@torch.no_grad()
def nudge(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))


def test_three_training_steps_on_a_server_that_the_run_starts(tmp_path):
    vllm = cpu_vllm(folder=str(tmp_path))
    settings = {"model.cache_memory": "64MB", "model.context_length": 512, "model.dtype": "float32"}
    settings |= {f"train.vllm.{key}": value for key, value in vllm.model_dump(exclude_defaults=True).items()}
    settings |= {"train.optimizer.learning_rate": 0.05, "train.eval_every": 0, "model.top_p": 0.9}
    treegym_trainer.train(
        write_env(tmp_path, "uneven", UNEVEN_REWARD),
        out=tmp_path / "run",
        model=tiny_model(),
        sampler="vllm",
        runtime="inline",
        steps=3,
        batch=2,
        rollouts=4,
        max_tokens=4,
        settings=settings,
    )
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in rows)
    assert not list(tmp_path.glob("treegym-vllm-*"))


def watch_usage(policy):
    """A list that gains the `usage` of each completion that the policy's servers send."""
    usages = []
    for server in policy.sampler.router.servers:

        async def send(path, *args, real=server.send, **options):
            answer = await real(path, *args, **options)
            if path == "/v1/completions":
                usages.append(json.loads(answer)["usage"])
            return answer

        server.send = send
    return usages


@pytest.mark.parametrize("lora", [False, True])
def test_after_an_update_every_server_follows_the_new_weights(servers, lora):
    model = load_model(tiny_model())
    nudge(model, 9)  # so that the servers' own copy is not even the right base
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")).eval()

    async def main():
        async with attached(servers, model) as policy:
            old, usages = None, watch_usage(policy)
            for version in range(3):
                for group in "abab":
                    completion = await policy.sampler.sample(
                        SamplingRequest(PROMPT, 6, TEMPERATURE, seed=1, group=group)
                    )
                    assert gaps(model, completion).max() < 5e-3
                    assert old is None or gaps(old, completion).max() > 0.05
                    assert completion.version == version
                cached = sum((u.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for u in usages)
                assert cached == (version + 1) * 2 * 256  # warm within a version, cold after
                old = copy.deepcopy(model)
                nudge(model, version)
                await policy.sampler.update(model, version + 1)
            listed = await policy.sampler.router.servers[0].call("/v1/models", method="get")
            assert len(listed["data"]) == 1 + lora

    asyncio.run(main())


def test_a_request_in_flight_goes_on_under_the_new_weights(servers):
    model = load_model(tiny_model())
    old = copy.deepcopy(model)

    async def main():
        async with attached(servers[:1], model) as policy:
            running = asyncio.create_task(policy.sampler.sample(SamplingRequest(PROMPT, 600, TEMPERATURE)))
            nudge(model, 0)
            await policy.sampler.sample(SamplingRequest(PROMPT, 8, TEMPERATURE))
            await policy.sampler.update(model, 1)
            return await running

    completion = asyncio.run(main())
    switch = int((gaps(old, completion) > 5e-3).nonzero()[0])
    assert switch > 0 and gaps(model, completion)[switch:].max() < 5e-3
    assert (len(completion.tokens), completion.cut, completion.version) == (600, True, 0)


def test_more_prompt_tokens_than_one_of_the_servers_batches_holds(servers):
    async def main():
        async with attached(servers[:1], None) as policy:
            requests = [SamplingRequest([first, *PROMPT], 2, TEMPERATURE, seed=first) for first in range(20)]
            return await asyncio.gather(*map(policy.sampler.sample, requests))

    assert [len(completion.tokens) for completion in asyncio.run(main())] == [2] * 20


def test_stop_tokens_and_strings(servers):
    async def main():
        async with attached(servers[:1], None) as policy:
            sample = policy.sampler.sample
            free = (await sample(SamplingRequest(PROMPT, 8, TEMPERATURE))).tokens
            by_token = await sample(SamplingRequest(PROMPT, 8, TEMPERATURE, stop_ids=frozenset([free[2]])))
            by_string = await sample(
                SamplingRequest(PROMPT, 8, TEMPERATURE, stop=[policy.chat.codec.decode(free[3:5])])
            )
            assert (by_token.tokens, by_token.cut) == (free[:3], False)
            assert (by_string.tokens, by_string.cut) == (free[:5], False)

    asyncio.run(main())


def test_profile_against_the_server(servers, tmp_path):
    result = treegym(
        *(
            "profile",
            write_env(tmp_path, "counter"),
            "--runtime",
            "inline",
            "--out",
            tmp_path / "run",
            "--json",
        ),
        *("--model", servers[0].model, "--base-url", f"{servers[0].url}/v1"),
        *("--limit", 2, "--rollouts", 2, "--max-tokens", 4),
    )
    profile = json.loads(result.stdout)
    assert (profile["episodes"], profile["failed"]) == (4, 0)


def test_killing_one_of_two_servers_loses_no_episode(servers, tmp_path):
    """Last in this file, since the server stays dead."""
    env = EnvSettings(name=str(write_env(tmp_path, "counter")), runtime="inline")

    async def main():
        async with attached(servers, load_model(tiny_model())) as policy, open_env(env) as loaded:
            victim, usages = policy.sampler.router.servers[0], watch_usage(policy)

            async def kill_it_at_work():
                while not (victim.load and usages):
                    await asyncio.sleep(0.001)
                os.killpg(servers[0].process.pid, signal.SIGKILL)

            killer = asyncio.create_task(kill_it_at_work())
            jobs = [
                Job(loaded, task, rollout, rollout)
                for task in await loaded.tasks("train")
                for rollout in (0, 1)
            ]
            episodes = [episode async for _, episode in play(jobs, policy)]
            assert killer.done() and not victim.alive
            return episodes

    episodes = asyncio.run(main())
    assert [(episode.failure, len(episode.traces)) for episode in episodes] == [(None, 3)] * 16
