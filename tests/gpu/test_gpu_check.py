"""The machinery of `make gpu-check`. `.ci/gpu-check` runs the whole of it, at a small size."""

import json
import logging
import os
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from benchmarks.gpu_check import report, wheels
from benchmarks.gpu_check.checks import Checks, Results
from benchmarks.gpu_check.processes import run_together

PART = """
import faulthandler, os, resource, subprocess, sys, time
from pathlib import Path
from benchmarks.gpu_check.checks import Checks, Results

faulthandler.enable()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
scratch, name = Path(sys.argv[1]), sys.argv[2]
checks = Checks(Results(scratch / f"{name}.jsonl"), scratch, small=True, on_gpu=False)

def stuck():
    (scratch / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)

with checks.check("first") as check:
    check.at_most("error", 1, 2)
with checks.check("second") as check:
    {"raises": lambda: 1 / 0, "crashes": lambda: os.kill(os.getpid(), 11), "hangs": stuck}[name]()
with checks.check("third") as check:
    check.holds(True, "fine")
"""


@pytest.mark.slow
def test_an_error_a_crash_or_a_hang_hides_nothing_else(tmp_path):
    commands = {name: [sys.executable, "-c", PART, tmp_path, name] for name in ("raises", "crashes", "hangs")}
    variables = os.environ | {"PYTHONPATH": str(wheels.ROOT)}
    parts = run_together(commands, tmp_path, variables, time.monotonic() + 6)
    rows = {part.name: [(row["name"], row["status"]) for row in part.rows] for part in parts}
    assert rows["raises"] == [("first", "passed"), ("second", "FAILED"), ("third", "passed")]
    assert rows["crashes"] == rows["hangs"] == [("first", "passed"), ("second", "FAILED")]
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE

    report.write(tmp_path / "report.md", parts, ["tree"], 6)
    text = (tmp_path / "report.md").read_text()
    assert "4 passed, 3 failed" in text and "have not run: tree" in text
    for cause in ("ZeroDivisionError", "signal 11", "time limit", "in stuck"):
        assert cause in text


@pytest.mark.parametrize(
    ("work", "on_gpu", "status"),
    [
        (lambda check: check.at_most("error", float("nan"), 1), True, "FAILED"),
        (lambda check: None, True, "FAILED"),
        (lambda check: logging.getLogger("treegym_trainer.tree").warning("Using sdpa."), True, "FAILED"),
        (lambda check: check.target(False, "slow"), True, "MISSED"),
        (lambda check: check.target(True, "fast"), True, "passed"),
        (lambda check: check.target(True, "fast"), False, "noted"),
    ],
)
def test_only_what_was_seen_to_hold_passes(tmp_path, work, on_gpu, status):
    with Checks(Results(tmp_path / "rows"), tmp_path, False, on_gpu).check("it") as check:
        work(check)
    rows = [row for row in map(json.loads, (tmp_path / "rows").read_text().splitlines()) if "status" in row]
    assert [row["status"] for row in rows] == [status]
    assert report.Part("part", rows, "", 0).passed == (status in ("passed", "noted"))


def test_wheels_are_used_only_where_something_is_missing(tmp_path, monkeypatch):
    def site(number):
        return wheels.import_paths(tmp_path, tmp_path / f"site-{number}")[-1]

    with zipfile.ZipFile(path := tmp_path / "absent_one-1-cp39-cp39-any.whl", "w") as wheel:
        wheel.writestr("absent_one.py", "")
    assert not (site(0) / "absent_one.py").exists()
    monkeypatch.setattr(wheels, "_requirements", lambda: ["absent-one>=1"])
    with pytest.raises(wheels.MissingPackages, match="not for Python"):
        site(1)
    path = path.rename(tmp_path / "absent_one-1-py3-none-any.whl")
    assert (site(2) / "absent_one.py").exists()
    path.unlink()
    with pytest.raises(wheels.MissingPackages, match=r"lacks absent-one.*make gpu-wheels"):
        site(3)


@pytest.mark.slow
def test_the_full_size_needs_a_gpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--report", tmp_path / "report.md"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=wheels.ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 1 and "SMALL=1" in result.stdout
    assert "have not run: sampler" in (tmp_path / "report.md").read_text()
