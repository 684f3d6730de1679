"""The lines that docs/profiling.md gives for pandas and datasets, on output with tool calls and failures."""

import json

import pytest

from tests.support.profiles import coins_env, quick_profile, rows_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    envs = [coins_env(folder), "frozenlake"]
    profile = quick_profile(envs, out=folder / "out", limit=12, options={"tasks": 12, "fragile": 20})
    assert profile["failed"] and profile["behaviour"]["tool_calls"]
    return folder / "out"


@pytest.mark.parametrize("name", ["episodes.jsonl", "tasks.jsonl"])
def test_pandas_reads_the_rows(out, name):
    import pandas as pd

    frame = pd.read_json(out / name, lines=True, dtype={"task_id": str})
    assert frame.task_id.tolist() == [row["task_id"] for row in rows_of(out / name)]


def test_pandas_reads_the_profile_and_agrees_with_it(out):
    import pandas as pd

    profile = pd.read_json(out / "profile.json", typ="series")
    assert pd.read_json(out / "episodes.jsonl", lines=True).reward.mean() == pytest.approx(
        profile.mean_reward
    )


@pytest.fixture
def load(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return lambda path, **options: datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path), **options)


def tool_calls(episodes):
    return [[message.get("tool_calls") for message in episode["messages"]] for episode in episodes]


def test_datasets_reads_each_file(out, load):
    episodes, rows = load(out / "episodes.jsonl", chunksize=1 << 30), rows_of(out / "episodes.jsonl")
    assert list(episodes["reward"]) == [row["reward"] for row in rows]
    assert tool_calls(episodes) == tool_calls(rows)
    assert list(load(out / "tasks.jsonl")["outcome"]) == [
        row["outcome"] for row in rows_of(out / "tasks.jsonl")
    ]
    stored = json.loads((out / "profile.json").read_text())["environments"]
    loaded = load(out / "profile.json", field="environments")
    assert list(loaded["mean_reward"]) == pytest.approx([figures["mean_reward"] for figures in stored])


def test_datasets_reads_a_long_file_whose_failures_and_tool_calls_come_late(out, load, tmp_path):
    rows = rows_of(out / "episodes.jsonl")
    plain = next(row for row in rows if row["env"] == "frozenlake")
    plain = plain | {"messages": [{"role": "user", "content": "x" * 100_000}]}
    (path := tmp_path / "long.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in [plain] * 120 + rows)
    )
    episodes = load(path, chunksize=1 << 30)
    assert list(episodes["failure"])[120:] == [row["failure"] for row in rows]
    assert tool_calls(episodes)[120:] == tool_calls(rows)
