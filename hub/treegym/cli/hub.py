"""`list`, `info`, `install` and `uninstall`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from treegym.cli.flags import Json
from treegym.envs import registry
from treegym.system.terminal import plain


def list_environments(*, as_json: Json = False) -> None:
    """List the environments."""
    rows = [
        (package.name, package.origin, package.manifest.description) for package in registry.all_packages()
    ]
    if as_json:
        print(
            json.dumps(
                [dict(zip(("name", "origin", "description"), row, strict=True)) for row in rows], indent=2
            )
        )
    else:
        _print_columns(rows)


def info(env: str, /, *, as_json: Json = False) -> None:
    """Describe an environment: its splits, options, roles and dependencies.

    Parameters
    ----------
    env
        An environment's name or folder.
    """
    package = registry.find(env)
    manifest = package.manifest
    if as_json:
        where = {
            "origin": package.origin,
            "directory": str(package.directory),
            "requirements": package.requirements,
        }
        print(json.dumps(dataclasses.asdict(manifest) | where, indent=2, default=str))
        return
    print(plain(f"{manifest.name}: {manifest.description}\n"))
    sections: dict[str, Sequence[Sequence[Any]]] = {
        "About": [
            ("origin", f"{package.origin}, {package.directory}"),
            ("splits", ", ".join(manifest.splits)),
            ("turn limit", manifest.max_turns),
            ("runs code", "yes, in a sandbox" if manifest.sandbox else "no"),
            ("dependencies", ", ".join(package.requirements) or "none"),
        ],
        "Options (--option KEY=VALUE)": [
            (
                name,
                json.dumps(option.default, default=str),
                option.help + f" One of: {option.choices}." * bool(option.choices),
            )
            for name, option in manifest.options.items()
        ],
        "Roles (--role NAME=MODEL)": [
            (name, "optional" if role.has_default else "required", role.help)
            for name, role in manifest.roles.items()
        ],
        "Task fields (--tasks FILE)": [
            (name, "required" if field.required else "optional", field.help)
            for name, field in manifest.fields.items()
        ],
    }
    for title, rows in sections.items():
        if rows:
            print(title)
            _print_columns(rows, indent="  ")


def install(source: str, /) -> None:
    """Add an environment (ours, verifiers' or OpenEnv's), and build its runtime.

    Parameters
    ----------
    source
        A folder, a wheel or a git URL (`URL@REF#subdirectory=PATH`).
    """
    from treegym.envs import install as installing

    name = installing.install(source).name
    print(f"Installed {name}. Try: treegym profile {name} --model MODEL --out runs/{name}")


def uninstall(env: str, /) -> None:
    """Remove an environment that `install` added.

    Parameters
    ----------
    env
        The environment's name.
    """
    from treegym.envs import install as installing

    installing.uninstall(env)
    print(f"Removed {env}.")


def _print_columns(rows: Sequence[Sequence[Any]], indent: str = "") -> None:
    cells = [[plain(" ".join(str(cell).split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
