"""Each fused kernel, compiled, in two layers of the model, against transformers' own modules."""

import torch
from torch._dynamo.utils import counters

from benchmarks.gpu_check.checks import Checks
from benchmarks.gpu_check.model import random_model
from benchmarks.gpu_check.reference import Reference, branching_sequences, uneven_loss
from benchmarks.tree_setup import fan
from treegym_trainer.tree import TreeRunner
from treegym_trainer.tree.fused import FUSED


def run(checks: Checks) -> None:
    model = random_model(checks, num_hidden_layers=2)
    reference = Reference(model, branching_sequences(checks))
    for name in FUSED:
        with checks.check(f"The fused {name}") as check:
            runner = TreeRunner(model, "sdpa", compute_dtype=torch.bfloat16, fused=[name])
            reference.compare(check, runner)
            check.holds(runner.fused == {name: "compiled"}, f"it is {runner.fused.get(name, 'not used')}")
    with checks.check("Trees of other sizes compile nothing") as check:
        runner = TreeRunner(model, compute_dtype=torch.bfloat16, fused=FUSED)
        reference.compare(check, runner)
        before = counters["stats"]["unique_graphs"]
        for prompt, branches, reply in ((5, 2, 2), (77, 3, 19), checks.size((3000, 8, 300), (200, 4, 30))):
            runner.backward(fan(prompt, branches, reply), uneven_loss, entropy=True)
        more = counters["stats"]["unique_graphs"] - before
        check.holds(before > 0 and not more, f"{before} graphs at first, and then {more} more")
