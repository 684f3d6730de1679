"""Dependencies are fetched by the host, for the image's Python, so that a build needs no network or keys."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from treegym_sandboxes.build_tools import uv
from treegym_sandboxes.docker.container import Container
from treegym_sandboxes.docker.engine import Engine
from treegym_sandboxes.errors import SandboxError

_PROBE = (
    "import json, platform as p, sys; print(json.dumps([sys.version_info[:2], p.machine(), p.libc_ver()]))"
)
_MANYLINUX = (17, 28, *range(31, 41))
# Folders on PYTHONPATH do not get their .pth files read, and some packages need that.
_SITECUSTOMIZE = "import os, site\n\nsite.addsitedir(os.path.dirname(__file__))\n"


def target_of(engine: Engine, image: str) -> list[str]:
    """uv's options for the Python and platform of `image`."""
    container = Container(
        engine,
        image,
        ["python3", "-c", _PROBE],
        environment={},
        memory=256 << 20,
        processes=32,
        scratch="size=1m",
    )
    chunks = list(iter(container.read, None))
    container.close()
    try:
        version, machine, (libc, release) = json.loads(
            b"".join(each.data for each in chunks if not each.is_log)
        )
    except ValueError:
        version = []
    if version < [3, 11]:
        raise SandboxError(
            f"The base image {image} has no `python3` of 3.11 or newer. Choose one with TREEGYM_BASE_IMAGE."
        )
    platform = f"{machine}-unknown-linux-musl"
    if libc == "glibc":
        minor = max(known for known in _MANYLINUX if known <= max(17, int(release.split(".")[1])))
        platform = f"{machine}-manylinux_2_{minor}"
    return ["--python-version", f"{version[0]}.{version[1]}", "--python-platform", platform]


def unpack_wheels(
    folder: Path, requirements: Sequence[str], skipped: Sequence[str], target: list[str], cache: Path | None
) -> None:
    (folder.parent / "skip.txt").write_text("\n".join(skipped))
    options = ["--python", sys.executable, "--target", str(folder), "--excludes", "skip.txt", *target]
    if error := uv("pip", "install", *options, "--", *requirements, cwd=folder.parent, cache=cache):
        raise SandboxError(f"Could not fetch the image's dependencies. {error}")
    # Scripts name the host's interpreter, which the image does not have.
    for script in (folder / "bin").glob("*"):
        if script.is_file() and script.read_bytes().startswith(b"#!"):
            script.unlink()
    if not (folder / "sitecustomize.py").exists():
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
