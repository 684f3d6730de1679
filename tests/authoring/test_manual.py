"""The commands and code of the authoring pages, run as they are written there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import treegym
from tests.support.envs import write_env

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


def run_commands(page, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "-euxo", "pipefail", "-c", "".join(blocks(page, "sh"))]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def mean_reward(folder):
    return json.loads((folder / "profile.json").read_text())["mean_reward"]


def test_the_example_environment_passes_check(tmp_path):
    [source] = blocks("writing-environments.md", "python")
    assert treegym("check", write_env(tmp_path, "shop", source)).stdout.count("ok  ") == 11


def test_the_task_file_example(tmp_path):
    run_commands("tasks.md", tmp_path)
    episodes = (tmp_path / "runs" / "words" / "episodes.jsonl").read_text().splitlines()
    assert {json.loads(line)["task"]["answer"] for line in episodes} == {"owl", "kettle"}


@pytest.mark.slow
def test_the_tutorial_ends_with_a_better_model(tmp_path):
    assert "Solved: reward 1 after 2 turns" in run_commands("tutorial.md", tmp_path)
    assert mean_reward(tmp_path / "runs" / "after") > mean_reward(tmp_path / "runs" / "before")
