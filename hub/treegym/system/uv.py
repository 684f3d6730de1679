"""Runs uv, which builds every virtual environment and unpacks every package."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from treegym.errors import UserError
from treegym.system.home import home

# uv and the sandboxes read these on threads, and Python 3.11 shows a second thread a half-filled table.
sysconfig.get_config_vars()


def create_venv(folder: Path, doing: str) -> None:
    """An empty virtual environment of this Python, which may be moved once it is filled."""
    options = ["--no-project", "--relocatable", "--python", sys.executable]
    run_uv("venv", *options, folder, doing=doing, cwd=folder.parent)


def run_uv(*arguments: str | Path, doing: str, cwd: Path) -> None:
    """Raises `UserError` with uv's own reason. `doing` completes "Could not ..."."""
    from uv import find_uv_bin

    variables = {"UV_CACHE_DIR": str(home() / "uv"), "GIT_TERMINAL_PROMPT": "0", **os.environ}
    result = subprocess.run(
        [find_uv_bin(), "--color=never", "--no-progress", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=variables,
        cwd=cwd,
    )
    if result.returncode:
        raise UserError(f"Could not {doing}. uv says:\n{result.stderr.strip()[-3000:]}")
