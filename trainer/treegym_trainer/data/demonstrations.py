"""The supervised warm start: a profile's successful episodes, written as this model would have sampled them.

Only their places in the file are held in memory, so a profile of any size will do.
"""

import json
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treegym.errors import UserError
from treegym.trainer_api import (
    EPISODES,
    ContextOverflow,
    Episode,
    Trace,
    find_environment,
    read_episodes,
    read_run,
)
from treegym_trainer.algorithms.scoring import Group, Sample, sampled_tokens
from treegym_trainer.config import WarmStartSettings
from treegym_trainer.data.task_order import Pool, TaskOrder

if TYPE_CHECKING:
    from treegym_trainer.chat.template import Chat

logger = logging.getLogger(__name__)


def check_demonstrations(profile: Path) -> None:
    config = read_run(profile)["config"]
    if not any(episode.success and episode.turns for episode in read_episodes(profile / EPISODES)):
        raise UserError(
            f"{profile} holds no successful episode to imitate. Profile a stronger model, or --model oracle."
        )
    if config["profile"]["split"] == "test":
        logger.warning(f"{profile} is of the test split, so evaluation will see tasks that were imitated.")
    if config["model"]["name"] == "oracle":
        episodes = read_episodes(profile / EPISODES)
        secretive = {episode.env for episode in episodes if episode.info.get("oracle_reads_secret")}
        for env in config["envs"]:
            with suppress(UserError):  # the profile may come from a machine with other environments
                if env["name"] and (manifest := find_environment(env["name"]).manifest).oracle_reads_secret:
                    secretive.add(manifest.name)
        for name in sorted(secretive):
            logger.warning(
                f"the oracle of {name} reads a secret that the model cannot see, so imitating it "
                "teaches guessing. A profile of a stronger model is a better teacher."
            )


class Demonstrations:
    def __init__(self, settings: WarmStartSettings, chat: "Chat", seed: int) -> None:
        from treegym_trainer.chat.prompts import PromptCache, Prompts  # late: it imports jinja2

        self._path = Path(settings.profile).expanduser() / EPISODES
        self._size = settings.batch
        self._new_prompts = partial(Prompts, PromptCache(chat))
        places, offset = [], 0
        with self._path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n") and not line.isspace():
                    episode = Episode.from_record(json.loads(line), self._path)
                    if episode.success and episode.turns:
                        places.append((episode.env, episode.task_id, episode.rollout, offset))
                offset += len(line)
        # Sorted, because a profile writes episodes in the order that they happen to finish.
        self._order = TaskOrder([Pool([place[-1] for place in sorted(places)])], f"{seed}/warm")

    def batch(self, step: int) -> tuple[Group, list[Sample]]:
        episodes = [self._read(offset) for offset in self._order.take((step - 1) * self._size, self._size)]
        if not (tokens := sum(map(sampled_tokens, episodes))):
            raise UserError(f"No turn of {self._path} fits the model's context. Raise model.context_length.")
        return episodes, [Sample(trace, 1.0, 1 / tokens) for episode in episodes for trace in episode.traces]

    def _read(self, offset: int) -> Episode:
        with self._path.open("rb") as file:
            file.seek(offset)
            episode = Episode.from_record(json.loads(file.readline()), self._path)
        prompts = self._new_prompts()
        for turn in episode.turns:
            context, reply = episode.messages[turn.start : turn.index], episode.messages[turn.index]
            with suppress(ContextOverflow):
                prompt, completion = prompts.encode_turn(context, episode.tools, reply)
                episode.traces.append(Trace(prompt, completion, [0.0] * len(completion)))
        return episode
