"""A user's agent in place of the built-in loop. It runs here, and calls models through the proxy."""

import asyncio
import copy
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from treegym.agents.calls import AgentCalls
from treegym.config.schema import EnvSettings
from treegym.errors import EpisodeFailure, RunError, UserError, unknown
from treegym.models.base import Reply
from treegym.rollout.recorder import Recorder
from treegym.rollout.session import Session
from treegym.runs.episodes import StopReason
from treegym_sdk.agent import Agent, is_async
from treegym_sdk.manifest import Reward


def load_workflow(settings: EnvSettings) -> Callable[..., Any]:
    """The function that `settings.workflow` is or names, checked against how it will be called."""
    function = _load(settings.workflow) if isinstance(settings.workflow, str) else settings.workflow
    assert function is not None
    signature = inspect.signature(function)
    try:
        signature.bind(0, 0, 0, **{name: 0 for name in ("env", "seed") if name in signature.parameters})
    except TypeError:
        raise UserError(
            f"A workflow takes (task, model, roles), and perhaps `env` and `seed`, not {signature}."
        ) from None
    if settings.name is None and signature.parameters.get("env") is not None:
        raise UserError("This workflow takes `env`, so name the environment that it drives.")
    return function


def _load(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(f"Cannot read the workflow {reference!r}. Write it as FILE.py:FUNCTION.")
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"There is no workflow file {source}. Check the path.")
    try:
        module = (
            _import_file(Path(source).resolve())
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    except Exception as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(source)
        ]
        where = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(
            f"Cannot import the workflow {source}{where}: {type(error).__name__}: {error}"
        ) from error
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise unknown("function", name, functions, f"in {source}")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    name = f"_workflow_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the files beside it
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class Workflow:
    def __init__(self, settings: EnvSettings, scale: Reward) -> None:
        self.function = load_workflow(settings)
        self.drives_env = "env" in inspect.signature(self.function).parameters
        self._settings, self._scale = settings, scale
        self.source = ""
        """The text of the function's file, if it has one."""
        with suppress(OSError, TypeError):
            self.source = Path(inspect.getfile(inspect.unwrap(self.function))).read_text(errors="replace")

    async def open(self, stack: AsyncExitStack) -> None:
        from treegym.agents.proxy import Proxy, listen

        self._proxy = Proxy()
        await stack.enter_async_context(self._proxy.serving(stack.enter_context(listen())))
        self._agent = Agent(is_async(self.function))
        stack.push_async_callback(self._agent.close)

    async def play(self, recorder: Recorder, session: Session | None = None) -> None:
        """With a `session`, the agent drives that environment, which has a recorder of its own."""
        episode = recorder.episode
        # An environment that the agent drives has the turn limit, and counts steps instead of calls.
        calls = AgentCalls(recorder, None if session else self._settings.max_turns)
        extras: dict[str, Any] = {"seed": episode.seed}
        if session:
            await session.reset()
            extras["env"] = DrivenEnv(session, calls, self._agent.asynchronous)
        key, task = self._proxy.connect(calls), copy.deepcopy(episode.task)
        try:
            solving = self._agent.solve(self.function, task, self._proxy.base_url, key, calls.names, extras)
            outcome = await calls.wait(solving, self._settings.step_timeout)
        finally:
            del self._proxy.by_key[key]
        if session:
            if not session.recorder.done:
                await session.finish(calls.cut_short or StopReason.MAX_TURNS)
            recorder.adopt_score(session.recorder.episode)
        if not session or (outcome and outcome != {"reward": episode.reward}):
            calls.finish(outcome, self._scale)


class DrivenEnv:
    """The `env` of a workflow: Gymnasium's `reset` and `step`, awaitable if the workflow is async."""

    def __init__(self, session: Session, calls: AgentCalls, asynchronous: bool) -> None:
        self._session, self._calls, self._asynchronous = session, calls, asynchronous
        self._loop = asyncio.get_running_loop()
        self._one_at_a_time = asyncio.Lock()

    def reset(self) -> Any:
        """The first observation and info. The episode has already begun, and cannot begin again."""
        return self._on_host(self._reset())

    def step(self, action: Any) -> Any:
        """Takes text, an assistant message, or the client's `choices[0].message`."""
        return self._on_host(self._step(action))

    async def _reset(self) -> Any:
        if self._session.recorder.episode.turns:
            raise RuntimeError("A workflow plays one episode: call env.reset() once, before the first step.")
        return self._session.recorder.observe()

    async def _step(self, action: Any) -> Any:
        calls, session = self._calls, self._session
        reply = Reply.of(action, len(session.recorder.episode.turns))
        with calls.busy():
            async with self._one_at_a_time:
                if session.recorder.done or calls.fault:
                    raise RuntimeError(
                        "The episode has ended: return when `terminated` or `truncated` is true."
                    )
                try:
                    await session.step(reply)
                except (EpisodeFailure, UserError, RunError) as fault:
                    calls.fault = fault
                    raise
        if turns := calls.recorder.episode.turns:
            turns[-1].reward += session.recorder.episode.turns[-1].reward
        return session.recorder.last_step()

    def _on_host(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return asyncio.wrap_future(future) if self._asynchronous else future.result()
