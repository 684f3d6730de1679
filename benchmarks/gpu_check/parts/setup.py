"""Describes the machine, and writes the model that the later parts load."""

import os
import platform
import shutil
import subprocess
from importlib import metadata

import psutil
import torch

from benchmarks.gpu_check import model, wheels
from benchmarks.gpu_check.checks import Checks

_PACKAGES = ("torch", "triton", "transformers", "peft", "numpy", "pydantic", "flash-attn")


def run(checks: Checks) -> None:
    with checks.check("Versions") as check:
        commit = _output("git", "-C", str(wheels.ROOT), "describe", "--always", "--dirty")
        check.note(f"treegym {metadata.version('treegym')}, commit {commit}")
        check.note(f"Python {platform.python_version()} on {platform.platform()}")
        for name in _PACKAGES:
            check.note(
                f"{name} {next((each.version for each in metadata.distributions(name=name)), 'absent')}"
            )
    with checks.check("Machine") as check:
        memory, disk = psutil.virtual_memory().total, shutil.disk_usage(checks.scratch).free
        check.note(f"{os.cpu_count()} cores, {memory / 2**30:.0f} GiB, {disk / 2**30:.0f} GiB of free disk")
        if checks.on_gpu:
            free, total = torch.cuda.mem_get_info()
            check.note(f"{torch.cuda.get_device_name()}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free")
            driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
            check.note(f"CUDA {torch.version.cuda}, driver {driver}")
        else:
            check.note("no GPU: this run says nothing of the GPU kernels or of speed")
    with checks.check("Model") as check:
        weights = model.in_bfloat16(model.random_model(checks))
        weights.config.dtype = torch.bfloat16
        weights.save_pretrained(checks.model_folder)
        model.tokenizer(weights.config.vocab_size).save_pretrained(checks.model_folder)
        check.note(f"Qwen3 with {weights.num_parameters():,} random weights")


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.split()[0]
    except (OSError, IndexError, subprocess.TimeoutExpired):
        return "unknown"
