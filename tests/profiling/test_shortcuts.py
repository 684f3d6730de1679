import re

import pytest

from tests.support.envs import write_env
from tests.support.profiles import quick_profile
from tests.support.rollouts import Scripted
from treegym.profiling.display import show_profile

SUMS = """
from treegym_sdk import *

class Env(Environment):
    '''Any reply that holds the answer wins, so a list of numbers does.'''

    def tasks(self, split):
        return [{"number": n} for n in range(20)]

    def reset(self, task, seed):
        self.number = task["number"]
        return Observation([user(f"What is {self.number} + 1?")])

    def step(self, message):
        return Step(reward=float(str(self.number + 1) in text_of(message).split()), terminated=True)

    def oracle(self):
        return str(self.number + 1)
"""
DECLARED = """
    def shortcut_list(self):
        return " ".join(map(str, range(11)))

    def shortcut_echo(self):
        return str(self.number) if self.number < 4 else None
"""


def test_declared_shortcuts_are_played_where_they_apply(tmp_path):
    profile = quick_profile(write_env(tmp_path, "sums", SUMS + DECLARED), rollouts=1, out=tmp_path / "out")
    found = {row["name"]: (row["tasks"], row["failed"], row["success_rate"]) for row in profile["shortcuts"]}
    assert (found["list"], found["echo"]) == ((20, 0, 0.5), (4, 0, 0))
    assert profile["verdict"]["label"] == "gameable"
    assert "The shortcut `list` solves 10 of 20 tasks" in profile["verdict"]["text"]


@pytest.fixture
def profile_with(tmp_path, monkeypatch):
    """Profile a stand-in model that answers `reply(number, seed)`."""

    def run(source, reply):
        async def open_model(settings):
            return Scripted(lambda r: reply(int(re.search(r"\d+", r.messages[0]["content"])[0]), r.seed))

        monkeypatch.setattr("treegym.profiling.run.open_model", open_model)
        env = write_env(tmp_path, "sums", source)
        return quick_profile(env, model="unused@http://127.0.0.1:9/v1", rollouts=2, out=tmp_path / "out")

    return run


def test_one_reply_that_always_wins_is_found_among_honest_wins(profile_with, tmp_path, capsys):
    everything = " ".join(map(str, range(30)))
    profile = profile_with(SUMS, lambda n, seed: everything if n > 17 else str(n + seed % 2))
    [replay] = profile["shortcuts"]
    assert (replay["tasks"], replay["success_rate"], replay["replayed"]["player"]) == (19, 1, "policy")
    assert profile["verdict"]["label"] == "gameable"
    assert "does no better than a blind replay" in profile["verdict"]["text"]
    show_profile(profile, tmp_path)
    assert re.search(r"Shortcut replay +1.000, solves 100.0% of 19 tasks \(policy 0", capsys.readouterr().out)
    assert profile_with(SUMS, None)["shortcuts"] == [replay]  # resumed


def test_the_oracles_reply_is_replayed_when_the_model_never_wins(profile_with):
    fixed = SUMS.replace("str(self.number + 1)", "'sesame'")
    profile = profile_with(fixed, lambda n, seed: "no")
    assert (profile["verdict"]["label"], profile["shortcuts"][0]["replayed"]["player"]) == (
        "gameable",
        "oracle",
    )


@pytest.mark.parametrize(("skill", "no_better"), [(0, True), (20, False)])
def test_guessing_between_two_answers_is_not_gaming(profile_with, skill, no_better):
    parity = SUMS.replace("self.number + 1", "self.number % 2")
    verdict = profile_with(parity, lambda n, seed: str(n % 2 if n < skill else seed % 3))["verdict"]
    assert verdict["label"] != "gameable"
    assert ("does no better" in verdict["text"]) == no_better
