"""Any OpenAI-compatible server. The key is read from the environment and removed from every message."""

import asyncio
import json
import os
import re
from typing import Any, Self

import openai

from treegym.config.schema import ModelSettings
from treegym.errors import EpisodeFailure, UserError, unknown
from treegym.models.base import ContextOverflow, Reply, Request
from treegym.system.text import read_template
from treegym_sdk.messages import Message

_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|max(imum)?[ _]model[ _]len|prompt is too long|too many (input )?tokens",
    re.IGNORECASE,
)
# llama.cpp's answer when its requests together fill its KV cache, however short this one is.
_POOL_FULL = "context size has been exceeded"
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")


class _BadReply(Exception):
    """The server answered with success, but not with a usable reply. The client does not retry those."""


class ServedModel:
    def __init__(self, settings: ModelSettings) -> None:
        self.name = settings.name
        self._settings = settings
        self._key = os.environ.get(settings.api_key_env, "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            max_retries=settings.retries,
        )
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._limit_name = "max_tokens"
        self._answered = False
        self._extras: dict[str, Any] = {}
        if settings.template_args:
            self._extras["chat_template_kwargs"] = settings.template_args
        if settings.chat_template:
            self._extras["chat_template"] = read_template(settings.chat_template)

    def conversation(self) -> Self:
        return self

    async def reply(self, request: Request) -> Reply:
        tries = self._settings.retries + 1
        async with self._slots:  # kept while backing off, so that a busy server sees less load
            for attempt in range(tries):
                try:
                    return await self._try(request)
                except _BadReply as error:
                    problem = f"{error} (after {tries} tries)"
                    await asyncio.sleep(min(8, 0.5 * 2**attempt) if attempt + 1 < tries else 0)
        raise self._failure(problem)

    async def close(self) -> None:
        await self._client.close()

    async def _try(self, request: Request, limited: bool = True) -> Reply:
        body = self._body(request)
        limit = body[self._limit_name] if limited else body.pop(self._limit_name)
        try:
            answer = await self._post(body)
        except openai.APIStatusError as error:
            if "max_tokens" in body and all(
                word in error.message.lower() for word in ("unsupported", "max_tokens")
            ):
                self._limit_name = "max_completion_tokens"
                return await self._try(request)
            problem = await self._explain(error)
            # vLLM and others refuse a prompt that fits when the longest reply would not, and quote that
            # length. Asked with no limit, they use the room that is left, as a local model does.
            if limited and isinstance(problem, ContextOverflow) and re.search(rf"\b{limit}\b", error.message):
                return await self._try(request, limited=False)
            raise problem from None
        except openai.APITimeoutError:
            raise self._failure(f"gave no answer in {self._settings.timeout:g} s") from None
        except openai.APIError as error:
            raise self._failure(f"could not be reached: {error.__cause__ or error}") from None
        return self._read(answer, len(request.messages))

    async def _post(self, body: dict[str, Any]) -> Any:
        """The client retries until a reply begins. Its timeout is between bytes, so the body gets ours."""
        create = self._client.chat.completions.with_streaming_response.create
        async with create(model=self.name, messages=[], extra_body=body) as response:  # sent as it is
            try:
                return json.loads(await asyncio.wait_for(response.read(), self._settings.timeout))
            except Exception as error:
                raise _BadReply(f"sent no complete reply: {type(error).__name__} {error}") from None

    def _body(self, request: Request) -> dict[str, Any]:
        settings = self._settings
        optional = {"tools": request.tools, "stop": [*settings.stop, *request.stop]}
        return {
            "messages": [_readable(message) for message in request.messages],
            "temperature": settings.temperature if request.temperature is None else request.temperature,
            "top_p": request.top_p or settings.top_p,
            "seed": request.seed,
            self._limit_name: min(request.max_tokens or settings.max_tokens, settings.max_tokens),
            **{name: value for name, value in optional.items() if value},
            **self._extras,
        }

    def _read(self, answer: Any, turn: int) -> Reply:
        try:
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            if choice.get("finish_reason") == "content_filter":  # which may come with no message
                raise self._failure("withheld its reply, or a part of it (content_filter)")
            message = Reply.of({**choice["message"], "role": "assistant"}, turn).message
            prompt, completion = (usage.get(name) for name in ("prompt_tokens", "completion_tokens"))
            prompt, completion = (None if count is None else int(count) for count in (prompt, completion))
        except (LookupError, TypeError, AttributeError, ValueError):
            raise _BadReply(f"sent no chat completion: {self._redact(repr(answer)):.300}") from None
        self._answered = True
        if choice.get("finish_reason") in _BROKEN_OFF:  # the server's fault, so not to be scored
            raise _BadReply(f"broke off its reply ({choice['finish_reason']})")
        if (limit := self._settings.context_length) and (prompt or 0) >= limit:
            raise ContextOverflow(f"{prompt} tokens do not fit a context of {limit}")
        return Reply(message, str(choice.get("finish_reason") or "stop"), prompt, completion)

    async def _explain(self, error: openai.APIStatusError) -> Exception:
        status, url = error.status_code, self._settings.base_url
        text = self._redact(error.message)[:1000]
        if status >= 500 and _POOL_FULL in error.message.lower():
            return self._failure(
                f"ran out of KV cache: lower `concurrency`, or raise its context size. {text}"
            )
        if status != 429 and _OVERFLOW.search(error.message):  # a short key may be a part of these words
            return ContextOverflow(text)
        if self._answered or status not in (401, 403, 404):
            return self._failure(f"answered {status}: {text}")
        if status != 404:
            return UserError(
                f"{url} refused the key ({status}). Put a valid one in ${self._settings.api_key_env}."
            )
        try:
            names = [model.id async for model in self._client.models.list()]
        except (openai.APIError, AttributeError, TypeError, ValueError):
            names = []
        if names and self.name not in names:
            return unknown("model", self.name, names, f"at {url}")
        return UserError(f"{url} answered 404 for {self.name}. Check the name, and that the URL ends in /v1.")

    def _failure(self, problem: str) -> EpisodeFailure:
        return EpisodeFailure("server", self._redact(f"The server at {self._settings.base_url} {problem}"))

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _readable(message: Message) -> Message:
    """Servers parse the tool calls of the history, and would refuse a model's own malformed one."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            is_object = isinstance(json.loads(arguments), dict)
        except (TypeError, ValueError, RecursionError):
            is_object = False
        function = {
            "name": name or "unknown",
            "arguments": arguments if is_object else json.dumps({"raw": arguments}),
        }
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls}
