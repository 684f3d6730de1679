"""What a walk holds in memory, found by counting the bytes of the tensors that are alive."""

import gc

import pytest
import torch
from torch.nn.attention import varlen

from tests.support.tiny import random_model
from tests.support.trees import random_sequences, relative_error, take_gradient, uneven_loss, with_lora
from tests.tree.test_backends import CPU, KINDS, flash, flex, random_layout
from tests.tree.test_backends import stand_ins as stand_ins
from tests.tree.test_runner import Watch, fan
from treegym_trainer.tree import TokenTree, TreeRunner
from treegym_trainer.tree.backbone import Backbone
from treegym_trainer.tree.backends.check import difference
from treegym_trainer.tree.budget import budget_within


class SavesItsInputs(torch.autograd.Function):
    """Holds what a real attention kernel holds, and does no arithmetic."""

    @staticmethod
    def forward(ctx, query, key, value):
        ctx.save_for_backward(query, key, value)
        return query.clone()

    @staticmethod
    def backward(ctx, grad):
        return tuple(map(torch.zeros_like, ctx.saved_tensors))


@pytest.fixture
def hollow_runner(stand_ins, monkeypatch):
    def make(name, budget, checkpointing):
        model = random_model(num_attention_heads=8, head_dim=32, num_hidden_layers=1)
        runner = TreeRunner(model, name.split()[0], budget, checkpointing)
        runner.backward(fan(2, 1, 1), uneven_loss)
        hollow = lambda *args, **_: SavesItsInputs.apply(*args[:3])  # noqa: E731
        monkeypatch.setattr(flash, "_flash_attn", lambda: None if name == "flash on torch 2.11" else hollow)
        monkeypatch.setattr(varlen, "varlen_attn", hollow)
        monkeypatch.setattr(flex, "_kernel", lambda: lambda *args, **_: (hollow(*args), None))
        return runner

    return make


def held_and_peak(runner, tree):
    """The most bytes that are alive between a chunk's forward and backward passes, and at any time."""
    held = []

    def loss(*args):
        held.append(sum(watch.alive.values()))
        return uneven_loss(*args)

    with Watch() as watch:
        runner.backward(tree, loss)
    return max(held), watch.peak


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["sdpa", "flex", "flash", "flash on torch 2.11"])
def test_memory_is_linear_in_a_paths_length_and_does_not_grow_with_branching(
    name, checkpointing, hollow_runner, monkeypatch
):
    monkeypatch.setattr(flash, "MOST_KEYS", 1000)
    runner = hollow_runner(name, 256, checkpointing)
    short, middle, long = (held_and_peak(runner, fan(256 * chunks, 1, 1))[0] for chunks in (2, 3, 4))
    assert long - middle < 1.05 * (middle - short)  # a copy of the ancestors would add over 10%
    runner.token_budget = 1024
    plain, bushy = held_and_peak(runner, fan(400, 1, 80)), held_and_peak(runner, fan(400, 40, 3))
    assert bushy[0] < 1.25 * plain[0]  # short branches keep small masks
    assert bushy[1] < 2 * plain[1]
    if name.startswith("flash"):
        monkeypatch.setattr(flash, "MOST_KEYS", 10**9)
        assert held_and_peak(runner, fan(400, 40, 3))[1] > 2 * bushy[1]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_keys_are_never_kept_expanded_to_the_query_heads(checkpointing, hollow_runner, monkeypatch):
    runner, tree = hollow_runner("flash", 256, checkpointing), fan(600, 4, 20)
    grouped = held_and_peak(runner, tree)[0]
    monkeypatch.setattr(flash, "_flash_attn", lambda: None)
    assert held_and_peak(runner, tree)[0] == grouped


@pytest.mark.parametrize("kind", ["plain", "long window"])
def test_flash_is_exact_over_several_calls(kind, stand_ins, monkeypatch):
    monkeypatch.setattr(flash, "MOST_KEYS", 700)
    assert difference(flash.flash, KINDS[kind], random_layout(0), 200, CPU, torch.float32) < 2e-6


def bf16_base_with_lora():
    model = with_lora(random_model(initializer_range=0.1).bfloat16())
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    return model


MODELS = {
    "all weights": lambda: random_model(intermediate_size=72),
    "frozen": lambda: with_lora(random_model(intermediate_size=72)),
    "experts": lambda: random_model("qwen3_moe", moe_intermediate_size=72),
}


@pytest.mark.parametrize("name", MODELS)
def test_open_chunks_share_one_half_precision_copy_of_the_weights(name):
    runner = TreeRunner(MODELS[name](), token_budget=4, compute_dtype=torch.bfloat16)

    def weight_copies(chunks):
        with Watch() as watch:
            runner.logprobs(fan(4 * chunks, 1, 1))
        return sum(shape[-2:] in {(72, 32), (32, 72), (144, 32), (128, 32)} for shape in watch.shapes)

    assert 0 < weight_copies(1) == weight_copies(5)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_bf16_base_with_fp32_adapters_is_not_copied_and_trains(checkpointing):
    model, tree = bf16_base_with_lora(), TokenTree(random_sequences(0))
    runner = TreeRunner(model, "auto", 16, checkpointing, torch.bfloat16)
    with Watch() as watch:
        runner.backward(tree, uneven_loss)
    assert not {(64, 32), (32, 64)} & set(watch.shapes)
    gradient = take_gradient(model)
    TreeRunner(model.float()).backward(tree, uneven_loss)
    assert relative_error(gradient, take_gradient(model)) < 0.03


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("where", ["forward", "loss", "backward"])
def test_a_step_that_fails_frees_its_memory_and_can_be_done_again(where, checkpointing):
    model, tree, calls = random_model(), fan(30, 4, 10), iter(range(1000))
    runner = TreeRunner(model, token_budget=12, checkpointing=checkpointing)
    runner.backward(tree, uneven_loss)
    gradient = take_gradient(model)

    def fail(*_):
        if next(calls) == 2:
            raise torch.OutOfMemoryError

    def loss(*args):
        fail() if where == "loss" else None
        return uneven_loss(*args)

    layer = model.model.layers[1].mlp.up_proj
    hook = layer.weight.register_hook(fail) if where == "backward" else layer.register_forward_hook(fail)
    hook.remove() if where == "loss" else None
    with Watch() as watch, pytest.raises(torch.OutOfMemoryError):
        runner.backward(tree, loss)
    hook.remove()
    model.zero_grad()
    gc.collect()
    assert sum(watch.alive.values()) < 0.01 * watch.peak
    runner.token_budget, runner.checkpointing = 6, not checkpointing
    runner.backward(tree, uneven_loss)
    assert relative_error(take_gradient(model), gradient) < 1e-5


def test_the_default_budget_on_a_gpu_follows_the_free_memory():
    with torch.device("meta"):
        backbone = Backbone(random_model(hidden_size=2048, num_hidden_layers=28))
    budgets = [budget_within(gib << 30, backbone, torch.bfloat16) for gib in (1, 30, 60, 1000)]
    assert 2048 == budgets[0] < budgets[1] < budgets[2] < budgets[3] == 32768
    backbone.checkpointing = True
    assert budget_within(30 << 30, backbone, torch.bfloat16) > 3 * budgets[1]
