"""Finds environments without importing their code.

`treegym install` overrides `pip install`, which overrides a built-in of the same name.
"""

import importlib.metadata
import importlib.util
import json
import logging
import os
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from treegym.errors import UserError, check_format, unknown
from treegym.system.home import home
from treegym_sdk.manifest import FILE_NAME, Manifest, ManifestError, read_manifest

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "treegym.environments"
RECEIPT = "treegym-install.json"
RECEIPT_VERSION = 1


@dataclass(frozen=True)
class EnvPackage:
    manifest: Manifest
    directory: Path
    """The import package, which holds the manifest."""
    origin: str
    """`built-in`, `pip`, `installed` or `folder`."""
    project: Path | None = None
    """The folder with pyproject.toml, for a package that is not a built distribution."""
    distribution: importlib.metadata.Distribution | None = None

    @property
    def name(self) -> str:
        return self.manifest.name

    @cached_property
    def requirements(self) -> list[str]:
        """What the runtime needs: the extra named `runtime`, and any plain dependencies."""
        from packaging.requirements import InvalidRequirement, Requirement

        needed = set()
        for line in self._declared():
            try:
                requirement = Requirement(line)
            except InvalidRequirement as error:
                raise UserError(f"{self.name} declares a requirement that cannot be read: {error}") from None
            applies = requirement.marker is None or requirement.marker.evaluate({"extra": "runtime"})
            if applies and requirement.name.lower() != "treegym":
                requirement.marker = None
                needed.add(str(requirement))
        return sorted(needed)

    def _declared(self) -> list[str]:
        if self.project is None:
            return (self.distribution and self.distribution.requires) or []
        path = self.project / "pyproject.toml"
        try:
            project = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("project", {})
        except ValueError as error:
            raise UserError(f"{path} is not valid TOML: {error}") from None
        return [
            *project.get("dependencies", []),
            *project.get("optional-dependencies", {}).get("runtime", []),
        ]


def installed_directory() -> Path:
    return home() / "environments"


def find(name: str | os.PathLike[str]) -> EnvPackage:
    """The environment of that name, or in that folder.

    With `inherit = true` its manifest also has the options, roles and fields of those that it extends.
    """
    package = _find_alone(os.fspath(name))
    if not package.manifest.inherit:
        return package
    manifests = [member.manifest for member in lineage(package)]
    tables: dict[str, Any] = {
        table: {key: value for manifest in manifests for key, value in getattr(manifest, table).items()}
        for table in ("options", "roles", "fields")
    }
    return replace(package, manifest=replace(package.manifest, **tables))


def _find_alone(name: str) -> EnvPackage:
    loaders = _loaders()
    if name in loaders:
        return loaders[name]()
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
    if name and (folder / "pyproject.toml").is_file():
        return _from_project(folder.absolute(), "folder")
    if os.sep in name:
        raise UserError(f"{name} is not an environment's folder: it has no pyproject.toml. Check the path.")
    raise unknown("environment", name, loaders)


def lineage(package: EnvPackage, chain: tuple[str, ...] = ()) -> list[EnvPackage]:
    """The packages that `package` extends, and then itself."""
    if package.name in chain:
        raise UserError(f"{package.name} extends itself. Break the circle in its manifest's `extends`.")
    bases = (_find_alone(name) for name in package.manifest.extends)
    return [*(member for base in bases for member in lineage(base, (*chain, package.name))), package]


def all_packages() -> list[EnvPackage]:
    """Every registered environment, by name. A broken one is named on stderr and left out."""
    packages = []
    for name, load in sorted(_loaders().items()):
        try:
            packages.append(load())
        except UserError as error:
            logger.warning(f"Skipping {name}: {error}")
    return packages


def from_site(site: Path) -> EnvPackage:
    """The environment in a folder that one distribution was installed into."""
    distribution = next(iter(importlib.metadata.distributions(path=[str(site)])), None)
    return _package(_package_directory(site), "installed", distribution=distribution)


def _loaders() -> dict[str, Callable[[], EnvPackage]]:
    loaders: dict[str, Callable[[], EnvPackage]] = {}
    for project in _built_in_projects():
        loaders[project.name] = partial(_from_project, project, "built-in")
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        loaders[entry_point.name] = partial(_from_entry_point, entry_point)
    for receipt in installed_directory().glob(f"[!.]*/{RECEIPT}"):
        loaders[receipt.parent.name] = partial(_from_receipt, receipt)
    return loaders


def _built_in_projects() -> Iterator[Path]:
    in_wheel = Path(__file__).parents[1] / "_builtin"
    folder = in_wheel if in_wheel.is_dir() else Path(__file__).parents[3] / "environments"
    return (path.parent for path in folder.glob("*/pyproject.toml"))


def _from_project(project: Path, origin: str) -> EnvPackage:
    return _package(_package_directory(project), origin, project=project)


def _from_entry_point(entry_point: importlib.metadata.EntryPoint) -> EnvPackage:
    # Looking up a top-level package does not import it.
    spec = importlib.util.find_spec(entry_point.module.partition(".")[0])
    if spec is None or not spec.submodule_search_locations:
        raise UserError(f"The package {entry_point.module} is missing. Install it again with pip.")
    return _package(Path(next(iter(spec.submodule_search_locations))), "pip", distribution=entry_point.dist)


def _from_receipt(receipt: Path) -> EnvPackage:
    version = json.loads(receipt.read_text(encoding="utf-8")).get("format_version")
    check_format("installation", version, RECEIPT_VERSION, receipt)
    return from_site(receipt.parent)


def _package_directory(folder: Path) -> Path:
    found = [*folder.glob(f"*/{FILE_NAME}"), *folder.glob(f"src/*/{FILE_NAME}")]
    if len(found) != 1:
        raise UserError(
            f"An environment has exactly one package with a {FILE_NAME}, but {folder} has {len(found)}. "
            "`treegym new NAME` shows the layout."
        )
    return found[0].parent


def _package(
    directory: Path,
    origin: str,
    project: Path | None = None,
    distribution: importlib.metadata.Distribution | None = None,
) -> EnvPackage:
    try:
        return EnvPackage(read_manifest(directory), directory, origin, project, distribution)
    except ManifestError as error:
        raise UserError(str(error)) from None
