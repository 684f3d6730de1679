"""Episodes that another trainer steps through, from any thread or event loop.

Equal settings share one loaded environment. All live on one background loop until the process ends.
"""

import asyncio
import atexit
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from os import PathLike
from typing import Any, ParamSpec, TypeVar

from treegym.config.loader import load_env_settings
from treegym.config.schema import EnvSettings
from treegym.errors import EpisodeFailure, UserError
from treegym.models.base import Reply
from treegym.rollout.loaded_env import LoadedEnv, check_settings
from treegym.rollout.runner import EpisodeRunner
from treegym.runs.episodes import Episode, StopReason
from treegym.system.cache import episode_seed
from treegym_sdk import Message

_P = ParamSpec("_P")
_T = TypeVar("_T")
_CLOSING_SECONDS = 10


class _LoadedEnvs:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.episodes = itertools.count()
        self._open: list[LoadedEnv] = []
        self._opening = asyncio.Lock()
        self._stack = contextlib.AsyncExitStack()
        threading.Thread(target=self.loop.run_forever, name="treegym", daemon=True).start()
        atexit.register(self._close)

    async def get(self, settings: EnvSettings) -> LoadedEnv:
        async with self._opening:
            for loaded in self._open:
                if loaded.settings == settings:
                    return loaded
            loaded = LoadedEnv(settings)
            async with contextlib.AsyncExitStack() as stack:
                await loaded.open(stack)
                if not loaded.steppable:
                    raise UserError(
                        f"{loaded.name} runs its own agent, so another trainer cannot step through it. "
                        "Train on it with `treegym train`."
                    )
                self._stack.push_async_exit(stack.pop_all())
            self._open.append(loaded)
            return loaded

    def _close(self) -> None:
        # At exit no thread can start any more. Whatever is left then ends with its input.
        with contextlib.suppress(RuntimeError, TimeoutError):
            asyncio.run_coroutine_threadsafe(self._stack.aclose(), self.loop).result(_CLOSING_SECONDS)


_loaded_envs = functools.cache(_LoadedEnvs)
_first_use = threading.Lock()


def submit(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    """Run a coroutine on the background loop."""
    with _first_use:
        loop = _loaded_envs().loop
    return asyncio.run_coroutine_threadsafe(work, loop)


def _in_background(method: Callable[_P, Coroutine[Any, Any, _T]]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    async def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return await asyncio.wrap_future(submit(method(*arguments, **keywords)))

    return call


class Games:
    """An environment with the keys of a config's `[env]` table. It holds no process, so it can be pickled."""

    def __init__(self, env: str | PathLike[str], seed: int = 0, **settings: Any) -> None:
        self.settings, self.seed = load_env_settings(env, **settings), seed
        check_settings(self.settings)

    @_in_background
    async def task_ids(self, split: str) -> list[str]:
        loaded = await _loaded_envs().get(self.settings)
        return [task.id for task in await loaded.tasks(split)]

    @_in_background
    async def has_split(self, split: str) -> bool:
        return (await _loaded_envs().get(self.settings)).has_split(split)


class Game:
    """One episode. A fault raises `EpisodeFailure`, and leaves the episode without a reward."""

    def __init__(self, games: Games, task_id: str) -> None:
        self._games, self._task_id = games, task_id
        self._runner: EpisodeRunner

    @property
    def episode(self) -> Episode:
        return self._runner.episode

    @property
    def context(self) -> list[Message]:
        return self._runner.context

    @property
    def done(self) -> bool:
        return self._runner.done

    def added(self) -> list[Message]:
        """What followed the last reply, for a trainer that keeps an episode as one sequence."""
        episode = self.episode
        if len(self.context) < len(episode.messages):
            raise UserError(
                f"{episode.env} replaced the context, but this trainer keeps an episode as one sequence. "
                "Choose options that keep the history, or train with `treegym train`."
            )
        return episode.messages[episode.turns[-1].index + 1 :]

    @_in_background
    async def start(self) -> None:
        loaded = await _loaded_envs().get(self._games.settings)
        task = await loaded.task_by_id(self._task_id)
        seed = episode_seed(self._games.seed, task.id, next(_loaded_envs().episodes))
        self._runner = EpisodeRunner(loaded, task, seed)
        await self._advance(self._runner.start())

    @_in_background
    async def step(self, message: Message) -> None:
        await self._advance(self._runner.step(Reply.of(message, len(self.episode.turns))))

    @_in_background
    async def run_out(self) -> None:
        """End an episode that has no room for another reply. It scores no more than a wrong answer."""
        await self._advance(self._runner.finish(StopReason.CONTEXT))

    @_in_background
    async def close(self) -> None:
        if hasattr(self, "_runner"):  # a game may never have started
            await self._runner.close()

    async def _advance(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
            if self.done:
                await self._runner.close(wait=True)
        except EpisodeFailure as failure:
            self._runner.fail(failure)
            await self._runner.close()
            raise
