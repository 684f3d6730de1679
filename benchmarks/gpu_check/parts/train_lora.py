"""A whole `treegym train` run with LoRA."""

from benchmarks.gpu_check.checks import Checks
from benchmarks.gpu_check.parts.train import check_training


def run(checks: Checks) -> None:
    check_training(checks, {"train.lora.rank": 16, "train.optimizer.learning_rate": 1e-3})
