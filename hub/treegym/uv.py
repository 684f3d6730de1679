"""Runs uv, which builds every virtual environment and unpacks every package."""

import os
import subprocess
from pathlib import Path

from treegym.errors import UserError
from treegym.home import home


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
