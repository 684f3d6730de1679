"""Any OpenAI-compatible server. The key is read from the environment and struck from every message."""

import asyncio
import email.utils
import json
import os
import random
import re
import time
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
_LONGEST_BACK_OFF = 30
_LONGEST_RETRY_AFTER = 600


class _TryAgain(Exception):
    def __init__(self, problem: str, wait: float | None = None) -> None:
        super().__init__(problem)
        self.wait = wait


class ServedModel:
    def __init__(self, settings: ModelSettings) -> None:
        self.name = settings.name
        self._settings = settings
        self._key = os.environ.get(settings.api_key_env, "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url, api_key=self._key or "none", timeout=settings.timeout, max_retries=0
        )
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._limit_name = "max_tokens"
        self._jitter = random.Random()
        self._answered = False
        self._extras: dict[str, Any] = {}
        if settings.template_args:
            self._extras["chat_template_kwargs"] = settings.template_args
        if settings.chat_template:
            self._extras["chat_template"] = read_template(settings.chat_template)

    def conversation(self) -> Self:
        return self

    async def reply(self, request: Request) -> Reply:
        async with self._slots:  # kept while backing off, so that a busy server sees less load
            attempt = 0
            while True:
                try:
                    return await self._try(request)
                except _TryAgain as problem:
                    if attempt == self._settings.retries:
                        raise self._failure(f"{problem} (after {attempt + 1} tries)") from None
                    back_off = min(_LONGEST_BACK_OFF, 0.5 * 2**attempt) * self._jitter.uniform(0.5, 1)
                    await asyncio.sleep(back_off if problem.wait is None else problem.wait)
                    attempt += 1

    async def close(self) -> None:
        await self._client.close()

    async def _try(self, request: Request, limited: bool = True) -> Reply:
        body = self._body(request)
        limit = body[self._limit_name] if limited else body.pop(self._limit_name)
        try:
            # The client's time-out is between bytes, and a server may trickle them for ever.
            async with asyncio.timeout(self._settings.timeout):
                answer = await self._client.post("/chat/completions", body=body, cast_to=object)
        except (TimeoutError, openai.APITimeoutError):
            raise _TryAgain(f"gave no answer in {self._settings.timeout:g} s") from None
        except openai.APIStatusError as error:
            if (
                "max_tokens" in body
                and "unsupported" in error.message.lower()
                and "max_tokens" in error.message
            ):
                self._limit_name = "max_completion_tokens"
                return await self._try(request)
            problem = await self._explain(error)
            # vLLM and others refuse a prompt that fits when the longest reply would not, and quote that
            # length. Asked with no limit, they use the room that is left, as a local model does.
            if limited and isinstance(problem, ContextOverflow) and re.search(rf"\b{limit}\b", error.message):
                return await self._try(request, limited=False)
            raise problem from None
        except (openai.APIError, ValueError) as error:
            raise _TryAgain(f"could not be reached or read: {error.__cause__ or error}") from None
        return self._read(answer, len(request.messages))

    def _body(self, request: Request) -> dict[str, Any]:
        settings = self._settings
        optional = {"tools": request.tools, "stop": [*settings.stop, *request.stop]}
        return {
            "model": self.name,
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
            message = Reply.of({**choice["message"], "role": "assistant"}, turn).message
            prompt, completion = (usage.get(name) for name in ("prompt_tokens", "completion_tokens"))
            prompt, completion = (None if count is None else int(count) for count in (prompt, completion))
        except (LookupError, TypeError, AttributeError, ValueError):
            raise _TryAgain(f"sent no chat completion: {self._strike(repr(answer)):.300}") from None
        self._answered = True
        if choice.get("finish_reason") in ("abort", "error"):  # the server's fault, so not to be scored
            raise _TryAgain(f"broke off its reply ({choice['finish_reason']})")
        if (limit := self._settings.context_length) and (prompt or 0) >= limit:
            raise ContextOverflow(f"{prompt} tokens do not fit a context of {limit}")
        return Reply(message, str(choice.get("finish_reason") or "stop"), prompt, completion)

    async def _explain(self, error: openai.APIStatusError) -> Exception:
        status, url = error.status_code, self._settings.base_url
        text = self._strike(error.message)[:1000]
        if status != 429 and _OVERFLOW.search(error.message):  # a short key may be a part of these words
            return ContextOverflow(text)
        if status in (408, 409, 429) or status >= 500:
            return _TryAgain(
                f"answered {status}: {text}", _retry_after(error.response.headers.get("retry-after"))
            )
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
        return EpisodeFailure("server", self._strike(f"The server at {self._settings.base_url} {problem}"))

    def _strike(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _readable(message: Message) -> Message:
    """Servers parse the tool calls of the history, and would refuse a model's own malformed one."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            whole = isinstance(json.loads(arguments), dict)
        except (TypeError, ValueError, RecursionError):
            whole = False
        function = {
            "name": name or "unknown",
            "arguments": arguments if whole else json.dumps({"raw": arguments}),
        }
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls}


def _retry_after(header: str | None) -> float | None:
    """Seconds to wait, from a number of seconds or a date."""
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        date = email.utils.parsedate_tz(header)
        if date is None:
            return None
        seconds = email.utils.mktime_tz(date) - time.time()
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0.0
