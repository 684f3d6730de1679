"""Other packages, each in a cached virtual environment of its own, for benchmarks and tests."""

import importlib.metadata
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from treegym.system.cache import build_once, digest
from treegym.system.home import home
from treegym.system.uv import create_venv, run_uv


def peer_python(
    name: str,
    requirements: Sequence[str],
    torch: bool = False,
    no_deps: Sequence[str] = (),
    skip: Sequence[str] = (),
) -> Path:
    """The interpreter of an environment with `requirements`, less `skip`, and then `no_deps` alone.

    With `torch`, it gets the host's own build of torch, so both sides run the same kernels. Start
    programs with `python -m`: the environment is built in one place and then moved.
    """

    def build(folder: Path) -> None:
        scratch, doing = folder.parent, f"build the {name} environment"
        create_venv(folder, doing)
        (scratch / "skip.txt").write_text("\n".join([*skip, *(["torch"] if torch else [])]))
        install = ["pip", "install", "--python", str(folder)]
        if wanted := [*requirements, *(_needs_of_torch() if torch else [])]:
            run_uv(*install, "--excludes", "skip.txt", *wanted, doing=doing, cwd=scratch)
        if no_deps:
            run_uv(*install, "--no-deps", *no_deps, doing=doing, cwd=scratch)
        if torch:
            _link_torch(next(folder.glob("lib/python*/site-packages")))

    host = [sysconfig.get_path("purelib"), importlib.metadata.version("torch")] if torch else []
    key = digest([list(requirements), list(no_deps), list(skip), host, sys.version])
    return build_once(home() / "peers" / f"{name}-{key}", build) / "bin" / "python"


def _needs_of_torch() -> list[str]:
    return [
        line
        for line in importlib.metadata.requires("torch") or []
        if not _is_accelerator(Requirement(line).name)
    ]


def _is_accelerator(name: str) -> bool:
    return canonicalize_name(name).startswith(("nvidia-", "cuda-", "triton"))


def _link_torch(site: Path) -> None:
    for distribution in importlib.metadata.distributions():
        if distribution.name == "torch" or _is_accelerator(distribution.name):
            for top in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(str(distribution.locate_file(top)))
