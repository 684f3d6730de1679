"""An fp32 adapter on a bf16 base, on a tree and in the sampler, against peft's own model in fp32."""

import asyncio
import copy

import torch
from peft import LoraConfig, get_peft_model

from benchmarks.gpu_check.checks import Checks
from benchmarks.gpu_check.model import random_model
from benchmarks.gpu_check.parts.sampler import check_paged
from benchmarks.gpu_check.reference import Reference, branching_sequences
from treegym_trainer.learning.model import place
from treegym_trainer.tree import TreeRunner


def run(checks: Checks) -> None:
    config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(random_model(checks), config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # a new adapter has no effect
                parameter.normal_(0, 0.3 * model.config.initializer_range)
    exact, reference = copy.deepcopy(model), Reference(model, branching_sequences(checks))
    with checks.check("The base is held in bf16") as check:
        place(model, torch.device(checks.device), torch.bfloat16, sharded=False)
        dtypes = {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad}
        check.holds(dtypes == {torch.bfloat16}, f"its dtypes are {sorted(map(str, dtypes))}")
    for title, checkpointing in (("chunks", False), ("chunks, checkpointed", True)):
        with checks.check(f"On a tree, {title}") as check:
            runner = TreeRunner(model, "auto", checks.size(256, 48), checkpointing, torch.bfloat16)
            check.note(f"ran on {runner.backend}")
            reference.compare(check, runner)
    asyncio.run(check_paged(checks, model, exact))
