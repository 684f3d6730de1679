"""What `check` learns of an environment's shortcuts: the declared ones, and a replay of the oracle's win."""

from collections.abc import Sequence
from dataclasses import dataclass

from treegym.models.scripted import NOT_APPLICABLE
from treegym.rollout.loaded_env import LoadedEnv
from treegym.rollout.loop import Job, play_job
from treegym.rollout.shortcuts import is_gameable, replay_best
from treegym.runs.episodes import Episode
from treegym.system.cache import episode_seed
from treegym.tasks.splits import Task


@dataclass(frozen=True)
class Score:
    name: str
    wins: int
    tasks: int
    gameable: bool
    error: str | None
    """The first exception in a declared shortcut's episodes. The check `junk` covers odd replies."""


async def try_shortcuts(loaded: LoadedEnv, tasks: Sequence[Task], seed: int) -> list[Score]:
    jobs = [Job(loaded, task, 0, episode_seed(seed, task.id), scripted_roles=True) for task in tasks]
    scores = []
    for policy in loaded.shortcuts:
        episodes = [await play_job(job, policy) for job in jobs]
        scores.append(_score(f"{policy.name}()", episodes, replayed=False))
    if found := await replay_best(jobs, [], concurrency=1):
        win, episodes = found
        scores.append(_score(f"a blind replay of the oracle's replies to {win.task_id!r}", episodes, True))
    return scores


def _score(name: str, episodes: Sequence[Episode], replayed: bool) -> Score:
    wins, tasks = sum(bool(e.success) for e in episodes), sum(not e.failure for e in episodes)
    errors = (
        f"on task {e.task_id!r}:\n{e.failure_detail}"
        for e in episodes
        if e.failure not in (None, NOT_APPLICABLE) and not replayed
    )
    return Score(name, wins, tasks, is_gameable(wins, tasks, replayed), next(errors, None))
