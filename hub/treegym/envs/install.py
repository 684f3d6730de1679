"""`treegym install`: an environment is registered only once its runtime has been built."""

import sys
from pathlib import Path
from urllib.parse import urlsplit

from treegym.envs import registry
from treegym.envs.bundle import build_venv, make_bundle
from treegym.envs.importers.wrapping import wrap_if_foreign
from treegym.errors import UserError, unknown
from treegym.system.cache import staging
from treegym.system.jsonl import write_json
from treegym.system.uv import run_uv


def install(source: str) -> registry.EnvPackage:
    """Install a copy of a folder, wheel or git URL, in place of any earlier one of its name."""
    requirement = _as_requirement(source)
    with staging(registry.installed_directory() / "change") as scratch:
        site = scratch / "site"
        arguments = ["pip", "install", "--no-deps", "--python", sys.executable, "--target", str(site)]
        run_uv(*arguments, "--", requirement, doing="install the package", cwd=scratch)
        wrap_if_foreign(site)
        package = registry.from_site(site)
        build_venv(make_bundle(package))
        write_json(site / registry.RECEIPT, {"format_version": registry.RECEIPT_VERSION})
        target = registry.installed_directory() / package.name
        if target.exists():
            target.rename(scratch / "old")
        site.rename(target)
    return registry.find(package.name)


def uninstall(name: str) -> None:
    packages = {path.name: path for path in registry.installed_directory().glob("[!.]*")}
    if name in packages:
        with staging(registry.installed_directory() / "change") as scratch:
            packages[name].rename(scratch / "old")
        return
    others = {package.name: package for package in registry.all_packages()}
    if name not in others:
        raise unknown("environment", name, others)
    if distribution := others[name].distribution:
        raise UserError(f"{name} was installed by pip. Remove it with `pip uninstall {distribution.name}`.")
    raise UserError(f"{name} is built in and cannot be removed. Installing one of that name overrides it.")


def _as_requirement(source: str) -> str:
    path = Path(source).expanduser()
    if path.is_dir() and not (path / "pyproject.toml").is_file():
        raise UserError(f"{source} has no pyproject.toml. Give the folder that holds it.")
    if path.exists():
        return path.resolve().as_uri()
    if source.startswith("git@"):
        return "git+ssh://" + source.replace(":", "/", 1)
    url = urlsplit(source)
    if not url.scheme:
        raise UserError(f"There is no file or folder {source}. Give a folder, a wheel or a git URL.")
    is_archive = url.path.endswith((".whl", ".tar.gz", ".zip"))
    prefix = "" if is_archive or url.scheme.startswith("git+") else "git+"
    return prefix + source.replace(" ", "%20")
