"""Answers an agent's model calls for one episode. Every reply of the policy becomes a turn, used or not."""

import asyncio
import traceback
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from treegym.agents.chat_completions import ApiError, ChatCall, Response, completion, model_list, read_body
from treegym.agents.episode import Runner
from treegym.errors import EpisodeFailure, RunError, UserError, unknown
from treegym.models.base import ContextOverflow, Reply, Request, RequestRefused
from treegym.runs.episodes import StopReason
from treegym.runtimes.worker import WorkerLost
from treegym.system.cache import episode_seed

MAX_EPISODE_TOKENS = 8_000_000
_TICK_SECONDS = 0.5
_PATIENCE_SECONDS = 5


class AgentCalls:
    def __init__(self, runner: Runner, max_turns: int | None = None) -> None:
        assert runner.policy
        self.runner = runner
        self.names = (runner.policy.name, list(runner.roles))
        self.stored_tokens = 0
        self.idle_seconds = 0.0
        self.fault: Exception | None = None
        """A fault on our side. It decides the episode, even if the agent caught its error."""
        self.cut_short: StopReason | None = None
        self._max_turns, self._asked = max_turns, 0
        self._busy = 0
        self._calls: set[asyncio.Task[Reply]] = set()

    async def respond(self, path: str, body: str | bytes) -> Response:
        try:
            if path == "/v1/models":
                return model_list([self.names[0], *self.names[1]])
            if path != "/v1/chat/completions":
                raise ApiError(404, f"There is no route {path:.80}. Use /v1/chat/completions.")
            with self.busy():
                return await self._complete(read_body(ChatCall, body), len(body))
        except ApiError as error:
            return error.response

    @contextmanager
    def busy(self) -> Iterator[None]:
        """The agent is waiting for us, so it is neither hung nor gone."""
        self._busy, self.idle_seconds = self._busy + 1, 0.0
        self.runner.set_absent(False)
        try:
            yield
        finally:
            self._busy -= 1

    def tick(self, seconds: float) -> None:
        if not self._busy:
            self.idle_seconds += seconds
        # An agent may be waiting for another episode's, say for a lock, so the barrier cannot wait for ever.
        if self.idle_seconds > _PATIENCE_SECONDS:
            self.runner.set_absent(True)

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()
        self.runner.set_absent(False)

    async def wait(self, solving: Awaitable[Any], timeout: float) -> Any:
        """The agent's result, or None if it raised after reaching a limit: that is scored, not failed."""
        task = asyncio.ensure_future(solving)
        try:
            while not (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                self.tick(_TICK_SECONDS)
                if self.idle_seconds > timeout:
                    raise EpisodeFailure(
                        "workflow_hang", f"solve() made no call for {timeout:g} s (env.step_timeout)."
                    )
        finally:
            task.cancel()
            self.cancel()
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if isinstance(error, WorkerLost):
            raise error
        if self.fault:
            raise self.fault
        if error is None:
            return task.result()
        if self.cut_short:
            return None
        if isinstance(error, EpisodeFailure):
            raise error
        raise EpisodeFailure("workflow_error", "".join(traceback.format_exception(error))[-8000:].strip())

    async def _complete(self, call: ChatCall, size: int) -> Response:
        runner, request = self.runner, call.request()
        role = call.model if call.model in runner.roles else None
        if role is None:
            self._admit(call)
        replies = await self._sample(call, request, role)
        if role is None:
            if runner.done:
                raise ApiError(401, "The episode ended before the reply was ready.")
            if self.cut_short is StopReason.CONTEXT:  # the agent has shortened its context
                self.cut_short = None
            replies = [replace(reply, message=runner.add_call(request, reply)) for reply in replies]
            self.stored_tokens += sum(
                (r.prompt_tokens or size // 4) + (r.completion_tokens or 0) for r in replies
            )
        return completion(call, replies)

    def _admit(self, call: ChatCall) -> None:
        if call.model != self.names[0]:
            error = unknown("model", call.model[:200], [self.names[0], *self.names[1]])
            raise ApiError(404, str(error), "model", "model_not_found")
        if self.stored_tokens > MAX_EPISODE_TOKENS:
            self.cut_short = StopReason.CONTEXT
            raise ApiError(400, f"The episode has stored over {MAX_EPISODE_TOKENS:,} tokens. End it.")
        if self._max_turns and self._asked + call.n > self._max_turns:
            self.cut_short = StopReason.MAX_TURNS
            raise ApiError(
                400, f"The episode has used its {self._max_turns} turns. End it.", code="max_turns"
            )
        self._asked += call.n

    async def _sample(self, call: ChatCall, request: Request, role: str | None) -> list[Reply]:
        def ask(choice: int) -> "asyncio.Task[Reply]":
            # The rollout's number goes into a given seed, or all of a task's rollouts would be the same.
            seed = None if call.seed is None else episode_seed(call.seed, self.runner.episode.rollout, choice)
            asking = self.runner.ask_role(role, request) if role else self.runner.ask(request, seed)
            return asyncio.create_task(asking)

        tasks = [ask(choice) for choice in range(call.n)]
        self._calls.update(tasks)
        try:
            results = await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            self._calls.difference_update(tasks)
        for result in results:
            if isinstance(result, BaseException):
                raise self._explain(result)
        return [task.result() for task in tasks]

    def _explain(self, error: BaseException) -> BaseException:
        if isinstance(error, asyncio.CancelledError):
            return ApiError(401, "The episode ended before the reply was ready.")
        if isinstance(error, ContextOverflow):
            self.cut_short = StopReason.CONTEXT
            return ApiError(
                400, f"Past the model's context length: {error}", "messages", "context_length_exceeded"
            )
        if isinstance(error, RequestRefused):
            return ApiError(400, str(error), error.parameter, "unsupported_value")
        if not isinstance(error, Exception):
            return error
        self.fault = self.fault or error
        known = isinstance(error, EpisodeFailure | UserError | RunError)
        # Not a 5xx, which clients retry: the model has had its retries, and the episode is lost.
        return ApiError(424, str(error) if known else f"The model failed: {error!r}", code="model_failed")
