"""A resumed run keeps the defaults that it began with, though a later version has others."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from treegym.config.schema import RunConfig
from treegym_sdk.manifest import Manifest

_Table = TypeVar("_Table", bound=BaseModel)
_Run = TypeVar("_Run", bound=RunConfig)


def with_stored_defaults(
    table: _Table, stored: Mapping[str, Any], chosen: Container[str], at: str = ""
) -> _Table:
    """`table`, with its `stored` value for each scalar that the user set neither then nor now.

    `chosen` holds the dotted keys that the user set then, and `at` is this table's own key and a dot.
    """
    kept: dict[str, Any] = {}
    for name, value in table:
        if name not in stored or name == "format_version":
            continue
        old = stored[name]
        if isinstance(value, BaseModel):
            kept[name] = with_stored_defaults(value, old or {}, chosen, f"{at}{name}.")
        elif not (name in table.model_fields_set or at + name in chosen or isinstance(old, list | dict)):
            kept[name] = old
    return table.model_copy(update={name: old for name, old in kept.items() if old != getattr(table, name)})


def with_stored_role_defaults(config: _Run, earlier: Mapping[str, Any] | None) -> _Run:
    """`config`, with the defaults that its roles had in `earlier`, the `run.json` of a resumed run."""
    if not earlier:
        return config
    envs = list(config.envs)
    for index, (env, stored) in enumerate(zip(config.envs, earlier["config"]["envs"], strict=False)):
        kept = {
            name: with_stored_defaults(role, old, earlier["changed"], f"envs.{index}.roles.{name}.")
            for name, role in env.roles.items()
            if isinstance(role, BaseModel) and isinstance(old := stored.get("roles", {}).get(name), dict)
        }
        envs[index] = env.model_copy(update={"roles": env.roles | kept}) if kept else env
    return config.model_copy(update={"envs": envs})


def option_defaults(manifest: Manifest, earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """The value of each option that is left out. `earlier` is the `run.json` of the run being resumed."""
    current = {name: option.default for name, option in manifest.options.items()}
    if not earlier or manifest.name not in earlier["environments"]:
        return current
    stored = earlier["environments"][manifest.name].get("defaults", {})
    given = earlier["config"]["envs"][list(earlier["environments"]).index(manifest.name)]["options"]
    return {
        # A config drops a value that equals today's default, so one chosen then now looks left out.
        name: option.default
        if given.get(name) == option.default
        else stored.get(name, option.default if option.old_default is None else option.old_default)
        for name, option in manifest.options.items()
    }
