"""An environment's options: checked against its manifest, and read from text where they were typed."""

import json
import math
import os
from typing import Any

from treegym.errors import UserError, unknown
from treegym_sdk.manifest import Manifest

_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a JSON object"}


def resolve_options(manifest: Manifest, given: dict[str, Any]) -> dict[str, Any]:
    """Every option's value: the given one in the default's type, or the default."""
    values = {name: option.default for name, option in manifest.options.items()}
    for name, value in given.items():
        if name not in values:
            raise unknown("option", name, values, f"for {manifest.name}")
        option = manifest.options[name]
        try:
            values[name] = _convert(value, option.default)
        except ValueError:
            kind = _KINDS.get(type(option.default), f"a list such as {json.dumps(option.default)}")
            raise UserError(f"The option {name} of {manifest.name} takes {kind}, not {value!r}.") from None
        for item in values[name] if isinstance(values[name], list) else [values[name]]:
            if option.choices and item not in option.choices:
                raise unknown("value", str(item), map(str, option.choices), f"for the option {name}")
    return values


def _convert(value: Any, like: Any) -> Any:
    if isinstance(like, list):
        if isinstance(value, str):
            value = (
                json.loads(value)
                if value.lstrip().startswith("[")
                else [part.strip() for part in value.split(",")]
            )
        items = value if isinstance(value, list | tuple) else [value]
        return [_convert(item, like[0]) if like else item for item in items]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and not isinstance(like, str):
        value = _BOOLEANS.get(value.strip().lower()) if isinstance(like, bool) else _read(value, type(like))
    if type(like) is float and type(value) is int:
        value = float(value)
    if type(value) is not type(like) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(value)
    return value


def _read(text: str, kind: type) -> Any:
    return kind(text) if kind in (int, float) else json.loads(text)
