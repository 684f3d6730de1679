"""Where treegym keeps what it installs and builds."""

import os
from pathlib import Path


def home() -> Path:
    if chosen := os.environ.get("TREEGYM_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treegym"
