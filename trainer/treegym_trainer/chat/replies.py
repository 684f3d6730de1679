"""Reading a model's text as an assistant message. Any text gives a message, and nothing in it is dropped
silently: a tool call that cannot be read becomes a call named "" whose arguments are the raw text."""

import json
import re
from collections.abc import Callable
from typing import Any

from treegym.trainer_api import THINK_TAGS, Markers, split_reasoning
from treegym_sdk import Message
from treegym_trainer.chat.arguments import read_argument

CALL, END_CALL = "<tool_call>", "</tool_call>"

Tool = dict[str, Any]
Call = dict[str, Any]
Dialect = Callable[[str, list[Tool]], tuple[str, list[Call]]]
"""Splits an answer into its prose and its tool calls."""

_JSON = json.JSONDecoder(strict=False)  # models write code with real line breaks in it
_UNREADABLE = (ValueError, RecursionError)


def parse_reply(
    text: str, tools: list[Tool], dialect: Dialect, thinking: bool = False, markers: Markers = THINK_TAGS
) -> Message:
    """`thinking` says that the prompt has opened the reasoning already. `markers` are the model's own."""
    reasoning, text = split_reasoning(text, (markers, THINK_TAGS), thinking)
    content, calls = dialect(text, tools) if tools else (text, [])
    return as_message(content, reasoning or "", calls)


def as_message(content: str, reasoning: str, calls: list[Call]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    if calls:
        message |= {"content": content.strip() or None, "tool_calls": calls}
    return message


def as_call(value: Any, raw: str) -> Call:
    """The call that `value`, an object with a name and arguments, stands for."""
    try:
        name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments)
        if isinstance(name, str) and name and isinstance(arguments, dict):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + text).encode()  # an escape can spell half a surrogate pair, which nothing can store
            return {"type": "function", "function": {"name": name, "arguments": text}}
    except (*_UNREADABLE, TypeError, KeyError):
        pass
    return {"type": "function", "function": {"name": "", "arguments": raw.strip()}}


def tagged(text: str, tools: list[Tool]) -> tuple[str, list[Call]]:
    """`<tool_call>` blocks that hold JSON (Hermes, Qwen3 and our convention) or tags (Qwen3-Coder, GLM)."""
    prose, calls = "", []
    while CALL in text:
        before, _, text = text.partition(CALL)
        prose += before
        text = text.lstrip()
        value, end = _leading_json(text)  # read first, since a string in it may hold the closing tag
        close = re.compile(f"{END_CALL}|(?={CALL})|\\Z").search(text, end)
        assert close
        raw, text = text[: close.start()], text[close.end() :]
        calls.append(as_call(_from_tags(raw, tools) if raw[end:].strip() else value, raw))
    return prose + text, calls


def bare(text: str, tools: list[Tool]) -> tuple[str, list[Call]]:
    """Llama 3: the whole answer is one JSON object."""
    raw = text.strip().removeprefix("<|python_tag|>")
    if not re.match(r'\{\s*"(name"|type"\s*:\s*"function")', raw):
        return text, []
    value, end = _leading_json(raw)
    return "", [as_call(value if end == len(raw) else None, raw)]


def bracketed(text: str, tools: list[Tool]) -> tuple[str, list[Call]]:
    """Mistral: `[TOOL_CALLS]`, then a JSON list, or a name, `[ARGS]` and an object."""
    prose, *blocks = text.split("[TOOL_CALLS]")
    calls = []
    for raw in map(str.strip, blocks):
        name, found, arguments = raw.partition("[ARGS]")
        value, end = _leading_json(raw)
        if isinstance(value, list) and value and end == len(raw):
            calls += [as_call(item, raw) for item in value]
        else:
            named = {"name": name.partition("[CALL_ID]")[0].strip(), "arguments": arguments}
            calls.append(as_call(named if found else None, raw))
    return prose, calls


DIALECTS: tuple[Dialect, ...] = (tagged, bare, bracketed)


def _leading_json(text: str) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text)
    except _UNREADABLE:
        return None, 0


def _from_tags(raw: str, tools: list[Tool]) -> dict[str, Any] | None:
    if match := re.fullmatch(r"<function=([^>\n]+)>(.*)</function>\s*", raw, re.DOTALL):
        pair = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
    elif match := re.fullmatch(r"([\w.-]+)\s*(<arg_key>.*|)", raw, re.DOTALL):
        pair = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    else:
        return None
    name, body = match.groups()
    known = function_named(name, tools)
    if re.sub(pair, "", body, flags=re.DOTALL).strip() or not (known or body or raw.startswith("<")):
        return None
    pairs, schema = re.findall(pair, body, re.DOTALL), known.get("parameters")
    return {"name": name, "arguments": {key: read_argument(text, key, schema) for key, text in pairs}}


def function_named(name: Any, tools: list[Tool]) -> dict[str, Any]:
    """The tool's name, description and parameters, or nothing if there is no such tool."""
    functions = (tool.get("function", tool) for tool in tools)
    return next((function for function in functions if function.get("name") == name), {})
