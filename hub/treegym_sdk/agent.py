"""The threads that an agent's `solve` runs on, in the host and in a worker alike."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

from treegym_sdk.workflow import Endpoint, Result

_CLIENT_TIMEOUT = 24 * 3600  # the host has the time limits


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


class Agent:
    """Runs `solve` functions off the caller's event loop, which must stay free to answer their calls.

    Async ones share a loop of their own, and each plain one gets a thread.
    """

    def __init__(self, asynchronous: bool) -> None:
        self.asynchronous = asynchronous
        self._client: Any = None
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def client(self) -> Any:
        """One pool of connections serves every episode, since making a client is slow."""
        import openai

        with self._lock:
            if self._client is None:
                kind: Any = openai.AsyncOpenAI if self.asynchronous else openai.OpenAI
                pool: Any = openai.DefaultAsyncHttpxClient if self.asynchronous else openai.DefaultHttpxClient
                self._client = kind(
                    api_key="unset", timeout=_CLIENT_TIMEOUT, http_client=pool(trust_env=False)
                )
        return self._client

    async def solve(
        self,
        function: Callable[..., Any],
        task: dict[str, Any],
        base_url: str,
        key: str,
        names: tuple[str, list[str]],
        extras: Mapping[str, Any],
    ) -> dict[str, Any] | None:
        """`names` are the policy's and the roles'. Each of `extras` is passed if `function` names it."""
        model = Endpoint(base_url, key, names[0], self.client)
        roles = {name: Endpoint(base_url, key, name, self.client) for name in names[1]}
        wanted = {name: extras[name] for name in inspect.signature(function).parameters if name in extras}

        async def run() -> Any:
            try:
                if self.asynchronous:
                    return await function(task, model, roles, **wanted)
                return await in_thread(lambda: function(task, model, roles, **wanted))
            except SystemExit as error:  # it would stop the loop that every episode shares
                raise RuntimeError("solve() called exit()") from error

        return _as_fields(await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._loop)))

    async def close(self) -> None:
        async def stop() -> None:
            if self._client is not None and inspect.isawaitable(closing := self._client.close()):
                await closing
            self._loop.stop()

        self._loop.call_soon_threadsafe(self._loop.create_task, stop())
        await asyncio.to_thread(self._thread.join, 5)
        if not self._thread.is_alive():
            self._loop.close()


async def in_thread(work: Callable[[], Any]) -> Any:
    """Not an executor: those have few threads, and the interpreter waits for a hung one at exit."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except StopIteration as error:  # a future cannot carry this one
            future.set_exception(RuntimeError(f"solve() raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _as_fields(outcome: Any) -> dict[str, Any] | None:
    if outcome is None:
        return None
    if not isinstance(outcome, Mapping):
        outcome = {
            name: getattr(outcome, name) for name in Result.__annotations__ if hasattr(outcome, name)
        } or {"reward": outcome}
    fields = {name: outcome[name] for name in Result.__annotations__ if outcome.get(name) is not None}
    if "reward" not in fields:
        raise TypeError(f"solve() must return a number or a result with a reward, not {outcome!r:.80}")
    return fields
