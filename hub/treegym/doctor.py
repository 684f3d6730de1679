"""What works on this machine. No check builds an image or uses the network."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from treegym.errors import UserError
from treegym.system.home import home
from treegym.system.uv import create_venv
from treegym_sandboxes import SandboxError, open_sandbox

_ENOUGH_DISK = 5 << 30
_TORCH_PROBE = """
import json, torch, transformers
devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, transformers.__version__, devices, torch.get_num_threads()]))
"""


@dataclass(frozen=True)
class Finding:
    name: str
    needed_for: str
    ok: bool
    detail: str
    fix: str


class _Broken(Exception):
    """Its arguments are what is wrong, and the fix."""


def examine() -> list[Finding]:
    checks = {
        "home": ("everything", _home),
        "disk": ("environments and checkpoints", _disk),
        "uv": ("installing environments", _uv),
        "venv": ("--runtime venv, the default", _venv),
        "bwrap": ("model-written code (or docker)", _bwrap),
        "docker": ("--runtime docker, --sandbox docker", _docker),
        "torch": ("local models and training", _torch),
    }
    with ThreadPoolExecutor(len(checks)) as threads:
        return list(threads.map(lambda name: _try(name, *checks[name]), checks))


def _try(name: str, needed_for: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, needed_for, True, check(), "")
    except _Broken as broken:
        return Finding(name, needed_for, False, *broken.args)


def _home() -> str:
    try:
        home().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home()).close()
    except OSError as error:
        raise _Broken(
            f"{home()}: {error.strerror}", "Set TREEGYM_HOME to a folder that you can write."
        ) from None
    return str(home())


def _disk() -> str:
    free = shutil.disk_usage(next(filter(os.path.exists, (home(), *home().parents)))).free
    detail = f"{free / (1 << 30):.1f} GB free"
    if free < _ENOUGH_DISK:
        raise _Broken(
            detail, f"Free {_ENOUGH_DISK >> 30} GB, or set TREEGYM_HOME to a folder on a larger disk."
        )
    return detail


def _uv() -> str:
    try:
        from uv import find_uv_bin

        return subprocess.run(
            [find_uv_bin(), "--version"], capture_output=True, text=True, check=True
        ).stdout.strip()
    except (ImportError, OSError, subprocess.CalledProcessError) as error:
        raise _Broken(str(error), "Run `pip install --force-reinstall uv`.") from None


def _venv() -> str:

    try:
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=_home()) as scratch:
            folder = Path(scratch)
            create_venv(folder / "venv", "make one")
            command = [str(folder / "venv/bin/python"), "--version"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (UserError, ImportError, OSError, subprocess.CalledProcessError) as error:
        fix = "Mend uv, or set TREEGYM_HOME to a disk that allows links and programs."
        raise _Broken(str(error), fix) from None


def _bwrap() -> str:
    try:
        with open_sandbox("bwrap", timeout=120) as box:
            result = box.run("import sympy; print(sympy.prime(10))")
    except SandboxError as error:
        raise _Broken("cannot run code", str(error)) from None
    if result.stdout != "29\n":
        raise _Broken(result.stderr.strip(), "Reinstall sympy, or use --sandbox docker.")
    return "ran a snippet in a sandbox"


def _docker() -> str:
    from treegym_sandboxes.docker.engine import connect, explained

    try:
        with connect() as api, explained("describe itself"):
            info = api.info()
    except SandboxError as error:
        raise _Broken("not usable", str(error)) from None
    detail = f"Docker {info['ServerVersion']} answers"
    if not (info.get("MemoryLimit") and info.get("PidsLimit")):
        raise _Broken(f"{detail}, but cannot enforce limits", "Give the daemon the memory and pids cgroups.")
    return detail


def _torch() -> str:
    fix = "In treegym's folder, run `pip install '.[train]'`. Served models work without it."
    if missing := [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]:
        raise _Broken(f"not installed: {', '.join(missing)}", fix)
    # In a process of its own, because a broken torch can crash the one that imports it.
    probe = subprocess.run([sys.executable, "-P", "-c", _TORCH_PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise _Broken(probe.stderr.strip().rpartition("\n")[2] or "it crashes on import", fix)
    torch, transformers, devices, threads = json.loads(probe.stdout.splitlines()[-1])
    device = ", ".join(devices) or f"the CPU (threads: {threads}; no CUDA device)"
    return f"torch {torch} and transformers {transformers}, on {device}"
