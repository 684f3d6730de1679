"""What an environment may ask of the host: a role's reply, and running code in a sandbox."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treegym_sdk.messages import Message


@dataclass(frozen=True)
class CodeResult:
    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool


class Host:
    """The host's services for one episode. A failed request fails the episode, so do not catch it."""

    def __init__(
        self, request: Callable[[str, dict[str, Any]], Awaitable[Any]], roles: Sequence[str], policy: str
    ) -> None:
        self._request = request
        self.roles = frozenset(roles)
        """The roles that the user bound. The environment plays the others itself."""
        self.policy = policy
        """Who is playing: `model`, `oracle`, `idle`, or the name of a `shortcut_` method."""

    async def chat(self, role: str, messages: list[Message], tools: Sequence[dict[str, Any]] = ()) -> Message:
        """The assistant message with which a bound role answers `messages`."""
        return await self._request("chat", {"role": role, "messages": messages, "tools": list(tools)})

    async def run_code(
        self,
        code: str,
        *,
        timeout: float = 30,
        memory: str = "1GB",
        stateful: bool = False,
        echo: bool = False,
    ) -> CodeResult:
        """Run Python in the host's sandbox.

        With `stateful`, variables last until the episode ends. With `echo`, a last bare expression is
        printed, as in a notebook.
        """
        params = {"code": code, "timeout": timeout, "memory": memory, "stateful": stateful, "echo": echo}
        return CodeResult(**await self._request("run_code", params))
