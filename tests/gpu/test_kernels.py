"""The real kernels, on a random model of Qwen3-1.7B's shape. It needs about 40 GB, and downloads nothing."""

import numpy as np
import pytest
import torch

from benchmarks.tree_setup import random_model
from tests.support.trees import one_at_a_time, random_sequences, uneven_loss, whole_loss
from treegym_trainer.tree import TokenTree, TreeRunner, backends, tree_logprobs
from treegym_trainer.tree.backends.check import LayerKind, difference
from treegym_trainer.tree.layout import Layout
from treegym_trainer.tree.visibility import Span

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DEVICE = "cuda"
QWEN3 = LayerKind(heads=16, key_heads=8, key_size=128, value_size=128)
KINDS = {
    "plain": QWEN3,
    "window": QWEN3._replace(span=Span(200, sliding=True)),
    "chunked": QWEN3._replace(span=Span(140, sliding=False)),
    "soft cap": QWEN3._replace(softcap=2.0),
    "sinks": QWEN3._replace(sinks=True),
}
SEQUENCES = random_sequences(0, longest=600)


@pytest.mark.parametrize("start", [0, 333])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("flash", "plain"), ("flash", "window"), *((n, k) for n in ("flex", "sdpa") for k in KINDS)],
)
def test_each_kernel_matches_plain_attention(name, kind, start):
    torch.compiler.reset()  # more kinds of layer come by here than one model has
    layout = Layout([np.array(sequence) for sequence in SEQUENCES])
    error = difference(
        backends._FASTEST_FIRST[name], KINDS[kind], layout, start, torch.device(DEVICE), torch.bfloat16
    )
    assert error < 0.02


@pytest.fixture(scope="module")
def reference():
    """The model, and its fp32 log-probabilities and gradients, one sequence at a time."""
    model = random_model("Qwen3-1.7B", DEVICE)
    return model, plain_run(model), [parameter.grad.clone() for parameter in model.parameters()]


def plain_run(model, dtype=None):
    model.zero_grad()
    parts = []
    for sequence in SEQUENCES:
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            logprobs, _ = one_at_a_time(model, [sequence])
        index = torch.arange(len(logprobs), device=DEVICE) + sum(map(len, parts))
        uneven_loss(index, logprobs).backward()
        parts.append(logprobs.detach())
    return torch.cat(parts)


def errors(reference, logprobs):
    model, expected, gradients = reference
    missed = torch.stack([(p.grad - g).norm() for p, g in zip(model.parameters(), gradients, strict=True)])
    total = torch.stack([gradient.norm() for gradient in gradients])
    return (logprobs - expected).abs().mean().item(), (missed.norm() / total.norm()).item()


@pytest.mark.parametrize(("budget", "checkpointing"), [(4096, False), (256, False), (256, True)])
@pytest.mark.parametrize("name", ["flash", "flex", "sdpa"])
def test_in_bf16_the_tree_is_as_close_to_fp32_as_the_plain_model_is(name, budget, checkpointing, reference):
    torch.compiler.reset()
    model = reference[0]
    rounding = errors(reference, plain_run(model, torch.bfloat16))
    model.zero_grad()
    runner = TreeRunner(model, name, budget, checkpointing, torch.bfloat16)
    assert runner.backend == name
    found = errors(reference, runner.backward(TokenTree(SEQUENCES), uneven_loss).logprobs)
    assert all(ours < 2 * plain for ours, plain in zip(found, rounding, strict=True))


def test_in_fp32_the_tree_is_exact(reference):
    reference[0].zero_grad()
    logprobs = torch.cat(tree_logprobs(reference[0], SEQUENCES))
    whole_loss(logprobs).backward()
    assert max(errors(reference, logprobs)) < 1e-4
