"""A tree with Qwen3.5's layers, of which three in four are recurrent; and a model that cannot use a tree."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import tree_setup as setup
from benchmarks.harness import Figure
from benchmarks.memory import more_branches
from benchmarks.tree import against
from treegym_trainer.models.devices import pick_dtype
from treegym_trainer.tree import TokenTree, TreeRunner


def run(quick: bool) -> Iterator[Figure]:
    dtype = pick_dtype("auto", torch.device("cpu"))
    shape = setup.TINY_HYBRID if quick else "4 layers of Qwen3.5 at width 256"
    fan = setup.fan(64, 2, 8) if quick else setup.fan(1024, 8, 96)
    yield from _compare("1,024 + 8×96, `TreeRunner`", shape, dtype, fan, 0.85)
    every_token = TokenTree(fan.sequences)
    yield from _compare("1,024 + 8×96, `tree_logprobs`", shape, dtype, every_token, 0.85, as_function=True)
    deep = setup.multi_turn(prompt=64, turns=2 if quick else 5, observation=16, reply=16)
    yield from _compare("Multi-turn tree", shape, dtype, deep, 0.75)
    yield from more_branches(shape)
    yield without_a_tree(dtype, setup.unshared(2, 8) if quick else setup.unshared(16, 128))


def _compare(
    name: str, shape: str, dtype: torch.dtype, tree: TokenTree, share: float, as_function: bool = False
) -> Iterator[Figure]:
    return against(name, shape, dtype, tree, {"one at a time": setup.rows_of(tree)}, share, as_function)


def without_a_tree(dtype: torch.dtype, tree: TokenTree) -> Figure:
    shape = "4 layers of BLOOM"
    model = setup.random_model(shape)
    sides = (
        partial(setup.tree_step, TreeRunner(model, compute_dtype=dtype), tree),
        partial(setup.padded, model, dtype, setup.rows_of(tree)),
    )
    setup.medians(*sides, repeats=1)
    ours, peer = setup.medians(*sides, repeats=5)
    return Figure(
        "A model that falls back, 16×128", ours, peer, "padded batch", "s", peer / ours, 0.95, shape
    )
