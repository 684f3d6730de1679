"""Finding what a model writes around its reasoning, from its chat template or its tokenizer."""

import re
from collections.abc import Callable
from typing import Any

from treegym.trainer_api import THINK_TAGS, Markers
from treegym_sdk import Message
from treegym_sdk.messages import assistant, user
from treegym_trainer.chat.encoding import common_prefix

Render = Callable[[list[Message], bool], str]
"""Takes the messages and whether to open a reply. Gives "" if the template refuses."""

REASONING_FIELDS = ("reasoning_content", "thinking")

_TAG = r"[<\[◁][^<\[◁>\]▷]*[>\]▷]"
_CLOSING_TAG = re.compile(r"[<\[◁]\|?[\w:]*/[\w:]*(?:think|thought|reason)\w*\|?[>\]▷]", re.IGNORECASE)


def find_markers(tokenizer: Any, render: Render) -> Markers:
    """A model that shows none gets `<think>` and `</think>`, which a prompt may ask it for."""
    added = " ".join(token.content for token in tokenizer.added_tokens_decoder.values())
    return (
        _rendered(render)
        or _declared(getattr(tokenizer, "response_template", None) or {})
        or _paired(str(tokenizer.chat_template))
        or _paired(added)
        or THINK_TAGS
    )


def _rendered(render: Render) -> Markers | None:
    """What the template puts around a message's reasoning. Some show it only beside a tool call."""
    question, answer = user("Q"), assistant("PROBE_ANSWER")
    thinker = answer | dict.fromkeys(REASONING_FIELDS, "PROBE_THOUGHT")
    call = {"id": "call00001", "type": "function", "function": {"name": "probe_tool", "arguments": {}}}
    for message in (thinker, thinker | {"tool_calls": [call]}):
        before, shown, after = render([question, message], False).partition("PROBE_THOUGHT")
        if shown:
            break
    end = after.partition("PROBE_ANSWER")[0].strip() if "PROBE_ANSWER" in after else ""
    if "tool_calls" in message and (tag := re.match(rf"\s*({_TAG})", after)):
        end = tag[1]
    if before.rstrip().endswith(THINK_TAGS.start):
        return THINK_TAGS

    # The start is what follows the reply's header, which a turn without reasoning and a new reply both have.
    plain = render([question, answer, question], False).partition("PROBE_ANSWER")[0]
    header = min(common_prefix(before, plain), common_prefix(before, render([question], True)))
    tags = list(re.finditer(_TAG, before))
    header = next((tag.start() for tag in tags if tag.start() < header < tag.end()), header)
    if not before[header:].strip() and tags and end in plain[header:]:  # it writes an empty pair otherwise
        header = tags[-1].start()
    start = before[header:].strip()
    return Markers(start, end) if start and end else None


def _declared(response_template: dict[str, Any]) -> Markers | None:
    """Those of the tokenizer's `response_template`, where they are plain text."""
    fields = response_template.get("fields") or {}
    field: dict[str, Any] = next((fields[name] for name in REASONING_FIELDS if name in fields), {})

    def plain(key: str) -> str:
        if isinstance(field.get(key), str):
            return field[key].strip()
        pattern = re.sub(r"\\[sn][*+?]?", "", field.get(f"{key}_pattern", ""))
        return re.sub(r"\\(.)", r"\1", pattern) if re.fullmatch(r"(\\\W|[\w<>/:])+", pattern) else ""

    return Markers(plain("open"), plain("close")) if plain("open") and plain("close") else None


def _paired(text: str) -> Markers | None:
    """A pair of tags that are named for reasoning, such as `[THINK]` and `[/THINK]`."""
    pairs = [Markers(end.replace("/", ""), end) for end in _CLOSING_TAG.findall(text)]
    return THINK_TAGS if THINK_TAGS in pairs else next(iter(pairs), None)
