"""Check treegym on this machine's GPU, and write one report. Nothing is downloaded."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import report, wheels
from benchmarks.gpu_check.processes import run_together

# Each stage's parts run side by side, and it has this share of the time. What is timed runs alone.
_STAGES: list[tuple[tuple[str, ...], float]] = [
    (("setup", "attention", "kernels", "tree", "hybrid"), 0.30),
    (("sampler", "lora"), 0.11),
    (("sampler_speed",), 0.09),
    (("tree_speed",), 0.16),
    (("train_lora",), 0.13),
    (("train",), 0.21),
]
_PARTS = [part for parts, _ in _STAGES for part in parts]
_GROUPS = {
    "correctness": [part for part in _PARTS if not part.endswith("_speed")],
    "speed": [part for part in _PARTS if part.endswith("_speed")],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    known = [*_GROUPS, *_PARTS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these, of: {', '.join(known)}")
    parser.add_argument("--small", action="store_true", help="a tiny model, on a CPU if there is no GPU")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"), help="the file to write")
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, help="what `make gpu-wheels` gathered")
    parser.add_argument("--seconds", type=float, help="the time limit for all parts (560, or 1800 if small)")
    arguments = parser.parse_args()
    arguments.seconds = arguments.seconds or (1800 if arguments.small else 560)  # a CPU may have two cores
    for name in set(arguments.parts) - set(known):
        parser.error(f"no part is called {name!r}; choose from {', '.join(known)}")
    chosen = {"setup"}.union(*(_GROUPS.get(name, [name]) for name in arguments.parts or _PARTS))
    stages = [(parts, share) for every, share in _STAGES if (parts := [p for p in every if p in chosen])]

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts are stopped too
    with tempfile.TemporaryDirectory(prefix="treegym-gpu-check-") as scratch:
        try:
            variables = _variables(Path(scratch), arguments.wheels)
            report.write(arguments.report, [], [], 0)
        except (wheels.MissingPackages, OSError) as error:
            parser.exit(2, f"Error: {error}\n")
        passed = _run(stages, Path(scratch), variables, arguments)
    sys.exit(0 if passed else 1)


def _variables(scratch: Path, wheel_folder: Path) -> dict[str, str]:
    paths = [str(path) for path in wheels.import_paths(wheel_folder, scratch / "site")]
    # Every part imports torch and transformers, which should be compiled to bytecode only once.
    inherited = {name: text for name, text in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TREEGYM_HOME": str(scratch / "home"),
    }


def _run(
    stages: list[tuple[list[str], float]],
    scratch: Path,
    variables: dict[str, str],
    arguments: argparse.Namespace,
) -> bool:
    """The report is written after every stage, so that it is there however this process ends."""
    started, total = time.monotonic(), sum(share for _, share in stages)
    done: list[report.Part] = []
    pending, spent = [part for parts, _ in stages for part in parts], 0.0
    command = [sys.executable, "-m", "benchmarks.gpu_check.parts", str(scratch)]
    command.append("small" if arguments.small else "full")
    try:
        for parts, share in stages:
            spent += share  # what a stage leaves of its share goes to the next ones
            deadline = started + arguments.seconds * spent / total
            print(f"Running {', '.join(parts)}.", flush=True)
            done += run_together({part: [*command, part] for part in parts}, scratch, variables, deadline)
            pending = pending[len(parts) :]
            report.write(arguments.report, done, pending, time.monotonic() - started)
            if any(row["name"] == report.NO_GPU for part in done for row in part.rows):
                break
    except KeyboardInterrupt:
        print("Interrupted.", flush=True)
    print(f"\n{report.summary(done, pending, time.monotonic() - started)}\nReport: {arguments.report}")
    return not pending and all(part.passed for part in done)


if __name__ == "__main__":
    main()
