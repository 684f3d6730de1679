"""Forward and backward on a tree against the same sequences without one, in the CPU's fastest dtype."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import tree_setup as setup
from benchmarks.harness import REPEATS, Figure
from treegym_trainer.models.devices import pick_dtype
from treegym_trainer.tree import TokenTree, TreeRunner


def run(quick: bool) -> Iterator[Figure]:
    dtype = pick_dtype("auto", torch.device("cpu"))
    small = setup.TINY if quick else "4 layers of SmolLM2"
    yield from headline(small, dtype)
    deep = setup.multi_turn(prompt=64, turns=2 if quick else 5, observation=16, reply=16)
    yield from against("Multi-turn tree", small, dtype, deep, {"one at a time": setup.rows_of(deep)})
    yield from _ragged(small, 9 if quick else 90)
    yield _nothing_shared(small, dtype)


def _warm(shape: str, dtype: torch.dtype) -> tuple[Any, TreeRunner]:
    model = setup.random_model(shape)
    runner = TreeRunner(model, compute_dtype=dtype)
    setup.tree_step(runner, setup.fan(16, 2, 8))
    setup.one_at_a_time(model, dtype, setup.rows_of(setup.fan(16, 1, 8)))
    return model, runner


def against(
    name: str,
    shape: str,
    dtype: torch.dtype,
    tree: TokenTree,
    baselines: dict[str, list[setup.Row]],
    share: float = 0.9,
    as_function: bool = False,
) -> Iterator[Figure]:
    """The target is `share` of the FLOP ratio. `as_function` times `tree_logprobs` for `TreeRunner`."""
    model, runner = _warm(shape, dtype)
    plain = [partial(setup.one_at_a_time, model, dtype, rows) for rows in baselines.values()]
    step = partial(setup.function_step, model, dtype) if as_function else partial(setup.tree_step, runner)
    ours, *theirs = setup.medians(partial(step, tree), *plain)
    for (peer_name, rows), peer in zip(baselines.items(), theirs, strict=True):
        bound = setup.row_flops(model.config, rows) / setup.tree_flops(model.config, tree)
        tokens = sum(len(sequence) for sequence, _ in rows) / tree.tree_tokens
        note = (
            f"{shape}, {_name(dtype)}; {tokens:.1f}× fewer tokens, {bound:.2f}× fewer FLOPs; none recomputed"
        )
        yield Figure(name, ours, peer, peer_name, "s", peer / ours, share * bound, note)


def headline(shape: str, dtype: torch.dtype) -> Iterator[Figure]:
    tree = setup.fan(1024, 8, 96)
    (figure,) = against("1,024 + 8×96", shape, dtype, tree, {"one at a time": setup.rows_of(tree)})
    yield figure
    for each in dict.fromkeys((dtype, torch.float32)):
        (model, runner), (products, flops) = _warm(shape, each), setup.products(each)
        seconds, peer = setup.medians(
            partial(setup.tree_step, runner, tree), products, repeats=2 * REPEATS - 1
        )
        ours, peak = setup.tree_flops(model.config, tree) / seconds / 1e9, flops / peer / 1e9
        target = 0.7 if each == torch.float32 else 0.5
        name = f"Useful arithmetic on 1,024 + 8×96, {_name(each)}"
        yield Figure(name, ours, peak, "a 2,048³ product", "GFLOP/s", ours / peak, target, shape)


def _ragged(shape: str, turns: int) -> Iterator[Figure]:
    tree = setup.ragged(prompt=128, turns=turns)
    name, baseline = f"Ragged tree of {turns} turns", {"one at a time": setup.rows_of(tree)}
    for figure in against(name, shape, torch.float32, tree, baseline):
        yield replace(figure, target=0.8 * tree.raw_tokens / tree.tree_tokens)


def _nothing_shared(shape: str, dtype: torch.dtype) -> Figure:
    (model, runner), tree = _warm(shape, dtype), setup.unshared(16, 128)
    batches = [partial(batch, model, dtype, setup.rows_of(tree)) for batch in (setup.padded, setup.packed)]
    ours, padded, packed = setup.medians(partial(setup.tree_step, runner, tree), *batches, repeats=5)
    peer, peer_name = min((padded, "padded batch"), (packed, "packed row"))
    note = f"{shape}, {_name(dtype)}; padded {padded:.2f} s, packed {packed:.2f} s"
    return Figure("Nothing shared, 16×128", ours, peer, peer_name, "s", peer / ours, 0.95, note)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
