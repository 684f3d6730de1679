"""Playing an environment from its own tests."""

import treegym
from treegym.runs.episodes import read_episodes


def played(env, out, model="oracle", runtime="inline", **arguments):
    """The episodes of a profile with one rollout a task, in the order of their ids."""
    arguments = {"rollouts": 1, "settings": {"profile.baselines": False}} | arguments
    treegym.profile(env, model=model, runtime=runtime, out=out, **arguments)
    return sorted(
        read_episodes(out / "episodes.jsonl"), key=lambda episode: (episode.task_id, episode.rollout)
    )


def transcripts(episodes):
    return [(episode.task_id, episode.messages, episode.reward) for episode in episodes]


def say(env, reply):
    """Step, and return the last message's text, the reward and whether the episode ended."""
    observation, reward, terminated, truncated, _ = env.step(reply)
    return observation["messages"][-1]["content"], reward, terminated or truncated
