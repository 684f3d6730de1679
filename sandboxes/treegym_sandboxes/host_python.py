"""Where the parts of this Python are, so that a sandbox can be given those and nothing else."""

import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from treegym_sandboxes.errors import SandboxError

PACKAGES = ("numpy", "sympy", "mpmath")
GUEST = Path(__file__).parent / "guest"
GUEST_NAME = "treegym_sandboxes/guest"


def interpreter() -> Path:
    """The real executable, behind any virtual environment."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib")).resolve()


def guest_packages() -> dict[str, Path]:
    """The folders that a guest imports, by their place under its import root."""
    folders = {GUEST_NAME: GUEST}
    for name in PACKAGES:
        spec = importlib.util.find_spec(name)
        if not spec or not spec.origin:
            raise SandboxError(f"The sandbox needs {name}. Run `pip install {name}`.")
        folders[name] = Path(spec.origin).parent
        if (bundled := folders[name].with_name(f"{name}.libs")).is_dir():
            folders[bundled.name] = bundled
    return folders


def linked_libraries(binaries: Iterable[Path]) -> dict[str, Path]:
    """What these load, by the name that they ask for. The dynamic loader's name is its absolute path."""
    try:
        listing = subprocess.run(["ldd", *binaries], capture_output=True, check=False).stdout
    except OSError as error:
        raise SandboxError(f"`ldd`, which comes with the C library, could not be run: {error}") from None
    found = re.findall(r"^\t(?:(.+?) => )?(/.+) \(0x\w+\)$", os.fsdecode(listing), re.MULTILINE)
    return {name or path: Path(path) for name, path in found}
