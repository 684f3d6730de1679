"""The built-in sampler's GPU path, on a CPU: that a decoding step can be captured, and the fall-backs."""

import asyncio
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.sampling.builtin_support import (
    assert_exact,
    branching_requests,
    nudged,
    sample,
    sampler_for,
    watch,
)
from tests.support.tiny import random_hybrid, random_model
from treegym_trainer.sampling.base import SamplingRequest
from treegym_trainer.sampling.builtin import gathered, graphs, paged, startup

aten = torch.ops.aten
HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NoTransfers(TorchFunctionMode):
    """Refuses what crosses between host and device without an operator that `Recording` would see."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (
            torch.Tensor.tolist,
            torch.Tensor.numpy,
            torch.Tensor.cpu,
            torch.tensor,
            torch.as_tensor,
        ):
            raise RuntimeError(f"{function.__name__} crosses between the host and the device")
        return function(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    """A CUDA graph's rules on a CPU. A replay runs the recorded operators on the recorded tensors, and no
    Python, so a shape, an address or a host value that changes between steps gives a wrong result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        masked = any(
            isinstance(arg, torch.Tensor) and arg.dtype == torch.bool for arg in tree_leaves(args[1:])
        )
        by_integers = operator is aten.index.Tensor and not masked
        reads = operator.overloadpacket in (aten.item, aten.is_nonzero) or HOST_READS & set(operator.tags)
        if reads and not by_integers:
            raise RuntimeError(f"{operator} reads from the device")
        if operator.overloadpacket in (aten.lift_fresh, aten.lift_fresh_copy):
            raise RuntimeError("a tensor is copied from the host")
        output = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, output))
        return output

    def replay(self):
        fresh = {}
        for operator, args, kwargs, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), (args, kwargs))
            fresh.update(
                zip(map(id, tree_leaves(recorded)), tree_leaves(operator(*args, **kwargs)), strict=True)
            )


@pytest.fixture
def captured(monkeypatch):
    """Capture decoding steps as recordings. The list gains each."""
    recordings = []

    def capture(self, step):
        step()
        with NoTransfers(), Recording() as recording:
            step()
        recordings.append(recording)
        return recording.replay

    monkeypatch.setattr(graphs.Graphs, "capture", capture)
    monkeypatch.setattr(startup, "_LONG_PROBE", 20)
    monkeypatch.setattr(paged, "BATCH_SIZES", (2, 8, 256))
    return recordings


