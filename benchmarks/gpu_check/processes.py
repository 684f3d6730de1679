"""Running parts in processes of their own, so that a crash or a hang in one hides nothing of another."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check.report import FAILED, Part


def run_together(
    commands: dict[str, list[str]], scratch: Path, variables: dict[str, str], deadline: float
) -> list[Part]:
    """Run each command until `deadline`, by `time.monotonic`. Part NAME appends its rows to NAME.jsonl."""
    started, processes = time.monotonic(), {}
    seconds: dict[str, float] = {}
    try:
        for name, command in commands.items():
            with (scratch / f"{name}.log").open("wb") as log:
                processes[name] = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, process_group=0
                )
        while len(seconds) < len(processes) and time.monotonic() < deadline:
            time.sleep(0.05)
            for name, process in processes.items():
                if name not in seconds and process.poll() is not None:
                    seconds[name] = time.monotonic() - started
        if late := processes.keys() - seconds.keys():
            for name in late:
                _signal(processes[name], signal.SIGABRT)  # on which faulthandler logs where it is stuck
            time.sleep(1)
    finally:
        for process in processes.values():
            _signal(process, signal.SIGKILL)
        for process in processes.values():
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be killed
                process.wait(5)
    return [
        _read(
            name, scratch, None if name in late else process.returncode, seconds.get(name, deadline - started)
        )
        for name, process in processes.items()
    ]


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _read(name: str, scratch: Path, code: int | None, seconds: float) -> Part:
    """A check writes a row without a status as it begins, which names it if the process never goes on."""
    rows, running = [], None
    with suppress(FileNotFoundError, ValueError):  # the last line may be cut off
        for line in (scratch / f"{name}.jsonl").read_text().splitlines():
            row = json.loads(line)
            if "status" in row:
                rows.append(row)
            else:
                running = row["name"]
    if code != 0:
        ending = f"signal {-code}" if code and code < 0 else f"exit code {code}"
        cause = f"stopped at its time limit of {seconds:.0f} s" if code is None else f"ended with {ending}"
        result = f"The process {cause}. Its later checks did not run."
        rows.append({"name": running or "The process", "status": FAILED, "result": result})
    return Part(name, rows, (scratch / f"{name}.log").read_text(errors="replace"), seconds)
