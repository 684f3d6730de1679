"""The other side of the conversation. A user hears the agent's text and never its tool calls."""

import json
from typing import Any, Protocol

from tau2.data_model.tasks import Action, Task
from tau2.user.base import OUT_OF_SCOPE, STOP, TRANSFER
from tau2.user.user_simulator import UserSimulator

from treegym_sdk import Host, Message, assistant, system, text_of, user
from treegym_sdk.messages import as_assistant
from treegym_tau2_airline.calls import Caller

_MAX_TOOL_ROUNDS = 24
# In place of an empty message, which many servers refuse.
_SILENCE = "..."


class User(Protocol):
    async def reply(self, text: str) -> str: ...


def ends_conversation(text: str) -> bool:
    return any(token in text for token in (STOP, TRANSFER, OUT_OF_SCOPE))


def request_for(action: Action) -> str:
    """How the oracle asks the user to take a gold action."""
    return action.info or f"Please use {action.name} with {json.dumps(action.arguments)}."


class SimulatedUser:
    """The role `user`, prompted as tau2's simulator is: the agent's lines are its user messages."""

    def __init__(
        self, host: Host, task: Task, tools: list[dict[str, Any]], caller: Caller, history: list[Message]
    ) -> None:
        self._host = host
        self._tools = tools
        self._caller = caller
        prompt = UserSimulator(tools=tools or None, instructions=str(task.user_scenario)).system_prompt
        self._messages = [system(prompt), *history]

    async def reply(self, text: str) -> str:
        self._messages.append(user(text if text.strip() else _SILENCE))
        for _ in range(_MAX_TOOL_ROUNDS):
            answer = await self._host.chat("user", self._messages, self._tools)
            message = as_assistant(answer, len(self._messages))
            if not (self._tools and message.get("tool_calls")):
                break
            self._messages += [message, *self._caller.answer(message)]
        said = text_of(message) if text_of(message).strip() else _SILENCE
        self._messages.append(assistant(said))
        return said


class ScriptedUser:
    """Company for the oracle and the idle policy: states its case, does as the oracle asks, and leaves."""

    def __init__(self, task: Task, caller: Caller) -> None:
        self._caller = caller
        self._actions = [a for a in task.evaluation_criteria.actions or [] if a.requestor == "user"]
        instructions = task.user_scenario.instructions
        if not isinstance(instructions, str):
            instructions = f"{instructions.known_info or ''}\n{instructions.reason_for_call}".strip()
        self._opening = f"(Scripted user. My instructions follow.)\n{instructions}".replace("###", "")
        self._opened = bool(task.initial_state and task.initial_state.message_history)

    async def reply(self, text: str) -> str:
        if not self._opened:
            self._opened = True
            return self._opening
        if self._actions and text == request_for(self._actions[0]):
            action = self._actions.pop(0)
            return f"Done: {self._caller.call(action.name, action.arguments)}"
        return STOP
