"""tau2's tasks as treegym's: checked against the domain, tagged, and known by a digest of their content."""

import hashlib
import json
from functools import cache
from typing import Any

from pydantic import ValidationError
from tau2.data_model.tasks import RewardType
from tau2.data_model.tasks import Task as Tau2Task
from tau2.environment.toolkit import ToolKitBase, ToolType

from treegym_sdk import Task, TaskError
from treegym_tau2_airline.domain import Domain
from treegym_tau2_airline.history import earlier_messages


def as_row(task: Tau2Task, domain: Domain) -> Task:
    writes = sum(
        _toolkit(domain, action.requestor).tool_type(action.name) == ToolType.WRITE
        for action in task.evaluation_criteria.actions or []
    )
    row = task.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return row | {"tags": {"writes": str(writes) if writes < 3 else "3+"}}


def read_row(row: Task, domain: Domain) -> Tau2Task:
    """Raises `TaskError` for a task that tau2 would crash on, or would grade without testing anything."""
    try:
        task = Tau2Task.model_validate(row | {"id": str(row.get("id", ""))})
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise TaskError(f"not a tau2 task: {where}: {first['msg']}", str(first["loc"][0])) from None

    criteria = task.evaluation_criteria
    if criteria is None or not criteria.reward_basis:
        raise TaskError("every episode would win: give the task a reward basis", "evaluation_criteria")
    if set(criteria.reward_basis) == {RewardType.NL_ASSERTION} and not criteria.nl_assertions:
        message = "every episode would win: give the judge model some `nl_assertions`, or add a reward basis"
        raise TaskError(message, "evaluation_criteria")
    # tau2 skips a gold action that fails, so on another domain's task doing nothing would win.
    used = [(action.requestor, action.name) for action in criteria.actions or []]
    used += [(check.env_type, check.func_name) for check in criteria.env_assertions or []]
    for side, name in used:
        if not hasattr(_toolkit(domain, side), name):
            message = f"the {domain.stock.domain_name} domain has no {side} tool {name!r:.80}"
            raise TaskError(f"{message}: use a task file of this domain", "evaluation_criteria")

    history = earlier_messages(task)
    if any(message.role == "system" for message in history) or (history and not _can_resume(history[-1])):
        message = "`message_history` must hold no system message, and end with text or an agent's tool result"
        raise TaskError(message, "initial_state")
    if task.initial_state:
        try:
            domain.environment(task)
        except Exception as error:  # set-up runs the domain's own code
            raise TaskError(f"the set-up failed: {error}", "initial_state") from None
    return task


def digest(task: Tau2Task) -> str:
    """Covers all that decides how the task plays and is graded."""
    parts = {"user_scenario", "initial_state", "evaluation_criteria"}
    content = task.model_dump(mode="json", include=parts, exclude_unset=True, exclude_none=True)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


@cache
def packaged_digests(domain: Domain) -> frozenset[str]:
    return frozenset(map(digest, domain.module.get_tasks(None)))


def _toolkit(domain: Domain, side: str) -> ToolKitBase:
    return domain.stock.user_tools if side == "user" else domain.stock.tools


def _can_resume(last: Any) -> bool:
    return last.requestor == "assistant" if last.role == "tool" else not last.tool_calls
