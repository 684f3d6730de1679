"""What the three adapters share, without any of their trainers."""

import asyncio

import pytest

from tests.support.envs import COUNTER, write_env
from treegym.adapters.games import Game, Games
from treegym.errors import EpisodeFailure
from treegym_sdk import assistant

BREAKS = """
Base = Env
class Env(Base):
    def step(self, message):
        assert message["content"] != "break"
        return super().step(message)
"""


def test_games_are_scored_run_out_or_fail_and_may_be_closed_at_any_time(tmp_path):
    games = Games(write_env(tmp_path, "breaks", COUNTER + BREAKS), runtime="inline")

    async def play():
        task_id = (await games.task_ids("train"))[0]
        won, cut, broken, unused = (Game(games, task_id) for _ in range(4))
        await asyncio.gather(won.start(), cut.start(), broken.start())
        while not won.done:
            await won.step(assistant(str(won.episode.task["number"])))
        await cut.run_out()
        with pytest.raises(EpisodeFailure):
            await broken.step(assistant("break"))
        await asyncio.gather(*(game.close() for game in (won, cut, broken, unused)))
        return [(game.done, game.episode.reward, game.episode.stop_reason) for game in (won, cut, broken)]

    assert asyncio.run(play()) == [(True, 3, "terminated"), (True, 0, "context"), (True, None, "failed")]
