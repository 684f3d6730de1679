"""A user's agent in place of the built-in loop. It runs here, and calls models through the proxy."""

import asyncio
import copy
import inspect
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any

from treegym.agents.calls import AgentCalls
from treegym.agents.episode import Runner, reset_result, step_result
from treegym.config.functions import find_function
from treegym.config.schema import EnvSettings
from treegym.errors import EpisodeFailure, RunError, UserError
from treegym.models.base import Reply
from treegym.runs.episodes import StopReason
from treegym_sdk.agent import Agent, is_async


class Workflow:
    def __init__(self, settings: EnvSettings) -> None:
        assert settings.workflow is not None
        self.function, self._settings = find_function("workflow", settings.workflow), settings
        signature = inspect.signature(self.function)
        self.drives_env = "env" in signature.parameters
        try:
            signature.bind(0, 0, 0, **{name: 0 for name in ("env", "seed") if name in signature.parameters})
        except TypeError:
            raise UserError(
                f"A workflow takes (task, model, roles), and perhaps `env` and `seed`, not {signature}."
            ) from None
        if self.drives_env and settings.name is None:
            raise UserError("This workflow takes `env`, so name the environment that it drives.")

    async def open(self, stack: AsyncExitStack) -> None:
        from treegym.agents.proxy import Proxy, listen

        self._proxy = Proxy()
        await stack.enter_async_context(self._proxy.serving(stack.enter_context(listen())))
        self._agent = Agent(is_async(self.function))
        stack.push_async_callback(self._agent.close)

    async def solve(self, runner: Runner, env: Runner | None = None) -> tuple[Any, StopReason | None]:
        """Run the agent, which may drive `env`. Returns its result, and the limit that it reached, if any."""
        # A driven environment has the turn limit, and counts steps instead of calls.
        calls = AgentCalls(runner, None if env else self._settings.max_turns)
        extras = {"seed": runner.episode.seed, "env": env and DrivenEnv(env, calls, self._agent.asynchronous)}
        key, task = self._proxy.connect(calls), copy.deepcopy(runner.episode.task)
        try:
            solving = self._agent.solve(self.function, task, self._proxy.base_url, key, calls.names, extras)
            return await calls.wait(solving, self._settings.step_timeout), calls.cut_short
        finally:
            del self._proxy.by_key[key]


class DrivenEnv:
    """The `env` of a workflow: Gymnasium's `reset` and `step`, awaitable if the workflow is async."""

    def __init__(self, env: Runner, calls: AgentCalls, asynchronous: bool) -> None:
        self._env, self._calls, self._asynchronous = env, calls, asynchronous
        self._loop = asyncio.get_running_loop()
        self._one_at_a_time = asyncio.Lock()

    def reset(self) -> Any:
        """The first observation and info. The episode has already begun, and cannot begin again."""
        return self._on_host(self._reset())

    def step(self, action: Any) -> Any:
        """Takes text, an assistant message, or the client's `choices[0].message`."""
        return self._on_host(self._step(action))

    async def _reset(self) -> Any:
        if self._env.episode.turns:
            raise RuntimeError("A workflow plays one episode: call env.reset() once, before the first step.")
        return reset_result(self._env)

    async def _step(self, action: Any) -> Any:
        calls, env = self._calls, self._env
        reply = Reply.of(action, len(env.episode.turns))
        with calls.busy():
            async with self._one_at_a_time:
                if env.done or calls.fault or calls.runner.done:
                    raise RuntimeError(
                        "The episode has ended: return when `terminated` or `truncated` is true."
                    )
                try:
                    await env.step(reply)
                except (EpisodeFailure, UserError, RunError) as fault:
                    calls.fault = fault
                    raise
        if turns := calls.runner.episode.turns:
            turns[-1].reward += env.episode.turns[-1].reward
        return step_result(env)

    def _on_host(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return asyncio.wrap_future(future) if self._asynchronous else future.result()
