"""All that goes into a runtime. The source is a snapshot, so editing a package cannot disturb a run."""

import hashlib
import logging
import sys
from dataclasses import dataclass
from pathlib import Path

import treegym_sdk
from treegym.envs import registry
from treegym.system.cache import build_once, digest
from treegym.system.home import home
from treegym.system.uv import create_venv, run_uv

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bundle:
    name: str
    source: Path
    """Holds `treegym_sdk` and the environment's packages, and nothing else of the host."""
    packages: tuple[Path, ...]
    """Where those packages really live."""
    requirements: tuple[str, ...]
    skip_dependencies: tuple[str, ...]
    dockerfile: Path | None
    digest: str
    """Of the source and the requirements."""


def make_bundle(package: registry.EnvPackage) -> Bundle:
    packages = registry.lineage(package)
    directories = tuple(member.directory for member in packages)
    files = {
        path.relative_to(directory.parent).as_posix(): path.read_bytes()
        for directory in (Path(treegym_sdk.__file__).parent, *directories)
        for path in directory.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    source_digest = digest({name: hashlib.sha256(data).hexdigest() for name, data in files.items()})

    def write(folder: Path) -> None:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    requirements = sorted({line for member in packages for line in member.requirements})
    skipped = sorted({name for member in packages for name in member.manifest.skip_dependencies})
    dockerfiles = [folder / "Dockerfile" for folder in (package.directory, package.project) if folder]
    return Bundle(
        name=package.name,
        source=build_once(home() / "sources" / source_digest, write),
        packages=directories,
        requirements=tuple(requirements),
        skip_dependencies=tuple(skipped),
        dockerfile=next((path for path in dockerfiles if path.is_file()), None),
        digest=digest([source_digest, requirements, skipped]),
    )


def build_venv(bundle: Bundle) -> Path:
    """The virtual environment for the bundle's requirements. Equal requirements share one."""

    def build(folder: Path) -> None:
        scratch, doing = folder.parent, f"build the runtime of {bundle.name}"
        create_venv(folder, doing)
        if bundle.requirements:
            logger.info(f"Installing the dependencies of {bundle.name}, on this first use only.")
            (scratch / "skip.txt").write_text("\n".join(bundle.skip_dependencies))
            options = ["--python", str(folder), "--excludes", "skip.txt"]
            run_uv("pip", "install", *options, "--", *bundle.requirements, doing=doing, cwd=scratch)

    key = digest([bundle.requirements, bundle.skip_dependencies, sys.base_prefix, sys.version])
    return build_once(home() / "venvs" / key, build)