@pytest.mark.parametrize(
    ("architecture", "lora", "dtype"),
    [
        ("llama", False, torch.float32),
        ("gemma2", False, torch.float32),
        ("gemma3_text", False, torch.float32),
        ("qwen3", True, torch.float32),
        ("qwen3", False, torch.bfloat16),
    ],
)
def test_a_decoding_step_is_captured_once_for_each_batch_size(architecture, lora, dtype, captured):
    model = random_model(architecture)
    model.set_attn_implementation("eager")
    if lora:
        model = nudged(get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")).eval())
    sampler = sampler_for(model, dtype=dtype, paged=True)
    captured.clear()
    passes = watch(sampler)
    requests = [SamplingRequest([3, 4, 5, 6 + i // 2], 4 + 3 * i, seed=i) for i in range(5)]
    assert_exact(model, requests, sample(sampler, requests), 1e-4 if dtype == torch.float32 else 0.3)

    assert sampler.engine.runner.cache.graphs
    assert passes == [
        6,
        8,
        8,
        2,
        2,
    ]  # the prompts, then each size's warm-up and capture; replays run no Python
    for recording in captured:
        assert [call[0] for call in recording.calls].count(torch.ops.treegym.paged_attention.default) == 2


@pytest.mark.parametrize(
    ("share", "dtype"), [(False, torch.float32), (True, torch.float32), (True, torch.bfloat16)]
)
def test_graphs_follow_an_update_and_are_captured_again_when_addresses_change(share, dtype, captured):
    model = random_model()
    sampler = sampler_for(model, share=share, dtype=dtype, paged=True)
    requests = [SamplingRequest([3, 4, 5], 4)]

    def captures_to_follow(weights):
        captured.clear()
        asyncio.run(sampler.update(weights, 1))
        assert_exact(weights, requests, sample(sampler, requests), 1e-4 if dtype == torch.float32 else 0.15)
        return len(captured)

    assert captures_to_follow(model) == 1
    assert captures_to_follow(nudged(model)) == 0
    assert captures_to_follow(random_model(seed=1)) == share  # at least its norms are read in place
    asyncio.run(sampler.release())
    assert captures_to_follow(nudged(model, 2)) == 1


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "falcon_h1"])
def test_a_captured_step_advances_recurrent_states_once(architecture, captured):
    model = random_hybrid(architecture)
    sampler = sampler_for(model, paged=True)
    captured.clear()
    requests = [SamplingRequest([*range(3, 20), 20 + i // 2], 3 + 2 * i, seed=i) for i in range(4)]
    assert_exact(model, requests, sample(sampler, requests), 2e-5)
    assert sampler.engine.runner.cache.graphs and len(captured) == 2


def test_claiming_captures_every_size_at_once(captured):
    model = random_model()
    sampler = sampler_for(model, paged=True, claim=True, check=False)
    assert len(captured) == 3
    requests = branching_requests(0, count=4)
    assert_exact(model, requests, sample(sampler, requests))
    assert len(captured) == 3


def test_the_page_table_grows_for_a_sequence_beyond_the_context(captured):
    model = random_model()
    requests = [SamplingRequest([3, 4, 5], 20), SamplingRequest([3, 4, 6], 12)]
    assert_exact(model, requests, sample(sampler_for(model, paged=True, context=8), requests))


def test_release_frees_the_cache_the_page_table_and_the_logits():
    sampler = sampler_for(random_model(), paged=True, check=False)
    sample(sampler, [SamplingRequest([3, 4], 3)])
    cache = sampler.engine.runner.cache
    held = [weakref.ref(tensor) for tensor in (*cache.store.layers, cache._table, cache._logits)]
    asyncio.run(sampler.release())
    assert [tensor() for tensor in held] == [None] * 4


def test_a_model_that_reads_back_to_the_host_is_sampled_without_graphs(captured, capsys):
    model = random_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    sampler = sampler_for(model, paged=True)
    assert capsys.readouterr().err.count("without CUDA graphs") == 1
    assert not sampler.engine.runner.cache.graphs
    requests = branching_requests(0, count=3)
    assert_exact(model, requests, sample(sampler, requests))


def test_a_graph_that_replays_wrongly_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(graphs.Graphs, "capture", lambda self, step: step() or (lambda: None))
    assert not sampler_for(random_model(), paged=True).engine.runner.cache.graphs
    assert "a captured step does not reproduce" in capsys.readouterr().err


def without_triton(*arguments):
    raise ImportError("No module named 'triton'")


def slightly_wrong(*arguments):
    return 1.01 * startup.plain_attention(*arguments)


@pytest.mark.parametrize(
    ("kernel", "cause"), [(without_triton, "'triton'"), (slightly_wrong, "does not match")]
)
def test_a_missing_or_wrong_kernel_falls_back_to_gathered_attention(kernel, cause, monkeypatch, capsys):
    monkeypatch.setattr(startup, "paged_attention", kernel)
    model = random_model()
    sampler = sampler_for(model, paged=True)
    assert isinstance(sampler.engine.runner.cache, gathered.GatheredCache)
    said = capsys.readouterr().err
    assert "without paged attention" in said and cause in said
    requests = branching_requests(0, count=3)
    assert_exact(model, requests, sample(sampler, requests))


@pytest.mark.parametrize(("architecture", "fused"), [("qwen3", 9), ("gemma2", 0)])
def test_only_standard_norms_are_fused(architecture, fused):
    norms = [
        m
        for m in sampler_for(random_model(architecture), paged=True).replica.model.modules()
        if "Norm" in type(m).__name__
    ]
    assert sum("forward" in vars(norm) for norm in norms) == fused
