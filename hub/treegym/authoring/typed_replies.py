"""What a person types, as an assistant message. A line that starts with `/` calls a tool."""

import json
import re
import shlex
from typing import Any

from treegym.errors import UserError, unknown
from treegym_sdk import Message, assistant


def parse_reply(text: str, tools: list[dict[str, Any]]) -> Message:
    """Raises UserError for a call that is mistyped. One that is merely wrong goes to the environment."""
    if text.startswith("//") or not text.startswith("/"):
        return assistant(text.removeprefix("/"))
    name, rest = [*text[1:].split(maxsplit=1), "", ""][:2]
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if name not in functions:
        raise unknown("tool or command", name, [*functions, "tools", "quit"])
    properties = functions[name].get("parameters", {}).get("properties", {})
    call = {"type": "function", "function": {"name": name, "arguments": _arguments(rest, properties)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _arguments(text: str, properties: dict[str, Any]) -> str:
    if text.startswith("{"):
        return text
    named = re.match(r"(\w+)=", text)
    if text and len(properties) == 1 and not (named and named[1] in properties):
        pairs = [(next(iter(properties)), "=", text)]
    else:
        try:
            pairs = [word.partition("=") for word in shlex.split(text)]
        except ValueError:
            raise UserError("A quote is not closed.") from None
    if not all(equals for _, equals, _ in pairs):
        raise UserError(
            f"Write the arguments as NAME=VALUE or as JSON. It takes: {', '.join(properties) or 'none'}."
        )
    return json.dumps({key: _value(value, properties.get(key, {})) for key, _, value in pairs})


def _value(text: str, schema: dict[str, Any]) -> Any:
    if any(choice.get("type") == "string" for choice in [schema, *schema.get("anyOf", [])]):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
