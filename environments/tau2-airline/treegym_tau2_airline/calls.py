"""Runs a model's tool calls. Whatever they hold, each gets an answer, after a bounded amount of work."""

import json
from typing import Any

from tau2.data_model.message import ToolCall
from tau2.environment.environment import Environment

from treegym_sdk import Message

_MAX_CALLS = 64
_MAX_ARGUMENT_CHARACTERS = 20_000
_MAX_RESULT_CHARACTERS = 100_000
_MAX_DEPTH = 12
_MAX_NUMBER = 1e18


class Caller:
    """One side's line to the tools, with a record of what it did."""

    def __init__(self, environment: Environment, requestor: str) -> None:
        self._environment = environment
        self._requestor = requestor
        self.calls: list[ToolCall] = []
        self.errors = 0

    def answer(self, message: Message) -> list[Message]:
        """One tool message for each of the message's calls, which run in order."""
        results = []
        for index, call in enumerate(message["tool_calls"]):
            try:
                if index >= _MAX_CALLS:
                    raise ValueError(f"At most {_MAX_CALLS} tool calls in one message")
                name, arguments = _read(call["function"])
            except ValueError as error:
                self.errors += 1
                content = f"Error: {error}"
            else:
                content = self.call(name, arguments)
            results.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        return results

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        self.calls.append(ToolCall(name=name, arguments=arguments, requestor=self._requestor))
        result = self._environment.get_response(self.calls[-1])
        self.errors += result.error
        if len(result.content) > _MAX_RESULT_CHARACTERS:
            return result.content[:_MAX_RESULT_CHARACTERS] + " [cut short: narrow the request]"
        return result.content


def _read(function: dict[str, str]) -> tuple[str, dict[str, Any]]:
    name, text = function["name"], function["arguments"]
    if not name.isidentifier() or len(name) > 100:
        raise ValueError("The tool call could not be read: it needs a tool's name and JSON arguments")
    if len(text) > _MAX_ARGUMENT_CHARACTERS:
        raise ValueError(f"The arguments are longer than {_MAX_ARGUMENT_CHARACTERS} characters")
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ValueError("The arguments must be a JSON object")
    _check_storable(arguments, _MAX_DEPTH)
    return name, arguments


def _check_storable(value: Any, depth: int) -> None:
    # tau2's tools store arguments unchecked, and these values would then break the database's hash.
    if isinstance(value, dict | list):
        if depth == 0:
            raise ValueError("The arguments are nested too deeply")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_storable(item, depth - 1)
    elif isinstance(value, int | float) and not abs(value) < _MAX_NUMBER:
        raise ValueError("A number in the arguments is out of range")
    elif isinstance(value, str) and any("\ud800" <= character <= "\udfff" for character in value):
        raise ValueError("The arguments are not valid Unicode")
