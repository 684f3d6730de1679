import json
import random
import statistics

import pytest
from pytest import approx

import treegym
from tests.support import cli
from tests.support.profiles import COINS, coins_env, quick_profile, rows_of
from treegym.profiling import run
from treegym.profiling.display import show_profile


@pytest.fixture
def coins(tmp_path):
    return coins_env(tmp_path)


def test_figures_follow_from_the_seeds(coins, tmp_path):
    out = tmp_path / "out"
    profile = quick_profile(coins, out=out, rollouts=8, split="test", limit=5)
    episodes = rows_of(out / "episodes.jsonl")
    wins = [random.Random(episode["seed"]).random() < episode["task"]["p"] for episode in episodes]

    assert profile == json.loads((out / "profile.json").read_text())
    assert (profile["episodes"], len(episodes), profile["failed"], profile["complete"]) == (40, 40, 0, True)
    assert profile["mean_reward"] == approx(statistics.fmean(wins))
    assert profile["signal_fraction"] == 2 / 5 and profile["seconds"] > 0
    assert (profile["behaviour"]["tool_calls"], profile["behaviour"]["tool_errors"]) == (40, 16)
    assert profile["behaviour"]["mean_turns"] == 2
    assert [(tag["value"], tag["tasks"], tag["signal_fraction"]) for tag in profile["tags"]] == [
        ("0.0", 2, 0),
        ("0.5", 2, 1),
        ("1.0", 1, 0),
    ]
    assert [(row["task_id"], row["outcome"]) for row in rows_of(out / "tasks.jsonl")] == [
        (f"test-{n}", outcome) for n, outcome in enumerate(["never", "mixed", "always", "never", "mixed"])
    ]


