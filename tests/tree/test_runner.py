import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tests.support.tiny import random_model
from tests.support.trees import (
    one_at_a_time,
    random_sequences,
    random_starts,
    relative_error,
    take_gradient,
    uneven_loss,
    whole_loss,
    with_lora,
)
from treegym.errors import UserError
from treegym_trainer.tree import TokenTree, TreeRunner, head, tree_logprobs


def variant(name):
    model = random_model(initializer_range=0.1, tie_word_embeddings=True)
    if name == "frozen lower half":
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
    if name == "only the last norm":
        model.requires_grad_(False).model.norm.requires_grad_(True)
    return with_lora(model) if name == "lora" else model


def fan(prompt, branches, length):
    sequences = [[1] * prompt + [2 + branch] * length for branch in range(branches)]
    return TokenTree(sequences, [prompt] * branches)


class Watch(TorchDispatchMode):
    """Every tensor that is made: its shape, and the most bytes alive at once."""

    def __init__(self):
        super().__init__()
        self.shapes, self.alive, self.peak = [], weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not (func.is_view or func._schema.is_mutable):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                    self.shapes.append(tuple(tensor.shape))
                    self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


def watched(runner, tree):
    with Watch() as watch:
        runner.backward(tree, uneven_loss)
    return watch


@pytest.mark.parametrize("name", ["all weights", "lora", "frozen lower half", "only the last norm"])
def test_the_gradient_does_not_depend_on_the_budget_or_checkpointing(name, monkeypatch):
    monkeypatch.setattr(head, "CPU_LOGITS", 5 * 128)
    model, sequences = variant(name), random_sequences(3, count=12)
    starts = random_starts(3, sequences)
    logprobs, entropies = one_at_a_time(model, sequences, starts, temperature=1.3)
    loss = whole_loss(logprobs, entropies)
    loss.backward()
    gradient, tree = take_gradient(model), TokenTree(sequences, starts)
    for budget, checkpointing in [(1, False), (7, False), (7, True), (30, True), (None, False), (None, True)]:
        runner = TreeRunner(model, token_budget=budget, checkpointing=checkpointing)
        result = runner.backward(tree, uneven_loss, 1.3, entropy=True)
        assert relative_error(take_gradient(model), gradient) < 1e-5
        assert result.loss == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close(result[1:], (logprobs.detach(), entropies.detach()), atol=1e-5, rtol=0)
        torch.testing.assert_close(runner.logprobs(tree, 1.3), result.logprobs)


def test_gradients_add_up_over_calls_and_stay_dense():
    model, tree = variant("all weights"), fan(6, 3, 4)
    runner = TreeRunner(model, token_budget=8)
    runner.backward(tree, uneven_loss)
    once = take_gradient(model)
    runner.backward(tree, uneven_loss)
    runner.backward(tree, uneven_loss)
    assert not any(parameter.grad.is_sparse for parameter in model.parameters())
    assert relative_error(take_gradient(model), 2 * once) < 1e-6


def test_a_loss_of_the_entropy_alone():
    model, sequences = variant("all weights"), random_sequences(0)
    one_at_a_time(model, sequences)[1].sum().backward()
    gradient = take_gradient(model)
    TreeRunner(model).backward(TokenTree(sequences), lambda _, __, entropy: entropy.sum(), entropy=True)
    assert relative_error(take_gradient(model), gradient) < 1e-5


def test_a_token_that_is_ruled_out_leaks_no_nan():
    logits = torch.tensor([[0.0, -torch.inf, 1.0]], requires_grad=True)
    sum(head.score(logits, torch.tensor([0]), torch.tensor([2]), 1.0, True)).backward()
    assert logits.grad.isfinite().all()


