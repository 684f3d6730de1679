"""Each back end's real kernel on a random model of Qwen3-1.7B's shape: fp32 weights, bf16 arithmetic."""

import sys
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import tree_setup as setup
from benchmarks.harness import Figure
from treegym_trainer.tree import TreeRunner


def run(quick: bool) -> Iterator[Figure]:
    if not torch.cuda.is_available():
        sys.exit("The gpu benchmark needs a CUDA device, and torch finds none. `make bench` runs on a CPU.")
    yield from figures(setup.TINY if quick else "Qwen3-1.7B", "cuda", torch.bfloat16, 1 if quick else 8)


def figures(shape: str, device: str, dtype: torch.dtype, scale: int) -> Iterator[Figure]:
    model = setup.random_model(shape, device)
    products, their_flops = setup.products(dtype, device, size=1024 * scale)
    peak = their_flops / setup.medians(products)[0]
    runners = {name: TreeRunner(model, name, compute_dtype=dtype) for name in ("flash", "flex", "sdpa")}
    trees = {
        "1,024 + 8×96": (setup.fan(1024, 8, 96), setup.one_at_a_time),
        f"{512 * scale:,} + 16×{64 * scale}": (setup.fan(512 * scale, 16, 64 * scale), setup.one_at_a_time),
        "Multi-turn tree": (setup.multi_turn(256 * scale, 5, 32 * scale, 24 * scale), setup.one_at_a_time),
        f"Nothing shared, 8×{64 * scale}": (setup.unshared(8, 64 * scale), setup.padded),
    }
    for title, (tree, baseline) in trees.items():
        rows, flops = setup.rows_of(tree), setup.tree_flops(model.config, tree)
        bound = setup.row_flops(model.config, rows) / flops
        works = {name: partial(setup.tree_step, r, tree) for name, r in runners.items() if r.backend == name}
        plain = partial(baseline, model, dtype, rows)
        setup.medians(plain, *works.values(), repeats=1)  # kernels are compiled and chosen on first use
        peer, *times = setup.medians(plain, *works.values())
        peer_name, target = baseline.__name__.replace("_", " "), max(0.95, 0.9 * bound)
        for name, ours in zip(works, times, strict=True):
            note = f"{shape}; {bound:.2f}× fewer FLOPs; {flops / ours / peak:.0%} of the matrix-product rate"
            yield Figure(f"{title}, {name}", ours, peer, peer_name, "s", peer / ours, target, note)
