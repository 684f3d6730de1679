"""Rendering a growing conversation in time that does not grow with it.

A chat template takes a whole conversation, and a new message may change how earlier ones are written: Qwen3
drops their reasoning once the user speaks again. So each turn renders a *window*, the opening messages and
the latest ones, without and with the new messages. What changed at the window's end is then changed at the
end of the last prompt.

    conversation   system user | a1 u1 a2 u2 a3 u3 | a4 u4
    window         system user |             a3 u3 | a4 u4

For each new message, the window reaches back to the last one of its kind, since whatever that kind does to
earlier messages was done up to there.

A template can do anything, so this is checked against the full rendering: on made-up conversations before
the first window is used, at each length and pattern of messages that the run has not seen yet, and a few
times in each conversation. After one difference, every prompt is rendered in full.
"""

import logging
import random
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from treegym.errors import UserError
from treegym_sdk import Message
from treegym_sdk.messages import assistant, system, tool_call, user
from treegym_trainer.chat import history
from treegym_trainer.chat.encoding import common_prefix
from treegym_trainer.chat.replies import CALL, Tool
from treegym_trainer.chat.template import Chat

logger = logging.getLogger(__name__)

_SLACK = 4  # messages that a window may hold beyond need: moving its start costs a second rendering
_SPOT_CHECKS = (16, 64, 256, 1024, 4096)  # so far apart that their cost stays linear
_PROBES, _PROBE_TURNS = 6, 10


@dataclass(frozen=True)
class Rendering:
    """A conversation's prompt, and what its next turn can reuse."""

    tools: list[Tool]
    shaped_tools: list[Tool]
    messages: list[Message] = field(default_factory=list)
    """Copies, so that a caller's later edit in place is noticed."""
    shaped: list[Message] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    calls: history.Calls = field(default_factory=list)
    generate: bool = True
    text: str = ""
    alternate: bool = False
    """Whether the template refused the messages until they were made to alternate."""
    start: int = 0
    """Where the window's latest messages begin, or 0 if the window is the whole conversation."""
    window: str = ""

    def leads_to(self, messages: list[Message], tools: list[Tool]) -> bool:
        return messages[: len(self.messages)] == self.messages and tools == self.tools


