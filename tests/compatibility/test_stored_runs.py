"""Runs and packages that the release 95d065e wrote go on under today's code.

They hold weights and paths, so they are not committed: the release is taken from git, and writes them afresh.
"""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import treegym
from tests.support import cli
from tests.support.envs import write_env
from tests.support.training import read_rows, saved_tensors, toy_model

pytestmark = pytest.mark.slow

RELEASE = "95d065e"
ROOT = Path(__file__).parents[2]

ENVIRONMENT = """
import os, signal, time
from treegym_sdk import *

class Env(Environment):
    def tasks(self, split):
        return [{"id": f"{split}-{n}", "number": n} for n in range(6)]

    def reset(self, task, seed):
        if os.environ.get("INTERRUPT_AT") == task["id"]:
            del os.environ["INTERRUPT_AT"]
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
        self.turn = 0
        return Observation([user(f"Task {task['number']}: write letters.")])

    def step(self, message):
        self.turn += 1
        letters = sum(letter.isascii() and letter.isalpha() for letter in text_of(message))
        return Step([user("More.")], letters / 8, terminated=self.turn == 2)
"""
CONFIG = """
[model]
name = "{model}"
max_tokens = 4
device = "cpu"
dtype = "float32"

[env]
name = "{env}"
runtime = "inline"

[train]
batch = 2
rollouts = 4
optimizer.learning_rate = 1e-3
"""
KINDS = {"full": {}, "lora": {"train.lora.rank": 2}}
PROFILE = {"config": "config.toml", "rollouts": 2, "settings": {"concurrency": 1}}

UNDER_THE_RELEASE = f"""
import os, sys, treegym, treegym.cli, treegym_trainer

assert all(module.__file__.startswith(sys.argv[1]) for module in (treegym, treegym_trainer))
for kind, settings in {KINDS}.items():
    treegym_trainer.train(config="config.toml", settings=settings, steps=2, out=kind)
    treegym_trainer.train(config="config.toml", settings=settings, steps=4, out=kind + "-unbroken")
os.environ["INTERRUPT_AT"] = "train-3"
try:
    treegym.profile(out="profile", **{PROFILE})
except KeyboardInterrupt:
    pass
sys.argv = ["treegym", "new", "sums"]
treegym.cli.main()
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's source, with its own entry points."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["sh", "-c", f"git archive {RELEASE}"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the commit {RELEASE} is not in this checkout: git fetch --unshallow")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    info = folder / "hub" / f"treegym-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: treegym\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
            for group, entries in project["entry-points"].items()
        )
    )
    return folder


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    model, env = toy_model(folder / "toy"), write_env(folder, "letters", ENVIRONMENT)
    (folder / "config.toml").write_text(CONFIG.format(model=model, env=env))
    path = os.pathsep.join(str(release / name) for name in ("hub", "sandboxes", "trainer"))
    result = subprocess.run(
        [sys.executable, "-c", UNDER_THE_RELEASE, release],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return folder


@pytest.fixture
def stored(written, monkeypatch):
    monkeypatch.chdir(written)
    return written


def distance(first, second):
    assert first.keys() == second.keys()
    return sum(float((first[name] - second[name]).square().sum()) for name in first) ** 0.5


def played(out):
    return [(row["task_id"], row["rollout"], row["seed"]) for row in read_rows(out / "episodes.jsonl")]


@pytest.mark.parametrize("kind", KINDS)
def test_training_resumes_and_ends_where_the_release_would_have(stored, kind):
    from treegym_trainer import train

    out, unbroken = stored / kind, stored / f"{kind}-unbroken"
    rows, halfway = read_rows(out / "metrics.jsonl"), saved_tensors(out / "model")
    halfway = {name: tensor.clone() for name, tensor in halfway.items()}
    train(config="config.toml", settings=KINDS[kind], steps=4, out=kind)

    assert read_rows(out / "metrics.jsonl")[:2] == rows
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == [1, 2, 3, 4]
    assert played(out) == played(unbroken)
    # Lost weights or optimiser moments would put it about as far off as the two steps take it.
    expected = saved_tensors(unbroken / "model")
    assert distance(saved_tensors(out / "model"), expected) < 0.02 * distance(halfway, expected)


def test_a_half_done_profile_resumes(stored):
    out = stored / "profile"
    before = read_rows(out / "episodes.jsonl")
    assert 0 < len(before) < 12
    result = treegym.profile(out="profile", **PROFILE)
    assert read_rows(out / "episodes.jsonl")[: len(before)] == before
    assert len(played(out)) == len(set(played(out))) == result["episodes"] == 12
    assert json.loads((out / "profile.json").read_text())["complete"]


def test_a_package_from_its_new_passes_check(stored):
    assert cli.treegym("check", stored / "sums").stdout.count("ok  ") >= 10
