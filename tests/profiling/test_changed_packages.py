"""A profile that is resumed after its environment has changed."""

import json

import pytest

from tests.support.envs import write_env
from tests.support.profiles import quick_profile, rows_of
from treegym.config.functions import source_of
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


def test_figures_say_that_they_pool_two_versions_of_the_code(tmp_path):
    def profile():
        return json.loads((tmp_path / "out/profile.json").read_text())

    for _ in range(2):
        play(tmp_path, "")
    assert not any("code changed" in text for text in profile()["verdict"]["warnings"])
    for _ in range(2):  # it goes on saying so
        play(tmp_path, "rules_version = 2\n[options.pay]\ndefault = 0")
        versions = [(v["rules_version"], v["episodes"], v["mean_reward"]) for v in profile()["code_versions"]]
        assert versions == [(1, 3, 1), (2, 1, 0)]
        assert "3 with mean reward 1, then 1 with mean reward 0" in (tmp_path / "out/report.html").read_text()
        assert profile()["floor"]["mean_reward"] == 0


CELL = """
import functools
PAY, calls = 1, []

def grade(task):
    return PAY * 1.0

def solve(task, model, roles, bonus=0):
    calls.append(task)
    return (lambda: grade(task) + bonus + 0)()

class Agent:
    def __call__(self, task, model, roles):
        return solve(task, model, roles)

partial, agent = functools.partial(solve, bonus=0), Agent()
"""


def from_cell(source, name):
    namespace = {"__name__": "__main__"}
    exec(compile(source, f"<cell {len(source)}>", "exec"), namespace)
    return namespace[name]


@pytest.mark.parametrize("name", ["solve", "partial", "agent"])
def test_a_notebooks_function_is_known_by_what_it_runs(name):
    first = source_of(from_cell(CELL, name))
    assert source_of(from_cell("\n\n" + CELL + "calls.append(1)", name)) == first
    for old, new in (("+ 0", "+ 1"), ("* 1.0", "/ 1.0"), ("calls = 1", "calls = 2"), ("bonus=0", "bonus=1")):
        assert source_of(from_cell(CELL.replace(old, new), name)) != first


def test_a_profile_notices_an_edited_notebook_workflow(tmp_path):
    path = tmp_path / "episodes.jsonl"
    run = {"model": "unused@http://127.0.0.1:9/v1", "tasks": [{"n": 0}, {"n": 1}], "out": tmp_path}
    quick_profile(workflow=from_cell(CELL, "solve"), rollouts=1, **run)
    path.write_text(path.read_text().splitlines(keepends=True)[0])
    profile = quick_profile(workflow=from_cell(CELL.replace("+ 0", "- 1"), "solve"), rollouts=1, **run)
    assert "code changed" in profile["verdict"]["warnings"][0]
