"""The whole model on a tree, with each back end, against one sequence at a time."""

import torch

from benchmarks.gpu_check.checks import Checks
from benchmarks.gpu_check.model import random_model
from benchmarks.gpu_check.reference import Reference, branching_sequences, uneven_loss
from treegym_trainer.tree import TreeRunner, tree_logprobs


def run(checks: Checks) -> None:
    model = random_model(checks)
    reference = Reference(model, branching_sequences(checks), entropy=False)
    chunk = checks.size(256, 48)
    walks = {"one pass": (4096, False), "chunks": (chunk, False), "chunks, checkpointed": (chunk, True)}
    for name in ("flash", "sdpa", "flex"):
        for title, (budget, checkpointing) in walks.items():
            with checks.check(f"bf16, {name}, {title}") as check:
                if name != "sdpa" and not checks.on_gpu:
                    check.not_run("It needs a GPU.")
                    continue
                runner = TreeRunner(model, name, budget, checkpointing, torch.bfloat16)
                check.holds(runner.backend == name, f"ran on {runner.backend}")
                reference.compare(check, runner)
    with checks.check("fp32, `tree_logprobs`") as check:
        model.zero_grad()
        logprobs = torch.cat(tree_logprobs(model, reference.sequences))
        uneven_loss(torch.arange(len(logprobs), device=checks.device), logprobs).backward()
        values, gradient = reference.errors(logprobs)
        check.at_most("log-probabilities off by", values, 1e-4)
        check.at_most("gradient off by", gradient, 1e-4)
