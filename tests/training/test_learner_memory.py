"""What the learner holds and in which dtype, and what it does when a pass runs out of memory."""

import gc
import itertools
import json
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.tiny import random_model
from tests.support.training import episode, random_groups, saved_tensors, toy_model
from tests.training.test_learner import Probe, assert_same
from treegym import RunError
from treegym_trainer.models.loading import load_model, map_model
from treegym_trainer.tree import TreeRunner


def bytes_of_tensors():
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    plain = [tensor for tensor in tensors if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in plain if tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_lora_holds_one_base_in_the_compute_dtype(toy):
    before = bytes_of_tensors()
    probe = Probe(toy, dtype="bfloat16", lora={"rank": 2}, algorithm={"kl": 0.1})
    assert probe.update(random_groups(0))["grad_norm"] > 0
    probe.models.clear()
    probe.gradients.clear()
    assert {(p.requires_grad, p.dtype) for p in probe.model.parameters()} == {
        (False, torch.bfloat16),
        (True, torch.float32),
    }
    expected = sum(p.numel() * (12 if p.requires_grad else 2) for p in probe.model.parameters())
    assert bytes_of_tensors() - before <= 1.02 * expected


def test_a_narrow_reference_agrees_exactly_with_the_policy_that_starts_from_it(toy):
    probe = Probe(toy, dtype="bfloat16", algorithm={"kl": 0.1}, optimizer={"freeze": [r"\.0\."]})
    assert probe.update(random_groups(0))["kl"] == 0
    reference = probe.learner._reference._backbone.model
    assert reference.model.layers[1].mlp.up_proj.weight.dtype == torch.bfloat16
    dtypes = [layer.mlp.up_proj.weight.dtype for layer in probe.model.model.layers[:2]]
    assert dtypes == [torch.bfloat16, torch.float32]


def test_an_export_keeps_the_exact_base_and_an_update_too_small_for_bf16(toy, tmp_path):
    for save in ("merged", "adapter"):
        probe = Probe(toy, dtype="bfloat16", lora={"rank": 2, "targets": ["v_proj"], "save": save})
        probe.update(random_groups(0), rate=1e-6)
        probe.learner.export(tmp_path / save)
    merged, base = saved_tensors(tmp_path / "merged"), saved_tensors(toy)
    adapted = PeftModel.from_pretrained(load_model(toy), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged, dict(adapted.state_dict()), rtol=0, atol=0)
    for name, weight in merged.items():
        assert torch.equal(weight, base[name]) == ("v_proj" not in name)
        assert (weight.bfloat16() == base[name].bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize(("architecture", "stored"), [("gemma2", torch.bfloat16), ("llama", torch.float32)])
def test_a_mapped_model_equals_one_loaded_in_fp32_whatever_its_config_says(tmp_path, architecture, stored):
    random_model(architecture, hidden_size=48).to(stored).save_pretrained(tmp_path)
    config = Path(tmp_path, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    mapped, loaded = map_model(str(tmp_path)), load_model(str(tmp_path))
    assert mapped.dtype == stored
    torch.testing.assert_close(dict(mapped.named_buffers()), dict(loaded.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(mapped.float().state_dict(), loaded.state_dict(), rtol=0, atol=0)


def test_bf16_files_are_trained_and_exported_in_fp32_with_their_ties(tmp_path):
    toy_model(tmp_path / "base")
    random_model(vocab_size=259, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "base")
    probe = Probe(str(tmp_path / "base"), optimizer={"freeze": [r"\.0\."]})
    probe.update(random_groups(0))
    probe.learner.export(tmp_path / "out")
    assert "lm_head.weight" not in saved_tensors(tmp_path / "out")
    exported = load_model(str(tmp_path / "out"))
    torch.testing.assert_close(exported.state_dict(), probe.model.state_dict(), rtol=0, atol=0)


def test_the_optimisers_step_allocates_no_tensor_of_a_weights_size(toy):
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            def tensors(values):
                return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]

            given = {tensor.data_ptr() for tensor in tensors((args, kwargs))}
            result = func(*args, **kwargs or {})
            made.extend(tensor.numel() for tensor in tensors(result) if tensor.data_ptr() not in given)
            return result

    probe = Probe(toy, optimizer={"max_grad_norm": 1e-3})
    for parameter in probe.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    with Watch():
        type(probe.learner._optimizer).step(probe.learner._optimizer, 1e-3)
    assert 0 < max(made) <= len(list(probe.model.parameters()))


def refuse_allocation():
    torch.empty(2**60, dtype=torch.uint8)


def memory_error():
    raise MemoryError


def cuda_error():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def fail_in_backward(probe, when, fault):
    """Call `fault` in the middle of a chunk's backward pass, at each (minibatch, chunk from 0) in `when`."""
    numbers = defaultdict(itertools.count)

    def hook(gradient):
        minibatch = len(probe.gradients)
        if (minibatch, next(numbers[minibatch])) in when:
            fault()

    probe.model.model.layers[0].mlp.up_proj.weight.register_hook(hook)


@pytest.mark.parametrize(
    ("when", "fault"),
    [([(0, 0)], refuse_allocation), ([(1, 1)], memory_error), ([(0, 1), (1, 2)], cuda_error)],
)
def test_a_pass_that_runs_out_of_memory_is_done_again_with_the_same_gradient(toy, caplog, when, fault):
    train = {"tree": {"token_budget": 128}, "algorithm": {"minibatches": 2, "kl": 0.1}}
    plain, failing = Probe(toy, **train), Probe(toy, **train)
    fail_in_backward(failing, when, fault)
    groups = random_groups(0, tasks=12)
    # With a rate of 0, because Adam would magnify the first gradient's rounding into the second.
    assert failing.update(groups, 0.0) == pytest.approx(plain.update(groups, 0.0), rel=1e-4, abs=1e-6)
    assert len(failing.gradients) == 2
    for gradient, expected in zip(failing.gradients, plain.gradients, strict=True):
        assert_same(gradient, expected)
    assert caplog.text.count("ran out of memory") == len(when)
    assert "train.tree.token_budget = 64" in caplog.text


def long_group(length):
    return [[episode(float(token), ([5] * length, [token, 7])) for token in range(2)]]


def test_checkpointing_comes_after_the_budget_and_is_kept_for_long_trees_only(toy, caplog, monkeypatch):
    plain, failing, tried = Probe(toy), Probe(toy), []
    plain.update(long_group(198))
    backward = TreeRunner.backward

    def short_of_memory(runner, tree, *arguments, **others):
        tried.append((runner.token_budget, runner.checkpointing))
        if tree.longest > 150 and not runner.checkpointing:
            refuse_allocation()
        return backward(runner, tree, *arguments, **others)

    monkeypatch.setattr(TreeRunner, "backward", short_of_memory)
    for length in (198, 198, 20):
        failing.update(long_group(length))
    assert tried[1:] == [(100, False), (50, False), (50, True), (50, True), (50, False)]
    assert "train.tree.activation_checkpointing = 150" in caplog.text
    assert_same(failing.gradients[0], plain.gradients[0])


def test_when_nothing_helps_the_error_names_the_fixes_and_no_weight_has_moved(toy):
    probe = Probe(toy)
    fail_in_backward(probe, [(0, chunk) for chunk in range(100)], refuse_allocation)
    with pytest.raises(RunError, match=r"up to 200 tokens.*cache_memory.*--processes.*context_length.*LoRA"):
        probe.update(long_group(198))
    torch.testing.assert_close(probe.model.state_dict(), load_model(toy).state_dict(), rtol=0, atol=0)


def test_another_error_is_not_retried(toy):
    probe = Probe(toy)
    fail_in_backward(probe, [(0, 0)], lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        probe.update(random_groups(0))
