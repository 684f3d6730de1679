"""Running from a checkout on a machine that has torch, transformers and peft, but no network and no treegym.

As a program, this gathers the wheels that such a machine lacks. Run it where there is a network.
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".whl"
_LIMIT_BYTES = 50_000_000
# torch and transformers bring the first two. uv builds runtimes, and the check uses the inline one.
_LEFT_OUT = {"numpy", "sympy", "uv"}


class MissingPackages(Exception):
    pass


def import_paths(wheel_folder: Path, site: Path) -> list[Path]:
    """What `PYTHONPATH` needs for this checkout to run. The new folder `site` gets what is not installed."""
    site.mkdir()
    if missing := [name for name in map(_name, _requirements()) if not _is_installed(name)]:
        files = sorted(wheel_folder.glob("*.whl"))
        gathered = {_name(file.name.partition("-")[0]) for file in files}
        here = f"{sys.version_info.major}.{sys.version_info.minor}"
        fix = f"Run `make gpu-wheels WHEELS_FOR={here}` where there is a network, and bring {wheel_folder}."
        if absent := [name for name in missing if name not in gathered]:
            raise MissingPackages(f"{sys.executable} lacks {', '.join(absent)}. {fix}")
        for file in files:
            abi = file.stem.split("-")[-2]
            if abi not in ("none", "abi3", f"cp{here.replace('.', '')}"):
                raise MissingPackages(f"{file.name} is not for Python {here}. {fix}")
            try:
                with zipfile.ZipFile(file) as wheel:
                    wheel.extractall(site)
            except zipfile.BadZipFile:
                raise MissingPackages(f"{file.name} is damaged. {fix}") from None
    _register_treegym(site)
    return [ROOT, ROOT / "hub", ROOT / "sandboxes", ROOT / "trainer", site]


def _register_treegym(site: Path) -> None:
    """The hub finds `train` and local models through entry points, which an installation would write."""
    project = _project()
    folder = site / f"treegym-{project['version']}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: treegym\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))


def _project() -> dict[str, Any]:
    return dict(tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"])


def _requirements() -> list[str]:
    return [line for line in _project()["dependencies"] if _name(line) not in _LEFT_OUT]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].replace("_", "-").lower()


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check.wheels", description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="of the machine with the GPU")
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` names it")
    parser.add_argument("--out", type=Path, default=FOLDER, help="its wheels are replaced")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--python-version", arguments.python_version]
    for tag in ("manylinux2014", "manylinux_2_17", "manylinux_2_27", "manylinux_2_28"):
        command += ["--platform", f"{tag}_{arguments.machine}"]
    with tempfile.TemporaryDirectory() as draft:
        if subprocess.run([*command, "--dest", draft, *_requirements()]).returncode:
            sys.exit("pip could not download the wheels. Its reason is above.")
        files = [
            file for file in Path(draft).iterdir() if _name(file.name.partition("-")[0]) not in _LEFT_OUT
        ]
        size = sum(file.stat().st_size for file in files)
        if size > _LIMIT_BYTES:
            sys.exit(f"The wheels take {size / 1e6:.0f} MB, over the limit of {_LIMIT_BYTES / 1e6:.0f}.")
        arguments.out.mkdir(parents=True, exist_ok=True)
        for old in arguments.out.glob("*.whl"):
            old.unlink()
        for file in files:
            shutil.move(file, arguments.out)
    print(f"{len(files)} wheels, {size / 1e6:.1f} MB, are in {arguments.out}. Bring it with the checkout.")


if __name__ == "__main__":
    main()
