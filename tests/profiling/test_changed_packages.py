"""A profile that is resumed after its environment has changed."""

import json

import pytest

from tests.support.envs import write_env
from tests.support.profiles import quick_profile, rows_of
from treegym.errors import UserError

PAYS = """
from treegym_sdk import *

class Env(Environment):
    def tasks(self, split):
        return [{"number": n} for n in range(4)]

    def task_warning(self, task):
        return "Nothing matches a negative number." if task["number"] < 0 else None

    def reset(self, task, seed):
        return Observation([user(f"Task {task['number']}")])

    def step(self, message):
        return Step(reward=self.options.get("pay", 1), terminated=True)
"""


def play(folder, manifest, **arguments):
    """Profile, or go on after dropping the last episode, and return the episodes."""
    path = folder / "out" / "episodes.jsonl"
    if path.exists():
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    env = write_env(folder, "pays", PAYS, manifest)
    quick_profile(env, model="idle", rollouts=1, out=path.parent, **arguments)
    return rows_of(path)


def test_an_option_keeps_the_default_that_the_run_began_with(tmp_path):
    play(tmp_path, "[options.pay]\ndefault = 2")
    for options in ({}, {}, {"pay": 2}):
        episodes = play(tmp_path, "[options.pay]\ndefault = 3", options=options)
        assert [episode["reward"] for episode in episodes] == [2] * 4
    with pytest.raises(UserError, match="pay was 2, now 4"):
        play(tmp_path, "[options.pay]\ndefault = 3", options={"pay": 4})


def test_a_chosen_value_may_become_the_default(tmp_path):
    play(tmp_path, "[options.pay]\ndefault = 2", options={"pay": 3})
    for _ in range(2):
        episodes = play(tmp_path, "[options.pay]\ndefault = 3", options={"pay": 3})
        assert [episode["reward"] for episode in episodes] == [3] * 4


def test_a_run_from_before_an_option_gets_its_old_default(tmp_path):
    play(tmp_path, "")
    episodes = play(tmp_path, "rules_version = 2\n[options.pay]\ndefault = 5\nold_default = 1")
    assert [(e["reward"], e["rules_version"]) for e in episodes] == [(1, 1), (1, 1), (1, 1), (1, 2)]
    assert json.loads((tmp_path / "out/profile.json").read_text())["environments"][0]["options"] == {"pay": 1}


def test_an_environment_warns_of_tasks_once(tmp_path, caplog):
    play(tmp_path, "", tasks=[{"number": n} for n in range(-7, 2)])
    [warning] = [record.message for record in caplog.records if "negative" in record.message]
    assert warning.endswith("and 2 more: Nothing matches a negative number.")
