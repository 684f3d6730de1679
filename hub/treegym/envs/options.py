"""An environment's options: checked against its manifest, and read from text where they were typed."""

import json
import os
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from treegym.errors import UserError, unknown
from treegym_sdk.manifest import Manifest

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
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    adapter: TypeAdapter[Any] = TypeAdapter(FiniteFloat if isinstance(like, float) else type(like))
    if isinstance(value, str) and not isinstance(like, str):  # as typed after --option
        return (
            adapter.validate_json(value)
            if isinstance(like, dict)
            else adapter.validate_strings(value.strip())
        )
    return adapter.validate_python(value, strict=True)
