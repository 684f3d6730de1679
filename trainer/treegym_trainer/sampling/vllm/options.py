"""What the policy's servers need on their command line, beyond what every server gets."""

import json
from contextlib import suppress

import torch

from treegym.trainer_api import ModelSettings
from treegym_trainer.sampling.servers.settings import VllmSettings, needed_logprobs

_OVERRIDES = ("--hf-overrides", "--hf_overrides")


def policy_options(
    model: ModelSettings, vllm: VllmSettings, lora_rank: int | None
) -> tuple[list[str], VllmSettings]:
    """Our options, and `vllm` with its `args` adjusted to go with them."""
    options = ["--logprobs-mode", needed_logprobs(model) or "raw_logprobs"]
    if lora_rank:
        options += ["--enable-lora", "--max-lora-rank", str(lora_rank)]
    if vllm.sleep and torch.cuda.is_available():
        options += ["--enable-sleep-mode"]
    if vllm.transfer == "nccl":
        options += ["--weight-transfer-config", '{"backend": "nccl"}']

    # Logits in fp32, as in the trainer. vLLM keeps only one --hf-overrides, so ours joins the user's.
    args: list[str] = []
    for argument in vllm.args:
        args += argument.split("=", 1) if argument.partition("=")[0] in _OVERRIDES else [argument]
    values = [index + 1 for index, flag in enumerate(args[:-1]) if flag in _OVERRIDES]
    for index in values:
        with suppress(ValueError, TypeError):  # vLLM explains what is wrong with it
            args[index] = json.dumps({"head_dtype": "float32"} | json.loads(args[index]))
    if not values:
        options += ["--hf-overrides.head_dtype", "float32"]
    return options, vllm.model_copy(update={"args": args})