def test_the_seed_decides_the_episodes(coins, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        quick_profile(coins, out=tmp_path / name, seed=seed)
    a, b, c = ({episode["seed"] for episode in rows_of(tmp_path / name / "episodes.jsonl")} for name in "abc")
    assert a == b and len(a) == 24 and not a & c


def test_names_the_tasks_where_idle_wins_or_the_oracle_loses(coins, tmp_path, capsys):
    tasks = [
        {"id": "[bold]free\x1b[2J", "name": "a", "p": 1, "free": True},
        {"id": "fair", "name": "b", "p": 1},
        {"id": "rigged", "name": "c", "p": 0},
    ]
    profile = quick_profile(coins, out=tmp_path / "out", tasks=tasks)
    assert (profile["floor"]["wins"], profile["ceiling"]["losses"]) == ([tasks[0]["id"]], ["rigged"])
    assert (profile["floor"]["mean_reward"], profile["ceiling"]["mean_reward"]) == approx((1 / 3, 2 / 3))
    assert profile["verdict"]["label"] == "gameable"
    show_profile(profile, tmp_path)
    shown = capsys.readouterr().out
    assert "Doing nothing wins on 1 of 3 tasks: [bold]free\\x1b[2J." in shown
    assert "The oracle loses on 1 of 3 tasks: rigged." in shown


def test_baselines_can_be_left_out_and_added_later(coins, tmp_path):
    without = quick_profile(coins, out=tmp_path / "out", settings={"profile.baselines": False})
    assert without["floor"] is None and without["ceiling"] is None
    assert quick_profile(coins, out=tmp_path / "out")["floor"]["tasks"] == 6


def test_baselines_call_no_role(tmp_path):
    ask = 'if "judge" in self.host.roles:\n            await self.host.chat("judge", [user("Fair?")])'
    source = COINS.replace('await asyncio.sleep(self.options["seconds"])', ask)
    env, calls = coins_env(tmp_path, "judged", source, "[roles.judge]"), []
    roles = {"judge": lambda messages: calls.append(messages) or "yes"}
    profile = quick_profile(env, out=tmp_path / "out", rollouts=1, roles=roles)
    assert len(calls) == 6 * 2
    assert profile["floor"]["tasks"] == profile["ceiling"]["tasks"] == 6
    assert {row["spender"]: row["calls"] for row in profile["cost"]}["role:judge"] == 12


def test_a_broken_idle_policy_does_not_fail_the_run(tmp_path):
    env = coins_env(
        tmp_path, "restless", COINS + "\n    def idle(self):\n        raise KeyError('no rest')\n"
    )
    profile = quick_profile(env, out=tmp_path / "out", options={"tasks": 60}, rollouts=1)
    assert (profile["episodes"], profile["failed"], profile["complete"]) == (60, 0, True)
    assert profile["floor"]["mean_reward"] is None and profile["ceiling"]["tasks"] == 60
    assert "no rest" in (tmp_path / "out" / "baselines.jsonl").read_text()


def test_several_environments_give_one_table_and_pooled_figures(coins, tmp_path, capsys):
    profile = quick_profile([coins, "frozenlake"], out=tmp_path / "out", limit=3, rollouts=2)
    first, second = profile["environments"]
    assert (first["name"], second["name"], second["mean_reward"]) == ("coins", "frozenlake", 1)
    assert (profile["episodes"], profile["failed"]) == (12, 0)
    assert profile["mean_reward"] == approx((first["mean_reward"] + 1) / 2)
    assert profile["signal_fraction"] == approx(first["signal_fraction"] / 2)
    assert "coins/train-0" in profile["ceiling"]["losses"]
    show_profile(profile, tmp_path)
    lines = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["coins", "6", "0"] in lines and ["frozenlake", "6", "0"] in lines


def test_json_goes_to_stdout_alone(coins, tmp_path):
    out = tmp_path / "out"
    command = ["profile", coins, "--model", "oracle", "--runtime", "inline", "--out", out, "--json"]
    cli.treegym(*command, "--split", "test", "--limit", 2, "--rollouts", 3)
    resumed = cli.treegym(*command, "--split", "test", "--limit", 2, "--rollouts", 3)
    assert json.loads(resumed.stdout) == json.loads((out / "profile.json").read_text())
    assert "6 of 6 episodes" in resumed.stderr
    assert "profile.limit was 2" in cli.treegym(*command, "--split", "test", "--rollouts", 3, expect=2).stderr


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"split": "tset"}, "'test'"), ({"rollouts": 0}, "rollouts"), ({"options": {"task": 1}}, "'tasks'")],
)
def test_wrong_input_writes_nothing_and_loads_no_model(coins, tmp_path, monkeypatch, wrong, message):
    monkeypatch.setattr(run, "open_model", None)
    with pytest.raises(treegym.UserError, match=message):
        quick_profile(coins, out=tmp_path / "out", model="m", base_url="http://127.0.0.1:1/v1", **wrong)
    assert not (tmp_path / "out").exists()


def test_an_environment_without_an_oracle(tmp_path):
    env = coins_env(tmp_path, "blind", COINS.replace("def oracle", "def unused"))
    with pytest.raises(treegym.UserError, match="no oracle"):
        quick_profile(env, out=tmp_path / "out")
    assert quick_profile(env, out=tmp_path / "out", model="idle")["ceiling"] is None


def test_the_users_own_task_file_is_not_overwritten(coins, tmp_path):
    (path := tmp_path / "tasks.jsonl").write_text(text := '{"name": "a", "p": 1}\n')
    with pytest.raises(treegym.UserError, match="would overwrite"):
        quick_profile(coins, out=tmp_path, tasks=path)
    assert path.read_text() == text


@pytest.mark.slow
def test_tau2_airline_warns_that_doing_nothing_wins(tmp_path):
    shown = cli.treegym(
        "profile", "tau2-airline", "--model", "idle", "--rollouts", 1, "--out", tmp_path
    ).stdout
    wins = json.loads((tmp_path / "profile.json").read_text())["floor"]["wins"]
    assert set(wins) == {row["task_id"] for row in rows_of(tmp_path / "episodes.jsonl") if row["reward"] == 1}
    assert wins and "Gameable" in shown
    assert f"Doing nothing wins on {len(wins)} of " in shown and ", ".join(wins) in shown
