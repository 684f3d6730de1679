"""`treegym play`."""

import random

from treegym.cli.flags import EnvFlags
from treegym.errors import RunError, UserError


def play(
    env: str,
    /,
    *,
    split: str | None = None,
    task_id: str | None = None,
    seed: int = 0,
    flags: EnvFlags | None = None,
) -> None:
    """Play an episode yourself, seeing what a model would see.

    Parameters
    ----------
    env
        An environment's name or folder.
    split
        The split to draw a task from (default train).
    task_id
        Play this task, whichever split it is in.
    seed
        Draws the task, and seeds the episode.
    """
    from treegym.authoring.person import Left, Person
    from treegym.config.loader import load_env_settings
    from treegym.rollout.loaded_env import check_settings, open_env
    from treegym.rollout.loop import Job, play_job
    from treegym.system import interrupts

    if split and task_id:
        raise UserError("--task-id searches every split, so leave --split out.")
    if seed < 0:
        raise UserError("--seed must be at least 0.")
    settings = load_env_settings(env, **(flags or EnvFlags()).env_arguments())
    check_settings(settings)
    person = Person()

    async def run() -> None:
        async with open_env(settings) as loaded:
            if task_id is None:
                task = random.Random(seed).choice(await loaded.tasks(split or "train"))
            else:
                task = await loaded.task_by_id(task_id)
            # The task's id may give its answer away, so it is shown at the end.
            person.say(f"{loaded.name}, seed {seed}", "bold")
            episode = await play_job(Job(loaded, task, 0, seed), person)
        if episode.failure:
            raise RunError(f"The episode failed ({episode.failure}):\n{episode.failure_detail}")
        person.show_end(episode)

    try:
        interrupts.run(run())
    except Left:
        person.say("Left before the end.")
