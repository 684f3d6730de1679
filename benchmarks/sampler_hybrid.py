"""The built-in sampler against transformers' `generate` on Qwen3.5's layers, as in `sampler.py`.

The model is a twelfth of Qwen3.5-0.8B, with random weights. It has 4 of the 24 layers, three of them gated
delta nets, each with half of its heads and its MLP, and a twelfth of the vocabulary. So each part keeps its
share of the work.
"""

import asyncio
from collections.abc import Iterator
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import REPEATS, Figure
from benchmarks.sampler import Workload, compare, generate, play
from treegym_trainer.models import devices
from treegym_trainer.sampling.builtin.replica import Replica
from treegym_trainer.sampling.builtin.sampler import BuiltinSampler

_SHAPE = {
    "num_hidden_layers": 4,
    "vocab_size": 248_320 // 12,
    "hidden_size": 1024,
    "intermediate_size": 3584 // 2,
    "num_attention_heads": 8 // 2,
    "num_key_value_heads": 2 // 2,
    "head_dim": 256,
    "linear_num_key_heads": 16 // 2,
    "linear_num_value_heads": 16 // 2,
    "tie_word_embeddings": True,
}


def run(quick: bool) -> Iterator[Figure]:
    device = devices.pick_device()
    dtype = devices.pick_dtype("auto", device)
    workload = Workload(1, 4, 32, 4) if quick else Workload(1, 32, 200, 512 if device.type == "cuda" else 64)
    config = AutoConfig.for_model("qwen3_5_text", **_SHAPE | ({"hidden_size": 64} if quick else {}))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    sampler = BuiltinSampler(Replica(model, device, dtype, share=True), str, 2**30, context=1024)
    conditions = f"Qwen3.5's layers, {str(dtype).removeprefix('torch.')}, {torch.get_num_threads()} threads"

    with asyncio.Runner() as loop:
        sides = (lambda workload: loop.run(play(sampler, workload))), partial(generate, model)
        for side in sides:
            side(Workload(1, workload.rollouts, 4, 2))
        yield compare(*sides, workload, "transformers generate", 2, conditions, 1 if quick else REPEATS)
        loop.run(sampler.close())
