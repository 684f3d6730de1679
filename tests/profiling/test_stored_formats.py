"""A profile that version 1 wrote. Every later version must open it."""

import re
import shutil
from pathlib import Path

import pytest

from treegym import UserError
from treegym.config.schema import ModelSettings
from treegym.profiling.comparison import compare_profiles
from treegym.profiling.display import show_profile
from treegym.profiling.selection import select_tasks
from treegym.report import write_report
from treegym.runs.episodes import read_episodes
from treegym.runs.folder import read_run
from treegym.runs.profiles import read_profile
from treegym.tasks.splits import Task


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1" / "profile", tmp_path / "profile")


def test_it_opens(folder, capsys):
    profile, episodes = read_profile(folder), list(read_episodes(folder / "episodes.jsonl"))
    assert len(episodes) == profile["episodes"] and read_run(folder)["kind"] == "profile"
    show_profile(profile, folder)
    assert profile["verdict"]["headline"] in capsys.readouterr().out
    assert episodes[0].task_id in write_report(folder).read_text()
    assert compare_profiles(folder, folder)["tasks"] == profile["tasks"]
    tasks = list({episode.task_id: Task(episode.task_id, episode.task) for episode in episodes}.values())
    selection = select_tasks(folder, "frozenlake", tasks, ModelSettings(name="oracle"))
    assert len(selection.mixed) == profile["outcomes"]["mixed"] > 0


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("profile.json", read_profile),
        ("tasks.jsonl", lambda folder: compare_profiles(folder, folder)),
        ("episodes.jsonl", write_report),
        ("episodes.jsonl", lambda folder: list(read_episodes(folder / "episodes.jsonl"))),
        ("run.json", read_run),
    ],
)
def test_a_newer_format_is_refused_by_name(folder, name, read):
    path = folder / name
    path.write_text(re.sub(r'"format_version": ?1', '"format_version": 99', path.read_text()))
    with pytest.raises(UserError, match=rf"{name} has .* format 99, newer"):
        read(folder)
