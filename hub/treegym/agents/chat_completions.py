"""OpenAI's chat-completions format. A parameter is honoured, has no effect on the result, or is refused."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from treegym.models.base import Reply, Request
from treegym_sdk import Message
from treegym_sdk.messages import as_assistant, text_of

_HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
# Not supported, but these values ask for nothing.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "parallel_tool_calls": True,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class Response:
    status: int
    media_type: str
    body: str

    @classmethod
    def of(cls, data: Any, status: int = 200) -> "Response":
        return cls(status, "application/json", json.dumps(data))


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error")
        self.response = Response.of(
            {"error": {"message": message, "type": kind, "param": param, "code": code}}, status
        )


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class ChatCall(Body):
    model: str
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    n: int = Field(default=1, ge=1, le=128)
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}

    def request(self) -> Request:
        for tool in self.tools:
            if not (isinstance(tool.get("function"), dict) and isinstance(tool["function"].get("name"), str)):
                raise ApiError(400, 'A tool is {"type": "function", "function": {"name": ...}}.', "tools")
        return Request(
            [_read_message(message, index) for index, message in enumerate(self.messages)],
            self.tools if self.tool_choice == "auto" else [],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=[text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text],
            temperature=self.temperature,
            top_p=self.top_p,
        )


_Body = TypeVar("_Body", bound=Body)


def read_body(cls: type[_Body], text: str | bytes) -> _Body:
    try:
        data = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return cls.model_validate({name: value for name, value in data.items() if _matters(name, value)})
    except ValidationError as invalid:
        first = invalid.errors()[0]
        name = str(first["loc"][0])[:80] if first["loc"] else None
        if first["type"] == "extra_forbidden":
            raise ApiError(
                400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter"
            ) from None
        raise ApiError(400, f"{name}: {first['msg']}.", name, "invalid_value") from None


def _matters(name: str, value: Any) -> bool:
    return value is not None and name not in _HARMLESS and value != _NEUTRAL.get(name)


def _read_message(message: dict[str, Any], index: int) -> Message:
    role, content, where = message.get("role"), message.get("content"), f"messages[{index}]"
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ApiError(400, f"{where} has the unknown role {role!r:.40}.", "messages")
    is_text = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in content
    )
    if not (is_text or isinstance(content, str) or (content is None and role == "assistant")):
        raise ApiError(400, f"{where}: content must be text, or a list of text parts.", "messages")
    if role == "assistant":
        try:
            return as_assistant(message, index)
        except TypeError as error:
            raise ApiError(400, f"{where}: {error}", "messages") from None
    plain = {"role": "system" if role == "developer" else role, "content": text_of(message)}
    return plain | ({"tool_call_id": str(message.get("tool_call_id", ""))} if role == "tool" else {})


def completion(call: ChatCall, replies: list[Reply]) -> Response:
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": call.model}
    prompt, written = replies[0].prompt_tokens or 0, sum(reply.completion_tokens or 0 for reply in replies)
    usage = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
    if not call.stream:
        choices = [
            _choice(index, reply.finish_reason, message=reply.message) for index, reply in enumerate(replies)
        ]
        return Response.of({**head, "object": "chat.completion", "choices": choices, "usage": usage})
    chunks: list[dict[str, Any]] = [
        {"choices": [choice]} for index, reply in enumerate(replies) for choice in _deltas(index, reply)
    ]
    if call.stream_options.get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return Response(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))


def _choice(index: int, finish_reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _deltas(index: int, reply: Reply) -> Iterator[dict[str, Any]]:
    yield _choice(
        index, None, delta={key: value for key, value in reply.message.items() if key != "tool_calls"}
    )
    for number, call in enumerate(reply.message.get("tool_calls", [])):
        yield _choice(index, None, delta={"tool_calls": [{"index": number, **call}]})
    yield _choice(index, reply.finish_reason, delta={})


def model_list(names: list[str]) -> Response:
    models = [{"id": name, "object": "model", "created": 0, "owned_by": "treegym"} for name in names]
    return Response.of({"object": "list", "data": models})
