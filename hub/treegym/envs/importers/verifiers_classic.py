"""A verifiers package with `load_environment()`, played by its own rollout and scored by its own rubric."""

import functools
import importlib
import inspect
import json
from typing import Any

import verifiers as vf

from treegym_sdk import Endpoint, Environment, Host, OptionError, Result, Task, TaskError, system, user


@functools.cache
def _load(module: str, arguments: str) -> Any:
    load = importlib.import_module(module).load_environment
    try:
        inspect.signature(load).bind(**json.loads(arguments))
    except TypeError as error:
        raise OptionError(f"load_environment() {error}. Correct --option arguments.") from None
    return load(**json.loads(arguments))


class Bridge(Environment):
    def __init__(self, options: dict[str, Any], host: Host) -> None:
        super().__init__(options, host)
        self._env = _load(options["module"], json.dumps(options["arguments"]))

    def tasks(self, split: str) -> list[Task]:
        rows = self._env.get_eval_dataset() if split == "test" else self._env.get_dataset()
        return [
            {"id": f"{split}-{index}", "input": json.loads(json.dumps(row, default=str))}
            for index, row in enumerate(rows)
        ]

    def parse_task(self, row: Task) -> Task:
        prompt = row.get("prompt") or row.get("question")
        if not prompt:
            raise TaskError("a task needs a `prompt` or a `question`")
        if isinstance(prompt, str):
            instructions = self._env.system_prompt
            prompt = [system(instructions), user(prompt)] if instructions else [user(prompt)]
        known = {key: row[key] for key in ("answer", "info") if key in row}
        return {"input": {"example_id": 0, "prompt": prompt, **known}}

    async def solve(self, task: Task, model: Endpoint, roles: dict[str, Endpoint]) -> Result:
        client = vf.OpenAIChatCompletionsClient(model.client)
        output = await self._env.run_rollout(task["input"], client, model.name, {})
        error = output.get("error")
        # An empty reply is the policy's doing, and has been scored like any other.
        if error and error["error"] != "EmptyModelResponseError":
            raise RuntimeError(error["error_chain_repr"])
        return Result(float(output["reward"]), {name: float(n) for name, n in output["metrics"].items()})
