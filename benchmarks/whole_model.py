"""The tree of 1,024 shared tokens and 8 branches of 96, on all 30 layers of SmolLM2-135M."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Figure
from benchmarks.tree import headline
from benchmarks.tree_setup import TINY
from treegym_trainer.models.devices import pick_dtype


def run(quick: bool) -> Iterator[Figure]:
    yield from headline(TINY if quick else "SmolLM2-135M", pick_dtype("auto", torch.device("cpu")))
