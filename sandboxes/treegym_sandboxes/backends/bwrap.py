"""bubblewrap builds a read-only root from an allow-list. Inside it, the guest gives each run namespaces.

Python and the packages are mounted at fixed places, so where they lie on the host does not matter. For root,
bubblewrap mounts as root, which alone can reach a Python under /root, and the guest's first act is to become
`nobody`: as uid 0 it could write the host's kernel settings, and no limit on processes would hold.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from treegym_sandboxes import host_python
from treegym_sandboxes.backends.base import GUEST_ENVIRONMENT, guest_arguments
from treegym_sandboxes.backends.process import GuestProcess
from treegym_sandboxes.errors import SandboxError
from treegym_sandboxes.limits import Limits

_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64")
_SYSTEM_DATA = ("/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo")
_ENVIRONMENT = GUEST_ENVIRONMENT | {
    "PATH": "/opt/python/bin:/usr/bin:/bin",
    "PYTHONHOME": "/opt/python",
    "PYTHONPATH": "/opt/packages",
    "LD_LIBRARY_PATH": "/opt/libraries:/opt/python/lib",
}


class Bwrap:
    capacity = 64
    advice = (
        "bubblewrap needs user namespaces. Ask an administrator to set the sysctl user.max_user_namespaces "
        "above 0 (on Ubuntu, also kernel.apparmor_restrict_unprivileged_userns=0). Containers forbid them."
    )

    def __init__(self, limits: Limits) -> None:
        if not (program := shutil.which("bwrap")):
            raise SandboxError(
                "bubblewrap is not installed. On Linux, run `apt install bubblewrap`, "
                "`dnf install bubblewrap` or, without root, `conda install -c conda-forge bubblewrap`."
            )
        packages = host_python.guest_packages()
        _compile_if_needed(packages["sympy"])
        self._command = [program, *_identity(), *_devices(), *_files(packages)]
        for name, value in _ENVIRONMENT.items():
            self._command += ["--setenv", name, value]
        self._command += ["--proc", "/proc", "--dir", "/tmp", "--remount-ro", "/", "--chdir", "/"]
        self._command += ["/opt/python/bin/python3", *guest_arguments("namespaces", limits)]

    def launch(self) -> GuestProcess:
        return GuestProcess(self._command, {})

    def close(self) -> None:
        pass


def _identity() -> list[str]:
    flags = ["--unshare-pid", "--as-pid-1", "--unshare-net", "--unshare-ipc", "--unshare-cgroup-try"]
    flags += ["--unshare-uts", "--hostname", "sandbox", "--cap-drop", "ALL"]
    if os.geteuid() == 0:
        return [*flags, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SYS_ADMIN"]
    return [*flags, "--unshare-user", "--uid", "65534", "--gid", "65534"]


def _devices() -> Iterator[str]:
    """Not bubblewrap's `--dev`, whose folder and terminals all runs would share."""
    yield from ("--dir", "/dev", "--dir", "/dev/shm", "--symlink", "/proc/self/fd", "/dev/fd")
    for name in ("null", "zero", "full", "random", "urandom"):
        yield from ("--dev-bind", f"/dev/{name}", f"/dev/{name}")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        yield from ("--symlink", f"/proc/self/fd/{number}", f"/dev/{name}")


def _files(packages: dict[str, Path]) -> Iterator[str]:
    libraries = host_python.standard_library().parent
    mounts = {name: Path(name) for name in _SYSTEM + _SYSTEM_DATA if Path(name).exists()}
    mounts["/opt/python/bin/python3"] = host_python.interpreter()
    mounts[f"/opt/python/{sys.platlibdir}"] = libraries
    mounts |= {f"/opt/packages/{name}": folder for name, folder in packages.items()}
    mounts |= _stray_libraries(packages["numpy"], list(mounts.values()))
    for folder in sorted({parent for target in mounts for parent in Path(target).parents[:-1]}):
        yield from ("--dir", str(folder))  # bubblewrap would make some of these private to root
    yield from ("--symlink", "python3", "/opt/python/bin/python")
    for target, source in mounts.items():
        if target in _SYSTEM and source.is_symlink():
            yield from ("--symlink", str(source.readlink()), target)
            continue
        yield from ("--ro-bind", str(source), target)
        # Installed packages may hold an environment's answers.
        if source.is_dir() and source.name.startswith("lib"):
            for hidden in source.glob("python*/*-packages"):
                if hidden.resolve() == source.resolve() / hidden.relative_to(source):
                    place = str(target / hidden.relative_to(source))
                    yield from ("--tmpfs", place, "--remount-ro", place)


def _stray_libraries(numpy: Path, mounted: list[Path]) -> dict[str, Path]:
    """A cluster's Python often loads libraries from other modules' folders."""
    extensions = host_python.standard_library() / "lib-dynload"
    binaries = [host_python.interpreter(), *numpy.glob("*core/_multiarray_umath*.so")]
    for name in ("_ctypes", "zlib", "_bz2", "_lzma", "_hashlib", "_decimal"):
        binaries += extensions.glob(f"{name}.*.so")
    return {
        f"/opt/libraries/{name}": path.resolve()
        for name, path in host_python.linked_libraries(binaries).items()
        if "/" not in name and not any(path.resolve().is_relative_to(folder.resolve()) for folder in mounted)
    }


def _compile_if_needed(sympy: Path) -> None:
    """uv installs no bytecode, and a guest cannot write any: each start would compile sympy anew."""
    compiled = Path(importlib.util.cache_from_source(str(sympy / "__init__.py")))
    if not compiled.exists() and os.access(sympy, os.W_OK) and not sys.dont_write_bytecode:
        subprocess.run(
            [sys.executable, "-P", host_python.GUEST / "warm.py"], capture_output=True, check=False
        )
