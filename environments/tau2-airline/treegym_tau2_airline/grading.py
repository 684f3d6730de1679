"""Grades an episode with tau2's evaluators. The reward is the product of the components."""

from typing import Any

from tau2.data_model.message import AssistantMessage, ToolCall
from tau2.data_model.tasks import RewardType, Task
from tau2.environment.environment import Environment
from tau2.evaluator.evaluator_action import ActionEvaluator
from tau2.evaluator.evaluator_communicate import CommunicateEvaluator
from tau2.evaluator.evaluator_env import EnvironmentEvaluator

from treegym_tau2_airline.history import earlier_messages

COMPONENTS = {
    RewardType.DB: "database",
    RewardType.ENV_ASSERTION: "assertions",
    RewardType.ACTION: "actions",
    RewardType.COMMUNICATE: "communication",
    RewardType.NL_ASSERTION: "nl_assertions",
}


class _AlreadySet:
    """An environment whose state the evaluator leaves alone.

    The evaluator would rebuild the episode by replaying it, and raise if any result came out differently.
    """

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def set_state(self, **_: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._environment, name)


def grade(
    task: Task, played: Environment, fresh: Environment, said: list[str], calls: list[ToolCall]
) -> dict[str, float]:
    """A score of 1 or 0 for each part of the task's reward basis. The gold actions run on `fresh`.

    A part with nothing to check scores 1, as in tau2. So do `nl_assertions`, until a judge has read them.
    """
    # No evaluator needs the order, so the clock times by which tau2 sorts messages play no part.
    trajectory = [
        *earlier_messages(task),
        *(AssistantMessage(role="assistant", content=text) for text in said),
        AssistantMessage(role="assistant", tool_calls=calls),
    ]
    environments = iter([_AlreadySet(played), _AlreadySet(fresh)])
    verdicts = [
        EnvironmentEvaluator.calculate_reward(lambda solo_mode=False: next(environments), task, []),
        CommunicateEvaluator.calculate_reward(task, trajectory),
    ]
    basis = task.evaluation_criteria.reward_basis
    if RewardType.ACTION in basis:
        verdicts.append(ActionEvaluator.calculate_reward(_with_arguments_required(task), trajectory))
    scores = {kind: score for verdict in verdicts for kind, score in (verdict.reward_breakdown or {}).items()}
    return {COMPONENTS[kind]: float(scores.get(kind, 1.0)) for kind in basis}


def _with_arguments_required(task: Task) -> Task:
    # Without `compare_args`, tau2 compares only the arguments that the call has, so an empty call matches.
    task = task.model_copy(deep=True)
    actions = task.evaluation_criteria.actions or []
    actions += [
        action.model_copy(update={"compare_args": list(action.arguments)})
        for action in actions
        if action.compare_args is None
    ]
    return task
