"""A tau2 domain, loaded once a process. Each episode gets tau2's own environment over a private fork."""

import contextlib
import importlib
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from tau2.data_model.tasks import InitializationData, InitialState, Task
from tau2.environment.environment import Environment
from tau2.environment.toolkit import ToolKitBase
from tau2.utils import get_dict_hash, update_pydantic_model_with_dict

from treegym_tau2_airline.database import changes, fork, reading

Guard = Callable[[Any, str, dict[str, Any]], None]
"""Sees (database, tool name, arguments) before each call, and raises `ValueError` to turn it down."""


class Domain:
    """`module` is laid out like `tau2.domains.airline.environment`: `get_environment` and `get_tasks`.

    `searches` names tools that scan a table and change nothing. They skip the copying, so name a tool only
    if that is certain.
    """

    def __init__(self, module: str, *, searches: Collection[str] = (), guard: Guard | None = None) -> None:
        self._module_name = module
        self._searches = frozenset(searches)
        self._guard = guard

    @cached_property
    def module(self) -> Any:
        return importlib.import_module(self._module_name)

    @cached_property
    def stock(self) -> Environment:
        """The environment as tau2 builds it. It holds the shared database, so no tool is ever run on it."""
        return self.module.get_environment()

    @cached_property
    def agent_tools(self) -> list[dict[str, Any]]:
        return [tool.openai_schema for tool in self.stock.get_tools()]

    @cached_property
    def user_tools(self) -> list[dict[str, Any]]:
        return [tool.openai_schema for tool in self.stock.get_user_tools()] if self.stock.user_tools else []

    def environment(self, task: Task) -> Environment:
        """A new environment in the task's initial state."""
        state = task.initial_state or InitialState()
        data = state.initialization_data or InitializationData()
        tools, user_tools = self.stock.tools, self.stock.user_tools
        databases = {"db": _private(tools.db, data.agent_data)}
        if user_tools and user_tools.db is not tools.db:
            databases["user_db"] = _private(user_tools.db, data.user_data)
        environment = self.module.get_environment(**databases)
        for toolkit in filter(None, (environment.tools, environment.user_tools)):
            self._adapt(toolkit)

        environment.set_state(None, state.initialization_actions, [])
        # Not through set_state, which raises if a result differs from the recorded one by a single
        # character, and error texts hold pydantic's version.
        for message in state.message_history or []:
            for call in getattr(message, "tool_calls", None) or []:
                environment.get_response(call)
        return environment

    def _adapt(self, toolkit: ToolKitBase) -> None:
        # On the instance, because `get_environment` picks the class; the evaluator's calls pass here too.
        use_tool, db = toolkit.use_tool, toolkit.db

        def use_guarded_tool(tool_name: str, **arguments: Any) -> Any:
            # tau2's calculator is `eval`, and 9**9**9 does not return.
            if tool_name == "calculate" and "**" in str(arguments.get("expression")):
                raise ValueError("Powers are not supported: use +, -, * and /")
            if self._guard:
                self._guard(db, tool_name, arguments)
            with reading(db) if tool_name in self._searches else contextlib.nullcontext():
                return use_tool(tool_name, **arguments)

        toolkit.use_tool = use_guarded_tool
        toolkit.get_db_hash = lambda: get_dict_hash(changes(db))


def _private(db: Any, update: dict[str, Any] | None) -> Any:
    return fork(db) if update is None else update_pydantic_model_with_dict(db, update)
