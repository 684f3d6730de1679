"""Time and peak memory as a tree gets ten times the branches. Each size runs in a fresh process."""

import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import psutil
import torch

from benchmarks import tree_setup as setup
from benchmarks.harness import REPEATS, Figure
from treegym_trainer.models.devices import pick_dtype
from treegym_trainer.tree import TreeRunner


class Usage(NamedTuple):
    seconds: float
    peak: float  # resident GB of the whole process
    before: float  # of which Python, the weights and their gradients


def _measure(
    shape: str, fan: tuple[int, int, int], budget: int | None, repeats: int, optimise: bool
) -> Usage:
    model, tree = setup.random_model(shape), setup.fan(*fan)
    runner = TreeRunner(model, token_budget=budget, compute_dtype=pick_dtype("auto", torch.device("cpu")))
    optimiser = torch.optim.AdamW(model.parameters())
    if optimise:
        optimiser.step()  # so that its state is there, as in any step but the first
    before = psutil.Process().memory_info().rss

    def step() -> None:
        setup.tree_step(runner, tree)
        if optimise:
            optimiser.step()

    (seconds,) = setup.medians(step, repeats=repeats)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(seconds, peak / 1e9, before / 1e9)


def measure(
    shape: str, fan: tuple[int, int, int], budget: int | None, repeats: int, optimise: bool = False
) -> Usage:
    # A spawned process would inherit this one's peak.
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(_measure, shape, fan, budget, repeats, optimise).result()


def run(quick: bool) -> Iterator[Figure]:
    yield from more_branches(setup.TINY if quick else "SmolLM2-135M")


def more_branches(shape: str, budget: int = 512) -> Iterator[Figure]:
    few, many = (measure(shape, (256, branches, 64), budget, repeats=REPEATS) for branches in (4, 40))
    name, peer, note = "256 + 40×64", "256 + 4×64", f"{shape}, a token budget of {budget:,}"
    yield Figure(
        f"Time, {name}", many.seconds, few.seconds, peer, "s", many.seconds / few.seconds, "<= 11", note
    )
    ours, theirs = many.peak - many.before, few.peak - few.before
    yield Figure(
        f"Memory above weights and gradients, {name}", ours, theirs, peer, "GB", ours / theirs, "<= 1.3", note
    )
