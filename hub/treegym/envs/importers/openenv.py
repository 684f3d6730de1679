"""An OpenEnv environment, called as its server would call it, but with no server in between.

A task is the arguments of `reset`. A reply that is no action is told so, and never reaches the environment.
"""

import asyncio
import functools
import importlib
import inspect
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

from openenv.core import env_server
from pydantic_core import to_jsonable_python

from treegym_sdk import (
    Environment,
    Host,
    Message,
    Observation,
    OptionError,
    Step,
    Task,
    system,
    text_of,
    user,
)

_FIRST_TEST_SEED = 1 << 30
_ONE_THREAD = ThreadPoolExecutor(1)


@functools.cache
def _server(module: str) -> Any:
    """The app keeps its server, which knows the environment's factory, only in its routes' closures."""
    for route in importlib.import_module(module).app.routes:
        if inspect.isfunction(endpoint := getattr(route, "endpoint", None)):
            for value in inspect.getclosurevars(endpoint).nonlocals.values():
                if isinstance(value, env_server.HTTPEnvServer):
                    return value
    raise OptionError(f"{module}.app was not made by OpenEnv's create_app. Give another --option module.")


class Bridge(Environment):
    _playing: ClassVar[set["Bridge"]] = set()

    def __init__(self, options: dict[str, Any], host: Host) -> None:
        super().__init__(options, host)
        self._server = _server(options["module"])
        self._action = self._server.action_cls
        self._has_tools = issubclass(self._action, env_server.CallToolAction)
        fields = {name: info for name, info in self._action.model_fields.items() if name != "metadata"}
        needed = [name for name, info in fields.items() if info.is_required()] or list(fields)
        self._only_field = needed[0] if len(needed) == 1 else None
        self._takes_text = len(needed) == 1 and fields[needed[0]].annotation is str
        self._env: Any = None

    def tasks(self, split: str) -> list[Task]:
        first = _FIRST_TEST_SEED if split == "test" else 0
        return [{"id": f"{split}-{n}", "seed": first + n} for n in range(self.options[f"{split}_tasks"])]

    async def reset(self, task: Task, seed: int) -> Observation:
        alone = getattr(self._server, "_requires_single_thread_executor", False)
        self._thread = _ONE_THREAD if alone else ThreadPoolExecutor(1)
        env = self._env = await self._in_thread(self._server._env_factory)
        if self._playing and not (env.SUPPORTS_CONCURRENT_SESSIONS or self.options["overlap"]):
            raise OptionError(
                f"{type(env).__name__} does not declare SUPPORTS_CONCURRENT_SESSIONS. Pass --option "
                "overlap=true if its instances share nothing, and otherwise --set concurrency=1."
            )
        self._playing.add(self)
        arguments = {key: value for key, value in task.items() if key not in ("id", "split", "tags")}
        seen = await self._call("reset", **arguments | {"seed": int(task.get("seed", seed))})
        instructions = self.options["instructions"] or env.get_metadata().description
        tools = []
        if self._has_tools:
            for tool in (await self._call("step", env_server.ListToolsAction())).tools:
                function = {"name": tool.name, "description": tool.description}
                tools.append({"type": "function", "function": function | {"parameters": tool.input_schema}})
        elif not self._takes_text:
            schema = self._action.model_json_schema()
            schema["properties"].pop("metadata", None)
            instructions += f"\nReply with one action, as JSON of this schema:\n{json.dumps(schema)}"
        return Observation([system(instructions), user(_shown(seen))], tools)

    async def step(self, message: Message) -> Step:
        if self._has_tools:
            return await self._call_tools(message.get("tool_calls", []))
        try:
            action = self._read(text_of(message))
        except (ValueError, RecursionError) as error:
            return Step([user(f"That is not an action: {error}")], metrics={"invalid_actions": 1})
        seen = await self._call("step", action)
        return Step([user(_shown(seen))], float(seen.reward or 0), terminated=seen.done)

    async def close(self) -> None:
        self._playing.discard(self)
        if self._env is not None:
            await self._in_thread(self._env.close)
            if self._thread is not _ONE_THREAD:
                self._thread.shutdown(wait=False)

    def _read(self, text: str) -> Any:
        if self._only_field and (self._takes_text or "{" not in text):
            return self._action.model_validate({self._only_field: text.strip()})
        value, _ = json.JSONDecoder().raw_decode(text, max(0, text.find("{")))
        return self._action.model_validate(value)

    async def _call_tools(self, calls: list[dict[str, Any]]) -> Step:
        step = Step(terminated=not calls, metrics={"tool_errors": 0})
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            try:
                action = self._action(tool_name=name, arguments=json.loads(arguments))
            except (ValueError, RecursionError) as error:
                text, failed = f"The arguments are not a JSON object: {error}", True
            else:
                seen = await self._call("step", action)
                text, failed = _shown(seen), getattr(seen, "error", None) is not None
                step.reward += float(seen.reward or 0)
                step.terminated = seen.done
            step.metrics["tool_errors"] += failed
            step.messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": text})
            if step.terminated:
                break
        return step

    async def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        own = f"{name}_async"
        waits = getattr(type(self._env), own) is not getattr(env_server.Environment, own)
        method = getattr(self._env, own if waits else name)
        parameters = inspect.signature(method).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            keywords = {key: value for key, value in keywords.items() if key in parameters}
        call = functools.partial(method, *arguments, **keywords)
        return await (call() if waits else self._in_thread(call))

    async def _in_thread(self, call: Callable[[], Any]) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)


def _shown(observation: Any) -> str:
    """Metadata may hold what the model must not see, so it is shown only when there is nothing else."""
    fields = observation.model_dump(exclude={"reward", "done", "metadata"}, exclude_none=True)
    return json.dumps(to_jsonable_python(fields or observation.metadata, fallback=str), ensure_ascii=False)
