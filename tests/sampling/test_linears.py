import pytest
import torch

from tests.support.tiny import random_model
from treegym_trainer.sampling.builtin import linears


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe"])
@torch.inference_mode()
def test_packed_layers_give_the_models_own_logits(architecture):
    model, ids = random_model(architecture), torch.tensor([[5, 6, 7, 8]])
    expected = model(ids).logits
    linears.speed_up(model)
    linears.pack(model)
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.packed is attention.v_proj.packed is not attention.o_proj.packed
    for _ in range(2):
        torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-5)


@torch.inference_mode()
def test_siblings_may_have_biases_and_different_inputs():
    block = torch.nn.ModuleDict({"gate_proj": torch.nn.Linear(8, 4), "up_proj": torch.nn.Linear(8, 6)})
    first, second = torch.randn(2, 1, 8)
    calls = [("gate_proj", first), ("gate_proj", first), ("up_proj", second), ("gate_proj", second)]
    expected = [block[name](value) for name, value in calls]
    linears.speed_up(block)
    linears.pack(block)
    torch.testing.assert_close([block[name](value) for name, value in calls], expected)
