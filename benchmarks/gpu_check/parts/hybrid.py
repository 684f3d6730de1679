"""Qwen3.5's layers on a tree, with the recurrent kernels that are installed, against plain code."""

from importlib import metadata
from logging import getLogger

import torch

from benchmarks import tree_setup as setup
from benchmarks.gpu_check.checks import Checks
from benchmarks.gpu_check.reference import Reference, branching_sequences
from treegym_trainer.models.mixers import find_mixers
from treegym_trainer.tree import TreeRunner, recurrent_kernels
from treegym_trainer.tree.backbone import swapped

_PACKAGES = ("causal-conv1d", "flash-linear-attention")


def run(checks: Checks) -> None:
    model = setup.random_model(checks.size("8 layers of Qwen3.5-0.8B", setup.TINY_HYBRID), checks.device)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    with swapped(*recurrent_kernels.references(find_mixers(model))):
        reference = Reference(model, branching_sequences(checks), entropy=False)
    installed = [name for name in _PACKAGES if checks.on_gpu and any(metadata.distributions(name=name))]
    with checks.check("The recurrent kernels") as check:
        if not installed:  # then treegym's warning that they are missing is no fault
            getLogger("treegym_trainer").removeHandler(check)
        runner = TreeRunner(model, compute_dtype=torch.bfloat16, fused=())
        check.holds(runner.backend != "sequential", f"attention ran on {runner.backend}")
        for name in _PACKAGES:
            if name in installed:
                check.holds(name in runner.recurrent_kernels, f"{name} is used")
            else:
                check.note(f"{name} was not tried: it needs a GPU, and to be installed")
    walks = {"one pass": (4096, False), "chunks, checkpointed": (checks.size(256, 96), True)}
    for title, walk in walks.items():
        runner.token_budget, runner.checkpointing = walk
        with checks.check(f"bf16, {title}") as check:
            reference.compare(check, runner)
