"""Reshaping OpenAI-style messages into what a chat template can take. The caller's are never changed."""

import json
from collections.abc import Callable
from typing import Any

from treegym.trainer_api import THINK_TAGS, Markers
from treegym_sdk import Message
from treegym_sdk.messages import text_of
from treegym_trainer.chat.replies import CALL, END_CALL, Tool

Calls = list[tuple[Any, dict[str, str]]]
"""A conversation's tool calls so far: each one's own id, and the fields that link a result to it."""

TOOL_PROMPT = f"""You can call these tools:
{{tools}}

To call one, write a JSON object between tags, and wait for the result:
{CALL}
{{{{"name": "tool name", "arguments": {{{{"argument": "value"}}}}}}}}
{END_CALL}"""


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def copied(value: Any) -> Any:
    """A deep copy of JSON data that shares its strings."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value


def reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or "")


def functions_of(message: Message) -> list[dict[str, Any]]:
    """The message's calls, with their arguments as an object where they can be read, and else as text."""
    functions = []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"].get("name") or "", call["function"].get("arguments") or ""
        if name and isinstance(arguments, str):
            try:
                decoded = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                decoded = None
            arguments = decoded if isinstance(decoded, dict) else arguments
        functions.append({"name": name, "arguments": arguments})
    return functions


def spelt_out(message: Message, markers: Markers | None = THINK_TAGS) -> str:
    """An assistant message as plain text, with `<tool_call>` tags. Its reasoning needs `markers` to show."""
    parts = [text_of(message)]
    for function in functions_of(message):
        body = json.dumps(function, ensure_ascii=False) if function["name"] else function["arguments"]
        parts.append(f"{CALL}\n{body}\n{END_CALL}")
    return thought(message, markers) + "\n".join(filter(None, parts))


def thought(message: Message, markers: Markers | None) -> str:
    reasoning = reasoning_of(message)
    return f"{markers.start}\n{reasoning}\n{markers.end}\n\n" if reasoning and markers else ""


def with_tools_as_text(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """For a template without tools: describe them in the system message, and give results as the user."""
    result: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            result.append(message)
            continue
        text = f"<tool_response>\n{message['content']}\n</tool_response>"
        if index and messages[index - 1]["role"] == "tool":
            text = f"{result.pop()['content']}\n{text}"
        result.append({"role": "user", "content": text})
    if tools:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        text = TOOL_PROMPT.format(tools=listed)
        if result and result[0]["role"] == "system":
            text = f"{result.pop(0)['content']}\n\n{text}"
        result.insert(0, {"role": "system", "content": text})
    return result


def with_linked_ids(messages: list[Message], calls: Calls) -> list[Message]:
    """Number the calls on from `calls`, which grows, and name each result. Random ids would keep equal
    histories from being shared, and Mistral's template insists on nine letters or digits."""
    result = []
    for message in messages:
        if message.get("tool_calls"):
            numbered = []
            for call in message["tool_calls"]:
                number = f"call{len(calls) + 1:05}"
                numbered.append(call | {"id": number})
                calls.append((call["id"], {"tool_call_id": number, "name": call["function"]["name"]}))
            message = message | {"tool_calls": numbered}
        elif message["role"] == "tool":
            links = (link for id_, link in reversed(calls) if id_ == message["tool_call_id"])
            message = message | next(links, {"tool_call_id": "call00000", "name": ""})
        result.append(message)
    return result


def alternating(messages: list[Message]) -> list[Message]:
    """For a template that has no system role, or insists that the user speaks first and turns alternate."""
    result: list[Message] = [{"role": "user", "content": ""}]
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if role == result[-1]["role"] != "tool" and "tool_calls" not in result[-1]:
            joined = "\n\n".join(filter(None, [result.pop()["content"], message["content"]]))
            message = message | {"content": joined}
        result.append(message | {"role": role})
    return result
