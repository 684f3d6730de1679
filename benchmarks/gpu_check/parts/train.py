"""A whole `treegym train` run, on episodes that fill the context, with no memory setting but that context."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from benchmarks.gpu_check.checks import Check, Checks

_ENV = Path(__file__).parents[1] / "env"
_STEPS = 2
_GAP_LIMIT = 0.1
_WEIGHT = "model.layers.0.mlp.up_proj.weight"


def run(checks: Checks) -> None:
    check_training(checks, {"train.optimizer.learning_rate": 1e-4})


def check_training(checks: Checks, settings: dict[str, Any]) -> None:
    context, reply = checks.size((16000, 64), (512, 8))
    settings = settings | {"model.context_length": context, "model.dtype": "bfloat16", "train.eval_every": 0}
    settings |= {"train.sampler": "builtin", "train.processes": 1}
    out = checks.scratch / "run"
    command = [sys.executable, "-m", "treegym", "train", _ENV, "--runtime", "inline", "--out", out]
    command += ["--model", checks.model_folder, "--option", f"words={context // 4 - reply - 32}"]
    command += ["--steps", _STEPS, "--batch", 2, "--rollouts", 4, "--max-tokens", reply]
    for key, value in settings.items():
        command += ["--set", f"{key}={value}"]
    shutil.rmtree(out, ignore_errors=True)  # a checkpoint takes 20 GB, so only one run is kept at a time

    with checks.check("`treegym train`") as check:
        code = subprocess.run([*map(str, command)]).returncode
        check.holds(code == 0, f"exit code {code}")
    with checks.check("Its steps") as check:
        _check_steps(check, [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()])
    with checks.check("Its trained model") as check:
        before, after = (_weight(folder) for folder in (checks.model_folder, out / "model"))
        change = ((after - before).norm() / before.norm()).item()
        check.holds(0 < change < math.inf, f"a weight matrix has moved by {change:.2g} of its norm")
    with checks.check("Its peak memory") as check:
        plan = json.loads((out / "plan.json").read_text())
        check.note(", ".join(f"{key} = {value}" for key, value in plan["settings"].items()))
        planned, measured = plan["peak_bytes"], plan["measured_peak_bytes"]
        text = f"{measured / 2**30:.1f} GiB, {measured / planned:.0%} of the plan (target 80% to 100%)"
        check.target(0.8 * planned <= measured <= planned, text)


def _check_steps(check: Check, rows: list[dict[str, Any]]) -> None:
    updates = sum(0 < row["grad_norm"] < math.inf for row in rows)
    check.holds(updates == _STEPS, f"{updates} of {_STEPS} made an update")
    for row in rows:
        check.at_most(f"step {row['step']}: `logprob_gap`", row["logprob_gap"], _GAP_LIMIT)
        times = [f"{key} {value:.1f}" for key, value in row.items() if "seconds" in key]
        check.note(", ".join([f"{row['tree_tokens']:,} tree tokens", *times]))


def _weight(folder: Path) -> torch.Tensor:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if _WEIGHT in set(file.keys()):
                return torch.as_tensor(file.get_tensor(_WEIGHT)).float()
    raise FileNotFoundError(f"No file in {folder} holds {_WEIGHT}.")
