"""A run's figures say when they cannot be taken at face value."""

import json
import shutil

import pytest

from tests.support.envs import write_env
from tests.support.profiles import quick_profile
from tests.support.tiny import random_model
from tests.support.training import letters_env, read_rows
from treegym.profiling.display import show_profile


def test_the_report_names_the_step_at_which_the_code_changed(run, tmp_path):
    env, out = letters_env(tmp_path), tmp_path / "out"
    for steps in (1, 2):
        run(out, {"train.eval_every": 0}, envs=env, steps=steps)
    assert "code changed before" not in (out / "report.html").read_text()
    source = env / "treegym_letters" / "env.py"
    source.write_text(source.read_text().replace("share / 2", "share / 4"))
    run(out, {"train.eval_every": 0}, envs=env, steps=3)
    first, second, third = (row["code"] for row in read_rows(out / "metrics.jsonl"))
    assert first == second != third
    assert "code changed before step 3." in (out / "report.html").read_text()


NO_TESTS = """
from treegym_sdk import *

class Env(Environment):
    def tasks(self, split):
        return [{"id": split}]

    def reset(self, task, seed):
        return Observation([user({"train": "Go."}[task["id"]])])

    def step(self, message):
        return Step(reward=len(text_of(message)), terminated=True)
"""


def test_a_failed_evaluation_is_reported(run, tmp_path, capsys):
    run(tmp_path / "out", {"train.eval_rollouts": 1}, envs=write_env(tmp_path, "no-tests", NO_TESTS), steps=1)
    said = capsys.readouterr().err
    assert "1 of 1 episodes failed" in said and "KeyError: 'test'" in said
    assert "1 of 1 at step 1" in (tmp_path / "out/report.html").read_text()


@pytest.fixture
def off_tree(toy, tmp_path):
    """Bloom does not use transformers' attention interface, so it trains one sequence at a time."""
    folder = shutil.copytree(toy, tmp_path / "bloom")
    random_model("bloom", vocab_size=259).save_pretrained(folder)
    return str(folder)


def test_training_claims_no_saving_off_the_tree(run, off_tree, tmp_path, capsys):
    row = run(tmp_path / "out", {"train.eval_every": 0}, model=off_tree, steps=1)
    assert row["tree_tokens"] == row["raw_tokens"] > 0
    assert "tokens saved" not in capsys.readouterr().err
    assert not (tmp_path / "out/tree.json").exists()


def test_a_profile_claims_a_saving_only_on_the_tree(toy, off_tree, letters, tmp_path, capsys):
    def profile(model, out):
        return quick_profile(letters, model=model, limit=1, rollouts=2, max_tokens=2, out=tmp_path / out)

    assert profile(toy, "on")["tree"]["ratio_per_turn"] > 1
    assert json.loads((tmp_path / "on/profile.json").read_text())["model_on_tree"] is True
    for _ in range(2):  # a finished profile does not load the model again
        found = profile(off_tree, "off")
        assert (found["tree"], found["model_on_tree"]) == (None, False)
    show_profile(found, tmp_path)
    assert "fewer tokens" not in capsys.readouterr().out
