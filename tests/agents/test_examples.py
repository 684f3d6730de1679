"""Each example agent, on its real framework, with a stand-in model that repeats the oracle's replies."""

from pathlib import Path

import pytest

from tests.support.rollouts import Scripted, play_all

EXAMPLES = Path(__file__).parents[2] / "examples"


def replaying(episode):
    replies = iter([episode.messages[turn.index] for turn in episode.turns])
    return Scripted(lambda request: next(replies))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "built_in"),
    [("frozenlake-agentscope", "frozenlake"), ("twenty-questions-agents", "twenty-questions")],
)
def test_a_frameworks_agent_wins_from_inside_its_own_runtime(example, built_in):
    (oracle,) = play_all(built_in, limit=1)
    (episode,) = play_all(EXAMPLES / example, replaying(oracle), limit=1)
    assert episode.reward == 1, episode.failure_detail
    assert [turn.start for turn in episode.turns] == [0] * len(oracle.turns)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["tau2-library", "retool"])
def test_the_plain_client_agent_drives_an_environment_with_tools(env):
    (oracle,) = play_all(env, limit=1)
    (episode,) = play_all(env, replaying(oracle), limit=1, workflow=f"{EXAMPLES}/tool_agent.py:solve")
    assert episode.reward == 1, episode.failure_detail
    assert episode.components == oracle.components
    assert any(message["role"] == "tool" for message in episode.messages)
