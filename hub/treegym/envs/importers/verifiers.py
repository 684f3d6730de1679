"""A verifiers taskset, played and scored by verifiers' own `Env`, with the policy behind the relay.

Its defaults, a shell in a rented sandbox, give way to a plain chat with the task's tools, inside the worker.
"""

import json
import os
import sys
from contextlib import AsyncExitStack
from typing import Any
from uuid import uuid4

import verifiers.v1 as vf
from openai import AsyncOpenAI, DefaultAsyncHttpxClient, omit
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from treegym_sdk import Endpoint, Environment, Host, OptionError, Result, Task, TaskError, system, user

# verifiers finds a harness by a top-level module's name, and in that module's `__all__`.
__all__ = ["ChatHarness"]
_HARNESS = "treegym_chat"
sys.modules[_HARNESS] = sys.modules[__name__]
os.environ.setdefault("VF_RUN_ID", uuid4().hex)

_CONNECTIONS = DefaultAsyncHttpxClient(trust_env=False)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """As verifiers' `null` harness, which needs a download, and a new interpreter for every episode."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> Any:
        instructions, prompt = self.resolve_prompt(data)
        messages: list[Any] = [system(instructions)] if instructions else []
        messages += [user(prompt)] if isinstance(prompt, str) else map(message_to_wire, prompt or [])
        client = AsyncOpenAI(
            base_url=endpoint, api_key=secret, timeout=None, max_retries=0, http_client=_CONNECTIONS
        )
        async with AsyncExitStack() as stack:
            urls = {name: {"url": url} for name, url in mcp_urls.items()}
            tools, dispatch, servers = await connect_mcp({"mcpServers": urls}, stack)
            while True:
                try:
                    answer = await client.chat.completions.create(
                        model=ctx.model, messages=messages, tools=tools or omit
                    )
                except Exception as error:  # verifiers tells its own stops, which end a call too, from faults
                    return vf.ProgramResult(1, "", repr(error))
                reply = answer.choices[0].message.model_dump(exclude_none=True)
                messages.append(reply)
                if not reply.get("tool_calls"):
                    return vf.ProgramResult(0, "", "")
                for call in reply["tool_calls"]:
                    result = await _use(call["function"], dispatch, servers)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


async def _use(function: dict[str, str], dispatch: Any, servers: Any) -> Any:
    if function["name"] not in dispatch:
        return f"Error: there is no tool {function['name']!r}."
    try:
        arguments = json.loads(function["arguments"])
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        return "Error: the arguments are not a JSON object."
    return await call_mcp(servers, dispatch, function["name"], arguments)


def _configure(options: dict[str, Any]) -> Any:
    given, module = options["config"], options["module"]
    try:
        config = vf.resolve_env_config(given | {"taskset": {**given.get("taskset", {}), "id": module}})
    except ValueError as error:
        raise OptionError(f"verifiers refuses the option `config`: {error}") from None
    agents = {name: value for name, value in config if isinstance(value, vf.AgentConfig)}
    if len(agents) != 1:
        raise OptionError(f"it has the agents {', '.join(agents)}, and only one agent can be wrapped.")
    ((name, agent),) = agents.items()
    if isinstance(agent.runtime, vf.PrimeConfig):
        agent = agent.model_copy(update={"runtime": vf.SubprocessConfig()})
    if agent.harness is None and vf.default_harness_id(module) == "bash":
        agent = agent.model_copy(update={"harness": vf.HarnessConfig(id=_HARNESS)})
    config = config.model_copy(update={name: agent})
    harness = vf.load_harness(config.agent_harnesses()[name])
    if harness.EXECUTES_CODE and isinstance(agent.runtime, vf.SubprocessConfig) and not options["allow_code"]:
        raise OptionError(
            f"its harness {harness.config.id!r} would run the model's commands with no sandbox. Give its "
            "agent a container runtime in --option config, or pass --option allow_code=true."
        )
    return config


class Bridge(Environment):
    def __init__(self, options: dict[str, Any], host: Host) -> None:
        super().__init__(options, host)
        self._config = _configure(options)
        self._task_type = vf.task_type(options["module"])
        for name, info in self._task_type.data_type().model_fields.items():
            if info.exclude:  # it would be lost on the way to a worker, and verifiers' server refuses it too
                raise OptionError(f"its tasks' field {name!r} cannot be serialised. Remove its `exclude`.")

    def tasks(self, split: str) -> list[Task]:
        taskset = vf.load_taskset(self._config.taskset)
        return [
            {"id": str(index), "data": task.data.model_dump(mode="json", exclude_defaults=True)}
            for index, task in enumerate(
                taskset if taskset.bounded else taskset.take(self.options["max_tasks"])
            )
        ]

    def parse_task(self, row: Task) -> Task:
        data = {key: value for key, value in row.items() if key not in ("id", "split", "tags")}
        try:
            self._task_type.data_type().model_validate(data)
        except ValueError as error:
            raise TaskError(str(error)) from None
        return {"data": data}

    async def solve(self, task: Task, model: Endpoint, roles: dict[str, Endpoint]) -> Result:
        own = self._task_type(
            self._task_type.data_type().model_validate(task["data"]), self._config.taskset.task
        )
        # An `Env` keeps a client for each key until it stops serving, so each episode gets its own.
        env, variable = vf.load_environment(self._config), f"TREEGYM_API_KEY_{uuid4().hex}"
        context = vf.ModelContext(
            model.name, vf.EvalClientConfig(base_url=model.base_url, api_key_var=variable)
        )
        os.environ[variable] = model.api_key
        try:
            async with env.serving():
                episode = await env.run_episode(own, context)
        finally:
            del os.environ[variable]
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        trace = episode.traces[-1]
        return Result(
            trace.reward,
            {name: value for name, value in trace.metrics.items() if value is not None},
            {name: reward.value for name, reward in trace.rewards.items() if reward is not None},
        )
