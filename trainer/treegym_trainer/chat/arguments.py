"""Giving a tool's arguments their types. Between tags 7 and "7" look alike, and only the schema can tell.

This is not validation: 500 is an integer even where the maximum is 100, and the tool gives that error.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_DEEPEST = 32  # schemas within schemas; a reference may lead back to itself
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("string", "str"), (str,)),
    **dict.fromkeys(("integer", "int"), (int,)),
    **dict.fromkeys(("number", "float"), (int, float)),
    **dict.fromkeys(("boolean", "bool"), (bool,)),
    **dict.fromkeys(("array", "list"), (list,)),
    **dict.fromkeys(("object", "dict"), (dict,)),
    "null": (type(None),),
}
_TYPE_KEYWORDS = ("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf")
_STRING_KEYWORDS = ("pattern", "minLength", "maxLength", "format")


def read_argument(text: str, name: str, parameters: Any) -> Any:
    """The value that `text` stands for as the argument `name` of a tool whose JSON schema is `parameters`.

    Where the schema allows a string and another type, JSON of the other type is that. Where it says
    nothing, JSON is decoded.
    """
    as_json, *others = _readings(text)
    for exactly in (True, False):  # a value that an enum lacks still gets the enum's type
        for value in (as_json, text, *others):
            if _fits({name: value}, parameters, (), exactly):
                return text if isinstance(value, str) else value
    return as_json


def retype_argument(value: Any, name: str, parameters: Any) -> Any:
    """`value`, which another parser has read, read again if the schema refuses its type."""
    if _fits({name: value}, parameters, (), False) is not False:
        return value
    return read_argument(value if isinstance(value, str) else json.dumps(value), name, parameters)


def _readings(text: str) -> list[Any]:
    """`text` as JSON (or unchanged), and then the other values that it may mean."""
    word = text.strip()
    readings: list[Any] = [text]
    with suppress(*_UNREADABLE):
        spelt = {"True": "true", "False": "false", "None": "null"}.get(word, word)
        json.dumps(value := json.loads(spelt, strict=False), allow_nan=False)
        readings = [value]
    if word.lower() in _WORDS:
        readings.append(_WORDS[word.lower()])
    elif re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word):
        with suppress(*_UNREADABLE, OverflowError):
            number = float(word) if re.search("[.eE]", word) else int(word)
            readings += [number, int(number)] if int(number) == number else [number]
            readings += [bool(number)] if word in ("0", "1") else []
    elif word.startswith(("[", "{")) and readings == [text]:  # some templates write Python's spelling
        with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
            readings.append(json.loads(json.dumps(ast.literal_eval(word), allow_nan=False)))
    return readings


def _fits(value: Any, schema: Any, outer: tuple[Any, ...], exactly: bool, top: bool = True) -> bool | None:
    """Whether `schema` allows the type of `value`, or None if it does not say.

    At the `top`, `value` is an object with one argument. `outer` holds the schemas that led here, and
    `exactly` has enums and constants compare values as well as types.
    """
    if not isinstance(schema, dict) or len(outer) > _DEEPEST or any(schema is each for each in outer):
        return None
    outer = (*outer, schema)
    if value is None and schema.get("nullable"):
        return True

    def within(parts: Any) -> list[bool | None]:
        return [_fits(value, part, outer, exactly, top) for part in parts] if isinstance(parts, list) else []

    verdicts = within([_referred(schema.get("$ref"), outer)]) + within(schema.get("allOf"))
    for options in (schema.get("anyOf"), schema.get("oneOf"), [schema.get("then"), schema.get("else")]):
        said = [verdict for verdict in within(options) if verdict is not None]
        verdicts.append(any(said) if said else None)
    if top:
        ((name, argument),) = value.items()
        verdicts.append(_fits(argument, _property(schema, name), outer, exactly, top=False))
    else:
        verdicts += _own_verdicts(value, schema, exactly)
    said = [verdict for verdict in verdicts if verdict is not None]
    return all(said) if said else None


def _own_verdicts(value: Any, schema: dict[str, Any], exactly: bool) -> list[bool]:
    names = schema.get("type")
    if schema.keys().isdisjoint(_TYPE_KEYWORDS):
        stringlike = isinstance(schema.get("default"), str) or not schema.keys().isdisjoint(_STRING_KEYWORDS)
        names = "string" if stringlike else None
    names = names if isinstance(names, list) else [names]
    types = [kind for name in names for kind in _TYPES.get(str(name).lower(), ())]
    verdicts = [type(value) in types] if types else []
    for members in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
        if isinstance(members, list):
            alike = [m for m in members if type(m) is type(value) or (type(m), type(value)) == (float, int)]
            verdicts.append(value in alike if exactly else bool(alike))
    return verdicts


def _property(schema: dict[str, Any], name: str) -> Any:
    with suppress(LookupError, TypeError):
        return schema["properties"][name]
    with suppress(LookupError, AttributeError, re.error):
        for pattern, own in schema["patternProperties"].items():
            if re.search(pattern, name):
                return own
    return schema.get("additionalProperties")


def _referred(reference: Any, outer: tuple[Any, ...]) -> Any:
    """The schema that a local `$ref` names. A parameter's schema may have brought its own `$defs`."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    if reference == "#":
        return {"type": "object"}
    keys = [key.replace("~1", "/").replace("~0", "~") for key in unquote(reference).split("/")[1:]]
    for found in outer:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            if not keys:
                return {own.get("$anchor"): own for own in found["$defs"].values()}[reference[1:]]
            for key in keys:
                found = found[int(key) if isinstance(found, list) else key]
            return found
    return None
