"""Replies that an untrained model will send sooner or later."""

import json
from collections.abc import Iterator
from typing import Any

from treegym_sdk import Message, assistant

_TEXTS = (
    "",
    " \n\t",
    "qwerty asdf",
    "-1",
    "nan",
    "9" * 5000,
    "² ٣ 🙂 日本語 \u202e\x00\x1b[31m",
    "{0} %s {",
    '{"action": null}',
    "```",
    "\\boxed{",
    "<think>",
    "(" * 2000,
    "and then " * 5000,
)
# For each JSON type: a value of that type that means nothing, and a value of another type.
_VALUES: dict[str, tuple[Any, Any]] = {
    "string": ("", 7),
    "integer": (-1, "seven"),
    "number": (0, "seven"),
    "boolean": (False, "maybe"),
    "array": ([], "seven"),
    "object": ({}, [7]),
}


def bad_actions(tools: list[dict[str, Any]]) -> list[Message]:
    replies = [assistant(text) for text in _TEXTS]
    replies += [_calling(("no_such_tool", "{}")), _calling(("", '{"name": "cut sho'))]
    replies.append(_calling(("no_such_tool", "{}"), ("no_such_tool", "null")))
    for tool in tools:
        function = tool.get("function", tool)
        replies += [_calling((function["name"], arguments)) for arguments in _arguments(function)]
    return replies


def _arguments(function: dict[str, Any]) -> Iterator[str]:
    yield from ('{"cut sho', "[]", "{}", '{"no_such_argument": 1}')
    properties = function.get("parameters", {}).get("properties", {})
    values = {name: _VALUES.get(str(schema.get("type")), (None, None)) for name, schema in properties.items()}
    if values:
        yield json.dumps({name: senseless for name, (senseless, _) in values.items()})
        yield json.dumps({name: mistyped for name, (_, mistyped) in values.items()})


def _calling(*calls: tuple[str, str]) -> Message:
    functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": None, "tool_calls": functions}
