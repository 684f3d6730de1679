"""What virtual environments and Docker images are both built with: uv, and a folder's source files."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path


def source_files(folders: Mapping[str, Path]) -> dict[str, Path]:
    """Every file but bytecode caches, by its path under the key that its folder has in `folders`."""
    return {
        Path(place, path.relative_to(folder)).as_posix(): path
        for place, folder in folders.items()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def uv(*arguments: str | Path, cwd: Path, cache: Path | None) -> str | None:
    """Run uv. Returns the end of its error output if it failed."""
    from uv import find_uv_bin

    result = subprocess.run(
        [find_uv_bin(), "--color=never", "--no-progress", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        cwd=cwd,
        env={"GIT_TERMINAL_PROMPT": "0", **({"UV_CACHE_DIR": str(cache)} if cache else {}), **os.environ},
    )
    return f"uv says:\n{result.stderr.strip()[-3000:]}" if result.returncode else None
