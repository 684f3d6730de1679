"""Forward and backward on a tree, against transformers' faster of padded batches and packed rows.

Both sides have fp32 weights under bf16 autocast, and take logits only where a token is trained.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch

from benchmarks import tree_setup as setup
from benchmarks.gpu_check.checks import Check, Checks
from benchmarks.gpu_check.model import random_model
from treegym_trainer.tree import TokenTree, TreeRunner

_FLOP_RATIO_SHARE = 0.85
_PRODUCT_RATE_SHARE = 0.45
_BATCH_TOKENS = 10_000  # about 40 GB of plain activations


def run(checks: Checks) -> None:
    model, scale = random_model(checks), checks.size(32, 1)
    products, flops = setup.products(torch.bfloat16, checks.device, checks.size(8192, 128))
    rate = flops / setup.medians(products, repeats=5)[0]
    with checks.check("Matrix products in bf16") as check:
        check.note(f"{rate / 1e12:.3g} TFLOP/s")
    shapes = [(128 * scale, checks.size(16, 3), 16 * scale), (32 * scale, 8, 3 * scale)]
    trees = {
        f"{prompt:,} + {count}×{reply}": setup.fan(prompt, count, reply) for prompt, count, reply in shapes
    }
    trees["Two replies at every turn"] = setup.multi_turn(64 * scale, checks.size(4, 2), 8 * scale, 6 * scale)
    trees[f"Nothing shared, 8×{32 * scale:,}"] = setup.unshared(8, 32 * scale)
    runner = TreeRunner(model, token_budget=_BATCH_TOKENS, compute_dtype=torch.bfloat16)
    for title, tree in trees.items():
        with checks.check(f"{title}, {runner.backend}") as check:
            _compare(check, model, runner, tree, rate, checks.size(3, 1))
    title, tree = next(iter(trees.items()))
    for name in ("sdpa", "flex") if checks.on_gpu else ():
        with checks.check(f"{title}, {name}") as check:
            work = partial(
                setup.tree_step, TreeRunner(model, name, _BATCH_TOKENS, False, torch.bfloat16), tree
            )
            work()
            check.note(f"{setup.medians(work, repeats=3)[0]:.3g} s")


def _compare(
    check: Check, model: Any, runner: TreeRunner, tree: TokenTree, rate: float, repeats: int
) -> None:
    rows, flops = setup.rows_of(tree), setup.tree_flops(model.config, tree)
    on_tree = partial(setup.tree_step, runner, tree)
    peers = {run.__name__: partial(_in_batches, run, model, rows) for run in (setup.padded, setup.packed)}
    setup.medians(on_tree, *peers.values(), repeats=1)  # kernels are compiled and chosen on first use
    _, name = min(zip(setup.medians(*peers.values(), repeats=1), peers, strict=True))
    ours, theirs = setup.medians(on_tree, peers[name], repeats=repeats)
    bound = setup.row_flops(model.config, rows) / flops
    check.note(
        f"{ours:.3g} s against {theirs:.3g} s {name}: {theirs / ours:.2f}× for {bound:.2f}× fewer FLOPs"
    )
    for what, share, target in (
        ("the FLOP ratio", theirs / ours / bound, _FLOP_RATIO_SHARE),
        ("the product rate", flops / ours / rate, _PRODUCT_RATE_SHARE),
    ):
        check.target(share >= target, f"{share:.0%} of {what} (target {target:.0%})")


def _in_batches(run: Callable[..., None], model: Any, rows: list[setup.Row]) -> None:
    """Rows of one length go together, so a batch has no padding and needs no mask."""
    for length, group in groupby(rows, key=lambda row: len(row[0])):
        same, size = list(group), max(1, _BATCH_TOKENS // length)
        for first in range(0, len(same), size):
            run(model, torch.bfloat16, same[first : first + size])
