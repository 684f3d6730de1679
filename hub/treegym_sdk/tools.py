"""Typed Python functions as tools. A model's mistake in calling one comes back as a tool message."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, Union

from treegym_sdk.messages import Message

_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


class ToolError(Exception):
    """Raise this in a tool to tell the model that its call was wrong. Other exceptions fail the episode."""


class Toolbox:
    """Functions, described by their signatures and docstrings (`name: text` lines under `Args:`)."""

    def __init__(self, *functions: Callable[..., Any]) -> None:
        self._functions = {function.__name__: function for function in functions}
        self._schemas = {function.__name__: _describe(function) for function in functions}

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools in OpenAI's shape, for `Observation.tools`."""
        return [{"type": "function", "function": schema} for schema in self._schemas.values()]

    async def run(self, message: Message) -> list[Message]:
        """One tool message for each call in `message`, in order. A failed call's starts with `Error:`."""
        results = []
        for call in message.get("tool_calls") or []:
            try:
                result = await self._call(call["function"]["name"], call["function"]["arguments"])
            except ToolError as error:
                result = f"Error: {error}"
            content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
            results.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        return results

    async def _call(self, name: str, raw_arguments: str) -> Any:
        if name not in self._functions:
            problem = f"there is no tool named {name!r:.80}" if name else "the tool call could not be read"
            raise ToolError(f"{problem}. The tools are: {', '.join(self._functions)}.")
        try:
            arguments = json.loads(raw_arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise ToolError(f"the arguments are not valid JSON: {error}") from None
        _check_arguments(arguments, self._schemas[name]["parameters"])
        result = self._functions[name](**arguments)
        return await result if inspect.isawaitable(result) else result


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    summary, _, argument_text = (inspect.getdoc(function) or "").partition("Args:")
    notes = dict(re.findall(r"^\s+(\w+): *(.+)$", argument_text, re.MULTILINE))
    hints = typing.get_type_hints(function)
    properties, required = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints:
            raise TypeError(f"tool {function.__name__}: give the parameter {name!r} a type annotation")
        properties[name] = _schema(hints[name]) | ({"description": notes[name]} if name in notes else {})
        if parameter.default is inspect.Parameter.empty:
            required.append(name)
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": function.__name__, "description": summary.strip(), "parameters": parameters}


def _schema(hint: Any) -> dict[str, Any]:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is Literal:
        return {"type": _JSON_TYPES[type(members[0])], "enum": list(members)}
    if origin in (Union, types.UnionType):
        return {"anyOf": [_schema(member) for member in members]}
    if origin is list:
        return {"type": "array", "items": _schema(members[0])}
    if origin is dict and members and members[1] is not Any:
        return {"type": "object", "additionalProperties": _schema(members[1])}
    if (origin or hint) in _JSON_TYPES:
        return {"type": _JSON_TYPES[origin or hint]}
    raise TypeError(f"a tool cannot take {hint!r}: use str, int, float, bool, list, dict, Literal or a union")


def _check_arguments(arguments: Any, parameters: dict[str, Any]) -> None:
    if not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object.")
    properties = parameters["properties"]
    for name, value in arguments.items():
        if name not in properties:
            raise ToolError(f"unknown argument {name!r:.80}. It takes: {', '.join(properties) or 'none'}.")
        if not _fits(value, properties[name]):
            shape = {key: part for key, part in properties[name].items() if key != "description"}
            raise ToolError(f"the argument {name!r} must match {json.dumps(shape)}.")
    if missing := [name for name in parameters["required"] if name not in arguments]:
        raise ToolError(f"missing argument: {', '.join(missing)}.")


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    if "anyOf" in schema:
        return any(_fits(value, member) for member in schema["anyOf"])
    kind = _JSON_TYPES[type(value)]
    if schema.get("type", kind) != kind and (kind, schema["type"]) != ("integer", "number"):
        return False
    if "enum" in schema:
        return value in schema["enum"]
    if "additionalProperties" in schema:
        return all(_fits(item, schema["additionalProperties"]) for item in value.values())
    return "items" not in schema or all(_fits(item, schema["items"]) for item in value)
