"""The GPU back ends run here against plain implementations of what their kernels' documentation promises."""

import importlib
import inspect
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

from tests.support.tiny import random_model
from tests.support.trees import (
    one_at_a_time,
    random_sequences,
    relative_error,
    take_gradient,
    uneven_loss,
    whole_loss,
    with_lora,
)
from treegym_trainer.tree import TokenTree, TreeRunner, backends
from treegym_trainer.tree.backends import kernels
from treegym_trainer.tree.backends.check import LayerKind, difference
from treegym_trainer.tree.layout import Layout
from treegym_trainer.tree.visibility import Rule, Span, Visibility

flash, flex, sdpa = (
    importlib.import_module(f"{backends.__name__}.{name}") for name in ("flash", "flex", "sdpa")
)
CPU = torch.device("cpu")
PLAIN = LayerKind(heads=4, key_heads=2, key_size=8, value_size=8)
KINDS = {
    "plain": PLAIN,
    "short window": PLAIN._replace(span=Span(5, sliding=True)),
    "long window": PLAIN._replace(span=Span(290, sliding=True)),
    "soft cap": PLAIN._replace(softcap=1.5),
    "chunked": PLAIN._replace(span=Span(140, sliding=False)),
    "sinks": PLAIN._replace(sinks=True, span=Span(9, sliding=True)),
    "short values": PLAIN._replace(value_size=4),
}