class Renderer:
    """Gives whole prompts, with marks for `Codec.encode`, for all the conversations of one model."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.incremental = True
        self._checked: set[Hashable] = set()
        self._probed: set[bool] = set()

    def render(
        self,
        last: Rendering | None,
        messages: list[Message],
        tools: list[Tool],
        sampled: Mapping[str, str] | None = None,
        generate: bool = True,
        probing: bool = False,
    ) -> Rendering:
        """Render `messages`, reusing `last` if they go on from it. `generate` opens the next reply.

        `sampled` has replies as they were written, by `identity`, for where the template leaves their
        spelling to us.
        """
        if last is None or not last.leads_to(messages, tools):
            last = Rendering(history.copied(tools), self._chat.shape_tools(tools))
        new, calls = history.copied(messages[len(last.messages) :]), list(last.calls)
        shaped = self._chat.shape(new, sampled or {}, calls)
        grown = replace(
            last,
            messages=last.messages + new,
            shaped=last.shaped + shaped,
            kinds=last.kinds + [_kind(message, self._chat.markers.end) for message in shaped],
            calls=calls,
            generate=generate,
        )
        spliced = self._splice(last, grown) if self.incremental else None
        if spliced and not probing:
            self._probe(tools)
            if self.incremental and self._is_familiar(last, spliced):
                return spliced
        text, alternate = self._chat.render_shaped(grown.shaped, grown.shaped_tools, generate)
        if spliced and (spliced.text, spliced.alternate) == (text, alternate):
            self._checked.update(() if probing else _patterns(last, spliced))
            return spliced
        if spliced and self.incremental:
            self.incremental = False
            logger.info(
                "This chat template's output depends on messages far back, so each prompt is rendered in "
                "full. That is exact, and slower on long episodes."
            )
        return replace(grown, text=text, alternate=alternate, start=0, window=text)

    def _splice(self, last: Rendering, grown: Rendering) -> Rendering | None:
        """`grown` with its text, or None where a window saves nothing or cannot show all that changed."""
        head, start = _window_bounds(last, grown)
        if start <= head:
            return None

        def window(of: Rendering) -> str | None:
            shaped = of.shaped[:head] + of.shaped[start:]
            return self._chat.try_shaped(shaped, of.shaped_tools, of.generate, last.alternate)

        before: str | None = last.window
        if 0 <= start - max(last.start, head) <= _SLACK:
            start = last.start
            if not start:
                return None
        else:
            before = window(last)
        if before is None or (after := window(grown)) is None:
            return None
        same = common_prefix(before, after)
        if not last.text.endswith(before[same:]):
            return None
        text = last.text[: len(last.text) - len(before) + same] + after[same:]
        return replace(grown, text=text, start=start, window=after)

    def _is_familiar(self, last: Rendering, grown: Rendering) -> bool:
        due = any(len(last.shaped) < length <= len(grown.shaped) for length in _SPOT_CHECKS)
        return not due and self._checked.issuperset(_patterns(last, grown))

    def _probe(self, tools: list[Tool]) -> None:
        if bool(tools) in self._probed:
            return
        for seed in range(_PROBES):
            last = None
            with suppress(UserError):  # a template that refuses this conversation says nothing about windows
                for messages in _made_up_turns(random.Random(seed), bool(tools)):
                    last = self.render(last, messages, tools, probing=True)
        self._probed.add(bool(tools))


def _kind(message: Message, end_of_reasoning: str) -> str:
    """What templates tell messages apart by."""
    text = message["content"].strip()
    traits = {
        " text": text,
        " calls": "tool_calls" in message or CALL in text,
        " reasoning": "reasoning_content" in message or end_of_reasoning in text,
        " result": text.startswith("<tool_response>") and text.endswith("</tool_response>"),
    }
    return sys.intern(message["role"] + "".join(name for name, has in traits.items() if has))


def _window_bounds(last: Rendering, grown: Rendering) -> tuple[int, int]:
    """Where the opening messages end, and where the latest ones must begin. Both are assistant messages."""
    shaped, known = last.shaped, len(last.shaped)
    asked = next((at for at in range(known) if shaped[at]["role"] == "user"), known)
    head = next((at for at in range(asked, known) if shaped[at]["role"] == "assistant"), known)
    wanted = set(grown.kinds[known:])
    for start in range(known - 1, head, -1):
        wanted.discard(last.kinds[start])
        if not wanted and shaped[start]["role"] == "assistant":
            return head, start
    return head, head


def _patterns(last: Rendering, grown: Rendering) -> tuple[Hashable, ...]:
    ending = tuple(grown.kinds[max(0, len(last.kinds) - 2) :])
    return len(grown.kinds), (frozenset(last.kinds), ending, bool(grown.tools), grown.generate)


def _made_up_turns(rng: random.Random, tools: bool) -> Iterator[list[Message]]:
    """A conversation after each of its turns. Texts repeat, since some templates compare messages."""
    messages = [system("S")] * rng.randrange(2) + [user("Q0")]
    for turn in range(_PROBE_TURNS):
        yield messages
        reply, answer = assistant(f"A{turn}"), user(f"Q{rng.randrange(4)}")
        if tools and rng.random() < 0.6:
            reply = tool_call("probe_tool", x=turn)
            reply["tool_calls"][0]["id"] = f"{turn}"
            answer = {"role": "tool", "tool_call_id": f"{turn}", "content": f"R{turn}"}
        thought = {"reasoning_content": f"T{turn}"} if rng.random() < 0.7 else {}
        messages = [*messages, reply | thought, answer]
