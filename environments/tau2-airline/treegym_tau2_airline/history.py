"""A task's earlier messages, as each side saw them. Neither sees the other's tool calls."""

import json
from typing import Any

from tau2.data_model.tasks import Task

from treegym_sdk import Message, assistant, user

# tau2's orchestrator holds this line, but cannot be imported without its model client.
GREETING = "Hi! How can I help you today?"


def earlier_messages(task: Task) -> list[Any]:
    history = (task.initial_state and task.initial_state.message_history) or []
    return [part for message in history for part in getattr(message, "tool_messages", [message])]


def seen_by(side: str, task: Task) -> list[Message]:
    """The conversation so far for `side` (`assistant` or `user`), whose own lines are assistant messages."""
    history = earlier_messages(task)
    if not history:
        return [assistant(GREETING) if side == "assistant" else user(GREETING)]
    seen: list[Message] = []
    for message in history:
        if message.role == "tool":
            if message.requestor == side:
                seen.append({"role": "tool", "tool_call_id": message.id, "content": message.content or ""})
        elif not getattr(message, "tool_calls", None):
            seen.append((assistant if message.role == side else user)(message.content or ""))
        elif message.role == side:
            calls = [_as_call(call) for call in message.tool_calls]
            seen.append({"role": "assistant", "content": message.content, "tool_calls": calls})
    return seen


def _as_call(call: Any) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