def plain_flash_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, softmax_scale, causal, window_size, softcap):
    """`flash_attn_varlen_func`: masks are aligned bottom-right, and a window includes both its ends."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q[-1], cu_k[-1], cu_q.diff().max(), cu_k.diff().max()) == (len(q), len(k), max_q, max_k)
    outs, (left, right) = [], window_size
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        key, value = (x[c:d].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], key) * softmax_scale
        scores = softcap * torch.tanh(scores / softcap) if softcap > 0 else scores
        ahead = torch.arange(d - c) - (torch.arange(b - a)[:, None] + (d - c) - (b - a))
        hidden = (causal & (ahead > 0)) | ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        outs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value))
    return torch.cat(outs)


def plain_varlen(*args, scale=None, window_size=(-1, -1), enable_gqa=False):
    assert enable_gqa or args[0].shape[1] == args[1].shape[1]
    REAL_VARLEN.bind(*args, scale=scale, window_size=window_size)
    return plain_flash_attn(*args, softmax_scale=scale, causal=False, window_size=window_size, softcap=0)


REAL_VARLEN = inspect.signature(varlen.varlen_attn)


def plain_flex(query, key, value, *, score_mod, block_mask, scale, enable_gqa, return_aux):
    """`flex_attention`: unlisted blocks are skipped, full ones are not masked, the rest ask `mask_mod`."""
    assert enable_gqa
    assert block_mask.seq_lengths == (query.shape[2], key.shape[2])

    def listed(counts, indices):
        blocks = torch.zeros(indices.shape[2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, indices[0, 0, row, :count]] = True
        return blocks.repeat_interleave(block_mask.BLOCK_SIZE[0], 0).repeat_interleave(
            block_mask.BLOCK_SIZE[1], 1
        )

    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    full = listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    assert not (partial & full).any()
    places = 0, 0, torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    seen = full | (partial & block_mask.mask_mod(*places))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = (score_mod(scores, *places) if score_mod else scores).masked_fill(~seen, -1e30)
    return scores.softmax(-1) @ value, SimpleNamespace(lse=scores.logsumexp(-1) if return_aux.lse else None)


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(backends, "_require_hardware", lambda *_: None)
    monkeypatch.setattr(backends, "mismatch", backends.mismatch.__wrapped__)  # no verdict outlives the test
    monkeypatch.setattr(flash, "_flash_attn", lambda: plain_flash_attn)
    monkeypatch.setattr(varlen, "varlen_attn", plain_varlen)
    monkeypatch.setattr(flex, "_kernel", lambda: plain_flex)


def random_layout(seed):
    long, short = random_sequences(seed, count=7, longest=420), random_sequences(seed, count=12, longest=9)
    return Layout([np.array(sequence) for sequence in long + [long[0][:300] + tail for tail in short]])


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in ("sdpa", "matmul", "flex") for kind in KINDS]
    + [("flash", kind) for kind in list(KINDS)[:4]],
)
def test_each_back_end_matches_plain_attention(name, kind, stand_ins):
    seed = list(KINDS).index(kind)
    for start in (0, 150 + 50 * seed):
        layout = random_layout(seed)
        assert (
            difference(backends._FASTEST_FIRST[name], KINDS[kind], layout, start, CPU, torch.float32) < 2e-6
        )


@pytest.mark.parametrize("kind", list(KINDS)[:2])
@pytest.mark.parametrize("grouped", [True, False])
def test_flash_through_torchs_own_kernel(kind, grouped, stand_ins, monkeypatch):
    monkeypatch.setattr(flash, "_flash_attn", lambda: None)
    if not grouped:
        monkeypatch.setattr(varlen, "varlen_attn", lambda *args, **options: plain_varlen(*args, **options))
    assert difference(flash.flash, KINDS[kind], random_layout(0), 200, CPU, torch.float32) < 2e-6


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", ["plain", "short window", "soft cap"])
def test_torchs_own_flex_attention_accepts_our_arguments(kind, monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: flex.flex_attention)
    layout = Layout([np.array(sequence) for sequence in random_sequences(0)])
    seen, rule = Visibility(0, layout.ends, layout.positions, CPU), Rule(0.3, *KINDS[kind][4:6])
    query, key, value = (torch.randn(len(layout), heads, 16) for heads in (4, 2, 2))
    expected = sdpa.sdpa(query, [key], [value], seen, rule)
    torch.testing.assert_close(flex.flex(query, [key], [value], seen, rule), expected)


def test_the_cuda_kernel_gets_arguments_of_the_shapes_that_it_declares():
    query, key = (torch.empty(2, 3, length, 8, device="meta") for length in (45, 21))
    inputs = kernels.Inputs(
        query, key, key, torch.empty(45, 21, dtype=torch.bool, device="meta"), False, 1.0, None
    )
    out, lse = kernels.FusedCuda().forward(inputs)
    assert (out.shape, lse.shape) == (query.shape, query.shape[:3])
    assert [g.shape for g in kernels.FusedCuda().backward(inputs, out, out, lse)] == [
        query.shape,
        key.shape,
        key.shape,
    ]


def test_flex_skips_the_blocks_between_branches():
    layout = Layout([np.array([0] * 256 + [branch] * 256) for branch in range(1, 9)])
    mask = flex.plan_mask(Visibility(0, layout.ends, layout.positions, CPU), None)
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (18, 1 + 8 * (1 + 2 * 2))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["sdpa", "flex", "flash"])
def test_the_gradient_does_not_depend_on_the_back_end(name, lora, stand_ins):
    model, sequences = random_model("gemma3_text", initializer_range=0.1), random_sequences(2)
    model = with_lora(model) if lora else model
    whole_loss(one_at_a_time(model, sequences)[0]).backward()
    gradient = take_gradient(model)
    for budget, checkpointing in ((None, False), (16, False), (16, True)):
        runner = TreeRunner(model, name, budget, checkpointing)
        assert runner.backend == name
        runner.backward(TokenTree(sequences), uneven_loss)
        assert relative_error(take_gradient(model), gradient) < 1e-5


def test_auto_picks_the_first_that_can_run_the_model_and_keeps_quiet(stand_ins, capsys):
    assert TreeRunner(random_model()).backend == "flash"
    assert TreeRunner(random_model("gpt_oss")).backend == "flex"
    assert "back end" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["flash", "flex"])
def test_a_gpu_back_end_on_a_cpu_falls_back_and_says_so(name, capsys):
    assert TreeRunner(random_model(), name).backend == "sdpa"
    assert "needs a CUDA device to train. Using sdpa instead." in capsys.readouterr().err


def wrong_window(*args, **options):
    return plain_flash_attn(*args, **options | {"window_size": (options["window_size"][0] + 1, 0)})


def wrong_gradient(query, key, *args, **options):
    return plain_flash_attn(query, 0.9 * key + 0.1 * key.detach(), *args, **options)


def not_built(*args, **options):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(wrong_window, "differs"), (wrong_gradient, "differs"), (not_built, "no kernel image")],
)
def test_a_faulty_kernel_is_caught_at_start_up(kernel, cause, stand_ins, monkeypatch, capsys):
    monkeypatch.setattr(flash, "_flash_attn", lambda: kernel)
    assert TreeRunner(random_model("mistral")).backend == "flex"
    message = capsys.readouterr().err
    assert "The flash attention back end is not used" in message
    assert cause in message
