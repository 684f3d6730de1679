"""Episodes that another trainer steps through, from any thread or event loop.

Equal settings share one arena in a process. All arenas live on one background loop until the process ends.
"""

import asyncio
import atexit
import contextlib
import functools
import itertools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from os import PathLike
from typing import Any, TypeVar

from treegym.config.loader import load_env_settings
from treegym.config.schema import EnvSettings
from treegym.errors import EpisodeFailure, UserError
from treegym.models.base import Reply, with_reasoning_apart
from treegym.rollout.loaded_env import LoadedEnv, check_settings
from treegym.rollout.recorder import Recorder, episode_seed
from treegym.rollout.session import Session
from treegym.runs.episodes import Episode, StopReason
from treegym_sdk import Message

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
                if not loaded.scripted:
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
    """Run a coroutine on the arenas' loop."""
    with _first_use:
        loop = _loaded_envs().loop
    return asyncio.run_coroutine_threadsafe(work, loop)


async def _there(work: Coroutine[Any, Any, _T]) -> _T:
    return await asyncio.wrap_future(submit(work))


class Games:
    """An environment with the keys of a config's `[env]` table. It holds no process, so it can be pickled."""

    def __init__(self, env: str | PathLike[str], seed: int = 0, **settings: Any) -> None:
        self.settings, self.seed = load_env_settings(env, **settings), seed
        check_settings(self.settings)

    async def task_ids(self, split: str) -> list[str]:
        async def ask() -> list[str]:
            loaded = await _loaded_envs().get(self.settings)
            return [task.id for task in await loaded.tasks(split)]

        return await _there(ask())

    async def has_split(self, split: str) -> bool:
        async def ask() -> bool:
            return (await _loaded_envs().get(self.settings)).has_split(split)

        return await _there(ask())


class Game:
    """One episode. A fault raises `EpisodeFailure`, and leaves the episode without a reward."""

    def __init__(self, games: Games, task_id: str) -> None:
        self._games, self._task_id = games, task_id
        self._session: Session | None = None
        self._recorder: Recorder

    @property
    def episode(self) -> Episode:
        return self._recorder.episode

    @property
    def context(self) -> list[Message]:
        return self._recorder.context

    @property
    def done(self) -> bool:
        return self._recorder.done

    def added(self) -> list[Message]:
        """What followed the last reply, for a trainer that keeps an episode as one sequence."""
        episode = self.episode
        if len(self.context) < len(episode.messages):
            raise UserError(
                f"{episode.env} replaced the context, but this trainer keeps an episode as one sequence. "
                "Choose options that keep the history, or train with `treegym train`."
            )
        return episode.messages[episode.turns[-1].index + 1 :]

    async def start(self) -> None:
        await _there(self._guarded(self._start()))

    async def step(self, message: Message) -> None:
        assert self._session
        await _there(self._guarded(self._session.step(Reply(with_reasoning_apart(message)))))

    async def run_out(self) -> None:
        """End an episode that has no room for another reply. It scores no more than a wrong answer."""
        assert self._session
        await _there(self._guarded(self._session.finish(StopReason.CONTEXT)))

    async def close(self) -> None:
        if self._session:
            await _there(self._close())

    async def _start(self) -> None:
        loaded = await _loaded_envs().get(self._games.settings)
        task = await loaded.task_by_id(self._task_id)
        seed = episode_seed(self._games.seed, task.id, next(_loaded_envs().episodes))
        self._recorder = Recorder(Episode(loaded.name, task.id, task.data, 0, seed), "model", loaded.roles)
        self._session = loaded.session(await loaded.pool.shared(), self._recorder)
        await self._session.reset()

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
            if self.done:
                await self._close(wait=True)
        except EpisodeFailure as failure:
            self._recorder.fail(failure)
            await self._close()
            raise

    async def _close(self, wait: bool = False) -> None:
        session, self._session = self._session, None
        if session:
            await session.close(wait)
