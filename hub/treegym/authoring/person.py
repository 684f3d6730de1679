"""A person at the terminal, as a `Model`. They see what a model would see, and nothing else until the end."""

import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from typing import Any

from treegym.authoring.typed_replies import parse_reply
from treegym.errors import UserError
from treegym.models.base import Model, Reply, Request
from treegym.runs.episodes import Episode
from treegym.system.terminal import console, plain
from treegym_sdk import Message, text_of

_HELP = "Type a reply and press Enter. End a line with \\ to add another. /quit or Ctrl-D leaves."
_TOOL_HELP = 'Call a tool with /NAME KEY=VALUE ... or /NAME {"KEY": VALUE}. /tools shows their schemas.'
_COLOURS = {"system": "magenta", "user": "cyan", "tool": "yellow", "assistant": "green"}


class Left(Exception):
    """The person left before the episode's end."""


class Person(Model):
    name = "person"

    def __init__(self) -> None:
        self._console = console()
        self._seen: list[Message] = []
        self._replies = 0
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives input() its editing keys and history)

    def conversation(self) -> "Person":
        return self

    async def reply(self, request: Request) -> Reply:
        known = len(self._seen)
        if self._replies and request.messages[:known] == self._seen and len(request.messages) > known:
            self._show(request.messages[known + 1 :])  # past the person's own reply
        else:
            if self._replies:
                self.say("The context starts afresh.", "dim")
            self._show(request.messages)
        if not self._replies:
            self._introduce(request.tools)
        self._seen, self._replies = list(request.messages), self._replies + 1
        while (text := _read()).strip() != "/quit":
            if text.strip() == "/tools":
                self.say(
                    json.dumps([tool["function"] for tool in request.tools], indent=2, ensure_ascii=False)
                )
                continue
            try:
                return Reply(parse_reply(text, request.tools))
            except UserError as error:
                self.say(str(error), "red")
        raise Left

    def show_end(self, episode: Episode) -> None:
        self._show(episode.messages[episode.turns[-1].index + 1 :] if episode.turns else episode.messages)
        outcome = "Solved" if episode.success else "Not solved"
        turns = f"{len(episode.turns)} turn{'s' * (len(episode.turns) != 1)}"
        self.say(f"\n{outcome}: reward {episode.reward:g} after {turns} ({episode.stop_reason}).", "bold")
        self.say(f"Task: {episode.task_id}")
        for title, values in (("Components", episode.components), ("Metrics", episode.metrics)):
            if values:
                self.say(f"{title}: " + ", ".join(f"{name} {value:g}" for name, value in values.items()))

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(plain(text), style=style, soft_wrap=True)

    def _introduce(self, tools: list[dict[str, Any]]) -> None:
        if tools:
            self.say("\ntools", "bold yellow")
        for function in (tool["function"] for tool in tools):
            names = "".join(f" {name}=" for name in function.get("parameters", {}).get("properties", {}))
            summary = (function.get("description") or "").partition("\n")[0]
            self.say(f"/{function['name']}{names}  {summary}")
        self.say(f"\n{_HELP}\n{_TOOL_HELP}" if tools else f"\n{_HELP}", "dim")

    def _show(self, messages: list[Message]) -> None:
        for message in messages:
            calls = [call["function"] for call in message.get("tool_calls") or []]
            lines = [text_of(message), *(f"/{call['name']} {call['arguments']}" for call in calls)]
            self.say(f"\n{message['role']}", f"bold {_COLOURS.get(message['role'], 'white')}")
            self.say("\n".join(filter(None, lines)))


def _read() -> str:
    lines: list[str] = []
    print()
    while not lines or lines[-1].endswith("\\"):
        try:
            with _interruptible():
                lines.append(input("... " if lines else "you> "))
        except (EOFError, KeyboardInterrupt):
            print()
            raise Left from None
        if not sys.stdin.isatty():
            print(plain(lines[-1]))
    return "\n".join(line.removesuffix("\\") for line in lines)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The usual handlers only ask the event loop to stop, and it is not running while a person types."""
    signals = (signal.SIGINT, signal.SIGTERM)
    previous = [signal.signal(number, signal.default_int_handler) for number in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, previous, strict=True):
            signal.signal(number, handler)
