"""Runs one part: `python -m benchmarks.gpu_check.parts SCRATCH small|full PART`."""

import faulthandler
import importlib
import resource
import sys
from pathlib import Path

from benchmarks.gpu_check.checks import Checks, Results
from benchmarks.gpu_check.report import NO_GPU


def main(scratch: str, size: str, name: str) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a part that is stopped would dump gigabytes
    results = Results(Path(scratch) / f"{name}.jsonl")
    results.begin("Starting")
    import torch

    checks = Checks(results, Path(scratch), size == "small", torch.cuda.is_available())
    if not (checks.small or checks.on_gpu):
        if name == "setup":
            with checks.check(NO_GPU) as check:
                check.holds(False, f"torch {torch.__version__} finds none. SMALL=1 runs this check on a CPU.")
        return
    importlib.import_module(f"{__package__}.{name}").run(checks)


if __name__ == "__main__":
    main(*sys.argv[1:])
