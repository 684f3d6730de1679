"""`treegym.make`: any environment as a `gymnasium.Env`."""

import asyncio
import contextlib
import string
import weakref
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from os import PathLike
from typing import Any, TypeVar

import gymnasium

from treegym.agents.episode import reset_result, step_result
from treegym.config.loader import load_env_settings
from treegym.config.schema import EnvSettings
from treegym.errors import UserError, unknown
from treegym.models.base import Reply
from treegym.rollout.loaded_env import LoadedEnv, check_settings
from treegym.rollout.runner import EpisodeRunner
from treegym.runtimes.worker import WorkerLost
from treegym.system.interrupts import run_blocking
from treegym.tasks.splits import Task
from treegym_sdk import Message, user

_T = TypeVar("_T")
Chat = dict[str, list[dict[str, Any]]]


def make(
    env: str | PathLike[str],
    *,
    runtime: str = "venv",
    options: Mapping[str, Any] | None = None,
    tasks: str | PathLike[str] | list[dict[str, Any]] | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    roles: Mapping[str, str | Mapping[str, Any] | Callable[..., Any]] | None = None,
    split: str = "train",
    sandbox: str = "auto",
) -> "ChatEnv":
    """Start an environment as a `gymnasium.Env`.

    Args:
        env: An environment's name or folder.
        runtime: Where its code runs: `venv`, `docker` or `inline`.
        options: The environment's options, which `treegym info ENV` lists.
        tasks: A task file, a hub data set or rows, in place of the built-in tasks.
        columns: Maps a task field to the column that holds it.
        encoding: The task file's encoding. By default it is detected.
        roles: Maps a role to a model's name, `NAME@URL`, a table of model settings or a function.
        split: Where `reset` draws its tasks from.
        sandbox: For model-written code: `auto`, `bwrap`, `docker`, or `unsafe` for none.

    Example:
        with treegym.make("frozenlake") as env:
            observation, info = env.reset(seed=0)
            observation, reward, terminated, truncated, info = env.step("Down")
    """
    given = {"runtime": runtime, "options": options, "tasks": tasks, "columns": columns, "roles": roles}
    settings = load_env_settings(env, sandbox=sandbox, encoding=encoding, **given)
    check_settings(settings)
    return ChatEnv(settings, split)


class ChatEnv(gymnasium.Env[Chat, str | Message]):
    """An observation is the whole context, `{"messages": [...], "tools": [...]}`; an action is a reply.

    A fault of the environment, its worker or a role raises `treegym.EpisodeFailure`. `reset` works after it.
    """

    def __init__(self, settings: EnvSettings, split: str) -> None:
        self.observation_space, self.action_space = _ChatSpace(), _ReplySpace()
        self._split = split
        self._runner: EpisodeRunner | None = None
        self._loaded = LoadedEnv(settings)
        self._loop, stack = asyncio.new_event_loop(), AsyncExitStack()
        self._close = weakref.finalize(self, _shut_down, self._loop, stack)
        try:
            self._run(self._loaded.open(stack))
            if not self._loaded.steppable:
                raise UserError(
                    f"{self._loaded.name} runs its own agent and has no step(). Profile it instead."
                )
        except BaseException:
            self.close()
            raise

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Chat, dict[str, Any]]:
        """Start `options["task"]`, `options["task_id"]`, or a task drawn from the split."""
        super().reset(seed=seed)
        episode_seed = int(self.np_random.integers(1 << 31)) if seed is None else seed
        return reset_result(self._run(self._reset(options or {}, episode_seed)))

    def step(self, action: str | Message) -> tuple[Chat, float, bool, bool, dict[str, Any]]:
        runner = self._runner
        if runner is None or runner.done:
            raise gymnasium.error.ResetNeeded("There is no episode in progress: call reset() first.")
        reply = Reply.of(action, len(runner.episode.turns))
        try:
            self._run(runner.step(reply))
        except BaseException:
            runner.done = True
            raise
        return step_result(runner)

    def close(self) -> None:
        self._close()

    async def _reset(self, options: dict[str, Any], seed: int) -> EpisodeRunner:
        task = await self._choose(options)
        if self._runner:
            await self._runner.close()
        for last_try in (False, True):  # the worker may have died unnoticed since the last call
            self._runner, runner = None, EpisodeRunner(self._loaded, task, seed)
            try:
                await runner.start()
                break
            except BaseException as error:
                await runner.close()
                if last_try or not isinstance(error, WorkerLost):
                    raise
        self._runner = runner
        return runner

    async def _choose(self, options: dict[str, Any]) -> Task:
        for name in options.keys() - {"task", "task_id"}:
            raise unknown("option", name, ["task", "task_id"], "for reset()")
        if len(options) > 1:
            raise UserError("reset() takes `task` or `task_id`, not both.")
        if "task" in options:
            return await self._loaded.task_from(options["task"])
        if "task_id" in options:
            return await self._loaded.task_by_id(str(options["task_id"]))
        tasks = await self._loaded.tasks(self._split)
        return tasks[self.np_random.integers(len(tasks))]

    def _run(self, work: Coroutine[Any, Any, _T]) -> _T:
        if self._loop.is_closed():
            work.close()
            raise gymnasium.error.ClosedEnvironmentError(
                "This environment is closed: call treegym.make() again."
            )
        return run_blocking(self._loop.run_until_complete, work)


def _shut_down(loop: asyncio.AbstractEventLoop, stack: AsyncExitStack) -> None:
    async def stop() -> None:
        await stack.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    # At exit no thread can start any more. Workers and containers then end with their input.
    with contextlib.suppress(RuntimeError):
        run_blocking(loop.run_until_complete, stop())
        loop.close()


class _ReplySpace(gymnasium.Space[str | Message]):
    """Any text, or an assistant message."""

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return "".join(self.np_random.choice(list(string.ascii_letters + " "), size=12))

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) or (isinstance(x, dict) and x.get("role", "assistant") == "assistant")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)


class _ChatSpace(gymnasium.Space[Chat]):
    def sample(self, mask: Any = None, probability: Any = None) -> Chat:
        return {"messages": [user(str(self.np_random.integers(1 << 31)))], "tools": []}

    def contains(self, x: Any) -> bool:
        return isinstance(x, dict) and all(isinstance(x.get(key), list) for key in ("messages", "tools"))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)
