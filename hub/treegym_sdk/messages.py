"""Chat messages: plain dictionaries in OpenAI's shape."""

import json
from typing import Any

Message = dict[str, Any]


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def tool_call(name: str, /, **arguments: Any) -> Message:
    """An assistant message that calls one tool, as an oracle would send it."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}


def text_of(message: Message) -> str:
    """The message's text, whether its content is a string, a list of parts or absent."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def as_assistant(reply: str | Message, turn: int) -> Message:
    """Bring a reply into the one shape that `step` sees.

    Content is a string (or None beside tool calls). Each call has an id, a name and its arguments as
    a string, which may not be valid JSON. Missing ids come from `turn`, so transcripts are repeatable.
    """
    if isinstance(reply, str):
        return assistant(reply)
    if not isinstance(reply, dict) or reply.get("role", "assistant") != "assistant":
        raise TypeError(f"a reply is text or an assistant message, not {reply!r:.80}")
    message = assistant(text_of(reply))
    if reasoning := reply.get("reasoning_content") or reply.get("reasoning"):
        message["reasoning_content"] = str(reasoning)
    if calls := reply.get("tool_calls"):
        if not isinstance(calls, list):
            raise TypeError(f"`tool_calls` is a list, not {calls!r:.80}")
        message["content"] = message["content"] or None
        message["tool_calls"] = [_as_call(call, f"call_{turn}_{i}") for i, call in enumerate(calls)]
    return message


def _as_call(call: Any, default_id: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise TypeError(f'a tool call is {{"function": {{"name": ..., "arguments": ...}}}}, not {call!r:.80}')
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments)
    return {
        "id": str(call.get("id") or default_id),
        "type": "function",
        "function": {"name": str(function.get("name") or ""), "arguments": arguments},
    }