def test_the_reference_model_is_the_base_with_the_adapter_off():
    model, sequences = variant("lora"), random_sequences(0)
    runner, tree = TreeRunner(model), TokenTree(sequences)
    with model.disable_adapter():
        reference = runner.logprobs(tree)
    torch.testing.assert_close(reference, one_at_a_time(variant("all weights"), sequences)[0].detach())
    assert not torch.allclose(reference, runner.logprobs(tree), atol=0.01)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_bf16_under_autocast_keeps_fp32_gradients_close(checkpointing):
    model, tree = variant("all weights"), TokenTree(random_sequences(0))
    TreeRunner(model).backward(tree, uneven_loss)
    gradient = take_gradient(model)
    TreeRunner(model, "auto", 16, checkpointing, torch.bfloat16).backward(tree, uneven_loss)
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())
    assert 1e-4 < relative_error(take_gradient(model), gradient) < 0.03


def test_a_tree_with_nothing_trained_runs_nothing():
    model = variant("all weights")
    for tree in (TokenTree([], []), TokenTree([[1, 2]], [2])):
        result = TreeRunner(model).backward(tree, uneven_loss, entropy=True)
        assert (result.loss, len(result.logprobs), len(result.entropies)) == (0, 0, 0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_one_token_replies_cost_one_pass_over_the_distinct_prompts():
    model, seen = variant("all weights"), {}
    runner = TreeRunner(model)
    first, last = model.model.layers
    for name, module in {"first": first.mlp.up_proj, "last": last.mlp.up_proj}.items():
        module.register_forward_hook(
            lambda _, args, out, name=name: seen.setdefault(name, []).append(out.shape[1])
        )
    sequences = [[1] * 20 + [2 + prompt] * 10 + [reply % 4] for prompt in range(20) for reply in range(20)]
    watch = watched(runner, TokenTree(sequences, [30] * 400))
    assert seen == {"first": [20 + 20 * 10], "last": [20]}
    assert max(shape[0] for shape in watch.shapes if shape[1:] == (128,)) == 20


def test_frozen_weights_save_their_work():
    def flops(name):
        runner = TreeRunner(variant(name), token_budget=40)
        with FlopCounterMode(display=False) as counter:
            runner.backward(fan(20, 4, 20), uneven_loss)
        return counter.get_total_flops()

    assert flops("frozen lower half") < 0.7 * flops("all weights")
    assert flops("only the last norm") < 0.45 * flops("all weights")


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_no_square_mask_no_whole_logits_and_no_second_embedding_table(architecture, monkeypatch):
    monkeypatch.setattr(head, "CPU_LOGITS", 100 * 1000)
    model = random_model(architecture, vocab_size=1000, tie_word_embeddings=True)
    runner, tree = TreeRunner(model), fan(600, 60, 20)
    shapes = watched(runner, tree).shapes
    assert max(sorted(shape)[-2] for shape in shapes if len(shape) > 1) <= 256
    assert shapes.count((1000, 32)) == 1
    with Watch() as watch:
        torch.cat(tree_logprobs(model, tree.sequences)).sum().backward()
    assert max(sorted(shape)[-2] for shape in watch.shapes if len(shape) > 1) <= 256


def test_memory_follows_the_budget_and_checkpointing_lowers_it():
    model = random_model(num_hidden_layers=4)
    runner = TreeRunner(model, token_budget=400)
    runner.backward(fan(2, 1, 1), uneven_loss)
    few = watched(runner, fan(200, 4, 50)).peak
    assert watched(runner, fan(200, 40, 50)).peak < 1.3 * few
    assert watched(TreeRunner(model, token_budget=4000), fan(200, 40, 50)).peak > 4 * few
    assert watched(TreeRunner(model, token_budget=400, checkpointing=True), fan(200, 4, 50)).peak < 0.6 * few


def test_bad_settings_are_named():
    model = random_model()
    with pytest.raises(UserError, match="Did you mean 'flash'"):
        TreeRunner(model, backend="flsh")
    with pytest.raises(UserError, match="token budget is 0"):
        TreeRunner(model, token_budget=0)
    with pytest.raises(UserError, match="temperature is 0"):
        TreeRunner(model).logprobs(fan(2, 1, 1), temperature=0)
